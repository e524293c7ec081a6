"""Loads, stores and atomics, each as wide as its address allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from polyfuse.sdk import Axis, DType, Index, access
from polyfuse.targets.xpu.grammar import Capability, Scope, Semantics
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.module import BOOL, I32, Id, Type

_INTEGER_ATOMICS = {"add": "AtomicIAdd", "min": "AtomicSMin", "max": "AtomicSMax"}
_UNROLLED_LANES = 4
WIDEST = 16  # lanes, and on a GPU bytes
# An index less such a constant still fits in 32 bits.
_DISPLACEMENTS = range(-(1 << 23), 1 << 30)


@dataclass(frozen=True)
class Array:
    """Memory whose `pointer` is a multiple of `alignment` bytes.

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


def lane_offsets(address: Index, lane: Axis) -> tuple[Index, list[int]] | None:
    """An address with no lane in it, and the constant that each lane adds, if there are such."""
    own = Index(tuple(x for x in address.terms if all(a.symbols == {lane} for a in x[0])), 0)
    if lane in (base := address - own).symbols:
        return None
    return base, [own.evaluate({lane.name: n}) for n in range(lane.extent.constant)]


class VectorAccesses:
    def __init__(self, indexing: Indexing) -> None:
        self.index = indexing
        self.arithmetic, self.function = indexing.arithmetic, indexing.function

    def load(
        self,
        array: Array,
        address: Index,
        lanes: Lanes,
        mask: Id | None = None,
        is_inside: bool = False,
    ) -> Id:
        """The elements at `address`, or 0 where `mask` is false. `is_inside` holds even there."""
        arithmetic = self.arithmetic
        uniform = self.index.is_uniform(address)
        type = array.pointer.type.times(1 if uniform else lanes.width)
        varying = mask if mask is not None and mask.width > 1 else None
        active = arithmetic.both(varying, lanes.tail)
        wanted = arithmetic.both(lanes.guard, arithmetic.any(active if varying else mask))

        def read() -> Id:
            if uniform:
                return self._read(array, address)
            is_free = is_inside and array.constant_length is not None
            return self._read_vector(array, address, lanes, lanes.tail if is_free else active)

        value = arithmetic.or_zero(varying, self.function.or_zero(wanted, type, read))
        return arithmetic.from_memory(value, array.dtype)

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

            def write(at: Index | Id, element: Id) -> None:
                pointer = self._element(array, at)
                if plain:
                    self.function.write(pointer, element, array.dtype.itemsize)
                else:
                    self._accumulate(pointer, element, mode, array.dtype)

            def scatter() -> None:
                self._each_lane(address, lanes, value, active, write)

            line = self._run_of(array, address, lanes) if plain else None
            if line is None:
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

    def _run_of(self, array: Array, address: Index, lanes: Lanes) -> tuple[Index, Index] | None:
        """The line, if its lanes are neighbours that the device can take several of at once."""
        if (line := self._line(address, lanes)) is None or line[1] not in (1, -1):
            return None
        is_aligned = self._alignment(array, *line, lanes.width) > array.dtype.itemsize
        return line if is_aligned or self.arithmetic.is_cpu else None

    def places(self, address: Index, lanes: Lanes) -> list[Index] | None:
        """Each lane's address, if they are a fixed distance from each other."""
        if lanes.axis is None:
            return [address]
        if (line := self._line(address, lanes)) is not None:
            return [line[0] + line[1] * lane for lane in range(lanes.width)]
        found = lane_offsets(address, lanes.axis)
        is_fixed = found is not None and self.index.is_uniform(found[0])
        return [found[0] + offset for offset in found[1]] if found and is_fixed else None

    def pointer(self, array: Array, at: Index) -> Id:
        """The constant is added last, so that accesses share a base and the rest is immediate."""
        displacement = at.constant if at.constant in _DISPLACEMENTS else 0
        base = self.function.offset(array.pointer, self.index(at - displacement))
        return self.function.offset(base, self.index(displacement))

    def _element(self, array: Array, at: Index | Id) -> Id:
        if isinstance(at, Index):
            return self.pointer(array, at)
        return self.function.offset(array.pointer, at)

    def _read(self, array: Array, at: Index | Id) -> Id:
        return self.function.read(self._element(array, at), array.dtype.itemsize)

    def _read_vector(self, array: Array, address: Index, lanes: Lanes, active: Id | None) -> Id:
        function, width = self.function, lanes.width
        places = self.places(address, lanes)

        def gather() -> Id:
            own: Sequence[Index | Id] | None = places
            if own is None or active is not None:
                at = self.index(address)
                # Some lane is active, so the array has a first element for the others to read.
                spare = function.lane(at, 0) if active is lanes.tail else self.index(0)
                at = self.arithmetic.select(active, at, spare)
                own = [function.lane(at, lane) for lane in range(width)]
            return function.vector([self._read(array, place) for place in own])

        guess = None
        if (line := self._run_of(array, address, lanes)) is not None:
            if active is None:
                return self._read_run(array, *line, width)
            guess = self._may_read_run(array, *line, active), *line
        elif places is None and self.arithmetic.is_cpu:
            guess = self._likely_run(address, lanes, active)
        elif places is not None and active is None:
            return (
                Runs(self, array, places).read(places) if _differ_by_constants(places) else gather()
            )
        if guess is None:
            return gather()
        holds, first, stride = guess
        return function.choose(holds, lambda: self._read_run(array, first, stride, width), gather)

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

    def _alignment(self, array: Array, first: Index, stride: Index, width: int) -> int:
        low, size = first if stride == 1 else first - (width - 1), array.dtype.itemsize
        return max(math.gcd(array.alignment, access.divisor(low) * size, width * size), size)

    def run(self, array: Array, first: Index, stride: Index, width: int) -> tuple[Id, int]:
        """A pointer to the vector of neighbouring elements, and its alignment."""
        pointer = self.pointer(array, first if stride == 1 else first - (width - 1))
        vector = self.function.pointing(pointer, pointer.type.times(width))
        return vector, self._alignment(array, first, stride, width)

    def _directed(self, value: Id, stride: Index) -> Id:
        if stride == 1 or value.width == 1:
            return value
        return self.function.shuffle(value, value, range(value.width)[::-1])

    def _read_run(self, array: Array, first: Index, stride: Index, width: int) -> Id:
        return self._directed(self.function.read(*self.run(array, first, stride, width)), stride)

    def _write_run(self, array: Array, first: Index, stride: Index, width: int, value: Id) -> None:
        pointer, alignment = self.run(array, first, stride, width)
        self.function.write(pointer, self._directed(value, stride), alignment)

    def _each_lane(
        self,
        address: Index,
        lanes: Lanes,
        value: Id,
        active: Id | None,
        write: Callable[[Index | Id, Id], None],
    ) -> None:
        function, width = self.function, lanes.width
        flags = None if active is None else self.arithmetic.cast(active, DType.BOOL, DType.I32)
        is_unrolled = width <= _UNROLLED_LANES or not self.arithmetic.is_cpu
        places = self.places(address, lanes) if is_unrolled else None
        at = self.index(address if places is None else 0)

        def visit(lane: int | Id) -> None:
            flag = None if flags is None else function.lane(flags, lane)
            with function.when(flag and self.arithmetic.cast(flag, DType.I32, DType.BOOL)):
                own = places[lane] if places and isinstance(lane, int) else function.lane(at, lane)
                write(own, function.lane(value, lane))

        if is_unrolled:
            for lane in range(width):
                visit(lane)
        else:
            with function.count(self.index(0), self.index(width), rolled=flags is not None) as each:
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


def _differ_by_constants(places: Sequence[Index]) -> bool:
    return all(place.terms == places[0].terms for place in places)


class Runs:
    """Elements that are a constant distance apart, taken in the longest aligned runs among them.

    Packed weights share their bytes so, and short rows that have been written out.
    """

    def __init__(self, accesses: VectorAccesses, array: Array, places: Sequence[Index]) -> None:
        self._accesses, self._function, self._array = accesses, accesses.function, array
        self._base, self._offsets = places[0] - places[0].constant, {x.constant for x in places}
        self._read: dict[range, Id] = {}
        self._longest, size = WIDEST, array.dtype.itemsize
        if not accesses.arithmetic.is_cpu:
            aligned = math.gcd(array.alignment, access.divisor(self._base) * size, WIDEST)
            self._longest = max(aligned // size, 1)

    @staticmethod
    def of(
        accesses: VectorAccesses, array: Array, addresses: Sequence[Index], lanes: Lanes
    ) -> Runs | None:
        """For all the lanes of several accesses, on a GPU."""
        if lanes.tail is not None or accesses.arithmetic.is_cpu:
            return None
        found = [accesses.places(address, lanes) for address in addresses]
        places = [place for own in found for place in own or ()]
        return (
            Runs(accesses, array, places) if all(found) and _differ_by_constants(places) else None
        )

    def _around(self, offset: int) -> range:
        length = self._longest
        while not self._offsets.issuperset(
            run := range(start := offset // length * length, start + length)
        ):
            length //= 2
        return run

    def _pointer(self, run: range) -> tuple[Id, int]:
        return self._accesses.run(self._array, self._base + run.start, ZERO + 1, len(run))

    def read(self, places: Sequence[Index], guard: Id | None = None) -> Id:
        """A lane for each place, or a scalar if they are all one."""
        function, offsets, lanes = self._function, [place.constant for place in places], []
        for offset in offsets if len({*offsets}) > 1 else offsets[:1]:
            if (run := self._around(offset)) not in self._read:
                pointer, alignment = self._pointer(run)
                read = partial(function.read, pointer, alignment)
                self._read[run] = function.or_zero(guard, pointer.type, read)
            lanes.append(function.lane(self._read[run], offset - run.start))
        return function.vector(lanes)

    def write(self, elements: Mapping[Index, Id]) -> None:
        for run in dict.fromkeys(map(self._around, sorted(self._offsets))):
            pointer, alignment = self._pointer(run)
            vector = self._function.vector([elements[self._base + offset] for offset in run])
            self._function.write(pointer, vector, alignment)
