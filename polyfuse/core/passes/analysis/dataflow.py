"""What each step of a program needs and provides, and replacing buffers throughout one."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, make_axes, rewrite
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.program import Call, Host, Program, Step, leaves, map_leaves
from polyfuse.core.ir.scalar import Load, Value, load


def numbers_in(items: Iterable[Any]) -> set[Hashable]:
    """The sizes and host values that these operands mention."""
    found: set[Hashable] = set()
    for item in items:
        if isinstance(item, Host):
            found.add(item)
        elif isinstance(item, Index):
            found |= item.symbols
        elif isinstance(item, Buffer):
            found |= item.sizes
    return found


def numbers_used(step: Step) -> set[Hashable]:
    if isinstance(step, Call):
        return numbers_in((*step.operands, *step.buffers))
    hosts = [Host(argument.name) for argument in step.arguments]
    return numbers_in((*hosts, *step.buffers)) | set(step.sizes)


def numbers_defined(step: Step) -> list[Hashable]:
    if isinstance(step, Kernel):
        return []
    named = [result for result in step.results if isinstance(result, (Size, Host))]
    return [*named, *(entry[0] for entry in step.sizes)]


class Usage:
    """The positions of the steps that touch each root, and that write it, in order.

    `held` are the roots whose memory something outside the program's control may see: inputs, and
    whatever meets a call that may keep it. `called` are those that a call or a node
    needs in memory, laid out as they are.
    """

    def __init__(self, program: Program) -> None:
        self.touches: dict[Buffer, list[int]] = defaultdict(list)
        self.writes: dict[Buffer, list[int]] = defaultdict(list)
        self.held = {item for item in program.inputs if isinstance(item, Buffer)}
        self.viewed = {x.base for x in leaves(program.outputs) if isinstance(x, Buffer) and x.base}
        self.called: set[Buffer] = set()
        for position, step in enumerate(program.steps):
            roots = dict.fromkeys(buffer.root for buffer in step.buffers)
            for root in roots:
                self.touches[root].append(position)
            for root in step.writes:
                self.writes[root].append(position)
            self.viewed.update(buffer.base for buffer in step.buffers if buffer.base is not None)
            if isinstance(step, Call):
                self.called.update(roots)
                if step.may_keep_operands:
                    self.held.update(roots)
            else:
                self.called.update(
                    x.buffer.root for nest in step.nests if nest.nodes for x in direct_loads(nest)
                )
        changes = sorted({p for b, at in self.writes.items() if b.role is Role.INPUT for p in at})
        for root in self.held:
            if root.role is Role.RESULT:  # It may be a view of an input, and change with it.
                self.writes[root] += [p for p in changes if p > self.writes[root][0]]

    def is_clobbered(self, kernel: Kernel, start: int, end: int) -> bool:
        """Whether a step between these two writes something that the kernel reads."""
        writes = (self.writes[root] for root in kernel.reads)
        return any(bisect.bisect_right(at, start) < bisect.bisect_left(at, end) for at in writes)


class BufferSwap(Copier):
    """Copies statements with each buffer replaced by `swap(buffer)`, at the same index."""

    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], swap: Callable[[Buffer], Buffer]
    ) -> None:
        super().__init__(builder, symbols)
        self.swap = swap

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return load(self.swap(old.buffer), index, mask)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        self.builder.store(self.swap(old.buffer), index, value, mask, old.mode)


def swap_buffers(kernel: Kernel, swap: Callable[[Buffer], Buffer]) -> Kernel:
    if all(swap(buffer) is buffer for buffer in kernel.buffers):
        return kernel
    return replace(kernel, nests=tuple([rewrite(nest, BufferSwap, swap) for nest in kernel.nests]))


class Merges:
    """Roots that are to share one piece of memory, starting at the same address."""

    def __init__(self) -> None:
        self._into: dict[Buffer, Buffer] = {}
        self._views: dict[tuple[Buffer, Buffer], Buffer] = {}

    def find(self, root: Buffer) -> Buffer:
        path = []
        while root in self._into:
            path.append(root)
            root = self._into[root]
        self._into.update(dict.fromkeys(path, root))
        return root

    def merge(self, root: Buffer, into: Buffer) -> None:
        assert root.role is Role.TEMPORARY, "only the program's own memory can be moved"
        self._into[root] = into

    def moved(self, buffer: Buffer) -> Buffer:
        home = self.find(buffer.root)
        if home is buffer.root:
            return buffer
        if (buffer, home) not in self._views:
            offset = buffer.offset + home.offset
            view = home.view(buffer.name, buffer.shape, buffer.strides, offset, buffer.dtype)
            self._views[buffer, home] = view
        return self._views[buffer, home]

    def apply(self, program: Program) -> Program:
        return _swap_everywhere(program, self.moved) if self._into else program


def with_role(program: Program, roots: Iterable[Buffer], role: Role) -> Program:
    """The program, with these roots and their views given another role."""
    replacements = {root: replace(root, role=role) for root in roots}

    def swap(buffer: Buffer) -> Buffer:
        if buffer not in replacements and buffer.root in replacements:
            replacements[buffer] = replace(buffer, role=role, base=replacements[buffer.root])
        return replacements.get(buffer, buffer)

    return _swap_everywhere(program, swap) if replacements else program


def _swap_everywhere(program: Program, swap: Callable[[Buffer], Buffer]) -> Program:
    def swapped(items: Any) -> Any:
        return map_leaves(items, lambda item: swap(item) if isinstance(item, Buffer) else item)

    def in_call(call: Call) -> Call:
        call = replace(call, args=swapped(call.args), kwargs=swapped(call.kwargs))
        definition = call.definition and swap_buffers(call.definition, swap)
        return replace(call, mutates=swapped(call.mutates), definition=definition)

    steps = [swap_buffers(s, swap) if isinstance(s, Kernel) else in_call(s) for s in program.steps]
    inputs, outputs = swapped((program.inputs, program.outputs))
    return replace(program, inputs=inputs, steps=tuple(steps), outputs=outputs)


def defining_store(kernel: Kernel) -> Store | None:
    """The only store of an unchecked, one-nest kernel, if it sets each element of a root once."""
    stores = [access for access in kernel.accesses if isinstance(access, Store)]
    if len(kernel.nests) != 1 or kernel.checks or len(stores) != 1:
        return None
    store, buffer = stores[0], stores[0].buffer
    if store.mask is not None or store.mode != "set" or buffer.base is not None:
        return None
    in_order = store.index == make_axes("i", buffer.shape)[1]
    return store if in_order and kernel.nests[0].extent == buffer.numel else None
