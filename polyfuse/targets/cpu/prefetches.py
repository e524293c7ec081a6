"""Software prefetches.

One core is limited by how many lines it has in flight. The hardware's prefetcher starts afresh
at each page and at each row that an index picks, and idles while a cached row is computed on.
A prefetch never faults, so its address needs no bounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from polyfuse.sdk import (
    Argument,
    Axis,
    Buffer,
    Const,
    Index,
    Indirect,
    Load,
    Loop,
    Slot,
    Statement,
    Store,
    as_index,
    dependencies,
    needed_for,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.expressions import parameter_name, scalar_index
from polyfuse.targets.cpu.lanes import CACHE_LINE, Pattern
from polyfuse.targets.cpu.loops import Level
from polyfuse.targets.cpu.nontemporal_stores import typical_bytes
from polyfuse.targets.cpu.placement import Placement, variable
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.statements import Place, StatementWriter

_LONG_RUN = 16  # times the prefetch distance; little is then fetched past a run's end
_MOST_LINES = 4  # that are fetched for one vector of a gather
_REUSED = 8  # a buffer that a nest goes through this many times is in cache for most of them


class Prefetcher:
    """`tile_width` is the number of rows in a tile of a column reduction, or 0. If `is_cut`,
    the threads may each take less."""

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        statements: StatementWriter,
        tile_width: int,
        is_cut: bool,
    ) -> None:
        self._plan, self._placement, self._statements = plan, placement, statements
        self._tile_width, self._is_cut = tile_width, is_cut
        self._busiest = self._busiest_stage()
        self._upcoming: dict[Loop, dict[Indirect, Index]] = {}

    def look_ahead(self, loop: Loop) -> None:
        """Before the vector loop of `loop`, compute the rows that its indices pick next."""
        nest, lanes = self._plan.nest, self._plan.lanes(loop)
        picked = dict.fromkeys(k for touch in self._large(loop) for k in _indirects(touch))
        source = loop if any(k in loop.body for k in picked) else nest
        axis = next((axis for axis in reversed(source.axes) if axis is not lanes.axis), None)
        if axis is None or not picked:
            return
        needed = _sources(list(picked), source)
        if not needed or any(lanes.varies(s) or _is_rewritten(s, nest) for s in needed):
            return
        out = self._statements.out
        names = {k: f"{k}_later" for k in picked if k in needed}
        row_bytes = 4 * max(lanes.axis.extent.hint if lanes.axis else 1, 1)
        rows = min(tuning.PREFETCH_AHEAD_BYTES // row_bytes, tuning.MOST_GATHERED_ROWS)
        later = self._later_steps(source, axis, needed, rows)
        parameters = ", ".join(f"i64 {moved}" for moved in later)
        out.line(f"i64 {', '.join(names.values())};")
        with out.block(f"[&]({parameters}) PF_LAMBDA {{", f"}}({', '.join(later.values())});"):
            for statement in needed:
                self._statements.write(statement, lanes)
            for indirect, name in names.items():
                out.line(f"{name} = {indirect};")
        self._upcoming[loop] = {indirect: variable(name) for indirect, name in names.items()}

    def _later_steps(
        self, loop: Loop, axis: Axis, needed: list[Statement], rows: int
    ) -> dict[Axis, str]:
        """The axes at the prefetch distance. The end of a stage continues into the next row."""
        nest, extent = self._plan.nest, axis.extent
        ahead = f"{axis} + {max(tuning.PREFETCH_GATHERED_ROWS * self._jammed(loop), rows)}"
        row = next((a for a in reversed(nest.axes) if a is not self._plan.rows.axis), None)
        if loop is nest or row is None or not extent.static or not _is_closed(needed):
            return {axis: f"min<i64>({ahead}, {scalar_index(extent - 1)})"}
        next_row = f"min<i64>({row} + ({ahead}) / {extent}, {scalar_index(row.extent - 1)})"
        return {axis: f"({ahead}) % {extent}", row: next_row}

    def write(self, loop: Loop) -> None:
        """Within the vector loop of `loop`, ask for the lines that later iterations need."""
        wanted = [*self._picked_later(loop), *self._sequential_later(loop)]
        if loop is self._plan.nest and not loop.stages and self._plan.across is None:
            wanted += [x for touch in loop.accesses for x in self._shuffled_later(touch)]
        lines = {(buffer, at - at.constant % 16): None for buffer, at in wanted}
        for buffer, address in lines:
            pointer = Place(parameter_name(buffer), address).pointer()
            self._statements.out.line(
                f"prefetch<{self._plan.lanes(loop).count}>({pointer}, where);"
            )

    def _picked_later(self, loop: Loop) -> Iterator[tuple[Buffer, Index]]:
        upcoming = self._upcoming.get(loop, {})
        for touch in self._large(loop):
            if not touch.address.symbols.isdisjoint(upcoming):
                yield touch.buffer, touch.address.substitute(upcoming)

    def _sequential_later(self, loop: Loop) -> Iterator[tuple[Buffer, Index]]:
        plan = self._plan
        if self._busiest is not None:
            if loop is self._busiest:
                yield from self._next_in_row(loop)
        elif plan.across is not None:
            yield from _along(self._sequential(loop), plan.across, tuning.PREFETCH_TILE_ROWS)
        elif plan.rows.axis is not None and 0 < self._tile_width < plan.rows.axis.extent.hint:
            # The run ends where the tile does.
            yield from _along(self._sequential(loop), loop.axes[-1], self._jammed(loop))
        else:
            for touch in self._sequential(loop):
                yield touch.buffer, self._ahead(touch, loop)

    def _shuffled_later(self, touch: Load | Store) -> Iterator[tuple[Buffer, Index]]:
        """Gathers do not start the hardware's prefetcher. If they go through a large buffer one
        small piece at a time, in any order within a piece, a later piece is fetched in order."""
        nest, lanes, buffer = self._plan.nest, self._plan.rows, touch.buffer
        if lanes.axis is None or lanes.axis is not nest.axes[-1]:
            return
        is_large = typical_bytes(buffer) >= tuning.PREFETCH_ABOVE_BYTES
        is_gathered = lanes.stride(touch.address) is None and self._placement.is_plain(touch)
        if not is_large or not is_gathered:
            return
        start, piece, inner = as_index(0), buffer.span, list(nest.axes)
        while len(inner) > 1 and (stride := touch.address.stride(inner[0])) is not None:
            if not piece.hint / 2 < stride.hint * inner[0].extent.hint <= piece.hint:
                break
            start, piece = start + inner.pop(0).index * stride, stride
        position = as_index(0)
        for axis in inner:
            position = position * axis.extent + axis.index
        steps = max(math.prod(axis.extent.hint for axis in inner), 1)
        each = -(-piece.hint * lanes.count // steps)  # elements for a vector
        size = buffer.dtype.itemsize
        line, ahead = CACHE_LINE // size, tuning.PREFETCH_AHEAD_BYTES // size
        if each > _MOST_LINES * line or 2 * each < lanes.count:
            return
        if piece.hint * size <= tuning.PREFETCH_ROW_BYTES:
            first = start + piece + ahead + position * each // lanes.count
        elif not _indirects(touch):
            first = touch.address + ahead
        else:
            return
        yield from ((buffer, first + at) for at in range(0, each, line))

    def _ahead(self, touch: Load | Store, loop: Loop) -> Index:
        """The address to prefetch. Jammed rows that are adjacent are fetched in address order."""
        lanes, jammed = self._plan.lanes(loop), self._jammed(loop)
        ahead = tuning.PREFETCH_AHEAD_BYTES * jammed // touch.buffer.dtype.itemsize
        if (gap := self._to_later_run(touch, loop, ahead)) is not None:
            return touch.address + gap
        if jammed == 1 or lanes.axis is None or self._is_cut:
            return touch.address + ahead
        if touch.address.stride(row := loop.axes[-1]) != lanes.axis.extent:
            return touch.address + ahead
        first = variable(Level(row).first)
        in_order = lanes.axis.index * jammed + (row.index - first) * lanes.count
        start = touch.address.substitute({row: first, lanes.axis: in_order})
        return start + max(ahead, jammed * lanes.axis.extent.hint)

    def _to_later_run(self, touch: Load | Store, loop: Loop, ahead: int) -> Index | None:
        """Where a stage takes short runs with others' data between, as a batch norm's does."""
        along = self._plan.lanes(loop).axis
        if loop is self._plan.nest or len(loop.axes) < 2 or along is not loop.axes[-1]:
            return None
        stride, run = touch.address.stride(loop.axes[-2]), max(loop.axes[-1].extent.hint, 1)
        if stride is None or stride.hint <= run or run > _LONG_RUN * ahead:
            return None
        return stride * -(-ahead // run)

    def _next_in_row(self, busiest: Loop) -> Iterator[tuple[Buffer, Index]]:
        """The stages' addresses in later rows. Stages after the busiest look one row less ahead."""
        nest = self._plan.nest
        rows = -(-tuning.PREFETCH_AHEAD_BYTES // max(4 * busiest.extent.hint, 1))
        for number, stage in enumerate(nest.stages):
            touches = [self._seen_from(busiest, stage, touch) for touch in self._sequential(stage)]
            steps = rows - (number > nest.stages.index(busiest))
            yield from _along((x for x in touches if x is not None), nest.axes[-1], steps)

    def _seen_from(self, busiest: Loop, stage: Loop, touch: Load | Store) -> Load | Store | None:
        """An access in terms of the axes of `busiest` that covers what `touch` of `stage` does."""
        lanes = self._plan.lanes(busiest)
        if stage.axes == busiest.axes and self._plan.lanes(stage).axis is lanes.axis:
            return touch
        for own in busiest.accesses:
            if (
                own.buffer is touch.buffer
                and stage.extent == busiest.extent
                and not _indirects(own)
            ):
                if lanes.axis is not None and lanes.pattern(own) is Pattern.CONTIGUOUS:
                    return own
        return None

    def _busiest_stage(self) -> Loop | None:
        """The costliest of several stages over a row of moderate length, which fetches for all."""
        plan, stages = self._plan, self._plan.nest.stages
        if plan.rows.axis is not None or len(stages) < 2 or not plan.nest.axes:
            return None
        if stages[0].extent.hint * 4 > tuning.PREFETCH_ROW_BYTES:
            return None
        busiest = max(stages, key=lambda stage: plan.stage_cycles[stage] * stage.extent.hint)
        seen = (self._seen_from(busiest, s, touch) for s in stages for touch in self._sequential(s))
        return busiest if all(touch is not None for touch in seen) else None

    def _jammed(self, loop: Loop) -> int:
        return self._plan.jammed(loop) if self._tile_width > self._plan.rows.count else 1

    def _large(self, loop: Loop) -> Iterator[Load | Store]:
        """The contiguous accesses of `loop` that are the nest's first to a large buffer."""
        nest, lanes = self._plan.nest, self._plan.lanes(loop)
        if lanes.axis is None or loop.stages:
            return
        earlier = () if loop is nest else nest.stages[: nest.stages.index(loop)]
        row_bytes = 4 * loop.extent.hint * max(min(self._tile_width, nest.extent.hint), 1)
        stays = row_bytes <= tuning.PREFETCH_ROW_BYTES
        cached = {touch.buffer for stage in earlier for touch in stage.accesses if stays}
        for touch in loop.accesses:
            if touch.buffer in cached or not self._placement.is_plain(touch):
                continue
            # A mask mostly holds if it is for whole vectors, or the buffer has the loop's size.
            is_small = 2 * touch.buffer.span.hint < self._plan.iterations(loop)
            if touch.mask is not None and lanes.varies(touch.mask) and is_small:
                continue
            if typical_bytes(touch.buffer) >= tuning.PREFETCH_ABOVE_BYTES:
                if lanes.pattern(touch) is Pattern.CONTIGUOUS:
                    yield touch

    def _sequential(self, loop: Loop) -> Iterator[Load | Store]:
        iterations = self._plan.iterations(loop)
        touches = [x for x in self._large(loop) if not _indirects(x) and not _is_reflected(x, loop)]
        others = touches if loop is self._plan.nest else ()
        for touch in touches:
            if touch.buffer.span.hint * _REUSED > iterations and not self._trails(touch, others):
                yield touch

    def _trails(self, touch: Load | Store, touches: Iterable[Load | Store]) -> bool:
        """Whether another access was at this address a step of some axis ago, as in a stencil."""
        axes = (axis for axis in self._plan.nest.axes if axis is not self._plan.rows.axis)
        near = tuning.PREFETCH_ROW_BYTES // touch.buffer.dtype.itemsize
        strides = (touch.address.stride(axis) for axis in axes)
        ahead = {touch.address + x for x in strides if x is not None and 0 < x.hint <= near}
        return any(other.buffer is touch.buffer and other.address in ahead for other in touches)


def _along(
    touches: Iterable[Load | Store], axis: Axis, steps: int
) -> Iterator[tuple[Buffer, Index]]:
    for touch in touches:
        if (stride := touch.address.stride(axis)) is not None and stride != 0:
            yield touch.buffer, touch.address + stride * steps


def _is_reflected(touch: Load | Store, loop: Loop) -> bool:
    """Whether it is a border's, which goes backwards over what the interior has fetched."""
    strides = (touch.address.stride(axis) for axis in loop.axes)
    return touch.mask is not None and any(x is not None and x.hint < 0 for x in strides)


def _indirects(touch: Load | Store) -> list[Indirect]:
    return [item for item in dependencies(touch) if isinstance(item, Indirect)]


def _sources(indirects: list[Indirect], loop: Loop) -> list[Statement]:
    """The statements of `loop` that compute these indices, in order; none if they need a `Slot`."""
    needed = needed_for(indirects, loop.body)
    return [] if any(isinstance(x, Slot) for s in needed for x in dependencies(s)) else needed


def _is_closed(statements: list[Statement]) -> bool:
    """Whether they use nothing of the current row's, and so are in bounds for any other."""
    used = (item for statement in statements for item in dependencies(statement))
    return all(isinstance(item, (Const, Argument)) or item in statements for item in used)


def _is_rewritten(statement: Statement, nest: Loop) -> bool:
    return isinstance(statement, Load) and any(
        isinstance(touch, Store) and touch.buffer is statement.buffer for touch in nest.accesses
    )
