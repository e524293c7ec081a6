"""The operators that a device's libraries run, where no lowering takes them."""

from __future__ import annotations

from typing import Any

import torch

from polyfuse.core.lowering.common import aten

_MATMULS = """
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
LIBRARY_OPERATORS = _packets(aten, _MATMULS, _ATTENTION, _FFT, _LINEAR_ALGEBRA, _SORTS) | _packets(
    torch.ops._c10d_functional, _COLLECTIVES
)
