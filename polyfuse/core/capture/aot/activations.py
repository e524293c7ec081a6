"""The tensors that a forward graph makes only for the backward graph."""

from __future__ import annotations

from collections import Counter

from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.graph_edits import size_of
from polyfuse.core.capture.nodes import example
from polyfuse.core.torch_internals import fakes

_MARK = "polyfuse_activation"


def _activations(forward: GraphModule, visible: int) -> list[Node]:
    outputs = [x if isinstance(x, Node) else None for x in nodes.returned(forward)]
    others = *forward.graph.find_nodes(op="placeholder"), *filter(None, outputs[:visible])
    shared = {None, *(nodes.storage_of(example(node)) for node in others)}
    return [x for x in outputs[visible:] if x and nodes.storage_of(example(x)) not in shared]


def _storage_bytes(node: Node) -> int:
    return int(fakes.hint(example(node).untyped_storage().nbytes()) or 0)


def saved_bytes(forward: GraphModule, visible: int) -> int:
    """At the example's sizes. The first `visible` outputs are the user's."""
    saved = _activations(forward, visible)
    return sum({nodes.storage_of(example(x)): _storage_bytes(x) for x in saved}.values())


def mark_activations(forward: GraphModule, backward: GraphModule, visible: int) -> None:
    """Note which of the backward graph's inputs have all of their memory to themselves."""
    saved = _activations(forward, visible)
    counts = Counter(nodes.storage_of(example(node)) for node in saved)
    alone = (node for node in saved if counts[nodes.storage_of(example(node))] == 1)
    names = {x.name for x in alone if size_of(x) * example(x).itemsize == _storage_bytes(x)}
    for node in backward.graph.find_nodes(op="placeholder"):
        node.meta[_MARK] = node.name in names


def marked_activations(backward: GraphModule) -> frozenset[int]:
    inputs = backward.graph.find_nodes(op="placeholder")
    return frozenset(at for at, node in enumerate(inputs) if node.meta.get(_MARK))
