"""Write a norm's result as pointwise work on its statistics, so that it need not be saved.

The partitioner recomputes only pointwise operators, and the backward pass reads the input anyway.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from polyfuse.core.capture.aot.graph_edits import call, cast, size_of
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.overrides import overridden_operators

_LAYER_NORM = aten.native_layer_norm.default
# For each, where `training` is among its arguments.
_BATCH_NORMS: dict[Any, int] = {
    aten._native_batch_norm_legit_functional.default: 5,
    aten._native_batch_norm_legit.no_stats: 3,
}


def spell_out_norms(joint: Graph) -> None:
    for target in {_LAYER_NORM, *_BATCH_NORMS} - overridden_operators():
        for norm in joint.find_nodes(op="call_function", target=target):
            parts = {x.args[1]: x for x in norm.users if x.target is operator.getitem}
            if _is_worth_it(norm) and parts.keys() >= {0, 1, 2} and size_of(parts[0]):
                _spell_out(norm, parts[0], parts[1], parts[2])


def _is_worth_it(norm: Node) -> bool:
    if norm.target is not _LAYER_NORM:
        return norm.args[_BATCH_NORMS[norm.target]] is True
    # With weights of its own it feeds a matmul, whose gradient needs it in memory. Without, it is
    # scaled next, as in a diffusion transformer.
    return norm.args[2] is None and norm.args[3] is None


def _spell_out(norm: Node, result: Node, mean: Node, scale: Node) -> None:
    args: Any = (norm.args[0], None, None) if norm.target is _LAYER_NORM else norm.args[:3]
    x, weight, bias = args
    wide = example(mean).dtype
    if wide.itemsize < 4 or str(example(x).stride()) != str(example(result).stride()):
        return  # The statistics have been rounded, or the result is laid out afresh.

    def spread(vector: Node) -> Node:
        if norm.target is _LAYER_NORM:
            return vector  # Its statistics keep their dimensions.
        shape = [-1] + [1] * (example(x).dim() - 2)
        return call(result, aten.view.default, cast(vector, wide), shape)

    with norm.graph.inserting_before(norm):
        # The partitioner will not recompute a use that comes after one which it cannot fuse.
        earlier = call(result, aten.alias.default, x)
    with norm.graph.inserting_before(max(result, mean, scale).next):
        factor = scale if weight is None else call(result, aten.mul.Tensor, scale, weight)
        y = call(result, aten.sub.Tensor, cast(earlier, wide), spread(mean))
        y = call(result, aten.mul.Tensor, y, spread(factor))
        y = y if bias is None else call(result, aten.add.Tensor, y, spread(bias))
        y = cast(y, example(result).dtype)
    is_alike = str(example(y).stride()) == str(example(result).stride())
    if is_alike and all(y < user for user in result.users):
        result.replace_all_uses_with(y)
