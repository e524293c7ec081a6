"""Queries on the nodes of an AOTAutograd graph."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Origin
from polyfuse.core.lowering.assertions import KEEP
from polyfuse.core.torch_internals.dispatcher import (
    higher_order_name,
    is_operator,
    schema_of,
    written_values,
)
from polyfuse.core.torch_internals.fakes import is_ragged
from polyfuse.core.torch_internals.tensors import is_lazy_zero, storage_id, tree_leaves

aten = torch.ops.aten
# These address a tensor's storage, and not only its elements.
AS_STRIDED = aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MODULE_ROOT = re.compile(r"^[LG]\[['\"][^'\"]*['\"]\](\[0\])?\.?|^self\.")
_MODULE_ITEM = re.compile(r"(?:\._modules)?\[['\"]?([^'\"\]]*)['\"]?\]|\._modules(?=\.)")
_WRAPPERS = {
    "with_effects": 1,
    "run_and_save_rng_state": 0,
    "run_with_rng_state": 1,
    "graphsafe_run_with_rng_state": 0,
}
_PARTIAL_UPDATES = {aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter}
_INDEXED_UPDATES = {aten.index_put, aten.index_copy, aten.index_add, aten.scatter, aten.scatter_add}


def example(node: Any) -> Any:
    """What eager PyTorch gives for the node, as fake tensors and symbolic numbers."""
    return node.meta.get("val", node.meta.get("example_value"))


def example_leaves(node: Node) -> list[Any]:
    value = example(node)
    return [value] if isinstance(value, torch.Tensor) else tree_leaves(value)


def returned(module: torch.fx.GraphModule) -> Sequence[Any]:
    (value,) = module.graph.output_node().args
    return value if isinstance(value, (list, tuple)) else [value]


def is_plain_tensor(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and DType.of(value.dtype) is not None
        and not (value.is_nested or value.is_neg() or is_lazy_zero(value))
    )


def is_size(value: Any) -> bool:
    is_integer = isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
    return is_integer and not is_ragged(value)


def operator_name(target: Any) -> str:
    """The name that the executable can look the function up by, if it has one."""
    if is_operator(target):
        return str(target)
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    return f"{module}.{getattr(target, '__name__', type(target).__name__)}"


def origin_of(node: Node) -> Origin:
    """The operator that the user called, its module's path, and the user's innermost line."""
    called = node.meta.get("original_aten") or wrapped_operator(node) or node.target
    if str(higher_order_name(node.target)).startswith("auto_functionalized"):
        called = node.args[0]  # a custom operator that writes to its arguments
    if is_operator(called):
        name = str(called.overloadpacket)
    else:
        name = operator_name(called)
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = str(next(reversed(modules.values()))[0]) if modules else ""
    path = _MODULE_ITEM.sub(lambda m: f".{m[1]}" if m[1] else "", _MODULE_ROOT.sub("", path))
    frames = source_lines(node)
    outside_torch = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    line = "{}:{}".format(*outside_torch[-1]) if frames else ""
    return Origin(
        name,
        path.removeprefix("__self__").removeprefix("_modules").lstrip("."),
        os.path.basename(line),
    )


def storage_owner(node: Node) -> Node:
    """The earliest node whose memory this one is a view of in eager PyTorch."""
    while (source := viewed(node)) is not node:
        node = source
    return node


def viewed(node: Node) -> Node:
    """The argument that the node is a view of, or else the node itself."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if node.target is operator.getitem and isinstance(source, Node) and source.args:
        source = source.args[0]
    if isinstance(source, Node) and share_memory(example(node), example(source)):
        return source
    return node


def storage_of(value: Any) -> int | None:
    """A number that tensors have in common if they are views of one another."""
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return storage_id(value) if is_strided else None


def share_memory(first: Any, second: Any) -> bool:
    return storage_of(first) is not None and storage_of(first) == storage_of(second)


def written_arguments(node: Node) -> list[Node]:
    """The arguments that the node's operator changes in place."""
    if not is_operator(node.target) or not schema_of(node.target).is_mutable:
        return []
    written = tree_leaves(written_values(node.target, node.args, node.kwargs))
    return [argument for argument in written if isinstance(argument, Node)]


def is_pure(node: Node) -> bool:
    """Whether the same arguments always give the same result, and nothing else happens."""
    if not is_operator(node.target) or schema_of(node.target).is_mutable:
        return False
    return not is_random(node.target)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def draws_numbers(node: Node) -> bool:
    """Whether it draws random numbers. Torch tags attention as random even with no dropout."""
    if not is_random(node.target):
        return False
    names = [parameter.name for parameter in schema_of(node.target).arguments]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def wrapped_operator(node: Node) -> Any:
    """The operator inside a node that only threads an effect or a generator's state through it."""
    position = _WRAPPERS.get(higher_order_name(node.target) or "")
    return None if position is None else node.args[position]


def input_updates(graph: torch.fx.Graph) -> set[Node]:
    """The chains of partial updates that lead from an input to the value copied back into it."""
    found: set[Node] = set()
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        chain, node = [], write.args[1]
        while getattr(getattr(node, "target", None), "overloadpacket", None) in (
            _PARTIAL_UPDATES | _INDEXED_UPDATES
        ):
            chain.append(node)
            node = node.args[0]
        if node is write.args[0]:
            found.update(chain)
    return found


def source_lines(node: Node) -> list[tuple[str, str]]:
    """The file and the line number of each frame that the node was traced in, outermost first."""
    return _FRAME.findall(node.meta.get("stack_trace") or "")


def only_kept(graph: Graph) -> set[Node]:
    """The nodes of an ATen graph that are there only because of `keep_unused`."""
    found = set(graph.find_nodes(op="call_function", target=KEEP))
    for node in reversed(graph.nodes) if found else ():
        if node.users and found.issuperset(node.users) and not node.is_impure():
            found.add(node)
    return found
