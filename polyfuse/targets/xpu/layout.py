"""How a nest's iterations are mapped to work-groups, work-items and vector lanes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from polyfuse.sdk import (
    Axis,
    Index,
    Load,
    Loop,
    Op,
    Reduce,
    Store,
    access,
    as_index,
    ceil_divide,
    product,
)

_STEPS_PER_MEMBER = 4
_COALESCED_ITEMS = 16
_STRIP_VECTORS = 64
_LIGHT_OPERATIONS = 12
_WIDE_STATE_BYTES = 20  # Two lanes of more, such as the moments of f64, spill registers.


@dataclass(frozen=True)
class Settings:
    """What the tuner chooses, and what a layout must know of the device."""

    # Work-items in a work-group. A group of 1 suits a CPU: it loops, and needs no barrier.
    group_size: int
    # The most lanes in a work-item's vectors.
    width: int
    # Work-items that exchange values by shuffles; with 1, there is no subgroup operation.
    subgroup_size: int
    # Iterations that a lone work-item should run, to be worth starting.
    grain: int
    # Work-items that keep the device busy.
    busy_items: int
    local_bytes: int


@dataclass(frozen=True)
class Space:
    """The points of `axes`, in *units* of `width` neighbours along the last of them."""

    axes: tuple[Axis, ...]
    width: int = 1

    @cached_property
    def counts(self) -> list[Index]:
        """The units along each axis."""
        extents = [axis.extent for axis in self.axes] or [as_index(1)]
        return [*extents[:-1], ceil_divide(extents[-1], self.width)]

    @cached_property
    def units(self) -> Index:
        return product(self.counts)

    @property
    def is_ragged(self) -> bool:
        return self.width > 1 and access.divisor(self.axes[-1].extent) % self.width != 0


@dataclass(frozen=True)
class Layout:
    """A work-group holds `teams` teams of `team_size` work-items; a team runs a unit of `rows`.

    Vectors lie along the rows, or along each stage, up to `stage_width` wide. A lone work-item
    runs `run` units in turn or, `in_strips`, side by side, with the stage's loop outermost.
    With `tiled` loads, a work-group runs a square of side `tile` over the last two axes of `rows`.
    """

    rows: Space
    teams: int
    team_size: int = 1
    across_rows: bool = False
    stage_width: int = 1
    run: int = 1
    in_strips: bool = False
    tile: int = 0
    tiled: tuple[Load, ...] = ()

    @property
    def blocks(self) -> list[Index]:
        """The shape of the grid of work-groups."""
        if self.tile:
            extents = [axis.extent for axis in self.rows.axes]
            return extents[:-2] + [ceil_divide(extent, self.tile) for extent in extents[-2:]]
        if self.in_strips:
            return [*self.rows.counts[:-1], ceil_divide(self.rows.counts[-1], self.run)]
        return [ceil_divide(self.rows.units, self.teams * self.run)]

    @property
    def groups(self) -> Index:
        return product(self.blocks)

    def stage(self, stage: Loop) -> Space:
        return Space(stage.axes, _fitting_width(stage.axes[-1], self.stage_width))


def choose_layout(nest: Loop, settings: Settings) -> Layout:
    settings = replace(settings, width=_affordable_width(nest, settings))
    if not nest.stages:
        return _tiles(nest, settings) or _with_runs(_pointwise(nest, settings), nest, settings)
    layout = _across_rows(nest, settings) or _along_stages(nest, settings)
    return _with_runs(layout, nest, settings)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _fitting_width(axis: Axis, width: int) -> int:
    while width > max(axis.extent.hint, 1):
        width //= 2
    return width


def _affordable_width(nest: Loop, settings: Settings) -> int:
    """On a GPU the work-items are the SIMD lanes, so their own vectors only cost registers."""
    if settings.group_size == 1:
        return settings.width
    operations = sum(isinstance(statement, Op) for statement in nest.statements())
    itemsize = max((a.buffer.dtype.itemsize for a in nest.accesses), default=1)
    if itemsize <= 2 and operations <= _LIGHT_OPERATIONS:
        return settings.width
    state = sum(_state_bytes(stage) for stage in nest.stages)
    loaded = max(
        sum(max(s.dtype.itemsize, 4) for s in loop.body if isinstance(s, Load))
        for loop in (nest, *nest.stages)
    )
    if state > _WIDE_STATE_BYTES:
        return 1
    return min(settings.width, 4 if 2 * state + loaded <= 32 else 2)


def _state_bytes(stage: Loop) -> int:
    reductions = (statement for statement in stage.body if isinstance(statement, Reduce))
    return sum(dtype.itemsize for reduction in reductions for dtype in reduction.combiner.dtypes)


def _row_bytes(nest: Loop) -> int:
    return sum(array.numel.hint * array.dtype.itemsize for array in nest.locals)


def _rows_along(nest: Loop, axis: Axis, settings: Settings) -> Space:
    others = tuple(other for other in nest.axes if other is not axis)
    return Space((*others, axis), _fitting_width(axis, settings.width))


def _pointwise(nest: Loop, settings: Settings) -> Layout:
    rows = _rows_along(nest, nest.axes[-1], settings) if nest.axes else Space(())
    return Layout(rows, settings.group_size)


def _tiles(nest: Loop, settings: Settings) -> Layout | None:
    """Tiles, if some loads are contiguous along another axis than the stores."""
    if (other := access.transposed_axis(nest)) is None:
        return None
    stores = [s for s in nest.accesses if isinstance(s, Store)]
    along = nest.axes[-1]
    if all(access.contiguous_axis(store, nest.axes) is other for store in stores):
        along, other = other, along
    written = {store.buffer for store in stores}
    loads = tuple(
        load
        for load in access.transposable(nest, other)
        if isinstance(load, Load) and load.buffer not in written
        if access.step(load.address, along) not in (0, 1)
    )
    shortest = min(along.extent.hint, other.extent.hint)
    tile = 64 if settings.group_size == 1 else 32 if shortest >= 32 else 16
    size = tile * (tile + 1) * sum(load.dtype.itemsize for load in loads)
    if not loads or shortest < 16 or size > settings.local_bytes:
        return None
    outer = tuple(axis for axis in nest.axes if axis is not along and axis is not other)
    width = min(settings.width, max(tile * tile // settings.group_size, 1))
    return Layout(Space((*outer, other, along), width), settings.group_size, tile=tile, tiled=loads)


def _across_rows(nest: Loop, settings: Settings) -> Layout | None:
    """Neighbouring lanes take neighbouring rows, for a column reduction or a tiny stage."""
    if not nest.axes:
        return None
    length = max(stage.extent.hint for stage in nest.stages)
    inner = max(stage.axes[-1].extent.hint for stage in nest.stages)
    axis = access.column_axis(nest)
    if axis is None and length <= 64 and inner < min(8, nest.axes[-1].extent.hint):
        axis = nest.axes[-1]
    if axis is None:
        return None
    rows, group = _rows_along(nest, axis, settings), settings.group_size
    size = 1
    if all(stage.kind != "scan" for stage in nest.stages):
        wanted = min(settings.busy_items // max(rows.units.hint, 1), length // _STEPS_PER_MEMBER)
        side_by_side = min(_COALESCED_ITEMS, _power_of_two(rows.units.hint))
        size = min(_power_of_two(wanted), max(group // side_by_side, 1))
    exchanged = group * sum(map(_state_bytes, nest.stages)) * (size > 1)
    if (group // size * _row_bytes(nest) + exchanged) * rows.width > settings.local_bytes:
        return None
    return Layout(rows, group // size, size, across_rows=True)


def _along_stages(nest: Loop, settings: Settings) -> Layout:
    group = settings.group_size
    layout = Layout(Space(nest.axes), group, stage_width=settings.width)
    units = max(layout.stage(stage).units.hint for stage in nest.stages)
    size = _power_of_two(max(units // _STEPS_PER_MEMBER, min(units, _COALESCED_ITEMS)))
    while size < group and group // size * _row_bytes(nest) > settings.local_bytes:
        size *= 2
    size = min(size, group)
    return replace(layout, teams=group // size, team_size=size)


def _with_runs(layout: Layout, nest: Loop, settings: Settings) -> Layout:
    if settings.group_size > 1:
        return layout
    if layout.across_rows and _may_interchange(nest):
        return replace(layout, run=_STRIP_VECTORS, in_strips=True)
    unit = layout.rows.width * max(sum(stage.extent.hint for stage in nest.stages), 1)
    return replace(layout, run=max(settings.grain // unit, 1))


def _may_interchange(nest: Loop) -> bool:
    """Whether the nest is one long reduction, whose earlier statements may be repeated."""
    if len(nest.stages) != 1 or (stage := nest.stages[0]).kind != "reduce":
        return False
    written = {store.buffer for store in nest.accesses if isinstance(store, Store)}
    before = [s for s in nest.body[: nest.body.index(stage)] if isinstance(s, (Load, Store))]
    return stage.extent.hint >= 16 and written.isdisjoint(s.buffer for s in before)
