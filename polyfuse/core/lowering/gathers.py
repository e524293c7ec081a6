"""Reading at positions that are data: embedding, gather and advanced indexing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ONE, ZERO, Index, unravel
from polyfuse.core.ir.scalar import TRUE, Value, as_position, at_least, index_value, select
from polyfuse.core.lowering.common import (
    at_least_1d,
    aten,
    dimension,
    position_type,
    replaced,
    result,
)
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.masks import counted_dimension, is_mask, mask_as_indices, without_masks
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

IndexList = Sequence[Tensor | None]


@dataclass(frozen=True)
class Positions:
    """A tensor of positions along a dimension of `extent`; if `wraps`, negative ones count back."""

    indices: Tensor
    extent: Index
    wraps: bool = False

    def checked(self, graph: Graph, subject: str) -> Positions:
        graph.check_indices(self.indices, -self.extent if self.wraps else 0, self.extent, subject)
        return self

    def at(self, at: Sequence[Index]) -> tuple[Index, Value]:
        """The position, forced into range, and whether it was in range."""
        value = self.indices.load(at)
        if value.dtype is not position_type(self.extent):
            value = value.to(DType.I64)
        limit = index_value(self.extent, value.dtype)
        if self.wraps:
            value = select(value < 0, value + limit, value)
        return as_position(value, self.extent), (value >= 0) & (value < limit)


def along(graph: Graph, x: Tensor, dim: int, indices: Tensor, wraps: bool = False) -> Positions:
    """Checked positions along a dimension of `x`."""
    return Positions(indices, x.shape[dim], wraps).checked(graph, f"dimension {dim}")


def occupied(x: Tensor) -> Value:
    """A position that was forced into range is safe to touch, unless there is no range."""
    mask: Value = TRUE
    for extent in x.shape:
        mask = mask & at_least(extent, 1)
    return mask


def gathered(x: Tensor, at: Sequence[Index], valid: Value) -> Value:
    """An element at forced positions. A float is NaN unless they were `valid`."""
    value = x.load(at, occupied(x))
    return select(valid, value, math.nan) if x.dtype.is_float else value


@lowers(aten.embedding)
def embedding(graph: Graph, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    rows = Positions(indices, table.shape[0]).checked(graph, "the embedding table")

    def element(at: Point) -> Value:
        row, valid = rows.at(at[: indices.rank])
        return gathered(table, (row, *at[indices.rank :]), valid)

    return result(graph, element)


@lowers(aten.gather.default)
def gather(graph: Graph, x: Tensor, dim: int, indices: Tensor, **_: Any) -> Tensor:
    if indices.numel == 0:
        return result(graph, lambda at: index_value(0))
    x, dim = at_least_1d(x), dimension(dim, x.rank)
    positions = along(graph, x, dim, indices)

    def element(at: Point) -> Value:
        position, valid = positions.at(at)
        return gathered(x, replaced(at, dim, position), valid)

    return result(graph, element)


@lowers(aten.index_select.default)
def index_select(graph: Graph, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x, dim = at_least_1d(x), dimension(dim, x.rank)
    positions = along(graph, x, dim, indices)

    def element(at: Point) -> Value:
        position, valid = positions.at(at[dim : dim + 1] or (ZERO,))
        return gathered(x, replaced(at, dim, position), valid)

    return result(graph, element)


@lowers(aten.take)
def take(graph: Graph, x: Tensor, indices: Tensor) -> Tensor:
    positions = Positions(indices, x.numel, wraps=True).checked(graph, "the flattened tensor")

    def element(at: Point) -> Value:
        position, valid = positions.at(at)
        return gathered(x, unravel(position, x.shape), valid)

    return result(graph, element)


class Selection:
    """The elements that `x[indices]` names, which have the given `shape`."""

    def __init__(self, graph: Graph, x: Tensor, indices: IndexList, check: bool = True) -> None:
        given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
        if any(is_mask(tensor) for tensor in given.values()):
            raise Unsupported("its indices include a mask")
        self._positions = {
            dim: Positions(tensor, x.shape[dim], wraps=True) for dim, tensor in given.items()
        }
        self._rank = x.rank
        joint = broadcast_shape([tensor.shape for tensor in given.values()])
        # The indices' own dimensions take their place if they are adjacent, and else come first.
        first = min(given) if max(given) - min(given) + 1 == len(given) else 0
        self._joint = slice(first, first + len(joint))
        others = [extent for dim, extent in enumerate(x.shape) if dim not in given]
        self.shape = (*others[:first], *joint, *others[first:])
        if check and all(extent != 0 for extent in joint):
            for dim, positions in self._positions.items():
                positions.checked(graph, f"dimension {dim}")

    def at(self, at: Point) -> tuple[list[Index], Value]:
        """Where the selection's element `at` lies, and whether its indices were in range."""
        others = iter((*at[: self._joint.start], *at[self._joint.stop :]))
        valid: Value = TRUE
        source = []
        for dim in range(self._rank):
            if dim in self._positions:
                position, inside = self._positions[dim].at(at[self._joint])
                source.append(position)
                valid = valid & inside
            else:
                source.append(next(others))
        return source, valid


def broadcast_shape(shapes: Sequence[Point]) -> Point:
    rank = max(map(len, shapes))
    columns = zip(*[(ONE,) * (rank - len(shape)) + shape for shape in shapes], strict=True)
    return tuple([next((n for n in column if n != 1), ONE) for column in columns])


def _index(check: bool, graph: Graph, x: Tensor, indices: IndexList) -> Tensor:
    (first, mask), *others = [(dim, t) for dim, t in enumerate(indices) if t is not None]
    if is_mask(mask) and not others:
        indices, check = mask_as_indices(graph, mask, first, graph.result.shape[first]), False
    elif any(is_mask(t) for t in indices if t is not None):
        indices = without_masks(graph, indices, graph.result.shape[counted_dimension(indices)])
    selection = Selection(graph, x, indices, check)
    return result(graph, lambda at: gathered(x, *selection.at(at)))


@lowers(aten.masked_select.default)
def masked_select(graph: Graph, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape([x.shape, mask.shape]) or (ONE,)
    return _index(False, graph, x.broadcast_to(shape), [mask.broadcast_to(shape)])


lowers(aten.index.Tensor)(partial(_index, True))
lowers(aten._unsafe_index)(partial(_index, False))


@lowers(aten._unsafe_masked_index)
def masked_index(graph: Graph, x: Tensor, mask: Tensor, indices: IndexList, fill: Scalar) -> Tensor:
    selection = Selection(graph, x, indices, check=False)
    other = graph.scalar(fill, x.dtype)
    return result(
        graph, lambda at: select(mask[at], x.load(selection.at(at)[0], occupied(x)), other)
    )
