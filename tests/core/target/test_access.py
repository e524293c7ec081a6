from polyfuse.core.ir.parser import parse
from polyfuse.sdk import Axis, Size, access


def nest(text):
    return parse(text).steps[0].nests[0]


def test_divisor_sees_through_products_and_remainders():
    n, i = Size("n").index, Axis("i", 1000).index
    assert access.divisor(n * 48 + i * 16 + 32) == 16
    assert access.divisor(n * 8 % (n * 4 + 12)) == 4
    assert access.divisor(i // 7 * 8 + i) == 1
    assert access.divisor(n - n) == 0


def test_step_looks_through_wrap_arounds_but_not_through_data():
    loop = nest("""
kernel k(x: f32[64, 64], at: i64[8]) -> (y: f32[8, 200]):
  parallel i < 8, j < 200:
    k = position(at[i], 64)
    y[i, j] = x[k, j % 64] + x[j // 64, i]
""")
    i, j = loop.axes
    _, gather, slow, store = loop.accesses
    assert [access.step(x.address, j) for x in (gather, slow, store)] == [1, 0, 1]
    assert [access.step(x.address, i) for x in (gather, slow, store)] == [None, 1, 200]
    assert access.contiguous_axis(slow, loop.axes) is i
    assert access.dependence(loop)[gather] == {i, j}


def test_a_transpose_counts_and_a_broadcast_column_does_not():
    text = """
kernel k(a: f32[99, 99], b: f32[99]) -> (y: f32[99, 99]):
  parallel i < 99, j < 99:
    y[i, j] = {}
"""
    transposed = nest(text.format("a[j, i]"))
    assert access.transposed_axis(transposed) is transposed.axes[0]
    assert access.transposed_axis(nest(text.format("a[i, j] + b[i]"))) is None


def test_rows_and_columns_are_told_apart():
    text = """
kernel k(a: f32[99, 99]) -> (y: f32[99]):
  parallel i < 99:
    for j < 99:
      s = reduce add({})
    y[i] = s
"""
    assert access.is_column_reduction(nest(text.format("a[j, i]")))
    assert not access.is_column_reduction(nest(text.format("a[i, j]")))
