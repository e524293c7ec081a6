"""For `freezing`: lay weights out once in the order in which the matmul routine reads them.

A matmul's right operand becomes `[panels, depth, width]`, with zeros past its last column. Halves
that no unit multiplies are widened too. Weights of any other type, or with a body, are read fastest
along the depth, so those that lie across it are transposed as they are stored. The copies are made
by the call that `freeze` leaves at the start of the program.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.sdk import (
    Attend,
    Axis,
    Buffer,
    Copier,
    Dot,
    DType,
    Index,
    Indirect,
    Kernel,
    Load,
    Loop,
    Matmul,
    NestBuilder,
    Role,
    Value,
    as_index,
    at_least,
    ceil_divide,
    load,
    product,
    ravel,
    row_major,
)
from polyfuse.sdk.passes import (
    ONCE,
    Call,
    Context,
    Program,
    Step,
    once_call,
    rewrite,
    swap_buffers,
    unwritten_weights,
)
from polyfuse.targets.cpu.matmuls import MULTIPLIED, panel_width
from polyfuse.targets.cpu.packed_matmuls import PackedMatmul
from polyfuse.targets.cpu.routing import has_routine
from polyfuse.targets.cpu.source import routine_form
from polyfuse.targets.cpu.toolchain import Isa
from polyfuse.targets.cpu.units import FMA, unit_for

# With fewer rows, the time goes into reading the weights, so packing them gains nothing.
_FEWEST_ROWS = 16


def pack_weights(program: Program, context: Context) -> Program:
    if not (weights := context.frozen):
        return program
    isa: Isa = context.target.isa  # type: ignore[attr-defined]
    steps, early = list(program.steps), Program((), (), ())
    kept: dict[Any, Buffer] = {}
    for call in [step for step in steps if isinstance(step, Call) and step.op == ONCE]:
        steps.remove(call)
        early = call.args[0]
        kept = dict(zip(call.results, early.outputs, strict=True))
    given = unwritten_weights(program, weights)
    packer = _Packer({**dict(zip(given, given, strict=True)), **kept}, isa)
    steps = [packer.repointed(step) for step in steps]
    if not packer.kernels:
        return program
    needed = program.returned | {root for step in steps for root in step.reads}
    kept = {result: made for result, made in (kept | packer.kept).items() if result in needed}
    return program.with_steps([once_call(given, [*early.steps, *packer.kernels], kept), *steps])


class _Packer:
    """`fixed` maps each root that never changes to its name inside the call that is made once."""

    def __init__(self, fixed: Mapping[Buffer, Buffer], isa: Isa) -> None:
        self._fixed, self._isa, self._width = fixed, isa, panel_width(isa.register_bytes)
        self._dtypes = {dtype for dtype in MULTIPLIED if unit_for(dtype, isa.units) is FMA}
        self._packed: dict[Hashable, Buffer] = {}
        self.kernels: list[Kernel] = []
        self.kept: dict[Buffer, Buffer] = {}

    def repointed(self, step: Step) -> Step:
        if not isinstance(step, Kernel) or len(step.nests) != 1:
            return step
        (nest,) = step.nests
        if isinstance(form := routine_form(step, self._isa), PackedMatmul):
            return self._along_depth(step, form)
        if (matmul := Matmul.of(nest)) is None or not isinstance(right := matmul.right, Load):
            return step
        if right.dtype.is_half and not isinstance(matmul.left, Load):
            return step
        if not (columns := matmul.columns) or not right.address.symbols.isdisjoint(matmul.batches):
            return step
        matrix = self._as_matrix(right, nest.stages[0], columns)
        if matrix is None:
            return step
        count = matrix.shape[1].hint
        if count <= self._width or nest.extent.hint < _FEWEST_ROWS * count:
            return step
        column, depth = ravel(columns), ravel(nest.stages[0].axes)
        at = column // self._width, depth, column % self._width
        return replace(step, nests=(rewrite(nest, _Repointer, matmul, self._panels(matrix), at),))

    def _along_depth(self, kernel: Kernel, form: PackedMatmul) -> Kernel:
        stored, depth = form.right.main_load, form.right.depth
        if stored is None or form.right.along_depth or not has_routine(kernel, self._isa):
            return kernel
        # Across the columns, a scale that each term picks is one vector. Along the depth it is not.
        picked = {x for x in form.stage.body if isinstance(x, Indirect)}
        addresses = [x.address.symbols for x in form.right.body if isinstance(x, Load)]
        if any(x & picked and not x.isdisjoint(form.right.axes) for x in addresses):
            return kernel
        old = stored.buffer
        if old.root not in self._fixed or old.sizes or old.may_overlap:
            return kernel
        moves = [
            (depth in x.symbols, not x.symbols.isdisjoint(form.right.axes)) for x in stored.index
        ]
        if (True, True) in moves:
            return kernel
        order = sorted(range(len(moves)), key=lambda d: (moves[d], -old.strides[d].hint))
        new = self._transposed(old, order)
        return swap_buffers(kernel, lambda buffer: new if buffer is old else buffer)

    def _transposed(self, weights: Buffer, order: Sequence[int]) -> Buffer:
        """A copy whose dimensions lie in this order, from the slowest."""
        key = weights.root, weights.shape, weights.strides, weights.offset, weights.dtype, *order
        if key not in self._packed:
            name, shape = f"{weights.root.name}__lines{len(self._packed)}", weights.shape
            builder = NestBuilder(extents := [shape[d] for d in order])
            places = dict(zip(order, zip(builder.at, row_major(extents), strict=True), strict=True))
            at, strides = zip(*(places[d] for d in range(len(order))), strict=True)
            layout = shape, weights.strides, weights.offset, weights.dtype
            source = self._fixed[weights.root].view(f"{name}__source", *layout)
            builder.store(made := Buffer(name, weights.dtype, shape, strides), at, load(source, at))
            self._keep(key, made, builder)
        return self._packed[key]

    def _keep(self, key: Hashable, made: Buffer, builder: NestBuilder) -> None:
        self.kernels.append(Kernel(made.name, (builder.finish(),)))
        self._packed[key] = replace(made, name=f"{made.name}__kept", role=Role.RESULT)
        self.kept[self._packed[key]] = made

    def _as_matrix(self, right: Load, stage: Loop, columns: Sequence[Axis]) -> Buffer | None:
        """What is loaded as `[depth, columns]`, if it is fixed and evenly spaced."""
        source, axes = self._fixed.get(right.buffer.root), [*stage.axes, *columns]
        if source is None or right.mask is not None or right.dtype not in self._dtypes:
            return None
        steps = [right.address.stride_over(some) for some in (stage.axes, columns)]
        strides = [step for step in steps if step is not None]
        shape = stage.extent, product(axis.extent for axis in columns)
        start = right.address.substitute(dict.fromkeys(axes, as_index(0)))
        if len(strides) < 2 or any(x.static is None for x in (*shape, *strides, start)):
            return None
        return source.view(f"{source.name}__matrix", shape, strides, start, right.dtype)

    def _panels(self, matrix: Buffer) -> Buffer:
        key = matrix.root, matrix.shape, matrix.strides, matrix.offset
        if key in self._packed:
            return self._packed[key]
        (depth, columns), name = matrix.shape, f"{matrix.root.name}__panels{len(self._packed)}"
        shape = ceil_divide(columns, self._width), depth, self._width
        made, builder = Buffer.dense(name, DType.F32, shape), NestBuilder(shape)
        panel, k, lane = builder.at
        column, matrix = panel * self._width + lane, replace(matrix, name=f"{name}__source")
        weight = load(matrix, [k, column], at_least(columns - 1, column))
        builder.store(made, builder.at, weight.to(DType.F32))
        self._keep(key, made, builder)
        return self._packed[key]


class _Repointer(Copier):
    """Copies a matmul, with its right operand taken from another buffer."""

    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        matmul: Matmul,
        buffer: Buffer,
        at: Sequence[Index],
    ) -> None:
        super().__init__(builder, symbols)
        self._matmul, self._buffer, self._at = matmul, buffer, at

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        weight = load(self._buffer, [self.index(part) for part in self._at])
        other = self.value(self._matmul.left).to(DType.F32)
        left, right = (other, weight) if old.parts[0] is self._matmul.left else (weight, other)
        return [self.builder.dot(left, right)]
