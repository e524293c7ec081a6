"""A flat kernel has one-dimensional buffers, few axes, and only what its target can emit."""

import pytest
import torch
from support import after, check, ir

from polyfuse.core.passes.flatten import flatten

RSQRT = """
    kernel root(x: f32[8]) -> (y: f32[8]){}:
      parallel i0 < 8:
        y[i0] = rsqrt(abs(x[i0]))
"""
NEGATE = """
    size n hint 8
    kernel negate(x: f32[n]) -> (y: f32[n]){}:
      parallel i0 < n:
        y[i0] = -x[i0]
"""


def test_axes_merge_where_every_access_allows():
    before = """
        kernel bias(x: f32[2, 3, 8], b: f32[8]) -> (y: f32[2, 3, 8]):
          parallel i0 < 2, i1 < 3, i2 < 8:
            y[i0, i1, i2] = x[i0, i1, i2] + b[i2]
    """
    expected = """
        kernel bias(x: f32[48], b: f32[8]) -> (y: f32[48]) narrow aligned 16:
          parallel i0 < 6, i1 < 8:
            y[8*i0 + i1] = x[8*i0 + i1] + b[i1]
    """
    assert after(flatten, before, alignment=16) == ir(expected)


def test_the_axes_of_a_transpose_stay_apart():
    before = """
        kernel transpose(x: f32[3, 8]) -> (y: f32[8, 3]):
          parallel i0 < 8, i1 < 3:
            y[i0, i1] = x[i1, i0]
    """
    expected = """
        kernel transpose(x: f32[24]) -> (y: f32[24]) narrow:
          parallel i0 < 8, i1 < 3:
            y[3*i0 + i1] = x[i0 + 8*i1]
    """
    assert after(flatten, before) == ir(expected)


def test_an_operation_that_the_target_lacks_is_expanded():
    expected = """
        kernel root(x: f32[8]) -> (y: f32[8]) narrow:
          parallel i0 < 8:
            y[i0] = 1 / sqrt(abs(x[i0]))
    """
    assert after(flatten, RSQRT.format("")) == ir(expected)


def test_an_operation_that_the_target_has_is_left_alone():
    before = RSQRT.format(" narrow")
    assert after(flatten, before, derived_operations=frozenset({"rsqrt"})) == ir(before)


def test_symbolic_indices_are_narrow_only_under_an_assumption():
    got = after(flatten, NEGATE.format(""))
    assert got == ir(NEGATE.format(" narrow"))
    (assumption,) = got.result.assumptions
    assert assumption.evaluate({"n": 2**30}) >= 0 > assumption.evaluate({"n": 2**31})


def test_the_general_variant_assumes_nothing():
    before = NEGATE.format("")
    got = after(flatten, before, specialise=False, alignment=16)
    assert got == ir(before) and not got.result.assumptions


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_derived_operations_are_expanded_inside_a_combiner(dtype):
    x = torch.randn(19, 70, dtype=dtype)
    x[0], x[1, :3], x[2, 5] = -torch.inf, -torch.inf, torch.inf
    check(lambda x: (x.logcumsumexp(0), x.logcumsumexp(1)), x, target="cpu")
