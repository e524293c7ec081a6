"""Checks a program or a kernel against the IR's rules, which docs/ir.md lists."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.data_races import find_data_race
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.nest_verifier import verify_nest
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, Host, Program, leaves

_LITERALS = (bool, int, float, complex, str, type(None))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_LINES_SHOWN = 60


def verify_kernel(kernel: Kernel) -> None:
    """Raise `InvalidIR` unless the kernel is well formed and free of data races."""
    try:
        for buffer in (*kernel.buffers, *kernel.locals):
            _verify_layout(buffer)
        if kernel.alignment < 1 or kernel.alignment & (kernel.alignment - 1):
            raise InvalidIR(f"the alignment {kernel.alignment} is not a power of two")
        for nest in kernel.nests:
            verify_nest(nest)
        if (data_race := find_data_race(kernel)) is not None:
            raise InvalidIR(f"there is a data race: {data_race}")
    except InvalidIR as error:
        raise _in_kernel(kernel, error) from None


def verify(program: Program) -> None:
    """Raise `InvalidIR` unless each step is valid, and uses only what earlier ones provide."""
    state = _Provided()
    state.take_inputs(program.inputs)
    for step in program.steps:
        if isinstance(step, Kernel):
            verify_kernel(step)
        elif step.definition is not None:
            _verify_definition(step, step.definition)
        try:
            state.run_kernel(step) if isinstance(step, Kernel) else state.run_call(step)
        except InvalidIR as error:
            if isinstance(step, Kernel):
                raise _in_kernel(step, error) from None
            raise InvalidIR(f"in the call of {step.op}: {error}") from None
    try:
        state.use(leaves(program.outputs))
    except InvalidIR as error:
        raise InvalidIR(f"in the outputs: {error}") from None


def _verify_definition(call: Call, kernel: Kernel) -> None:
    verify_kernel(kernel)
    if set(kernel.writes) != set(call.writes) or not set(kernel.reads) <= set(call.reads):
        problem = f"it must write what {call.op} writes, and read nothing that the call does not"
        raise _in_kernel(kernel, InvalidIR(problem))


def _in_kernel(kernel: Kernel, error: InvalidIR) -> InvalidIR:
    lines = to_text(kernel, origins=False).splitlines()[1:]
    shown = lines[:_LINES_SHOWN] + ["..."] * (len(lines) > _LINES_SHOWN)
    return InvalidIR("\n  ".join([f"in kernel {kernel.name}: {error}", *shown]))


def _layout(buffer: Buffer) -> tuple[Index, ...]:
    return (*buffer.shape, *buffer.strides, buffer.offset)


def _verify_layout(buffer: Buffer) -> None:
    if len(buffer.shape) != len(buffer.strides):
        raise InvalidIR(f"{buffer} has {len(buffer.strides)} strides")
    if any(part.varies for part in _layout(buffer)):
        raise InvalidIR(f"the layout of {buffer} depends on a loop's axis")
    if any(extent.interval[1] < 0 for extent in buffer.shape):
        raise InvalidIR(f"{buffer} has a negative extent")
    if buffer.base is not None and buffer.base.base is not None:
        raise InvalidIR(f"the base of {buffer} is itself a view")


class _Provided:
    """The sizes, host values and buffers that exist at one point of a program."""

    def __init__(self) -> None:
        self.sizes: dict[str, Size] = {}
        self.hosts: set[str] = set()
        self.filled: set[Buffer] = set()
        self.laid_out: set[Buffer] = set()

    def take_inputs(self, inputs: Iterable[Buffer | Index | Host | None]) -> None:
        parts: list[Index] = []
        for item in inputs:
            if isinstance(item, Buffer):
                if item.role is not Role.INPUT or item.base is not None or item in self.filled:
                    raise InvalidIR(f"the input {item} is a view, a repeat, or has another role")
                _verify_layout(item)
                self.filled.add(item)
                parts += _layout(item)
            elif isinstance(item, Host):
                self.hosts.add(item.name)
            elif item is not None:
                parts.append(item)
        for part in parts:
            if isinstance(size := part.atom, Size):
                self.sizes.setdefault(size.name, size)

    def run_kernel(self, kernel: Kernel) -> None:
        self._need_sizes(kernel.sizes)
        for argument in kernel.arguments:
            if argument.name not in self.hosts and argument.name not in self.sizes:
                raise InvalidIR(f"the host value {argument.name} is not defined")
        self.use(kernel.buffers)
        for access in kernel.accesses:
            if isinstance(access, Store) and access.mode in ("set", "last", "any"):
                self.filled.add(access.buffer.root)
            else:
                self._need_contents(access.buffer)

    def run_call(self, call: Call) -> None:
        self.use(call.operands)
        for buffer in call.mutates:
            if not any(isinstance(x, Buffer) and x.root is buffer.root for x in call.operands):
                raise InvalidIR(f"it mutates {buffer}, which is not among its arguments")
        self.filled.update(buffer.root for buffer in call.mutates)
        for root in call.reads:
            self._need_contents(root)
        for size, position, what, dimension in call.sizes:
            result = call.results[position] if 0 <= position < len(call.results) else None
            if not isinstance(result, Buffer) or not 0 <= dimension < len(result.shape):
                raise InvalidIR(f"{size} is the {what} of a result or dimension that is not there")
            self.sizes.setdefault(size.name, size)
        for result in call.results:
            if isinstance(result, Buffer):
                if result.role is not Role.RESULT or result.root in self.filled:
                    raise InvalidIR(f"its result {result} must be a new buffer of the role result")
                self.filled.add(result.root)
            elif isinstance(result, Size):
                self.sizes.setdefault(result.name, result)
            elif result is not None:
                self.hosts.add(result.name)
        self.use(result for result in call.results if isinstance(result, Buffer))

    def use(self, items: Iterable[Any]) -> None:
        """Each of these arguments must exist by now."""
        for item in items:
            if isinstance(item, Buffer):
                self._need_memory(item)
            elif isinstance(item, Index):
                self._need_sizes(item.symbols)
            elif isinstance(item, Host):
                if item.name not in self.hosts:
                    raise InvalidIR(f"the host value {item.name} is not defined")
            elif isinstance(item, Program):
                verify(item)
            elif not isinstance(item, (*_LITERALS, *_TORCH_LITERALS)):
                raise InvalidIR(f"a {type(item).__name__} cannot be an argument")

    def _need_sizes(self, symbols: Iterable[Any]) -> None:
        for symbol in symbols:
            if symbol.name not in self.sizes:
                raise InvalidIR(f"the size {symbol} is not defined by an input or an earlier call")
            if self.sizes[symbol.name] is not symbol:
                raise InvalidIR(f"two different symbols are both named {symbol}")

    def _need_memory(self, buffer: Buffer) -> None:
        if buffer in self.laid_out:
            return
        root = buffer.root
        if root.role is Role.LOCAL:
            raise InvalidIR(f"the local array {root} is used outside its kernel")
        if root.role is not Role.TEMPORARY and root not in self.filled:
            raise InvalidIR(f"the {root.role.value} {root} is provided by no input or earlier call")
        _verify_layout(buffer)
        parts = (*_layout(buffer), *_layout(root))
        self._need_sizes(symbol for part in parts if part.terms for symbol in part.symbols)
        self.laid_out.add(buffer)

    def _need_contents(self, buffer: Buffer) -> None:
        if buffer.root not in self.filled and buffer.role is not Role.LOCAL and buffer.numel != 0:
            raise InvalidIR(f"{buffer} is read before anything writes it")
