"""Asking for cache lines before they are needed.

One core is limited by how many lines it has in flight. The hardware's prefetcher starts afresh
at each page and at each row that an index picks, and idles while a cached row is computed on.
A prefetch never faults, so its address needs no bounds.
"""

from __future__ import annotations

from collections.abc import Iterator

from polyfuse.sdk import (
    Axis,
    Buffer,
    Index,
    Indirect,
    Load,
    Loop,
    Slot,
    Statement,
    Store,
    dependencies,
    needed_for,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.expressions import parameter_name, scalar_index
from polyfuse.targets.cpu.lanes import Pattern
from polyfuse.targets.cpu.memory import Memory, typical_bytes, variable
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.statements import Place, StatementWriter

_REUSED = 8  # a buffer that a nest goes through this many times is in cache for most of them


class Prefetcher:
    """`tile_width` is the number of rows in a tile of a column reduction, or 0."""

    def __init__(
        self, plan: Plan, memory: Memory, statements: StatementWriter, tile_width: int
    ) -> None:
        self._plan, self._memory, self._statements = plan, memory, statements
        self._tile_width = tile_width
        self._busiest = self._busiest_stage()
        self._upcoming: dict[Loop, dict[Indirect, Index]] = {}

    def look_ahead(self, loop: Loop) -> None:
        """Before the vector loop of `loop`, compute the rows that its indices pick next."""
        lanes = self._plan.lanes(loop)
        axis = next((axis for axis in reversed(loop.axes) if axis is not lanes.axis), None)
        picked = dict.fromkeys(k for touch in self._large(loop) for k in _indirects(touch))
        if axis is None or not picked or not tuning.PREFETCH_GATHERED_ROWS:
            return
        needed = _sources(list(picked), loop)
        if not needed or any(lanes.varies(s) or _is_rewritten(s, self._plan.nest) for s in needed):
            return
        out = self._statements.out
        names = {k: f"{k}_later" for k in picked if k in needed}
        rows = max(tuning.PREFETCH_GATHERED_ROWS, self._jammed(loop))
        later = f"min<i64>({axis} + {rows}, {scalar_index(axis.extent - 1)})"
        out.line(f"i64 {', '.join(names.values())};")
        with out.block(f"[&](i64 {axis}) PF_LAMBDA {{", f"}}({later});"):
            for statement in needed:
                self._statements.write(statement, lanes)
            for indirect, name in names.items():
                out.line(f"{name} = {indirect};")
        self._upcoming[loop] = {indirect: variable(name) for indirect, name in names.items()}

    def write(self, loop: Loop) -> None:
        """Within the vector loop of `loop`, ask for the lines that later iterations need."""
        wanted = [*self._picked_later(loop), *self._streamed_later(loop)]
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

    def _streamed_later(self, loop: Loop) -> Iterator[tuple[Buffer, Index]]:
        plan, nest = self._plan, self._plan.nest
        if self._busiest is not None:
            if loop is self._busiest:
                yield from self._next_in_row(nest.stages.index(loop))
        elif plan.across is not None:
            yield from self._along(loop, plan.across, tuning.PREFETCH_TILE_ROWS)
        elif plan.rows.axis is not None and 0 < self._tile_width < plan.rows.axis.extent.hint:
            # The run ends where the tile does.
            yield from self._along(loop, loop.axes[-1], self._jammed(loop))
        elif tuning.PREFETCH_AHEAD_BYTES:
            ahead = tuning.PREFETCH_AHEAD_BYTES * self._jammed(loop)
            for touch in self._streams(loop):
                yield touch.buffer, touch.address + ahead // touch.buffer.dtype.itemsize

    def _next_in_row(self, busiest: int) -> Iterator[tuple[Buffer, Index]]:
        """What the later stages need of this row, and what the others need of the next."""
        nest = self._plan.nest
        for number, stage in enumerate(nest.stages):
            yield from self._along(stage, nest.axes[-1], int(number <= busiest))

    def _along(self, loop: Loop, axis: Axis, steps: int) -> Iterator[tuple[Buffer, Index]]:
        for touch in self._streams(loop):
            if (stride := touch.address.stride(axis)) is not None and stride != 0:
                yield touch.buffer, touch.address + stride * steps

    def _busiest_stage(self) -> Loop | None:
        """The costliest of several stages that all walk a row of moderate length alike."""
        plan, stages = self._plan, self._plan.nest.stages
        if plan.rows.axis is not None or len(stages) < 2 or not plan.nest.axes:
            return None
        if len({(stage.axes, plan.stages[stage].axis) for stage in stages}) > 1:
            return None
        if stages[0].extent.hint * 4 > tuning.PREFETCH_ROW_BYTES:
            return None
        return max(stages, key=plan.stage_cycles.__getitem__)

    def _jammed(self, loop: Loop) -> int:
        return self._plan.jammed(loop) if self._tile_width > self._plan.rows.count else 1

    def _large(self, loop: Loop) -> Iterator[Load | Store]:
        """The contiguous accesses of `loop` that are the nest's first to a large buffer."""
        nest, lanes = self._plan.nest, self._plan.lanes(loop)
        if lanes.axis is None or loop.stages:
            return
        earlier = () if loop is nest else nest.stages[: nest.stages.index(loop)]
        cached = {touch.buffer for stage in earlier for touch in stage.accesses}
        for touch in loop.accesses:
            if touch.buffer in cached or not self._memory.is_plain(touch) or touch.mask is not None:
                continue
            if typical_bytes(touch.buffer) >= tuning.PREFETCH_ABOVE_BYTES:
                if lanes.pattern(touch) is Pattern.CONTIGUOUS:
                    yield touch

    def _streams(self, loop: Loop) -> Iterator[Load | Store]:
        iterations = self._plan.iterations(loop)
        for touch in self._large(loop):
            if not _indirects(touch) and touch.buffer.span.hint * _REUSED > iterations:
                yield touch


def _indirects(touch: Load | Store) -> list[Indirect]:
    return [item for item in dependencies(touch) if isinstance(item, Indirect)]


def _sources(indirects: list[Indirect], loop: Loop) -> list[Statement]:
    """The statements of `loop` that compute these indices, in order; none if a fold has a part."""
    needed = needed_for(indirects, loop.body)
    return [] if any(isinstance(x, Slot) for s in needed for x in dependencies(s)) else needed


def _is_rewritten(statement: Statement, nest: Loop) -> bool:
    return isinstance(statement, Load) and any(
        isinstance(touch, Store) and touch.buffer is statement.buffer for touch in nest.accesses
    )
