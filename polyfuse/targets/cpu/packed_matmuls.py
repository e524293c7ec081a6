"""Matmuls whose operands are packed by generated code, so that each may have any body."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from polyfuse.sdk import (
    Axis,
    Compound,
    DType,
    Index,
    Indirect,
    Load,
    Loop,
    Matmul,
    Statement,
    Store,
    Value,
    access,
    needed_for,
    product,
)
from polyfuse.targets.cpu.collisions import ordered_stores
from polyfuse.targets.cpu.units import Unit, unit_for

TILE_DWORDS = 16  # the depth of one AMX instruction, and a cache line
_LONGEST_PERIOD = 8
_USUAL_BLOCK, _LONGEST_BLOCK = 128, 256  # terms that are written out together
_TYPICAL_STEP = 64


@dataclass(frozen=True)
class Operand:
    """One side of the matmul. Its *lines* are the rows of the left, or the columns of the right."""

    value: Value
    body: tuple[Statement, ...]
    stage: Loop
    batches: tuple[Axis, ...]
    axes: tuple[Axis, ...]

    @property
    def depth(self) -> Axis:
        return self.stage.axes[0]

    @cached_property
    def before_stage(self) -> tuple[Statement, ...]:
        """The start of the body, which does not change with the depth."""
        inside = set(self.stage.body)
        return tuple(statement for statement in self.body if statement not in inside)

    @property
    def lines(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def outer_axes(self) -> tuple[Axis, ...]:
        """Those that stay the same within a vector across the lines, as a convolution's taps do."""
        has_runs = self.axes and not self.along_depth and self.axes[-1].extent.hint >= TILE_DWORDS
        return self.axes[:-1] if has_runs else ()

    @property
    def is_plain(self) -> bool:
        return isinstance(self.value, Load) and self.value.mask is None

    @cached_property
    def main_load(self) -> Load | None:
        """The one that most of the operand's bytes come through."""
        loads = [s for s in self.body if isinstance(s, Load) and self.depth in s.address.symbols]
        return max(loads, key=lambda s: s.buffer.numel.hint * s.dtype.itemsize, default=None)

    @cached_property
    def along_depth(self) -> bool:
        """Whether vectors run along the depth, and not across the lines."""
        if self.main_load is None or not self.axes:
            return True
        down, across = (self.bytes_over(a, _TYPICAL_STEP) for a in (self.depth, self.axes[-1]))
        return across == 0 or down <= across

    def bytes_over(self, axis: Axis, steps: int) -> int:
        """How far the main load typically moves."""
        assert self.main_load is not None
        distance = access.distance(self.main_load.address, axis, _TYPICAL_STEP)
        return distance * self.main_load.dtype.itemsize * steps // _TYPICAL_STEP

    @cached_property
    def period(self) -> int:
        """How many terms come out of one stored element."""
        found = (
            _divisors(self.main_load.address, self.depth) if self.main_load is not None else set()
        )
        return min((n for n in found if n <= _LONGEST_PERIOD and n.bit_count() == 1), default=1)

    @property
    def packs_bytes(self) -> bool:
        return self.period > 1 and self.main_load is not None and self.main_load.dtype.bits == 8

    @cached_property
    def group(self) -> int | None:
        """How many terms share a scale, or the like."""
        addresses = (s.address for s in self.body if isinstance(s, Load))
        found = {n for address in addresses for n in _divisors(address, self.depth)}
        return min((n for n in found if n > _LONGEST_PERIOD), default=None)


def _divisors(address: Index, axis: Axis) -> set[int]:
    def divides(part: Compound) -> bool:
        return part.op in ("//", "%") and axis in part.left.symbols

    return {n for part in filter(divides, address.compounds()) if (n := part.right.static)}


@dataclass(frozen=True)
class TermOrder:
    """Which term goes where. A sum takes its terms in any order, so nothing need be interleaved.

    The depth is cut into blocks. In a block, each vector takes every `period`th term, so that it
    is one field of neighbouring stored elements. The terms of a dword are as far apart as can be.
    """

    block: int
    period: int
    lanes: int
    terms: int  # in a dword

    @property
    def dwords(self) -> int:
        """Those of a block."""
        return self.block // self.terms

    @property
    def is_natural(self) -> bool:
        return self.period == self.terms

    def term(self, dword: Index, place: int) -> Index:
        """The position in its block of the term at this place of a dword."""
        if self.is_natural:
            return dword * self.terms + place
        row, lane, apart = (
            dword // self.lanes,
            dword % self.lanes,
            max(self.period // self.terms, 1),
        )
        vector = (row // apart * self.terms + place) * apart + row % apart
        return (vector // self.period * self.lanes + lane) * self.period + vector % self.period


@dataclass(frozen=True)
class PackedMatmul:
    """A matmul as `multiply_packed` takes it.

    With a `group`, each row picks its right operand by that index, as a token picks an expert.
    The rows are then the last of that operand's batches.
    """

    matmul: Matmul
    unit: Unit
    left: Operand
    right: Operand
    group: Indirect | None

    @property
    def nest(self) -> Loop:
        return self.matmul.nest

    @property
    def stage(self) -> Loop:
        return self.matmul.stage

    @property
    def has_body(self) -> bool:
        return not (self.left.is_plain and self.right.is_plain)

    def order(self, lanes: int) -> TermOrder:
        """The order that suits the weights; the other operand follows it."""
        terms = self.unit.terms
        lead = self.left if self.right.is_plain and not self.left.is_plain else self.right
        period = lead.period if lead.along_depth and not lead.is_plain else terms
        if lead.along_depth and lead.packs_bytes and (terms, lanes) == (2, 16):
            # Two bytes to a lane make the keys of one lookup for both of its terms.
            period *= 2 if (lead.group or 0) % (2 * period * lanes) == 0 else 1
        block = math.lcm(period * lanes, TILE_DWORDS * terms)
        if (group := lead.group) is not None:
            whole = math.lcm(block, group)
            block = whole if whole <= _LONGEST_BLOCK else max(block, math.gcd(group, _USUAL_BLOCK))
        return TermOrder(block, period, lanes, terms)


def as_packed_matmul(nest: Loop, units: tuple[Unit, ...]) -> PackedMatmul | None:
    matmul = Matmul.of(nest)
    if matmul is None or not matmul.columns or len(matmul.stage.axes) != 1:
        return None
    unit, total = unit_for(matmul.left.dtype, units), matmul.dot.results[0].dtype
    if unit is None or total is not (DType.F32 if unit.term.is_float else DType.I32):
        return None
    statements = list(nest.statements())
    of_left, of_right = (tuple(needed_for([x], statements)) for x in (matmul.left, matmul.right))
    batches, rows = matmul.batches, matmul.rows
    if (group := matmul.group) is not None:
        batches, rows = batches[:-1], batches[-1:]
    left = Operand(matmul.left, of_left, matmul.stage, batches, rows)
    right = Operand(matmul.right, of_right, matmul.stage, matmul.batches, matmul.columns)
    written = {store.buffer.root for store in nest.accesses if isinstance(store, Store)}
    read = {s.buffer.root for s in (*left.body, *right.body) if isinstance(s, Load)}
    has_effects = any(isinstance(touch, Store) for touch in matmul.stage.accesses)
    if has_effects or written & read or ordered_stores(nest.accesses) or matmul.stage.extent == 0:
        return None
    return PackedMatmul(matmul, unit, left, right, group)
