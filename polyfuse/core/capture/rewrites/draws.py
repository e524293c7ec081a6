"""For `eager_random`: keep the draws whose results are unused, since they move the generator."""

from __future__ import annotations

from typing import Any

import torch

from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import is_random
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.torch_internals.tensors import tree_leaves


def keep_draws(run: DryRun) -> None:
    for node in dict.fromkeys(call.node for call in run.calls if is_random(call.operator)):
        with node.graph.inserting_after(node):
            node.graph.call_function(_keep, (node,))
        if (owner := node.graph.owning_module) is not None:
            owner.recompile()


def _keep(results: Any) -> None:
    for tensor in tree_leaves(results):
        if isinstance(tensor, torch.Tensor):
            KEEP(tensor.detach())
