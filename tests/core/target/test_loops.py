from dataclasses import replace

import pytest
from core.target.interpreting import kernel_of, outputs

from polyfuse.sdk import (
    Copier,
    NestBuilder,
    at_least,
    collapse_rows,
    collapse_stages,
    copy_masked,
    minimum,
    repeated,
    unroll_and_jam,
)

TEXT = """
kernel k(x: i64[2, n, 3, 4, 5]) -> (y: i64[3, n, 2], z: i64[2, n, 3, 4, 5]):
  parallel a < 2, b < n, c < 3:
    for p < 4, q < 5:
      total = reduce add(x[a, b, c, p, q] * index(p, i64))
    y[c, b, a] = total
    for p < 4, q < 5:
      z[a, b, c, p, q] = total + index(q, i64)
"""


def shape(loop):
    return [str(axis.extent) for axis in loop.axes]


def assert_same_results(nest, kernel, **sizes):
    changed = replace(kernel, nests=(nest,))
    assert outputs([changed], kernel, **sizes) == outputs([kernel], kernel, **sizes)


@pytest.mark.parametrize("count, rows", [(None, ["42"]), (2, ["2", "21"]), (9, ["42"])])
def test_the_last_row_axes_collapse_into_one(count, rows):
    kernel = kernel_of(TEXT.replace(" n,", " 7,"))
    nest = collapse_rows(kernel.nests[0], count)
    assert shape(nest) == rows
    assert_same_results(nest, kernel)


def test_only_the_named_stages_collapse():
    kernel = kernel_of(TEXT)
    nest = collapse_stages(kernel.nests[0], kernel.nests[0].stages[:1])
    assert list(map(shape, nest.stages)) == [["20"], ["4", "5"]]
    assert_same_results(nest, kernel, n=3)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_jammed_rows_share_their_stages_but_not_their_arrays(n):
    kernel = kernel_of("""
kernel k(x: i64[n, 5, 3]) -> (y: i64[n, 5, 3]):
  local row: i64[5]
  parallel a < n, c < 3:
    for p < 5:
      running = scan add(x[a, p, c])
      row[p] = running
      top = reduce max(running)
    for p < 5:
      y[a, p, c] = row[p] - top
""")
    (nest,) = kernel.nests
    jammed = unroll_and_jam(nest, dict(zip(nest.axes, (2, 3), strict=True)))
    assert (len(jammed.axes), len(jammed.stages), len(jammed.locals)) == (1, 2, 6)
    assert_same_results(jammed, kernel, n=n)


def test_a_repeated_nest_runs_only_at_the_sizes_that_choose_it():
    kernel = kernel_of(TEXT)
    (nest,), (n,) = kernel.nests, kernel.sizes
    chosen = repeated(nest, minimum(n.index // 3, 1))
    assert_same_results(chosen, kernel, n=7)
    assert chosen.extent.evaluate({"n": 2}) == 0


def test_a_nest_with_nothing_to_collapse_is_left_alone():
    (nest,) = kernel_of(TEXT).nests
    assert collapse_rows(nest, 1) is nest
    assert collapse_stages(nest, []) is nest


@pytest.mark.parametrize("n", [0, 5, 16])
def test_the_padding_of_a_masked_stage_reaches_no_memory_and_no_result(n):
    kernel = kernel_of("""
kernel k(x: i64[n]) -> (y: i64[1], z: i64[n]):
  parallel:
    for j < n:
      top = reduce max(x[j])
      z[j] = x[j] * 2
    y[0] = top
""")
    stage, store = kernel.nests[0].body
    builder = NestBuilder([])
    with builder.stage([16]) as (at,):
        copier = Copier(builder, {stage.axes[0]: at})
        copy_masked(copier, stage.body, at_least(stage.extent - 1, at))
    copier.copy([store])
    assert_same_results(builder.finish(), kernel, n=n)
