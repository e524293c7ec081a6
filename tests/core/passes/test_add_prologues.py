"""A norm moves into the matmuls that read it."""

import pytest
from support import Described, after, ir

from polyfuse.core.passes.add_prologues import add_prologues
from polyfuse.core.passes.context import Context
from polyfuse.sdk import Capabilities, Route

APART = """
    program main(x: f32[3, 16], gain: f32[16], w: f32[8, 16]):
      temporary h: f32[3, 16]
      temporary y: f32[3, 8]
      kernel norm:
        parallel i0 < 3:
          for j0 < 16:
            top = reduce max(abs(x[i0, j0]))
          for j0 < 16:
            h[i0, j0] = x[i0, j0] / top * gain[j0]
      kernel matmul:
        parallel i0 < 3, i1 < 8:
          contract j0 < 16:
            total = dot(h[i0, j0], w[i1, j0])
          y[i0, i1] = total
      return y
"""
JOINED = """
    program main(x: f32[3, 16], gain: f32[16], w: f32[8, 16]):
      temporary y: f32[3, 8]
      kernel matmul:
        parallel i0 < 3, i1 < 8:
          for j0 < 16:
            top = reduce max(abs(x[i0, j0]))
          contract j0 < 16:
            total = dot(x[i0, j0] / top * gain[j0], w[i1, j0])
          y[i0, i1] = total
      return y
"""
OVERWRITE = """kernel overwrite:
        parallel i0 < 16:
          gain[i0] = 1.0
      kernel matmul:"""


def added(text, route=Route.GENERATE):
    return after(add_prologues, text, context=Context(Described(Capabilities(), route)))


def test_the_reduction_comes_first_and_the_rest_is_the_operand():
    assert added(APART) == ir(JOINED)


def test_the_target_may_decline():
    assert added(APART, Route.LIBRARY) == ir(APART)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return y", "return y, h"),
        ("kernel matmul:", OVERWRITE),
        ("y[i0, i1] = total", "x[i0, i1] = total\n          y[i0, i1] = total"),
        ("y[i0, i1] = total", "y[i0, i1] = total + h[i0, i1]"),
        ("dot(h[i0, j0]", "dot(h[j0 % 3, j0]"),
    ],
    ids=["returned", "an operand changes", "the matmul changes one", "read again", "across rows"],
)
def test_it_is_left_alone(old, new):
    assert added(text := APART.replace(old, new)) == ir(text)
