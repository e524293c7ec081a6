"""Writes the IR's text, which docs/ir.md describes and `parser.parse` reads back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import torch

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.index import Index, Size, row_major
from polyfuse.core.ir.kernel import ACCUMULATIONS, Kernel, Loop, Store, indices
from polyfuse.core.ir.kernel_printer import NestWriter, number_text
from polyfuse.core.ir.program import Call, Host, Program
from polyfuse.core.ir.scalar import Load, Origin
from polyfuse.core.ir.spelling import COMBINER_NAMES, FORMAT_VERSION, WORDS, named_combiner
from polyfuse.core.ir.tokens import is_name

__all__ = ["FORMAT_VERSION", "to_text"]


def to_text(item: Program | Kernel, origins: bool = True) -> str:
    """The text of a program or a kernel. Equal IR gives equal text, in any process."""
    document = _Document(origins)
    writer = _ProgramWriter(document)
    lines = writer.lone_kernel(item) if isinstance(item, Kernel) else writer.program("main", item)
    origin_lines = [
        f"origin {n} {' '.join(map(json.dumps, (x.operator, x.module, x.line)))}"
        for x, n in document.origins.items()
    ]
    return "\n".join([f"version {FORMAT_VERSION}", *origin_lines, *document.lines, *lines, ""])


def _identifier(name: str) -> str:
    return name if is_name(name) else re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)


class _Names:
    """Hands out identifiers that are like the names asked for, each only once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._repeats = dict.fromkeys(reserved, 0)

    def claim(self, wanted: str) -> str:
        name = stem = _identifier(wanted)
        while name in self._repeats:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._repeats[name] = 0
        return name


class _Document:
    """The definitions that come before the main program."""

    def __init__(self, shows_origins: bool) -> None:
        self.shows_origins = shows_origins
        self.lines: list[str] = []
        self.origins: dict[Origin, int] = {}
        self.combiners: dict[Combiner | tuple[str, ...], str] = {}
        self.programs: dict[Program, str] = {}
        self.names = _Names([*COMBINER_NAMES, "main"])


class _ProgramWriter:
    def __init__(self, document: _Document) -> None:
        self.document = document
        self.lines: list[str] = []
        self.buffers: dict[Buffer, str] = {}
        self.sizes: dict[str, Size] = {}
        self.names = _Names([*WORDS, "none"])

    def buffer(self, buffer: Buffer) -> str:
        """The name of a buffer, which is declared now if this is its first use."""
        if buffer not in self.buffers:
            if buffer.base is None:
                self.lines.append(f"  {buffer.role.value} {self._declared(buffer)}")
            else:
                base = self.buffer(buffer.base)
                self.lines.append(f"  view {self._declared(buffer)} of {base}")
        return self.buffers[buffer]

    def origin(self, origin: Origin | None) -> str:
        if origin is None or not self.document.shows_origins:
            return ""
        numbers = self.document.origins
        return f"  @{numbers.setdefault(origin, len(numbers) + 1)}"

    def combiner(self, combiner: Combiner) -> str:
        known = self.document.combiners
        if combiner not in known:
            named = named_combiner(combiner.name, combiner.dtypes)
            known[combiner] = combiner.name if named is combiner else self._defined(combiner, named)
        return known[combiner]

    def _defined(self, combiner: Combiner, named: Combiner | None) -> str:
        header, *body = definition = NestWriter(self, ()).combiner(combiner)
        if named is not None and NestWriter(self, ()).combiner(named) == definition:
            return combiner.name
        known, key = self.document.combiners, (combiner.name, *definition)
        if key not in known:
            known[key] = self.document.names.claim(combiner.name)
            self.document.lines += [f"combiner {known[key]}{header}", *body]
        return known[key]

    def program(self, name: str, program: Program) -> list[str]:
        inputs = ", ".join([self._input(x) for x in program.inputs])
        self.lines.append(f"program {name}({inputs}):")
        for step in program.steps:
            if isinstance(step, Kernel):
                lines = self._kernel("kernel", step)
            else:
                lines = [f"  {self._call(step)}"]
                lines += self._kernel("or kernel", step.definition) if step.definition else []
            self.lines += lines
        outputs = self._arguments(program.outputs)
        return [*self._size_lines(), *self.lines, f"  return {outputs}".rstrip()]

    def _kernel(self, word: str, kernel: Kernel) -> list[str]:
        header = f"  {word} {_identifier(kernel.name)}{_settings(kernel)}:"
        return [header, *self._nests(kernel, "    ")]

    def lone_kernel(self, kernel: Kernel) -> list[str]:
        first: dict[Buffer, Load | Store] = {}
        for access in kernel.accesses:
            if access.buffer.role is not Role.LOCAL:
                first.setdefault(access.buffer.root, access)
        made = [
            root
            for root, access in first.items()
            if isinstance(access, Store) and access.mode not in ACCUMULATIONS
            if root.role is not Role.INPUT
        ]
        given = [root for root in first if root not in made]
        inputs, outputs = [self._declared(x) for x in given], [self._declared(x) for x in made]
        body = self._nests(kernel, "  ")
        evident = {part for x in given for part in (*x.shape, *x.strides, x.offset)}
        inputs += [name for name, size in sorted(self.sizes.items()) if size.index not in evident]
        inputs += dict.fromkeys(f"${argument.name}" for argument in kernel.arguments)
        signature = f"({', '.join(inputs)})" + (f" -> ({', '.join(outputs)})" if outputs else "")
        header = f"kernel {_identifier(kernel.name)}{signature}{_settings(kernel)}:"
        return [*self._size_lines(), header, *self.lines, *body]

    def _size_lines(self) -> list[str]:
        return [
            f"size {name} {'signed' if size.low is None else f'>= {size.low}'} hint {size.hint}"
            for name, size in sorted(self.sizes.items())
        ]

    def _note_sizes(self, index: Index) -> None:
        self.sizes.update({s.name: s for s in index.symbols if isinstance(s, Size)})

    def _index(self, index: Index) -> str:
        self._note_sizes(index)
        return str(index)

    def _declared(self, buffer: Buffer) -> str:
        name = self.buffers[buffer] = self.names.claim(buffer.name)
        text = f"{name}: {buffer.dtype}[{', '.join(map(self._index, buffer.shape))}]"
        if buffer.strides != row_major(buffer.shape):
            text += f" strides [{', '.join(map(self._index, buffer.strides))}]"
        if buffer.offset != 0:
            text += f" offset {self._index(buffer.offset)}"
        if buffer.device is not None and buffer.base is None:
            text += f" on {json.dumps(buffer.device)}"
        return text

    def _input(self, item: Buffer | Index | Host | None) -> str:
        if isinstance(item, Buffer):
            return self._declared(item)
        return self._index(item) if isinstance(item, Index) else self._argument(item)

    def _nests(self, kernel: Kernel, indent: str) -> list[str]:
        taken: set[str] = set()
        for statement in kernel.statements():
            parts = statement.index if isinstance(statement, (Load, Store)) else indices(statement)
            for index in parts:
                if index.terms:
                    self._note_sizes(index)
                    taken.update(symbol.name for symbol in index.symbols)
            if isinstance(statement, Loop):
                taken.update(axis.name for axis in statement.axes)
        return [
            line for nest in kernel.nests for line in NestWriter(self, taken).nest(nest, indent)
        ]

    def _call(self, call: Call) -> str:
        given = [self._argument(value) for value in call.args]
        for key, value in call.kwargs:
            given.append(f"{key if is_name(key) else json.dumps(key)}={self._argument(value)}")
        text = f"call {call.kind.value} {json.dumps(call.op)}({', '.join(given)})"
        if call.results:
            text += f" -> ({self._arguments(call.results)})"
        if call.sizes:
            defined = [f"{self._index(s.index)} = {of}({n}, {d})" for s, n, of, d in call.sizes]
            text += f" defines({', '.join(defined)})"
        if call.mutates:
            text += f" mutates({self._arguments(call.mutates)})"
        if call.ordered:
            text += " ordered"
        if call.reason:
            text += f" because {json.dumps(call.reason)}"
        return text + self.origin(call.origin)

    def _arguments(self, items: Iterable[Any]) -> str:
        return ", ".join([self._argument(item) for item in items])

    def _argument(self, item: Any) -> str:
        match item:
            case Buffer():
                return self.buffer(item)
            case Index():
                return f"index({self._index(item)})"
            case Size():
                return f"size {self._index(item.index)}"
            case Host():
                return f"${item.name}"
            case Program():
                return f"program({self._subprogram(item)})"
            case tuple():
                return f"({self._arguments(item)})"
        return _literal(item)

    def _subprogram(self, program: Program) -> str:
        document = self.document
        if program not in document.programs:
            name = document.programs[program] = document.names.claim("branch")
            lines = _ProgramWriter(document).program(name, program)
            document.lines += lines
        return document.programs[program]


def _settings(kernel: Kernel) -> str:
    return " narrow" * kernel.narrow + f" aligned {kernel.alignment}" * (kernel.alignment != 1)


def _literal(item: Any) -> str:
    match item:
        case None:
            return "none"
        case bool() | int() | float():
            return number_text(item)
        case complex():
            return f"complex({number_text(item.real)}, {number_text(item.imag)})"
        case str():
            return json.dumps(item)
        case torch.device():
            return f"device({json.dumps(str(item))})"
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(item)
    raise InvalidIR(f"a {type(item).__name__} cannot be an argument of a call or an output")
