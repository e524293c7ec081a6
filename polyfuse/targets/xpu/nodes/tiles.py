"""Tiles of operands in local memory, and their products, on the matrix units or on vectors.

As on Intel's matrix units, each work-item owns one line of one operand, and sums its products with
eight lines of the other, which it shares with its subgroup.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    DType,
    Index,
    Load,
    Loop,
    Statement,
    Value,
    access,
    needed_for,
    product,
    unravel,
)
from polyfuse.targets.xpu.arithmetic import memory_type
from polyfuse.targets.xpu.layout import Space, Vectors
from polyfuse.targets.xpu.module import I32, Id, Type
from polyfuse.targets.xpu.reductions import WorkGroup
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.vector_accesses import Array
from polyfuse.targets.xpu.walking import Walker

LINES = 8  # of the shared operand, in one product
_STEP_BYTES = 32  # of a line, in one product on the matrix units
_PADDING = 16  # bytes, which spread lines over the banks of local memory
_TERMS_AT_ONCE = 4  # on vectors
# The functions of cl_intel_subgroup_matrix_multiply_accumulate, and their mangled parameters for
# each size of subgroup.
_HALVES = {8: "Dv8_iS_Dv8_f", 16: "Dv8_sDv8_iDv8_f"}
_FUNCTIONS = {
    DType.BF16: ("intel_sub_group_bf16_bf16_matrix_mad_k16", _HALVES),
    DType.F16: ("intel_sub_group_f16_f16_matrix_mad_k16", _HALVES),
    DType.I8: ("intel_sub_group_i8_i8_matrix_mad_k32", {8: "Dv8_iS_S_", 16: "Dv8_sDv8_iS0_"}),
}


def on_matrix_units(dtype: DType) -> bool:
    return dtype in _FUNCTIONS


def padded_depth(depth: float, dtype: DType) -> int:
    """In whole steps of a product."""
    step = _STEP_BYTES // dtype.itemsize
    return -(-int(depth) // step) * step


def bytes_of(lines: int, depth: int, dtype: DType) -> int:
    """The most that a tile takes."""
    return lines * (depth * dtype.itemsize + _PADDING) + 64


@dataclass(frozen=True)
class Operand:
    """A matrix whose elements `body` computes. Its `lines` are multiplied along their `depth`."""

    value: Value
    body: Sequence[Statement]
    lines: Sequence[Axis]
    depth: Sequence[Axis]

    @staticmethod
    def of(nest: Loop, value: Value, lines: Sequence[Axis], depth: Sequence[Axis]) -> Operand:
        return Operand(value, needed_for([value], nest.statements()), lines, depth)

    @property
    def largest_load(self) -> Load | None:
        loads = (x for x in self.body if isinstance(x, Load))
        return max(loads, key=lambda x: x.buffer.span.hint, default=None)

    @property
    def is_along_lines(self) -> bool:
        """Whether neighbouring lines, rather than terms, are neighbours in memory."""
        if (load := self.largest_load) is None or not self.lines:
            return False
        return access.contiguous_axis(load, [self.lines[-1], self.depth[-1]]) is self.lines[-1]

    @property
    def width(self) -> int:
        """Of vectors that read 16 bytes at once, if any can."""
        load = self.largest_load
        return 16 if load is not None and load.dtype.itemsize == 1 else 8


def places_of(axes: Sequence[Axis], position: Index) -> dict[Axis, Index]:
    return dict(zip(axes, unravel(position, [axis.extent for axis in axes]), strict=True))


def slack(axes: Sequence[Axis], position: Index) -> Index:
    """How far a row-major position is from the last."""
    return product(axis.extent for axis in axes) - 1 - position


def element(statements: Statements, operand: Operand, point: Point, dtype: DType) -> Id:
    """The operand at the point's lanes, or 0 for those that are not real."""
    arithmetic, lanes = statements.arithmetic, point.lanes
    function, type = arithmetic.function, memory_type(dtype, lanes.width)

    def computed() -> Id:
        statements.run(operand.body, point.guarded(None))
        value = statements.value(operand.value)
        if operand.value.dtype is not dtype:
            value = arithmetic.cast(value, operand.value.dtype, dtype)
        return function.splat(arithmetic.or_zero(lanes.tail, value), lanes.width)

    return function.or_zero(lanes.guard, type, computed)


class Tile:
    """`lines` by `depth` elements. `units` is the subgroup size of the matrix units, or else 0.

    A work-item's own line is contiguous. In a `shared` tile, what a work-item takes of a block of
    lines for one product is.
    """

    def __init__(
        self, statements: Statements, dtype: DType, lines: int, depth: int, units: int, shared: bool
    ) -> None:
        self.statements, self.dtype, self.lines, self.depth = statements, dtype, lines, depth
        self.units, self._is_shared = units * on_matrix_units(dtype), shared
        self._pitch = depth + _PADDING // dtype.itemsize * (not shared)
        pointer = statements.index.function.local_array(memory_type(dtype), lines * self._pitch)
        self._array, self._walker = Array(pointer, dtype, alignment=64), Walker(statements.index)

    @property
    def piece(self) -> int:
        """The terms of each shared line that one work-item gives to a product."""
        return _STEP_BYTES // self.dtype.itemsize // self.units if self.units else 1

    def address(self, line: Index, term: Index) -> Index:
        if not self._is_shared:
            return line * self._pitch + term
        block, piece = min(self.lines, LINES), self.piece
        start = line // block * block * self.depth + term // piece * block * piece
        return start + line % block * piece + term % piece

    def fill(
        self,
        group: WorkGroup,
        operand: Operand,
        corner: Sequence[Index],
        counts: Callable[[Point], Id] | None = None,
    ) -> None:
        """With the operand from a line and a term on. It is 0 past its ends, or unless `counts`."""
        line, term = Axis("%line", self.lines), Axis("%term", self.depth)
        axes = (term, line) if operand.is_along_lines else (line, term)
        width = math.gcd(operand.width, axes[1].extent.constant)
        sides = (operand.lines, corner[0] + line.index), (operand.depth, corner[1] + term.index)

        def visit(point: Point) -> None:
            slacks = (slack(*side).substitute(point.spread) for side in sides)
            inside = Point(self._walker.where(point.lanes, *slacks), point.spread)
            inside = inside.moved(places_of(*sides[0]) | places_of(*sides[1]))
            value = element(self.statements, operand, inside, self.dtype)
            value = self.statements.arithmetic.or_zero(counts and counts(inside), value)
            self.store(line.index, term.index, value, point)

        self._walker.box(Space(axes, Vectors(width)), group.item, group.size, visit)

    def store(self, line: Index, term: Index, value: Id, point: Point) -> None:
        address = self.address(line, term).substitute(point.spread)
        self.statements.accesses.store(self._array, address, value, point.lanes)

    def vector(self, line: Index, term: Index, width: int, type: Type | None = None) -> Id:
        """So many elements that start there, or so many words of another type."""
        accesses, function = self.statements.accesses, self.statements.index.function
        if type is None:
            lanes, lane = self._walker.lanes(width)
            return accesses.load(self._array, self.address(line, term) + lane, lanes)
        pointer = accesses.pointer(self._array, self.address(line, term))
        return function.read(function.pointing(pointer, type.times(width)), _PADDING)


class Sums:
    """A work-item's sums for `blocks` blocks of shared lines, by `lines` lines of its own."""

    def __init__(
        self, statements: Statements, group: WorkGroup, dtype: DType, blocks: int, lines: int = 1
    ) -> None:
        self._index, self._arithmetic, self._dtype = statements.index, statements.arithmetic, dtype
        function, type = self._index.function, memory_type(dtype, LINES)
        self._function, self._lane = function, group.lane
        self._sums = [[function.variable("sum", type) for _ in range(lines)] for _ in range(blocks)]
        self.update(lambda total: self._arithmetic.like(total, 0))

    def get(self, block: int, line: int = 0) -> Id:
        return self._function.read(self._sums[block][line])

    def update(self, change: Callable[[Id], Id]) -> None:
        for variable in (variable for row in self._sums for variable in row):
            self._function.write(variable, change(self._function.read(variable)))

    def multiply(self, shared: Tile, first: Index, own: Tile, lines: Sequence[Index]) -> None:
        """Add the products of the shared lines from `first` on with these lines of `own`."""
        terms = _STEP_BYTES // shared.dtype.itemsize if shared.units else _TERMS_AT_ONCE
        add = self._on_matrix_units if shared.units else self._on_vectors
        with self._index.count(0, shared.depth // terms, rolled=True) as step:
            add(shared, first, own, lines, step * terms)

    def _on_matrix_units(
        self, shared: Tile, first: Index, own: Tile, lines: Sequence[Index], term: Index
    ) -> None:
        function, (name, parameters) = self._function, _FUNCTIONS[shared.dtype]
        name = f"_Z{len(name)}{name}{parameters[shared.units]}"
        word = Type("int", 8 * _STEP_BYTES // shared.units)
        columns = [own.vector(line, term, _STEP_BYTES // I32.bytes, I32) for line in lines]
        for block, row in enumerate(self._sums):
            pieces = term + self._lane * shared.piece
            rows = shared.vector(first + block * LINES, pieces, LINES, word)
            for column, total in zip(columns, row, strict=True):
                added = function.call(name, total.type, rows, column, function.read(total))
                function.write(total, added)

    def _on_vectors(
        self, shared: Tile, first: Index, own: Tile, lines: Sequence[Index], term: Index
    ) -> None:
        function, arithmetic, dtype = self._function, self._arithmetic, self._dtype

        def wide(value: Id) -> Id:
            return value if own.dtype is dtype else arithmetic.cast(value, own.dtype, dtype)

        columns = [wide(own.vector(line, term, _TERMS_AT_ONCE)) for line in lines]
        for at in range(_TERMS_AT_ONCE):
            for block, row in enumerate(self._sums):
                rows = wide(shared.vector(first + block * LINES, term + at, LINES))
                for column, total in zip(columns, row, strict=True):
                    factors = rows, function.lane(column, at)
                    added = arithmetic.multiply_add(dtype, *factors, function.read(total))
                    function.write(total, added)
