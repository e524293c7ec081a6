"""Guards that Dynamo leaves out, without which compiled code would outlive what it assumed."""

from __future__ import annotations

import dis
import operator
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import storage_of
from polyfuse.core.torch_internals import guards
from polyfuse.core.torch_internals.guards import Path

_ARITHMETIC = ("__add__", "__sub__", "__mul__", "__truediv__")


def guard_assumptions(module: GraphModule) -> None:
    """Recompile for a new hook, for dual tensors, and for a patch to one of torch's functions."""
    if guards.can_guard():
        guards.guard_hooks()
        guards.guard_tangents()
        guards.guard_identities(sorted(_unread(module)))


def guard_offsets(
    module: GraphModule, inputs: Sequence[Any], run: DryRun, fixed: Collection[Node]
) -> None:
    """Guard the storage offsets of the `fixed` inputs, and of any that the graph asks for.

    For a view as a wider type, only their alignment matters.
    """
    asking = module.graph.find_nodes(op="call_method", target="storage_offset")
    asked = {storage_of(run.values.get(node.args[0])) for node in asking}
    widths: dict[int, int] = {}
    for call in (call for call in run.calls if call.operator is torch.ops.aten.view.dtype):
        storage = call.arguments["self"].storage
        widths[storage] = max(widths.get(storage, 1), call.arguments["dtype"].itemsize)
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if (storage := storage_of(run.values.get(node))) and (name := guards.name_of(node)):
            offset = f"{name}.storage_offset()"
            if node in fixed or storage in asked:
                guards.guard_expression(node, f"{offset} == {x.storage_offset()}")
            elif (period := widths.get(storage, 1) // x.itemsize) > 1:
                guards.guard_expression(
                    node, f"{offset} % {period} == {x.storage_offset() % period}"
                )


def _unread(module: GraphModule) -> set[Path]:
    """The functions that the graph looks up by name at run time, which Dynamo did not trace."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    targets = {(node.op, node.target) for graph in graphs for node in graph.nodes}
    paths: set[Path] = set()
    pending: list[Any] = [target for op, target in targets if op == "call_function"]
    methods = {str(target) for op, target in targets if op == "call_method"}
    for target in pending:
        if getattr(operator, name := getattr(target, "__name__", ""), None) is target:
            methods |= {f"__{name.rstrip('_')}__", f"__r{name.rstrip('_')}__"}
    for path, method in _methods(methods):
        paths.add(path)
        pending.append(method)
    seen = set()
    while pending:
        function = pending.pop()
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            pending += [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
            for path, value in _named_by(function):
                paths.add(path)
                pending.append(value)
    return paths


def _methods(names: Iterable[str]) -> Iterator[tuple[Path, Any]]:
    for name in names:
        if callable(method := getattr(torch.Tensor, name, None)) and name != "__class__":
            if method is getattr(torch.Tensor, name):  # A class method is bound anew each time.
                yield ("torch", "Tensor", name), method


def _named_by(function: types.FunctionType) -> Iterator[tuple[Path, Any]]:
    """The functions that `function` names: in its globals, in a module, or on a tensor."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if home is None or vars(home) is not function.__globals__ or _is_internal_module(home):
        return
    yield from _methods([*function.__code__.co_names, *_ARITHMETIC])
    owner: Any = None
    path: Path = ()
    for instruction in dis.get_instructions(function):
        if instruction.opname == "LOAD_GLOBAL":
            owner, path = home, (home.__name__,)
        elif instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
            owner = None
        if isinstance(owner, types.ModuleType) and instruction.opname != "EXTENDED_ARG":
            path, owner = (*path, instruction.argval), getattr(owner, instruction.argval, None)
            if isinstance(owner, (types.FunctionType, types.BuiltinFunctionType)):
                yield path, owner


def _is_internal_module(home: types.ModuleType) -> bool:
    """Whether the module is Python's own, or a private part of torch, which Dynamo may patch."""
    package, _, rest = home.__name__.partition(".")
    is_private = package == "torch" and rest.startswith(("_", "overrides", "fx", "utils"))
    return package in sys.stdlib_module_names or (is_private and rest != "_tensor")


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()
