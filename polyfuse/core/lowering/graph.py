"""The program being lowered, and the few ways in which a lowering adds to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from polyfuse.core.ir.buffer import FAULT_RECORD, Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.index import Index, Size, as_indices, nonnegative, row_major
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, CallKind, Host, Step
from polyfuse.core.ir.scalar import Argument, Const, Origin, Value, const, index_value
from polyfuse.core.lowering.float8 import to_f8e4m3
from polyfuse.core.lowering.tensor import Point, Spec, Tensor
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Capabilities

Scalar = Number | Index | Host
Shape = Sequence[Index | int]


@dataclass(frozen=True)
class Operator:
    """The operator being lowered, and what eager PyTorch has for it.

    `results` has an entry for each tensor that it returns, and `wanted` says which are used.
    `arguments` holds the spec of each tensor argument. `updates_input` says that the result will
    be written back over the graph input that the first argument is, or was derived from in the
    same way, so that lowering it as a copy and a partial store lets the copy disappear. `returned`
    says that the caller gets the result or a view of it, and so needs it in eager's layout.
    """

    name: str
    origin: Origin
    results: tuple[Spec | None, ...] = ()
    wanted: tuple[bool, ...] = ()
    arguments: Mapping[Tensor, Spec] = field(default_factory=dict)
    updates_input: bool = False
    returned: bool = False


class Graph:
    """Each method adds whole kernels or calls; the passes inline and fuse them afterwards."""

    def __init__(self, capabilities: Capabilities, options: Options, device: torch.device) -> None:
        self.capabilities, self.options = capabilities, options
        # Eager's kernels for the host and for a GPU differ in a few checks and roundings.
        self.device, self.on_host = device, device.type == "cpu"
        self.steps: list[Step] = []
        self.operator = Operator("input", Origin("input"))
        self.shared: dict[str, Any] = {}  # what lowerings keep for the whole graph, such as a seed
        self._names = {FAULT_RECORD: 0}

    @property
    def result(self) -> Spec:
        """Eager's first result for the operator being lowered."""
        first = self.operator.results[0]
        assert first is not None
        return first

    def name(self, stem: str | None = None) -> str:
        """An ASCII identifier that is not yet taken."""
        name = stem = re.sub(r"[\W_]+|^(?=\d)|^$", "_", stem or self.operator.name, flags=re.ASCII)
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name

    def empty(
        self, shape: Shape, dtype: DType, strides: Shape | None = None, role: Role = Role.TEMPORARY
    ) -> Buffer:
        """A new buffer; by default it is laid out like a result of that shape, else row-major."""
        extents = as_indices(shape)
        if strides is None:
            alike = (r for r in self.operator.results if r is not None and r.shape == extents)
            dense = (r for r in alike if Buffer("", dtype, extents, r.strides).is_dense)
            strides = next((r.strides for r in dense), row_major(extents))
        return Buffer(self.name(), dtype, extents, as_indices(strides), role)

    @contextmanager
    def nest(self, rows: Shape) -> Iterator[NestBuilder]:
        """Add a kernel of one nest. The body is given its builder; the current row is `.at`."""
        builder = NestBuilder(rows, self.operator.origin)
        yield builder
        nest = builder.finish()
        if nest.body and nest.extent != 0:
            self.steps.append(Kernel(self.name(), (nest,)))

    def pointwise(
        self,
        shape: Shape,
        element: Callable[[Point], Value],
        dtype: DType | None = None,
        strides: Shape | None = None,
    ) -> Tensor:
        """A new tensor whose element `at` is `element(at)`, cast to `dtype` if that is given."""
        with self.nest(shape) as builder:
            value = element(builder.at)
            buffer = self.empty(shape, dtype or value.dtype, strides)
            builder.store(buffer, builder.at, self.convert(value, buffer.dtype))
        return Tensor.of(buffer)

    def copy(self, tensor: Tensor, strides: Shape | None = None) -> Buffer:
        """A new buffer with the tensor's elements, which a lowering may go on to update."""
        return self.pointwise(tensor.shape, tensor.load, strides=strides).buffer

    def convert(self, value: Value, dtype: DType) -> Value:
        """Eager's cast, which is the IR's but for overflow into an f8e4m3 or a u8."""
        if dtype is DType.U8 and value.dtype.is_float:
            # Eager wraps, by way of an i64. On the host an i32 gives the same byte, and is faster.
            value = value.to(DType.I32 if self.on_host and value.dtype.bits <= 32 else DType.I64)
        return to_f8e4m3(value, self.device) if dtype is DType.F8E4M3 else value.to(dtype)

    def scalar(self, number: Scalar, dtype: DType) -> Value:
        """A Python or symbolic number as a value."""
        if dtype is DType.F8E4M3:  # Eager converts numbers on the host.
            return to_f8e4m3(self.scalar(number, DType.F32), torch.device("cpu"))
        if isinstance(number, Index):
            return index_value(number, dtype)
        if isinstance(number, Host):
            passed = dtype.arithmetic if dtype.is_float else DType.I64
            return Argument(number.name, passed).to(dtype)
        return const(number, dtype)

    def check_indices(self, indices: Tensor, low: Index | int, limit: Index, subject: str) -> None:
        """Raise IndexError at run time unless `low <= index < limit` for all of `indices`.

        The check is a kernel of its own, so the access that it guards stays pure and can be
        inlined: that one masks its loads and stores, and gives NaN for a bad index.
        """
        used = frozenset().union(*[part.symbols for part in indices.index])
        distinct = [
            extent if c.atom in used or not extent.interval[0] > 0 else 1
            for c, extent in zip(indices.coordinates, indices.shape, strict=True)
        ]
        with self.nest(distinct) as builder:
            value = indices.load(builder.at)
            wide = value if value.dtype is DType.I32 else value.to(DType.I64)
            builder.check(wide, low, limit, subject)

    def require(self, shape: Shape, holds: Callable[[Point], Value], message: str) -> None:
        """Raise RuntimeError at run time unless `holds(at)` everywhere. It fuses as checks do."""
        with self.nest(shape) as builder:
            if not (isinstance(truth := holds(builder.at), Const) and truth.value):
                builder.check(truth.to(DType.I32), 1, 2, message, is_index=False)

    def require_size(self, excess: Index, kind: type[Exception], message: str) -> None:
        """Raise `kind` at run time unless `excess >= 0`, for sizes that the data decide."""
        if not nonnegative(excess):
            args = excess, kind.__name__, f"{message}\n  in {self.operator.origin}"
            self.library("require", args, kind=CallKind.HOST, ordered=True)

    @staticmethod
    def has_layout(tensor: Tensor, strides: Point) -> bool:
        """Whether the tensor's elements already lie in memory with these strides."""
        layout = tensor.layout()
        return layout is not None and same_strides(tensor.shape, layout[0], strides)

    def as_buffer(self, tensor: Tensor, strides: Shape | None = None) -> Buffer:
        """The tensor as a strided array, with these strides if given. It copies only if it must."""
        wanted = None if strides is None else as_indices(strides)
        layout = tensor.layout() if tensor.numel != 0 else None
        if layout is not None and (wanted is None or same_strides(tensor.shape, layout[0], wanted)):
            buffer, found = tensor.buffer, wanted or layout[0]
            if (tensor.shape, layout[1]) == (buffer.shape, buffer.offset):
                if same_strides(tensor.shape, found, buffer.strides) and (
                    wanted is None or wanted == buffer.strides
                ):
                    return buffer
            return buffer.view(self.name(f"{buffer.name}_view"), tensor.shape, found, layout[1])
        if wanted is not None and Buffer("", tensor.dtype, tensor.shape, wanted).may_overlap:
            wanted = None
        return self.copy(tensor, wanted or row_major(tensor.shape))

    def laid_out(self, tensor: Tensor, strides: Shape | None = None) -> Tensor:
        """The tensor itself, or a copy of it, such that `as_buffer` would copy nothing."""
        return tensor.as_held_in(self.as_buffer(tensor, strides))

    def operand(self, argument: Any) -> Any:
        """An argument as a `Call` holds it. A tensor gets the strides that it has in eager."""
        if isinstance(argument, (list, tuple)):
            return tuple([self.operand(item) for item in argument])
        if isinstance(argument, Tensor):
            spec = self.operator.arguments.get(argument)
            return self.as_buffer(argument, None if spec is None else spec.strides)
        return argument

    def library(
        self,
        op: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        results: Sequence[Buffer | Size | Host | None] = (),
        out: Buffer | None = None,
        kind: CallKind = CallKind.LIBRARY,
        ordered: bool = False,
        definition: NestBuilder | None = None,
    ) -> None:
        """Call an operator, such as "aten.mm.out", that writes `out` or returns `results`.

        Pass a `Buffer` from `as_buffer` where the operator takes any strides, and a `Tensor` where
        it needs eager's. A result is made by `empty(..., role=Role.RESULT)`; if the operator
        returns other strides, the executable copies. `definition` holds a node that does the same.
        """
        named = [(name, self.operand(value)) for name, value in (kwargs or {}).items()]
        written = () if out is None else (out,)
        named += [("out", buffer) for buffer in written]
        call = Call(
            op,
            kind,
            self.operand(args),
            tuple(named),
            tuple(results),
            mutates=written,
            ordered=ordered,
            origin=self.operator.origin,
            definition=None if definition is None else Kernel(self.name(), (definition.finish(),)),
        )
        self.steps.append(call)


def same_strides(shape: Point, first: Point, second: Point) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))
