"""Matmuls and convolutions: a C++ routine multiplies; addressing and the epilogue are generated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    Buffer,
    DType,
    Index,
    IndexTest,
    Indirect,
    Load,
    Loop,
    Matmul,
    Reduce,
    SourceWriter,
    Store,
    as_index,
    ceil_divide,
    conjuncts,
    loaded,
    product,
    ravel,
)
from polyfuse.targets.cpu.collisions import ordered_stores
from polyfuse.targets.cpu.expressions import grouped, parameter_name, scalar_index
from polyfuse.targets.cpu.lanes import Lanes
from polyfuse.targets.cpu.statements import Place, StatementWriter

MULTIPLIED = frozenset({DType.F32, DType.F16, DType.BF16})


@dataclass(frozen=True)
class RoutineMatmul:
    """A matmul as the routine takes it. `left` is loaded where all of `inside` are at least 0."""

    nest: Loop
    left: Load
    right: Load
    batches: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inside: tuple[Index, ...]
    steps: tuple[Index, ...]  # as the routine's `Matmul` lists them
    in_panels: bool

    @property
    def stage(self) -> Loop:
        return self.nest.stages[0]


def panel_width(register_bytes: int) -> int:
    """The columns in a packed panel of the right operand: `PANEL` in the routines."""
    return 64 if register_bytes == 64 else register_bytes // 2


def as_routine_matmul(nest: Loop, register_bytes: int) -> RoutineMatmul | None:
    """The nest as a matmul that the routine can take, if it is one."""
    if (
        not nest.axes
        or (matmul := Matmul.of(nest)) is None
        or matmul.dot.results[0].dtype is not DType.F32
    ):
        return None
    stage, left, right = matmul.stage, loaded(matmul.left), loaded(matmul.right)
    if left is None or right is None:
        return None
    tests = [] if left.mask is None else conjuncts(left.mask)
    inside = tuple(test.index for test in tests if isinstance(test, IndexTest))
    of_left = left.address.symbols.union(*(index.symbols for index in inside))
    of_right = right.address.symbols
    columns = tuple(axis for axis in nest.axes if axis not in of_left)
    width, own = panel_width(register_bytes), tuple(axis for axis in columns if axis in of_right)
    if in_panels := _is_in_panels(right, stage, own, width):
        columns = own
    while not in_panels and len(columns) > 1 and right.address.stride_over(columns) is None:
        columns = columns[1:]  # Such as a batch that shares one left operand.
    rows = tuple(axis for axis in nest.axes if axis in of_left and axis not in of_right)
    batches = tuple(axis for axis in nest.axes if axis not in (*rows, *columns))
    *taps, run = stage.axes
    written = {access.buffer.root for access in nest.accesses if isinstance(access, Store)}
    if (
        not {left.dtype, right.dtype} <= MULTIPLIED
        or not columns
        or right.mask is not None
        or len(inside) < len(tests)
        or any(run in index.symbols for index in inside)
        or any(isinstance(symbol, Indirect) for symbol in of_left | of_right)
        or not written.isdisjoint([left.buffer.root, right.buffer.root])
        or ordered_stores(nest.accesses)
    ):
        return None
    row_step = None if taps or inside else left.address.stride_over(rows)
    steps = (
        left.address.stride(run),
        as_index(0) if row_step is None else row_step,
        as_index(width) if in_panels else right.address.stride_over(stage.axes),
        as_index(1) if in_panels else right.address.stride_over(columns),
    )
    known = tuple(step for step in steps if step is not None)
    if len(known) < len(steps):
        return None
    return RoutineMatmul(nest, left, right, batches, rows, columns, inside, known, in_panels)


def _is_in_panels(right: Load, stage: Loop, columns: Sequence[Axis], width: int) -> bool:
    """Whether its buffer is `[panels, depth, width]`. The routine then reads whole panels."""
    count = product(axis.extent for axis in columns).static
    if right.dtype is not DType.F32 or count is None or count <= width:
        return False
    panels = Buffer.dense("", DType.F32, [ceil_divide(count, width), stage.extent, width])
    column = ravel(columns)
    address = panels.address([column // width, ravel(stage.axes), column % width])
    return right.buffer.numel == panels.numel and right.address == address


class MatmulWriter:
    """Writes the functions that the routine calls. `unpacking` defines the kernel's parameters."""

    def __init__(self, out: SourceWriter, matmul: RoutineMatmul, unpacking: str) -> None:
        self.out, self.matmul, self.unpacking = out, matmul, unpacking

    def write(self, register_bytes: int, narrow: bool) -> None:
        """Write the routine's callbacks, and the entry point `run`."""
        out, p = self.out, self.matmul
        *taps, run = p.stage.axes
        with out.block(
            "static const void* left(const Word* arguments, i64 batch, i64 row, i64 tap) {", "}\n"
        ):
            self._begin()
            define_axes(out, p.rows, "row")
            define_axes(out, taps, "tap")
            if p.inside:
                outside = " || ".join(f"{scalar_index(index)} < 0" for index in p.inside)
                out.line(f"if ({outside}) return nullptr;")
            out.line(f"return {start_of(p.left, [run])};")
        with out.block("static const void* right(const Word* arguments, i64 batch) {", "}\n"):
            self._begin()
            out.line(f"return {start_of(p.right, [*p.stage.axes, *p.columns])};")
        axes = p.batches, p.rows, p.columns
        write_finish(out, p.nest, axes, self.unpacking, register_bytes, narrow)
        extents = [
            product(axis.extent for axis in axes)
            for axes in (p.batches, p.rows, p.columns, taps, [run])
        ]
        fields = [*map(scalar_index, [*extents, *p.steps]), *formats(p.left, p.right)]
        if p.in_panels:
            out.line(f"static_assert(PANEL == {panel_width(register_bytes)});\n")
        fields += [str(p.in_panels).lower(), "left", "right", "finish"]
        write_run(out, self.unpacking, "multiply", fields)

    def _begin(self) -> None:
        self.out.line(self.unpacking)
        define_axes(self.out, self.matmul.batches, "batch")


def write_finish(
    out: SourceWriter,
    nest: Loop,
    axes: tuple[Sequence[Axis], ...],
    unpacking: str,
    register_bytes: int,
    narrow: bool,
) -> None:
    """The callback that runs the epilogue. `axes` are the batches, the rows and the columns."""
    batches, rows, (*outer, inner) = axes
    lanes, statements = Lanes(nest.body, inner, register_bytes, narrow), plain_statements(out)
    (total,) = (x for s in nest.stages[0].body if isinstance(s, Reduce) for x in s.results)
    parameters = "i64 batch, Range rows, Range columns, const f32* sums, i64 stride"
    with out.block(f"static void finish(const Word* arguments, {parameters}) {{", "}\n"):
        out.line(unpacking)
        define_axes(out, batches, "batch")
        with out.block(
            "for (i64 row = rows.first; row < rows.last(); ++row, sums += stride) {", "}"
        ):
            define_axes(out, rows, "row")
            with out.block("for (i64 column = columns.first; column < columns.last();) {", "}"):
                length = grouped(inner.extent)
                define_axes(out, outer, f"u64(column) / {length}")
                out.line(f"const i64 first = {f'u64(column) % {length}' if outer else 'column'};")
                out.line(
                    f"const i64 count = smaller<i64>({length} - first, columns.last() - column);"
                )
                start = f"reinterpret_cast<const {total.dtype}*>(sums)"
                out.line(f"const auto sum = {start} + (column - columns.first) - first;")
                body = f"[&](i64 {inner}, auto where) PF_LAMBDA {{"
                with out.block(f"sweep<{lanes.count}, true>(first, first + count, {body}", "});"):
                    name = statements.name(total)
                    out.line(f"const auto {name} = load<{lanes.count}>(sum + {inner}, where);")
                    for statement in nest.body:
                        if not isinstance(statement, Loop):
                            statements.write(statement, lanes)
                out.line("column += count;")


def formats(*operands: Load) -> list[str]:
    return [f"Format::{operand.dtype}" for operand in operands]


def write_run(out: SourceWriter, unpacking: str, routine: str, fields: Sequence[str]) -> None:
    opening = "static void run(const Word* arguments, int rank, int size, TeamServices* services) {"
    with out.block(opening, "}\n"):
        out.line(unpacking)
        out.line(f"{routine}({{arguments, {', '.join(fields)}}}, {{rank, size, services}});")


def plain_statements(out: SourceWriter) -> StatementWriter:
    """A writer whose accesses go straight to their buffers."""
    return StatementWriter(out, lambda touch: Place(parameter_name(touch.buffer), touch.address))


def define_axes(out: SourceWriter, axes: Sequence[Axis], position: str) -> None:
    """Define each axis from the row-major position among them."""
    for number, axis in enumerate(axes):
        below = product(later.extent for later in axes[number + 1 :])
        text = position if below == 1 else f"u64({position}) / {grouped(below)}"
        text = f"u64({text}) % {grouped(axis.extent)}" if number else text
        out.line(f"const i64 {axis} = {text};")


def start_of(load: Load, axes: Sequence[Axis]) -> str:
    """A pointer to what is loaded where these axes are 0."""
    address = load.address.substitute(dict.fromkeys(axes, as_index(0)))
    return Place(parameter_name(load.buffer), address).pointer()
