"""Selecting by a mask. How many elements it selects is counted before these run, in capture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, maximum, unravel
from polyfuse.core.ir.scalar import Value, as_position, const, index_value, select
from polyfuse.core.lowering.common import all_of, aten, filled, read_size, result
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scans import running_total
from polyfuse.core.lowering.tensor import Point, Tensor


def is_mask(indices: Tensor) -> bool:
    return indices.dtype in (DType.BOOL, DType.U8)


def count_selected(graph: Graph, mask: Tensor) -> Tensor:
    everywhere = Reduction(graph, mask.shape, range(mask.rank), keepdim=False)
    return everywhere.of("add", DType.I64, lambda at: mask[at].to(DType.BOOL))


def selected(graph: Graph, mask: Tensor, count: Index, fill: int = 0) -> list[Tensor]:
    """For each dimension, where the first `count` nonzero elements lie along it; then `fill`."""
    flat = mask.reshape([mask.numel])
    chosen = graph.pointwise(flat.shape, flat.load, DType.BOOL)
    totals = running_total(graph, chosen)
    found = [filled(graph, [count], const(fill, DType.I64)) for _ in mask.shape]
    with graph.nest(flat.shape if count != 0 else [0]) as builder:
        total = totals[builder.at]
        fits = chosen[builder.at] & (total <= index_value(count))
        for column, place in zip(found, unravel(builder.at[0], mask.shape), strict=True):
            builder.store(
                column.buffer, [as_position(total - 1, count)], index_value(place), fits, "any"
            )
    return found


def mask_as_indices(graph: Graph, mask: Tensor, first: int, count: Index) -> Sequence[Any]:
    """The integer indices that select what a mask does which starts at dimension `first`."""
    if not mask.rank:
        raise Unsupported("a mask with no dimensions adds one")
    return [*[None] * first, *selected(graph, mask, count)]


def counted_dimension(indices: Sequence[Tensor | None]) -> int:
    """The dimension of `x[indices]` that is as long as the count of the masks among them."""
    places = [n for n, x in enumerate(indices) if x is not None]
    rank = max(1 if is_mask(x) else x.rank for x in indices if x is not None)
    return (places[0] if places[-1] - places[0] + 1 == len(places) else 0) + rank - 1


def _lengths(graph: Graph, indices: Sequence[Tensor | None]) -> tuple[list[Value], Value]:
    """What each index has along that dimension, and what those broadcast to."""
    given = [x for x in indices if x is not None]
    lengths = [
        count_selected(graph, x)[()] if is_mask(x) else index_value(x.shape[-1] if x.rank else 1)
        for x in given
    ]
    return lengths, reduce(lambda joint, n: select(joint.eq(1), n, joint), lengths)


def count_jointly(graph: Graph, *indices: Tensor | None) -> Tensor:
    return filled(graph, (), _lengths(graph, indices)[1])


def without_masks(
    graph: Graph, indices: Sequence[Tensor | None], count: Index | None = None
) -> list[Tensor | None]:
    """The same selection by integers alone. `count` is its counted dimension's length, if known."""
    given = [x for x in indices if x is not None]
    if any(is_mask(x) and not x.rank for x in given):
        raise Unsupported("a mask with no dimensions adds one")
    lengths, joint = _lengths(graph, indices)
    fixed = (x.shape[-1] for x in given if not is_mask(x) and x.rank and x.shape[-1] != 1)
    count = next(fixed, None) if count is None else count
    fits = all_of(n.eq(1) | n.eq(joint) for n in lengths)
    fits = fits if count is None else fits & joint.eq(index_value(count))
    # One more than the count, so that 0 can say that they do not fit.
    found = read_size(graph, select(fits, joint + 1, 0), 1024 if count is None else count.hint) - 1
    message = "shape mismatch: indexing tensors could not be broadcast together"
    graph.require_size(found, IndexError, message)
    length = maximum(found, 0) if count is None else count

    def columns(mask: Tensor, own: Value) -> Iterator[Tensor]:
        for column in selected(graph, mask, length):
            yield graph.pointwise([length], partial(repeated, column, own))

    def repeated(column: Tensor, own: Value, at: Point) -> Value:
        return column[[as_position(select(own.eq(1), 0, index_value(at[0])), length)]]

    owns, expanded = iter(lengths), list[Tensor | None]()
    for x in indices:
        own = None if x is None else next(owns)
        expanded += columns(x, own) if x is not None and own is not None and is_mask(x) else [x]
    return expanded


@lowers(aten.nonzero.default, aten.nonzero_static.default)
def nonzero(graph: Graph, x: Tensor, fill_value: int = -1, **_: Any) -> Tensor:
    columns = selected(graph, x, graph.result.shape[0], fill_value)

    def element(at: Point) -> Any:
        value: Any = const(fill_value, DType.I64)
        for dim, column in enumerate(columns):
            value = select(index_value(at[1]).eq(dim), column[at[:1]], value)
        return value

    return result(graph, element)
