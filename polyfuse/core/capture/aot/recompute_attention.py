"""Have attention's backward pass recompute its weights, so that nothing quadratic is saved.

The forward pass keeps each row's maximum and total. The backward pass gets its own copy of the
scores' formula, and autograd's gradient of it stays as it is. So any formula works, and all that is
left on either side is matmuls and pointwise work, of which `raise_attention` makes nodes.

Both copies keep the scores in f32. They then agree with each other, whether or not both are fused.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot import graph_edits as edits
from polyfuse.core.capture.aot.attention_regions import (
    DROPOUT,
    SOFTMAX_GRADIENT,
    Region,
    is_generated,
    path_back,
    regions,
    unaliased,
)
from polyfuse.core.capture.aot.graph_edits import call, cast, shape_of, size_of
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.registry import lowering_of
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Target

_STATISTICS = aten.amax.default, aten.logsumexp.default
_LINEAR = aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten._to_copy.default
_SUM = aten.sum.dim_IntList
_WIDE = torch.float32


def recompute_attention(joint: GraphModule, target: Target, options: Options) -> None:
    backward = edits.descendants(joint.graph, edits.tangents_of(joint.graph))
    backward.discard(joint.graph.output_node())
    for region in regions(joint.graph):
        if _can_be_recomputed(region, backward, options):
            if is_generated(region.mixing, region.products, target):
                _rewrite(region, backward)


def _can_be_recomputed(region: Region, backward: set[Node], options: Options) -> bool:
    """Whether the backward pass needs the scores, and the forward pass only weighs by them."""
    if region.mixing in backward or backward.isdisjoint(region.exits):
        return False
    if options.eager_random and any(node.target is DROPOUT for node in region.scored):
        return False
    if not all(
        node.target is operator.getitem or lowering_of(node.target) for node in region.scored
    ):
        return False
    for node in region.exits:
        sources = set(node.all_input_nodes).intersection(region.scored)
        is_harmless = node.target in (KEEP, aten.sym_size.int) or _is_statistic(node, region)
        if not (is_harmless or node in backward or sources <= backward or node is region.mixing):
            return False
    return region.mixing.args[1] not in region.scored


def _is_statistic(node: Node, region: Region) -> bool:
    """Whether it is the rows' maximum or log-sum-exp, as `flex_attention` returns them."""
    is_of_scores = node.target in _STATISTICS and unaliased(node.args[0]) is region.softmax.args[0]
    return is_of_scores and node.args[1:] == ([-1],) and example(node).dtype is _WIDE


def _rewrite(region: Region, backward: set[Node]) -> None:
    graph, exits = region.softmax.graph, region.exits
    forward = _Copy(region)
    again = _BackwardCopy(region, forward, backward)
    for node in region.scored:
        if node.target is DROPOUT:
            edits.give_seed(node)
    for node in exits:
        with graph.inserting_before(node):
            copy = again if node in backward or not backward.isdisjoint(node.args[:1]) else forward
            copy.attach(node)
    for node in reversed(region.scored):
        graph.erase_node(node)
    backward.update(edits.descendants(graph, backward) - {graph.output_node()})


class _Copy:
    """Makes the scored nodes anew, as they are asked for. Those of halves become f32."""

    def __init__(self, region: Region) -> None:
        self._region, self._scored = region, set(region.scored)
        self._made: dict[Node, Node] = {}
        self.top = self.total = region.softmax

    def attach(self, user: Node) -> None:
        """Make a node that is not scored use this copy."""
        if _is_statistic(user, self._region):
            self._of(self._region.softmax)
            found = self.top
            if user.target is aten.logsumexp.default:
                summed = call(
                    user, aten.add.Tensor, found, call(user, aten.log.default, self.total)
                )
                found = _unless_empty(self.top, -math.inf, summed)
            user.replace_all_uses_with(call(user, aten.squeeze.dim, found, -1))
            user.graph.erase_node(user)
            return
        for source in [x for x in user.all_input_nodes if x in self._scored]:
            user.replace_input_with(source, _laid_out_like(source, self._of(source)))

    def _of(self, node: Node) -> Node:
        if node not in self._made:
            self._made[node] = self._make(node)
        return self._made[node]

    def _make(self, node: Node) -> Node:
        if node is self._region.softmax:
            return self._softmax(node, self._of(node.all_input_nodes[0]))
        if node.target in edits.RESHAPES:
            return _reshaped(node, self._of(node.all_input_nodes[0]))
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        made = call(node, node.target, *args, **kwargs)
        if not nodes.is_plain_tensor(example(made)):
            return made
        # A mask such as -10,000 swallows the score that it is added to, as the sum is rounded.
        is_sum = node.target in (aten.add.Tensor, aten.sub.Tensor, aten.baddbmm.default)
        if is_sum and node < self._region.softmax and not self._scored >= {*node.all_input_nodes}:
            made = cast(made, example(node).dtype)
        return _widened(made)

    def _argument(self, node: Node) -> Node:
        return self._of(node) if node in self._scored else _widened(self._unscored(node))

    def _unscored(self, node: Node) -> Node:
        return node

    def _softmax(self, like: Node, scores: Node) -> Node:
        self.top = call(like, aten.amax.default, scores, [-1], True)
        powers = call(like, aten.exp.default, call(like, aten.sub.Tensor, scores, self.top))
        self.total = call(like, _SUM, powers, [-1], True)
        weights = call(like, aten.div.Tensor, powers, self.total)
        is_safe = like.target is aten._safe_softmax.default
        return _unless_empty(self.top, 0, weights) if is_safe else weights


class _BackwardCopy(_Copy):
    def __init__(self, region: Region, forward: _Copy, backward: set[Node]) -> None:
        super().__init__(region)
        self._forward, self._backward = forward, backward

    def attach(self, user: Node) -> None:
        """A small bias's gradient is first summed along one side of the scores, as a node can.

        Any sum over batches that came before is put off until then, as all between is linear.
        """
        source = user.all_input_nodes[0]
        is_square = _summed(user) and shape_of(source)[-2:] == shape_of(self._region.softmax)[-2:]
        if is_square and _ends_in_side_sums(user):
            self._sum_sides_first(user, source, self._of(source), [])
        else:
            super().attach(user)

    def _sum_sides_first(self, node: Node, source: Node, new: Node, put_off: list[int]) -> None:
        """Replace a user of `source`, which is the sum of `new` over some dimensions."""
        summed = _summed(node)
        if side := [dimension for dimension in (-1, -2) if dimension in summed][:1]:
            total = call(node, _SUM, new, side, True)
            total = call(node, _SUM, total, [*{*summed, *put_off}], True)
            extra = range(len(shape_of(new)) - len(shape_of(source)))
            gone = [*extra, *([] if node.args[2:] == (True,) else summed)]
            total = call(node, aten.squeeze.dims, total, gone)
            node.replace_all_uses_with(cast(total, example(node).dtype))
        else:
            if node.target in _LINEAR:
                args, kwargs = map_arg(
                    (node.args, node.kwargs), lambda x: new if x is source else self._argument(x)
                )
                new = _widened(call(node, node.target, *args, **kwargs))
            for user in list(node.users):
                with node.graph.inserting_before(user):
                    self._sum_sides_first(user, node, new, [*put_off, *summed])
        node.graph.erase_node(node)

    def _of(self, node: Node) -> Node:
        return edits.outside_checkpoints(super()._of(node))

    def _make(self, node: Node) -> Node:
        if node.target is not SOFTMAX_GRADIENT:
            return super()._make(node)
        gradient, weights = self._of(node.all_input_nodes[0]), self._of(self._region.softmax)
        if (mean := self._mean_from_result(node)) is None:
            products = call(node, aten.mul.Tensor, gradient, weights)
            mean = call(node, _SUM, products, [-1], True)
        return call(node, aten.mul.Tensor, weights, call(node, aten.sub.Tensor, gradient, mean))

    def _mean_from_result(self, node: Node) -> Node | None:
        """Each row's sum of `weight * gradient`, with no pass over the scores.

        If the weights' gradient is `upstream @ values.T`, that is the sum of `upstream * result`.
        A result that is rounded to halves loses the gradient of a row that one key dominates.
        PyTorch's fused kernels accept that, so what stands in for them does too. Other attention
        saves its result in f32, unless a dropout's scale has rounded that key's weight.
        """
        region, mixing = self._region, self._region.mixing
        is_rounded = example(mixing).itemsize < 4 and region.softmax.target is aten._softmax.default
        if is_rounded and any(map(_is_pair, region.weights)):
            return None
        backwards = path_back(node.args[0], lambda x: edits.keeps_elements(x) or _undrops(x))
        *path, product = backwards
        forwards = [x for x in (*region.weights, region.softmax) if not _is_pair(x)]
        if product.target is not mixing.target or product not in self._scored:
            return None
        if sum(map(_undrops, path)) != sum(map(_is_pair, region.weights)):
            return None
        if not (_keeps_rows(forwards) and _keeps_rows(backwards)):
            return None
        if not _is_same(example(mixing.args[1]), example(product.args[1]).mT):
            return None
        result = self._unrounded_result if is_rounded else mixing
        products = call(node, aten.mul.Tensor, _widened(product.all_input_nodes[0]), result)
        mean = call(node, _SUM, products, [-1], True)
        zeros = call(node, aten.zeros_like.default, self._of(product))
        mean = call(node, aten.add.Tensor, zeros, mean)
        for view in (
            x for x in reversed(path) if x.target in (*edits.RESHAPES, *edits.REARRANGING)
        ):
            mean = _reshaped(view, mean)
        return mean

    @functools.cached_property
    def _unrounded_result(self) -> Node:
        mixing = self._region.mixing
        with mixing.graph.inserting_before(mixing):
            wide = call(mixing, mixing.target, *map(_widened, mixing.all_input_nodes))
            mixing.replace_all_uses_with(cast(wide, example(mixing).dtype))
        return wide

    def _unscored(self, node: Node) -> Node:
        """Masks, biases and widened operands are made again, from what is smaller."""
        is_operand = any(node in product.args[-2:] for product in self._region.products)
        return self._again(node, _is_widened if is_operand else self._is_square)

    def _again(self, node: Node, is_wanted: Callable[[Node], bool]) -> Node:
        if node not in self._made and node not in self._backward and is_wanted(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._again(x, is_wanted))
            self._made[node] = edits.outside_checkpoints(call(node, node.target, *args, **kwargs))
        return self._made.get(node, node)

    def _is_square(self, node: Node) -> bool:
        """Whether a kernel makes it, and it has an element for each query and key."""
        packet = getattr(node.target, "overloadpacket", None)
        if packet in LIBRARY_OPERATORS or packet is aten.convolution or not nodes.is_pure(node):
            return False
        is_large = size_of(node) >= math.prod(shape_of(self._region.softmax)[-2:])
        return is_large and lowering_of(node.target) is not None

    def _softmax(self, like: Node, scores: Node) -> Node:
        """The statistics stay apart, since a huge maximum would swallow the total's logarithm."""
        top, total = self._forward.top, self._forward.total
        shifts = [top, call(like, aten.log.default, total)]
        for shift in shifts:
            shift = (
                _unless_empty(top, 0, shift) if like.target is aten._safe_softmax.default else shift
            )
            scores = call(like, aten.sub.Tensor, scores, shift)
        return call(like, aten.exp.default, scores)


def _summed(node: Node) -> list[int]:
    """The dimensions that it sums, counted from the end."""
    if node.target not in (_SUM, aten.sum.default) or node.kwargs:
        return []
    rank = len(shape_of(node.args[0]))
    dimensions: Any = (node.args[1] or ()) if node.target is _SUM else range(rank)
    return [d % rank - rank for d in dimensions]


def _ends_in_side_sums(node: Node) -> bool:
    """Whether it is linear in its first argument, and leads only to sums over queries or keys."""
    if not {-1, -2}.isdisjoint(summed := _summed(node)):
        return True
    if not size_of(node) or node.target not in (*_LINEAR, *edits.RESHAPES, _SUM):
        return False
    shape, given = shape_of(node), shape_of(node.args[0])
    is_kept = node.args[2:] == (True,) if summed else shape == given[len(given) - len(shape) :]
    is_kept = is_kept and (bool(summed) or size_of(node) == size_of(node.args[0]))
    uses = (user.args[:1] == (node,) and node not in user.args[1:] for user in node.users)
    return is_kept and all(uses) and all(map(_ends_in_side_sums, node.users))


def _widened(node: Node) -> Node:
    is_half = nodes.is_plain_tensor(x := example(node)) and x.dtype in (torch.half, torch.bfloat16)
    return cast(node, _WIDE) if is_half else node


def _is_widened(node: Node) -> bool:
    source = path_back(node, edits.keeps_elements)[-1]
    return bool(example(source).itemsize < example(node).itemsize)


def _reshaped(view: Node, source: Node) -> Node:
    if view.target in edits.RESHAPES and not example(source).is_contiguous():
        source = call(view, aten.clone.default, source, memory_format=torch.contiguous_format)
    return call(view, view.target, source, *view.args[1:])


def _laid_out_like(old: Node, new: Node) -> Node:
    """`new` in the type of `old`, and contiguous if that was, since a view of it may follow."""
    new = cast(new, example(old).dtype)
    if example(old).is_contiguous() and not example(new).is_contiguous():
        return call(old, aten.clone.default, new, memory_format=torch.contiguous_format)
    return new


def _unless_empty(top: Node, number: float, node: Node) -> Node:
    """The node, but with this number in rows whose scores are all -inf."""
    return call(
        node, aten.masked_fill.Scalar, node, call(node, aten.eq.Scalar, top, -math.inf), number
    )


def _is_pair(node: Node) -> bool:
    """Whether it is a dropout, which gives its mask too."""
    return not isinstance(example(node), torch.Tensor)


def _undrops(node: Node) -> bool:
    is_dropouts = nodes.origin_of(node).operator == "aten.native_dropout_backward"
    return is_dropouts and node.target is aten.mul.Tensor


def _keeps_rows(path: list[Node]) -> bool:
    """Whether each node is the next one's elements, and the first has the rows of the last."""
    values = [example(node) for node in path]
    return (
        all(
            nodes.share_memory(a, b) or str(a.stride()) == str(b.stride())
            for a, b in pairwise(values)
        )
        and all(x.is_contiguous() for x in (values[0], values[-1]))
        and shape_of(path[0])[-1] == shape_of(path[-1])[-1]
    )


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    layouts = [str((x.shape, x.stride(), x.storage_offset())) for x in (first, second)]
    return nodes.share_memory(first, second) and layouts[0] == layouts[1]
