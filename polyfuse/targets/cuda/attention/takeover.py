"""Take `scaled_dot_product_attention` from the library, where generated kernels are faster.

That is for decoding, where ours read only the filled part of a cache, in place, once for a group of
heads. And it is for small windows with a mask, which the library's tiles leave mostly empty.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from polyfuse.sdk import rewrites
from polyfuse.targets.cuda.routing import FEW_QUERIES, SHORTEST_SIDE, WIDEST_HEAD

_SMALL_WINDOW = 64


def take_over_attention(module: GraphModule, device: torch.device) -> None:
    rewrites.take_over_attention(module, device, _is_faster_here)


def _is_faster_here(call: rewrites.AttentionCall) -> bool:
    if min(call.keys, *call.heads) < SHORTEST_SIDE or max(call.heads) > WIDEST_HEAD:
        return False
    is_window = call.has_mask and call.has_static_keys and call.keys <= _SMALL_WINDOW
    is_decoding = call.is_decoding and call.queries <= FEW_QUERIES
    return is_decoding or (is_window and call.queries >= SHORTEST_SIDE)
