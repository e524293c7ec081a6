"""Keep AOTAutograd from dropping calls whose results are unused.

Eager would still check their indices and other data, and their draws would move the generator.
Such a call is lowered like any other, and `remove_dead` then leaves only those effects.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import example_leaves, is_random, returned, storage_of
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.torch_internals.dispatcher import higher_order_name
from polyfuse.core.torch_internals.tensors import tree_leaves


def keep_unused(module: GraphModule, run: DryRun, keeps_draws: bool) -> None:
    draws = {call.node for call in run.calls if keeps_draws and is_random(call.operator)}
    owners = [inner for inner in module.modules() if isinstance(inner, GraphModule)]
    dropped = {node for owner in owners for node in _returned_in_vain(owner)}
    for owner in owners:
        graph = owner.graph
        inputs = {x for node in graph.find_nodes(op="placeholder") for x in _memories(node)}
        kept = {}
        for node in (node for node in graph.nodes if node.op in ("call_function", "call_method")):
            result = node.all_input_nodes[0] if node.target is operator.setitem else node
            if node in draws:
                kept[node] = result
            # A write to an input stays anyway, and a view of one has nothing to check.
            elif (not node.users or node in dropped) and _memories(result) - inputs:
                kept[node] = result
        for node, result in kept.items():
            with graph.inserting_after(node):
                graph.call_function(_keep, (result,))
        if kept:
            owner.recompile()


def _returned_in_vain(owner: GraphModule) -> Iterator[Node]:
    """Torch 2.11 returns all that an autograd function computes, whether or not it is taken."""
    for call in owner.graph.nodes:
        if higher_order_name(call.target) == "autograd_function_apply":
            results, saved = returned(getattr(owner, call.args[0].target))
            taken = {user.args[1] for user in call.users if user.target is operator.getitem}
            for at, node in enumerate(results if isinstance(results, (list, tuple)) else ()):
                is_alone = isinstance(node, Node) and len(node.users) == 1
                if is_alone and at not in taken and node not in saved:
                    yield node


def _memories(node: Node) -> set[int]:
    tensors = (x for x in example_leaves(node) if isinstance(x, torch.Tensor))
    found = (storage_of(torch.func.debug_unwrap(x)) for x in tensors)
    return {memory for memory in found if memory is not None}


def _keep(results: Any) -> None:
    for tensor in tree_leaves(results):
        if hasattr(tensor, "__tensor_flatten__"):  # A subclass, such as DTensor, knows no `keep`.
            _keep([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif isinstance(tensor, torch.Tensor):
            KEEP(torch.func.debug_unwrap(tensor).detach())  # `vmap` cannot batch a `keep`.
