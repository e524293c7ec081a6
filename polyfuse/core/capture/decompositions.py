"""The operators that are traced as other operators, because they have no lowering of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format

from polyfuse.core.lowering.interpolation import RESIZE_OPERATORS
from polyfuse.core.lowering.softmax import SOFTMAX_STATISTICS
from polyfuse.core.options import Options

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# PyTorch's own decompositions that were compared with eager on its operator samples.
_STOCK = """
    _prelu_kernel_backward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    native_dropout_backward cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward
"""
_EXPANDING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    if x.numel() == 0:
        return NotImplemented
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    top, total = SOFTMAX_STATISTICS(wide, dim)
    y = wide - top - total.log()
    return y if half_to_float else y.to(x.dtype)


@cache
def _table() -> Table:
    stock = [getattr(aten, name) for name in _STOCK.split() if hasattr(aten, name)]
    return {**get_decompositions(stock), aten._log_softmax.default: _log_softmax}


def decomposition_table(options: Options) -> Table:
    return _table()


@contextmanager
def keeping_operators_whole() -> Iterator[None]:
    """Trace resizing as the operators that eager runs.

    PyTorch's tracing dispatcher expands them before any table is consulted, into dozens of nodes
    that get some sizes wrong. That dispatcher is off outside tracing, so eager sees no change.
    """
    with ExitStack() as stack:
        for name in RESIZE_OPERATORS:
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            sized = partial(_resize_to_size, packet.default)
            stack.enter_context(_traced_as(packet.default, dict.fromkeys(_EXPANDING)))
            stack.enter_context(_traced_as(packet.vec, dict.fromkeys(_EXPANDING, sized)))
            stack.enter_context(_traced_as(backward, {DispatchKey.Meta: _resize_gradient_like}))
        yield


@contextmanager
def _traced_as(operator: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    """Replace some of an operator's Python kernels for a while; None removes one."""

    def install(table: dict[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update({key: run for key, run in table.items() if run is not None})
        operator._dispatch_cache.clear()

    usual = dict(operator.py_kernels)
    install(usual | kernels)
    try:
        yield
    finally:
        install(usual)


def _resize_to_size(operator: Any, x: torch.Tensor, size: Any, *settings: Any) -> Any:
    """The overload that takes a size or scales, without fixing symbolic sizes as eager's does."""
    *flags, scales = settings
    if size is None:
        size = [_scaled_extent(n, scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    return operator(x, size, *flags, *(scales or ()))


def _scaled_extent(extent: Any, scale: float) -> Any:
    return extent * int(scale) if int(scale) == scale else torch.sym_int(extent * scale)


def _resize_gradient_like(grad: torch.Tensor, size: Any, shape: Sequence[int], *_: Any) -> Any:
    """Most of eager's shape rules for these gradients take no symbolic sizes."""
    layout = suggest_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
