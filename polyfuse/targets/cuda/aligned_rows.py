"""Padding the operands of a matmul for cuBLAS, which wants aligned rows.

It is several times slower on half-precision rows of an odd number of bytes, such as a
vocabulary's, which for large matrices costs far more than copying them.
"""

from __future__ import annotations

from typing import Any

from polyfuse.sdk import Index, Value, at_least, ceil_divide, row_major
from polyfuse.sdk.lowering import Coordinates, Graph, Scalar, Tensor, all_of, matmul, multiply_into
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

_WORTH_PADDING = 256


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
    a, b = _padded(graph, a, (m, k)), _padded(graph, b, (k, n))
    out = graph.empty((a.shape[0], b.shape[1]), a.dtype, (b.shape[1], 1))
    multiply_into(graph, out, *bias, a, b, skips_zeros=False, **scales)
    return Tensor.of(out).reindex(graph.result.shape, lambda at: at)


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

    def element(at: Coordinates) -> Value:
        return x.load(at, all_of(at_least(n - 1, i) for i, n in zip(at, x.shape, strict=True)))

    copies: dict[Any, Tensor] = graph.shared.setdefault("padded", {})
    key = x.buffer, x.shape, x.index, shape
    if key not in copies:
        copies[key] = graph.pointwise(shape, element, strides=row_major(shape))
    return copies[key]
