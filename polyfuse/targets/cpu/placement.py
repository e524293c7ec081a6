"""Place each access of a nest: in its own buffer, or in an array that is private to a thread."""

from __future__ import annotations

from polyfuse.sdk import (
    Axis,
    Buffer,
    Index,
    Load,
    Loop,
    Role,
    Size,
    SourceWriter,
    Store,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.arrays import Arrays
from polyfuse.targets.cpu.blocking import transpose_shape
from polyfuse.targets.cpu.expressions import memory_type, parameter_name, scalar_index
from polyfuse.targets.cpu.loops import Level
from polyfuse.targets.cpu.nontemporal_stores import choose_nontemporal, row_start
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.statements import Place

# A tile's rows are a cache line longer than they need be, so that they fall on different sets.
_TILE_PADDING = 16


def variable(name: str) -> Index:
    """A variable of the generated code, for use in an address."""
    return Axis(name, Size("unbounded").index).index


class Placement:
    """The arrays that a thread keeps for one nest: locals, transposing tiles and private sums.

    `rows_at_once` is how many rows are in progress together, each with its own local arrays.
    """

    def __init__(self, out: SourceWriter, plan: Plan, rows_at_once: int) -> None:
        self._out, self._plan, self._rows_at_once = out, plan, rows_at_once
        self._tiles = {touch: f"tile{n}" for n, touch in enumerate(plan.transposed)}
        self._sums = {buffer: f"sums{n}" for n, buffer in enumerate(plan.summed)}
        self._short_rows = {
            rows.buffer: (f"short_rows{n}", rows) for n, rows in enumerate(plan.short_rows)
        }
        self._nontemporal = choose_nontemporal(plan)
        self.arrays = Arrays(out)

    def declare(self) -> None:
        for buffer in self._plan.nest.locals:
            self._array(parameter_name(buffer), buffer, buffer.span.hint * self._rows_at_once)
        for touch, name in self._tiles.items():
            width, length = transpose_shape(self._plan)
            self._array(name, touch.buffer, width * (length + _TILE_PADDING))
        for name, rows in self._short_rows.values():
            self._array(name, rows.buffer, rows.length * self._plan.rows.count)
        for buffer, name in self._sums.items():
            total = "f64" if buffer.dtype.is_float else str(buffer.dtype)
            kind, count = f"RowSums<{buffer.dtype}, {total}>", scalar_index(buffer.span)
            for part, element in ("recent", str(buffer.dtype)), ("total", total):
                self.arrays.reserve(f"{name}_{part}", element, f"{count} + {kind}::N")
            self._out.line(f"{kind} {name}({count}, {name}_recent, {name}_total);")

    def _array(self, name: str, like: Buffer, count: int) -> None:
        self.arrays.declare(name, memory_type(like.dtype), count, like.dtype.itemsize)

    def end_row(self) -> None:
        for name in self._sums.values():
            self._out.line(f"{name}.end_row({tuning.ROWS_PER_FLUSH});")

    def finish(self) -> None:
        for buffer, name in self._sums.items():
            self._out.line(f"{name}.add_to({parameter_name(buffer)}, team);")
        if self._nontemporal.stores:
            self._out.line("fence_nontemporal();")

    def place(self, touch: Load | Store) -> Place:
        plan, buffer, axis = self._plan, touch.buffer, self._plan.rows.axis
        if buffer in self._sums:
            return Place(f"{self._sums[buffer]}_recent", touch.address)
        if axis is not None and buffer.role is Role.LOCAL:
            address = touch.address * self._rows_at_once
            if self._rows_at_once > plan.rows.count:
                address += axis.index - variable(Level(axis).first)
            return Place(parameter_name(buffer), address, contiguous=True)
        if buffer in self._short_rows:
            name, rows = self._short_rows[buffer]
            return Place(name, rows.columns[touch] * plan.rows.count, contiguous=True)
        if touch in self._tiles:
            assert axis is not None and plan.across is not None
            row, column = (a.index - variable(Level(a).first) for a in (plan.across, axis))
            address = row * (transpose_shape(self._plan)[1] + _TILE_PADDING) + column
            return Place(self._tiles[touch], address, contiguous=True)
        nontemporal = touch in self._nontemporal.stores
        return Place(parameter_name(buffer), touch.address, nontemporal=nontemporal)

    def aligned_row(self, loop: Loop) -> str | None:
        """A pointer to the row that the vectors of `loop` must be aligned in, if there is one."""
        lead, axis = self._nontemporal.leads.get(loop), self._plan.lanes(loop).axis
        if lead is None or axis is None:
            return None
        return self.place(lead).pointer(row_start(lead, axis))

    def transpose(self, kind: type[Load | Store]) -> None:
        """Fill the tiles of loads, or empty those of stores."""
        for touch, name in self._tiles.items():
            if not isinstance(touch, kind):
                continue
            assert self._plan.across is not None and self._plan.rows.axis is not None
            across, along = Level(self._plan.across), Level(self._plan.rows.axis)
            corner = {level.axis: variable(level.first) for level in (across, along)}
            start = Place(parameter_name(touch.buffer), touch.address.substitute(corner)).pointer()
            memory = f"{start}, {scalar_index(touch.address.split(along.axis)[0])}"
            tile = f"{name}, {transpose_shape(self._plan)[1] + _TILE_PADDING}"
            width, length = (f"{level.last} - {level.first}" for level in (across, along))
            parts = (tile, memory, length, width) if kind is Load else (memory, tile, width, length)
            self._out.line(f"transpose({', '.join(parts)});")

    def transpose_short_rows(self, kind: type[Load | Store]) -> None:
        """Within a vector loop, transpose the short rows that it loads, or those that it stores."""
        for name, rows in self._short_rows.values():
            if rows.has(kind):
                function = "load_short_rows" if kind is Load else "store_short_rows"
                start = Place(parameter_name(rows.buffer), rows.start).pointer()
                shape = f"{self._plan.rows.count}, {rows.length}"
                self._out.line(f"{function}<{shape}>({start}, {name}, where);")

    def is_plain(self, touch: Load | Store) -> bool:
        """Whether an access is an ordinary, cached one to its own buffer."""
        diverted = touch in self._tiles or touch in self._nontemporal.stores
        return (
            not diverted and touch.buffer not in self._sums and touch.buffer.role is not Role.LOCAL
        )
