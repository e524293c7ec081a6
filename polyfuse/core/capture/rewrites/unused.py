"""Keep AOTAutograd from dropping calls whose results are unused.

Eager would still check their indices and other data, and their draws would move the generator.
Such a call is lowered like any other, and `remove_dead` then leaves only those effects.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture.eager.dry_run import DryRun, Layout
from polyfuse.core.capture.nodes import is_random
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.torch_internals.tensors import tree_leaves


def keep_unused(module: GraphModule, run: DryRun, keeps_draws: bool) -> None:
    given = (run.values.get(node) for node in module.graph.find_nodes(op="placeholder"))
    inputs = {Layout.of(x).storage for x in given if isinstance(x, torch.Tensor)}
    kept: dict[Node, Node] = {}
    for call in run.calls:
        node = call.node
        if is_random(call.operator) and keeps_draws:
            kept[node] = node
        elif node.users or call.operator.is_view or is_random(call.operator):
            continue
        elif inputs.isdisjoint(
            x.storage for x in call.written
        ):  # A write to an input stays anyway.
            kept[node] = node.all_input_nodes[0] if node.target is operator.setitem else node
    for node, result in kept.items():
        with node.graph.inserting_after(node):
            node.graph.call_function(_keep, (result,))
    for owner in {node.graph.owning_module for node in kept}:
        if owner is not None:
            owner.recompile()


def _keep(results: Any) -> None:
    for tensor in tree_leaves(results):
        if isinstance(tensor, torch.Tensor):
            KEEP(torch.func.debug_unwrap(tensor).detach())  # `vmap` cannot batch a `keep`.
