"""Padding the operands of a matmul for cuBLAS, which wants aligned rows.

It is several times slower on half-precision rows of an odd number of bytes, such as a
vocabulary's, which for large matrices costs far more than copying them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from polyfuse.sdk import Buffer, Index, Role, Value, at_least, ceil_divide, row_major
from polyfuse.sdk.lowering import (
    Coordinates,
    Graph,
    Scalar,
    Tensor,
    all_of,
    matmul,
    multiply_into,
    narrowed,
)
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

Scales = Mapping[str, Scalar]

_WORTH_PADDING, _HUGE_BYTES = 256, 256 << 20
_PIECES_OF_AN_OPERAND, _PIECES_OF_A_RESULT = 2, 16  # More would leave cuBLAS too few tiles.


def aligned_matmul(graph: Graph, *operands: Tensor, **scales: Scalar) -> Tensor:
    """The lowering of `mm` and `addmm`."""
    *bias, a, b = operands
    m, k, n = _aligned_extents(a, b)
    is_plain = all(x.dtype is a.dtype for x in operands) and scales.get("alpha", 1) != 0
    if (
        (m, k, n) == (*a.shape, b.shape[1])
        or not is_plain
        or any(x.shape != b.shape[1:] for x in bias)
    ):
        return matmul(graph, *operands, **scales)
    bias = [_padded(graph, x, (n,)) for x in bias]
    if graph.operator.returned and n != b.shape[1] and _is_huge(a.shape[0], n, a):
        return _by_columns(graph, bias, _padded(graph, a, (m, k)), b, scales)
    b = _padded(graph, b, (k, n))
    if a.buffer.role is Role.INPUT and (m, k) != a.shape and _is_huge(m, k, a):
        out = _by_rows(graph, bias, a, b, scales)
    else:
        a = _padded(graph, a, (m, k))
        out = graph.empty((a.shape[0], b.shape[1]), a.dtype, (b.shape[1], 1))
        multiply_into(graph, out, *bias, a, b, skips_zeros=False, **scales)
    return Tensor.of(out).reindex(graph.result.shape, lambda at: at)


def _is_huge(rows: Index, columns: Index, like: Tensor) -> bool:
    return ((rows * columns).static or 0) * like.dtype.itemsize > _HUGE_BYTES


def _by_rows(graph: Graph, bias: list[Tensor], a: Tensor, b: Tensor, scales: Scales) -> Buffer:
    """The caller holds `a`, so a whole copy would double it. The pieces share one."""
    unit, (k, n) = _unit(a, b), b.shape
    rows = ceil_divide(a.shape[0], _PIECES_OF_AN_OPERAND * unit) * unit
    order = [1, 0] if _is_by_columns(a) else [0, 1]
    shape = [(rows, k)[x] for x in order]
    piece = graph.empty(shape, a.dtype, row_major(shape))
    out = graph.empty((rows * _PIECES_OF_AN_OPERAND, n), a.dtype, (n, 1))
    for start in range(0, a.shape[0].hint, rows.hint):
        rest = narrowed(a, 0, start, a.shape[0] - start).permute(order)
        with graph.nest(shape) as nest:
            nest.store(piece, nest.at, _or_zero(rest, nest.at))
        part, left = narrowed(Tensor.of(out), 0, start, rows), Tensor.of(piece).permute(order)
        multiply_into(graph, graph.as_buffer(part), *bias, left, b, skips_zeros=False, **scales)
    return out


def _by_columns(graph: Graph, bias: list[Tensor], a: Tensor, b: Tensor, scales: Scales) -> Tensor:
    """The caller gets the result in eager's layout, so a whole padded one would double it."""
    unit, (rows, n), (m, k) = _unit(a, b), graph.result.shape, a.shape
    width = ceil_divide(n, _PIECES_OF_A_RESULT * unit) * unit
    if not _is_by_columns(b):
        b = _padded(graph, b, (k, ceil_divide(n, unit) * unit))
    piece, out = graph.empty((m, width), a.dtype, (width, 1)), graph.empty((rows, n), a.dtype)
    for start in range(0, n.hint, width.hint):
        count = min(width.hint, n.hint - start)
        own = [_padded(graph, narrowed(x, 0, start, count), (width,)) for x in bias]
        right = _padded(graph, narrowed(b, 1, start, count), (k, width))
        multiply_into(graph, piece, *own, a, right, skips_zeros=False, **scales)
        with graph.nest((rows, count)) as nest:
            nest.store(out, (nest.at[0], nest.at[1] + start), Tensor.of(piece).load(nest.at))
    return Tensor.of(out)


def _or_zero(x: Tensor, at: Coordinates) -> Value:
    return x.load(at, all_of(at_least(n - 1, i) for i, n in zip(at, x.shape, strict=True)))


def _unit(a: Tensor, b: Tensor) -> int:
    """The number of elements that this matmul's rows should be a multiple of."""
    if not a.dtype.is_half or min(extent.hint for extent in (*a.shape, *b.shape)) < _WORTH_PADDING:
        return 1
    return VECTOR_BYTES // a.dtype.itemsize


def _is_by_columns(x: Tensor) -> bool:
    layout = x.layout()
    return x.rank == 2 and layout is not None and layout[0][0] == 1 and layout[0][1] != 1


def _aligned_extents(a: Tensor, b: Tensor) -> tuple[Index, Index, Index]:
    """The matmul's M, K and N, where each that is contiguous in memory is rounded up."""
    (m, k), n, unit = a.shape, b.shape[1], _unit(a, b)

    def aligned(extent: Index, contiguous: bool) -> Index:
        return ceil_divide(extent, unit) * unit if contiguous and not extent.terms else extent

    depth = aligned(k, not _is_by_columns(a) or _is_by_columns(b))
    return aligned(m, _is_by_columns(a)), depth, aligned(n, True)


def _padded(graph: Graph, x: Tensor, shape: Coordinates) -> Tensor:
    """`x` with zeros appended, in its own order, so that a gradient's two matmuls share a copy."""
    if all(new == old or new.terms or old.terms for new, old in zip(shape, x.shape, strict=True)):
        return x
    if _is_by_columns(x):
        return _padded(graph, x.permute([1, 0]), shape[::-1]).permute([1, 0])

    copies: dict[Any, Tensor] = graph.shared.setdefault("padded", {})
    key = x.buffer, x.shape, x.index, shape
    if key not in copies:
        copies[key] = graph.pointwise(shape, partial(_or_zero, x), strides=row_major(shape))
    return copies[key]
