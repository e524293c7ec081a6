"""Layouts for the CPU runtime, where a work-group is one work-item that loops over vectors."""

from __future__ import annotations

from dataclasses import replace

from polyfuse.sdk import Axis, Load, Loop, Store, access
from polyfuse.sdk.gpu import power_below
from polyfuse.targets.xpu.layout import (
    Layout,
    Space,
    Vectors,
    for_tiles,
    row_bytes,
    tile_bytes,
    with_last_axes,
)
from polyfuse.targets.xpu.limits import CPU_PART_ITERATIONS, Limits

_TILE, _SHORTEST_TILED = (64, 64), 16
_STRIP_VECTORS = 64
_GROUPS_PER_THREAD = 8


def choose(nest: Loop, limits: Limits, width: int, grain: int) -> tuple[Loop, Layout]:
    """The nest with its axes in order, and its layout. A work-item runs about `grain` points."""
    if (tiled := for_tiles(nest)) is not None and tile_bytes(tiled, _TILE) <= limits.row_bytes:
        if min(axis.extent.hint for axis in tiled.axes[-2:]) >= _SHORTEST_TILED:
            return tiled, Layout(1, rows=Vectors(width), stages=[Vectors(width)], tile=_TILE)
    axis = _vector_axis(nest)
    if axis is None or row_bytes(nest) * _vectors(axis, width).width > limits.row_bytes:
        layout = Layout(1, stages=[_vectors(stage.axes[-1], width) for stage in nest.stages])
    else:
        nest, layout = with_last_axes(nest, axis), Layout(1, 1, True, _vectors(axis, width))
        if _may_interchange(nest):
            return nest, replace(layout, run=_STRIP_VECTORS, in_strips=True)
    unit = layout.rows.width * max(sum(stage.extent.hint for stage in nest.stages), 1)
    return nest, replace(layout, run=max(grain // unit, 1))


def parts(nest: Loop, layout: Layout, limits: Limits) -> int:
    """How many to cut the nest's only stage into, so that every thread has work."""
    groups = max(Space(nest.axes, layout.rows).units.hint // layout.run, 1)
    wanted = limits.compute_units * _GROUPS_PER_THREAD // groups
    if len(nest.stages) != 1 or wanted < _GROUPS_PER_THREAD // 2:
        return 1
    length = nest.stages[0].extent.hint
    return min(wanted, nest.extent.hint * length // groups // CPU_PART_ITERATIONS, length // 64)


def _vectors(axis: Axis, width: int) -> Vectors:
    return Vectors(min(width, power_below(axis.extent.hint)))


def _vector_axis(nest: Loop) -> Axis | None:
    """The row axis for the lanes: in pointwise work, a column reduction or a tiny stage."""
    if not nest.axes or not nest.stages:
        return nest.axes[-1] if nest.axes else None
    length = max(stage.extent.hint for stage in nest.stages)
    inner = max(stage.axes[-1].extent.hint for stage in nest.stages)
    is_tiny = length <= 64 and inner < min(8, nest.axes[-1].extent.hint)
    return access.column_axis(nest) or (nest.axes[-1] if is_tiny else None)


def _may_interchange(nest: Loop) -> bool:
    """Whether the nest is one long reduction, whose earlier statements may be repeated."""
    if len(nest.stages) != 1 or (stage := nest.stages[0]).kind != "reduce":
        return False
    written = {store.buffer for store in nest.accesses if isinstance(store, Store)}
    before = [s for s in nest.body[: nest.body.index(stage)] if isinstance(s, (Load, Store))]
    return stage.extent.hint >= 16 and written.isdisjoint(s.buffer for s in before)
