"""Loops over the units of a space."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from polyfuse.sdk import Axis, Index, ceil_divide, nonnegative, product
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.layout import Space
from polyfuse.targets.xpu.statements import Point
from polyfuse.targets.xpu.vector_accesses import Lanes

Visit = Callable[[Point], None]
_MOST_STEPS_WRITTEN_OUT = 2


class Walker:
    """Gives axes their values, and calls `visit` to emit the work at that point."""

    def __init__(self, index: Indexing) -> None:
        self.index = index

    def unravel(self, position: Index, counts: Sequence[Index]) -> list[Index]:
        coordinates = []
        for count in reversed(counts[1:]):
            coordinates.append(position % count)
            position = self.index.symbol(position // count)
        return [position, *reversed(coordinates)][: len(counts)]

    def bind(self, axes: Sequence[Axis], coordinates: Sequence[Index]) -> None:
        self.index.values.update(zip(axes, map(self.index, coordinates), strict=True))

    def lanes(self, width: int) -> tuple[Lanes, Index]:
        """A whole vector, and the number of each lane."""
        if width == 1:
            return Lanes(), ZERO
        lane = self.index.lane(width)
        return Lanes(lane), lane.index

    def where(self, lanes: Lanes, *slacks: Index) -> Lanes:
        """Those of the lanes where no slack is negative. None may grow from lane to lane."""
        index, both = self.index, self.index.arithmetic.both
        for slack in (slack for slack in slacks if not nonnegative(slack)):
            holds = index.test(slack, lanes.width)
            if holds.width > 1:
                lanes = replace(lanes, tail=both(lanes.tail, holds))
                first = slack.substitute({lanes.axis: ZERO})
                if nonnegative(first):
                    continue
                holds = index.test(first, 1)
            lanes = replace(lanes, guard=both(lanes.guard, holds))
        return lanes

    def along(
        self, space: Space, unit: Index, point: Point, visit: Visit, converged: bool = False
    ) -> None:
        """Visit one unit along the vectors' axis. If `converged`, control flow must not diverge."""
        index, width, spacing = self.index, space.width, space.vectors.spacing
        if width == 1:
            self.bind(space.axes[-1:], [unit] if space.axes else [])
            visit(point)
            return
        axis, lane = space.axis, index.lane(width)
        if any(unit.compounds()) or not nonnegative(unit):
            unit = index.symbol(unit, space.counts[space.vectors.along])
        start = space.first_point(unit)
        spread = {axis: start + lane.index * spacing}

        def whole() -> None:
            visit(Point(Lanes(lane, point.lanes.guard), spread))

        def partial() -> None:
            tail = index.less(lane.index * spacing, axis.extent - start)
            visit(Point(Lanes(lane, point.lanes.guard, tail), spread))

        last = start + (width - 1) * spacing
        if not space.is_ragged or nonnegative(axis.extent - 1 - last):
            whole()
        elif converged or (space.is_mostly_ragged and not index.arithmetic.is_cpu):
            partial()
        else:
            index.function.either(index.less(last, axis.extent), whole, partial)

    def at(
        self, space: Space, unit: Index, point: Point, visit: Visit, converged: bool = False
    ) -> None:
        """Visit the unit at a row-major position."""
        coordinates = self.unravel(unit, space.counts)
        own = coordinates.pop(space.vectors.along)
        self.bind([axis for axis in space.axes if axis is not space.axis], coordinates)
        self.along(space, own, point, visit, converged)

    def through(
        self, space: Space, start: Index, stop: Index, step: int, point: Point, visit: Visit
    ) -> None:
        """Visit `range(start, stop, step)`."""
        index = self.index
        if step > 1 or len(space.axes) <= 1 or space.vectors.along != -1:
            with index.count(start, stop, step) as unit:
                self.at(space, unit, point, visit)
            return
        # Line by line, so that the inner loop needs no division.
        *counts, length = space.counts
        everything = start == 0 and stop == space.units
        lines = (
            (ZERO, product(counts)) if everything else (start // length, ceil_divide(stop, length))
        )
        with index.count(*lines) as line:
            self.bind(space.axes[:-1], self.unravel(line, counts))
            first = ZERO if everything else index.extreme("max", start - line * length, 0)
            last = length if everything else index.extreme("min", stop - line * length, length)
            with index.count(first, last) as unit:
                self.along(space, unit, point, visit)

    def box(self, space: Space, item: Index, items: int, visit: Visit) -> None:
        """Share a small, static space among work-items."""
        index = self.index
        if items == 1 or space.units.constant > _MOST_STEPS_WRITTEN_OUT * items:
            self.through(space, item, space.units, items, Point(), visit)
            return
        for first in range(0, space.units.constant, items):
            with index.function.when(index.inside(item + first, space.units)):
                self.at(space, index.symbol(item + first, space.units), Point(), visit)
