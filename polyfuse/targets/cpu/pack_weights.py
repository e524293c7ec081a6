"""For `freezing`: lay weights out once in the order in which the matmul routine reads them.

A matmul's right operand becomes `[panels, depth, width]`, with zeros past its last column. Halves
that no unit multiplies are widened too. The copies are made by the call that `freeze` leaves at the
start of the program.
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
)
from polyfuse.sdk.passes import (
    ONCE,
    Call,
    Context,
    Program,
    Step,
    once_call,
    rewrite,
    unwritten_weights,
)
from polyfuse.targets.cpu.matmuls import MULTIPLIED, panel_width
from polyfuse.targets.cpu.toolchain import Isa
from polyfuse.targets.cpu.units import FMA, unit_for

# With fewer rows, the time goes into reading the weights, so packing them gains nothing.
_FEWEST_ROWS = 16


def pack_weights(program: Program, context: Context) -> Program:
    if not (weights := context.frozen):
        return program
    isa: Isa = context.target.isa  # type: ignore[attr-defined]
    width = panel_width(isa.register_bytes)
    widened = {dtype for dtype in MULTIPLIED if unit_for(dtype, isa.units) is FMA}
    steps, early = list(program.steps), Program((), (), ())
    kept: dict[Any, Buffer] = {}
    for call in [step for step in steps if isinstance(step, Call) and step.op == ONCE]:
        steps.remove(call)
        early = call.args[0]
        kept = dict(zip(call.results, early.outputs, strict=True))
    given = unwritten_weights(program, weights)
    packer = _Packer({**dict(zip(given, given, strict=True)), **kept}, width, widened)
    steps = [packer.repointed(step) for step in steps]
    if not packer.kernels:
        return program
    needed = program.returned | {root for step in steps for root in step.reads}
    kept = {result: made for result, made in (kept | packer.kept).items() if result in needed}
    return program.with_steps([once_call(given, [*early.steps, *packer.kernels], kept), *steps])


class _Packer:
    """`fixed` maps each root that never changes to its name inside the call that is made once."""

    def __init__(self, fixed: Mapping[Buffer, Buffer], width: int, dtypes: set[DType]) -> None:
        self._fixed, self._width, self._dtypes = fixed, width, dtypes
        self._packed: dict[Hashable, Buffer] = {}
        self.kernels: list[Kernel] = []
        self.kept: dict[Buffer, Buffer] = {}

    def repointed(self, step: Step) -> Step:
        if not isinstance(step, Kernel) or len(step.nests) != 1:
            return step
        (nest,) = step.nests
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
        self.kernels.append(Kernel(name, (builder.finish(),)))
        self._packed[key] = result = replace(made, name=f"{name}__kept", role=Role.RESULT)
        self.kept[result] = made
        return result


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
