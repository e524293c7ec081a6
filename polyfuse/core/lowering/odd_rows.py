"""Products for a library that wants aligned rows.

Some are several times slower on half-precision rows of an odd number of bytes, such as a
vocabulary's, which for large matrices costs far more than copying them.
"""

from __future__ import annotations

from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import ZERO, Index, ceil_divide, row_major
from polyfuse.core.ir.scalar import Value, at_least
from polyfuse.core.lowering.common import all_of
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.tensor import Point, Tensor

_WORTH_PADDING = 256


def _unit(graph: Graph, a: Tensor, b: Tensor) -> int:
    """The number of elements that this product's rows should be a multiple of."""
    if not a.dtype.is_half or min(extent.hint for extent in (*a.shape, *b.shape)) < _WORTH_PADDING:
        return 1
    return max(graph.capabilities.matrix_alignment // a.dtype.itemsize, 1)


def _is_by_columns(x: Tensor) -> bool:
    layout = x.layout()
    return x.rank == 2 and layout is not None and layout[0][0] == 1 and layout[0][1] != 1


def aligned_extents(graph: Graph, a: Tensor, b: Tensor) -> tuple[Index, Index, Index]:
    """The product's M, K and N, where each that is contiguous in memory is rounded up."""
    (m, k), n, unit = a.shape, b.shape[1], _unit(graph, a, b)

    def aligned(extent: Index, contiguous: bool) -> Index:
        return ceil_divide(extent, unit) * unit if contiguous and not extent.terms else extent

    depth = aligned(k, not _is_by_columns(a) or _is_by_columns(b))
    return aligned(m, _is_by_columns(a)), depth, aligned(n, True)


def padded(graph: Graph, x: Tensor, shape: Point) -> Tensor:
    """`x` with zeros appended, in its own order, so that a gradient's two products share a copy."""
    if all(new == old or new.terms or old.terms for new, old in zip(shape, x.shape, strict=True)):
        return x
    if _is_by_columns(x):
        return padded(graph, x.permute([1, 0]), shape[::-1]).permute([1, 0])

    def element(at: Point) -> Value:
        return x.load(at, all_of(at_least(n - 1, i) for i, n in zip(at, x.shape, strict=True)))

    copies: dict[Any, Tensor] = graph.shared.setdefault("padded", {})
    key = x.buffer, x.shape, x.index, shape
    if key not in copies:
        copies[key] = graph.pointwise(shape, element, strides=row_major(shape))
    return copies[key]


def unpadded_product(graph: Graph, a: Tensor, b: Tensor) -> Tensor | None:
    """`a @ b` written straight into odd rows, if the caller gets it and would else need a copy.

    Rows that are a whole unit apart are aligned alike. Each such family of rows is one matrix of
    a batch, which begins at the family's first aligned column. Two narrow products fill the edges.
    """
    (m, k), n, unit = a.shape, b.shape[1], _unit(graph, a, b)
    if not graph.operator.returned or n.terms or n % unit == 0 or m % unit != 0 or k % unit != 0:
        return None
    if not (
        graph.has_layout(a, row_major(a.shape)) and graph.has_layout(b, row_major((n, k))[::-1])
    ):
        return None
    left, right = graph.as_buffer(a), graph.as_buffer(b)
    out = graph.empty((m, n), a.dtype, row_major((m, n)))

    edge = unit * unit
    for start in (ZERO, n - edge):
        sums = graph.empty((m, edge), a.dtype, (edge, 1))
        columns = right.view(graph.name(), (k, edge), (1, k), right.offset + start * k)
        graph.library("aten.mm.out", [left, columns], out=sums)
        with graph.nest(sums.shape) as nest:
            row, column = nest.at
            nest.store(out, (row, start + column), Tensor.of(sums).load(nest.at))

    def batch(x: Buffer, shape: Point, *strides: Index | int) -> Buffer:
        return x.view(graph.name(), (unit, *shape), strides, x.offset)

    shift = -n % unit
    height, width = m // unit, (n - shift * (unit - 1)) // unit * unit
    factors = batch(left, (height, k), k, k * unit, 1), batch(right, (k, width), shift * k, 1, k)
    graph.library("aten.bmm.out", factors, out=batch(out, (height, width), n + shift, n * unit, 1))
    return Tensor.of(out)
