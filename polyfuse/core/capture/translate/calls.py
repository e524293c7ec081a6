"""Nodes that become call steps: host arithmetic, library calls and fallbacks."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.translate.aliases import AliasKeeper
from polyfuse.core.capture.translate.state import State
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.program import OPAQUE, Call, CallKind, Host, Program, leaves
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.tensor import Tensor
from polyfuse.core.runtime.operators import is_nameable
from polyfuse.core.torch_internals.tensors import tree_flatten, tree_unflatten

_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_OPERANDS = (*_LITERALS, torch.layout, torch.memory_format, Buffer, Index, Host, Program)
_ASSERTIONS = {aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default}
_UNTRACKED_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor
_LAZY_ZEROS = aten._efficientzerotensor.default
_COLLECTIVES = ("_c10d_functional", "_dtensor")


class Caller:
    def __init__(self, state: State, aliases: AliasKeeper) -> None:
        self._state, self._aliases, self._graph = state, aliases, state.graph

    def runs_on_host(self, node: Node) -> bool:
        """Whether the node is a host call by design, not for want of a lowering."""
        is_assertion = node.target in _ASSERTIONS and not self._is_on_device(node.args[0])
        has_no_data = _is_complex_view(node) or _is_all_meta(node) or node.target is _LAZY_ZEROS
        return is_assertion or has_no_data or self._is_host_arithmetic(node)

    def declined(self, node: Node, reason: str) -> Any:
        """A node with no lowering: a library call if it is on that list, else a fallback."""
        target = nodes.wrapped_operator(node) or node.target
        listed = getattr(target, "overloadpacket", None) in LIBRARY_OPERATORS
        asked_for = self._graph.options.eager_random and nodes.is_random(target)
        if listed or asked_for or _is_collective(node):
            return self.call(node, CallKind.LIBRARY)
        return self.call(node, CallKind.FALLBACK, reason)

    def _is_on_device(self, argument: Any) -> bool:
        value = self._state.values[argument] if isinstance(argument, Node) else None
        is_native = isinstance(value, Tensor) and value.buffer.device is None
        return is_native and not self._state.is_host_scalar(example(argument))

    def _is_host_arithmetic(self, node: Node) -> bool:
        """Work on 0-d CPU tensors alone, which are numbers to a device that cannot hold them."""
        results = nodes.example_leaves(node)
        values = [*results, *(example(source) for source in node.all_input_nodes)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        on_host = all(t.dim() == 0 and t.device.type == "cpu" for t in tensors)
        return on_host and any(self._state.is_host_scalar(result) for result in results)

    def number(self, node: Node) -> Any:
        """A node whose value is a Python number."""
        value = example(node)
        reads_data = node.target is aten._local_scalar_dense.default
        if not reads_data and not isinstance(value, (torch.SymFloat, torch.SymBool, bool, float)):
            if (known := self._state.sizes.find(value)) is not None:
                return known
        if not reads_data and not node.all_input_nodes:
            return value
        return self.call(node, CallKind.HOST)

    def item(self, tensor: Tensor) -> Host:
        """The number in a 0-d CPU tensor."""
        number = Host(self._graph.name("number"))
        self._graph.library("aten.item.default", [tensor], results=[number], kind=CallKind.HOST)
        return number

    def define_sizes_of(self, host: Host, value: torch.Tensor) -> None:
        """Define the sizes that only this tensor has, for a tensor that the target cannot hold."""
        for dimension, extent in enumerate(value.shape):
            if self._state.sizes.find(extent) is None:
                size = self._state.sizes.define(extent)
                step = Call("aten.sym_size.int", CallKind.HOST, (host, dimension), (), (size,))
                self._graph.steps.append(step)

    def call(self, node: Node, kind: CallKind, reason: str = "") -> Any:
        """Run the node's own function, on arguments that are laid out as in eager."""
        written = nodes.written_arguments(node)
        is_view = self._aliases.needs_eager_view(node) or _is_complex_view(node)

        def operand(source: Node) -> Any:
            if source in written or (is_view and source is node.args[0]):
                return self._aliases.expose(source)
            return self._graph.operand(self._state.values[source])

        operands = {source: operand(source) for source in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        op, args = nodes.operator_name(node.target), _frozen(args)
        named = tuple([(name, _frozen(value)) for name, value in kwargs.items()])
        plain = all(isinstance(x, _OPERANDS) for x in leaves((args, named)))
        if not (plain and is_nameable(op)):
            op, args, named = OPAQUE, self._closure(node, operands), ()
        mutates = [operands[source] for source in written if isinstance(operands[source], Buffer)]
        is_opaque = kind in (CallKind.FALLBACK, CallKind.USER) and node not in self._state.unused
        ordered = is_opaque or _has_effects(node) or _is_complex_view(node)
        return self.add(node, op, kind, args, named, tuple(mutates), ordered, reason)

    def _closure(self, node: Node, operands: dict[Node, Any]) -> tuple[Any, ...]:
        """A closure over the arguments that the IR cannot express, and then the other arguments."""
        variable = [source for source, x in operands.items() if not isinstance(x, GraphModule)]
        flat, structure = tree_flatten((node.args, dict(node.kwargs)))
        places = [(i, variable.index(x)) for i, x in enumerate(flat) if _is_among(x, variable)]
        fixed = [operands[x] if isinstance(x, Node) else x for x in flat]
        target = node.target
        assert callable(target)

        def function(*given: Any) -> Any:
            filled = list(fixed)
            for place, position in places:
                filled[place] = given[position]
            args, kwargs = tree_unflatten(filled, structure)
            return target(*args, **kwargs)

        return self._state.constant(function), *(operands[source] for source in variable)

    def add(
        self,
        node: Node,
        op: str,
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: tuple[tuple[str, Any], ...] = (),
        mutates: tuple[Buffer, ...] = (),
        ordered: bool = True,
        reason: str = "",
    ) -> Any:
        """Add the call, and give its results arranged as the node's value is."""
        values, structure = tree_flatten(example(node))
        operator = self._graph.operator
        results: list[Buffer | Size | Host | None] = []
        sizes: list[tuple[Size, int, str, int]] = []
        for position, value in enumerate(values):
            wanted = len(operator.wanted) != len(values) or operator.wanted[position]
            if nodes.is_plain_tensor(value):
                for what, numbers in (("size", value.shape), ("stride", value.stride())):
                    for dimension, number in enumerate(numbers):
                        if self._state.sizes.find(number) is None:
                            size = self._state.sizes.define(number)
                            sizes.append((size, position, what, dimension))
                            wanted = True
            results.append(self._result(node, value) if wanted and node.users else None)
        sizes = [entry for entry in sizes if results[entry[1]] is not None]
        if mutates and len(values) == 1 and nodes.share_memory(values[0], example(node.args[0])):
            results, returned = [None], [Tensor.of(mutates[0])]
        else:
            returned = [_as_value(result) for result in results]
        self._graph.steps.append(
            Call(
                op,
                kind,
                args,
                kwargs,
                tuple(results),
                tuple(sizes),
                mutates,
                ordered,
                reason,
                operator.origin,
            )
        )
        for result, value in zip(results, values, strict=True):
            if isinstance(result, Buffer) and (kind is CallKind.FALLBACK or _is_complex_view(node)):
                self._aliases.foreign.add(result)
            if isinstance(result, Host) and isinstance(value, torch.Tensor):
                self.define_sizes_of(result, value)
        arranged = tree_unflatten(returned, structure)
        return list(arranged) if isinstance(arranged, tuple) else arranged

    def _result(self, node: Node, value: Any) -> Buffer | Size | Host | None:
        if nodes.is_plain_tensor(value):
            return self._state.buffer(node.name, value, Role.RESULT)
        if nodes.is_size(value):
            return self._state.sizes.define(value)
        if value is None and "val" in node.meta:
            return None
        return Host(self._graph.name())


def _is_among(item: Any, sources: list[Node]) -> bool:
    return isinstance(item, Node) and item in sources


def _as_value(result: Buffer | Size | Host | None) -> Any:
    if isinstance(result, Buffer):
        return Tensor.of(result)
    return result.index if isinstance(result, Size) else result


def _frozen(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return tuple([_frozen(item) for item in argument])
    return argument


def _is_complex_view(node: Node) -> bool:
    """Whether it views a complex tensor, or a real one as complex. That touches no data."""
    values = (example(x) for x in (node, *node.all_input_nodes[:1]))
    is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)
    is_view = getattr(node.target, "is_view", False) or node.target in _UNTRACKED_VIEWS
    return is_complex and is_view


def _is_all_meta(node: Node) -> bool:
    """Whether its results are meta tensors, which have no data to compute."""
    results = nodes.example_leaves(node)
    return bool(results) and all(
        isinstance(x, torch.Tensor) and x.device.type == "meta" for x in results
    )


def _is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", "").startswith(_COLLECTIVES)


def _has_effects(node: Node) -> bool:
    if node.target in _ASSERTIONS or _is_collective(node) or nodes.written_arguments(node):
        return True
    return nodes.is_random(node.target) or nodes.wrapped_operator(node) is not None
