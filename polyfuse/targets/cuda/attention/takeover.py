"""Take `scaled_dot_product_attention` from the library, where generated kernels are faster.

That is for decoding, where ours read only the filled part of a cache, in place, once for a group of
heads. And it is for small windows with a mask, which the library's tiles leave mostly empty.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from polyfuse.sdk.rewrites import example, hint, in_order_of_strides, version_of, written_out
from polyfuse.targets.cuda.attention.masks import ATTENTION
from polyfuse.targets.cuda.routing import FEW_QUERIES, SHORTEST_SIDE, WIDEST_HEAD

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_TYPES = torch.float16, torch.bfloat16, torch.float32
_SMALL_WINDOW = 64


def take_over_attention(module: GraphModule, device: torch.device) -> None:
    """Rewrite the calls in Dynamo's graph or an exported one, before AOTAutograd expands them."""
    calls = [n for op in ATTENTION for n in module.graph.find_nodes(op="call_function", target=op)]
    taken = [node for node in calls if _is_faster_here(node, device)]
    for node in taken:
        node.target, node.args = _written_out, ([*map(hint, example(node).stride())], *node.args)
    if taken:
        module.recompile()


def _is_faster_here(node: Node, device: torch.device) -> bool:
    given: dict[str, Any] = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
    result, mask = example(node), given.get("attn_mask")
    tensors = [example(given[name]) for name in _PARAMETERS[: 3 + (mask is not None)]]
    query, key, value = tensors[:3]
    if given.get("dropout_p") or given.get("is_causal") or isinstance(given.get("scale"), Node):
        return False
    if any(type(x) is not type(result) or x.is_nested or x.device != device for x in tensors):
        return False
    if any(x.dim() != 4 for x in (query, key, value)) or result.dtype not in _TYPES:
        return False
    # A later `transpose_` would have changed the example, whose layout is wanted as it was.
    if hasattr(result, "__tensor_flatten__") or (not result.is_inference() and version_of(result)):
        return False
    q, k, v = ([hint(extent) or 0 for extent in x.shape] for x in (query, key, value))
    if 0 in (*q, *k) or (q[0], *k[1:3]) != (k[0], *v[1:3]) or k[0] != v[0] or q[1] % k[1]:
        return False
    if min(q[3], k[2], v[3]) < SHORTEST_SIDE or max(q[3], v[3]) > WIDEST_HEAD:
        return False
    if not isinstance(query.size(2), int):
        return False
    rows = q[1] // k[1] * q[2]
    is_window = mask is not None and isinstance(key.size(2), int) and k[2] <= _SMALL_WINDOW
    is_decoding = rows <= FEW_QUERIES and not result.requires_grad and k[2] > q[2]
    return is_decoding or (is_window and rows >= SHORTEST_SIDE)


def _written_out(
    strides: Sequence[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: Any,
    scale: float | None = None,
    **__: Any,
) -> Tensor:
    def modified(scores: Tensor) -> Tensor:
        scores = scores * (int(query.size(-1)) ** -0.5 if scale is None else scale)
        if attn_mask is None:
            return scores
        is_bool = attn_mask.dtype is torch.bool
        return torch.where(attn_mask, scores, -math.inf) if is_bool else scores + attn_mask

    # Dynamo has traced what follows for the strides of the library's result.
    return in_order_of_strides(written_out(query, key, value, modified)[0], strides)
