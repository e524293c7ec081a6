"""Straight-line statements, run for the lanes of one work-item."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from polyfuse.sdk import (
    Argument,
    Axis,
    Buffer,
    Const,
    DType,
    Index,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Reduce,
    Scan,
    Statement,
    Store,
    Value,
)
from polyfuse.targets.xpu.arithmetic import value_type
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.vector_accesses import Array, Lanes, VectorAccesses


@dataclass(frozen=True)
class Point:
    """Where statements run. `spread` gives the axis that the `lanes` lie along, in their terms."""

    lanes: Lanes = field(default_factory=Lanes)
    spread: Mapping[Axis, Index] = field(default_factory=dict)

    def guarded(self, guard: Id | None) -> Point:
        return replace(self, lanes=replace(self.lanes, guard=guard))


Accumulate = Callable[[Reduce | Scan, list[Id], Point], None]


class Statements:
    """`values` holds what each statement gave when it last ran.

    `redirect` may send an access to another array and address than its own.
    """

    def __init__(
        self,
        accesses: VectorAccesses,
        arrays: Mapping[Buffer, Array],
        arguments: Mapping[tuple[str, DType], Id],
    ) -> None:
        self.accesses, self.index, self.arithmetic = accesses, accesses.index, accesses.arithmetic
        self.arrays, self._arguments = arrays, arguments
        self.values: dict[Value, Id] = {}
        self.redirect: dict[Load | Store, tuple[Array, Index]] = {}
        self._origin: Origin | None = None

    def value(self, value: Value) -> Id:
        if isinstance(value, Const):
            return self.arithmetic.constant(value)
        if isinstance(value, Argument):
            return self._arguments[value.name, value.dtype]
        return self.values[value]

    def run(
        self, body: Iterable[Statement], point: Point, accumulate: Accumulate | None = None
    ) -> None:
        for statement in body:
            origin = getattr(statement, "origin", None)
            if origin is not None and origin != self._origin:
                self._origin = origin
                self.index.function.comment(origin)
            if isinstance(statement, Value):
                self.values[statement] = self._compute(statement, point)
            elif isinstance(statement, Indirect):
                self.index.values[statement] = self._clamped(statement)
            elif isinstance(statement, Store):
                array, address, mask = self._reach(statement, point)
                value = self.value(statement.value)
                self.accesses.store(array, address, value, point.lanes, mask, statement.mode)
            else:
                assert isinstance(statement, (Reduce, Scan)) and accumulate is not None
                accumulate(statement, [self.value(value) for value in statement.values], point)

    def _compute(self, value: Value, point: Point) -> Id:
        if isinstance(value, Op):
            return self.arithmetic.operation(value, [self.value(arg) for arg in value.args])
        if isinstance(value, Load):
            array, address, mask = self._reach(value, point)
            return self.accesses.load(array, address, point.lanes, mask)
        assert isinstance(value, (IndexValue, IndexTest))
        index = value.index.substitute(point.spread)
        if isinstance(value, IndexValue):
            return self.arithmetic.resize(self.index(index), value_type(value.dtype))
        # Dividing keeps the sign, and drops the lane if the test changes only between vectors.
        coarse = index // point.lanes.width
        return self.index.less(-1, coarse if self.index.is_uniform(coarse) else index)

    def _reach(self, access: Load | Store, point: Point) -> tuple[Array, Index, Id | None]:
        array, address = self.redirect.get(access) or (self.arrays[access.buffer], access.address)
        mask = None if access.mask is None else self.value(access.mask)
        return array, address.substitute(point.spread), mask

    def _clamped(self, indirect: Indirect) -> Id:
        arithmetic = self.arithmetic
        dtype = max(indirect.value.dtype, self.index.dtype, key=lambda dtype: dtype.bits)
        value, last = (
            arithmetic.resize(part, value_type(dtype))
            for part in (self.value(indirect.value), self.index(indirect.extent - 1))
        )
        value = arithmetic.apply("min", dtype, value, last)
        value = arithmetic.apply("max", dtype, value, arithmetic.like(value, 0))
        return arithmetic.resize(value, self.index.type)
