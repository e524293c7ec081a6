"""Arithmetic on positions is done in i32 only where nothing can overflow. `flatten` does it."""

import pytest
from support import after, ir

from polyfuse.core.passes.flatten import flatten

SCALED = """
    size n hint 64
    kernel scaled({sizes}) -> (y: f32[{extent}]){header}:
      parallel i0 < {extent}:
        y[i0] = f32(index(i0, {dtype}) * {factor})
"""


def scaled(factor, extent=64, dtype="i64", header=" narrow"):
    sizes = "n" if extent == "n" else ""
    return SCALED.format(sizes=sizes, factor=factor, extent=extent, dtype=dtype, header=header)


def test_a_mask_made_of_positions_is_computed_in_i32():
    before = """
        kernel causal() -> (y: bool[64]):
          parallel i0 < 8, i1 < 8:
            y[8*i0 + i1] = index(i1, i64) - index(i0, i64) <= 0
    """
    expected = """
        kernel causal() -> (y: bool[64]) narrow:
          parallel i0 < 8, i1 < 8:
            y[8*i0 + i1] = index(i1, i32) - index(i0, i32) <= 0
    """
    assert after(flatten, before) == ir(expected)


def test_a_product_that_fits_is_narrowed():
    assert after(flatten, scaled(2**24)) == ir(scaled(2**24, dtype="i32"))


@pytest.mark.parametrize("factor", [2**26, -(2**26), 2**32])
def test_a_product_that_might_overflow_stays_wide(factor):
    assert after(flatten, scaled(factor)) == ir(scaled(factor))


def test_a_small_result_stays_wide_if_a_step_towards_it_might_overflow():
    before = """
        kernel quotient() -> (y: f32[64]) narrow:
          parallel i0 < 64:
            y[i0] = f32(index(i0, i64) * 1000000000 / 999999999)
    """
    assert after(flatten, before) == ir(before)


def test_loaded_values_have_no_bound_and_stay_wide():
    before = """
        kernel negative(x: i64[2]) -> (y: bool[2]) narrow:
          parallel i0 < 2:
            y[i0] = x[i0] < 0
    """
    assert after(flatten, before, given={"x": [2**31, -(2**32)]}) == ir(before)


def test_a_symbolic_bound_is_assumed_for_each_call_to_check():
    got = after(flatten, scaled(2**20, "n"))
    assert got == ir(scaled(2**20, "n", "i32"))
    room = [min(x.evaluate({"n": n}) for x in got.result.assumptions) for n in (2**10, 2**11)]
    assert room[0] >= 0 > room[1]


def test_a_symbolic_bound_narrows_nothing_in_the_general_variant():
    before = scaled(3, "n", header="")
    assert after(flatten, before, specialise=False) == ir(before)
