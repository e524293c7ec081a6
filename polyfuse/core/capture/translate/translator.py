"""Walk an ATen graph, and lower it to a program."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.overrides import overridden_operators
from polyfuse.core.capture.translate.aliases import AliasKeeper
from polyfuse.core.capture.translate.calls import Caller
from polyfuse.core.capture.translate.masks import settle_count
from polyfuse.core.capture.translate.state import State
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import CallKind, Host, Program
from polyfuse.core.lowering.float8 import takes_float8
from polyfuse.core.lowering.graph import Graph, Operator
from polyfuse.core.lowering.registry import Lowering, Unsupported, lowering_of
from polyfuse.core.lowering.tensor import Spec, Tensor
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Capabilities, Target
from polyfuse.core.torch_internals import fakes
from polyfuse.core.torch_internals.dispatcher import higher_order_name

_CONTAINERS = (list, tuple, dict)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WITHOUT_EFFECT = {
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    aten._assert_tensor_metadata.default,
}


class Translator:
    """Lowers one graph for tensors on `device`. With no target, the program suits any.

    The program takes the graph's inputs and then `state.constants`: the graph's own tensors, and
    any function that has no name to be called by.
    """

    def __init__(
        self, module: GraphModule, device: torch.device, target: Target | None, options: Options
    ) -> None:
        self._target, self._own_lowerings = target, target.lowerings() if target else {}
        capabilities = target.capabilities() if target else Capabilities()
        self._module, self._graph = module, Graph(capabilities, options, device)
        self.state = State(self._graph)
        if options.strict:  # Nothing may run in eager, so unused fallbacks are dropped.
            self.state.unused = nodes.only_kept(module.graph)
        self._aliases = AliasKeeper(self.state)
        self._caller = Caller(self.state, self._aliases)
        self._lowered: dict[tuple[Any, ...], Any] = {}
        self._overridden = overridden_operators()
        self._updates = nodes.input_updates(module.graph)
        self._returned = set(map(nodes.storage_owner, module.graph.output_node().all_input_nodes))

    def program(self, input_names: Sequence[str] = ()) -> Program:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        names = input_names if len(input_names) == len(placeholders) else ()
        # Numbers first, so that a tensor's extents can be written in terms of them.
        inputs: list[Any] = [None] * len(placeholders)
        for position, node in sorted(enumerate(placeholders), key=lambda p: _input_rank(p[1])):
            inputs[position] = self._input(node, names[position] if names else node.name)
        self._aliases.note_mutations(self._module.graph)
        returned = self._walk(self._module)
        self._graph.operator = Operator("output", self._graph.operator.origin)
        outputs = tuple([self._aliases.expose(item) for item in returned])
        return Program((*inputs, *self.state.constant_inputs), tuple(self._graph.steps), outputs)

    def _walk(self, module: GraphModule) -> Sequence[Any]:
        """Lower the nodes of a graph whose placeholders have values, and give its output nodes."""
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.state.values[node] = self._attribute(
                    operator.attrgetter(node.target)(module), node
                )
            elif node.op == "call_function":
                self.state.values[node] = self._call(node)
        return nodes.returned(module)

    def _input(self, node: Node, name: str) -> Buffer | Index | Host | None:
        value = example(node)
        if nodes.is_plain_tensor(value):
            buffer = self._aliases.addressed(node, self.state.buffer(name, value, Role.INPUT))
            self.state.values[node] = Tensor.of(buffer)
            return buffer
        if nodes.is_size(value):
            known = self.state.sizes.find(value)
            self.state.values[node] = (
                self.state.sizes.define(value).index if known is None else known
            )
            return self.state.values[node] if known is None else None
        host = self.state.values[node] = Host(self._graph.name(name))
        if isinstance(value, torch.Tensor):
            self._caller.define_sizes_of(host, value)
        return host

    def _attribute(self, value: Any, node: Node) -> Any:
        if isinstance(value, GraphModule):
            return value
        if nodes.is_plain_tensor(value):
            return Tensor.of(
                self.state.constant(value, self.state.buffer(node.name, value, Role.INPUT))
            )
        return self.state.constant(value)

    def _call(self, node: Node) -> Any:
        if node.target is operator.getitem and isinstance(
            self.state.values[node.args[0]], _CONTAINERS
        ):
            return self.state.values[node.args[0]][node.args[1]]
        if node.target in _WITHOUT_EFFECT:
            return None
        self._graph.operator = self._describe(node)
        if nodes.written_arguments(node):
            self._lowered.clear()
        if isinstance(example(node), (*_SYMBOLIC, int, float)) and not self._is_custom(node):
            return self._caller.number(node)
        if (name := higher_order_name(node.target)) is not None:
            if name.startswith("triton_kernel_wrapper"):
                return self._caller.call(node, CallKind.USER)
            if name == "invoke_subgraph":
                return self._inline(node)
            if name in ("cond", "while_loop"):
                return self._control(node, name)
        elif self._caller.runs_on_host(node):
            return self._caller.call(node, CallKind.HOST)
        if node.target in self._overridden:
            return self._caller.declined(node, "its kernel has been overridden")
        if settle_count(self.state, node):
            self._graph.operator = self._describe(node)
        mark = len(self._graph.steps)
        try:
            return self._aliases.lower(node) or self._lower(node)
        except Unsupported as refusal:
            del self._graph.steps[mark:]
            return self._caller.declined(node, str(refusal))

    def _inline(self, node: Node) -> list[Any]:
        values = self.state.values
        module, _, *operands = self.state.resolved(node.args)
        values.update(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        return list(self.state.resolved(self._walk(module)))

    def _control(self, node: Node, name: str) -> Any:
        """`cond(test, yes, no, operands, ...)` or `while_loop(test, body, carried, fixed, ...)`.

        The two last arguments are the constants of the two programs.
        """
        graph = self._graph
        args: list[Any] = []
        constants: list[tuple[Any, ...]] = []
        for argument in self.state.resolved(node.args):
            if isinstance(argument, GraphModule):
                inner = Translator(argument, graph.device, self._target, graph.options)
                args.append(inner.program())
                constants.append(tuple([self.state.constant(x) for x in inner.state.constants]))
            else:
                args.append(graph.operand(argument))
        return self._caller.add(node, name, CallKind.CONTROL, (*args, *constants))

    @staticmethod
    def _is_custom(node: Node) -> bool:
        return getattr(node.target, "namespace", "aten") not in ("aten", "prims")

    def _describe(self, node: Node) -> Operator:
        results = nodes.example_leaves(node)
        wanted = [True] * len(results)
        if isinstance(example(node), (list, tuple)) and len(example(node)) == len(results):
            if all(user.target is operator.getitem for user in node.users):
                taken = {user.args[1] for user in node.users if user.users}
                wanted = [position in taken for position in range(len(results))]
        arguments = {}
        for source in node.all_input_nodes:
            if isinstance(tensor := self.state.values[source], Tensor):
                if (spec := self.state.spec(example(source))) is not None:
                    arguments[tensor] = spec
        specs = tuple([self.state.spec(result) for result in results])
        origin = nodes.origin_of(node)
        uses = node in self._updates, node in self._returned
        return Operator(node.name, origin, specs, tuple(wanted), arguments, *uses)

    def _argument(self, source: Node) -> Any:
        value = self.state.values[source]
        if isinstance(value, Index) and value.static is not None:
            return value.static
        if isinstance(value, Tensor) and self.state.is_host_scalar(example(source)):
            number, dtype = self._caller.item(value), value.dtype
            scalar = self._graph.pointwise((), lambda _: self._graph.scalar(number, dtype))
            specs = {**self._graph.operator.arguments, scalar: Spec(dtype, (), ())}
            self._graph.operator = replace(self._graph.operator, arguments=specs)
            return scalar
        return value

    def _lower(self, node: Node) -> Any:
        lowering = self._own_lowerings.get(node.target) or lowering_of(node.target)
        if lowering is None:
            raise Unsupported("it has no lowering")
        self.state.require_native(node)
        specs = *self._graph.operator.results, *self._graph.operator.arguments.values()
        if any(spec and spec.dtype.is_float8 for spec in specs) and not takes_float8(node.target):
            raise Unsupported("it has no lowering for 8-bit floats")
        if not nodes.is_pure(node):
            return self._apply(lowering, node)
        # Equal nodes share a result. `AliasKeeper` copies it where they must not share memory.
        given = _frozen(self.state.resolved((node.args, node.kwargs)))
        key = node.target, given, self._graph.operator.results, self._graph.operator.wanted
        if key not in self._lowered:
            self._lowered[key] = self._apply(lowering, node)
        return self._lowered[key]

    def _apply(self, lowering: Lowering, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        result = lowering(self._graph, *args, **kwargs)
        several = isinstance(result, (list, tuple))
        tensors = list(result) if several else [result]
        for position, (tensor, spec) in enumerate(
            zip(tensors, self._graph.operator.results, strict=False)
        ):
            if tensor is not None and spec is not None:
                tensors[position] = self._aliases.settle(node, position, _as(tensor, spec, node))
        return tensors if several else tensors[0]


def _as(tensor: Tensor, spec: Spec, node: Node) -> Tensor:
    """`tensor` with eager's expressions for its shape, which the guards make equal to its own."""
    alike = tensor.rank == len(spec.shape) and all(
        a == b or a.static is None or b.static is None
        for a, b in zip(tensor.shape, spec.shape, strict=True)
    )
    if tensor.dtype is not spec.dtype or not alike:
        got, want = (f"{x.dtype}{list(x.shape)}" for x in (tensor, spec))
        raise AssertionError(f"the lowering of {node.target} gave {got} in place of {want}")
    return tensor if tensor.shape == spec.shape else tensor.reindex(spec.shape, lambda at: at)


def _frozen(argument: Any) -> Any:
    """A key that tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    if isinstance(argument, (list, tuple, dict)):
        items = argument.items() if isinstance(argument, dict) else argument
        return tuple([_frozen(item) for item in items])
    return repr(argument) if isinstance(argument, (int, float, complex)) else argument


def _input_rank(node: Node) -> int:
    value = example(node)
    if isinstance(value, torch.SymInt):
        return 0 if fakes.expression(value).is_Atom else 2
    return 1
