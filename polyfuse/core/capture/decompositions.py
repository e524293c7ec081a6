"""The operators that are traced as other operators, because they have no lowering of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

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
