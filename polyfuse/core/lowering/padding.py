"""Padding, and its gradients as gathers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from polyfuse.core.ir.index import Index, as_index, maximum, minimum
from polyfuse.core.ir.scalar import TRUE, Value, at_least, in_range
from polyfuse.core.lowering.common import Int, all_of, aten, or_else, result, widened
from polyfuse.core.lowering.elementwise import read
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.scatters import summed_into
from polyfuse.core.lowering.tensor import Point, Tensor

# Maps a position that may lie in the padding to the position whose element it repeats.
Border = Callable[[Index, Index], Index]


def _before(padding: Sequence[Int], rank: int) -> list[Index]:
    """How much is added ahead of each dimension. Pairs are listed from the last one."""
    given = [as_index(amount) for amount in padding[::2]]
    return [as_index(0)] * (rank - len(given)) + given[::-1]


@lowers(aten.constant_pad_nd)
def pad_with_constant(graph: Graph, x: Tensor, padding: Sequence[Int], value: Scalar = 0) -> Tensor:
    before = _before(padding, x.rank)

    def element(at: Point) -> Value:
        source = [i - amount for i, amount in zip(at, before, strict=True)]
        inside = all_of(in_range(i, 0, n) for i, n in zip(source, x.shape, strict=True))
        return or_else(inside, x.load(source, inside), read(graph, value, at, x.dtype))

    return result(graph, element)


def _replicated(position: Index, extent: Index) -> Index:
    return maximum(minimum(position, extent - 1), 0)


def _reflected(position: Index, extent: Index) -> Index:
    distance = maximum(position, -position)
    return maximum(minimum(distance, (extent - 1) * 2 - distance), 0)


def _source(border: Border, shape: Point, padding: Sequence[Int], at: Point) -> list[Index]:
    first = len(shape) - len(padding) // 2
    parts = list(zip(at, _before(padding, len(shape)), shape, strict=True))
    return [*at[:first], *[border(i - amount, extent) for i, amount, extent in parts[first:]]]


def _pad(border: Border, graph: Graph, x: Tensor, padding: Sequence[Int]) -> Tensor:
    return x.reindex(graph.result.shape, partial(_source, border, x.shape, padding))


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    partial(_pad, _reflected)
)
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    partial(_pad, _replicated)
)

# The positions, counted from the unpadded start, that repeat a position, each with its condition.
Copies = list[tuple[Index, Value]]


def _sum_of_copies(
    graph: Graph, grad: Tensor, padding: Sequence[Int], copies: Callable[[Index, int], Copies]
) -> Tensor:
    first, before = grad.rank - len(padding) // 2, _before(padding, grad.rank)

    def element(at: Point) -> Value:
        terms = []
        for choice in itertools.product(*[copies(at[d], d) for d in range(first, grad.rank)]):
            source, mask = list(at[:first]), all_of(condition for _, condition in choice)
            for dim, (position, _) in enumerate(choice, first):
                source.append(position + before[dim])
                mask = mask & in_range(source[dim], 0, grad.shape[dim])
            terms.append(widened(grad.load(source, mask)))
        return sum(terms[1:], terms[0])

    return result(graph, element)


@lowers(
    aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward
)
def reflection_gradient(graph: Graph, grad: Tensor, x: Tensor, padding: Sequence[Int]) -> Tensor:
    def copies(i: Index, dim: int) -> Copies:
        last = x.shape[dim] - 1
        return [(i, TRUE), (-i, at_least(i, 1)), (last * 2 - i, at_least(last - 1, i))]

    return _sum_of_copies(graph, grad, padding, copies)


_MOST_REPLICAS = 27


@lowers(
    aten.replication_pad1d_backward,
    aten.replication_pad2d_backward,
    aten.replication_pad3d_backward,
)
def replication_gradient(graph: Graph, grad: Tensor, x: Tensor, padding: Sequence[Int]) -> Tensor:
    amounts = [as_index(amount).static for amount in padding]
    widths = [max(amount, 0) for amount in amounts if amount is not None]
    if len(widths) < len(amounts) or (2 * max(widths) + 1) ** (len(widths) // 2) > _MOST_REPLICAS:
        place = partial(_source, _replicated, x.shape, padding)
        return summed_into(graph, grad.shape, lambda at: (place(at), TRUE), grad.load)

    def copies(i: Index, dim: int) -> Copies:
        last, pair = x.shape[dim] - 1, 2 * (x.rank - 1 - dim)
        ahead = [(as_index(-1 - k), at_least(0, i)) for k in range(widths[pair])]
        behind = [(last + 1 + k, at_least(i, last)) for k in range(widths[pair + 1])]
        return [(i, TRUE), *ahead, *behind]

    return _sum_of_copies(graph, grad, padding, copies)
