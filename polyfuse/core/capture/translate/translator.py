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
from polyfuse.core.capture.translate.sizes import SizeTable
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import Host, Program
from polyfuse.core.lowering.float8 import takes_float8
from polyfuse.core.lowering.graph import Graph, Operator
from polyfuse.core.lowering.registry import Lowering, Unsupported, lowering_of
from polyfuse.core.lowering.tensor import Spec, Tensor
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Capabilities, Target

_CONTAINERS = (list, tuple, dict)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WITHOUT_EFFECT = {
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    aten._assert_tensor_metadata.default,
}


class Translator:
    """Lowers one graph for tensors on `device`. With no target, the program suits any.

    The program takes the graph's inputs and then `constants`: the graph's own tensors, and any
    function that has no name to be called by.
    """

    def __init__(
        self, module: GraphModule, device: torch.device, target: Target | None, options: Options
    ) -> None:
        self.module, self.device = module, device
        self._target, self._own_lowerings = target, target.lowerings() if target else {}
        self.graph = Graph(target.capabilities() if target else Capabilities(), options, device)
        self.sizes = SizeTable(self.graph.name)
        self.values: dict[Any, Any] = {}
        self.constants: list[Any] = []
        self.lacking: set[torch.dtype] = set()  # dtypes that the graph uses and the target lacks
        self._constant_inputs: list[Buffer | Host] = []
        self.aliases = AliasKeeper(self)
        self._caller = Caller(self)
        self._lowered: dict[tuple[Any, ...], Any] = {}
        self._overridden = overridden_operators()
        self._updates = nodes.input_updates(module.graph)
        self._returned = set(map(nodes.storage_owner, module.graph.output_node().all_input_nodes))

    def program(self, input_names: Sequence[str] = ()) -> Program:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        names = input_names if len(input_names) == len(placeholders) else ()
        # Numbers first, so that a tensor's extents can be written in terms of them.
        inputs: list[Any] = [None] * len(placeholders)
        for position, node in sorted(enumerate(placeholders), key=lambda p: _input_rank(p[1])):
            inputs[position] = self._input(node, names[position] if names else node.name)
        self.aliases.note_mutations(self.module.graph)
        returned = self.walk(self.module)
        self.graph.operator = Operator("output", self.graph.operator.origin)
        outputs = tuple([self.aliases.expose(item) for item in returned])
        return Program((*inputs, *self._constant_inputs), tuple(self.graph.steps), outputs)

    def walk(self, module: GraphModule) -> Sequence[Any]:
        """Lower the nodes of a graph whose placeholders have values, and give its output nodes."""
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self._attribute(operator.attrgetter(node.target)(module), node)
            elif node.op == "call_function":
                self.values[node] = self._call(node)
        return nodes.returned(module)

    def resolved(self, arguments: Any) -> Any:
        """The arguments, with each node replaced by its value."""
        return map_arg(arguments, self.values.__getitem__)

    def nested(self, module: GraphModule) -> Translator:
        return Translator(module, self.device, self._target, self.graph.options)

    def constant(self, value: Any, stand_in: Buffer | None = None) -> Any:
        """A name for an object that every call of the program is given."""
        self.constants.append(value)
        self._constant_inputs.append(stand_in or Host(self.graph.name("constant")))
        return self._constant_inputs[-1]

    def spec(self, value: Any) -> Spec | None:
        """The IR's view of a tensor, unless it is foreign or its sizes are not yet defined."""
        if not nodes.is_plain_tensor(value):
            return None
        shape = [self.sizes.extent(extent) for extent in value.shape]
        strides = [self.sizes.find(stride) for stride in value.stride()]
        dtype = DType.of(value.dtype)
        if dtype is None or any(index is None for index in shape + strides):
            return None
        return Spec(dtype, tuple(shape), tuple(strides))  # type: ignore[arg-type]

    def buffer(self, name: str, value: torch.Tensor, role: Role) -> Buffer:
        """A buffer for a tensor from outside; it defines each size that it alone has."""
        for number in (*value.shape, *value.stride()):
            if self.sizes.find(number) is None:
                self.sizes.define(number)
        spec = self.spec(value)
        assert spec is not None
        elsewhere = None if value.device == self.device else str(value.device)
        name = self.graph.name(name)
        return Buffer(name, spec.dtype, spec.shape, spec.strides, role, device=elsewhere)

    def _input(self, node: Node, name: str) -> Buffer | Index | Host | None:
        value = example(node)
        if nodes.is_plain_tensor(value):
            buffer = self.aliases.addressed(node, self.buffer(name, value, Role.INPUT))
            self.values[node] = Tensor.of(buffer)
            return buffer
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            known = self.sizes.find(value)
            self.values[node] = self.sizes.define(value).index if known is None else known
            return self.values[node] if known is None else None
        host = self.values[node] = Host(self.graph.name(name))
        if isinstance(value, torch.Tensor):
            self._caller.define_sizes_of(host, value)
        return host

    def _attribute(self, value: Any, node: Node) -> Any:
        if isinstance(value, GraphModule):
            return value
        if nodes.is_plain_tensor(value):
            return Tensor.of(self.constant(value, self.buffer(node.name, value, Role.INPUT)))
        return self.constant(value)

    def _call(self, node: Node) -> Any:
        if node.target is operator.getitem and isinstance(self.values[node.args[0]], _CONTAINERS):
            return self.values[node.args[0]][node.args[1]]
        if node.target in _WITHOUT_EFFECT:
            return None
        self.graph.operator = self._describe(node)
        if nodes.written_arguments(node):
            self._lowered.clear()
        if isinstance(example(node), (*_SYMBOLIC, int, float)) and not self._is_custom(node):
            return self._caller.number(node)
        if (special := self._caller.special(node)) is not None:
            return special(node)
        if node.target in self._overridden:
            return self._caller.declined(node, "its kernel has been overridden")
        if settle_count(self, node):
            self.graph.operator = self._describe(node)
        mark = len(self.graph.steps)
        try:
            return self.aliases.lower(node) or self._lower(node)
        except Unsupported as refusal:
            del self.graph.steps[mark:]
            return self._caller.declined(node, str(refusal))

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
            if isinstance(tensor := self.values[source], Tensor):
                if (spec := self.spec(example(source))) is not None:
                    arguments[tensor] = spec
        specs = tuple([self.spec(result) for result in results])
        origin = nodes.origin_of(node)
        uses = node in self._updates, node in self._returned
        return Operator(node.name, origin, specs, tuple(wanted), arguments, *uses)

    def require_native(self, node: Node) -> None:
        """Decline a node that touches tensors which the target cannot."""
        sources = [example(source) for source in node.all_input_nodes]
        results = nodes.example_leaves(node)
        for value in (v for v in (*results, *sources) if isinstance(v, torch.Tensor)):
            if self.spec(value) is None:
                kind = (
                    "a data-dependent size"
                    if nodes.is_plain_tensor(value)
                    else _describe_type(value)
                )
                raise Unsupported(f"kernels cannot hold a tensor with {kind}")
            if self.is_host_scalar(value) and not any(value is result for result in results):
                continue
            if value.device != self.device:
                raise Unsupported(f"a tensor is on {value.device}, not on {self.device}")
            if DType.of(value.dtype) not in self.graph.capabilities.dtypes:
                self.lacking.add(value.dtype)
                raise Unsupported(f"the device has no {value.dtype}: convert the tensor")

    def is_host_scalar(self, value: Any) -> bool:
        """A 0-d CPU tensor, which PyTorch lets mix with tensors of any device and dtype."""
        if not nodes.is_plain_tensor(value) or value.dim() != 0 or value.device.type != "cpu":
            return False
        supported = DType.of(value.dtype) in self.graph.capabilities.dtypes
        return value.device != self.device or not supported

    def _argument(self, source: Node) -> Any:
        value = self.values[source]
        if isinstance(value, Index) and value.static is not None:
            return value.static
        if isinstance(value, Tensor) and self.is_host_scalar(example(source)):
            number, dtype = self._caller.item(value), value.dtype
            scalar = self.graph.pointwise((), lambda _: self.graph.scalar(number, dtype))
            specs = {**self.graph.operator.arguments, scalar: Spec(dtype, (), ())}
            self.graph.operator = replace(self.graph.operator, arguments=specs)
            return scalar
        return value

    def _lower(self, node: Node) -> Any:
        lowering = self._own_lowerings.get(node.target) or lowering_of(node.target)
        if lowering is None:
            raise Unsupported("it has no lowering")
        self.require_native(node)
        specs = *self.graph.operator.results, *self.graph.operator.arguments.values()
        if any(spec and spec.dtype.is_float8 for spec in specs) and not takes_float8(node.target):
            raise Unsupported("it has no lowering for 8-bit floats")
        if not nodes.is_pure(node):
            return self._apply(lowering, node)
        # Equal nodes share a result. Where they must not share memory, the aliases see to that.
        given = _frozen(self.resolved((node.args, node.kwargs)))
        key = node.target, given, self.graph.operator.results, self.graph.operator.wanted
        if key not in self._lowered:
            self._lowered[key] = self._apply(lowering, node)
        return self._lowered[key]

    def _apply(self, lowering: Lowering, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        result = lowering(self.graph, *args, **kwargs)
        several = isinstance(result, (list, tuple))
        tensors = list(result) if several else [result]
        for position, (tensor, spec) in enumerate(
            zip(tensors, self.graph.operator.results, strict=False)
        ):
            if tensor is not None and spec is not None:
                tensors[position] = self.aliases.settle(node, position, _as(tensor, spec, node))
        return tensors if several else tensors[0]


def _as(tensor: Tensor, spec: Spec, node: Node) -> Tensor:
    """`tensor` with eager's spelling of its shape, which the guards make equal to its own."""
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


def _describe_type(value: torch.Tensor) -> str:
    return f"the dtype {value.dtype}" if value.layout is torch.strided else str(value.layout)


def _input_rank(node: Node) -> int:
    value = example(node)
    if isinstance(value, torch.SymInt):
        return 0 if value.node.expr.is_Atom else 2
    return 1
