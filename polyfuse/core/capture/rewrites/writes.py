"""Rewrites of Dynamo's graph for the writes that functionalisation gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from polyfuse.core.capture import nodes
from polyfuse.core.capture.eager.dry_run import AtenCall, DryRun, Layout, layouts_in
from polyfuse.core.capture.eager.shape_rules import filled_run, repeats
from polyfuse.core.capture.nodes import aten, storage_of
from polyfuse.core.torch_internals.dispatcher import DispatchMode, written_parameters
from polyfuse.core.torch_internals.fakes import guard_or_false, hint, statically_known_true
from polyfuse.core.torch_internals.tensors import contiguous_strides, tree_leaves, tree_map_only

# Views whose elements may share an address. Functionalisation cannot undo them exactly.
_REPEATING = {aten.expand, aten.unfold}
_FILLS = {aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_}


def writes_to_expanded_input(module: GraphModule, run: DryRun) -> bool:
    """Whether an expanded input is written. AOTAutograd cannot copy its new value back."""
    inputs = (run.values.get(node) for node in module.graph.find_nodes(op="placeholder"))
    return any(
        storage_of(x) in run.written and repeats(Layout.of(x)) for x in inputs if x is not None
    )


def writes_to_overlapping_windows(run: DryRun) -> bool:
    """Whether a write reaches an element twice, so that the kernel's order decides its value."""
    calls = (call for call in run.calls if call.operator.overloadpacket not in _FILLS)
    return any(_may_overlap_itself(x) for call in calls for x in call.written)


def _may_overlap_itself(x: Layout) -> bool:
    if filled_run(x) is not None or any(hint(n) in (0, None) for n in x.shape):
        return False
    pairs = [(step, n) for step, n in zip(x.strides, x.shape, strict=True) if hint(step)]
    reach = 1
    for step, n in sorted(pairs, key=lambda pair: hint(pair[0])):
        if guard_or_false(n > 1) and guard_or_false(step < reach):
            return True
        reach = reach + step * (n - 1)
    return False


def rewrite_writes(module: GraphModule, run: DryRun) -> list[Node]:
    """Rewrite the graph's writes, and give the inputs whose storage offsets it now depends on."""
    for call in (call for call in run.calls if call.operator is aten.set_.default):
        _wrap(call.node, lambda _, x: x.set_(x.new_empty(0)))  # That form takes no symbolic sizes.
        call.node.graph.owning_module.recompile()  # type: ignore[union-attr]
    if not run.written:
        return []
    inputs = module.graph.find_nodes(op="placeholder")
    for call in run.calls:
        is_foreach = call.operator.name().startswith("aten::_foreach_")
        if is_foreach and call.written and call.node.graph is not module.graph:
            _wrap(call.node, _ForEachThroughCopies().run)
        if is_foreach and _lists_overlap(call) and not _is_one_launch(call):
            _wrap(call.node, _one_by_one)
    for node in _losing_layouts(module, run):
        _wrap(node, _ThroughCopies().run)
    repeated = {
        call.arguments["self"].storage
        for call in run.calls
        if call.operator.overloadpacket in _REPEATING
        and call.arguments["self"].storage in run.written
    }
    tracker = _RepeatedViews()
    touching = (
        call.node
        for call in (run.calls if repeated else ())
        for x in (layouts_in(call.arguments) if call.operator.is_view else call.written)
        if x.storage in repeated
    )
    for node in dict.fromkeys(touching):
        _wrap(node, tracker.run)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            inner.recompile()
    strided = (call for call in run.calls if call.operator.overloadpacket is aten.as_strided)
    addressed = run.written & {call.arguments["self"].storage for call in strided}
    return [node for node in inputs if storage_of(run.values.get(node)) in addressed]


def _wrap(node: Node, wrapper: Callable[..., Any]) -> None:
    """Have the node call `wrapper` with its own function, and then its arguments."""
    function: Any = node.target
    if node.op == "call_method":
        function = partial(_call_method, function)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    node.op, node.target = "call_function", wrapped


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _losing_layouts(module: GraphModule, run: DryRun) -> list[Node]:
    """The nodes whose writes would give a tensor another layout, where that could be seen.

    Functionalisation replaces a written tensor by the result of the operator's pure form.
    """
    inputs = [run.values.get(node) for node in module.graph.find_nodes(op="placeholder")]
    layouts = [Layout.of(x) for x in inputs if x is not None and storage_of(x)]
    partial_inputs = {x.storage for x in layouts if not _is_all_of_its_storage(x)}
    seen = {storage_of(run.values.get(node)) for node in nodes.returned(module)}
    seen -= {x.storage for x in layouts}
    found = []
    for call in reversed(run.calls):
        if call.operator.is_view:
            seen.update(x.storage for x in layouts_in(call.arguments))
        is_pointwise = torch.Tag.pointwise in call.operator.tags
        for x in call.written if call.operator is not aten.copy_.default else ():
            is_permuted = not is_pointwise and filled_run(x) and not _is_contiguous(x)
            if x.storage in seen and (x.storage in partial_inputs or is_permuted):
                found.append(call.node)
    return list(dict.fromkeys(found))


def _is_all_of_its_storage(x: Layout) -> bool:
    return filled_run(x) is not None and statically_known_true(x.offset == 0)


def _is_contiguous(x: Layout) -> bool:
    steps = zip(x.shape, x.strides, contiguous_strides(x.shape), strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in steps)


class _ThroughCopies(DispatchMode):
    """Each write goes to a clone and is copied back: the pure form of a copy keeps layouts."""

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def applies_to(self, x: Tensor) -> bool:
        return True

    def write_back(self, x: Tensor, new: Tensor) -> None:
        x.copy_(new)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def cloned(x: Tensor) -> Tensor:
            if torch.Tag.inplace_view in func.tags or not self.applies_to(x):
                return x
            clone = x.clone()
            originals[id(clone)] = clone, x
            return clone

        for position, name in written_parameters(func).items():
            if position < len(args):
                args[position] = tree_map_only(Tensor, cloned, args[position])
            elif name in kwargs:
                kwargs[name] = tree_map_only(Tensor, cloned, kwargs[name])
        results = func(*args, **kwargs)
        for clone, x in originals.values():
            self.write_back(x, clone)
        return tree_map_only(Tensor, lambda x: originals.get(id(x), (x, x))[1], results)


class _ForEachThroughCopies(_ThroughCopies):
    """In a branch or a loop's body, torch fails on an operator that writes to a list."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _, name, overload = str(func).split(".")
        if not (name.startswith("_foreach_") and name.endswith("_")):
            return func(*args, **(kwargs or {}))
        pure = getattr(getattr(aten, name.removesuffix("_")), overload)
        for x, new in zip(args[0], pure(*args, **(kwargs or {})), strict=True):
            x.copy_(new)
        return None


class _RepeatedViews(_ThroughCopies):
    """A write through an expanded or unfolded view becomes a scatter into what it is a view of."""

    def __init__(self) -> None:
        super().__init__()
        # For each such view, its source, and the function that makes it from that.
        self._origins = WeakIdKeyDictionary()

    def applies_to(self, x: Tensor) -> bool:
        return x in self._origins

    def write_back(self, x: Tensor, new: Tensor) -> None:
        source, view = self._origins[x]
        count = source.numel()
        places = view(torch.arange(count, device=x.device).view(source.shape))
        # The repeats of a written element still have its old value, and go to a spare place.
        places = torch.where(_bits(new) != _bits(x), places, count)
        flat = torch.cat([source.reshape([count]), source.new_zeros([1])])
        source.copy_(flat.index_put([places], new)[:count].view(source.shape))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        if func.is_view and (args[0] in self._origins or func.overloadpacket in _REPEATING):
            source, earlier = self._origins.get(args[0], (args[0], lambda x: x))

            def view(which: int, x: Tensor) -> Any:
                return tree_leaves(func(earlier(x), *args[1:], **(kwargs or {})))[which]

            for which, result in enumerate(tree_leaves(results)):
                if result.dtype is source.dtype:
                    self._origins[result] = source, partial(view, which)
        return results


def _bits(x: Tensor) -> Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return x.view(integers[x.itemsize]) if x.is_floating_point() else x


def _lists_overlap(call: AtenCall) -> bool:
    places = [
        (position, x)
        for argument in call.arguments.values()
        for position, x in (enumerate(argument) if isinstance(argument, list) else [(-1, argument)])
        if isinstance(x, Layout)
    ]
    first: dict[int, int] = {}
    written = {x.storage for x in layouts_in(call.written)}
    return any(first.setdefault(x.storage, n) != n for n, x in places if x.storage in written)


def _is_one_launch(call: AtenCall) -> bool:
    """A GPU takes lists of dense tensors of one type at once, so each step reads the old values."""
    lists = [layouts_in(x) for x in call.arguments.values() if isinstance(x, list)]
    members = [x for tensors in lists for x in tensors]
    groups = zip(*filter(None, lists), strict=True)
    return (
        len({(x.device, x.dtype) for x in members}) == 1
        and members[0].device.type != "cpu"
        and all(filled_run(x) is not None for x in members)
        and all(len({str((x.shape, x.strides)) for x in group}) == 1 for group in groups)
    )


def _one_by_one(
    function: Callable[..., Any], tensors: Sequence[Tensor], *args: Any, **kwargs: Any
) -> Any:
    """An in-place `foreach` operator, each of whose steps sees what the earlier ones wrote."""

    def part(argument: Any, n: int) -> Any:
        is_numbers = isinstance(argument, Tensor) and argument.dim() == 1
        return (
            argument[n : n + 1] if is_numbers or isinstance(argument, (list, tuple)) else argument
        )

    for n, tensor in enumerate(tensors):
        named = {name: part(value, n) for name, value in kwargs.items()}
        function([tensor], *[part(argument, n) for argument in args], **named)
    return tensors
