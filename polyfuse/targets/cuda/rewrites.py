"""The length of a nest's vectors, and rewrites that give its loops other forms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from polyfuse.sdk import (
    Axis,
    Copier,
    Index,
    Indirect,
    Loop,
    NestBuilder,
    Reduce,
    Role,
    Store,
    Value,
    access,
    at_least,
    ceil_divide,
    copy_masked,
    maximum,
)

VECTOR_BYTES = 16
_LONG_RUN = 1024
_JAMMED, _LONGEST_JAMMED = 8, 64  # steps; statements


def _start(rows: Sequence[Axis]) -> Copier:
    """A copier into a new nest over these axes."""
    builder = NestBuilder(axis.extent for axis in rows)
    return Copier(builder, dict(zip(rows, builder.at, strict=True)))


def sink_last_axis(nest: Loop) -> Loop:
    """A nest with no stage, with its last axis made into one."""
    *rows, last = nest.axes
    copier = _start(rows)
    with copier.builder.stage([last.extent]) as (at,):
        copier.symbols[last] = at
        copier.copy(nest.body)
    return copier.builder.finish()


def jam_first_axis(nest: Loop) -> Loop | None:
    """A nest that takes several steps of its first axis at once, if those share their positions.

    The channels of a resampled image do. As a dimension of the tile they would get lanes of their
    own, since Triton cannot tell that the pixels are neighbours.
    """
    if nest.stages or len(nest.axes) < 2 or len(nest.body) > _LONGEST_JAMMED:
        return None
    (first, *others), varying = nest.axes, access.dependence(nest)
    positions = [varying[x] for x in nest.body if isinstance(x, Indirect)]
    is_shared = any(others[-1] in axes for axes in positions) and not any(
        first in x for x in positions
    )
    if not is_shared or first.extent.hint < 2 * _JAMMED:
        return None
    if any(isinstance(x, Store) and x.mode != "set" for x in nest.accesses):
        return None
    builder = NestBuilder([ceil_divide(first.extent, _JAMMED), *(x.extent for x in others)])
    for step in range(_JAMMED):
        at = builder.at[0] * _JAMMED + step
        places = {first: at, **dict(zip(others, builder.at[1:], strict=True))}
        Copier(builder, places, at_least(first.extent - 1, at)).copy(nest.body)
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
    copier = _start(nest.axes)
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
    for reduction, state in middle.items():
        joined = reduction.combiner(state, ends[reduction])
        copier.values.update(zip(reduction.results, map(builder.place, joined), strict=True))


def _copy_stage(
    copier: Copier, stage: Loop, position: Index, inside: Value
) -> dict[Reduce, Sequence[Value]]:
    """Copy a stage's body for the positions that are `inside`, and give its reductions' results."""
    copier.symbols[stage.axes[0]] = position
    copy_masked(copier, stage.body, inside)
    reductions = (statement for statement in stage.body if isinstance(statement, Reduce))
    return {reduction: [*map(copier.value, reduction.results)] for reduction in reductions}


def vector_length(nest: Loop) -> int:
    """Elements in one access of a thread. A load may be over 16 bytes, but a store may not."""
    accesses = [x for x in nest.accesses if x.buffer.role is not Role.LOCAL]
    axes = ([s for s in x.address.symbols if isinstance(s, Axis)] for x in accesses)
    reach = [math.prod(axis.extent.hint for axis in group) for group in axes]
    points = nest.extent.hint * max((stage.extent.hint for stage in nest.stages), default=1)
    most = min(max(reach, default=0), points)
    main = [x for x, n in zip(accesses, reach, strict=True) if 4 * n >= most]
    narrowest = max(min((x.buffer.dtype.itemsize for x in main), default=4), 2)
    stored = (x.buffer.dtype.itemsize for x in main if isinstance(x, Store))
    return VECTOR_BYTES // min(max([narrowest, *stored]), 4)
