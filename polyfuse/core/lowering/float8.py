"""What eager PyTorch does with 8-bit floats: which operators take them, and how casts overflow."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Const, Value, const, select
from polyfuse.core.torch_internals.dispatcher import without_modes

# Eager has few kernels for these types, and not the same on each device. Any other operator is left
# to eager, which then refuses it, even where `refusals` cannot ask first, as in a backward graph.
_VIEWS = """
    alias detach lift lift_fresh view _unsafe_view _reshape_alias reshape _reshape squeeze unsqueeze
    expand permute transpose t slice narrow select unbind split split_with_sizes unsafe_split
    unsafe_split_with_sizes diagonal unfold
"""
_COPIES = """
    clone _to_copy convert_element_type copy cat stack flip rev roll repeat constant_pad_nd
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward
    diag_embed where masked_fill channel_shuffle pixel_shuffle pixel_unshuffle keep
    tril triu _foreach_clone _foreach_copy _foreach_zero
"""
_FILLS = """
    scalar_tensor full full_like fill new_full ones ones_like new_ones zeros zeros_like new_zeros
    zero empty empty_like empty_strided empty_permuted new_empty new_empty_strided eye
"""
_INDEXING = """
    embedding gather index_select take index _unsafe_index masked_select
    scatter index_copy index_fill index_put _unsafe_index_put put
"""
_ARITHMETIC = "abs mul eq ne isnan isinf any all sum"
_LOWERED = frozenset(
    " ".join([_VIEWS, _COPIES, _FILLS, _INDEXING, _ARITHMETIC]).split()
    + [f"{name}_copy" for name in _VIEWS.split()]
)
_LAST_IN_RANGE = 464  # It is a tie between 448 and the NaN's place, and rounds down.


def takes_float8(operator: Any) -> bool:
    """Whether the operator's lowering may be given 8-bit floats, or make them."""
    return operator.overloadpacket.__name__ in _LOWERED


def to_f8e4m3(value: Value, device: torch.device) -> Value:
    """Eager's cast. The IR's always saturates, where torch 2.11 gives NaN."""
    dtype, wide = DType.F8E4M3, value.to(DType.F32)
    if value.dtype is dtype or not (value.dtype.is_float or value.dtype.bits > 8):
        return value.to(dtype)
    if not _overflows_to_nan(value.dtype.torch, device):
        return value.to(dtype)
    if isinstance(wide, Const):
        overflows = abs(wide.value) > _LAST_IN_RANGE
        return const(math.copysign(math.nan, wide.value) if overflows else wide.value, dtype)
    saturated = wide.to(dtype)
    signed_nan = (saturated.bitcast(DType.U8) | 0x7F).bitcast(dtype)
    # In this order, so that `verify` follows a NaN that was there before the cast.
    return select(~(abs(wide) > _LAST_IN_RANGE), saturated, signed_nan)


@cache
def _overflows_to_nan(source: torch.dtype, device: torch.device) -> bool:
    """Eager is asked, because its kernels for each device and source changed at different times."""
    if source is torch.float64 and device.type != "cpu":
        return _overflows_to_nan(source, torch.device("cpu"))  # The device may have no f64.
    with without_modes():
        large = torch.full([2], 1024, device="cpu").to(source).to(device)
        return math.isnan(large.to(torch.float8_e4m3fn)[0].item())
