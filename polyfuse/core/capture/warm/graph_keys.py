"""The key of one of Dynamo's graphs: equal only where AOTAutograd would make the same of it."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from polyfuse.core.capture import nodes
from polyfuse.core.capture.warm import patches
from polyfuse.core.capture.warm.portraits import Portraits, Unportable, is_stock, literal
from polyfuse.core.runtime.cache import key_of

_NATIVE_HOMES = ("torch", "_operator", "math", "builtins")
# Their subgraphs are all that there is to them.
_CONTROL = ("cond", "while_loop")
_NOTES = ("stack_trace", "custom", "partitioner_tag")


def graph_key(module: GraphModule, inputs: list[Any]) -> str:
    placeholders = module.graph.find_nodes(op="placeholder")
    memories: dict[int, int] = {}
    described = [
        _input(node, value, memories) for node, value in zip(placeholders, inputs, strict=True)
    ]
    _refuse_patched(module)
    return key_of(described, list(_lines(module, Portraits())))


def shares_memory(inputs: list[Any]) -> bool:
    memories = [x.untyped_storage()._cdata for x in inputs if isinstance(x, torch.Tensor)]
    return len(set(memories)) < len(memories)


def _refuse_patched(module: GraphModule) -> None:
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    targets = {
        getattr(torch.Tensor, node.target, None) if node.op == "call_method" else node.target
        for graph in graphs
        for node in graph.nodes
    }
    found = patches.in_torch()
    for target in targets:
        if isinstance(target, types.FunctionType) and (names := patches.under(target, found)):
            raise Unportable(f"{target.__name__} may call {min(names)}, which has been patched")


def _input(node: Node, value: Any, memories: dict[int, int]) -> str:
    fake = nodes.example(node)
    if isinstance(fake, (int, torch.SymInt)):
        return str(fake)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not nodes.is_plain_tensor(fake):
        raise Unportable(f"the input {node.name} is not a plain tensor")
    memory = memories.setdefault(value.untyped_storage()._cdata, len(memories))
    layout = fake.dtype, fake.device, fake.shape, fake.stride(), fake.storage_offset()
    flags = value.requires_grad, value.is_leaf, value.is_inference(), value._is_view()
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return str((type(value), layout, flags, memory, static, torch._C._dispatch_keys(value)))


def _lines(module: GraphModule, portraits: Portraits) -> Iterator[str]:
    for node in module.graph.nodes:
        if isinstance(nodes.example(node), torch.SymFloat):
            raise Unportable("it computes with a Python float that changes")
        if node.op == "get_attr" and isinstance(inner := getattr(module, node.target), GraphModule):
            yield from _lines(inner, portraits)
        elif node.op in ("get_attr", "call_module"):
            raise Unportable(f"it holds the object {node.target}")
        arguments = map_aggregate((node.args, node.kwargs), _argument)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        notes = literal([paths, *(node.meta.get(name) for name in _NOTES)])
        yield f"{node.name} {node.op} {_target(node, portraits)} {arguments} {notes}"


def _argument(value: Any) -> str:
    return f"%{value.name}" if isinstance(value, Node) else literal(value)


def _target(node: Node, portraits: Portraits) -> str:
    """Only torch's own functions are known by name; another's code may have changed."""
    target: Any = node.target
    if node.op == "call_method":
        if (target := getattr(torch.Tensor, target, None)) is None:
            raise Unportable(f"it calls the method {node.target}")
    if isinstance(target, str):
        return target
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        known = str(target).startswith(("aten.", "prims."))
    elif isinstance(target, torch._ops.HigherOrderOperator):
        known = target.name() in _CONTROL
    elif isinstance(target, types.FunctionType):
        known = is_stock(target.__code__)
    elif isinstance(target, types.BuiltinFunctionType):
        known = (target.__module__ or "torch").partition(".")[0] in _NATIVE_HOMES
    else:
        known = target is torch.Size or isinstance(
            target, (types.MethodDescriptorType, types.WrapperDescriptorType)
        )
    if not known:
        raise Unportable(f"it calls {nodes.operator_name(target)}, which is not torch's own")
    text = portraits.exact(target)
    if portraits.codes:
        raise Unportable(f"{nodes.operator_name(target)} wraps code that is not torch's own")
    return text
