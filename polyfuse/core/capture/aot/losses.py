"""Arrange a loss over wide logits, such as a language model's, so that they need not be saved.

A scalar loss's gradient is proportional to the one number that comes from upstream. So the forward
pass computes it for 1, while it has the logits, and the backward pass only scales the results. Any
other backward pass multiplies for the logits again. `chunk_rows` then does the rest.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from polyfuse.core.capture.aot import graph_edits as edits
from polyfuse.core.capture.aot.graph_edits import call, shape_of, size_of
from polyfuse.core.capture.nodes import aten, example, example_leaves
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.lowering.softmax import SOFTMAX_STATISTICS
from polyfuse.core.passes.chunk_rows import are_logits
from polyfuse.core.torch_internals.fakes import hint

_MATMULS = aten.mm.default, aten.addmm.default
_ALONG_COLUMNS = (
    *(SOFTMAX_STATISTICS, aten._softmax.default, aten.logsumexp.default, aten.amax.default),
    *(aten.sum.dim_IntList, aten.mean.dim, aten.sum.default, aten.mean.default),
)
_BY_ROWS = (
    *(aten.gather.default, aten.scatter_add.default, aten.new_zeros.default, aten.argmax.default),
    *(aten.nll_loss_forward.default, aten.nll_loss_backward.default, aten.sym_size.int, KEEP),
    *(aten.index.Tensor, aten.index_put.default, aten.max.dim, aten.min.dim, operator.getitem),
    *(aten.log_sigmoid_forward.default, aten.log_sigmoid_backward.default),
    *(aten.empty_like.default, aten.copy.default),
    *(aten._softmax_backward_data.default, *_ALONG_COLUMNS, *_MATMULS),
)
_ZEROS = aten.new_zeros, aten.zeros, aten.zeros_like
# The arguments that are added together, or chosen between.
_TERMS = {
    aten.add: (0, 1),
    aten.sub: (0, 1),
    aten.where: (1, 2),
    aten.masked_fill: (0, 2),
    aten.scatter_add: (0, 3),
    aten.index_put: (0, 2),
}
_LINEAR_IN_FIRST = (
    *(aten.view, aten._unsafe_view, aten.expand, aten.alias, aten.clone, aten._to_copy, aten.t),
    *(aten.permute, aten.unsqueeze, aten.squeeze, aten.neg, aten.sum, aten.div),
)


def rearrange_losses(joint: GraphModule) -> None:
    graph = joint.graph
    for logits in [node for node in graph.nodes if node.target in _MATMULS and _is_wide(node)]:
        backward = edits.descendants(graph, edits.tangents_of(graph))
        if logits in backward or (found := _region(logits, backward)) is None:
            continue
        wide, gradients = found
        needs_its_scale = example(logits).dtype is torch.half  # The gradient would underflow.
        if not needs_its_scale and (way := _from_one_number(gradients, backward)):
            _in_the_forward_pass(way, gradients)
        else:
            _again_in_the_backward_pass(wide - backward, backward)


def _is_wide(node: Node) -> bool:
    (rows, columns), depth = shape_of(node), shape_of(node.args[-1])[0]
    return are_logits(rows, columns, depth, example(node).itemsize)


def _region(logits: Node, backward: set[Node]) -> tuple[set[Node], list[Node]] | None:
    """All that is as large as the logits and comes from them, and the gradients made from that.

    None unless that is work on each row alone, with a reduction along it.
    """
    wide, exits, waiting = {logits}, set[Node](), [logits]
    while waiting:
        for user in waiting.pop().users:
            if user.target not in _BY_ROWS and not edits.is_elementwise(user):
                return None
            if user.target in _MATMULS or _largest_of(user) < size_of(logits):
                exits.add(user)
            elif user not in wide:
                wide.add(user)
                waiting.append(user)
    gradients = sorted(x for x in exits & backward if _is_gradient(x, logits))
    is_reduced = any(x.target in _ALONG_COLUMNS for x in (wide | exits) - backward)
    is_last = not any(x.target in _MATMULS or _sums_rows(x, logits) for x in exits - backward)
    return (wide, gradients) if is_reduced and is_last and gradients else None


def _largest_of(node: Node) -> int:
    tensors = (x for x in example_leaves(node) if isinstance(x, torch.Tensor))
    return max((hint(x.numel()) or 0 for x in tensors), default=0)


def _is_gradient(node: Node, logits: Node) -> bool:
    """That of an operand, a bias or a temperature."""
    is_total = node.target in (aten.sum.default, aten.sum.dim_IntList) and size_of(node) == 1
    return is_total or node.target in _MATMULS or _sums_rows(node, logits)


def _sums_rows(node: Node, logits: Node) -> bool:
    """As the gradient of a bias does."""
    is_sum = node.target in (aten.sum.dim_IntList, aten.mean.dim)
    return is_sum and shape_of(node)[-1:] == shape_of(logits)[-1:]


def _from_one_number(gradients: list[Node], backward: set[Node]) -> list[Node] | None:
    """The nodes from a scalar tangent to the gradients, if those are proportional to it."""
    found, waiting = set(gradients), list(gradients)
    while waiting:
        fresh = backward.intersection(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    tangent, *rest = sorted(found)
    if example(tangent).dim() or any(node.op == "placeholder" for node in rest):
        return None
    linear = {tangent}
    for node in rest:
        if not _is_zero(node):
            if not _is_linear(node, linear):
                return None
            linear.add(node)
    return [tangent, *rest] if linear.issuperset(gradients) else None


def _is_zero(value: object) -> bool:
    if not isinstance(value, Node):
        return value == 0
    if getattr(value.target, "overloadpacket", None) in _ZEROS:
        return True
    passes_on = value.target in (aten.scalar_tensor.default, aten.expand.default)
    return passes_on and _is_zero(value.args[0])


def _is_linear(node: Node, linear: set[Node]) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    places = [at for at, x in enumerate(node.args) if isinstance(x, Node) and x in linear]
    if packet is None or not example(node).is_floating_point() or "rounding_mode" in node.kwargs:
        return False
    if packet in (aten.mul, aten.mm):
        return len(places) == 1
    if (added := _TERMS.get(packet)) is not None:
        return {*places} <= {*added} and all(
            at in places or _is_zero(node.args[at]) for at in added
        )
    return places == [0] and (packet in _LINEAR_IN_FIRST or "_backward" in packet.__name__)


def _in_the_forward_pass(way: list[Node], gradients: list[Node]) -> None:
    """Nothing in the copies comes from a tangent, and it is less to save their results."""
    (tangent, *rest), graph = way, way[0].graph
    with graph.inserting_before(rest[0]):
        settings = {"dtype": example(tangent).dtype, "device": example(tangent).device}
        copies = {tangent: call(rest[0], aten.ones.default, [], **settings)}
    for node in rest:
        with graph.inserting_before(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            copies[node] = edits.outside_checkpoints(call(node, node.target, *args, **kwargs))
    for node in gradients:
        with graph.inserting_before(node):
            node.replace_all_uses_with(call(node, aten.mul.Tensor, copies[node], tangent))
    for node in reversed(rest):
        if not node.users:
            graph.erase_node(node)


def _again_in_the_backward_pass(wide: set[Node], backward: set[Node]) -> None:
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node in wide and node not in copies:
            args, kwargs = map_arg((node.args, node.kwargs), copy)
            copies[node] = edits.outside_checkpoints(call(node, node.target, *args, **kwargs))
        return copies.get(node, node)

    for user in sorted(backward.intersection(user for node in wide for user in node.users)):
        with user.graph.inserting_before(user):
            for source in user.all_input_nodes:
                user.replace_input_with(source, copy(source))
