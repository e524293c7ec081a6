"""Matmuls of a few rows, as ordinary reductions that read each weight once for all the rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from polyfuse.sdk import Axis, Copier, Loop, Matmul, NestBuilder, access

MOST_ROWS = 4
_MOST_SUMS = 8


def narrow_and_wide(matmul: Matmul) -> tuple[Sequence[Axis], Sequence[Axis]]:
    """The axes of the few rows, and those of the weights' lines."""
    _, rows, columns, _ = matmul.extents
    is_transposed = columns.hint < rows.hint
    return (matmul.columns, matmul.rows) if is_transposed else (matmul.rows, matmul.columns)


def has_few_rows(matmul: Matmul) -> bool:
    narrow, _ = narrow_and_wide(matmul)
    return math.prod(axis.extent.static or math.inf for axis in narrow) <= MOST_ROWS


def forms(matmul: Matmul) -> Iterator[Loop]:
    """A row of each has all the few rows, and one or more lines, which share the rows' loads."""
    narrow, wide = narrow_and_wide(matmul)
    whole = {axis: axis.extent.constant for axis in narrow}
    sums = math.prod(whole.values()) * len(matmul.stage.dots)
    yield unroll_and_jam(matmul.nest, whole)
    for lines in 2, 4:
        if wide and access.divisor(wide[-1].extent) % lines == 0 and sums * lines <= _MOST_SUMS:
            yield unroll_and_jam(matmul.nest, whole | {wide[-1]: lines})


def unroll_and_jam(nest: Loop, factors: Mapping[Axis, int]) -> Loop:
    """Neighbouring rows as one, with one loop for their only stage. Factors divide the extents."""
    (stage,), counts = nest.stages, [factors.get(axis, 1) for axis in nest.axes]
    builder = NestBuilder(axis.extent // n for axis, n in zip(nest.axes, counts, strict=True))
    copiers, position = [], nest.body.index(stage)
    for offsets in itertools.product(*map(range, counts)):
        parts = zip(nest.axes, builder.at, counts, offsets, strict=True)
        copiers.append(Copier(builder, {axis: at * n + offset for axis, at, n, offset in parts}))
        copiers[-1].copy(nest.body[:position])
    with builder.stage(axis.extent for axis in stage.axes) as at:
        for copier in copiers:
            copier.symbols.update(zip(stage.axes, at, strict=True))
            copier.copy(stage.body)
    for copier in copiers:
        copier.copy(nest.body[position + 1 :])
    return builder.finish()
