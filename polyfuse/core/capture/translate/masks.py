"""Count what a mask selects, so that the operator which uses it has sizes and can be lowered."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.translate.state import State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Call, CallKind, Host
from polyfuse.core.lowering.gathers import broadcast_shape
from polyfuse.core.lowering.masks import count_selected
from polyfuse.core.lowering.tensor import Tensor

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def settle_count(state: State, node: Node) -> bool:
    """Define the size that the node's mask decides, or check it if the graph claims to know it."""
    if (selection := _selection(state, node)) is None:
        return False
    mask, claimed = selection
    graph = state.graph
    if not isinstance(mask, Tensor) or mask.buffer.device is not None:
        return False
    if not {mask.dtype, DType.I64} <= graph.capabilities.dtypes:
        return False
    known = state.sizes.find(claimed)
    count = state.sizes.define(claimed if known is None else 0)
    total = graph.operand(count_selected(graph, mask))
    steps = [Call("aten.item.default", CallKind.HOST, (total,), results=(count,))]
    if known is not None:
        equal = Host(graph.name("equal"))
        message = f"the mask does not select as many elements as needed, in {graph.operator.origin}"
        steps += [
            Call("operator.eq", CallKind.HOST, (count.index, known), results=(equal,)),
            Call("aten._assert_scalar.default", CallKind.HOST, (equal, message), ordered=True),
        ]
    graph.steps += steps
    return True


def _selection(state: State, node: Node) -> tuple[Any, int | torch.SymInt] | None:
    """The value of the node's only mask, and the size that stands for its count."""
    if node.target is aten.nonzero.default:
        return state.values[node.args[0]], example(node).shape[0]
    if node.target is aten.masked_select.default:
        x, mask = state.resolved(node.args)
        if not (isinstance(x, Tensor) and isinstance(mask, Tensor)):
            return None
        return mask.broadcast_to(broadcast_shape([x.shape, mask.shape])), example(node).shape[0]
    if node.target is not aten.index.Tensor and node.target not in _PUTS:
        return None
    indices: Any = node.args[1]
    (first, index), *others = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if others or example(index).dtype not in (torch.bool, torch.uint8):
        return None
    if node.target not in _PUTS:
        return state.values[index], example(node).shape[first]
    values, after = example(node.args[2]), example(node).dim() - first - example(index).dim()
    if values.dim() <= after or state.sizes.find(values.shape[-after - 1]) == 1:
        return None  # Every selected element gets the same value, so no count is needed.
    return state.values[index], values.shape[-after - 1]
