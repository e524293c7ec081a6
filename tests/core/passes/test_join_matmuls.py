"""Two matmuls that one pointwise kernel joins become one contraction with an epilogue."""

import pytest
from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.join_matmuls import join_matmuls
from polyfuse.sdk import Capabilities, Route

HEADER = """
    program main(x: f32[3, 16], w: f32[8, 16]):
      temporary both: f32[3, 8]
      temporary y: f32[3, 4]
"""
APART = """
      kernel matmul:
        parallel i0 < 3, i1 < 8:
          contract j0 < 16:
            total = dot(x[i0, j0], w[i1, j0])
          both[i0, i1] = total
      {between}
      kernel gate:
        parallel i0 < 3, i1 < 4:
          y[i0, i1] = both[i0, i1] * both[i0, i1 + 4]
      return {results}
"""
JOINED = """
      kernel gate:
        parallel i0 < 3, i1 < 4:
          contract j0 < 16:
            left = x[i0, j0]
            first = dot(left, w[i1, j0])
            second = dot(left, w[i1 + 4, j0])
          {stores}
          y[i0, i1] = first * second
      return {results}
"""
OVERWRITE = """kernel overwrite:
        parallel i0 < 3, i1 < 16:
          x[i0, i1] = 1.0"""


def apart(between="", results="y"):
    return HEADER + APART.format(between=between, results=results)


def joined(text, route=Route.GENERATE, generates=True):
    return after(join_matmuls, text, context=Context(Described(Capabilities(), route, generates)))


def test_two_halves_of_a_result_share_a_stage():
    assert joined(apart()) == ir(HEADER + JOINED.format(stores="", results="y"))


def test_a_result_that_is_needed_later_is_stored_too():
    stores = "both[i0, i1] = first\n          both[i0, i1 + 4] = second"
    expected = HEADER + JOINED.format(stores=stores, results="y, both")
    assert joined(apart(results="y, both")) == ir(expected)


@pytest.mark.parametrize("answers", [(Route.RACE, True), (Route.GENERATE, False)])
def test_the_target_may_decline(answers):
    assert joined(apart(), *answers) == ir(apart())


@pytest.mark.parametrize(
    "text",
    [apart(OVERWRITE), apart(results="y, both").replace("i1 + 4", "i1 + 1")],
    ids=["an operand changes", "some of the result would never be stored"],
)
def test_it_is_left_alone(text):
    assert joined(text) == ir(text)


UPDATE = """
    program main(x: f32[3, 16], w: f32[8, 16], at: i64[3], cache: f32[5, 8]):
      {before}
        parallel i0 < 3, i1 < 8:
          contract j0 < 16:
            total = dot(x[i0, j0], w[i1, j0])
          {after}
          k0 = position(at[i0], 5)
          cache[k0, i1] last= {value}
      return
"""
STORED = """y[i0, i1] = total
      kernel update:
        parallel i0 < 3, i1 < 8:"""


def test_a_scatter_takes_on_a_lone_matmul_unless_it_must_keep_its_order():
    before = "temporary y: f32[3, 8]\n      kernel matmul:"
    text = UPDATE.format(before=before, after=STORED, value="y[i0, i1]")
    assert joined(text) == ir(UPDATE.format(before="kernel update:", after="", value="total"))
    ordered = Context(Described(Capabilities(ordered_scatter=True), Route.GENERATE))
    assert after(join_matmuls, text, context=ordered) == ir(text)
