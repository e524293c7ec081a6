"""A grouped matmul as a batch of plain ones, each over the span of rows that its group has."""

from __future__ import annotations

from polyfuse.sdk import (
    Buffer,
    Copier,
    DType,
    Loop,
    Names,
    NestBuilder,
    Store,
    combiners,
    index_value,
    load,
    needed_for,
    select,
)
from polyfuse.targets.cuda.matmuls.form import TiledMatmul


def by_group(form: TiledMatmul, names: Names) -> tuple[Loop, Loop, Buffer]:
    """A nest that finds each group's first row and its limit, the matmuls, and those spans.

    Each row is stored by its own group alone, so rows in any order give the right result. Only the
    work grows, as the spans overlap.
    """
    group, (row, column) = form.group, form.nest.axes
    assert group is not None
    spans = Buffer.dense(names.fresh("spans"), DType.I64, [2 * group.extent])
    choice = needed_for([group], form.nest.body)

    finder = NestBuilder([group.extent])
    (number,) = finder.at
    with finder.stage([row.extent]) as (at,):
        copier = Copier(finder, {row: at})
        copier.copy(choice)
        is_mine, place = index_value(copier.symbols[group]).eq(index_value(number)), index_value(at)
        first = select(is_mine, place, index_value(row.extent))
        (first,) = finder.reduce(combiners.simple("min", DType.I64), [first])
        (limit,) = finder.reduce(
            combiners.simple("max", DType.I64), [select(is_mine, place + 1, 0)]
        )
    finder.store(spans, [2 * number], first)
    finder.store(spans, [2 * number + 1], limit)

    builder = NestBuilder([group.extent, row.extent, column.extent])
    number, *at_row_and_column = builder.at
    copier = Copier(builder, dict(zip((row, column), at_row_and_column, strict=True)))
    copier.copy(choice)
    is_mine = index_value(copier.symbols[group]).eq(index_value(number))
    is_mine &= index_value(copier.symbols[row]) < load(spans, [2 * number + 1])
    copier.symbols[group] = number
    for statement in (s for s in form.nest.body if s not in choice):
        copier.guard = is_mine if isinstance(statement, Store) else None
        copier.copy([statement])
    return finder.finish(), builder.finish(), spans
