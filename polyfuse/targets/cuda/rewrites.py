"""Changes to a nest's loops that give it a shape which Triton runs well."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.sdk import (
    Axis,
    Buffer,
    Copier,
    Index,
    Indirect,
    Loop,
    Names,
    NestBuilder,
    Reduce,
    Role,
    Store,
    Value,
    access,
    at_least,
    ceil_divide,
    combiners,
    copy_masked,
    dot,
    load,
    maximum,
    row_major,
    select,
)

VECTOR_BYTES = 16
_LONG_RUN = 4096


def _extents(loop: Loop) -> list[Index]:
    return [axis.extent for axis in loop.axes]


def _bind(copier: Copier, axes: Sequence[Axis], at: Sequence[Index]) -> None:
    copier.symbols.update(zip(axes, at, strict=True))


def _start(nest: Loop, extents: Sequence[Index | int] = ()) -> tuple[NestBuilder, Copier]:
    """A builder over the nest's rows and then `extents`, and a copier into it."""
    builder = NestBuilder([*_extents(nest), *extents])
    return builder, Copier(builder, dict(zip(nest.axes, builder.at, strict=False)))


def sink_last_axis(nest: Loop) -> Loop:
    """A nest with no stage, with its last axis made into one."""
    *rows, last = nest.axes
    builder, copier = _start(Loop(tuple(rows), ()))
    with builder.stage([last.extent]) as at:
        _bind(copier, [last], at)
        copier.copy(nest.body)
    return builder.finish()


def ragged_run(loop: Loop, outer: Sequence[Axis]) -> tuple[Index, int] | None:
    """If the loop's last axis is a long run of memory that does not start and end with a vector:
    the address of its start, and the elements in a vector.
    """
    axis = loop.axes[-1]
    if axis.extent.hint < _LONG_RUN or loop.kind == "scan":
        return None
    runs = [x for x in loop.accesses if x.address.stride(axis) == 1]
    runs = [x for x in runs if x.buffer.role is not Role.LOCAL]
    if not runs:
        return None
    main = max(runs, key=lambda x: (len(x.address.symbols & set(outer)), -x.buffer.dtype.itemsize))
    start, width = main.address - axis.index, VECTOR_BYTES // main.buffer.dtype.itemsize
    if any(isinstance(symbol, Indirect) for symbol in start.symbols):
        return None
    aligned = access.divisor(start) % width == 0 and access.divisor(axis.extent) % width == 0
    return (
        None
        if aligned or (axis.extent.static is None and axis.extent.hint % width == 0)
        else (start, width)
    )


def align_stages(nest: Loop) -> Loop:
    """Cut each ragged stage into whole aligned vectors, and a short stage for both ends."""
    runs = {s: ragged_run(s, nest.axes) for s in nest.stages if len(s.axes) == 1}
    if not any(runs.values()):
        return nest
    _, copier = _start(nest)
    for statement in nest.body:
        if isinstance(statement, Loop) and (run := runs.get(statement)) is not None:
            _copy_aligned(copier, statement, copier.index(run[0]), run[1])
        else:
            copier.copy([statement])
    return copier.builder.finish()


def _copy_aligned(copier: Copier, stage: Loop, start: Index, width: int) -> None:
    builder, extent = copier.builder, stage.extent
    first = ceil_divide(start, width) * width
    end = maximum((start + extent) // width, ceil_divide(start, width)) * width
    with builder.stage([extent // width * width]) as (at,):
        middle = _copy_stage(copier, stage, first - start + at, at_least(end - 1, first + at))
    with builder.stage([2 * width]) as (at,):
        position = at + at // width * (end - start - width)
        outside = at_least(at, width) | at_least(first - 1, start + at)
        ends = _copy_stage(copier, stage, position, outside & at_least(extent - 1, position))
    for fold, state in middle.items():
        joined = fold.combiner(state, ends[fold])
        copier.values.update(zip(fold.results, map(builder.place, joined), strict=True))


def _copy_stage(
    copier: Copier, stage: Loop, position: Index, inside: Value
) -> dict[Reduce, Sequence[Value]]:
    """Copy a stage's body for the positions that are `inside`, and give its reductions' results."""
    _bind(copier, stage.axes, [position])
    copy_masked(copier, stage.body, inside)
    reductions = (statement for statement in stage.body if isinstance(statement, Reduce))
    return {reduction: [*map(copier.value, reduction.results)] for reduction in reductions}


def sums_across_rows(nest: Loop) -> dict[Store, Loop]:
    """The stores that add every row into the same elements, each with its stage."""
    return {
        store: stage
        for stage in nest.stages
        for store in stage.accesses
        if isinstance(store, Store) and store.mode == "add" and nest.axes
        if all(s in stage.axes for s in store.address.symbols if s.varies)
    }


def redirect_sums(
    nest: Loop, copies: int | None, names: Names
) -> tuple[Loop, list[Buffer], list[Loop]]:
    """The nest with its sums across rows sent to scratch, the scratch, and nests that total it.

    The scratch has a row for each of `copies` programs, which the emitter fills from registers.
    If that is None, it has one for each row of the nest. Each stage with a sum has one axis.
    """
    sums = sums_across_rows(nest)
    count = nest.extent if copies is None else copies
    scratch = {
        store: Buffer.dense(names.fresh("sums"), store.buffer.dtype, [stage.extent * count])
        for store, stage in sums.items()
    }
    builder = NestBuilder(_extents(nest))
    row = dot(builder.at, row_major(_extents(nest)))

    class Redirect(Copier):
        def store(
            self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None
        ) -> None:
            if old not in sums:
                return super().store(old, index, value, mask)
            column = self.symbols[sums[old].axes[0]]
            if copies is not None:
                return builder.store(scratch[old], [column], value, mask, "add")
            term = value if mask is None else select(mask, value, 0)
            return builder.store(scratch[old], [row * sums[old].extent + column], term)

    Redirect(builder, dict(zip(nest.axes, builder.at, strict=True))).copy(nest.body)
    totals = [_total(store, stage, scratch[store], count) for store, stage in sums.items()]
    return builder.finish(), list(scratch.values()), totals


def _total(store: Store, stage: Loop, scratch: Buffer, count: Index | int) -> Loop:
    builder, copier = _start(stage)
    builder.origin = store.origin
    with builder.stage([count]) as (copy,):
        term = load(scratch, [copy * stage.extent + builder.at[0]])
        (total,) = builder.reduce(combiners.simple("add", scratch.dtype), [term])
    builder.store(store.buffer, [copier.index(store.address)], total, mode="add")
    return builder.finish()
