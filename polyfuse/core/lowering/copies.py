"""Copies, casts, concatenation, and tensors with one region replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import ZERO, Index, maximum
from polyfuse.core.ir.scalar import Value, at_least, const, in_range, select
from polyfuse.core.lowering.common import (
    Int,
    aten,
    dimension,
    inserted,
    prims,
    replaced,
    result,
    without,
    wrapped,
)
from polyfuse.core.lowering.elementwise import Operand, read
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor
from polyfuse.core.lowering.views import on_diagonal, slice_start

# Every element of a masked concatenation tests each input, so many inputs are stored one by one.
_MOST_MASKED_INPUTS = 8


@lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type)
def clone(graph: Graph, x: Operand, *_: Any, **__: Any) -> Tensor:
    """`vmap` converts Python numbers this way too."""
    return result(graph, lambda at: read(graph, x, at, graph.result.dtype))


@lowers(aten.copy.default)
def copy(graph: Graph, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return result(graph, source.load)


def _store_part(
    graph: Graph, whole: Buffer, part: Tensor, place: Callable[[Point], Sequence[Index]]
) -> None:
    with graph.nest(part.shape) as builder:
        builder.store(whole, place(builder.at), read(graph, part, builder.at, whole.dtype))


@lowers(aten.cat.default)
def concatenate(graph: Graph, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape, dtype = graph.result.shape, graph.result.dtype
    dim = dimension(dim, len(shape))
    parts = [x for x in tensors if x.numel != 0]
    regions = [
        _slice_region(dim, start, x.shape[dim])
        for x, start in zip(
            parts, accumulate([x.shape[dim] for x in parts], initial=ZERO), strict=False
        )
    ]
    if len(parts) > _MOST_MASKED_INPUTS:
        whole = graph.empty(shape, dtype)
        for x, region in zip(parts, regions, strict=True):
            _store_part(graph, whole, x, region.place)
        return Tensor.of(whole)

    def element(at: Point) -> Value:
        value: Value = const(0, dtype)
        for x, region in zip(parts, regions, strict=True):
            source, inside = region.find(at)
            loaded = graph.convert(x.load(source, inside), dtype)
            value = loaded if region is regions[0] else select(inside, loaded, value)
        return value

    return result(graph, element)


@lowers(aten.stack)
def stack(graph: Graph, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim = dimension(dim, len(graph.result.shape))
    layers = [x.reindex(inserted(x.shape, dim, 1), lambda at: without(at, dim)) for x in tensors]
    return concatenate(graph, layers, dim)


@dataclass(frozen=True)
class _Region:
    """A part of a tensor: where each of its elements lies, and which one, if any, lies `at`."""

    place: Callable[[Point], Sequence[Index]]
    find: Callable[[Point], tuple[Point, Value]]


def _equal(index: Index, other: Int) -> Value:
    return in_range(index - other, 0, 1)


def _slice_region(dim: int, start: Index, count: Index, step: Int = 1) -> _Region:
    def find(at: Point) -> tuple[Point, Value]:
        offset = at[dim] - start
        inside = in_range(offset // step, 0, count) & _equal(offset % step, 0)
        return replaced(at, dim, offset // step), inside

    return _Region(lambda at: replaced(at, dim, at[dim] * step + start), find)


def _diagonal_region(offset: Int, first: int, second: int, count: Index) -> _Region:
    def find(at: Point) -> tuple[Point, Value]:
        along = at[second] - maximum(offset, 0)
        others = [i for dim, i in enumerate(at) if dim not in (first, second)]
        return (*others, along), _equal(at[second] - at[first], offset) & in_range(along, 0, count)

    return _Region(lambda at: on_diagonal(at, offset, first, second), find)


def _replace(graph: Graph, x: Tensor | None, part: Tensor, region: _Region) -> Tensor:
    """`x`, or zeros if it is None, with `part` in the region."""
    if x is not None and graph.operator.updates_input:
        whole = graph.copy(x)
        _store_part(graph, whole, part, region.place)
        return Tensor.of(whole)

    def element(at: Point) -> Value:
        source, inside = region.find(at)
        value = graph.convert(part.load(source, inside), graph.result.dtype)
        return value if x is None else select(inside, value, x.load(at))

    return result(graph, element)


@lowers(aten.slice_scatter)
def replace_slice(
    graph: Graph,
    x: Tensor | None,
    part: Tensor,
    dim: int = 0,
    start: Int | None = None,
    end: Int | None = None,
    step: Int = 1,
) -> Tensor:
    dim = dimension(dim, part.rank)
    first = slice_start(graph.result.shape[dim], part.shape[dim], start, end, step)
    return _replace(graph, x, part, _slice_region(dim, first, part.shape[dim], step))


@lowers(aten.select_scatter)
def replace_layer(graph: Graph, x: Tensor | None, part: Tensor, dim: int, position: Int) -> Tensor:
    dim = dimension(dim, part.rank + 1)
    where = wrapped(position, graph.result.shape[dim])
    region = _Region(
        lambda at: inserted(at, dim, where), lambda at: (without(at, dim), _equal(at[dim], where))
    )
    return _replace(graph, x, part, region)


@lowers(aten.diagonal_scatter)
def replace_diagonal(
    graph: Graph, x: Tensor | None, part: Tensor, offset: Int = 0, first: int = 0, second: int = 1
) -> Tensor:
    dims = dimension(first, part.rank + 1), dimension(second, part.rank + 1)
    return _replace(graph, x, part, _diagonal_region(offset, *dims, part.shape[-1]))


@lowers(aten.slice_backward)
def slice_gradient(graph: Graph, grad: Tensor, shape: Any, *where: Any) -> Tensor:
    return replace_slice(graph, None, grad, *where)


@lowers(aten.select_backward)
def select_gradient(graph: Graph, grad: Tensor, shape: Any, dim: int, position: Int) -> Tensor:
    return replace_layer(graph, None, grad, dim, position)


@lowers(aten.diagonal_backward)
def diagonal_gradient(graph: Graph, grad: Tensor, shape: Any, *where: Any) -> Tensor:
    return replace_diagonal(graph, None, grad, *where)


@lowers(aten.diag_embed)
def embed_diagonal(
    graph: Graph, x: Tensor, offset: Int = 0, first: int = -2, second: int = -1
) -> Tensor:
    return replace_diagonal(graph, None, x, offset, first, second)


@lowers(aten.tril)
def lower_triangle(graph: Graph, x: Tensor, offset: Int = 0) -> Tensor:
    return result(graph, lambda at: select(at_least(at[-2] + offset, at[-1]), x.load(at), 0))


@lowers(aten.triu)
def upper_triangle(graph: Graph, x: Tensor, offset: Int = 0) -> Tensor:
    return result(graph, lambda at: select(at_least(at[-1], at[-2] + offset), x.load(at), 0))
