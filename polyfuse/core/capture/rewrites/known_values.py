"""Constant evaluation of tensors that depend on no input, such as a mask made with `arange`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.torch_internals.aot_autograd import recorded_node
from polyfuse.core.torch_internals.dispatcher import is_operator, without_modes

_MOST_ELEMENTS = 1 << 28


def without_inputs(graph: Graph) -> set[Node]:
    """The nodes with no input among their ancestors. In Dynamo's graph they may yet be mutated."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op not in ("placeholder", "get_attr") and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def holds(test: Callable[[torch.Tensor], bool], tensor: torch.Tensor) -> bool:
    """Whether a tensor that AOTAutograd is recording passes the test in every run.

    That record has no mutations, so the tensor's ancestors in it are all that decides its value.
    """
    if (node := recorded_node(tensor)) is None:
        return False
    key = f"polyfuse_{test.__name__}"  # Every layer asks about the same mask.
    if key not in node.meta:
        with without_modes(), torch.autocast("cpu", enabled=False):
            value = _value(node)
            node.meta[key] = value is not None and test(value)
    return bool(node.meta[key])


def _value(wanted: Node) -> torch.Tensor | None:
    ancestors, waiting = {wanted}, [wanted]
    while waiting:
        node = waiting.pop()
        if not _is_repeatable(node):
            return None
        waiting += [source for source in node.all_input_nodes if source not in ancestors]
        ancestors.update(node.all_input_nodes)
    values: dict[Node, Any] = {}
    for node in sorted(ancestors):
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        # On the host, where a bad index is an exception and not the end of a GPU's context.
        place = {"device": "cpu"} if "device" in kwargs else {}
        try:
            values[node] = node.target(*args, **(kwargs | place))  # type: ignore[operator]
        except (IndexError, RuntimeError):
            return None  # The compiled program reports it, with the user's line.
    result: torch.Tensor = values[wanted]
    return result


def _is_repeatable(node: Node) -> bool:
    """Whether the node is pure, and cheap enough to run while compiling."""
    if node.target is operator.getitem:
        return True
    if not is_operator(node.target) or node.target.namespace != "aten":
        return False
    sizes = [x.numel() for x in nodes.example_leaves(node) if isinstance(x, torch.Tensor)]
    small = all(isinstance(size, int) and size <= _MOST_ELEMENTS for size in sizes)
    return small and torch.Tag.nondeterministic_seeded not in node.target.tags
