"""Operators that only rearrange elements. They change the index map and add no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, Index, as_index, maximum, nonnegative
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering.common import (
    Int,
    aten,
    dimension,
    inserted,
    prims,
    replaced,
    result,
    result_spec,
    wrapped,
)
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_TO_THE_END = 2**62  # `x[a:]` ends at the largest int64


@lowers(aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.lift_fresh, aten.lift)
def alias(graph: Graph, x: Tensor) -> Tensor:
    return x


@lowers(
    aten.view.default,
    aten.view_copy.default,
    aten._unsafe_view,
    aten._reshape_alias,
    aten._reshape_copy,
    aten.reshape,
)
def reshape(graph: Graph, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(graph.result.shape)


@lowers(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy)
def squeeze(graph: Graph, x: Tensor, *_: Any) -> Tensor:
    shape = graph.result.shape

    def source(at: Point) -> list[Index]:
        kept = iter([i for i, extent in zip(at, shape, strict=True) if extent != 1])
        return [ZERO if extent == 1 else next(kept) for extent in x.shape]

    if [n for n in shape if n != 1] != [n for n in x.shape if n != 1]:
        return x.reshape(shape)
    return x.reindex(shape, source)


@lowers(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(graph: Graph, x: Tensor, *_: Any) -> Tensor:
    dtype = graph.result.dtype
    if dtype.bits != x.dtype.bits:
        raise Unsupported("the two dtypes differ in width")

    def element(at: Point) -> Value:
        value = x.load(at).to(DType.U8) if x.dtype.is_bool else x.load(at)
        return value.bitcast(DType.U8 if dtype.is_bool else dtype)

    return result(graph, element)


@lowers(aten.expand, aten.expand_copy)
def expand(graph: Graph, x: Tensor, size: Any, implicit: bool = False) -> Tensor:
    return x.broadcast_to(graph.result.shape)


@lowers(aten.permute, aten.permute_copy)
def permute(graph: Graph, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute([dimension(dim, x.rank) for dim in dims])


@lowers(aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy)
def transpose(graph: Graph, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    a, b = dimension(first, x.rank), dimension(second, x.rank)
    return x.permute([{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


def narrowed(x: Tensor, dim: int, start: Int, count: Int, step: Int = 1) -> Tensor:
    shape = replaced(x.shape, dim, count)
    return x.reindex(shape, lambda at: replaced(at, dim, at[dim] * step + start))


def slice_start(
    extent: Index, count: Index, start: Int | None, end: Int | None, step: Int
) -> Index:
    """Where a slice of `count` elements starts. A start past the end leaves nothing to read."""
    if start is None:
        return ZERO
    open_ended = end is None or nonnegative(as_index(end) - _TO_THE_END)
    if step == 1 and open_ended and not nonnegative(as_index(start)):
        return extent - count
    return maximum(wrapped(start, extent), 0)


@lowers(aten.slice.Tensor, aten.slice_copy)
def slice_(
    graph: Graph,
    x: Tensor,
    dim: int = 0,
    start: Int | None = None,
    end: Int | None = None,
    step: Int = 1,
) -> Tensor:
    dim = dimension(dim, x.rank)
    count = graph.result.shape[dim]
    return narrowed(x, dim, slice_start(x.shape[dim], count, start, end, step), count, step)


@lowers(aten.narrow_copy)
def narrow(graph: Graph, x: Tensor, dim: int, start: Int, count: Int) -> Tensor:
    dim = dimension(dim, x.rank)
    return narrowed(x, dim, wrapped(start, x.shape[dim]), count)


@lowers(aten.select.int, aten.select_copy)
def select_(graph: Graph, x: Tensor, dim: int, position: Int) -> Tensor:
    dim = dimension(dim, x.rank)
    where = wrapped(position, x.shape[dim])
    return x.reindex(graph.result.shape, lambda at: inserted(at, dim, where))


@lowers(aten.unbind.int, aten.unbind_copy)
def unbind(graph: Graph, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select_(graph, x, dim, n) for n in range(len(graph.operator.results))]


@lowers(
    aten.split.Tensor,
    aten.split_copy,
    aten.split_with_sizes,
    aten.split_with_sizes_copy,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
)
def split(graph: Graph, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    dim = dimension(dim, x.rank)
    parts, start = [], ZERO
    for which in range(len(graph.operator.results)):
        count = result_spec(graph, which).shape[dim]
        parts.append(narrowed(x, dim, start, count))
        start = start + count
    return parts


def on_diagonal(at: Point, offset: Int, first: int, second: int) -> list[Index]:
    """Where the element `at` of a diagonal lies in its matrix."""
    places = {first: at[-1] + maximum(-offset, 0), second: at[-1] + maximum(offset, 0)}
    others = iter(at)
    return [places[dim] if dim in places else next(others) for dim in range(len(at) + 1)]


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(graph: Graph, x: Tensor, offset: Int = 0, first: int = 0, second: int = 1) -> Tensor:
    dims = dimension(first, x.rank), dimension(second, x.rank)
    return x.reindex(graph.result.shape, lambda at: on_diagonal(at, offset, *dims))


@lowers(aten.unfold, aten.unfold_copy)
def unfold(graph: Graph, x: Tensor, dim: int, size: Int, step: Int) -> Tensor:
    if x.rank == 0:
        return x.broadcast_to(graph.result.shape)
    dim = dimension(dim, x.rank)
    return x.reindex(graph.result.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


@lowers(aten.flip, prims.rev)
def flip(graph: Graph, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {dimension(dim, x.rank) for dim in dims}
    return x.reindex(
        x.shape, lambda at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]
    )


@lowers(aten.roll)
def roll(graph: Graph, x: Tensor, shifts: Sequence[Int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or x.rank == 0:
        return roll(graph, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)

    def source(at: Point) -> Point:
        for shift, given in zip(shifts, dims, strict=True):
            dim = dimension(given, x.rank)
            at = replaced(at, dim, (at[dim] - shift) % x.shape[dim])
        return at

    return x.reindex(x.shape, source)


@lowers(aten.repeat)
def repeat(graph: Graph, x: Tensor, repeats: Any) -> Tensor:
    def source(at: Point) -> list[Index]:
        return [i % n for i, n in zip(at[len(at) - x.rank :], x.shape, strict=True)]

    return x.reindex(graph.result.shape, source)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(graph: Graph, x: Tensor, factor: int) -> Tensor:
    def source(at: Point) -> list[Index]:
        *batch, channel, row, column = at
        plane = (channel * factor + row % factor) * factor + column % factor
        return [*batch, plane, row // factor, column // factor]

    return x.reindex(graph.result.shape, source)


@lowers(aten.pixel_unshuffle)
def pixel_unshuffle(graph: Graph, x: Tensor, factor: int) -> Tensor:
    def source(at: Point) -> list[Index]:
        *batch, plane, row, column = at
        inside = [row * factor + plane // factor % factor, column * factor + plane % factor]
        return [*batch, plane // (factor * factor), *inside]

    return x.reindex(graph.result.shape, source)


@lowers(aten.channel_shuffle)
def channel_shuffle(graph: Graph, x: Tensor, groups: Int) -> Tensor:
    size = x.shape[1] // groups
    return x.reindex(x.shape, lambda at: replaced(at, 1, at[1] % groups * size + at[1] // groups))
