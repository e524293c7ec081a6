"""Take `scaled_dot_product_attention` from the library, where a target's kernels are faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.rewrites.written_out import in_order_of_strides, written_out
from polyfuse.core.torch_internals.fakes import hint
from polyfuse.core.torch_internals.tensors import version_of

ATTENTION = scaled_dot_product_attention, aten.scaled_dot_product_attention.default
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_TYPES = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class AttentionCall:
    """A call that could be written out. So many `queries` share their keys, over a group of heads.

    `heads` are the lengths of a key and of a value. The number of `keys` may be only typical.
    """

    queries: int
    keys: int
    heads: tuple[int, int]
    has_mask: bool
    has_static_keys: bool
    is_decoding: bool


def take_over_attention(
    module: GraphModule, device: torch.device, is_wanted: Callable[[AttentionCall], bool]
) -> None:
    """Rewrite the calls in Dynamo's graph or an exported one, before AOTAutograd expands them."""
    calls = [n for op in ATTENTION for n in module.graph.find_nodes(op="call_function", target=op)]
    taken = [node for node in calls if (call := _call_of(node, device)) and is_wanted(call)]
    for node in taken:
        node.target, node.args = _written_out, ([*map(hint, example(node).stride())], *node.args)
    if taken:
        module.recompile()


def _call_of(node: Node, device: torch.device) -> AttentionCall | None:
    given: dict[str, Any] = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
    result, mask = example(node), given.get("attn_mask")
    tensors = [example(given[name]) for name in _PARAMETERS[: 3 + (mask is not None)]]
    query, key, value = tensors[:3]
    if given.get("dropout_p") or given.get("is_causal") or isinstance(given.get("scale"), Node):
        return None
    if any(type(x) is not type(result) or x.is_nested or x.device != device for x in tensors):
        return None
    if any(x.dim() != 4 for x in (query, key, value)) or result.dtype not in _TYPES:
        return None
    # A later `transpose_` would have changed the example, whose layout is wanted as it was.
    if hasattr(result, "__tensor_flatten__") or (not result.is_inference() and version_of(result)):
        return None
    q, k, v = ([hint(extent) or 0 for extent in x.shape] for x in (query, key, value))
    if 0 in (*q, *k) or (q[0], *k[1:3]) != (k[0], *v[1:3]) or k[0] != v[0] or q[1] % k[1]:
        return None
    if not isinstance(query.size(2), int):
        return None
    is_static, is_decoding = isinstance(key.size(2), int), not result.requires_grad and k[2] > q[2]
    rows = q[1] // k[1] * q[2]
    return AttentionCall(rows, k[2], (q[3], v[3]), mask is not None, is_static, is_decoding)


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
