"""The XPU target's own lowerings and rewrites, which suit oneDNN or take its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.sdk.lowering import (
    ChannelsLastConvolutions,
    Graph,
    Tensor,
    Unsupported,
    rows_in_groups,
)
from polyfuse.sdk.rewrites import AttentionCall, take_over_attention
from polyfuse.targets.xpu.nodes.decoding import FEW_QUERIES
from polyfuse.targets.xpu.routing import SHORTEST_SIDE, WIDEST_HEAD

aten = torch.ops.aten

_MOST_ROWS_FOR_A_GROUP = 2


def lowerings() -> dict[Any, Callable[..., Any]]:
    return {
        **ChannelsLastConvolutions().lowerings(),
        aten._grouped_mm.default: _grouped_matmul,
        aten._scaled_dot_product_flash_attention_for_cpu.default: _left_to_the_library,
    }


def take_over_decoding(module: GraphModule, device: torch.device) -> None:
    """Our kernel reads only the filled part of a cache, in place, once for a group of heads."""

    def is_wanted(call: AttentionCall) -> bool:
        fits = min(call.keys, *call.heads) >= SHORTEST_SIDE and max(call.heads) <= WIDEST_HEAD
        return fits and call.is_decoding and call.queries <= 2 * FEW_QUERIES

    take_over_attention(module, device, is_wanted)


def _left_to_the_library(graph: Graph, *_: Any, **__: Any) -> Tensor:
    raise Unsupported("on a GPU this is oneDNN's, so emulation leaves it to the library too")


def _grouped_matmul(
    graph: Graph,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """In decoding, each row reads its own expert's weights."""
    if bias is not None or a.shape[0].interval[1] > _MOST_ROWS_FOR_A_GROUP * b.shape[0].hint:
        raise Unsupported("the library shares each group's weights among its rows")
    return rows_in_groups(graph, a, b, ends)
