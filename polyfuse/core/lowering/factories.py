"""Tensors made from nothing but numbers."""

from __future__ import annotations

from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, as_index, maximum
from polyfuse.core.ir.scalar import Value, apply, at_least, const, in_range, index_value, select
from polyfuse.core.lowering.common import Int, aten, prims, require_types, result, widened
from polyfuse.core.lowering.elementwise import Operand, read, require_fit
from polyfuse.core.lowering.functions import power
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor


@lowers(aten.scalar_tensor)
def constant(graph: Graph, value: Operand, **_: Any) -> Tensor:
    if not isinstance(value, Tensor):
        require_fit(graph, value)
    return result(graph, lambda at: read(graph, value, at, graph.result.dtype))


@lowers(aten.full.default, aten.full_like, aten.fill)
def full(graph: Graph, shape: Any, value: Operand, **_: Any) -> Tensor:
    return constant(graph, value)


@lowers(aten.new_full)
def new_full(graph: Graph, x: Tensor, shape: Any, value: Scalar, **_: Any) -> Tensor:
    return constant(graph, value)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(graph: Graph, *_: Any, **__: Any) -> Tensor:
    return constant(graph, 1)


# An empty tensor is nearly always replaced whole, and then its zeros are never stored.
@lowers(
    aten.zeros,
    aten.zeros_like,
    aten.new_zeros,
    aten.zero,
    aten._efficientzerotensor,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
)
def zeros(graph: Graph, *_: Any, **__: Any) -> Tensor:
    return constant(graph, 0)


@lowers(aten.eye)
def identity_matrix(graph: Graph, *_: Any, **__: Any) -> Tensor:
    return result(graph, lambda at: in_range(at[0] - at[1], 0, 1))


@lowers(aten.arange)
def arange(graph: Graph, *bounds: Scalar, **_: Any) -> Tensor:
    start = bounds[0] if len(bounds) > 1 else 0
    return progression(graph, None, start=start, step=bounds[2] if len(bounds) > 2 else 1)


@lowers(prims.iota)
def progression(graph: Graph, length: Any, *, start: Scalar, step: Scalar, **_: Any) -> Tensor:
    dtype = graph.result.dtype
    first, stride = _whole(start), _whole(step)
    if first is not None and stride is not None:
        return result(graph, lambda at: index_value(at[0] * stride + first, dtype))
    if not dtype.is_float:
        raise Unsupported("the bounds of an integer range are not whole")

    def element(at: Point) -> Value:
        count = index_value(at[0], dtype.arithmetic)
        (base, base_rest), (slope, slope_rest) = _in_two(graph, start), _in_two(graph, step)
        return apply("fma", count, slope, base) + apply("fma", count, slope_rest, base_rest)

    return result(graph, element)


def _whole(number: Scalar) -> Index | None:
    if isinstance(number, float) and number.is_integer() and abs(number) < 2**53:
        return as_index(int(number))
    return as_index(number) if isinstance(number, (int, Index)) else None


def _in_two(graph: Graph, number: Scalar) -> tuple[Value, Value]:
    """A number, and what rounding it lost: eager steps through a range in double precision."""
    dtype = graph.result.dtype.arithmetic
    lost = number - dtype.convert(number) if isinstance(number, float) else 0
    return graph.scalar(number, dtype), const(lost, dtype)


def _evenly_spaced(
    graph: Graph, start: Operand, end: Operand, steps: Int, at: Point, ends: DType, dtype: DType
) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    require_types(graph, dtype)
    first, last = (widened(read(graph, x, (), ends)).to(dtype) for x in (start, end))
    step = (last - first) / index_value(maximum(steps - 1, 1), dtype)
    rising = apply("fma", step, index_value(at[0], dtype), first)
    falling = apply("fma", step, index_value(at[0] + 1 - steps, dtype), last)
    return select(at_least(at[0], maximum(steps // 2, 1)), falling, rising)


@lowers(aten.linspace)
def linspace(
    graph: Graph, start: Operand, end: Operand, steps: Int, device: Any = None, **_: Any
) -> Tensor:
    dtype = graph.result.dtype
    # Eager steps between integers in double precision on the host, and in single on a GPU.
    between_integers = DType.F64 if device is None or device.type == "cpu" else DType.F32
    inner = dtype.arithmetic if dtype.is_float else between_integers
    return result(graph, lambda at: _evenly_spaced(graph, start, end, steps, at, dtype, inner))


@lowers(aten.logspace)
def logspace(
    graph: Graph, start: Operand, end: Operand, steps: Int, base: Scalar = 10.0, **_: Any
) -> Tensor:
    dtype = graph.result.dtype
    if not dtype.is_float:
        raise Unsupported("truncating a power needs eager's very digits")

    def element(at: Point) -> Value:
        exponent = _evenly_spaced(graph, start, end, steps, at, dtype.arithmetic, dtype.arithmetic)
        return power(graph.scalar(base, exponent.dtype), exponent)

    return result(graph, element)
