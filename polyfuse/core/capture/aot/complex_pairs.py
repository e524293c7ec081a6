"""Complex tensors as pairs of real ones, so that work on them fuses like any other.

Each node that has a rule gets its real and imaginary parts beside it. A node that gives a real
tensor is then replaced, and a complex one that is still needed is put together from its parts.
Views of complex tensors stay as they are wherever they can be seen.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.graph_edits import RESHAPES, call, cast
from polyfuse.core.capture.nodes import aten, example

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
# These do the same to each part, whatever their other arguments.
_EACH_PART = {
    *(*RESHAPES, aten.permute.default, aten.t.default, aten.expand.default, aten.slice.Tensor),
    *(aten.select.int, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.alias.default, aten.clone.default, aten.neg.default, aten.flip.default),
    *(aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.roll.default),
    *(aten.slice_backward.default, aten.select_backward.default),
    *(aten.sum.default, aten.sum.dim_IntList),
}
_READ_MEMORY = aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter


@dataclass(frozen=True)
class _Real:
    """A node, with arithmetic that adds nodes where its graph is inserting."""

    node: Node

    def __call__(self, operator: Any, *others: Any) -> _Real:
        arguments = (x.node if isinstance(x, _Real) else x for x in others)
        return _Real(call(self.node, operator, self.node, *arguments))

    def __add__(self, other: _Real) -> _Real:
        return self(aten.add.Tensor, other)

    def __sub__(self, other: _Real) -> _Real:
        return self(aten.sub.Tensor, other)

    def __mul__(self, other: _Real) -> _Real:
        return self(aten.mul.Tensor, other)

    def __neg__(self) -> _Real:
        return self(aten.neg.default)


class _Pair(NamedTuple):
    re: _Real
    im: _Real


def _multiply(a: _Pair, b: _Pair) -> _Pair:
    return _Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _add(alpha: int, a: _Pair, b: _Pair) -> _Pair:
    """Eager multiplies by `alpha + 0j` first, which makes a NaN beside an infinity."""
    re, im = (x(aten.mul.Scalar, alpha) for x in b)
    return _Pair(a.re + (re - b.im(aten.mul.Scalar, 0)), a.im + (im + b.re(aten.mul.Scalar, 0)))


def _sign(z: _Pair) -> _Pair:
    size = z.re(aten.hypot.default, z.im)
    is_zero = size(aten.eq.Scalar, 0)
    return _Pair(*(x(aten.div.Tensor, size)(aten.masked_fill.Scalar, is_zero, 0) for x in z))


def _conjugate(z: _Pair) -> _Pair:
    return _Pair(z.re, -z.im)


# Each is given its operands as complex numbers of the result's precision, as eager's kernel is.
_FORMULAS: dict[Any, Callable[..., _Pair | _Real]] = {
    aten.add.Tensor: partial(_add, 1),
    aten.sub.Tensor: partial(_add, -1),
    aten.mul.Tensor: _multiply,
    aten.mul.Scalar: _multiply,
    aten._conj.default: _conjugate,
    aten._conj_physical.default: _conjugate,
    aten.sgn.default: _sign,
    aten.abs.default: lambda z: z.re(aten.hypot.default, z.im),
    aten.angle.default: lambda z: z.im(aten.atan2.default, z.re),
}


def split_complex(module: GraphModule) -> None:
    graph = module.graph
    if not any(map(_is_complex, graph.nodes)) or any(map(_observes_memory, graph.nodes)):
        return
    splitter, originals = _Splitter(), list(graph.nodes)
    for node in originals:
        with graph.inserting_before(node):
            splitter.visit(node)
    kept = set(originals) - splitter.done
    for node in reversed(list(graph.nodes)):
        if not node.users and node not in kept:
            graph.erase_node(node)
        elif node in splitter.pairs:
            with graph.inserting_before(node):
                splitter.put_together(node)
    module.recompile()


def _is_complex(node: Any) -> bool:
    value = example(node) if isinstance(node, Node) else None
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_strided and value.dtype in _PARTS  # type: ignore[union-attr]


def _observes_memory(node: Node) -> bool:
    """Parts are values. A graph that writes, or counts elements in memory, is left as it is."""
    is_strided = getattr(node.target, "overloadpacket", None) in _READ_MEMORY
    return is_strided or node.target is aten.view.dtype or bool(nodes.written_arguments(node))


def _is_seen(node: Node) -> bool:
    """Whether it, or a view of it, is returned."""
    outputs = node.graph.output_node().all_input_nodes
    return any(nodes.share_memory(example(x), example(node)) for x in outputs)


class _Splitter:
    def __init__(self) -> None:
        self.pairs: dict[Node, _Pair] = {}
        self.done: set[Node] = set()  # the nodes that have a rule

    def visit(self, node: Node) -> None:
        if not (_is_complex(node) or any(map(_is_complex, node.all_input_nodes))):
            return
        if node.op != "call_function" or (found := self._rule(node)) is None:
            return
        self.done.add(node)
        if isinstance(found, _Pair):
            self.pairs[node] = found
        else:
            found.node.meta["val"] = example(node)  # for eager's strides
            node.replace_all_uses_with(found.node)

    def put_together(self, node: Node) -> None:
        """Replace a result that has memory of its own, if its layout is the usual one."""
        value = example(node)
        if nodes.viewed(node) is node and value.is_contiguous() and not value.is_conj():
            whole = call(node, aten.view_as_complex.default, _stacked(self.pairs[node]).node)
            node.replace_all_uses_with(whole)
            node.graph.erase_node(node)

    def _rule(self, node: Node) -> _Pair | _Real | None:
        target, first = node.target, node.args[0] if node.args else None
        if not isinstance(first, Node) or node.kwargs.keys() - {"memory_format"}:
            return None
        if target is aten.view_as_complex.default and _is_complex(node):
            return _unstacked(_Real(first))
        if target is aten.polar.default and _is_complex(node):
            size, angle = (_Real(x) for x in node.args)  # type: ignore[arg-type]
            return _Pair(size * angle(aten.cos.default), size * angle(aten.sin.default))
        if target is aten.view_as_real.default and first in self.pairs:
            # A view that is returned must share memory with whatever else can be seen.
            is_alone = nodes.viewed(first) is first and len(first.users) == 1
            return _stacked(self.pairs[first]) if is_alone or not _is_seen(node) else None
        if target in _EACH_PART and _is_complex(first):
            return _Pair(*(_moved(node, part) for part in self._pair(first)))
        if target in _FORMULAS and all(map(_is_operand, node.args)):
            dtype = _PARTS.get(example(node).dtype, example(node).dtype)
            if dtype in _PARTS.values() and _is_on_one_device(node):
                return _FORMULAS[target](*(self._promoted(x, first, dtype) for x in node.args))
        return None

    def _pair(self, node: Node) -> _Pair:
        if node not in self.pairs:
            source = call(node, aten._conj.default, node) if example(node).is_conj() else node
            # A gradient may come conjugated lazily, whatever was traced.
            source = call(node, aten.resolve_conj.default, source)
            parts = _unstacked(_Real(call(node, aten.view_as_real.default, source)))
            return _conjugate(parts) if example(node).is_conj() else parts
        return self.pairs[node]

    def _promoted(self, x: Any, like: Node, dtype: torch.dtype) -> _Pair:
        if not isinstance(x, Node):
            settings = {"dtype": dtype, "device": example(like).device}
            numbers = complex(x).real, complex(x).imag
            return _Pair(
                *(_Real(call(like, aten.full.default, [], n, **settings)) for n in numbers)
            )
        if _is_complex(x):
            return _Pair(*(_Real(cast(part.node, dtype)) for part in self._pair(x)))
        real = _Real(cast(x, dtype))
        return _Pair(real, real(aten.zeros_like.default))


def _is_operand(x: Any) -> bool:
    if isinstance(x, Node):
        return _is_complex(x) or nodes.is_plain_tensor(example(x))
    return isinstance(x, (int, float, complex))


def _is_on_one_device(node: Node) -> bool:
    return len({example(x).device for x in (node, *node.all_input_nodes)}) == 1


def _moved(node: Node, part: _Real) -> _Real:
    if node.target in RESHAPES:  # The part's strides are its own.
        settings = {"memory_format": torch.contiguous_format}
        part = _Real(call(node, aten.clone.default, part.node, **settings))
    return _Real(call(node, node.target, part.node, *node.args[1:]))


def _unstacked(x: _Real) -> _Pair:
    return _Pair(x(aten.select.int, -1, 0), x(aten.select.int, -1, 1))


def _stacked(z: _Pair) -> _Real:
    columns = [x(aten.unsqueeze.default, -1).node for x in z]
    joined = call(z.re.node, aten.cat.default, columns, -1)
    return _Real(call(joined, aten.clone.default, joined, memory_format=torch.contiguous_format))
