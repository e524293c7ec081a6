"""Straight-line statements, run for the lanes of one work-item."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    holds_all,
    nonnegative,
    value_range,
)
from polyfuse.targets.xpu.arithmetic import value_type
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.vector_accesses import Array, Lanes, Runs, VectorAccesses


@dataclass(frozen=True)
class Point:
    """Where statements run. `spread` gives axes as expressions, such as those of the `lanes`."""

    lanes: Lanes = field(default_factory=Lanes)
    spread: Mapping[Axis, Index] = field(default_factory=dict)

    def guarded(self, guard: Id | None) -> Point:
        return replace(self, lanes=replace(self.lanes, guard=guard))

    def moved(self, places: Mapping[Axis, Index]) -> Point:
        """With more axes, which are given in terms of the others."""
        more = {axis: place.substitute(self.spread) for axis, place in places.items()}
        return Point(self.lanes, {**self.spread, **more})


Accumulate = Callable[[Reduce | Scan, list[Id], Point], None]


def unrounded(value: Value) -> Value | None:
    """If this rounds a small whole number to a half and widens it again, that number."""
    match value:
        case Op("cast", (Op("cast", (whole,)) as half,)) if half.dtype.is_half:
            numbers = value_range(whole) if whole.dtype is value.dtype else None
            if numbers is not None and holds_all(half.dtype, numbers):
                return whole
    return None


def _integer_and_offset(value: Value) -> tuple[Value, float] | None:
    """If this adds a whole number to a small unsigned one in f32, as for a zero point, the two."""
    match value:
        case Op("add" | "sub" as op, (term, Const(offset)), DType.F32):
            exact = unrounded(term)
            match term if exact is None else exact:
                case Op("cast", (integer,)) if integer.dtype.is_integer:
                    low, high = value_range(integer) or (-1, 0)
                    if low >= 0 and high + abs(offset) < 1 << 22 and offset % 1 == 0:
                        return integer, offset if op == "add" else -offset
    return None


def is_harmless(load: Load) -> bool:
    """Whether it has a mask, but would stay in its buffer without one."""
    if load.mask is None:
        return False
    return nonnegative(load.address) and nonnegative(load.buffer.numel - 1 - load.address)


class Statements:
    """`values` holds what each statement gave when it last ran.

    `redirect` may send an access to another array and address than its own. `registers` has a
    variable for any buffer whose element at this point is kept in one.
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
        self.registers: Mapping[Buffer, Id] = {}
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
        body = list(body)
        together = self._neighbours(body, point)
        for statement in body:
            origin = getattr(statement, "origin", None)
            if origin is not None and origin != self._origin:
                self._origin = origin
                self.index.function.comment(origin)
            if statement in together:
                self._access_together(statement, *together[statement], point)
            elif isinstance(statement, Value):
                self.values[statement] = self._compute(statement, point)
            elif isinstance(statement, Indirect):
                self.index.values[statement] = self.clamped(statement.value, statement.extent - 1)
            elif isinstance(statement, Store) and statement.buffer in self.registers:
                self._keep(statement, point.lanes.guard)
            elif isinstance(statement, Store):
                array, address, mask = self._reach(statement, point)
                value = self.value(statement.value)
                self.accesses.store(array, address, value, point.lanes, mask, statement.mode)
            else:
                assert isinstance(statement, (Reduce, Scan)) and accumulate is not None
                accumulate(statement, [self.value(value) for value in statement.values], point)

    def _neighbours(
        self, body: Sequence[Statement], point: Point
    ) -> dict[Statement, tuple[Runs, list[Load | Store]]]:
        """The accesses that share runs of memory, each with all that do. Their order is free."""
        by_buffer: dict[Buffer, list[Load | Store]] = defaultdict(list)
        for x in body:
            if isinstance(x, (Load, Store)) and x.buffer in self.arrays:
                by_buffer[x.buffer].append(x)
        found: dict[Statement, tuple[Runs, list[Load | Store]]] = {}
        for buffer, accesses in by_buffer.items():
            is_read_only = self.arrays[buffer].constant_length is not None
            groups: dict[object, list[Load | Store]] = defaultdict(list)
            for x in accesses:
                is_plain = is_read_only if isinstance(x, Load) else x.mode == "set"
                is_direct = not any(isinstance(s, Indirect) for s in x.address.symbols)
                if is_plain and is_direct and x.mask is None and x not in self.redirect:
                    groups[x.address.terms].append(x)
            for group in groups.values():
                if len(group) > 1 and (is_read_only or len(group) == len(accesses)):
                    addresses = [x.address.substitute(point.spread) for x in group]
                    if runs := Runs.of(self.accesses, self.arrays[buffer], addresses, point.lanes):
                        found.update(dict.fromkeys(group, (runs, group)))
        return found

    def _access_together(
        self, access: Statement, runs: Runs, group: Sequence[Load | Store], point: Point
    ) -> None:
        function, arithmetic = self.index.function, self.arithmetic

        def places(x: Load | Store) -> list[Index]:
            return self.accesses.places(x.address.substitute(point.spread), point.lanes) or []

        if isinstance(access, Load):
            stored = runs.read(places(access), point.lanes.guard)
            self.values[access] = arithmetic.from_memory(stored, access.dtype)
        elif access is group[-1]:
            elements = {}
            for store in (x for x in group if isinstance(x, Store)):
                value = arithmetic.to_memory(self.value(store.value))
                elements.update({x: function.lane(value, n) for n, x in enumerate(places(store))})
            with function.when(point.lanes.guard):
                runs.write(elements)

    def _compute(self, value: Value, point: Point) -> Id:
        if (exact := unrounded(value)) is not None:
            return self.value(exact)
        if not self.arithmetic.is_cpu and (found := _integer_and_offset(value)) is not None:
            return self.arithmetic.small_to_float(self.value(found[0]), found[1])
        if isinstance(value, Op):
            return self.arithmetic.operation(value, [self.value(arg) for arg in value.args])
        if isinstance(value, Load) and value.buffer in self.registers:
            kept = self.index.function.read(self.registers[value.buffer])
            return self.arithmetic.from_memory(self._or_zero(value.mask, kept), value.dtype)
        if isinstance(value, Load):
            array, address, mask = self._reach(value, point)
            return self.accesses.load(array, address, point.lanes, mask, is_harmless(value))
        assert isinstance(value, (IndexValue, IndexTest))
        index = value.index.substitute(point.spread)
        if isinstance(value, IndexValue):
            return self.arithmetic.resize(self.index(index), value_type(value.dtype))
        return self.index.test(index, point.lanes.width)

    def _keep(self, store: Store, guard: Id | None) -> None:
        function, variable = self.index.function, self.registers[store.buffer]
        value = self.arithmetic.to_memory(self.value(store.value))
        if store.mode == "add":
            term = self.arithmetic.or_zero(guard, self._or_zero(store.mask, value))
            value = self.arithmetic.apply("add", store.buffer.dtype, function.read(variable), term)
        function.write(variable, value)

    def _or_zero(self, mask: Value | None, value: Id) -> Id:
        return self.arithmetic.or_zero(None if mask is None else self.value(mask), value)

    def _reach(self, access: Load | Store, point: Point) -> tuple[Array, Index, Id | None]:
        array, address = self.redirect.get(access) or (self.arrays[access.buffer], access.address)
        mask = None if access.mask is None else self.value(access.mask)
        return array, address.substitute(point.spread), mask

    def clamped(self, integer: Value, highest: Index) -> Id:
        """As an index from 0 to `highest`."""
        arithmetic = self.arithmetic
        dtype = max(integer.dtype, self.index.dtype, key=lambda dtype: dtype.bits)
        value, last = (
            arithmetic.resize(part, value_type(dtype))
            for part in (self.value(integer), self.index(highest))
        )
        value = arithmetic.apply("min", dtype, value, last)
        value = arithmetic.apply("max", dtype, value, arithmetic.like(value, 0))
        return arithmetic.resize(value, self.index.type)
