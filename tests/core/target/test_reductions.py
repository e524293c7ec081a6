import pytest
from core.target.interpreting import kernel_of, outputs

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import split_reduction

TEXT = """
size n hint 100
kernel k(x: i64[12 * {n}], w: i64[3]) -> (y: i64[3], at: i64[3], twice: i64[12 * {n}]):
  parallel i < 3:
    scale = w[i]
    for a < 4, j < {n}:
      v = x[{address}] * scale
      twice[{address}] = v + v
      total = reduce add(v)
      top, where = reduce argmax(v, index(a * {n} + j, i64))
    y[i] = total + top + scale
    at[i] = where
"""


@pytest.mark.parametrize("address", ["(4 * i + a) * {n} + j", "(a * {n} + j) * 3 + i"])
@pytest.mark.parametrize("extent, n", [(77, 77), (96, 96), ("n", 0), ("n", 1), ("n", 131)])
@pytest.mark.parametrize("parts", [3, 20])
def test_the_two_halves_do_the_work_of_the_whole(address, extent, n, parts):
    kernel = kernel_of(TEXT.replace("{address}", address).format(n=extent))
    assert outputs(split_reduction(kernel, parts, 8), kernel, n=n) == outputs([kernel], kernel, n=n)


def test_a_stage_that_overwrites_what_its_row_read_first_is_not_split():
    (kernel,) = parse("""
kernel k(x: f32[4096]) -> (y: f32[1]):
  parallel:
    first = x[0]
    for j < 4096:
      total = reduce add(x[j])
      x[j] = first
    y[0] = total
""").steps
    assert split_reduction(kernel, 8) is None
