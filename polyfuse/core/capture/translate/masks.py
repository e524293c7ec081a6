"""Count what a mask selects, so that the operator which uses it has sizes and can be lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.translate.state import State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Call, CallKind, Host
from polyfuse.core.lowering.gathers import broadcast_shape
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.masks import count_jointly, count_selected, counted_dimension, is_mask
from polyfuse.core.lowering.searches import count_repeats
from polyfuse.core.lowering.tensor import Tensor

Counter = Callable[..., Tensor]
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def settle_count(state: State, node: Node) -> bool:
    """Define the size that the node's data decide, or check it if the graph claims to know it."""
    if (selection := _selection(state, node)) is None:
        return False
    (counter, operands, claimed), graph = selection, state.graph
    for x in (x for x in operands if x is not None):
        if not isinstance(x, Tensor) or x.buffer.device is not None:
            return False
        if not {x.dtype, DType.I64} <= graph.capabilities.dtypes:
            return False
    known = state.sizes.find(claimed)
    count = state.sizes.define(claimed if known is None else 0)
    total = graph.operand(counter(graph, *operands))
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


def _selection(
    state: State, node: Node
) -> tuple[Counter, Sequence[Any], int | torch.SymInt] | None:
    """A function that gives the count, its operands, and the size that stands for the count."""
    if node.target is aten.nonzero.default:
        return count_selected, state.resolved(node.args), example(node).shape[0]
    if node.target is aten.repeat_interleave.Tensor:
        size = example(node).shape[0]
        is_given = state.sizes.find(size) is not None
        return None if is_given else (count_repeats, state.resolved(node.args), size)
    if node.target is aten.masked_select.default:
        return _count_broadcast, state.resolved(node.args), example(node).shape[0]
    if node.target is not aten.index.Tensor and node.target not in _PUTS:
        return None
    indices = state.resolved(node.args[1])
    given = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if not all(isinstance(x, Tensor) for _, x in given) or not any(is_mask(x) for _, x in given):
        return None
    if len(given) > 1:
        if node.target in _PUTS or any(is_mask(x) and not x.rank for _, x in given):
            return None
        size = example(node).shape[counted_dimension(indices)]
        return None if state.sizes.find(size) is not None else (count_jointly, indices, size)
    ((first, mask),) = given
    if node.target not in _PUTS:
        return count_selected, [mask], example(node).shape[first]
    values, after = example(node.args[2]), example(node).dim() - first - mask.rank
    if values.dim() <= after or state.sizes.find(values.shape[-after - 1]) == 1:
        return None  # Every selected element gets the same value, so no count is needed.
    return count_selected, [mask], values.shape[-after - 1]


def _count_broadcast(graph: Graph, x: Tensor, mask: Tensor) -> Tensor:
    return count_selected(graph, mask.broadcast_to(broadcast_shape([x.shape, mask.shape])))
