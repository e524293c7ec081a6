"""Matrix products, and the other operators that the device's libraries run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import nonnegative, row_major
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering import odd_rows, products
from polyfuse.core.lowering.arithmetic import add, multiply
from polyfuse.core.lowering.common import aten, widened
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.pooling import fold_windows
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_PRODUCTS = """
    addbmm _addmm_activation _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm
    _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _trilinear conv_tbc
    mm addmm bmm baddbmm mv addmv
"""
_ATTENTION = """
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward
    _flash_attention_forward _flash_attention_backward _efficient_attention_forward
    _efficient_attention_backward _cudnn_attention_forward _cudnn_attention_backward
"""
_FFT = "_fft_c2c _fft_c2r _fft_r2c"
_LINEAR_ALGEBRA = """
    _linalg_check_errors _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex
    _linalg_svd cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig
    linalg_eigvals linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve
    linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv
    linalg_qr linalg_solve_triangular lu_unpack ormqr triangular_solve
"""
_SORTS = "sort topk kthvalue median nanmedian mode"
_COLLECTIVES = """
    all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced
    reduce_scatter_tensor reduce_scatter_tensor_coalesced all_to_all_single broadcast wait_tensor
"""


def _packets(namespace: Any, *groups: str) -> frozenset[Any]:
    """The named operators, but for those that this build of torch lacks."""
    names = " ".join(groups).split()
    return frozenset(getattr(namespace, name) for name in names if hasattr(namespace, name))


# Where no lowering takes them, these run as they are, with eager's strides, as library calls.
LIBRARY_OPERATORS = _packets(aten, _PRODUCTS, _ATTENTION, _FFT, _LINEAR_ALGEBRA, _SORTS) | _packets(
    torch.ops._c10d_functional, _COLLECTIVES
)


def matrix(graph: Graph, x: Tensor) -> Buffer:
    """An operand of GEMM, which takes either order of rows and columns, and gaps between them."""
    if (layout := x.layout()) is not None:
        (rows, columns), (down, across) = x.shape[-2:], layout[0][-2:]
        by_rows = (across == 1 or columns == 1) and (rows == 1 or down.hint >= columns.hint)
        by_columns = (down == 1 or rows == 1) and (columns == 1 or across.hint >= rows.hint)
        if by_rows or by_columns:
            return graph.as_buffer(x)
    return graph.as_buffer(x, row_major(x.shape))


def _scaled(
    graph: Graph, bias: Sequence[Tensor], beta: Scalar = 1, alpha: Scalar = 1
) -> Callable[[Point, Value], Value]:
    """`beta * bias + alpha * total`, where there is one bias or none."""

    def finish(at: Point, total: Value) -> Value:
        total = multiply(total, graph.scalar(alpha, total.dtype))
        if not bias or beta == 0:
            return total
        return add(total, multiply(bias[0][at].to(total.dtype), graph.scalar(beta, total.dtype)))

    return finish


def _product_in_loops(
    graph: Graph, a: Tensor, b: Tensor, *bias: Tensor, **scales: Scalar
) -> Tensor:
    """The sum of `a * b` over the last dimension of both, scaled and with its bias."""

    def term(at: Point, k: Point) -> Value:
        dtype = graph.result.dtype
        return multiply(*[widened(x.load((*at, *k)).to(dtype)) for x in (a, b)])

    return fold_windows(graph, "add", a.shape[-1:], term, _scaled(graph, bias, **scales))


def _require_plain(operands: Sequence[Tensor], alpha: Scalar = 1, beta: Scalar = 1) -> None:
    """The library refuses mixed types, and may leave its factors unread if `alpha` is 0."""
    if len({x.dtype for x in operands}) > 1 or alpha == 0:
        raise Unsupported("only the library knows what to make of this product")


def _matrix_product(name: str, graph: Graph, *operands: Tensor, **scales: Scalar) -> Tensor:
    _require_plain(operands, **scales)
    *bias, a, b = operands
    shape = graph.result.shape
    # A vector times a matrix is bound by memory, so loops are as fast as a library, and they fuse.
    own_vector = 1 in shape[-2:] and graph.result.dtype in graph.capabilities.vector_products
    if own_vector or nonnegative(1 - a.shape[-1]) or any(extent == 0 for extent in shape):
        whole = (*shape, a.shape[-1])
        left = a.reindex(whole, lambda at: (*at[:-2], at[-1]))
        right = b.reindex(whole, lambda at: (*at[:-3], at[-1], at[-2]))
        return _product_in_loops(graph, left, right, *bias, **scales)
    if products.is_generated(graph, operands, *shape, a.shape[-1]):
        finish = _scaled(graph, bias, **scales)
        return products.matrix_product(graph, matrix(graph, a), matrix(graph, b), finish)
    if a.rank == 2 and all(x.shape == shape[1:] for x in bias):
        if not bias and (direct := odd_rows.unpadded_product(graph, a, b)):
            return direct
        m, k, n = odd_rows.aligned_extents(graph, a, b)
        a, b = odd_rows.padded(graph, a, (m, k)), odd_rows.padded(graph, b, (k, n))
        bias = [odd_rows.padded(graph, x, (n,)) for x in bias]
    room = (*a.shape[:-1], b.shape[-1]) if a.rank == 2 else shape
    out = graph.empty(room, graph.result.dtype, row_major(room))
    args = [*[graph.as_buffer(x) for x in bias], matrix(graph, a), matrix(graph, b)]
    graph.library(f"aten.{name}.out", args, scales, out=out)
    return Tensor.of(out) if room == shape else Tensor.of(out).reindex(shape, lambda at: at)


for _name in ("mm", "addmm", "bmm", "baddbmm"):
    lowers(getattr(aten, _name).default)(partial(_matrix_product, _name))


@lowers(aten.dot, aten.vdot, aten.mv, aten.addmv)
def vector_product(graph: Graph, *operands: Tensor, **scales: Scalar) -> Tensor:
    """These are bound by memory, so loops are as fast as a library, and they fuse."""
    _require_plain(operands, **scales)
    *bias, a, b = operands
    return _product_in_loops(graph, a, b, *bias, **scales)


@lowers(aten.addr)
def add_outer_product(graph: Graph, bias: Tensor, a: Tensor, b: Tensor, **scales: Scalar) -> Tensor:
    left, right = a.reshape([a.numel, 1, 1]), b.reshape([b.numel, 1])
    return _product_in_loops(graph, left, right, bias, **scales)
