"""Choosing how a planned nest's rows are cut into tiles and blocks, and shared among threads."""

from __future__ import annotations

from typing import NamedTuple

from polyfuse.sdk import Reduce, Scan
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.collisions import ordered_stores
from polyfuse.targets.cpu.loops import Level
from polyfuse.targets.cpu.plan import Plan


class Blocking(NamedTuple):
    tile: int  # the vectors of rows that are in progress together; 0 if the nest has no tiles
    shares_rows: bool  # whether all threads may work on each row, when rows are few
    blocks: Level | None  # how the rows' vector axis is cut up


def choose_blocking(plan: Plan) -> Blocking:
    tile = _tile_vectors(plan)
    shares_rows = _may_share_rows(plan, tile)
    return Blocking(tile, shares_rows, _lane_blocks(plan, tile, shares_rows))


def transpose_shape(plan: Plan) -> tuple[int, int]:
    """The steps of the axis across the lanes, and of that along them, in a transposing tile."""
    assert plan.across is not None and plan.rows.axis is not None
    across, along = plan.across.extent.static, plan.rows.axis.extent.static
    width = min(tuning.TRANSPOSE_WIDTH, across or tuning.TRANSPOSE_WIDTH)
    length = min(tuning.TRANSPOSE_LENGTH, along or tuning.TRANSPOSE_LENGTH)
    return width, -(-length // plan.rows.count) * plan.rows.count


def _tile_vectors(plan: Plan) -> int:
    lanes, nest = plan.rows, plan.nest
    lengths = [stage.extent.static for stage in nest.stages]
    short = all(n is not None and n <= tuning.SHORT_STAGE for n in lengths)
    if lanes.axis is None or short or plan.short_rows:
        return 0
    # A tile reads whole runs of a row. Where all lanes read alike, it only spills the rows' values.
    if not any(lanes.varies(touch) for stage in nest.stages for touch in stage.accesses):
        return int(lanes.steps() < tuning.FEW_ROW_VECTORS)  # With a tile, threads can share rows.
    stateful = (s for s in nest.statements() if isinstance(s, (Reduce, Scan)))
    state = sum(value.dtype.itemsize for s in stateful for value in s.values)
    rows = tuning.TILE_BYTES // max(state, 4)
    if kept := sum(b.span.hint * b.dtype.itemsize for b in nest.locals):
        rows = min(rows, tuning.LOCAL_BYTES // kept)
    most = max(rows // lanes.count, 1)
    if lanes.axis.extent.static is None:
        return min(most, max(lanes.steps(), 4))
    tiles = -(-lanes.steps() // most)
    return -(-lanes.steps() // tiles)


def _outer_tasks(plan: Plan) -> int:
    """How many tasks there are sure to be without splitting the lanes' axis."""
    tasks = 1
    for axis in plan.nest.axes:
        if axis is not plan.rows.axis and axis not in plan.serial:
            tasks *= axis.extent.static or 1
    return tasks


def _may_share_rows(plan: Plan, tile: int) -> bool:
    nest = plan.nest
    if not nest.stages or (plan.rows.axis is not None and not tile):
        return False
    if nest.locals or ordered_stores(nest.accesses):
        return False
    if any(stage.kind == "scan" for stage in nest.stages):
        return False
    rows_at_once = plan.rows.count * max(tile, 1)
    if nest.extent.hint >= tuning.MANY_TASKS * rows_at_once:
        return False
    if any(stage.extent.static is None for stage in nest.stages):
        return True
    cycles = plan.cycles / max(nest.extent.hint, 1) * rows_at_once
    return cycles >= tuning.SHARED_ROW_CYCLES


def _lane_blocks(plan: Plan, tile: int, shares_rows: bool) -> Level | None:
    """A symbolic axis always has blocks, so that nothing runs ahead of an empty loop."""
    axis, count = plan.rows.axis, plan.rows.count
    if axis is None:
        return None
    few = _outer_tasks(plan) < tuning.MANY_TASKS
    if plan.across is not None:
        return Level(axis, transpose_shape(plan)[1])
    if tile:
        return Level(axis, "width" if few and not shares_rows else tile * count)
    if few and plan.serial and axis not in plan.serial:
        return Level(axis, "width")
    longest = max((stage.extent.hint for stage in plan.nest.stages), default=1)
    elements = (plan.nest.extent.static or 0) * longest // (4 * tuning.MANY_TASKS)
    elements = min(max(elements, tuning.BLOCK_ELEMENTS), tuning.LARGEST_BLOCK_ELEMENTS)
    size = max(elements // (longest * count), 1) * count
    extent = axis.extent.static
    revisited = axis is not plan.nest.axes[-1]
    if revisited:
        size = min(size, tuning.BLOCK_ELEMENTS)
    cut = extent is None or (extent > size and (few or revisited))
    return Level(axis, size) if cut else None
