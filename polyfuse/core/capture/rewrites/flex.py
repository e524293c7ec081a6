"""`flex_attention` as ordinary operators, which the passes then make one kernel of.

A key is seen if its block is listed as full, or as partial and `mask_mod` lets it through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from polyfuse.core.capture.nodes import aten
from polyfuse.core.capture.rewrites.written_out import in_order_of_strides, written_out
from polyfuse.core.torch_internals.dispatcher import higher_order_name

_UNMASKED_BLOCK = 1 << 30  # the block size of the mask that torch makes if it is given none
_FULL = 1 << 16


def write_out_flex_attention(module: GraphModule) -> None:
    """Rewrite the calls in Dynamo's graph or an exported one, before AOTAutograd sees them."""
    calls = [
        node for node in module.graph.nodes if higher_order_name(node.target) == "flex_attention"
    ]
    for node in calls:
        node.target = _written_out
    if calls:
        module.recompile()


class _IndexingByTensors(TorchFunctionMode):
    """Python's indexing would read the number in a 0-d index, which `vmap` cannot give."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], (tuple, list)) else [args[1]]
            if all(isinstance(index, torch.Tensor) for index in indices):
                return aten.index(args[0], indices)
        return function(*args, **kwargs or {})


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

    def modified(scores: torch.Tensor) -> torch.Tensor:
        at = [torch.arange(n, device=query.device) for n in scores.shape]
        with _IndexingByTensors():
            kept = _listed(block_mask, _at_each_score(block_mask[-1], False, mask_captured)(*at))
            # This changes no score, but a hidden one's gradient is then 0 whatever the function.
            scores = torch.where(kept, scores, scores.detach()) if scores.requires_grad else scores
            changed = _at_each_score(score_mod, True, score_captured)(scores * scale, *at)
        return torch.where(kept, changed.to(scores.dtype), -math.inf)

    mixed, log_sum_exp, top = written_out(query, key, value, modified)
    # Dynamo has traced what follows for a result that is laid out like the query.
    return in_order_of_strides(mixed, query.stride()), log_sum_exp / math.log(2), top / math.log(2)


def _listed(block_mask: Sequence[Any], allowed: torch.Tensor) -> torch.Tensor:
    """Whether each key is seen, given whether `mask_mod` allows it."""
    (queries, keys), (height, width) = allowed.shape[-2:], block_mask[-3:-1]
    allowed = allowed[tuple(slice(1 if step == 0 else None) for step in allowed.stride()[:2])]
    if height == width == _UNMASKED_BLOCK:
        return allowed
    picks: list[torch.Tensor] = []
    marks: list[torch.Tensor] = []
    for (counts, indices), mark in (block_mask[2:4], 1), (block_mask[4:6], _FULL):
        if counts is not None:
            is_used = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
            picks.append(torch.where(is_used, indices, 0).long())
            marks.append(is_used.int() * mark)
    columns = torch.sym_max((keys + width - 1) // width, picks[0].size(-1))
    table = marks[0].new_zeros(*marks[0].shape[:-1], columns)
    table = table.scatter_add(-1, torch.cat(picks, -1), torch.cat(marks, -1))
    table = table[..., None, :, None].expand(*table.shape[:-1], height, columns, width)
    table = table.flatten(-2).flatten(-3, -2)[..., :queries, :keys]
    return (table >= _FULL) | ((table > 0) & allowed)
