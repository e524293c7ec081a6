import pytest
from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.raise_attention import raise_attention
from polyfuse.core.target.interface import Capabilities, Route

WRITTEN_OUT = """
    program main(q: f32[4, 8], k: f32[6, 8], v: f32[6, 3]):
      temporary scores: f32[4, 6]
      kernel score:
        parallel i0 < 4, i1 < 6:
          contract d < 8:
            total = dot(q[i0, d], k[i1, d])
          scores[i0, i1] = total * 0.5
      temporary tops: f32[4]
      kernel top:
        parallel i0 < 4:
          for j < 6:
            most = reduce max(scores[i0, j])
          tops[i0] = most
      temporary sums: f32[4]
      kernel sum:
        parallel i0 < 4:
          for j < 6:
            total = reduce add(exp(scores[i0, j] - tops[i0]))
          sums[i0] = total
      temporary weights: f32[4, 6]
      kernel weigh:
        parallel i0 < 4, i1 < 6:
          weights[i0, i1] = exp(scores[i0, i1] - tops[i0]) / sums[i0]
      temporary y: f32[4, 3]
      kernel mix:
        parallel i0 < 4, i1 < 3:
          contract j < 6:
            total = dot(weights[i0, j], v[j, i1])
          y[i0, i1] = total
      return y
"""


def raised(text, route=Route.GENERATE):
    return after(raise_attention, text, context=Context(Described(Capabilities(), route)))


def test_two_matmuls_and_a_softmax_become_one_node():
    expected = """
        program main(q: f32[4, 8], k: f32[6, 8], v: f32[6, 3]):
          temporary y: f32[4, 3]
          kernel y__attention:
            parallel i0 < 4, i1 < 3:
              attention j0 < 6:
                contract l0 < 8:
                  score = dot(q[i0, l0], k[j0, l0])
                mean, lse, top = attend(score * 0.5, v[j0, i1])
              y[i0, i1] = select(top == -inf, nan, mean)
          return y
    """
    assert raised(WRITTEN_OUT) == ir(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return y", "return y, weights"),
        ("reduce max", "reduce min"),
        ("add(exp(scores[i0, j] - tops[i0]))", "add(exp(scores[i0, j]))"),
    ],
    ids=["the weights are needed", "another shift", "another total"],
)
def test_anything_else_is_left_alone(old, new):
    other = WRITTEN_OUT.replace(old, new)
    assert raised(other) == ir(other)


def test_it_is_left_alone_for_a_target_that_would_not_generate_it():
    assert raised(WRITTEN_OUT, Route.LIBRARY) == ir(WRITTEN_OUT)
