"""Save a convolutional network's activations channels-last, as its convolutions have them.

No user sees these tensors, so eager's strides would only cost a transpose in each direction.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.lowering.registry import lowering_of


def save_channels_last(forward: GraphModule, backward: GraphModule, visible: int) -> None:
    """The forward graph's outputs after the first `visible` are the saved ones."""
    images = {
        _shape(node)
        for layer in forward.graph.find_nodes(op="call_function", target=aten.convolution.default)
        if example(layer).dim() == 4
        for node in (layer, layer.args[0])
    }
    outputs = nodes.returned(forward)
    seen = {*outputs[:visible], *nodes.returned(backward)}
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for owner in dict.fromkeys(map(nodes.storage_owner, outputs[visible:] if images else ())):
        if not _is_made_by_a_kernel(owner) or _shape(owner) not in images:
            continue
        family = _views(owner)
        family += [v for node in family if node.name in inputs for v in _views(inputs[node.name])]
        if seen.isdisjoint(family) and all(_ignores_layout(node, owner) for node in family):
            _make_channels_last(owner, family)


def _shape(node: Node) -> str:
    """The shape as text, because comparing symbolic sizes would add guards."""
    return str(example(node).shape)


def _is_made_by_a_kernel(node: Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return nodes.is_plain_tensor(example(node)) and lowering_of(maker.target) is not None


def _views(node: Node) -> list[Node]:
    return [node, *(v for user in node.users if nodes.viewed(user) is node for v in _views(user))]


def _ignores_layout(node: Node, owner: Node) -> bool:
    is_whole = node is owner or node.op == "placeholder" or node.target is aten.alias.default
    return is_whole and all(
        user.op == "output" or lowering_of(user.target) is not None for user in node.users
    )


def _make_channels_last(owner: Node, family: list[Node]) -> None:
    value = torch.empty_like(example(owner), memory_format=torch.channels_last)
    for node in family:
        node.meta["val"] = value
    if owner.target is operator.getitem:
        maker, position = owner.all_input_nodes[0], owner.args[1]
        maker.meta["val"] = tuple(
            value if n == position else x for n, x in enumerate(example(maker))
        )
