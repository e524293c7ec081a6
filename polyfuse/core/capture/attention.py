"""Keep attention on the library's fused kernels when only its mask's layout is in the way.

PyTorch picks the kernel while it traces. For a mask that is expanded or permuted along its last
dimension, some devices get the written-out form in f32, which is several times slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from polyfuse.core.capture.nodes import example


def densify_masks(module: GraphModule, is_needed_on: Callable[[torch.device], bool]) -> None:
    """Rewrite the calls in Dynamo's graph, before AOTAutograd expands them."""
    calls = module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    changed = False
    for node in calls:
        given = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        mask, result = None if given is None else example(given), example(node)
        if not isinstance(mask, torch.Tensor) or mask.dim() < 2 or mask.stride(-1) == 1:
            continue
        if mask.numel() != 0 and result.is_contiguous() and is_needed_on(mask.device):
            node.target, changed = _with_dense_mask, True
    if changed:
        module.recompile()


def _with_dense_mask(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    mask = attn_mask
    if not mask.requires_grad:
        mask = mask[tuple(slice(1 if step == 0 else None) for step in mask.stride()[:-2])]
    # The written-out form gives zeros for a row that sees nothing, and not every fused kernel does.
    is_bool = mask.dtype is torch.bool
    sees = (mask if is_bool else mask != -torch.inf).any(-1, keepdim=True)
    mask = mask | ~sees if is_bool else torch.where(sees, mask, 0)
    mask = mask.clone(memory_format=torch.contiguous_format)
    result = scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return torch.where(sees, result, 0).contiguous()
