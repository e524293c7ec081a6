import pytest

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
    columns, rows = nest(text.format("a[j, i]")), nest(text.format("a[i, j]"))
    assert access.is_column_reduction(columns)
    assert access.column_axis(columns) is access.dominant_axis(columns) is columns.axes[0]
    assert not access.is_column_reduction(rows)
    assert access.column_axis(rows) is None
    assert access.dominant_axis(rows) is rows.stages[0].axes[0]


def test_the_column_axis_follows_the_input_rather_than_the_smaller_output():
    loop = nest("""
kernel k(a: f32[50, 8, 99]) -> (y: f32[99, 8]):
  parallel i < 99, c < 8:
    for j < 50:
      s = reduce add(a[j, c, i])
    y[i, c] = s
""")
    assert access.column_axis(loop) is loop.axes[0]


def test_a_nest_with_no_contiguous_access_has_no_dominant_axis():
    loop = nest("""
kernel k(a: f32[200]) -> (y: f32[200]):
  parallel i < 99:
    y[2 * i] = a[2 * i + 1]
""")
    assert access.dominant_axis(loop) is None


@pytest.mark.parametrize(
    "body, movable",
    [
        (["y[i, j] = a[j, i]"], ["load a"]),
        (["y[j, i] = a[i, j]"], ["store y"]),
        (["a[j, i] = a[j, i] + 1"], ["load a", "store a"]),
        (["y[i, j] = a[j - 1, i if j >= 1]"], []),
        (["y[i, j] = a[position(at[j], 99), i]"], []),
        (["y[j, i] add= a[i, j]"], []),
        (["a[j, i] = f32(1)", "y[i, j] = a[j, i]"], []),
        (["a[j, i] = f32(1)", "a[j, i] = f32(2)"], []),
        (["for t < 3:", "  s = reduce add(a[t, i])", "y[j, i] = s"], []),
    ],
)
def test_only_accesses_that_keep_their_order_may_pass_through_a_tile(body, movable):
    header = "kernel k(a: f32[99, 99], y: f32[99, 99], at: i64[99]):\n  parallel i < 99, j < 99:\n"
    loop = nest(header + "".join(f"    {line}\n" for line in body))
    found = access.transposable(loop, loop.axes[0])
    assert [f"{type(x).__name__.lower()} {x.buffer.name}" for x in found] == movable
