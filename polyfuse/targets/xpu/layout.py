"""How a nest's iterations are mapped to work-groups, work-items and vector lanes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

from polyfuse.sdk import (
    Axis,
    Index,
    Load,
    Loop,
    Store,
    access,
    as_index,
    ceil_divide,
    minimum,
    product,
)

_MOST_HELD_STEPS = 16
_FEWEST_WHOLE_BLOCKS = 4


@dataclass(frozen=True)
class Vectors:
    """A work-item's lanes: `width` points of the axis at position `along`, `spacing` apart.

    Neighbouring lanes can be one wide access. Spaced ones leave the points between them to other
    work-items, so that narrow accesses coalesce.
    """

    width: int = 1
    along: int = -1
    spacing: int = 1


SCALARS = Vectors()


@dataclass(frozen=True)
class Space:
    """The points of `axes`, in *units* of one vector each."""

    axes: tuple[Axis, ...]
    vectors: Vectors = SCALARS

    @property
    def width(self) -> int:
        return self.vectors.width

    @property
    def axis(self) -> Axis:
        """The one that the vectors lie along."""
        return self.axes[self.vectors.along]

    @property
    def block(self) -> int:
        """The points that interleaved units cover between them."""
        return self.width * self.vectors.spacing

    @property
    def counts(self) -> Sequence[Index]:
        """The units along each axis."""
        return _units(self.axes, self.vectors)[0]

    @property
    def units(self) -> Index:
        return _units(self.axes, self.vectors)[1]

    @property
    def is_ragged(self) -> bool:
        return self.width > 1 and access.divisor(self.axis.extent) % self.block != 0

    @property
    def is_mostly_ragged(self) -> bool:
        """Whether so many vectors are partial that code for whole ones would only diverge."""
        return self.is_ragged and self.axis.extent.hint < _FEWEST_WHOLE_BLOCKS * self.block

    def first_point(self, unit: Index) -> Index:
        """Of the unit at that position along the vectors' axis."""
        return unit // self.vectors.spacing * self.block + unit % self.vectors.spacing


@lru_cache(1024)  # A nest's many layouts have few spaces.
def _units(axes: tuple[Axis, ...], vectors: Vectors) -> tuple[tuple[Index, ...], Index]:
    counts, (width, along, spacing) = (
        [axis.extent for axis in axes] or [as_index(1)],
        astuple(vectors),
    )
    extent, block = counts[along], width * spacing
    if spacing == 1:
        counts[along] = ceil_divide(extent, width)
    else:
        counts[along] = extent // block * spacing + minimum(extent % block, spacing)
    return tuple(counts), product(counts)


@dataclass(frozen=True)
class Layout:
    """A work-group holds `teams` teams of `team_size` work-items; a team runs a unit of rows.

    Neighbouring work-items are in one team or, `across_rows`, in neighbouring teams. Vectors lie
    in the `rows` or in each of the `stages`. Short stages that are `held` are written out, so that
    their loads overlap and their local arrays are registers. With `workers`, only so many teams
    are started, and each keeps its sums across rows in registers.

    A lone work-item runs `run` units in turn or, `in_strips`, side by side, with the stage's loop
    outermost. With a `tile`, a work-group runs a box of that shape over the last two axes, and
    first fetches its `transposed_loads` with the vectors of `stages[0]`.
    """

    teams: int
    team_size: int = 1
    across_rows: bool = False
    rows: Vectors = SCALARS
    stages: Sequence[Vectors] = ()
    held: bool = False
    workers: int = 0
    run: int = 1
    in_strips: bool = False
    tile: Sequence[int] = ()

    @staticmethod
    def of(rows: Mapping[str, int], stages: Sequence[Mapping[str, int]], **others: Any) -> Layout:
        """From its fields as JSON data."""
        return Layout(rows=Vectors(**rows), stages=[Vectors(**x) for x in stages], **others)

    @property
    def group_size(self) -> int:
        return self.teams * self.team_size

    def blocks(self, nest: Loop) -> list[Index]:
        """The shape of the grid of work-groups."""
        if self.tile:
            extents = [axis.extent for axis in nest.axes]
            return [*extents[:-2], *map(ceil_divide, extents[-2:], self.tile)]
        if self.workers:
            return [as_index(self.workers // self.teams)]
        rows = Space(nest.axes, self.rows)
        if self.in_strips:
            return [*rows.counts[:-1], ceil_divide(rows.counts[-1], self.run)]
        return [ceil_divide(rows.units, self.teams * self.run)]

    def spaces(self, nest: Loop) -> dict[Loop, Space]:
        """That of each stage."""
        pairs = zip(nest.stages, self.stages or [SCALARS] * len(nest.stages), strict=False)
        return {stage: Space(stage.axes, vectors) for stage, vectors in pairs}

    def held_steps(self, space: Space) -> int | None:
        """A work-item's steps through a stage, if they are written out."""
        if not self.held or (units := space.units.static) is None:
            return None
        steps = -(-units // self.team_size)
        return steps if steps <= _MOST_HELD_STEPS else None

    def keeps_locals_in_registers(self, nest: Loop) -> bool:
        spaces = {space for stage, space in self.spaces(nest).items() if stage.locals}
        return len(spaces) == 1 and self.held_steps(*spaces) is not None

    def tile_spaces(self) -> tuple[Space, Space]:
        """The tile as it is fetched, and as it is computed."""
        slow, fast = map(Axis, ("%slow", "%fast"), self.tile)
        return Space((fast, slow), self.stages[0]), Space((slow, fast), self.rows)


def with_last_axes(nest: Loop, *last: Axis) -> Loop:
    return Loop((*(axis for axis in nest.axes if axis not in last), *last), nest.body)


def for_tiles(nest: Loop) -> Loop | None:
    """The nest with its stores' axis last, after another that some loads are contiguous along."""
    if nest.stages or (slow := access.transposed_axis(nest)) is None:
        return None
    stores, fast = [s for s in nest.accesses if isinstance(s, Store)], nest.axes[-1]
    if all(access.contiguous_axis(store, nest.axes) is slow for store in stores):
        slow, fast = fast, slow
    ordered = with_last_axes(nest, slow, fast)
    return ordered if transposed_loads(ordered) else None


def transposed_loads(nest: Loop) -> list[Load]:
    *_, slow, fast = nest.axes
    written = {store.buffer for store in nest.accesses if isinstance(store, Store)}
    return [
        load
        for load in access.transposable(nest, slow)
        if isinstance(load, Load) and load.buffer not in written
        if access.step(load.address, fast) not in (0, 1)
    ]


def tile_bytes(nest: Loop, tile: Sequence[int]) -> int:
    return (tile[0] | 1) * tile[1] * sum(load.dtype.itemsize for load in transposed_loads(nest))


def row_bytes(nest: Loop) -> int:
    return sum(array.numel.hint * array.dtype.itemsize for array in nest.locals)
