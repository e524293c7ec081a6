"""Split a training graph in two. A random operator that is recomputed draws the same again."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.saved_layouts import save_channels_last
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.random import SEED_RANGE, with_seed
from polyfuse.core.lowering.registry import lowering_of
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Capabilities


def partition(
    options: Options,
    capabilities: Callable[[torch.device], Capabilities],
    joint: GraphModule,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not options.eager_random:
        for node in list(joint.graph.nodes):
            if must_recompute(node) and _draws_in_a_kernel(node.target):
                _give_seed(joint.graph, node)
    # On a GPU it would otherwise pass generators into the graphs, in place of saving their state.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        halves = min_cut_rematerialization_partition(joint, *args, **kwargs)
    for half in halves:
        for node in half.graph.nodes:
            if nodes.wrapped_operator(node) is not None and "val" not in node.meta:
                node.meta["val"] = _value_with_generator_state(node)
    save_channels_last(halves[0], halves[1], kwargs["num_fwd_outputs"], capabilities)
    return halves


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
    """The partitioner does not say what the nodes give that save or restore a generator."""
    inner = nodes.wrapped_operator(node)
    args, kwargs = map_arg((node.args[node.args.index(inner) + 1 :], node.kwargs), example)
    fake_mode = detect_fake_mode([example(source) for source in node.all_input_nodes])
    assert fake_mode is not None
    with fake_mode, enable_python_dispatcher():
        value = inner(*args, **kwargs)
    if node.target is not torch.ops.higher_order.run_and_save_rng_state:
        return value
    (state,) = [x for x in node.users if x.target is operator.getitem and x.args[1] == 0]
    return example(state), value
