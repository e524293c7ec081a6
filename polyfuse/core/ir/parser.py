"""Reads the IR's text, which docs/ir.md describes. The result may be invalid: verify it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.expression_parser import Expressions
from polyfuse.core.ir.index import ZERO, Index, Size, row_major
from polyfuse.core.ir.kernel import Kernel, Loop
from polyfuse.core.ir.kernel_parser import Definitions, NestReader
from polyfuse.core.ir.migration import OLD_VERSIONS, migrated
from polyfuse.core.ir.program import Call, CallKind, Host, Program, Step
from polyfuse.core.ir.scalar import Origin
from polyfuse.core.ir.spelling import FORMAT_VERSION, WORDS
from polyfuse.core.ir.tokens import Line, outline

_DECLARED = {role.value: role for role in (Role.TEMPORARY, Role.RESULT, Role.LOCAL)}
_CALL_KINDS = {kind.value: kind for kind in CallKind}
_TORCH_LITERALS = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format))
}


def parse(text: str) -> Program:
    """The last program or kernel in `text`. Raises `InvalidIR` with the line and the column."""
    definitions, last = Definitions(), None
    programs: dict[str, Program] = {}
    for line in outline(text):
        word = line.take()
        if word in ("program", "kernel"):
            name = line.name() if line.peek() != "(" else "main"
            reader = _ProgramReader(definitions, programs)
            try:
                last = reader.program(line) if word == "program" else reader.lone_kernel(name, line)
            except (RecursionError, OverflowError):
                line.fail(f"an index in this {word} is too deeply nested or too large", 0)
            programs[name] = last
        elif word == "combiner":
            combiner = NestReader(definitions, {}).combiner(line)
            definitions.combiners[combiner.name] = combiner
        else:
            _define(word, line, definitions)
    if last is None:
        raise InvalidIR("line 1, column 1: the text holds no program and no kernel")
    return last


def _define(word: str, line: Line, definitions: Definitions) -> None:
    if word == "version":
        if (version := line.integer()) not in (*OLD_VERSIONS, FORMAT_VERSION):
            line.fail(f"this Polyfuse reads IR up to version {FORMAT_VERSION}, not {version}", 1)
    elif word == "size":
        name = line.name()
        low = line.integer() if line.accept(">=") else None if line.accept("signed") else 0
        size = Size(name, low, line.integer()) if line.accept("hint") else Size(name, low)
        definitions.sizes[name] = size
    elif word == "origin":
        number, fields = str(line.integer()), [line.string()]
        while line.peek() and len(fields) < 3:
            fields.append(line.string())
        definitions.origins[number] = Origin(*fields)
    else:
        line.at = 0
        line.expected("version, size, origin, combiner, program or kernel")
    line.finish()


class _ProgramReader:
    def __init__(self, definitions: Definitions, programs: dict[str, Program]) -> None:
        self.definitions, self.programs = definitions, programs
        self.buffers: dict[str, Buffer] = {}

    def lone_kernel(self, name: str, line: Line) -> Program:
        inputs = line.enclosed("()", lambda: self._input(line))
        outputs = []
        if line.accept("->"):
            outputs = line.enclosed("()", lambda: self._buffer(line, Role.TEMPORARY))
        return Program(tuple(inputs), (self._kernel(name, line),), tuple(outputs))

    def program(self, header: Line) -> Program:
        inputs = header.enclosed("()", lambda: self._input(header))
        steps: list[Step] = []
        outputs = None
        for line in header.open_block():
            if outputs is not None:
                line.fail("nothing may follow `return`")
            if line.accept("kernel"):
                steps.append(self._kernel(line.name(), line))
            elif line.accept("call"):
                steps.append(self._call(line))
            elif line.accept("or"):
                line.expect("kernel")
                if not steps or not isinstance(call := steps.pop(), Call):
                    line.fail("`or kernel` must follow the call that it defines", 0)
                steps.append(replace(call, definition=self._kernel(line.name(), line)))
            elif line.accept("return"):
                outputs = self._outputs(line)
            else:
                self._declaration(line, "kernel, call, return")
        return Program(tuple(inputs), tuple(steps), outputs or ())

    def _outputs(self, line: Line) -> tuple[Any, ...]:
        outputs = line.items(lambda: self._argument(line), "")
        line.finish()
        return tuple(outputs)

    def _reader(self, line: Line) -> Expressions:
        return Expressions(line, self.definitions.sizes, {}, self.buffers, [], declares=True)

    def _input(self, line: Line) -> Buffer | Index | Host | None:
        if line.peek(1) == ":":
            return self._buffer(line, Role.INPUT)
        if line.accept("none"):
            return None
        return Host(line.name()) if line.accept("$") else self._reader(line).index()

    def _declaration(self, line: Line, alternatives: str) -> None:
        if line.peek() not in (*_DECLARED, "view"):
            line.expected(f"{alternatives}, {', '.join(_DECLARED)} or view")
        self._buffer(line, _DECLARED.get(line.take()))
        line.finish()

    def _buffer(self, line: Line, role: Role | None) -> Buffer:
        """A declaration; with no role, of a view."""
        reader, name = self._reader(line), line.name()
        if name in self.buffers:
            line.fail(f"there is already a buffer {name!r}", line.at - 1)
        line.expect(":")
        dtype = reader.dtype()
        shape = tuple(line.enclosed("[]", reader.index))
        strides = row_major(shape)
        if line.accept("strides"):
            strides = tuple(line.enclosed("[]", reader.index))
            if len(strides) != len(shape):
                line.fail(f"{name} needs {len(shape)} strides, not {len(strides)}", line.at - 1)
        offset = reader.index() if line.accept("offset") else ZERO
        if role is None:
            line.expect("of")
            buffer = reader.buffer().view(name, shape, strides, offset, dtype)
        else:
            device = line.string() if line.accept("on") else None
            buffer = Buffer(name, dtype, shape, strides, role, offset, None, device)
        self.buffers[name] = buffer
        return buffer

    def _kernel(self, name: str, header: Line) -> Kernel:
        narrow = header.accept("narrow")
        alignment = header.integer() if header.accept("aligned") else 1
        nests: list[Loop] = []
        for line in header.open_block():
            if line.peek() == "parallel":
                nests.append(migrated(NestReader(self.definitions, self.buffers).loop(line)))
            else:
                self._declaration(line, "parallel")
        return Kernel(name, tuple(nests), narrow, alignment)

    def _call(self, line: Line) -> Call:
        origin, reader = self.definitions.origin_of(line), self._reader(line)
        if line.peek() not in _CALL_KINDS:
            line.expected(f"a kind of call ({', '.join(_CALL_KINDS)})")
        kind, op = _CALL_KINDS[line.take()], line.string()
        given = line.enclosed("()", lambda: self._keyed_argument(line))
        results = line.enclosed("()", lambda: self._result(line)) if line.accept("->") else []
        sizes = line.enclosed("()", lambda: self._defined(line)) if line.accept("defines") else []
        mutates = line.enclosed("()", reader.buffer) if line.accept("mutates") else []
        ordered = line.accept("ordered")
        reason = line.string() if line.accept("because") else ""
        line.finish()
        args = tuple(value for key, value in given if key is None)
        kwargs = tuple((key, value) for key, value in given if key is not None)
        effects = tuple(results), tuple(sizes), tuple(mutates)
        return Call(op, kind, args, kwargs, *effects, ordered, reason, origin)

    def _size(self, line: Line) -> Size:
        name = line.name()
        return self.definitions.sizes.setdefault(name, Size(name))

    def _result(self, line: Line) -> Buffer | Size | Host | None:
        if line.accept("none"):
            return None
        if line.accept("$"):
            return Host(line.name())
        if line.peek() == "size" and line.peek(1) not in (",", ")"):
            line.take()
            return self._size(line)
        return self._reader(line).buffer()

    def _defined(self, line: Line) -> tuple[Size, int, str, int]:
        """`n = size(result, dimension)`, or the same with `stride`."""
        size = self._size(line)
        line.expect("=")
        at, what, numbers = line.at, line.name(), line.enclosed("()", line.integer)
        if what not in ("size", "stride") or len(numbers) != 2:
            line.fail("expected size(result, dimension) or stride(result, dimension)", at)
        return size, numbers[0], what, numbers[1]

    def _keyed_argument(self, line: Line) -> tuple[str | None, Any]:
        key = None
        if line.peek(1) == "=":
            key = line.string() if line.peek().startswith('"') else line.name()
            line.take()
        return key, self._argument(line)

    def _argument(self, line: Line) -> Any:
        word = line.peek()
        if word == "(":
            with line.nested():
                return tuple(line.enclosed("()", lambda: self._argument(line)))
        if word.startswith('"'):
            return line.string()
        if line.accept("$"):
            return Host(line.name())
        if line.accept("none"):
            return None
        if word == "-" or line.at_number() or word in WORDS:
            return _number(line)
        if word == "torch" and line.peek(1) == ".":
            line.at += 2
            if line.peek() not in _TORCH_LITERALS:
                line.expected("a dtype, a layout or a memory format")
            return _TORCH_LITERALS[line.take()]
        return self._constructed(line) if line.peek(1) == "(" else self._reader(line).buffer()

    def _constructed(self, line: Line) -> Any:
        at, word = line.at, line.name()
        line.expect("(")
        made: Any
        if word == "index":
            made = self._reader(line).index()
        elif word == "complex":
            real = _number(line)
            line.expect(",")
            made = complex(real, _number(line))
        elif word == "device":
            made = _device(line)
        elif word == "program":
            if (made := self.programs.get(line.name())) is None:
                line.fail("no program of this name comes earlier in the text", line.at - 1)
        else:
            line.fail("expected index(...), complex(...), device(...) or program(...)", at)
        line.expect(")")
        return made


def _number(line: Line) -> Any:
    negative = line.accept("-")
    number = WORDS[line.take()] if line.peek() in WORDS else line.number_literal()
    return -number if negative else number


def _device(line: Line) -> torch.device:
    name = line.string()
    try:
        return torch.device(name)
    except (RuntimeError, ValueError):
        line.fail(f"torch has no device {name!r}", line.at - 1)
