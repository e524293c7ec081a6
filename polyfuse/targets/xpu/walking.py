"""Loops over the units of a space."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.sdk import Axis, Index, ceil_divide, product
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.layout import Space
from polyfuse.targets.xpu.statements import Point
from polyfuse.targets.xpu.vector_accesses import Lanes

Visit = Callable[[Point], None]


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

    def along(
        self, space: Space, unit: Index, point: Point, visit: Visit, converged: bool = False
    ) -> None:
        """Visit one unit along the last axis. If `converged`, control flow must not diverge."""
        index, width = self.index, space.width
        if width == 1:
            self.bind(space.axes[-1:], [unit] if space.axes else [])
            visit(point)
            return
        axis, lane = space.axes[-1], index.lane(width)
        start = index.symbol(unit, space.counts[-1]) * width
        spread = {axis: start + lane.index}

        def whole() -> None:
            visit(Point(Lanes(lane, point.lanes.guard), spread))

        def partial() -> None:
            tail = index.less(lane.index, axis.extent - start)
            visit(Point(Lanes(lane, point.lanes.guard, tail), spread))

        if not space.is_ragged:
            whole()
        elif converged:
            partial()
        else:
            index.function.either(index.less(start + (width - 1), axis.extent), whole, partial)

    def at(
        self, space: Space, unit: Index, point: Point, visit: Visit, converged: bool = False
    ) -> None:
        """Visit the unit at a row-major position."""
        *outer, last = self.unravel(unit, space.counts)
        self.bind(space.axes[:-1], outer)
        self.along(space, last, point, visit, converged)

    def through(
        self, space: Space, start: Index, stop: Index, step: int, point: Point, visit: Visit
    ) -> None:
        """Visit `range(start, stop, step)`."""
        index = self.index
        if step > 1 or len(space.axes) <= 1:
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
