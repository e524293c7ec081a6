"""Writing at positions that are data: scatter, index_put, index_add and their kin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ONE, Index, as_index, minimum, unravel
from polyfuse.core.ir.scalar import Value, const, index_value, select
from polyfuse.core.lowering.arithmetic import add, floor_divide, multiply
from polyfuse.core.lowering.common import (
    Element,
    Int,
    at_least_1d,
    aten,
    cast,
    dimension,
    filled,
    replaced,
    result,
    widened,
)
from polyfuse.core.lowering.elementwise import Operand, read
from polyfuse.core.lowering.gathers import (
    IndexList,
    Positions,
    Selection,
    along,
    gathered,
    occupied,
)
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.masks import is_mask, mask_as_indices, without_masks
from polyfuse.core.lowering.reduction_loops import simple
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scans import running_total
from polyfuse.core.lowering.tensor import Point, Tensor

# Where the update `at` goes, and whether it is to be made.
Place = Callable[[Point], tuple[Sequence[Index], Value]]

_MODES = {
    None: "last",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _accumulator(dtype: DType) -> DType:
    """The type in which elements of this type can be joined into memory."""
    if dtype is DType.U64 or dtype.is_float8:
        raise Unsupported(f"no store accumulates into {dtype}")
    if dtype.is_float:
        return dtype.arithmetic
    return DType.I32 if DType.I32.holds(dtype) else DType.I64


def scattered(
    graph: Graph, x: Tensor, updates: Point, place: Place, value: Element, mode: str = "last"
) -> Tensor:
    """`x` with `value(at)` stored at `place(at)`, for each point of the shape `updates`."""
    # Joining integers, or storing one value throughout, gives the same bits in any order.
    order_matters = mode == "last" or (x.dtype.is_float and mode in ("add", "mul"))
    if order_matters and torch.are_deterministic_algorithms_enabled():
        if not graph.capabilities.ordered_scatter:
            raise Unsupported("the target's scatters are not deterministic")
    dtype = x.dtype if mode in ("last", "any") else _accumulator(x.dtype)
    buffer = graph.pointwise(x.shape, x.load, dtype).buffer
    with graph.nest(updates) as builder:
        target, valid = place(builder.at)
        builder.store(buffer, target, value(builder.at).to(dtype), valid & occupied(x), mode)
    return cast(graph, Tensor.of(buffer), x.dtype)


def summed_into(graph: Graph, updates: Point, place: Place, value: Element) -> Tensor:
    """The operator's result: zeros, to which each value is added at its place."""
    start = filled(graph, graph.result.shape, const(0, graph.result.dtype))
    return scattered(graph, start, updates, place, value, "add")


def _reduced(
    graph: Graph,
    x: Tensor,
    updates: Point,
    place: Place,
    source: Operand,
    reduce: str | None,
    include_self: bool = True,
) -> Tensor:
    mode, dtype = _MODES[reduce], x.dtype
    if mode == "last" and (not isinstance(source, Tensor) or source.numel == 1):
        mode = "any"
    if not include_self:
        (identity,) = simple(mode, dtype).identity
        x = scattered(graph, x, updates, place, lambda at: identity, "any")
    total = scattered(graph, x, updates, place, lambda at: read(graph, source, at, dtype), mode)
    if reduce != "mean":
        return total
    start = filled(graph, x.shape, const(include_self, DType.I32))
    counts = scattered(graph, start, updates, place, lambda at: const(1, DType.I32), "add")

    def average(at: Point) -> Value:
        count = select(counts[at].eq(0), 1, counts[at]).to(dtype.arithmetic)
        return total[at] / count if dtype.is_float else floor_divide(total[at], count)

    return graph.pointwise(x.shape, average, dtype)


def _moved_along(dim: int, positions: Positions, whole_point: bool) -> Place:
    def place(at: Point) -> tuple[Point, Value]:
        position, valid = positions.at(at if whole_point else at[dim : dim + 1])
        return replaced(at, dim, position), valid

    return place


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    graph: Graph,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if indices.numel == 0:
        return x
    line, dim, indices = at_least_1d(x), dimension(dim, x.rank), at_least_1d(indices)
    place = _moved_along(dim, along(graph, line, dim, indices), whole_point=True)
    return _reduced(graph, line, indices.shape, place, source, reduce, include_self).reshape(
        x.shape
    )


lowers(aten.scatter_add.default)(partial(scatter, reduce="add"))


@lowers(aten.index_reduce, aten.index_copy.default)
def update_slices(
    graph: Graph,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
    wraps: bool = False,
) -> Tensor:
    line, dim = at_least_1d(x), dimension(dim, x.rank)
    place = _moved_along(dim, along(graph, line, dim, indices, wraps), whole_point=False)
    updates = replaced(line.shape, dim, indices.numel)
    return _reduced(graph, line, updates, place, source, reduce, include_self).reshape(x.shape)


lowers(aten.index_fill)(partial(update_slices, wraps=True))


@lowers(aten.index_add.default)
def index_add(
    graph: Graph, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Scalar = 1
) -> Tensor:
    factor = graph.scalar(alpha, x.dtype.arithmetic)
    scaled = graph.pointwise(source.shape, lambda at: multiply(source[at], factor), x.dtype)
    return update_slices(graph, x, dim, indices, scaled, "add")


def _index_put(
    check: bool,
    graph: Graph,
    x: Tensor,
    indices: IndexList,
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    given = [(dim, tensor) for dim, tensor in enumerate(indices) if tensor is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        return _put_where(graph, x, *given[0], values, accumulate)
    if any(is_mask(tensor) for _, tensor in given):
        indices = without_masks(graph, indices)
        values = _broadcast_at_run_time(graph, values, Selection(graph, x, indices, False).shape)
    selection = Selection(graph, x, indices, check)
    if (extra := values.rank - len(selection.shape)) > 0:
        values = values.reshape(values.shape[extra:])
    return _reduced(graph, x, selection.shape, selection.at, values, "add" if accumulate else None)


def _broadcast_at_run_time(graph: Graph, values: Tensor, shape: Point) -> Tensor:
    """For a shape that has a count in it, which tracing could not compare with that of `values`."""
    message = "shape mismatch: the values cannot be broadcast to the indexing result"
    extents = list(values.shape)
    for dim in range(-min(values.rank, len(shape)), 0):
        if extents[dim] != 1:
            for excess in extents[dim] - shape[dim], shape[dim] - extents[dim]:
                graph.require_size(excess, RuntimeError, message)
            extents[dim] = shape[dim]
    limits = [extent - 1 for extent in values.shape]
    return values.reindex(extents, lambda at: [*map(minimum, at, limits)])


lowers(aten.index_put)(partial(_index_put, True))
lowers(aten._unsafe_index_put)(partial(_index_put, False))


def _put_where(
    graph: Graph, x: Tensor, first: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Tensor:
    """`x[..., mask] = values`, which is pointwise if `values` broadcasts over the mask."""
    if x.dtype.is_float8 and (accumulate or values.numel == 1):
        raise Unsupported(f"whether eager can do this to {x.dtype} depends on the device")
    end = first + mask.rank
    after = x.rank - end
    if values.rank > after and values.shape[-after - 1] != 1:
        indices = mask_as_indices(graph, mask, first, values.shape[-after - 1])
        return _index_put(False, graph, x, indices, values, accumulate)

    def element(at: Point) -> Value:
        source = (*[ONE] * values.rank, *at[:first], ONE, *at[end:])
        new = read(graph, values, source, x.dtype)
        if accumulate:
            new = add(x[at], widened(new)).to(x.dtype)
        return select(mask.load(at[first:end]).to(DType.BOOL), new, x.load(at))

    return result(graph, element)


@lowers(aten._unsafe_masked_index_put_accumulate)
def masked_index_add(
    graph: Graph, x: Tensor, mask: Tensor, indices: IndexList, values: Tensor
) -> Tensor:
    selection = Selection(graph, x, indices, check=False)
    return _reduced(
        graph, x, selection.shape, lambda at: (selection.at(at)[0], mask[at]), values, "add"
    )


@lowers(aten.put)
def put(
    graph: Graph, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False
) -> Tensor:
    positions = Positions(indices, x.numel, wraps=True).checked(graph, "the flattened tensor")

    def place(at: Point) -> tuple[Point, Value]:
        position, valid = positions.at(at)
        return unravel(position, x.shape), valid

    values = source.reshape(indices.shape)
    return _reduced(graph, x, indices.shape, place, values, "add" if accumulate else None)


def _ranks(graph: Graph, mask: Tensor, shape: Point) -> Tensor:
    """For each element that a mask selects, how many it selects before that one."""
    whole = mask.broadcast_to(shape)
    counts = running_total(graph, whole.reshape([whole.numel]))
    return graph.pointwise(counts.shape, lambda at: counts[at] - 1).reshape(shape)


@lowers(aten.masked_scatter_backward)
def masked_scatter_gradient(graph: Graph, grad: Tensor, mask: Tensor, shape: Any) -> Tensor:
    start = result(graph, lambda at: const(0, grad.dtype))
    positions = Positions(_ranks(graph, mask, grad.shape), start.numel)

    def place(at: Point) -> tuple[Point, Value]:
        return unravel(positions.at(at)[0], start.shape), mask[at]

    return scattered(graph, start, grad.shape, place, grad.load, "any")


@lowers(aten.masked_scatter)
def masked_scatter(graph: Graph, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    taken = _ranks(graph, mask, graph.result.shape)
    graph.check_indices(taken, -1, source.numel, "the source")
    positions = Positions(taken, source.numel)

    def element(at: Point) -> Value:
        position, valid = positions.at(at)
        return select(
            mask[at], gathered(source, unravel(position, source.shape), valid), x.load(at)
        )

    return result(graph, element)


@lowers(aten.embedding_dense_backward)
def embedding_gradient(
    graph: Graph, grad: Tensor, indices: Tensor, size: Int, padding: Int, by_frequency: Any
) -> Tensor:
    rows = Positions(indices, as_index(size)).checked(graph, "the embedding table")

    def place(at: Point) -> tuple[Point, Value]:
        row, valid = rows.at(at[:-1])
        if padding != -1:
            valid = valid & indices[at[:-1]].ne(index_value(padding, indices.dtype))
        return (row, at[-1]), valid

    total = summed_into(graph, grad.shape, place, grad.load)
    if not by_frequency:
        return total
    start = filled(graph, [size, 1], const(0, DType.I32))
    one = const(1, DType.I32)
    counts = scattered(graph, start, (*indices.shape, ONE), place, lambda at: one, "add")
    dtype = grad.dtype.arithmetic
    return result(graph, lambda at: total[at] / select(counts[at].eq(0), 1, counts[at]).to(dtype))
