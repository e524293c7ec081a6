from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.join_attention import join_attention
from polyfuse.sdk import Capabilities, Route

HEAD = """program main(q: f32[6, 8], k: f32[5, 8], grad: f32[6, 8]):
  temporary dv: f32[5, 8]
  temporary dk: f32[5, 8]
"""
LOOPS = """    parallel i0 < 5, i1 < 8:
      attention j0 < 6:
        contract l0 < 8:
          score = dot(q[j0, l0], k[i0, l0])
"""
APART = f"""{HEAD}  kernel values:
{LOOPS}        total = dot(tanh(score), grad[j0, i1])
      dv[i0, i1] = total
  kernel keys:
{LOOPS}        total = dot(tanh(score) * 2, q[j0, i1])
      dk[i0, i1] = total
  return dv, dk
"""


def joined(text, route=Route.GENERATE):
    return after(join_attention, text, context=Context(Described(Capabilities(), route)))


def test_two_sums_share_their_scores():
    expected = f"""{HEAD}  kernel keys:
{LOOPS}        weight = tanh(score)
        first = dot(weight, grad[j0, i1])
        second = dot(weight * 2, q[j0, i1])
      dv[i0, i1] = first
      dk[i0, i1] = second
  return dv, dk
"""
    assert joined(APART) == ir(expected)


def test_one_that_reads_the_other_is_left_alone():
    chained = APART.replace("dk[i0, i1] = total", "dk[i0, i1] = total + dv[0, i1]")
    assert joined(chained) == ir(chained)


def test_they_are_left_alone_for_a_target_that_would_not_generate_both():
    assert joined(APART, Route.LIBRARY) == ir(APART)
