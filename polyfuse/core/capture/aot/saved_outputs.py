"""Saved tensors that may change before the backward pass: results, and inputs that are written.

Eager lets the user change a result unless autograd saved it, and then its backward pass raises. But
the partitioner saves other tensors than autograd does.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.graph_edits import call, size_of
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.torch_internals import aot_autograd

# A copy of more, such as a language model's logits, would cost every step for a rare write.
_MOST_COPIED_BYTES = 16 << 20


def saved_by_autograd(joint: GraphModule, visible: int) -> set[int | None]:
    """The storages that autograd's own formulas read. The first `visible` outputs are results."""
    forward = {x for x in nodes.returned(joint)[:visible] if isinstance(x, Node)}
    for node in reversed(joint.graph.nodes):
        forward.update(node.all_input_nodes if node in forward else ())
    others = (node for node in joint.graph.nodes if node not in forward and node.op != "output")
    return {nodes.storage_of(example(x)) for node in others for x in node.all_input_nodes}


def copy_saved_results(forward: GraphModule, visible: int, by_autograd: set[int | None]) -> None:
    """Save a copy of each small one that eager would let the user change."""
    outputs = nodes.returned(forward)
    for at in _saved_results(forward, visible):
        saved = example(outputs[at])
        is_small = 0 < size_of(outputs[at]) * saved.itemsize <= _MOST_COPIED_BYTES
        if is_small and nodes.storage_of(saved) not in by_autograd:
            _save_a_copy(forward, at, before=forward.graph.output_node())


def copy_written_inputs(forward: GraphModule, visible: int) -> None:
    """Save the old value of an input that the graph writes, such as a norm's statistics."""
    writes = forward.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {nodes.storage_of(example(write.args[0])) for write in writes} - {None}
    for at, saved in enumerate(nodes.returned(forward)[visible:], visible):
        if isinstance(saved, Node) and nodes.storage_of(example(saved)) in written:
            _save_a_copy(forward, at, before=max(min(writes), saved.next))


def _save_a_copy(forward: GraphModule, at: int, before: Node) -> None:
    """Replace the output at this position by a copy of it."""
    outputs = list(nodes.returned(forward))
    with forward.graph.inserting_before(before):
        outputs[at] = call(outputs[at], aten.clone.default, outputs[at])
    forward.graph.output_node().args = (tuple(outputs),)
    forward.recompile()


def watch_saved_results(forward: GraphModule) -> None:
    """Have a change to any other make the backward pass raise."""
    facts = aot_autograd.graph_facts()
    if facts is not None and _saved_results(forward, facts.first_saved):
        facts.count_writes_to_views()


def _saved_results(forward: GraphModule, visible: int) -> list[int]:
    """The outputs after the first `visible` that share the memory of one of those."""
    outputs = nodes.returned(forward)
    storages = [nodes.storage_of(example(x)) if isinstance(x, Node) else None for x in outputs]
    given = {nodes.storage_of(example(x)) for x in forward.graph.find_nodes(op="placeholder")}
    shared = set(storages[:visible]) - given - {None}
    return [at for at in range(visible, len(outputs)) if storages[at] in shared]
