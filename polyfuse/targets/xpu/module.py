"""A typed builder of SPIR-V modules. It gives the binary, and a listing that `spirv-as` takes."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from polyfuse.sdk import Names, plain
from polyfuse.targets.xpu import grammar
from polyfuse.targets.xpu.grammar import Capability, Storage


@dataclass(frozen=True)
class Type:
    """A scalar or, if `width` is above 1, a vector. Integers have no sign: operations do."""

    kind: Literal["void", "bool", "int", "float"]
    bits: int = 0
    width: int = 1

    def times(self, width: int) -> Type:
        return self if width == self.width else replace(self, width=width)

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.width

    def __str__(self) -> str:
        scalar = f"{self.kind[0]}{self.bits}" if self.bits else self.kind
        return scalar if self.width == 1 else f"{scalar}x{self.width}"


VOID, BOOL = Type("void"), Type("bool")
I8, I32, I64 = (Type("int", bits) for bits in (8, 32, 64))

_NEEDS = {
    ("int", 8): Capability.Int8,
    ("int", 16): Capability.Int16,
    ("float", 16): Capability.Float16,
    ("float", 64): Capability.Float64,
}


@dataclass(eq=False, slots=True)
class Id:
    """A result. With a `storage` class, it points to a `type`. A constant knows its `value`."""

    number: int
    type: Type = VOID
    storage: Storage | None = None
    name: str = ""
    value: float | None = None

    @property
    def width(self) -> int:
        return self.type.width

    def __str__(self) -> str:
        return f"%{self.name or self.number}"


@dataclass(frozen=True)
class _Number:
    """The literal of a constant."""

    text: str
    data: bytes

    def __str__(self) -> str:
        return self.text


Operand = Id | int | str | _Number


@dataclass(frozen=True, slots=True)
class Instruction:
    """`depth` indents the listing. With no `op`, this is only the comment `operands[0]`."""

    op: str
    operands: Sequence[Operand] = ()
    result: Id | None = None
    type: Id | None = None
    depth: int = 0

    def encode(self) -> bytes:
        if not self.op:
            return b""
        parts = [part for part in (self.type, self.result) if part is not None]
        data = b"".join(map(_encoded, (*parts, *self.operands)))
        return struct.pack("<HH", grammar.OPCODES[self.op], 1 + len(data) // 4) + data

    def __str__(self) -> str:
        margin = "  " * self.depth
        if not self.op:
            return f"{margin}; {plain(self.operands[0])}"
        parts = self.operands if self.type is None else (self.type, *self.operands)
        defined = "" if self.result is None else f"{self.result} = "
        return margin + defined + " ".join([f"Op{self.op}", *map(_spelt, parts)])


def _encoded(operand: Operand) -> bytes:
    if isinstance(operand, Id):
        return operand.number.to_bytes(4, "little")
    if isinstance(operand, int):
        return operand.to_bytes(4, "little")
    data = operand.encode() + b"\0" if isinstance(operand, str) else operand.data
    return data + bytes(-len(data) % 4)


def _spelt(operand: Operand) -> str:
    if isinstance(operand, IntEnum):
        return operand.name
    return f'"{operand}"' if isinstance(operand, str) else str(operand)


def _literal(type: Type, value: float) -> _Number:
    if type.kind == "int":
        word = int(value) % (1 << type.bits)
        return _Number(str(word), word.to_bytes(type.bytes, "little"))
    data = struct.pack("<f" if type.bits == 32 else "<d", value)
    if math.isfinite(value):
        return _Number(f"{value:.{9 if type.bits == 32 else 17}g}", data)
    # The assembler spells infinities and NaN as numbers just past the largest exponent.
    sign, fraction = "-" * (data[-1] >> 7), ".8" * math.isnan(value)
    return _Number(f"{sign}0x1{fraction}p+{128 if type.bits == 32 else 1024}", data)


class Module:
    """The sections of a module. Types and constants are declared once, when first asked for."""

    def __init__(self) -> None:
        self.capabilities = {Capability.Addresses, Capability.Kernel, Capability.Int64}
        self.comments: list[str] = []
        self.entry: list[Instruction] = []
        self.debug: list[Instruction] = []
        self.decorations: list[Instruction] = []
        self.globals: list[Instruction] = []
        self.code: list[Instruction] = []
        self._bound = 1
        self._names = Names()
        self._declared: dict[Hashable, Id] = {}
        self.opencl = self.fresh(name="opencl")

    def fresh(self, type: Type = VOID, storage: Storage | None = None, name: str = "") -> Id:
        self._bound += 1
        return Id(self._bound - 1, type, storage, name and self._names.fresh(name))

    def type(self, type: Type, storage: Storage | None = None) -> Id:
        """The declaration of `type`, or of a pointer to it."""
        if (known := self._declared.get((type, storage))) is not None:
            return known
        if storage is not None:
            declared = self.pointer(self.type(type), storage)
        elif type.width > 1:
            if type.width > 4:
                self.capabilities.add(Capability.Vector16)
            declared = self.declare(str(type), "TypeVector", self.type(type.times(1)), type.width)
        else:
            if (need := _NEEDS.get((type.kind, type.bits))) is not None:
                self.capabilities.add(need)
            operands = {"int": (type.bits, 0), "float": (type.bits,)}.get(type.kind, ())
            declared = self.declare(str(type), f"Type{type.kind.title()}", *operands)
        self._declared[type, storage] = declared
        return declared

    def pointer(self, pointee: Id, storage: Storage) -> Id:
        return self.declare(f"{storage.name}_{pointee.name}", "TypePointer", storage, pointee)

    def array(self, element: Type, length: int) -> Id:
        parts = self.type(element), self.constant(I32, length)
        return self.declare(f"{element}_array{length}", "TypeArray", *parts)

    def constant(self, type: Type, value: float) -> Id:
        """`value`, in every lane."""
        name = f"{type}_{value:.6g}".replace("-", "m") if isinstance(value, float) else ""
        name = name or f"{type}_{value}".replace("-", "m")
        if type.width > 1:
            lanes = [self.constant(type.times(1), value)] * type.width
            made = self.declare(name, "ConstantComposite", *lanes, type=type)
        elif type.kind == "bool":
            made = self.declare(name, f"Constant{bool(value)}", type=type)
        else:
            made = self.declare(name, "Constant", _literal(type, value), type=type)
        made.value = value
        return made

    def iota(self, type: Type) -> Id:
        lanes = [self.constant(type.times(1), lane) for lane in range(type.width)]
        return self.declare(f"{type}_iota", "ConstantComposite", *lanes, type=type)

    def undefined(self, type: Type) -> Id:
        return self.declare(f"{type}_undefined", "Undef", type=type)

    def declare(self, name: str, op: str, *operands: Operand, type: Type | None = None) -> Id:
        key = op, type, operands
        if (known := self._declared.get(key)) is None:
            type_id = None if type is None else self.type(type)
            known = self._declared[key] = self.fresh(type or VOID, name=name)
            self.globals.append(Instruction(op, operands, known, type_id))
        return known

    def decorate(self, target: Id, *operands: Operand) -> None:
        self.decorations.append(Instruction("Decorate", (target, *operands)))

    def _instructions(self) -> Iterator[Instruction]:
        yield from (Instruction("", [comment]) for comment in self.comments)
        capabilities = sorted(self.capabilities)
        yield from (Instruction("Capability", [capability]) for capability in capabilities)
        extensions = filter(None, map(grammar.EXTENSIONS.get, capabilities))
        yield from (Instruction("Extension", [extension]) for extension in extensions)
        yield Instruction("ExtInstImport", ["OpenCL.std"], self.opencl)
        yield Instruction("MemoryModel", [grammar.PHYSICAL_64, grammar.OPENCL_MEMORY])
        for section in (self.entry, self.debug, self.decorations, self.globals, self.code):
            yield from section

    def binary(self) -> bytes:
        header = struct.pack("<5I", grammar.MAGIC, grammar.VERSION, 0, self._bound, 0)
        return header + b"".join(instruction.encode() for instruction in self._instructions())

    def listing(self) -> str:
        return "".join(f"{instruction}\n" for instruction in self._instructions())
