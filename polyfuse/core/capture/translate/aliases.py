"""Eager's memory layout, where a graph can observe it: outputs, `as_strided`, writes to inputs.

Everywhere else a tensor is only its values. Here it gets back the strides, the offset and the
aliases that it has in eager PyTorch.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.nodes import aten, example
from polyfuse.core.capture.translate.state import State
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import ZERO, Index, Size, as_indices
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering.arithmetic import SIGNED_BITS
from polyfuse.core.lowering.registry import Unsupported
from polyfuse.core.lowering.tensor import Tensor

# `as_strided` and its kin, each with the position of its `size` argument, which `stride` and
# `storage_offset` follow.
_STRIDED: dict[Any, int] = {
    aten.as_strided.default: 1,
    aten.as_strided_copy.default: 1,
    aten.as_strided_scatter.default: 2,
}


def _explicit_offset(node: Node) -> Any:
    given = node.args[_STRIDED[node.target] + 2 :]
    return given[0] if given else node.kwargs.get("storage_offset")


def _counts_from_storage(node: Node) -> bool:
    """A wider type's elements lie at multiples of their size from the start of the storage."""
    if node.target is aten.view.dtype:
        return bool(example(node).itemsize > example(node.all_input_nodes[0]).itemsize)
    return _explicit_offset(node) is not None


def _parts(node: Node) -> list[Node]:
    """The node, or for one with several results, the nodes that pick them."""
    return [user for user in node.users if user.target is operator.getitem] or [node]


def _is_returned(node: Node) -> bool:
    """Whether the graph returns the node, or a view of it."""
    users = (part for user in node.users for part in _parts(user))
    return any(x.op == "output" or (nodes.viewed(x) is node and _is_returned(x)) for x in users)


def _bits(value: Value) -> Value:
    if not value.dtype.is_float:
        return value
    wide = value.to(value.dtype.arithmetic)
    return wide.bitcast(SIGNED_BITS[wide.dtype])


class AliasKeeper:
    def __init__(self, state: State) -> None:
        self._state, self._graph = state, state.graph
        self._memories: dict[Node, Buffer] = {}
        self._taken: set[Buffer] = set()
        self._mutated: set[Buffer] = set()
        self.foreign: set[Buffer] = set()  # results of fallbacks, which may be views of inputs

    def addressed(self, placeholder: Node, buffer: Buffer) -> Buffer:
        """The input's buffer, with a run-time offset if the graph counts from its storage's start.

        Dynamo does not guard a tensor's storage offset.
        """
        graph = placeholder.graph
        for target in (*_STRIDED, aten.view.dtype):
            for node in graph.find_nodes(op="call_function", target=target):
                if _counts_from_storage(node) and nodes.storage_owner(node.args[0]) is placeholder:
                    return replace(buffer, offset=Size(self._graph.name("offset"), 0, 0).index)
        return buffer

    def note_mutations(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            for written in nodes.written_arguments(node):
                tensor = self._state.values.get(nodes.storage_owner(written))
                if isinstance(tensor, Tensor):
                    self._mutated.add(tensor.buffer.root)

    def settle(self, node: Node, position: int, tensor: Tensor) -> Tensor:
        """A lowering's result, copied if it is a view of an input that will be overwritten."""
        root = tensor.buffer.root
        if root not in self._mutated and not (self._mutated and root in self.foreign):
            return tensor
        source = node.args[0] if node.args else None
        if isinstance(source, Node):
            if nodes.share_memory(nodes.example_leaves(node)[position], example(source)):
                return tensor
        return Tensor.of(self._graph.copy(tensor))

    def expose(self, item: Any) -> Any:
        """A node's value with eager's strides and aliasing, for a caller or an eager operator."""
        if not isinstance(item, Node):
            return item
        value = self._state.values[item]
        if not isinstance(value, Tensor):
            return self._graph.operand(value)
        owner = nodes.storage_owner(item)
        if not isinstance(self._state.values[owner], Tensor):
            return self._graph.as_buffer(value)  # An eager step has already made this view.
        if self._has_unknown_offset(item) and value.buffer in self.foreign:
            return value.buffer
        memory = self._memory(owner)
        if owner is item:
            return memory
        spec = self._state.spec(example(item))
        assert spec is not None
        offset = self._offset(item, owner, memory)
        return memory.view(
            self._graph.name(item.name), spec.shape, spec.strides, offset, spec.dtype
        )

    def _memory(self, owner: Node) -> Buffer:
        """A buffer that holds the owner as eager lays it out, and that holds no other owner."""
        if owner in self._memories:
            return self._memories[owner]
        tensor: Tensor = self._state.values[owner]
        spec = self._state.spec(example(owner))
        assert spec is not None
        buffer = tensor.buffer
        if owner.op == "call_function" or buffer.role is not Role.INPUT:
            layout = tensor.layout()
            usable = (
                layout is not None
                and buffer.role is not Role.INPUT
                and buffer.root not in self._taken
                and self._graph.has_layout(tensor, spec.strides)
                and layout[1] == self._start(owner)
                and buffer.root.span == Buffer("", spec.dtype, spec.shape, spec.strides).span
            )
            if usable or (buffer.role is Role.RESULT and buffer.device is not None):
                buffer = self._graph.as_buffer(tensor, spec.strides)
            else:
                buffer = self._laid_out(tensor, spec.strides, self._start(owner), owner.name)
        self._taken.add(buffer.root)
        self._memories[owner] = buffer
        return buffer

    def needs_eager_view(self, node: Node) -> bool:
        return any(self._has_unknown_offset(part) and _is_returned(part) for part in _parts(node))

    def _has_unknown_offset(self, node: Node) -> bool:
        """Whether the node is a view whose offset depends on data."""
        value = example(node)
        if not nodes.is_plain_tensor(value) or isinstance(value.storage_offset(), int):
            return False
        owner = nodes.storage_owner(node)
        return owner is not node and self._distance(node, owner) is None

    def _distance(self, node: Node, owner: Node) -> Index | None:
        """How many bytes past its owner a view starts."""
        view, base = example(node), example(owner)
        past = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
        return self._state.sizes.find(past)

    def _start(self, node: Node) -> Index:
        start = self._state.sizes.find(example(node).storage_offset())
        return ZERO if start is None else start

    def _laid_out(self, tensor: Tensor, strides: tuple[Index, ...], at: Index, name: str) -> Buffer:
        """A copy in new memory with these strides and this offset."""
        buffer = Buffer(self._graph.name(name), tensor.dtype, tensor.shape, strides)
        if at != 0:
            memory = self._graph.empty([buffer.span + at], tensor.dtype, [1])
            buffer = memory.view(buffer.name, tensor.shape, strides, at)
        self._write(buffer, tensor)
        return buffer

    def _write(self, buffer: Buffer, tensor: Tensor, before: Buffer | None = None) -> None:
        """Store `tensor` into a buffer. `before` is a copy of what the buffer held.

        Where several elements share an address, a write through one of them is in `tensor` beside
        the others' old values. So only the values that differ from the old one are stored.
        """
        mode = "last" if buffer.may_overlap else "set"
        with self._graph.nest(buffer.shape) as nest:
            value, changed = self._graph.convert(tensor.load(nest.at), buffer.dtype), None
            if before is not None and buffer.may_overlap:
                changed = _bits(value).ne(_bits(Tensor.of(before).load(nest.at)))
            nest.store(buffer, nest.at, value, changed, mode)

    def _offset(self, node: Node, owner: Node, memory: Buffer) -> Index:
        """Where a view starts in the owner's memory, in the view's own elements."""
        view, base = example(node), example(owner)
        source = node
        while source is not owner:
            if source.target in _STRIDED and _explicit_offset(source) is not None:
                return self._start(node)
            source = nodes.viewed(source)
        if (distance := self._distance(node, owner)) is None:
            raise Unsupported("its storage offset is not known")
        return (memory.offset * int(base.itemsize) + distance) // int(view.itemsize)

    def lower(self, node: Node) -> Tensor | None:
        """Lower the node if it observes memory layout."""
        if self.needs_eager_view(node):
            raise Unsupported("it gives the caller a view whose offset depends on the data")
        if node.target is aten.copy_.default:
            return self._copy_into(node)
        if node.target in _STRIDED:
            return self._as_strided(node)
        if node.target is aten.view.dtype:
            if example(node).itemsize != example(node.args[0]).itemsize:
                self._state.require_native(node)
                return Tensor.of(self.expose_view(node))
        return None

    def expose_view(self, node: Node) -> Buffer:
        owner, spec = nodes.storage_owner(node), self._graph.result
        memory = self._memory(owner)
        offset = self._offset(node, owner, memory)
        return memory.view(self._graph.name(), spec.shape, spec.strides, offset, spec.dtype)

    def _copy_into(self, node: Node) -> Tensor:
        self._state.require_native(node)
        target, source = (self._state.values[argument] for argument in node.args[:2])
        if not isinstance(source, Tensor) or source.buffer.device is not None:
            raise Unsupported("the source is on the host")
        buffer = self.expose(node.args[0])
        if source.buffer.root is buffer.root:
            source = Tensor.of(self._graph.copy(source))
        self._write(buffer, source)
        return target if target.buffer.root is buffer.root else Tensor.of(buffer)

    def _as_strided(self, node: Node) -> Tensor:
        self._state.require_native(node)
        values, first = self._state.values, _STRIDED[node.target]
        given = (node.args[first : first + 2], _explicit_offset(node))
        (shape, strides), offset = self._state.resolved(given)
        base = self.expose(node.args[0])
        start = base.offset if offset is None else ZERO + offset
        window = base.view(self._graph.name(), as_indices(shape), as_indices(strides), start)
        # The executable checks a view of an input against the real storage.
        if base.role is not Role.INPUT or first == 2:
            room = base.root.span - window.span
            if room.hint < 0:
                raise Unsupported("it reaches outside the tensor")
            self._graph.require_size(room, RuntimeError, "as_strided reaches outside the tensor")
        if first == 1:
            view = node.target is aten.as_strided.default
            return Tensor.of(window if view else self._graph.copy(Tensor.of(window)))
        root = base.root
        whole = root.view(self._graph.name(), [root.span - root.offset], [1], root.offset)
        if offset is not None and root.role is Role.INPUT:
            whole = root.view(whole.name, [root.span], [1])
        copy = self._graph.copy(Tensor.of(whole), [1])
        part = copy.view(window.name, window.shape, window.strides, start - whole.offset)
        self._write(part, values[node.args[1]], before=window)
        name = self._graph.name()
        return Tensor.of(copy.view(name, base.shape, base.strides, base.offset - whole.offset))
