"""Where a nest's accesses go, and what it fetches ahead of them."""

from __future__ import annotations

from collections.abc import Iterator

from polyfuse.sdk import Axis, Buffer, Index, Indirect, Load, Loop, Role, Size, SourceWriter, Store
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.expressions import memory_type, parameter_name, scalar_index
from polyfuse.targets.cpu.lanes import Pattern
from polyfuse.targets.cpu.loops import Level
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.statements import Place

# A tile's rows are a cache line longer than they need be, so that they fall on different sets.
_TILE_PADDING = 16


def local_arrays(nest: Loop) -> list[Buffer]:
    return list(dict.fromkeys(a.buffer for a in nest.accesses if a.buffer.role is Role.LOCAL))


def _variable(name: str) -> Index:
    """A variable of the generated code, for use in an address."""
    return Axis(name, Size("unbounded").index).index


class Memory:
    """The arrays that a thread keeps for one nest: locals, transposing tiles and private sums.

    `rows_at_once` is how many rows are in progress together, each with its own local arrays.
    """

    def __init__(self, out: SourceWriter, plan: Plan, rows_at_once: int) -> None:
        self._out, self._plan, self._rows_at_once = out, plan, rows_at_once
        self._tiles = {touch: f"tile{n}" for n, touch in enumerate(plan.transposed)}
        self._sums = {buffer: f"sums{n}" for n, buffer in enumerate(plan.summed)}
        self._streamed = {s for s in plan.nest.accesses if self._is_streamed(s)}

    def tile_shape(self) -> tuple[int, int]:
        """The steps of the axis across the lanes, and of that along them, in one tile."""
        assert self._plan.across is not None and self._plan.rows.axis is not None
        count = self._plan.rows.count
        across, along = self._plan.across.extent.static, self._plan.rows.axis.extent.static
        width = min(tuning.TRANSPOSE_WIDTH, across or tuning.TRANSPOSE_WIDTH)
        length = min(tuning.TRANSPOSE_LENGTH, along or tuning.TRANSPOSE_LENGTH)
        return width, -(-length // count) * count

    def declare(self) -> None:
        for buffer in local_arrays(self._plan.nest):
            self._array(parameter_name(buffer), buffer, buffer.span.hint * self._rows_at_once)
        for touch, name in self._tiles.items():
            width, length = self.tile_shape()
            self._array(name, touch.buffer, width * (length + _TILE_PADDING))
        for buffer, name in self._sums.items():
            total = "f64" if buffer.dtype.is_float else buffer.dtype
            count = scalar_index(buffer.span)
            self._out.line(f"RowSums<{buffer.dtype}, {total}> {name}({count});")

    def _array(self, name: str, like: Buffer, count: int) -> None:
        element = memory_type(like.dtype)
        if count * like.dtype.itemsize <= tuning.STACK_BYTES:
            self._out.line(f"alignas(64) {element} {name}[{count}];")
        else:
            self._out.line(f"Heap<{element}> heap_{name}({count});")
            self._out.line(f"{element}* const {name} = heap_{name}.data;")

    def end_row(self) -> None:
        for name in self._sums.values():
            self._out.line(f"{name}.end_row({tuning.ROWS_PER_FLUSH});")

    def finish(self) -> None:
        for buffer, name in self._sums.items():
            self._out.line(f"{name}.add_to({parameter_name(buffer)}, team);")
        if self._streamed:
            self._out.line("finish_streams();")

    def place(self, touch: Load | Store) -> Place:
        plan, buffer, axis = self._plan, touch.buffer, self._plan.rows.axis
        if buffer in self._sums:
            return Place(f"{self._sums[buffer]}.recent.data", touch.address)
        if axis is not None and buffer.role is Role.LOCAL:
            address = touch.address * self._rows_at_once
            if self._rows_at_once > plan.rows.count:
                address += axis.index - _variable(Level(axis).first)
            return Place(parameter_name(buffer), address, contiguous=True)
        if touch in self._tiles:
            assert axis is not None and plan.across is not None
            row, column = (a.index - _variable(Level(a).first) for a in (plan.across, axis))
            address = row * (self.tile_shape()[1] + _TILE_PADDING) + column
            return Place(self._tiles[touch], address, contiguous=True)
        return Place(parameter_name(buffer), touch.address, streamed=touch in self._streamed)

    def transpose(self, kind: type[Load | Store]) -> None:
        """Fill the tiles of loads, or empty those of stores."""
        for touch, name in self._tiles.items():
            if not isinstance(touch, kind):
                continue
            assert self._plan.across is not None and self._plan.rows.axis is not None
            across, along = Level(self._plan.across), Level(self._plan.rows.axis)
            corner = {level.axis: _variable(level.first) for level in (across, along)}
            start = Place(parameter_name(touch.buffer), touch.address.substitute(corner)).pointer()
            memory = f"{start}, {scalar_index(touch.address.split(along.axis)[0])}"
            tile = f"{name}, {self.tile_shape()[1] + _TILE_PADDING}"
            width, length = (f"{level.last} - {level.first}" for level in (across, along))
            parts = (tile, memory, length, width) if kind is Load else (memory, tile, width, length)
            self._out.line(f"transpose({', '.join(parts)});")

    def _is_streamed(self, touch: Load | Store) -> bool:
        if not isinstance(touch, Store) or touch.mode != "set" or touch.buffer.role is Role.LOCAL:
            return False
        alone = all(a is touch or a.buffer is not touch.buffer for a in self._plan.nest.accesses)
        return alone and _bytes(touch.buffer) > tuning.STREAM_ABOVE_BYTES

    def prefetch(self, loop: Loop) -> None:
        """Ask for lines that later iterations need, from within the vector loop of `loop`."""
        wanted = {(buffer, at - at.constant % 16): None for buffer, at in self._ahead_of(loop)}
        for buffer, address in wanted:
            self._out.line(f"prefetch({Place(parameter_name(buffer), address).pointer()});")

    def _ahead_of(self, loop: Loop) -> Iterator[tuple[Buffer, Index]]:
        plan, nest = self._plan, self._plan.nest
        if plan.across is not None:
            return
        if (busiest := self._busiest_stage()) is None:
            if tuning.PREFETCH_AHEAD_BYTES:
                for touch in self._streams(loop):
                    ahead = tuning.PREFETCH_AHEAD_BYTES // touch.buffer.dtype.itemsize
                    yield touch.buffer, touch.address + ahead
        elif loop is busiest:
            # Memory would idle while a row in cache is computed on: fetch what comes next.
            for number, stage in enumerate(nest.stages):
                for touch in self._streams(stage):
                    step = touch.address.stride(nest.axes[-1])
                    if number > nest.stages.index(busiest):
                        yield touch.buffer, touch.address
                    elif step is not None:
                        yield touch.buffer, touch.address + step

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

    def _streams(self, loop: Loop) -> Iterator[Load | Store]:
        """The accesses of `loop` that are the nest's first to run through a large buffer."""
        plan, nest = self._plan, self._plan.nest
        lanes = plan.rows if loop is nest else plan.stages[loop]
        if lanes.axis is None or (loop is nest and nest.stages):
            return
        earlier = () if loop is nest else nest.stages[: nest.stages.index(loop)]
        cached = {touch.buffer for stage in earlier for touch in stage.accesses}
        for touch in loop.accesses:
            buffer, symbols = touch.buffer, touch.address.symbols
            if buffer in cached or touch in self._streamed or touch.mask is not None:
                continue
            if _bytes(buffer) < tuning.PREFETCH_ABOVE_BYTES or buffer.role is Role.LOCAL:
                continue
            if buffer in self._sums or any(isinstance(symbol, Indirect) for symbol in symbols):
                continue
            if lanes.pattern(touch) is Pattern.CONTIGUOUS:
                yield touch


def _bytes(buffer: Buffer) -> int:
    return buffer.span.hint * buffer.dtype.itemsize
