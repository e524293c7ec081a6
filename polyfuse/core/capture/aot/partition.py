"""Split a training graph into forward and backward. Recomputed random numbers stay the same."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.activations import mark_activations, saved_bytes
from polyfuse.core.capture.aot.graph_edits import give_seed
from polyfuse.core.capture.aot.losses import rearrange_losses
from polyfuse.core.capture.aot.norms import spell_out_norms
from polyfuse.core.capture.aot.recompute_attention import recompute_attention
from polyfuse.core.capture.aot.saved_outputs import (
    copy_saved_results,
    copy_written_inputs,
    saved_by_autograd,
)
from polyfuse.core.capture.nodes import example
from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.registry import lowering_of
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Target
from polyfuse.core.torch_internals import aot_autograd, fakes
from polyfuse.core.torch_internals.dispatcher import python_kernels_enabled

# With a memory budget of 0, the partitioner would recompute even the seeds.
_LEAST_BUDGET = 1e-9
# The partitioner's shares leave out some of what is saved, so smaller ones are tried in turn.
_TIGHTENINGS = 1, 0.9, 0.7, 0.4, 0
_DISTINCT = "polyfuse_draw"


def partition(
    options: Options,
    target: Target,
    joint: GraphModule,
    *args: Any,
    **kwargs: Any,
) -> Any:
    share, visible = aot_autograd.take_memory_budget(joint), kwargs["num_fwd_outputs"]
    budget = share if options.memory_budget is None else options.memory_budget
    is_limited = isinstance(budget, int) or budget < 1
    _merge_equal_nodes(joint)
    by_autograd = saved_by_autograd(joint, visible)
    recompute_attention(joint, target, options)
    rearrange_losses(joint)
    spell_out_norms(joint.graph)
    for node in () if options.eager_random else list(joint.graph.nodes):
        if (aot_autograd.must_recompute(node) or is_limited) and _draws_in_a_kernel(node.target):
            give_seed(node)

    def cut(share: float) -> Any:
        halves = aot_autograd.min_cut(joint, max(share, _LEAST_BUDGET), *args, **kwargs)
        draws_again = share < 1 and _draws(halves[0]) & _draws(halves[1])
        return cut(1) if draws_again else halves  # It would draw other numbers.

    halves = _within(budget, cut, visible) if isinstance(budget, int) else cut(budget)
    for half in halves:
        for node in half.graph.nodes:
            if nodes.wrapped_operator(node) is not None and "val" not in node.meta:
                node.meta["val"] = _value_with_generator_state(node)
    copy_written_inputs(halves[0], visible)
    copy_saved_results(halves[0], visible, by_autograd)
    target.rewrite_split(halves[0], halves[1], visible)
    mark_activations(halves[0], halves[1], visible)
    return halves


def _within(budget: int, cut: Callable[[float], Any], visible: int) -> Any:
    """The halves that save at most this many bytes, and else the fewest that can be."""
    usual = saved = saved_bytes((halves := cut(1))[0], visible)
    for tightening in _TIGHTENINGS:
        if saved <= budget:
            return halves
        saved = saved_bytes((halves := cut(tightening * budget / usual))[0], visible)
    if saved > budget:
        message = f"memory_budget is {budget:,} bytes, but a graph must save {saved:,}"
        warnings.warn(
            f"{message}, such as random numbers' seeds or masks", PolyfuseWarning, stacklevel=1
        )
    return halves


def _merge_equal_nodes(joint: GraphModule) -> None:
    """Merge equal nodes here, because the partitioner would merge two `randn_like(x)`."""
    for number, node in enumerate(joint.graph.nodes):
        if nodes.draws_numbers(node):
            node.update_kwarg(_DISTINCT, number)
    joint.graph = aot_autograd.merge_equal_nodes(joint.graph)
    for node in joint.graph.nodes:
        if _DISTINCT in node.kwargs:
            node.kwargs = {name: x for name, x in node.kwargs.items() if name != _DISTINCT}


def _draws(half: GraphModule) -> set[str]:
    return {node.name for node in half.graph.nodes if nodes.draws_numbers(node)}


def _draws_in_a_kernel(target: Any) -> bool:
    if not nodes.is_random(target) or target.overloadpacket in LIBRARY_OPERATORS:
        return False
    return lowering_of(target) is not None


def _value_with_generator_state(node: Node) -> Any:
    """Add the example values that the partitioner omits where it saves or restores RNG state."""
    inner = nodes.wrapped_operator(node)
    args, kwargs = map_arg((node.args[node.args.index(inner) + 1 :], node.kwargs), example)
    fake_mode = fakes.mode_of([example(source) for source in node.all_input_nodes])
    assert fake_mode is not None
    with fake_mode, python_kernels_enabled():
        value = inner(*args, **kwargs)
    if node.target is not torch.ops.higher_order.run_and_save_rng_state:
        return value
    (state,) = [x for x in node.users if x.target is operator.getitem and x.args[1] == 0]
    return example(state), value
