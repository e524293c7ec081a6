"""Sorting the order that another sort gave, as in ranking."""

from __future__ import annotations

from polyfuse.core.ir.program import Call
from polyfuse.core.ir.scalar import as_position, index_value
from polyfuse.core.lowering.common import aten
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Tensor

_SORTS = aten.sort.default, aten.sort.stable


@lowers(*_SORTS)
def sort_permutation(
    graph: Graph, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The sorted values of a permutation count up, and their indices are its inverse."""
    if not is_permutation(graph, x, dim):
        raise Unsupported("it is not known to be a permutation")
    dim, last = dim % x.rank, x.shape[dim] - 1
    inverse = graph.empty(x.shape, x.dtype)
    with graph.nest(x.shape) as builder:
        at, place = list(builder.at), as_position(x.load(builder.at), x.shape[dim])
        at[dim] = last - place if descending else place
        builder.store(inverse, at, index_value(builder.at[dim]), mode="any")
    values = graph.pointwise(
        x.shape, lambda at: index_value(last - at[dim] if descending else at[dim])
    )
    graph.shared.setdefault("permutations", {})[inverse] = dim
    return values, Tensor.of(inverse)


def is_permutation(graph: Graph, x: Tensor, dim: int) -> bool:
    """Whether `x` is all the indices that a sort along this dimension gave."""
    is_whole = x.shape == x.buffer.shape and x.index == x.coordinates
    if not is_whole or x.rank == 0 or x.numel == 0:
        return False
    for step in graph.steps:
        if isinstance(step, Call) and step.op in map(str, _SORTS) and step.results[1] is x.buffer:
            along: int = step.args[1] if step.args[1:] else dict(step.kwargs).get("dim", -1)
            return (along - dim) % x.rank == 0
    return bool(graph.shared.get("permutations", {}).get(x.buffer) == dim % x.rank)
