"""Finding how weights are packed: which terms share a stored element, and which bits each takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    Const,
    Copier,
    Index,
    Load,
    NestBuilder,
    Op,
    Value,
    access,
    needed_for,
)
from polyfuse.targets.cuda.matmuls.form import Side

_COUNTS = 8, 4, 2
_STRIDES = 1, 8, 16, 32, 64, 128
# Triton gives a thread this many neighbouring terms, if they come from bytes and if they do not.
_TERMS_OF_BYTES, _TERMS_OF_WORDS = 8, 4


@dataclass(frozen=True)
class Packing:
    """Each stored element holds `count` terms that are `stride` apart in the depth.

    `joined` of them go side by side into one `tl.dot`. A sum takes its terms in any order, so the
    others are not interleaved, and get dots of their own.
    """

    count: int = 1
    stride: int = 1
    joined: int = 1

    @property
    def period(self) -> int:
        return self.count * self.stride

    def position(self, element: Index, field: Index | int) -> Index:
        """Where in the depth a term of an element lies."""
        return element // self.stride * self.period + element % self.stride + field * self.stride


def packing_of(side: Side) -> Packing:
    if side.is_plain or len(side.depth) > 1 or not side.loads or side.loads[0].dtype.is_float:
        return Packing()
    length = side.depth[0].extent
    for count in _COUNTS:
        for stride in (*_STRIDES, max((length.static or 0) // count, 1)):
            packing = Packing(count, stride)
            if access.divisor(length) % packing.period == 0 and _shares_a_load(side, packing):
                most = _TERMS_OF_BYTES if side.loads[0].dtype.bits == 8 else _TERMS_OF_WORDS
                return Packing(count, stride, min(count, most) if stride == 1 else 1)
    return Packing()


def _shares_a_load(side: Side, packing: Packing) -> bool:
    (depth,), stored = side.depth, side.loads[0].buffer
    element = Axis("element", depth.extent // packing.count)
    builder = NestBuilder([])
    found: set[Load] = set()
    # Each dot may read its own part of one matrix.
    own = {load for load in side.loads if load.buffer is stored}
    parts = sum(not own.isdisjoint(needed_for([value], side.body)) for value in {*side.values})
    for field in range(packing.count):
        copier = Copier(builder, {depth: packing.position(element.index, field)})
        copier.copy(needed_for(own, side.body))
        copies = (copier.value(load) for load in own)
        found.update(load for load in copies if isinstance(load, Load))
        if len(found) > parts:
            return False
    return True


@dataclass(frozen=True)
class BitField:
    """The number in `width` bits of a loaded integer, from bit `low` up."""

    load: Load
    low: int
    width: int
    is_signed: bool

    @staticmethod
    def of(value: Value) -> BitField | None:
        if (traced := _trace(value)) is None or (low := traced[1][0]) is None:
            return None
        load, bits = traced
        width = next((n for n, bit in enumerate(bits) if bit != low + n), len(bits))
        if all(bit is None for bit in bits[width:]):
            return BitField(load, low, width, width == len(bits) and not value.dtype.is_unsigned)
        extends_sign = all(bit == bits[width - 1] for bit in bits[width:])
        is_signed = extends_sign and not value.dtype.is_unsigned
        return BitField(load, low, width, True) if is_signed else None


_Bits = Sequence[int | None]  # for each bit of a value, the bit of the load that it is; None for 0


def _trace(value: Value) -> tuple[Load, _Bits] | None:
    if not value.dtype.is_integer:
        return None
    if isinstance(value, Load):
        return value, range(value.dtype.bits)
    if not isinstance(value, Op):
        return None
    first, last = value.args[0], value.args[-1]
    if value.op == "and" and isinstance(first, Const):
        first, last = last, first
    if (traced := _trace(first)) is None:
        return None
    load, bits = traced
    size, fill = value.dtype.bits, None if first.dtype.is_unsigned else bits[-1]
    if value.op == "cast":
        return load, [*bits, *[fill] * size][:size]
    if not isinstance(last, Const):
        return None
    op, number = value.op, int(last.value)
    if op in ("div", "rem") and fill is None and number > 0 and number.bit_count() == 1:
        op, number = ("shr", number.bit_length() - 1) if op == "div" else ("and", number - 1)
    if op == "and":
        return load, [bit if number >> n & 1 else None for n, bit in enumerate(bits)]
    if op == "shr" and 0 <= number < size:
        return load, [*bits[number:], *[fill] * number]
    if op == "shl" and 0 <= number < size:
        return load, [*[None] * number, *bits][:size]
    return None
