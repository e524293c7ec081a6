"""A run of Dynamo's graph on fake tensors, which shows each ATen call that eager would make.

Dynamo puts functions such as `torch.norm` in its graph unread, and AOTAutograd rewrites the calls
that they make. This sees them as they are, in a small part of the time that tracing takes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole, showing_expanded_operators
from polyfuse.core.torch_internals import autograd, dispatcher, fakes
from polyfuse.core.torch_internals.dispatcher import (
    DispatchMode,
    higher_order_name,
    schema_of,
    without_modes,
    written_parameters,
)
from polyfuse.core.torch_internals.fakes import FakeTensor
from polyfuse.core.torch_internals.tensors import (
    is_under_transform,
    storage_id,
    tree_leaves,
    tree_map_only,
)

Decompositions = Mapping[Any, Callable[..., Any]]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ATOMS = {
    *(type(None), bool, int, float, complex, str, type(Ellipsis), torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *_SYMBOLIC,
}
# Operators that only call a subgraph, each with the position of its first operand.
REGIONS = {"tag_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}
# Higher-order operators that are fully described by the calls inside them.
_TRANSPARENT = ("cond", "while_loop", "autograd_function_apply")
_LARGEST_CONSTANT = 1 << 16


@dataclass(frozen=True)
class Layout:
    """A tensor as a call saw it. Later calls may change the fake tensor itself."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    storage: int

    @staticmethod
    def of(x: torch.Tensor) -> Layout:
        place = x.storage_offset(), storage_id(x)
        return Layout(x.dtype, x.device, tuple(x.shape), x.stride(), *place)


@dataclass(frozen=True)
class AtenCall:
    """`arguments` are by name, with defaults, and have a `Layout` for each tensor."""

    operator: Any
    arguments: Mapping[str, Any]
    node: Node

    @cached_property
    def written(self) -> list[Layout]:
        names = written_parameters(self.operator).values()
        changes_data = torch.Tag.inplace_view not in self.operator.tags
        return layouts_in([self.arguments[name] for name in names if changes_data])


@dataclass
class DryRun:
    """`calls` are those of the forward pass, and `values` are the fake results of the nodes.

    `text` also has every decomposition, result and backward call. It says all that the graph does,
    unless `uncacheable` lists things that the graph uses and no text can describe.
    """

    calls: list[AtenCall] = field(default_factory=list)
    values: dict[Node, Any] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    uncacheable: list[str] = field(default_factory=list)

    def calls_of(self, node: Node) -> list[AtenCall]:
        """Those of a finished run, without the detaching of what autograd saves."""
        return self._calls_by_node.get(node, [])

    def tensor(self, node: Any) -> Any:
        """The node's value if that is a plain tensor, and else None."""
        value = self.values.get(node) if isinstance(node, Node) else None
        return value if nodes.is_plain_tensor(value) and _can_stand_in(value) else None

    @cached_property
    def written(self) -> frozenset[int]:
        """The storages that a finished run wrote to."""
        return frozenset(x.storage for call in self.calls for x in call.written)

    @cached_property
    def _calls_by_node(self) -> dict[Node, list[AtenCall]]:
        found: dict[Node, list[AtenCall]] = {}
        for call in self.calls:
            if call.operator is not nodes.aten.detach.default:
                found.setdefault(call.node, []).append(call)
        return found


def dry_run(module: GraphModule, inputs: Sequence[Any], decompositions: Decompositions) -> DryRun:
    examples = [nodes.example(node) for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = fakes.mode_of([nodes.example(node) for node in module.graph.nodes])
    run = DryRun()
    if fake_mode is None or not all(map(_can_stand_in, examples)):
        run.uncacheable.append("an input that is not a plain tensor")
        return run
    if _has_jagged_tensor(module):  # Its calls hide which memory they read and write.
        run.uncacheable.append("a jagged tensor")
        return run
    recorder = _Recorder(run, decompositions)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(dispatcher.restoring_dispatch_keys())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(autograd.without_saved_tensor_hooks())
        stack.enter_context(fakes.discarding_new_sizes(fake_mode))
        stack.enter_context(keeping_operators_whole())
        stack.enter_context(showing_expanded_operators())
        stack.enter_context(dispatcher.python_kernels_enabled())
        stack.enter_context(fake_mode)
        given = [recorder.stand_in(x, real) for x, real in zip(examples, inputs, strict=True)]
        sources = [torch.autograd.graph.get_gradient_edge(x) for x in given if _tracks(x)]
        recorder.note("inputs", given)
        try:
            with recorder:
                outputs = tree_leaves(_Walker(module, recorder).run(*given))
                recorder.node = None
                recorder.note("outputs", (outputs, [*map(_tracks, outputs)]))
                roots = [x for x in (*outputs, *given) if _tracks(x) and x.grad_fn is not None]
                if roots and sources:
                    seeds = [torch.empty_like(root) for root in roots]
                    gradients = torch.autograd.grad(roots, sources, seeds, allow_unused=True)
                    recorder.note("gradients", gradients)
        except Exception as error:  # The calls so far may show that eager raises too.
            run.uncacheable.append(f"a call that raises {error!r}")
    return run


def addressed_inputs(module: GraphModule, run: DryRun) -> list[tuple[AtenCall, Layout]]:
    """Each call of `as_strided` or its kin on an input's storage, with that input."""
    values = (run.values.get(node) for node in module.graph.find_nodes(op="placeholder"))
    inputs = {nodes.storage_of(x): x for x in values if x is not None}
    strided = (call for call in run.calls if call.operator.overloadpacket in nodes.AS_STRIDED)
    found = ((call, inputs.get(call.arguments["self"].storage)) for call in strided)
    return [(call, Layout.of(x)) for call, x in found if x is not None]


def layouts_in(arguments: Any) -> list[Layout]:
    if isinstance(arguments, (list, dict)):
        parts = arguments.values() if isinstance(arguments, dict) else arguments
        return [x for part in parts for x in layouts_in(part)]
    return [arguments] if isinstance(arguments, Layout) else []


def plain_text(value: Any, other: Callable[[Any], str]) -> str:
    """The text of plain data, with `other` for each object in it that is not."""
    kind = type(value)
    if kind in _ATOMS:
        return repr(value)
    if isinstance(value, dict):
        return plain_text([*value.items()], other)
    if isinstance(value, (tuple, list)):
        return f"({', '.join([plain_text(item, other) for item in value])})"
    if kind in (set, frozenset):
        return f"{{{', '.join(sorted([plain_text(item, other) for item in value]))}}}"
    return other(value)


def _tracks(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _has_jagged_tensor(module: GraphModule) -> bool:
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    values = (x for graph in graphs for node in graph.nodes for x in nodes.example_leaves(node))
    return any(isinstance(x, torch.Tensor) and x.layout is torch.jagged for x in values)


def _can_stand_in(example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return type(example) in _ATOMS
    is_plain = type(example) is FakeTensor and example.layout is torch.strided
    return is_plain and not (is_under_transform(example) or example.is_quantized)


def _stand_in(example: Any, real: Any, memories: dict[int, torch.Tensor]) -> Any:
    """A new fake tensor, since running the graph may change its inputs."""
    if not isinstance(example, torch.Tensor):
        return example
    memory = memories.get(storage_id(example))
    if memory is None or memory.dtype is not example.dtype:
        length = example.untyped_storage().nbytes() // example.itemsize
        memory = torch.empty([length], dtype=example.dtype, device=example.device)
    layout = example.shape, example.stride(), example.storage_offset()
    if real is None or real.is_leaf:
        memories[storage_id(example)] = memory
        return memory.as_strided(*layout).detach().requires_grad_(_tracks(real))
    with torch.enable_grad():
        return memory.detach().requires_grad_().clone().as_strided(*layout)


class _Walker(Interpreter):
    def __init__(self, module: GraphModule, recorder: _Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._recorder, self.extra_traceback = recorder, False

    def run_node(self, n: Node) -> Any:
        self._recorder.node = n
        example = nodes.example(n)
        # A Python float that changes comes as a tensor, whose value only Dynamo's symbol has.
        is_item = n.target == "item" and isinstance(example, torch.SymFloat)
        value = example if is_item else super().run_node(n)
        self._recorder.run.values[n] = value
        return value

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if not isinstance(value, torch.Tensor):
            return value
        # An optimizer's tensors come this way, and must not be written.
        self._recorder.run.uncacheable.append(f"the attribute {target}")
        return self._recorder.stand_in(nodes.example(self._recorder.node), value)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = higher_order_name(target)
        if name is not None and name not in REGIONS:
            self._walk_subgraphs(args[1:] if name == "autograd_function_apply" else args)
        if name is None or name in _TRANSPARENT:
            return target(*args, **kwargs)
        self._recorder.run.uncacheable.append(name)
        if name in REGIONS:
            return _Walker(args[0], self._recorder).run(*args[REGIONS[name] :])
        example = nodes.example(self._recorder.node)
        return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), example)

    def _walk_subgraphs(self, args: Sequence[Any]) -> None:
        """Note the calls of each branch or loop body under its own nodes, so they can be rewritten.

        An autograd function's forward graph is not among these: it shares the caller's memory.
        """
        outer = self._recorder.node
        for graph in (x for x in args if isinstance(x, GraphModule)):
            examples = [nodes.example(n) for n in graph.graph.find_nodes(op="placeholder")]
            if all(map(_can_stand_in, examples)):
                with torch.no_grad():
                    given = [self._recorder.stand_in(x, None) for x in examples]
                    _Walker(graph, self._recorder).run(*given)
        self._recorder.node = outer


class _Recorder(DispatchMode):
    """Records ATen calls. `node` is the running one, or None in a decomposition or backward."""

    supports_higher_order_operators = True

    def __init__(self, run: DryRun, decompositions: Decompositions) -> None:
        super().__init__()
        self.run, self._decompositions = run, decompositions
        self.node: Node | None = None
        self._memories: dict[int, torch.Tensor] = {}
        self._seen: dict[int, tuple[int, torch.Tensor]] = {}

    def stand_in(self, example: Any, real: Any) -> Any:
        node, self.node = self.node, None
        made = _stand_in(example, real, self._memories)
        self.node = node
        return made

    def note(self, what: object, values: Any) -> None:
        self.run.text.append(f"{what} {plain_text(values, self._object)}")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        result = NotImplemented
        if (schema := schema_of(func)) and schema.is_mutable:
            given = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            if not all(isinstance(x, FakeTensor) for x in given):
                raise RuntimeError(f"{func} would write to a real tensor")
        if (name := higher_order_name(func)) is not None:
            self._note_control(name, args)
        elif dispatcher.is_composite(func) and func not in self._decompositions:
            with self:  # Under `inference_mode`, composite operators arrive undecomposed.
                result = func.decompose(*args, **kwargs)
        else:
            self.note(func if func.namespace == "aten" else schema, (args, kwargs))
            if self.node is not None and func.namespace == "aten":
                self.run.calls.append(AtenCall(func, _by_name(func, args, kwargs), self.node))
            if (decomposition := self._decompositions.get(func)) is not None:
                result = self._inside(decomposition, *args, **kwargs)
        result = func(*args, **kwargs) if result is NotImplemented else result
        self.note("->", result)
        return result

    def _inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        node, self.node = self.node, None
        with self:
            result = function(*args, **kwargs)
        self.node = node
        return result

    def _note_control(self, name: str, args: Sequence[Any]) -> None:
        if name not in _TRANSPARENT:
            self.run.uncacheable.append(name)
            return
        self.note(name, [x for x in args if not callable(x)])
        operands = [x for part in args if isinstance(part, (tuple, list)) for x in part]
        for branch in filter(callable, args):
            self.note("branch", self._inside(branch, *operands))

    def _object(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            self.run.uncacheable.append(f"a {type(value).__qualname__} object")
            return ""
        if id(value) in self._seen:
            return f"%{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        text = f"{value.dtype} {value.device} {value.shape} {value.stride()}"
        if isinstance(value, FakeTensor) or value.is_meta:
            return f"{text} {value.storage_offset()}"
        if value.numel() > _LARGEST_CONSTANT:
            self.run.uncacheable.append("a large constant")
            return ""
        with without_modes():
            return f"{text} {value.tolist()}"


def _by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    def described(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [described(item) for item in value]
        is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return Layout.of(value) if is_strided else value

    parameters = schema_of(operator).arguments
    given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
    return {p.name: described(given.get(p.name, p.default_value)) for p in parameters}
