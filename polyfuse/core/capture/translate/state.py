"""What the parts of the translator share: the program so far, and each node's value in it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import example
from polyfuse.core.capture.translate.sizes import SizeTable
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Host
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported
from polyfuse.core.lowering.tensor import Spec
from polyfuse.core.torch_internals.tensors import is_lazy_zero


class State:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.device = graph, graph.device
        self.sizes = SizeTable(graph.name)
        self.values: dict[Any, Any] = {}
        self.unused: set[Node] = set()  # kept only for their checks
        self.constants: list[Any] = []
        self.constant_inputs: list[Buffer | Host] = []
        self.lacking: set[torch.dtype] = set()  # dtypes that the graph uses and the target lacks

    def resolved(self, arguments: Any) -> Any:
        """The arguments, with each node replaced by its value."""
        return map_arg(arguments, self.values.__getitem__)

    def constant(self, value: Any, stand_in: Buffer | None = None) -> Any:
        """A name for an object that every call of the program is given."""
        self.constants.append(value)
        self.constant_inputs.append(stand_in or Host(self.graph.name("constant")))
        return self.constant_inputs[-1]

    def spec(self, value: Any) -> Spec | None:
        """A tensor's `Spec`, unless the target cannot hold it or its sizes are not yet defined."""
        if not nodes.is_plain_tensor(value):
            return None
        shape = [self.sizes.extent(extent) for extent in value.shape]
        strides = [self.sizes.find(stride) for stride in value.stride()]
        dtype = DType.of(value.dtype)
        if dtype is None or any(index is None for index in shape + strides):
            return None
        return Spec(dtype, tuple(shape), tuple(strides))  # type: ignore[arg-type]

    def buffer(self, name: str, value: torch.Tensor, role: Role) -> Buffer:
        """A buffer for an input or a call's result; it defines each size that only it has."""
        for number in (*value.shape, *value.stride()):
            if self.sizes.find(number) is None:
                self.sizes.define(number)
        spec = self.spec(value)
        assert spec is not None
        elsewhere = None if value.device == self.device else str(value.device)
        name = self.graph.name(name)
        return Buffer(name, spec.dtype, spec.shape, spec.strides, role, device=elsewhere)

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


def _describe_type(value: torch.Tensor) -> str:
    if is_lazy_zero(value) or value.is_neg():
        return "zeros that have no memory" if is_lazy_zero(value) else "a pending negation"
    if value.is_nested:
        return "nested parts"
    return f"the dtype {value.dtype}" if value.layout is torch.strided else str(value.layout)
