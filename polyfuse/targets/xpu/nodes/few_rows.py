"""Matmuls of a few rows, as ordinary reductions that read each weight once for all the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from polyfuse.sdk import Axis, Loop, Matmul, access, unroll_and_jam

_MOST_ROWS = 4
_MOST_SUMS = 8


def narrow_and_wide(matmul: Matmul) -> tuple[Sequence[Axis], Sequence[Axis]]:
    """The axes of the few rows, and those of the weights' lines."""
    _, rows, columns, _ = matmul.extents
    is_transposed = columns.hint < rows.hint
    return (matmul.columns, matmul.rows) if is_transposed else (matmul.rows, matmul.columns)


def has_few_rows(matmul: Matmul) -> bool:
    narrow, _ = narrow_and_wide(matmul)
    return math.prod(axis.extent.static or math.inf for axis in narrow) <= _MOST_ROWS


def forms(matmul: Matmul) -> Iterator[Loop]:
    """A row of each has all the few rows, and one or more lines, which share the rows' loads."""
    narrow, wide = narrow_and_wide(matmul)
    whole = {axis: axis.extent.constant for axis in narrow}
    sums = math.prod(whole.values()) * len(matmul.stage.dots)
    yield unroll_and_jam(matmul.nest, whole)
    for lines in 2, 4:
        if wide and access.divisor(wide[-1].extent) % lines == 0 and sums * lines <= _MOST_SUMS:
            yield unroll_and_jam(matmul.nest, whole | {wide[-1]: lines})
