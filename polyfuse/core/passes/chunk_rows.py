"""Compute wide logits, and all that comes from them, a chunk of rows at a time.

That takes a matmul, work on each row with a reduction along it, and any matmuls and sums that make
gradients of the result. Those that sum over the rows add each chunk's part to the last one's.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import (
    Axis,
    Index,
    ceil_divide,
    exact_quotient,
    minimum,
    product,
    ravel,
    recombine,
    unravel,
    within,
)
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Store
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Load, Value, load
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.analysis.step_graph import Node, StepGraph
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import pointwise_result
from polyfuse.core.target.matmul import Matmul

_SMALLEST_BYTES, _LEAST_WIDENING = 16 << 20, 6
# Each chunk reads the weights again. In half precision it also rounds their gradient again.
_CHUNKS, _CHUNKS_OF_HALVES = 8, 4
_WHOLE_TILES = 128
_MATMULS = "aten.mm.out", "aten.addmm.out"


def are_logits(rows: int, columns: int, depth: int, itemsize: int) -> bool:
    """Whether a matmul's result is large, and much larger than its operands."""
    is_large = rows * columns * itemsize >= _SMALLEST_BYTES
    return is_large and rows >= 2 * depth and columns >= _LEAST_WIDENING * depth


class _NotByRows(Exception):
    """A step cannot be run for a chunk of rows alone."""


def chunk_rows(program: Program, context: Context) -> Program:
    for logits, rows, depth in [found for step in program.steps if (found := _logits_of(step))]:
        usage = Usage(program)
        if logits.role is Role.TEMPORARY and usage.touches[logits]:
            try:
                program = _chunked(program, usage, logits, rows, depth)
            except _NotByRows:
                continue
    return program


def _logits_of(step: Step) -> tuple[Buffer, Index, int] | None:
    """The root of a matmul's result, its rows, and the depth."""
    if isinstance(step, Call):
        if step.op not in _MATMULS:
            return None
        (rows, columns), depth = step.mutates[0].shape, step.args[-1].shape[0]
    elif step.nodes and len(step.writes) == 1 and (matmul := Matmul.of(step.nests[0])) is not None:
        _, rows, columns, depth = matmul.extents
    else:
        return None
    is_wide = are_logits(rows.hint, columns.hint, depth.hint, step.writes[0].dtype.itemsize)
    return (step.writes[0], rows, depth.hint) if is_wide else None


def _chunked(program: Program, usage: Usage, logits: Buffer, rows: Index, depth: int) -> Program:
    large, waiting = {logits}, [logits]
    while waiting:
        for step in (program.steps[at] for at in usage.touches[waiting.pop()]):
            roots = {x.root for x in step.buffers if x.role is Role.TEMPORARY} - large
            waiting += [x for x in roots if 2 * x.numel.hint > logits.numel.hint + rows.hint]
            large.update(waiting)
    before, region, after = _around(program, {at for root in large for at in usage.touches[root]})
    kernels = [step for step in region if isinstance(step, Kernel) and not step.nodes]
    if not large.isdisjoint(program.returned) or not any(x.nests[0].stages for x in kernels):
        raise _NotByRows
    shared = {x for step in region for x in step.writes} & {
        x for step in region for x in step.reads
    }
    pitches = {root: _pitch(root, rows) for root in shared | large}
    most = _CHUNKS_OF_HALVES if logits.dtype.is_half else _CHUNKS
    edges = _edges(rows, min(most, max(2 * rows.hint // max(depth, _WHOLE_TILES), 2)))
    # With one buffer for the logits of every chunk, no later pass can make the chunks overlap.
    room = ceil_divide(rows, len(edges) - 1) if rows.static is None else edges[1]
    scratch = Buffer.dense(logits.name, logits.dtype, [room, pitches[logits]])
    running: dict[Buffer, Buffer] = {}
    heirs = large.intersection(_written_over(logits, program, usage))
    for number, (first, limit) in enumerate(pairwise(edges)):
        parts = {
            x: Buffer.dense(f"{x.name}__{number}", x.dtype, [limit - first, pitches[x]])
            for x in large
        }
        part = parts[logits]
        parts[logits] = (
            scratch
            if part.shape == scratch.shape
            else scratch.view(part.name, part.shape, part.strides)
        )
        parts |= dict.fromkeys(heirs, parts[logits])
        is_last = number == len(edges) - 2
        chunk = _Chunk(number, rows, first, limit - first, pitches, parts, running, is_last)
        before += [chunk.of(step) for step in region]
    return program.with_steps(before + after)


def _written_over(logits: Buffer, program: Program, usage: Usage) -> list[Buffer]:
    """The result of the last step to read the logits, if it can take their place as it goes."""
    step = program.steps[usage.touches[logits][-1]]
    if not isinstance(step, Kernel) or (result := pointwise_result(step, usage)) is None:
        return []
    places = {
        (x.address, x.buffer.dtype) for x in step.accesses if x.buffer.root in (logits, result)
    }
    return [result] * (len(places) == 1 and result.span == logits.span)


def _around(program: Program, positions: Collection[int]) -> tuple[list[Step], ...]:
    """The steps that can run before these; these and all between them; and the rest."""
    graph = StepGraph()
    order = [graph.add(step) for step in program.steps]
    later: set[Node] = set()
    needed = {order[at] for at in positions}
    for node in order:
        if node in needed or not later.isdisjoint(node.needs):
            later.add(node)
    for node in reversed(order):
        needed.update(node.needs if node in needed else ())
    groups: tuple[list[Step], ...] = [], [], []
    for node in order:
        is_after = node not in needed and (node in later or node.position > min(positions))
        groups[2 if is_after else node in later].append(node.step)
    return groups


def _pitch(root: Buffer, rows: Index) -> Index:
    """How many elements belong to each row."""
    if root.role is not Role.TEMPORARY or (pitch := exact_quotient(root.span, rows)) is None:
        raise _NotByRows
    return pitch


def _edges(rows: Index, count: int) -> list[Index]:
    if rows.static is None:
        return [rows * number // count for number in range(count + 1)]
    unit = _WHOLE_TILES if rows.static >= 4 * count * _WHOLE_TILES else 1
    size = ceil_divide(rows, count * unit) * unit
    return list(dict.fromkeys(minimum(size * number, rows) for number in range(count + 1)))


@dataclass(frozen=True)
class _Chunk:
    """`count` of the `rows`, from the `first`. Each large buffer has its own among the `parts`.

    All chunks share `running`, which has a partial sum for each result that sums over the rows.
    """

    number: int
    rows: Index
    first: Index
    count: Index
    pitches: Mapping[Buffer, Index]
    parts: Mapping[Buffer, Buffer]
    running: dict[Buffer, Buffer]
    is_last: bool

    def of(self, step: Step) -> Step:
        if isinstance(step, Call):
            return self._call(step)
        return replace(step, name=f"{step.name}__{self.number}", nests=(self._nest(step),))

    def _call(self, call: Call) -> Call:
        if call.op not in _MATMULS:
            raise _NotByRows
        (*bias, a, b), out, scales = call.args, call.mutates[0], call.kwargs[:-1]
        sums_rows = b.root in self.pitches and self._is_along(b, 0)
        if sums_rows or (a.root in self.pitches and self._is_along(a, 1)):
            if bias or scales or out.root in self.pitches:
                raise _NotByRows
            args = *[out] * (self.number > 0), self._view(a, 1), self._view(b, 0)
            return replace(call, op=_MATMULS[self.number > 0], args=args, definition=None)
        if b.root in self.pitches or any(x.root in self.pitches for x in bias):
            raise _NotByRows
        bias = [self._view(x, 0) if x.shape[:-1] == (self.rows,) else x for x in bias]
        out = self._view(out, 0)
        changes: dict[str, Any] = {
            "kwargs": (*scales, ("out", out)),
            "mutates": (out,),
            "definition": None,
        }
        return replace(call, args=(*bias, self._view(a, 0), b), **changes)

    def _is_along(self, matrix: Buffer, dimension: int) -> bool:
        """Whether this dimension is the rows, and the other stays within one."""
        pitch, other = self.pitches[matrix.root], 1 - dimension
        last = matrix.offset + (matrix.shape[other] - 1) * matrix.strides[other]
        is_rows = (matrix.shape[dimension], matrix.strides[dimension]) == (self.rows, pitch)
        return is_rows and within(last, pitch) and matrix.dtype is matrix.root.dtype

    def _view(self, matrix: Buffer, dimension: int) -> Buffer:
        is_shared = matrix.root in self.pitches
        if matrix.shape[dimension] != self.rows or (
            is_shared and not self._is_along(matrix, dimension)
        ):
            raise _NotByRows
        shape = [self.count if d == dimension else extent for d, extent in enumerate(matrix.shape)]
        home = self.parts.get(matrix.root, matrix)
        offset = matrix.offset + self.first * matrix.strides[dimension] * (home is matrix)
        name = f"{matrix.name}__{self.number}_{dimension}"
        return home.view(name, shape, matrix.strides, offset)

    def _nest(self, kernel: Kernel) -> Loop:
        nest, touched = (
            kernel.nests[0],
            [x for x in kernel.accesses if x.buffer.root in self.pitches],
        )
        if len(kernel.nests) > 1 or not touched:
            raise _NotByRows
        axes = self._row_axes(touched[0])
        row = ravel(axes)
        for x in touched:
            pitch = self.pitches[x.buffer.root]
            is_retyped = x.buffer.dtype is not x.buffer.root.dtype
            if is_retyped or not within(recombine(x.address - row * pitch), pitch):
                raise _NotByRows
        running = None
        if not {*axes} <= {*nest.axes}:
            total = _total(kernel, axes)
            shape, result = [axis.extent for axis in nest.axes], kernel.writes[0]
            fresh = Buffer.dense(f"{result.name}__running", total.dtype, shape)
            running = total, self.running.setdefault(result, fresh)
        builder = NestBuilder(self.extents(nest, axes))
        copier = _Chunker(builder, self, axes, running)
        copier.enter(nest, builder.at)
        copier.copy(nest.body)
        return builder.finish()

    def _row_axes(self, access: Load | Store) -> list[Axis]:
        """Those that an access to a shared buffer moves from row to row with, the slowest first."""
        address, pitch = access.address, self.pitches[access.buffer.root].hint
        strides = {x: address.stride(x) for x in address.symbols if type(x) is Axis}
        steps = {
            x: step.hint for x, step in strides.items() if step is not None and step.hint >= pitch
        }
        axes = sorted(steps, key=steps.__getitem__, reverse=True)
        if product(axis.extent for axis in axes) != self.rows:
            raise _NotByRows
        return axes

    def extents(self, loop: Loop, axes: Sequence[Axis]) -> list[Index | int]:
        """The first of the rows' axes stands for them all."""
        return [self.count if x is axes[0] else 1 if x in axes else x.extent for x in loop.axes]


def _total(kernel: Kernel, axes: Sequence[Axis]) -> Value:
    """The sum over the rows, if the kernel does nothing but store a function of that."""
    nest = kernel.nests[0]
    sums = [s for s in nest.statements() if isinstance(s, Reduce)]
    if defining_store(kernel) is None or len(sums) != 1 or sums[0].combiner.op != "add":
        raise _NotByRows
    if nest.stages[0].kind != "reduce" or not {*axes} <= {*nest.stages[0].axes}:
        raise _NotByRows
    return sums[0].results[0]


class _Chunker(Copier):
    """If the rows are in a stage, `running` is their sum, and where it waits for the next chunk."""

    def __init__(
        self,
        builder: NestBuilder,
        chunk: _Chunk,
        axes: Sequence[Axis],
        running: tuple[Value, Buffer] | None,
    ) -> None:
        super().__init__(builder, {})
        self._chunk, self._axes, self._running = chunk, axes, running
        self._row = chunk.first

    def enter(self, loop: Loop, at: Sequence[Index]) -> None:
        self.symbols.update(zip(loop.axes, at, strict=True))
        if self._axes[0] in loop.axes:
            self._row = at[loop.axes.index(self._axes[0])]
            places = unravel(self._chunk.first + self._row, [axis.extent for axis in self._axes])
            self.symbols.update(zip(self._axes, places, strict=True))

    def stage(self, old: Loop) -> None:
        with self.builder.stage(self._chunk.extents(old, self._axes)) as at:
            self.enter(old, at)
            self.copy(old.body)
        if self._running is not None:
            total, running = self._running
            value = self.value(total)
            if self._chunk.number:
                value = self.builder.place(value + load(running, self.builder.at))
            if not self._chunk.is_last:
                self.builder.store(running, self.builder.at, value)
            self.values[total] = value

    def _in_part(
        self, old: Load | Store, index: tuple[Index, ...]
    ) -> tuple[Buffer, Sequence[Index]]:
        if (part := self._chunk.parts.get(old.buffer.root)) is None:
            return old.buffer, index
        return part, [self._row, self.index(old.address - ravel(self._axes) * part.shape[1])]

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return load(*self._in_part(old, index), mask)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        if self._running is None or self._chunk.is_last:
            self.builder.store(*self._in_part(old, index), value, mask, old.mode)
