"""Complex tensors as pairs of real ones, so that work on them fuses like any other.

Each node that has a rule gets its real and imaginary parts beside it. A node that gives a real
tensor is then replaced, and a complex one that is still needed is put together from its parts.
Views of complex tensors stay as they are wherever they can be seen.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot import complex_formulas as formulas
from polyfuse.core.capture.aot.complex_formulas import FORMULAS, POWERS, Pair, Real
from polyfuse.core.capture.aot.graph_edits import RESHAPES, call, cast
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.torch_internals.dispatcher import is_operator, schema_of
from polyfuse.core.torch_internals.tensors import is_lazy_zero

_PARTS = {torch.complex32: torch.half, torch.complex64: torch.float, torch.complex128: torch.double}
# These only move or add elements, so they do the same to each part.
_EACH_PART = """
    view _unsafe_view permute t expand slice select unsqueeze squeeze alias diagonal unfold
    clone _to_copy copy neg flip roll repeat cat stack tril triu diag_embed where masked_fill fill
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d im2col pixel_shuffle pixel_unshuffle
    index index_select gather take index_put index_add index_copy index_fill scatter scatter_add put
    masked_scatter slice_scatter select_scatter diagonal_scatter sum mean cumsum
    slice_backward select_backward diagonal_backward unfold_backward
    zeros zeros_like new_zeros full full_like new_full scalar_tensor empty empty_like new_empty
    new_empty_strided empty_strided empty_permuted zero channel_shuffle
    view_copy permute_copy t_copy transpose_copy expand_copy squeeze_copy unsqueeze_copy alias_copy
    diagonal_copy unfold_copy narrow_copy
""".split()
_REAL_FACTORIES = "ones ones_like new_ones eye".split()
_OF_TRUTH = "any all count_nonzero logical_and logical_or logical_xor logical_not".split()
_WITH_REAL_RESULTS = (
    """
    _to_copy linalg_vector_norm var std zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty new_empty_strided
""".split()
    + _OF_TRUTH
)
# The names of those parameters that hold elements.
_ELEMENTS = {"self", "other", "tensors", "src", "source", "value", "values", "fill_value", "s"}
_ELEMENTS |= {"grad_output", "grad_in"}


def split_complex(module: GraphModule) -> None:
    graph = module.graph
    complex_memory = {nodes.storage_of(example(x)) for x in graph.nodes if _is_complex(x)}
    observed = (nodes.storage_of(example(x)) for node in graph.nodes for x in _observed(node))
    if not complex_memory or not complex_memory.isdisjoint(observed):
        return
    splitter, originals = _Splitter(), list(graph.nodes)
    for node in originals:
        with graph.inserting_before(node):
            splitter.visit(node)
    kept = set(originals) - splitter.done
    for node in reversed(list(graph.nodes)):
        if not node.users and node not in kept:
            graph.erase_node(node)
        elif node in splitter.pairs and nodes.viewed(node) is node:
            with graph.inserting_before(node):
                _put_together(node, splitter.pairs[node])
    module.recompile()


def _is_complex(node: Any) -> bool:
    value = example(node) if isinstance(node, Node) else None
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_strided and value.dtype in _PARTS  # type: ignore[union-attr]


def _observed(node: Node) -> list[Node]:
    """The arguments that it writes, or addresses as memory. Parts are only values."""
    is_strided = getattr(node.target, "overloadpacket", None) in nodes.AS_STRIDED
    if is_strided or node.target is aten.view.dtype:
        return node.all_input_nodes[:1]
    return nodes.written_arguments(node)


def _is_seen(node: Node) -> bool:
    """Whether it, or a view of it, is returned."""
    outputs = node.graph.output_node().all_input_nodes
    return any(nodes.share_memory(example(x), example(node)) for x in outputs)


def _put_together(node: Node, z: Pair) -> None:
    """Replace a result that has memory of its own."""
    if not example(node).is_conj():
        as_real, stacked = call(node, aten.view_as_real.default, node), _stacked(z).node
        stacked.meta["val"] = example(as_real)  # for eager's strides
        node.graph.erase_node(as_real)
        whole = node.graph.call_function(aten.view_as_complex.default, (stacked,))
        whole.meta = dict(node.meta)
        node.replace_all_uses_with(whole)
        node.graph.erase_node(node)


class _Splitter:
    def __init__(self) -> None:
        self.pairs: dict[Node, Pair] = {}
        self.done: set[Node] = set()  # the nodes that have a rule

    def visit(self, node: Node) -> None:
        if not is_operator(node.target) or not _is_on_one_device(node):
            return
        if node.target is aten.clone.default and example(node.args[0]).is_neg():
            if (plain := self._without_negation(node)) is not None:
                negated = call(node, aten.neg.default, plain)
                negated.meta["val"] = example(node)
                node.replace_all_uses_with(negated)
        elif any(map(_is_complex, (node, *node.all_input_nodes))):
            if isinstance(found := self._rule(node), Pair):
                self.pairs[node] = found
            elif found is not None:
                found.node.meta["val"] = example(node)  # for eager's strides
                node.replace_all_uses_with(found.node)
            self.done.update([node] if found is not None else [])

    def _without_negation(self, node: Node) -> Node | None:
        """The imaginary part of a conjugate is views with a pending negation, and then a clone."""
        source: Any = node.args[0] if node.args else None
        if node.target is aten._neg_view.default and nodes.is_plain_tensor(example(source)):
            found = source
        elif is_operator(node.target) and example(source).is_neg():
            found = self._without_negation(source)
            found = found and call(node, node.target, found, *node.args[1:], **node.kwargs)
        else:
            return None
        self.done.update([node] if found else [])
        return found  # type: ignore[no-any-return]

    def _rule(self, node: Node) -> Pair | Real | None:
        target: Any = node.target
        first: Any = node.args[0] if node.args else None
        if target is aten.view_as_complex.default:
            return _unstacked(Real(first))
        if target is aten.view_as_real.default and first in self.pairs:
            # A view that is returned must share memory with whatever else can be seen.
            is_alone = nodes.viewed(first) is first and len(first.users) == 1
            return _stacked(self.pairs[first]) if is_alone or not _is_seen(node) else None
        if target in (aten.polar.default, aten.complex.default):
            a, b = map(Real, node.args)  # type: ignore[arg-type]
            if target is aten.polar.default:
                return Pair(a * b(aten.cos.default), a * b(aten.sin.default))
            always = a(aten.ones_like.default).equals(1)
            return Pair(always.choose(a, b), always.choose(b, a))  # broadcast
        if not all(_is_operand(x) for x in node.all_input_nodes):
            return None
        name = target.overloadpacket.__name__
        if target.namespace == "aten" and not _is_complex(node) and name in _WITH_REAL_RESULTS:
            return self._with_real_result(node, name)
        if target.namespace == "aten" and name in _EACH_PART + _REAL_FACTORIES:
            return self._each_part(node, name in _REAL_FACTORIES)
        return self._formula(node)

    def _with_real_result(self, node: Node, name: str) -> Real:
        """The operator itself, on something real that stands for each complex operand."""
        settings = dict(node.kwargs)
        if name in ("var", "std"):
            z = self._pair(node.all_input_nodes[0])
            re, im = (
                call(node, aten.var.correction, x.node, *node.args[1:], **settings) for x in z
            )
            total = Real(re) + Real(im)
            return total if name == "var" else total(aten.sqrt.default)

        def stand_in(x: Any) -> Any:
            if not _is_complex(x):
                return x
            if name == "linalg_vector_norm":
                return formulas.magnitude(self._promoted(x, node, example(node).dtype)).node
            is_truth = name in _OF_TRUTH or example(node).dtype is torch.bool
            return (formulas.is_nonzero(self._pair(x)) if is_truth else self._pair(x).re).node

        settings |= {"dtype": example(node).dtype} if settings.get("dtype") else {}
        return Real(call(node, node.target, *map(stand_in, node.args), **settings))

    def _formula(self, node: Node) -> Pair | Real | None:
        operands, formula = node.args[:2], FORMULAS.get(node.target)
        named = {"alpha": node.args[2]} if node.args[2:] else node.kwargs
        if node.target is aten.pow.Tensor_Scalar:
            operands, formula = node.args[:1], POWERS.get(node.args[1])
        if formula is None or any(isinstance(x, Node) for x in named.values()):
            return None
        dtype, values = example(node).dtype, [_plain_example(x) for x in operands]
        if dtype not in _PARTS:
            dtype = torch.result_type(values[0], values[-1])
        if dtype is torch.complex32:  # Each step would be rounded.
            return None
        return formula(*(self._promoted(x, node, _PARTS[dtype]) for x in operands), **named)

    def _each_part(self, node: Node, is_real: bool) -> Pair | None:
        names = [parameter.name for parameter in schema_of(node.target).arguments]
        given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
        is_linear = given.get("reduce") is None and isinstance(given.get("alpha", 1), (int, float))
        if not (_is_complex(node) and is_linear) or node.target is aten.view.dtype:
            return None
        dtype = _PARTS[example(node).dtype]
        halves = [dict(given), dict(given)]
        for name in (name for name in given if name in _ELEMENTS):
            halves[0][name], halves[1][name] = self._halves(given[name], node, dtype)
        parts = []
        for half in halves:
            half |= {"dtype": dtype} if "dtype" in names else {}
            if node.target in RESHAPES:  # The part's strides are its own.
                half["self"] = _contiguous(half["self"])
            by_position = [half.pop(name) for name in names[: len(node.args)]]
            parts.append(Real(call(node, node.target, *by_position, **half)))
        return Pair(parts[0], parts[1](aten.zeros_like.default) if is_real else parts[1])

    def _halves(self, x: Any, like: Node, dtype: torch.dtype) -> Any:
        """The real and the imaginary part of an argument, each of the kind that the argument is."""
        if isinstance(x, (list, tuple)):
            return [
                list(half) for half in zip(*[self._halves(y, like, dtype) for y in x], strict=True)
            ]
        if not isinstance(x, Node):
            return complex(x).real, complex(x).imag
        if not isinstance(example(x), torch.Tensor):
            return x, 0.0
        return [part.node for part in self._promoted(x, like, dtype)]

    def _pair(self, node: Node) -> Pair:
        if node not in self.pairs:
            source = call(node, aten._conj.default, node) if example(node).is_conj() else node
            # A gradient may come conjugated lazily, whatever was traced.
            source = call(node, aten.resolve_conj.default, source)
            parts = _unstacked(Real(call(node, aten.view_as_real.default, source)))
            return formulas.conjugate(parts) if example(node).is_conj() else parts
        return self.pairs[node]

    def _promoted(self, x: Any, like: Node, dtype: torch.dtype) -> Pair:
        if not isinstance(_plain_example(x), torch.Tensor):
            settings = {"dtype": dtype, "device": example(like).device}
            numbers = self._halves(x, like, dtype)
            return Pair(*(Real(call(like, aten.full.default, [], n, **settings)) for n in numbers))
        if _is_complex(x):
            return Pair(*(Real(cast(part.node, dtype)) for part in self._pair(x)))
        real = Real(cast(x, dtype))
        return Pair(real, real(aten.zeros_like.default))


def _plain_example(x: Any) -> Any:
    """A tensor's example, and for a number, any number of its kind."""
    if not isinstance(x, Node):
        return x
    return example(x) if isinstance(example(x), torch.Tensor) else 1.0


def _is_operand(x: Node) -> bool:
    value = example(x)
    if _is_complex(x):
        return not (value.is_neg() or is_lazy_zero(value))
    return nodes.is_plain_tensor(value) or isinstance(value, (torch.SymInt, torch.SymFloat))


def _is_on_one_device(node: Node) -> bool:
    values = [example(x) for x in (node, *node.all_input_nodes)]
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    return isinstance(values[0], torch.Tensor) and len(devices) == 1


def _contiguous(node: Node) -> Node:
    return call(node, aten.clone.default, node, memory_format=torch.contiguous_format)


def _unstacked(x: Real) -> Pair:
    return Pair(x(aten.select.int, -1, 0), x(aten.select.int, -1, 1))


def _stacked(z: Pair) -> Real:
    columns = [x(aten.unsqueeze.default, -1).node for x in z]
    return Real(_contiguous(call(z.re.node, aten.cat.default, columns, -1)))
