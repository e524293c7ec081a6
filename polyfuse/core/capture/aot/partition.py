"""Split a training graph into forward and backward. Recomputed random numbers stay the same."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.random import SEED_RANGE, with_seed
from polyfuse.core.lowering.registry import lowering_of
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Target
from polyfuse.core.torch_internals import aot_autograd, fakes
from polyfuse.core.torch_internals.dispatcher import python_kernels_enabled

# With a memory budget of 0, the partitioner would recompute even the seeds.
_LEAST_BUDGET = 1e-9
_DISTINCT = "polyfuse_draw"


def partition(
    options: Options,
    target: Target,
    joint: GraphModule,
    *args: Any,
    **kwargs: Any,
) -> Any:
    budget = aot_autograd.take_memory_budget(joint)
    _merge_equal_nodes(joint)
    if not options.eager_random:
        for node in list(joint.graph.nodes):
            if (aot_autograd.must_recompute(node) or budget < 1) and _draws_in_a_kernel(
                node.target
            ):
                _give_seed(joint.graph, node)
    halves = aot_autograd.min_cut(joint, max(budget, _LEAST_BUDGET), *args, **kwargs)
    if budget < 1 and _draws(halves[0]) & _draws(halves[1]):  # It would draw other numbers.
        halves = aot_autograd.min_cut(joint, 1, *args, **kwargs)
    for half in halves:
        for node in half.graph.nodes:
            if nodes.wrapped_operator(node) is not None and "val" not in node.meta:
                node.meta["val"] = _value_with_generator_state(node)
    target.rewrite_split(halves[0], halves[1], kwargs["num_fwd_outputs"])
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


def _give_seed(graph: Graph, node: Node) -> None:
    """Make the node a pure function of a seed, which is saved in place of the generator's state."""
    like = nodes.example_leaves(node)[0]
    with graph.inserting_before(node):
        seed = graph.call_function(aten.randint.low, (*SEED_RANGE, [1]), {"device": like.device})
    value = like.new_empty([1], dtype=torch.int64)
    seed.meta = node.meta | {"val": value, "recompute": CheckpointPolicy.MUST_SAVE}
    drawn: Any = node.target
    node.target, node.args = with_seed, (seed, drawn, *node.args)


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
