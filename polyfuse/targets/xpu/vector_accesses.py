"""Loads, stores and atomics, each as wide as its address allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from polyfuse.sdk import Axis, DType, Index, access
from polyfuse.targets.xpu.grammar import Capability, Scope, Semantics
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.module import BOOL, I32, Id, Type

_INTEGER_ATOMICS = {"add": "AtomicIAdd", "min": "AtomicSMin", "max": "AtomicSMax"}
_UNROLLED_LANES = 4


@dataclass(frozen=True)
class Array:
    """VectorAccesses whose `pointer` is a multiple of `alignment` bytes.

    `constant_length` is given if nothing writes to it, so that any element of it may be read.
    """

    pointer: Id
    dtype: DType
    alignment: int = 1
    constant_length: Index | None = None


@dataclass(frozen=True)
class Lanes:
    """The iterations that a work-item runs at once: one, or one for each value of `axis`.

    They are real only if the scalar `guard` holds, and then only in the leading lanes of `tail`.
    """

    axis: Axis | None = None
    guard: Id | None = None
    tail: Id | None = None

    @property
    def width(self) -> int:
        return 1 if self.axis is None else self.axis.extent.constant


class VectorAccesses:
    def __init__(self, indexing: Indexing) -> None:
        self.index = indexing
        self.arithmetic, self.function = indexing.arithmetic, indexing.function

    def load(self, array: Array, address: Index, lanes: Lanes, mask: Id | None = None) -> Id:
        """The elements at `address`, with 0 where `mask` is false."""
        arithmetic = self.arithmetic
        uniform = self.index.is_uniform(address)
        type = array.pointer.type.times(1 if uniform else lanes.width)
        zero = self.function.module.constant(type, 0)
        varying = mask if mask is not None and mask.width > 1 else None
        active = arithmetic.both(varying, lanes.tail)
        wanted = arithmetic.both(lanes.guard, arithmetic.any(active if varying else mask))

        def read() -> Id:
            if uniform:
                return self._read(array, self.index(address))
            return self._read_vector(array, address, lanes, active)

        value = read() if wanted is None else self.function.choose(wanted, type, read, lambda: zero)
        return arithmetic.from_memory(arithmetic.select(varying, value, zero), array.dtype)

    def store(
        self,
        array: Array,
        address: Index,
        value: Id,
        lanes: Lanes,
        mask: Id | None = None,
        mode: str = "set",
    ) -> None:
        arithmetic = self.arithmetic
        varying = mask if mask is not None and mask.width > 1 else None
        active = arithmetic.both(varying, lanes.tail)
        wanted = arithmetic.both(lanes.guard, arithmetic.any(active if varying else mask))
        plain = mode in ("set", "any", "last")
        with self.function.when(wanted):
            value = arithmetic.to_memory(value)

            def write(at: Id, element: Id) -> None:
                pointer = self.function.offset(array.pointer, at)
                if plain:
                    self.function.write(pointer, element, array.dtype.itemsize)
                else:
                    self._accumulate(pointer, element, mode, array.dtype)

            def scatter() -> None:
                self._each_lane(lanes.width, self.index(address), value, active, write)

            line = self._line(address, lanes)
            if not plain or line is None or line[1] not in (1, -1):
                scatter()
            elif active is None:
                self._write_run(array, *line, lanes.width, value)
            else:
                whole = self.function.pure("All", BOOL, active)
                self.function.either(
                    whole, lambda: self._write_run(array, *line, lanes.width, value), scatter
                )

    def _line(self, address: Index, lanes: Lanes) -> tuple[Index, Index] | None:
        """The first lane's address and the distance between lanes, if they are evenly spaced."""
        if lanes.axis is None or (stride := address.stride(lanes.axis)) is None:
            return None
        first = address - stride * lanes.axis.index
        return (first, stride) if self.index.is_uniform(first) else None

    def _read(self, array: Array, at: Id) -> Id:
        return self.function.read(self.function.offset(array.pointer, at), array.dtype.itemsize)

    def _read_vector(self, array: Array, address: Index, lanes: Lanes, active: Id | None) -> Id:
        function, width = self.function, lanes.width
        line = self._line(address, lanes)

        def gather() -> Id:
            if line is not None and active is None:
                places = [self.index(line[0] + line[1] * lane) for lane in range(width)]
            else:
                at = self.index(address)
                # Some lane is active, so the array has a first element for the others to read.
                spare = function.lane(at, 0) if active is lanes.tail else self.index(0)
                at = self.arithmetic.select(active, at, spare)
                places = [function.lane(at, lane) for lane in range(width)]
            return function.vector([self._read(array, place) for place in places])

        if line is None:
            guess = self._likely_run(address, lanes, active)
        elif line[1] not in (1, -1):
            guess = None
        elif active is None:
            return self._read_run(array, *line, width)
        else:
            guess = self._may_read_run(array, *line, active), *line
        if guess is None:
            return gather()
        holds, first, stride = guess
        type = array.pointer.type.times(width)
        return function.choose(
            holds, type, lambda: self._read_run(array, first, stride, width), gather
        )

    def _likely_run(
        self, address: Index, lanes: Lanes, active: Id | None
    ) -> tuple[Id, Index, Index] | None:
        """A test for neighbouring addresses, which they are but for wrap-arounds and clamps."""
        assert lanes.axis is not None
        if (step := access.step(address, lanes.axis)) is None or abs(step) != 1:
            return None
        at = self.index(address)
        first = self.index.symbol(self.function.lane(at, 0))
        expected = self.index(first + lanes.axis.index * step)
        matches = self.arithmetic.both(self.arithmetic.apply("eq", DType.I64, at, expected), active)
        assert matches is not None
        return self.function.pure("All", BOOL, matches), first, ZERO + step

    def _may_read_run(self, array: Array, first: Index, stride: Index, active: Id) -> Id:
        if array.constant_length is None:
            return self.function.pure("All", BOOL, active)
        low = first if stride == 1 else first - (active.width - 1)
        fits = self.index.less(low, array.constant_length - (active.width - 1))
        return self.arithmetic.instruction("LogicalAnd", self.index.less(-1, low), fits)

    def _run(self, array: Array, first: Index, stride: Index, width: int) -> tuple[Id, int]:
        """A pointer to the vector of neighbouring elements, and its alignment."""
        low, size = first if stride == 1 else first - (width - 1), array.dtype.itemsize
        pointer = self.function.offset(array.pointer, self.index(low))
        alignment = math.gcd(array.alignment, access.divisor(low) * size, width * size)
        return self.function.pointing(pointer, pointer.type.times(width)), max(alignment, size)

    def _directed(self, value: Id, stride: Index) -> Id:
        if stride == 1 or value.width == 1:
            return value
        return self.function.shuffle(value, value, range(value.width)[::-1])

    def _read_run(self, array: Array, first: Index, stride: Index, width: int) -> Id:
        return self._directed(self.function.read(*self._run(array, first, stride, width)), stride)

    def _write_run(self, array: Array, first: Index, stride: Index, width: int, value: Id) -> None:
        pointer, alignment = self._run(array, first, stride, width)
        self.function.write(pointer, self._directed(value, stride), alignment)

    def _each_lane(
        self, width: int, at: Id, value: Id, active: Id | None, write: Callable[[Id, Id], None]
    ) -> None:
        function = self.function
        flags = None if active is None else self.arithmetic.cast(active, DType.BOOL, DType.I32)

        def visit(lane: int | Id) -> None:
            flag = None if flags is None else function.lane(flags, lane)
            with function.when(flag and self.arithmetic.cast(flag, DType.I32, DType.BOOL)):
                write(function.lane(at, lane), function.lane(value, lane))

        if width <= _UNROLLED_LANES:
            for lane in range(width):
                visit(lane)
        else:
            with function.count(self.index(0), self.index(width), cold=flags is not None) as each:
                visit(each)

    def _accumulate(self, pointer: Id, value: Id, mode: str, dtype: DType) -> None:
        function, module = self.function, self.function.module
        scope, order = (module.constant(I32, int(x)) for x in (Scope.Device, Semantics.Relaxed))
        if dtype.bits == 64:
            module.capabilities.add(Capability.Int64Atomics)
        if dtype.is_integer and mode in _INTEGER_ATOMICS:
            function.make(_INTEGER_ATOMICS[mode], value.type, pointer, scope, order, value)
            return
        if dtype is DType.F32 and mode == "add":
            module.capabilities.add(Capability.AtomicFloat32AddEXT)
            function.make("AtomicFAddEXT", value.type, pointer, scope, order, value)
            return
        word, arithmetic = Type("int", dtype.bits), self.arithmetic
        pointer = function.pointing(pointer, word)
        seen, lost = function.variable("seen", word), function.variable("lost", BOOL)
        function.write(seen, function.make("AtomicLoad", word, pointer, scope, order))
        function.write(lost, module.constant(BOOL, True))
        with function.repeat(lambda: function.read(lost)):
            old = function.read(seen)
            new = arithmetic.apply(mode, dtype, arithmetic.bitcast(old, value.type), value)
            exchange = pointer, scope, order, order, arithmetic.bitcast(new, word), old
            found = function.make("AtomicCompareExchange", word, *exchange)
            function.write(seen, found)
            function.write(lost, arithmetic.instruction("INotEqual", found, old, result=BOOL))
