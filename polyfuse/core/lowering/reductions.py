"""Sums, extremes, moments and vector norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import dot, row_major
from polyfuse.core.ir.scalar import Value, apply, at_least, const, index_value, select
from polyfuse.core.lowering.arithmetic import is_infinite
from polyfuse.core.lowering.common import aten, cast, conformed, like, position_type, prims
from polyfuse.core.lowering.functions import exp, log, power, sqrt
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.reduction_loops import SHORT_REDUCTION, Reduction
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

Dims = int | Sequence[int] | None

# A row of this many bytes is still in the nearest cache when a second pass reads it.
_CACHED_ROW_BYTES = 1 << 15


def over(graph: Graph, x: Tensor, dims: Dims, keepdim: bool = True) -> Reduction:
    """The reduction over an operator's `dim`; no dimension means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return Reduction(graph, x.shape, listed or range(x.rank), keepdim)


def _require_elements(rows: Reduction, dims: Dims) -> None:
    """Refuse an empty min or max, which has no identity."""
    is_whole = dims is None or (not isinstance(dims, int) and not dims)
    is_position = "arg" in rows.graph.operator.origin.operator
    kind = RuntimeError if is_whole and not is_position else IndexError
    rows.graph.require_size(rows.count - 1, kind, "cannot take an extreme of no elements")


def _plain(
    op: str, graph: Graph, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Tensor:
    dtype = graph.result.dtype
    rows = over(graph, x, dims, keepdim)
    if op in ("min", "max"):
        _require_elements(rows, dims)
    return rows.of(op, dtype, lambda at: x.load(at).to(dtype), lambda total: total.to(dtype))


def known_row_sums(graph: Graph) -> dict[tuple[Tensor, int], Tensor]:
    """Sums along a dimension that a tensor's own lowering could give without a pass over it."""
    sums: dict[tuple[Tensor, int], Tensor] = graph.shared.setdefault("row_sums", {})
    return sums


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def sum_(graph: Graph, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    if graph.result.dtype.is_float8:
        raise Unsupported("nothing is summed in an 8-bit float")
    summed = over(graph, x, dims).dims
    if len(summed) == 1 and (sums := known_row_sums(graph).get((x, summed[0]))) is not None:
        return conformed(graph, sums)
    return _plain("add", graph, x, dims, keepdim)


lowers(aten.prod.default, aten.prod.dim_int)(partial(_plain, "mul"))
lowers(aten.amax, aten.max.default)(partial(_plain, "max"))
lowers(aten.amin, aten.min.default)(partial(_plain, "min"))


@lowers(aten.aminmax)
def both_extremes(
    graph: Graph, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> list[Tensor]:
    return [_plain(op, graph, x, dim, keepdim) for op in ("min", "max")]


def _logical(op: str, graph: Graph, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    # Here alone, an empty list of dimensions means none of them.
    nothing = dims is not None and not isinstance(dims, int) and not dims
    rows = Reduction(graph, x.shape, []) if nothing else over(graph, x, dims, keepdim)
    return rows.of(op, DType.BOOL, x.load, lambda truth: truth.to(graph.result.dtype))


lowers(aten.any, aten._is_any_true)(partial(_logical, "or"))
lowers(aten.all, aten._is_all_true)(partial(_logical, "and"))


@lowers(aten.count_nonzero)
def count_nonzero(graph: Graph, x: Tensor, dims: Dims = None) -> Tensor:
    return over(graph, x, dims, False).of("add", DType.I64, lambda at: x[at].ne(0))


@lowers(aten.nansum)
def sum_of_numbers(
    graph: Graph, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Tensor:
    numbers = graph.pointwise(x.shape, lambda at: select(x[at].isnan(), 0, x.load(at)))
    return _plain("add", graph, numbers, dims, keepdim)


@lowers(aten.mean.default, aten.mean.dim)
def mean(graph: Graph, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    dtype, rows = graph.result.dtype, over(graph, x, dims, keepdim)
    return rows.of("add", dtype, x.load, lambda total: (total / rows.size(total.dtype)).to(dtype))


def ordered_type(dtype: DType) -> DType:
    """The type in which elements of this type are compared."""
    return DType.I32 if dtype.is_bool else dtype.arithmetic


def _located(op: str, rows: Reduction, x: Tensor, finish: Callable[..., Any]) -> list[Tensor]:
    dtype, position = ordered_type(x.dtype), position_type(rows.count)

    def terms(at: Point) -> list[Value]:
        place = dot([at[dim] for dim in rows.dims], row_major(rows.window))
        return [x.load(at).to(dtype), index_value(place, position)]

    return rows.reduce(combiners.extreme(op, dtype, position), terms, finish)


def _position_of(
    op: str, graph: Graph, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    rows = over(graph, x, dim, keepdim)
    _require_elements(rows, dim)
    return _located(op, rows, x, lambda value, place: [place.to(DType.I64)])[0]


def _extreme_and_position(
    op: str, graph: Graph, x: Tensor, dim: int, keepdim: bool = False
) -> Sequence[Tensor | None]:
    if not graph.operator.wanted[1]:
        return _plain(op, graph, x, dim, keepdim), None
    rows = over(graph, x, dim, keepdim)
    _require_elements(rows, dim)
    return _located(op, rows, x, lambda value, place: [value.to(x.dtype), place.to(DType.I64)])


lowers(aten.argmax)(partial(_position_of, "max"))
lowers(aten.argmin)(partial(_position_of, "min"))
lowers(aten.max.dim)(partial(_extreme_and_position, "max"))
lowers(aten.min.dim)(partial(_extreme_and_position, "min"))


def in_double_on_host(graph: Graph, x: Tensor) -> Tensor:
    """Where eager takes the moments of f32 in f64, in which no square overflows or vanishes."""
    widens = graph.on_host and x.dtype is DType.F32 and DType.F64 in graph.capabilities.dtypes
    return cast(graph, x, DType.F64) if widens else x


def moments(rows: Reduction, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and sum of squared deviations, in the arithmetic type, shaped as `rows`."""
    dtype = x.dtype.arithmetic
    if _is_cheap_to_read_twice(rows, x):
        centre = Reduction(rows.graph, rows.shape, rows.dims).mean(dtype, x.load)
        squares = rows.of("add", dtype, lambda at: (x[at] - centre[at]) * (x[at] - centre[at]))
        return centre.reshape(rows.rows), squares
    return moments_in_one_pass(rows, x)


def moments_in_one_pass(rows: Reduction, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = x.dtype.arithmetic

    def finish(centre: Value, squares: Value, count: Value) -> list[Value]:
        return [select(at_least(rows.count, 1), centre, math.nan), squares]

    centre, squares = rows.reduce(
        combiners.moments(dtype), lambda at: [x[at], const(0, dtype), const(1, dtype)], finish
    )
    return centre, squares


def _is_cheap_to_read_twice(rows: Reduction, x: Tensor) -> bool:
    if rows.count.hint <= SHORT_REDUCTION:
        return True
    room = max(rows.graph.capabilities.local_bytes, _CACHED_ROW_BYTES)
    if rows.count.hint * x.dtype.arithmetic.itemsize > room:
        return False
    layout = x.layout()
    strides = row_major(x.shape) if layout is None else layout[0]
    moving = [dim for dim in range(x.rank) if x.shape[dim] != 1 and strides[dim] != 0]
    return not moving or min(moving, key=lambda dim: strides[dim].hint) in rows.dims


def _spread(
    graph: Graph, x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool, root: bool
) -> tuple[Tensor, Tensor]:
    x = in_double_on_host(graph, x)
    rows, dtype = over(graph, x, dims, keepdim), x.dtype.arithmetic
    centre, squares = moments(rows, x)
    freedom = rows.size(dtype) - graph.scalar(1 if correction is None else correction, dtype)

    def element(at: Point) -> Value:
        variance = squares[at] / select(freedom < 0, 0, freedom)
        return sqrt(variance) if root else variance

    return graph.pointwise(rows.rows, element, graph.result.dtype), centre


def _spread_lowering(root: bool, with_mean: bool) -> Callable[..., Any]:
    def lowering(
        graph: Graph,
        x: Tensor,
        dims: Dims = None,
        *,
        correction: Scalar | None = None,
        keepdim: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        spread, centre = _spread(graph, x, dims, correction, keepdim, root)
        return (spread, cast(graph, centre, spread.dtype)) if with_mean else spread

    return lowering


lowers(aten.var.correction)(_spread_lowering(root=False, with_mean=False))
lowers(aten.std.correction)(_spread_lowering(root=True, with_mean=False))
lowers(aten.var_mean.correction)(_spread_lowering(root=False, with_mean=True))
lowers(aten.std_mean.correction)(_spread_lowering(root=True, with_mean=True))


@lowers(aten.logsumexp.default)
def log_sum_exp(graph: Graph, x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    dtype = graph.result.dtype.arithmetic
    rows = over(graph, x, dims)
    shift = rows.of("max", dtype, x.load, lambda top: select(is_infinite(top), 0, top))
    total = rows.of("add", dtype, lambda at: exp(x[at].to(dtype) - shift[at]))
    joined = graph.pointwise(rows.rows, lambda at: log(total[at]) + shift[at], graph.result.dtype)
    return joined.reshape(graph.result.shape)


@lowers(aten.linalg_vector_norm)
def vector_norm(
    graph: Graph, x: Tensor, order: Scalar = 2, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Tensor:
    if not isinstance(order, (int, float)):
        raise Unsupported("the order of the norm is symbolic")
    dtype, rows = graph.result.dtype, over(graph, x, dims, keepdim)
    if order < 0 or order == math.inf:
        graph.require_size(rows.count - 1, RuntimeError, "this norm of no elements is not defined")
    # One element is its own norm, even where its power would overflow.
    powers = order != 0 and math.isfinite(order) and rows.count != 1

    def term(at: Point) -> Value:
        value = x[at].to(dtype.arithmetic)
        if powers:
            return power(value if order == 2 else abs(value), like(value, order))
        return value.ne(0) if order == 0 else abs(value)

    def finish(total: Value) -> Value:
        if order == math.inf:
            total = apply("max", total, 0)
        return (power(total, like(total, 1 / order)) if powers else total).to(dtype)

    return rows.of({math.inf: "max", -math.inf: "min"}.get(order, "add"), dtype, term, finish)
