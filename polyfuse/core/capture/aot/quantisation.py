"""Fake quantisation and torch's `quantized_decomposed` operators, as ordinary pointwise work."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.torch_internals.dispatcher import quantized_decomposed_kernels

aten = torch.ops.aten
_NARROW = torch.float32, torch.float16, torch.bfloat16


def quantisation_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.fake_quantize_per_tensor_affine_cachemask.default: _by_numbers,
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _by_tensors,
        aten.fake_quantize_per_channel_affine_cachemask.default: _by_channel,
        **quantized_decomposed_kernels(),
    }


def _levels(x: Tensor, scale: Tensor, zero: Any) -> Tensor:
    return torch.add((x.float() * scale.reciprocal()).round(), zero)


def _restored(
    x: Tensor, levels: Tensor, scale: Tensor, zero: Any, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes. A NaN takes the lowest level."""
    clamped = torch.where(levels >= low, levels.clamp(max=high), low)
    return ((clamped - zero) * scale).to(x.dtype), (levels >= low) & (levels <= high)


def _by_numbers(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    if x.dtype not in _NARROW or not low <= zero <= high:
        return NotImplemented
    step = x.new_full((), scale, dtype=torch.float32)
    return _restored(x, _levels(x, step, zero), step, zero, low, high)


def _by_tensors(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> Any:
    is_usual = (scale.dtype, zero.dtype) == (torch.float32, torch.int32) and low <= high
    if (
        x.dtype not in _NARROW
        or not is_usual
        or any(t.numel() != 1 for t in (scale, zero, enabled))
    ):
        return NotImplemented
    scale, zero, is_on = scale.view(()), zero.view(()), enabled.view(()) != 0
    result, passes = _restored(x, _levels(x, scale, zero), scale, zero, low, high)
    return torch.where(is_on, result, x), passes | ~is_on


def _by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    is_usual = (scale.dtype, zero.dtype) == (torch.float32, torch.int32) and low <= high
    if x.dtype not in _NARROW or not is_usual or not 0 <= axis < x.dim():
        return NotImplemented
    if not scale.shape == zero.shape == x.shape[axis : axis + 1]:
        return NotImplemented
    message = "`zero_point` must be between `quant_min` and `quant_max`."
    aten._assert_async.msg(((zero >= low) & (zero <= high)).all(), message)
    scale, zero = (t.view(-1, *[1] * (x.dim() - axis - 1)) for t in (scale, zero))
    levels = _levels(x, scale, zero)
    # Eager converts to int64 first, and x86 makes an overflow the least of those.
    if x.device.type == "cpu" and platform.machine() == "x86_64":
        levels = levels.masked_fill(levels >= 2.0**63, -torch.inf)
    return _restored(x, levels, scale, zero, low, high)
