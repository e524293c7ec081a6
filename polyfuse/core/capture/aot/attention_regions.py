"""Finding attention in an ATen graph: all that is as large as its scores, and what uses that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from polyfuse.core.capture.aot.graph_edits import (
    MATMULS,
    is_elementwise,
    keeps_elements,
    shape_of,
    size_of,
)
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, Size, as_index
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.scalar import apply, load
from polyfuse.core.lowering.attention import WEIGH
from polyfuse.core.target.interface import Route, Target
from polyfuse.core.torch_internals import fakes

SOFTMAXES = aten._softmax.default, aten._safe_softmax.default
SOFTMAX_GRADIENT = aten._softmax_backward_data.default
DROPOUT = aten.native_dropout.default


@dataclass(frozen=True)
class Region:
    """`products` are the matmuls that give the scores and their gradient. `mixing` weighs the
    values by `softmax`, which reaches it by way of `weights`. `scored` are the products and all
    that is computed from them element by element, in order.
    """

    softmax: Node
    weights: tuple[Node, ...]
    mixing: Node
    products: tuple[Node, ...]
    scored: tuple[Node, ...]

    @property
    def exits(self) -> list[Node]:
        """The other nodes that use one of `scored`, in order."""
        return sorted({user for node in self.scored for user in node.users} - {*self.scored})


def regions(graph: Graph) -> Iterator[Region]:
    """The graph may be changed from one to the next."""
    for mixing in [node for node in graph.nodes if node.target in MATMULS[:2]]:
        if not mixing.users:  # It has been replaced.
            continue
        *weights, softmax = path_back(mixing.args[0], _passes_weights_on)
        if softmax.target not in SOFTMAXES or not size_of(softmax):
            continue
        shape, dimension = shape_of(softmax), softmax.args[1]
        if len(shape) < 2 or dimension not in (-1, len(shape) - 1):
            continue
        if not (products := _products(softmax.all_input_nodes[0], mixing)):
            continue
        for gradient in [x for x in _closure(products, softmax) if x.target is SOFTMAX_GRADIENT]:
            products += _products(gradient.all_input_nodes[0], mixing)
        scored = sorted(_closure(products, softmax))
        yield Region(softmax, tuple(weights), mixing, tuple(products), tuple(scored))


def path_back(node: Any, passes: Callable[[Node], bool]) -> list[Node]:
    """The node, its first argument and so on, up to the first that does not pass."""
    path = [node]
    while passes(path[-1]):
        path.append(path[-1].args[0])
    return path


def _passes_weights_on(node: Node) -> bool:
    is_dropped = node.target is operator.getitem and node.args[1:] == (0,)
    return keeps_elements(node) or node.target is DROPOUT or is_dropped


def _products(scores: Node, mixing: Node) -> list[Node]:
    """The matmuls with the shape of the weights that these come from, element by element."""
    found, seen, waiting = [], {scores}, [scores]
    while waiting:
        node = waiting.pop()
        if node.target in MATMULS and shape_of(node) == shape_of(mixing.args[0]):
            found.append(node)
        elif is_elementwise(node):
            fresh = {x for x in node.all_input_nodes if size_of(x) == size_of(scores)} - seen
            seen |= fresh
            waiting += fresh
    return sorted(found)


def _closure(products: list[Node], softmax: Node) -> set[Node]:
    found, waiting = set(products), list(products)
    while waiting:
        for user in waiting.pop().users:
            is_gradient = user.target is SOFTMAX_GRADIENT and _is_of(user, softmax)
            is_known = user is softmax or user.target in (DROPOUT, operator.getitem) or is_gradient
            is_alike = is_elementwise(user) and size_of(user) == size_of(softmax)
            if user not in found and (is_known or is_alike):
                found.add(user)
                waiting.append(user)
    return found


def _is_of(gradient: Node, softmax: Node) -> bool:
    return unaliased(gradient.args[1]) is softmax


def unaliased(node: Any) -> Node:
    return path_back(node, lambda x: x.target is aten.alias.default)[-1]


def is_generated(mixing: Node, products: tuple[Node, ...], target: Target) -> bool:
    """Whether the target would fuse such attention. For that, the heads' sizes may be fixed."""
    values, dtype = example(mixing.args[1]), DType.of(example(mixing).dtype)
    heads = [values.shape[-1], *(example(product.args[-1]).shape[-2] for product in products)]
    *batches, queries, keys = example(mixing.args[0]).shape

    def fuses(sizes: list[Any]) -> bool:
        assert dtype is not None
        trials = (
            _gradient(dtype, [*(batches or [1]), *lengths, depth, sizes[0]])
            for lengths in ((queries, keys), (keys, queries))
            for depth in sizes[1:]
        )
        return all(target.route(trial) is Route.GENERATE for trial in trials)

    if dtype is None or dtype.arithmetic is not DType.F32 or None in map(fakes.hint, heads):
        return False
    if fuses(heads):
        return True
    return fuses([*map(fakes.hint, heads)]) and fuses([*map(int, heads)])  # `int` adds a guard.


def _gradient(dtype: DType, sizes: list[Any]) -> Kernel:
    """A node such as a backward pass has."""
    batches, queries, keys, depth, width = map(_extent, sizes, "bqkdw")
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    q, k, v, out = (Buffer.dense("x", dtype, [batches, *shape], Role.INPUT) for shape in shapes)
    builder = NestBuilder([batches, queries, width])
    batch, query, column = builder.at
    with builder.stage([keys]) as (key,):
        with builder.stage([depth]) as (d,):
            score = builder.dot(load(q, [batch, query, d]), load(k, [batch, key, d]))
        total = builder.dot(apply("exp", score).to(dtype), load(v, [batch, key, column]))
    builder.store(out, builder.at, total.to(dtype))
    return Kernel("trial", (builder.finish(),))


def _extent(size: int | torch.SymInt, name: str) -> Index:
    if isinstance(size, int) or fakes.expression(size).is_number:
        return as_index(int(size))
    return Size(name, 2, fakes.hint(size)).index


def fix_head_sizes(graph: Graph, target: Target) -> None:
    """Guard the sizes of an inference graph's heads, where only that lets the target fuse them."""
    if not any(isinstance(example(x), torch.SymInt) for x in graph.find_nodes(op="placeholder")):
        return
    for region in regions(graph):
        is_generated(region.mixing, region.products, target)
    for mixing in graph.find_nodes(op="call_function", target=WEIGH):
        if size_of(mixing.args[0]):
            is_generated(mixing, tuple(_products(mixing.all_input_nodes[0], mixing)), target)
