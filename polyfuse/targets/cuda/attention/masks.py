"""Simplify or drop attention's masks, so that PyTorch picks its fastest kernel.

PyTorch picks the kernel while it traces. Any mask costs time, and one that is
expanded or permuted along its last dimension gets the written-out form in f32, which is several
times slower. Model libraries make such masks when they are traced, even where eager needs none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from polyfuse.sdk.rewrites import ATTENTION, example, known_values, version_of

# A mask value at or below this gives a key a weight of zero.
_HIDING = -3e38


def simplify_masks(module: GraphModule, device: torch.device) -> None:
    """Rewrite the calls in Dynamo's graph or an exported one, before AOTAutograd expands them."""
    calls = [n for op in ATTENTION for n in module.graph.find_nodes(op="call_function", target=op)]
    fixed = known_values.without_inputs(module.graph) if calls else set()
    for node in calls:
        given = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        mask, result = None if given is None else example(given), example(node)
        if not isinstance(mask, Tensor) or mask.dim() < 2 or mask.numel() == 0:
            continue
        if mask.device != device:
            continue
        layout = tuple(result.shape), result.stride()
        is_static = all(isinstance(n, int) for part in layout for n in part)
        # A later `transpose_` would have changed the example, whose layout is wanted as it was.
        is_as_made = not result.is_inference() and version_of(result) == 0
        if given in fixed and is_static and is_as_made and type(result) is type(mask):
            node.target, node.args = _with_fixed_mask, (layout, *node.args)
        elif mask.stride(-1) != 1 and result.is_contiguous():
            node.target = _with_dense_mask
    if any(node.target not in ATTENTION for node in calls):
        module.recompile()


def _with_dense_mask(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    mask = attn_mask if attn_mask.requires_grad else _unexpanded(attn_mask)
    # The written-out form gives zeros for a row that sees nothing, and not every fused kernel does.
    is_bool = mask.dtype is torch.bool
    sees = (mask if is_bool else mask != -torch.inf).any(-1, keepdim=True)
    mask = mask | ~sees if is_bool else torch.where(sees, mask, 0)
    mask = mask.clone(memory_format=torch.contiguous_format)
    result = scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return torch.where(sees, result, result - result).contiguous()  # NaNs stay.


def _with_fixed_mask(
    layout: tuple[Sequence[int], Sequence[int]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Leave out a mask that hides nothing, or just what `is_causal` does."""
    operands, keys = (query, key, value), key.size(-2)
    is_square = attn_mask.shape[-2:] == (keys, keys)
    # A causal kernel may scale a score after it has hidden it.
    is_positive = (scale := kwargs.get("scale")) is None or (type(scale) is float and scale > 0)
    may_be_causal = is_square and is_positive and 0 not in (key.numel(), value.numel())
    if not is_causal and known_values.holds(_hides_nothing, attn_mask):
        result = scaled_dot_product_attention(*operands, None, dropout_p, **kwargs)
    elif not is_causal and may_be_causal and known_values.holds(_hides_the_future, attn_mask):
        result = scaled_dot_product_attention(*operands, None, dropout_p, True, **kwargs)
    elif attn_mask.stride(-1) != 1:
        result = _with_dense_mask(*operands, attn_mask, dropout_p, is_causal, **kwargs)
    else:
        result = scaled_dot_product_attention(*operands, attn_mask, dropout_p, is_causal, **kwargs)
    # Dynamo has traced what follows for the strides of another kernel's result.
    return result.new_empty_strided(*layout).copy_(result)


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(1 if step == 0 else None) for step in mask.stride()[:-2])]


def _hides_nothing(mask: Tensor) -> bool:
    return bool(_shown(_unexpanded(mask)).all())


def _hides_the_future(mask: Tensor) -> bool:
    mask = _unexpanded(mask)
    hidden = ~mask if mask.dtype is torch.bool else mask.float() <= _HIDING
    past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return bool(torch.where(past, _shown(mask), hidden).all())


def _shown(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask == 0
