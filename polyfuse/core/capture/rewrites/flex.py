"""`flex_attention` as ordinary operators, which the passes then make one kernel of.

As in eager, the mask is its `mask_mod`; the blocks to skip are found from that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.core.capture.nodes import aten
from polyfuse.core.torch_internals.dispatcher import higher_order_name
from polyfuse.core.torch_internals.dynamo import IndexingByTensors, in_order_of_strides


def write_out_flex_attention(module: GraphModule) -> None:
    """Rewrite the calls in Dynamo's graph or an exported one, before AOTAutograd sees them."""
    calls = [
        node for node in module.graph.nodes if higher_order_name(node.target) == "flex_attention"
    ]
    for node in calls:
        node.target = _written_out
    if calls:
        module.recompile()


def _at_each_score(function: Callable[..., Any], scored: bool, captured: Sequence[Any]) -> Any:
    """A function of one position, mapped over batches, heads, queries and keys."""

    def mapped(*arguments: torch.Tensor) -> Any:
        return function(*arguments, *captured)

    result: Any = mapped
    for dimension in reversed(range(4)):
        moving = [0 if d == dimension else None for d in range(4)]
        result = torch.vmap(result, in_dims=(*[0] * scored, *moving))
    return result


def _written_out(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, and each row's log-sum-exp and maximum, both in base 2."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype is not torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    group, wide = query.size(1) // key.size(1), torch.promote_types(query.dtype, torch.float32)
    key, value = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    with torch.autocast(device, enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * scale
        at = [torch.arange(n, device=query.device) for n in scores.shape]
        with IndexingByTensors():
            kept = _at_each_score(block_mask[-1], False, mask_captured)(*at)
            scores = _at_each_score(score_mod, True, score_captured)(scores, *at)
        scores = torch.where(kept, scores.to(wide), -math.inf)
        mixed = aten._safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    # Dynamo has traced what follows for a result that is laid out like the query.
    mixed = in_order_of_strides(mixed, query.stride())
    return mixed, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
