"""The generated functions that compute a block of an operand, and store it as dwords."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from polyfuse.sdk import (
    Axis,
    Index,
    Indirect,
    Load,
    Op,
    SourceWriter,
    Statement,
    Store,
    access,
    as_index,
    ceil_divide,
    dependencies,
    indices,
    needed_for,
    product,
)
from polyfuse.targets.cpu.expressions import grouped, parameter_name, scalar_index
from polyfuse.targets.cpu.lanes import CACHE_LINE, Lanes, Pattern
from polyfuse.targets.cpu.lookups import before_rounding
from polyfuse.targets.cpu.matmuls import (
    define_axes,
    plain_statements,
    start_of,
    write_finish,
    write_run,
)
from polyfuse.targets.cpu.packed_matmuls import Operand, PackedMatmul, TermOrder
from polyfuse.targets.cpu.packing_steps import DWORDS, PackingStep
from polyfuse.targets.cpu.statements import Place, StatementWriter

_PARAMETERS = "const Word* arguments, i64 batch, Range lines, Range blocks, f32* __restrict to"
_ROWS_IN_A_SET = 8  # that any L1 can hold
_CROWDED_STRIDE = 512  # A block's rows at multiples of so many bytes need more sets than they get.


def write_packed_matmul(
    out: SourceWriter, p: PackedMatmul, unpacking: str, register_bytes: int, narrow: bool
) -> None:
    """Write the routine's callbacks, and the entry point `run`."""
    m, order = p.matmul, p.order(register_bytes // 4)
    sides = []
    for name, operand in (("left", p.left), ("right", p.right)):
        with out.block(f"static void {name}({_PARAMETERS}, i64 stride) {{", "}\n"):
            out.line(unpacking)
            _Packer(out, p, operand, register_bytes, narrow).write()
        sides.append(f"{{{scalar_index(operand.lines)}, {operand.along_depth:d}, {name}}}")
    write_finish(
        out, m.nest, (p.left.batches, p.left.axes, m.columns), unpacking, register_bytes, narrow
    )
    if p.group is not None:
        _write_group(out, p, p.group, unpacking, register_bytes)
    batches = product(axis.extent for axis in p.left.batches)
    counts = batches, ceil_divide(m.stage.extent, order.block), as_index(order.dwords)
    fields = [
        *map(scalar_index, counts),
        *sides,
        "finish",
        "nullptr" if p.group is None else "group",
    ]
    stored = _stored_as_dwords(p, p.right, order)
    is_located = _write_locate(out, p.right, stored, order.block, unpacking, register_bytes)
    fields += ["locate" if is_located else "nullptr", scalar_index(_line_dwords(p, stored, order))]
    write_run(out, unpacking, f"multiply_packed<Unit::{p.unit.name}>", fields)


def _write_group(
    out: SourceWriter, p: PackedMatmul, group: Indirect, unpacking: str, register_bytes: int
) -> None:
    with out.block("static i64 group(const Word* arguments, i64 row) {", "}\n"):
        out.line(unpacking)
        define_axes(out, p.left.axes, "row")
        _write_scalars(out, needed_for([group], p.right.body), register_bytes)
        out.line(f"return {group};")


def _stored_as_dwords(p: PackedMatmul, x: Operand, order: TermOrder) -> Load | None:
    """The operand's load, if its lines can be copied as they are."""
    load = x.value
    if not isinstance(load, Load) or load.mask is not None or not order.is_natural:
        return None
    is_fixed = all(x.depth not in index.symbols for s in x.body[:-1] for index in indices(s))
    is_dense = x.along_depth and load.address.stride(x.depth) == 1
    return load if is_fixed and is_dense and load.dtype is p.unit.term else None


def _line_dwords(p: PackedMatmul, stored: Load | None, order: TermOrder) -> Index:
    """How far apart the right operand's lines are, if they can be read in place; else 0."""
    x = p.right
    if stored is None or access.divisor(x.depth.extent) % order.block:
        return as_index(0)
    is_picked = any(
        not index.symbols.isdisjoint(x.axes) for s in x.body[:-1] for index in indices(s)
    )
    step = None if is_picked else stored.address.stride_over(x.axes)
    return (
        as_index(0) if step is None or access.divisor(step) % order.terms else step // order.terms
    )


def _write_locate(
    out: SourceWriter,
    x: Operand,
    stored: Load | None,
    block: int,
    unpacking: str,
    register_bytes: int,
) -> bool:
    if (load := x.main_load if stored is None else stored) is None:
        return False
    if stored is None and any(isinstance(s, Indirect) for s in load.address.symbols):
        return False
    parameters = "const Word* arguments, i64 batch, i64 line, i64 block"
    with out.block(f"static const void* locate({parameters}) {{", "}\n"):
        out.line(unpacking)
        define_axes(out, x.batches, "batch")
        define_axes(out, x.axes, "line")
        out.line(f"const i64 {x.depth} = block * {block};")
        _write_scalars(out, () if stored is None else x.body[:-1], register_bytes)
        out.line(f"return {start_of(load, [])};")
    return True


def _write_scalars(out: SourceWriter, body: Sequence[Statement], register_bytes: int) -> None:
    statements, scalars = plain_statements(out), Lanes((), None, register_bytes, False)
    for statement in body:
        statements.write(statement, scalars)


class _Packer:
    """Writes one operand's function. Whole blocks and a ragged last one have separate code."""

    def __init__(
        self,
        out: SourceWriter,
        p: PackedMatmul,
        operand: Operand,
        register_bytes: int,
        narrow: bool,
    ) -> None:
        self.out, self.p, self.operand = out, p, operand
        self.register_bytes, self.narrow = register_bytes, narrow
        self.order = p.order(register_bytes // 4)

    def write(self) -> None:
        if (load := _stored_as_dwords(self.p, self.operand, self.order)) is not None:
            return self._write_copy(load)
        whole = self.operand.depth.extent // self.order.block
        self.out.line(f"const i64 whole = smaller<i64>(blocks.last(), {scalar_index(whole)});")
        if whole != 0:
            self._write_blocks("blocks.first", "whole", is_last=False)
        if access.divisor(self.operand.depth.extent) % self.order.block:
            self._write_blocks("larger(blocks.first, whole)", "blocks.last()", is_last=True)

    def _write_copy(self, load: Load) -> None:
        x, out = self.operand, self.out
        define_axes(out, x.batches, "batch")
        step = load.address.stride_over(x.axes) if x is self.p.right else None
        ahead = "0" if step is None else f"lines.count * ({scalar_index(step)})"
        terms = f"{{blocks.first * {self.order.block}, blocks.count * {self.order.block}}}"
        with out.block("for (i64 line = lines.first; line < lines.last(); ++line) {", "}"):
            define_axes(out, x.axes, "line")
            _write_scalars(out, x.body[:-1], self.register_bytes)
            row = f"{start_of(load, [x.depth])}, {scalar_index(x.depth.extent)}"
            out.line(f"copy_terms(to + (line - lines.first) * stride, {row}, {terms}, {ahead});")

    def _write_blocks(self, first: str, limit: str, is_last: bool) -> None:
        out, x, dwords = self.out, self.operand, self.order.dwords
        vectors = PackingStep(x, self.order, is_last, self.register_bytes, self.narrow)
        line, block, step = vectors.line, vectors.block, vectors.inner
        blocks = f"for (i64 {block} = {first}; {block} < {limit}; ++{block}) {{", "}"
        done = f"({block} - blocks.first) * {dwords}"
        if x.along_depth:
            lines = f"for (i64 {line} = lines.first; {line} < lines.last(); ++{line}) {{", "}"
            loops = {line: lines, block: blocks}
            start = f"({line} - lines.first) * stride + {done}"
        else:
            body = f"[&](i64 {line}, auto where) PF_LAMBDA {{"
            lines = f"sweep<{vectors.lanes.count}, true>(lines.first, lines.last(), {body}", "});"
            count = dwords // vectors.dwords
            steps = f"for (i64 {step} = 0; {step} < {count}; ++{step}) {{", "}"
            loops = {block: blocks, line: lines, step: steps}
            if not vectors.levels(list(loops))[2]:  # No scale serves many steps, so go by rows.
                loops = {block: blocks, step: steps, line: lines}
            elif _evicts_itself(x, vectors.lanes.count):
                few = math.gcd(count, _ROWS_IN_A_SET // self.order.terms)
                loops[line] = f"for (i64 few = 0; few < {count}; few += {few}) {lines[0]}", lines[1]
                loops[step] = f"for (i64 {step} = few; {step} < few + {few}; ++{step}) {{", "}"
            start = f"({done} + {step} * {vectors.dwords}) * stride - lines.first"
        with ExitStack() as inside:
            inside.enter_context(out.block(f"if ({first} < {limit}) {{", "}"))
            define_axes(out, vectors.batches[: len(x.batches)], "batch")
            if x.outer_axes:
                self._enter_runs(inside, vectors.batches[len(x.batches) :])
            if x.along_depth:
                out.line(f"constexpr i64 {step} = 0;  // the first lane")
                out.line("constexpr Full where;")
            writer = _Writer(out, self._place)
            levels = vectors.levels(list(loops))
            for level, loop in enumerate([None, *loops.values()]):
                if loop is not None:
                    inside.enter_context(out.block(*loop))
                if level == len(loops):
                    out.line(f"f32* const out = to + {start};")
                    self._write_prefetches(vectors)
                for statement in levels[level]:
                    writer.write(statement, vectors.lanes)

    def _enter_runs(self, inside: ExitStack, outer: Sequence[Axis]) -> None:
        """Loop over the runs of lines that share these axes. `lines` and `to` become a run's."""
        out, length = self.out, grouped(self.operand.axes[-1].extent)
        out.line("const Range all = lines;")
        out.line("f32* const start = to;")
        inside.enter_context(out.block("for (i64 done = 0; done < all.count;) {", "}"))
        define_axes(out, outer, f"u64(all.first + done) / {length}")
        out.line(f"const i64 first = u64(all.first + done) % {length};")
        out.line(f"const Range lines{{first, smaller<i64>({length} - first, all.count - done)}};")
        out.line("f32* const to = start + done;")
        out.line("done += lines.count;")

    def _place(self, touch: Load | Store) -> Place:
        if touch.buffer is not DWORDS:
            return Place(parameter_name(touch.buffer), touch.address)
        if self.operand.along_depth:
            return Place("out", touch.address)
        row = touch.address.constant
        return Place(f"out + {row} * stride", touch.address - row)

    def _write_prefetches(self, vectors: PackingStep) -> None:
        """Fetch what the next call will read: the lines after these, or the blocks."""
        if self.operand is not self.p.right:
            return
        along = self.operand.along_depth
        axis, count = (vectors.line, "lines.count") if along else (vectors.block, "blocks.count")
        fetched = set()
        for load in (s for s in vectors.body if isinstance(s, Load)):
            address, step = load.address, load.address.stride(axis)
            if step is None or step == 0 or dependencies(load) or not vectors.lanes.varies(load):
                continue
            part = address.constant * load.dtype.itemsize // CACHE_LINE
            key = load.buffer, address.terms, part
            if vectors.lanes.pattern(load) is not Pattern.SCATTERED and key not in fetched:
                fetched.add(key)
                pointer = Place(parameter_name(load.buffer), address).pointer()
                self.out.line(f"prefetch({pointer} + {count} * ({scalar_index(step)}));")


def _evicts_itself(x: Operand, count: int) -> bool:
    """Whether a walk down a block loses the cache lines that the next vector would share."""
    if x.main_load is None:
        return False
    is_shared = x.bytes_over(x.axes[-1], count) < CACHE_LINE
    return is_shared and x.bytes_over(x.depth, x.period) % _CROWDED_STRIDE == 0


class _Writer(StatementWriter):
    def _vector_op(self, op: Op, lanes: Lanes) -> str:
        if op.op == "two_bytes" and isinstance(first := op.args[0], Load):
            return f"two_bytes({self._place(first).pointer()})"
        if op.op == "dword_of" and any(before_rounding(x) is not x for x in op.args):
            terms = ", ".join(self.vector(before_rounding(x), lanes) for x in op.args)
            return f"dword_of_rounded({terms})"
        return super()._vector_op(op, lanes)
