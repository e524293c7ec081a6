"""Selecting by a mask. How many elements it selects is counted before these run, in capture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, unravel
from polyfuse.core.ir.scalar import as_position, const, index_value, select
from polyfuse.core.lowering.common import aten, filled, result
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scans import running_total
from polyfuse.core.lowering.tensor import Point, Tensor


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


@lowers(aten.nonzero.default, aten.nonzero_static.default)
def nonzero(graph: Graph, x: Tensor, fill_value: int = -1, **_: Any) -> Tensor:
    columns = selected(graph, x, graph.result.shape[0], fill_value)

    def element(at: Point) -> Any:
        value: Any = const(fill_value, DType.I64)
        for dim, column in enumerate(columns):
            value = select(index_value(at[1]).eq(dim), column[at[:1]], value)
        return value

    return result(graph, element)
