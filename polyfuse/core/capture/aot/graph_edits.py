"""Adding nodes to AOTAutograd's joint graph, which holds the forward and the backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.lowering.random import SEED_RANGE, with_seed
from polyfuse.core.torch_internals import fakes
from polyfuse.core.torch_internals.dispatcher import python_kernels_enabled

MATMULS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default
RESHAPES = aten.view.default, aten._unsafe_view.default
_COPIES = aten.alias.default, aten.clone.default, aten.expand.default, aten._to_copy.default
REARRANGING = aten.permute.default, aten.t.default, aten.unsqueeze.default, aten.squeeze.dim
_MOVES = *RESHAPES, *_COPIES, *REARRANGING
_UNTAGGED = aten.masked_fill, aten.zeros_like, aten.ones_like, aten.full_like, aten.squeeze
_CHECKPOINTS = "recompute", "ac_graph_id"


def keeps_elements(node: Node) -> bool:
    """Whether it only views, copies or casts its first argument, and stays on its device."""
    if node.target not in _MOVES:
        return False
    result, source = example(node), example(node.args[0])
    is_alike = result.is_floating_point() == source.is_floating_point() and result.itemsize > 1
    return is_alike and result.device == source.device and size_of(node) == size_of(node.args[0])


def is_elementwise(node: Node) -> bool:
    """Whether each element of its result comes from one element of each argument."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_listed = node.target in _MOVES
    is_listed = is_listed or getattr(node.target, "overloadpacket", None) in _UNTAGGED
    return (
        nodes.is_pure(node) and (is_pointwise or is_listed) and nodes.is_plain_tensor(example(node))
    )


def shape_of(node: Any) -> list[int]:
    """The shape for the example inputs, with 0 for an extent that the data decide."""
    return [fakes.hint(extent) or 0 for extent in example(node).shape]


def size_of(node: Any) -> int:
    return math.prod(shape_of(node)) if nodes.is_plain_tensor(example(node)) else 0


def descendants(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def tangents_of(graph: Graph) -> list[Node]:
    return [x for x in graph.find_nodes(op="placeholder") if x.name.startswith("tangents")]


def call(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node where the graph is inserting, with the source line and other notes of `like`."""
    node = like.graph.call_function(target, args, kwargs)
    node.meta = {name: note for name, note in like.meta.items() if name != "tensor_meta"}
    trace_again(node)
    return node


def trace_again(node: Node) -> None:
    """Give the node the example value that its arguments now lead to."""
    args, kwargs = map_arg((node.args, node.kwargs), example)
    function: Any = node.target
    function, args = (args[1], args[2:]) if function is with_seed else (function, args)
    like = nodes.example_leaves(node)[0]
    mode = fakes.mode_of([like])
    assert mode is not None
    with mode, python_kernels_enabled(), torch.autocast(like.device.type, enabled=False):
        node.meta["val"] = function(*args, **kwargs)


def cast(node: Node, dtype: torch.dtype) -> Node:
    is_already = example(node).dtype is dtype
    return node if is_already else call(node, aten._to_copy.default, node, dtype=dtype)


def must_save(node: Node) -> Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node


def outside_checkpoints(node: Node) -> Node:
    """For a copy that the backward pass makes, which no checkpoint decides about."""
    node.meta = {name: note for name, note in node.meta.items() if name not in _CHECKPOINTS}
    return node


def give_seed(node: Node) -> None:
    """Make the node a pure function of a seed, which is saved in place of the generator's state."""
    like = nodes.example_leaves(node)[0]
    with node.graph.inserting_before(node):
        settings = {"device": like.device}
        seed = node.graph.call_function(aten.randint.low, (*SEED_RANGE, [1]), settings)
    seed.meta = node.meta | {"val": like.new_empty([1], dtype=torch.int64)}
    drawn: Any = node.target
    node.target, node.args = with_seed, (must_save(seed), drawn, *node.args)
