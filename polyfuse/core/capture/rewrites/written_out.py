"""Attention as ordinary operators, in the form that the passes make the best kernels of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.capture.nodes import aten
from polyfuse.core.lowering.attention import WEIGH
from polyfuse.core.torch_internals.fakes import hint


class _Scores(torch.autograd.Function):
    """Products of halves in f32. Their gradient is rounded to halves, as in eager's kernels."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor) -> Tensor:
        context.save_for_backward(queries, keys)
        wide = torch.promote_types(queries.dtype, torch.float32)
        return torch.bmm(queries.to(wide), keys.to(wide).mT)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = context.saved_tensors
        gradient = gradient.to(queries.dtype)
        return torch.bmm(gradient, keys), torch.bmm(gradient.mT, queries)


def written_out(
    query: Tensor, key: Tensor, value: Tensor, modified: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum. A row that sees nothing gives zeros.

    The operands are `[batch, head, length, size]`. `modified` scales and masks the scores, and a
    key whose score it makes -inf may go unread.
    """
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype is not torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    (batches, heads, queries, depth), (shared, keys) = query.shape, key.shape[1:3]
    group = 1 if heads == shared else int(heads) // int(shared)
    # The heads that share their keys are taken as more queries.
    rows = batches * shared, group * queries
    key, value = (x.expand(batches, -1, -1, -1).flatten(0, 1) for x in (key, value))
    with torch.autocast(device, enabled=False):
        products = _Scores.apply(query.reshape(*rows, depth), key)
        scores = modified(products.view(batches, heads, queries, keys)).to(products.dtype)
        if torch.is_grad_enabled() and (scores.requires_grad or value.requires_grad):
            weights = aten._safe_softmax(scores, -1).to(query.dtype).reshape(*rows, keys)
            mixed, log_sum_exp = torch.bmm(weights, value), scores.logsumexp(-1)
            top = scores.detach().amax(-1)
        else:
            weights, log_sum_exp, top = softmax_and_statistics(scores)
            mixed = WEIGH(weights.to(query.dtype).reshape(*rows, keys), value)
    return mixed.view(batches, heads, queries, value.size(-1)), log_sum_exp, top


def softmax_and_statistics(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For inference: a safe softmax, and each row's log-sum-exp and maximum from the same sums."""
    top = scores.amax(-1, keepdim=True)
    total = (powers := (scores - top).exp()).sum(-1, keepdim=True)
    weights = (powers / total).masked_fill(top == -math.inf, 0)
    return weights, torch.where(top.isinf(), top, top + total.log()).squeeze(-1), top.squeeze(-1)


def in_order_of_strides(x: Tensor, strides: Sequence[int | torch.SymInt]) -> Tensor:
    """`x`, dense, with its last dimension fastest and the others in the order of these strides."""
    order = [*sorted(range(x.dim() - 1), key=lambda d: -(hint(strides[d]) or 0)), x.dim() - 1]
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])
