"""Vectorisation along one axis: which values vary, each access's pattern, and the cost."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence

from polyfuse.sdk import (
    OPERATIONS,
    Axis,
    Compound,
    DType,
    Index,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Loop,
    Op,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    Value,
    access,
    dependencies,
)

CACHE_LINE = 64
_SHUFFLED_STRIDES = (-1, 0, 2, 3, 4)
_DIVISION_CYCLES = 4  # of a vector of indices


class Pattern(enum.Enum):
    """The layout of an access's lanes. The value is its typical cost in cycles, for 16 lanes."""

    CONTIGUOUS = 2
    SHUFFLED = 4  # a load or a plain store with one of the `_SHUFFLED_STRIDES`
    RUNS = 8  # a load that is contiguous or constant but for wrap-arounds and clamps
    SPACED = 12  # a load with a longer stride, at which a register still spans two lanes
    STRIDED = 32
    SCATTERED = 34
    DISTANT = 56  # strided, with each lane in a cache line of its own

    @property
    def has_long_stride(self) -> bool:
        """Whether transposing first may be cheaper."""
        return self in (Pattern.SPACED, Pattern.STRIDED, Pattern.DISTANT)


def fits_i32(index: Index) -> bool:
    parts = [index, *(side for c in index.compounds() for side in (c.left, c.right))]
    return all(abs(bound) < 2**31 - 1 for part in parts for bound in part.interval)


def flattened(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield from statement.body if isinstance(statement, Loop) else (statement,)


class Lanes:
    """The statements of `body` with one lane for each step of `axis`; with no axis, scalars.

    What does not depend on the axis stays scalar, and can be computed ahead of the vector loop.
    """

    def __init__(
        self, body: Sequence[Statement], axis: Axis | None, register_bytes: int, narrow: bool
    ) -> None:
        self.axis, self._register_bytes = axis, register_bytes
        self._varying: set[object] = set()
        self._data: set[object] = set()  # varying values that depend on a load, reduction or scan
        statements = [] if axis is None else self._find_varying(list(flattened(body)), axis)
        fits = narrow or all(map(fits_i32, self._vector_indices(statements)))
        self.index_dtype = DType.I32 if fits else DType.I64
        halved = self._find_halved(statements)
        whole = (s for s in statements if s not in halved)
        wide = not fits or any(d.bits == 64 for s in whole for d in _dtypes(s))
        self.count = 1 if axis is None else register_bytes // (8 if wide else 4)

    def _find_varying(self, statements: list[Statement], axis: Axis) -> list[Statement]:
        varying = self._varying
        varying.add(axis)
        stored = {s.buffer for s in statements if isinstance(s, Store)}
        loaded = {s.buffer for s in statements if isinstance(s, Load)}
        for statement in statements:
            if isinstance(statement, (Reduce, Scan)):
                varying.update((statement, *statement.results))
            elif isinstance(statement, Load) and statement.buffer in stored:
                varying.add(statement)  # It must stay behind the store.
            elif isinstance(statement, Store) and (
                statement.mode != "any" or statement.buffer in loaded
            ):
                varying.add(statement)
            elif not varying.isdisjoint(dependencies(statement)) or self.moves(_index(statement)):
                varying.add(statement)
        found = [statement for statement in statements if statement in varying]
        for statement in found:
            if isinstance(statement, (Reduce, Scan)):
                self._data.update(statement.results)
            elif isinstance(statement, Load) or not self._data.isdisjoint(dependencies(statement)):
                self._data.add(statement)
        return found

    def _find_halved(self, statements: list[Statement]) -> set[Statement]:
        """Casts of i32 to i64 that are only stored, and their stores. They take two registers,
        so that an argmax's result does not halve the lanes of all that computes it."""
        users: dict[object, list[Statement]] = {s: [] for s in statements if _widens(s)}
        for statement in statements if users else ():
            for item in dependencies(statement):
                users.get(item, []).append(statement)
        return {
            statement
            for cast in filter(_widens, statements)
            if users[cast] and all(map(self._is_plain_store, users[cast]))
            for statement in (cast, *users[cast])
        }

    def _is_plain_store(self, store: Statement) -> bool:
        if not isinstance(store, Store) or store.buffer.role is Role.LOCAL:
            return False
        return store.mode == "set" and store.mask is None and self.stride(store.address) == 1

    def _vector_indices(self, statements: Iterable[Statement]) -> Iterator[Index]:
        for statement in statements:
            if isinstance(statement, (IndexValue, IndexTest)):
                yield statement.index
            elif isinstance(statement, (Load, Store)):
                if self.pattern(statement) not in (Pattern.CONTIGUOUS, Pattern.SHUFFLED):
                    yield statement.address

    def varies(self, item: Value | Statement | Axis) -> bool:
        return item in self._varying

    def moves(self, index: Index | None) -> bool:
        return index is not None and not self._varying.isdisjoint(index.symbols)

    def stride(self, address: Index) -> Index | None:
        """The distance from one lane to the next, if that is the same for all."""
        assert self.axis is not None
        if any(isinstance(s, Indirect) and self.varies(s) for s in address.symbols):
            return None
        factor, rest = address.split(self.axis)
        return None if self.moves(factor) or self.moves(rest) else factor

    def pattern(self, touch: Load | Store) -> Pattern:
        assert self.axis is not None
        stride = self.stride(touch.address)
        if stride is None:
            step = access.step(touch.address, self.axis)
            runs = step in (0, 1) or (step is None and not self._follows_data(touch))
            return Pattern.RUNS if runs and isinstance(touch, Load) else Pattern.SCATTERED
        # A row's local array is laid out with its lanes side by side.
        if stride == 1 or (stride == 0 and touch.buffer.role is Role.LOCAL):
            return Pattern.CONTIGUOUS
        plain = isinstance(touch, Load) or (touch.mode == "set" and stride != 0)
        shuffled = plain and stride.static in _SHUFFLED_STRIDES
        if shuffled:
            return Pattern.SHUFFLED
        in_a_register = self._register_bytes // max(touch.buffer.dtype.itemsize, 4)
        if isinstance(touch, Load) and 0 < (stride.static or 0) <= in_a_register // 2:
            return Pattern.SPACED
        apart = 0 if stride.varies else abs(stride.hint) * touch.buffer.dtype.itemsize
        return Pattern.DISTANT if apart > CACHE_LINE else Pattern.STRIDED

    def _follows_data(self, touch: Load | Store) -> bool:
        """Positions that are only computed, as a resampling's are, tend to lie close together."""
        return any(s in self._data for s in touch.address.symbols if isinstance(s, Indirect))

    def cycles(self, statements: Iterable[Statement]) -> float:
        """A rough cost of one vector of these statements."""
        if self.axis is None:
            return 1 + sum(map(self._cycles, statements))
        own = [*filter(self.varies, statements)]
        parts = {part for index in self._vector_indices(own) for part in index.compounds()}
        divisions = sum(self._is_long_division(part) for part in parts)
        return 1 + sum(map(self._cycles, own)) + divisions * _DIVISION_CYCLES

    def _is_long_division(self, part: Compound) -> bool:
        is_shift = (part.right.static or 0).bit_count() == 1
        return part.op in ("//", "%") and not is_shift and self.moves(part.left)

    def _cycles(self, statement: Statement) -> float:
        if isinstance(statement, Op):
            return OPERATIONS[statement.op].cost / 2
        if isinstance(statement, (Reduce, Scan)):
            joins = 1 + (math.log2(self.count) if isinstance(statement, Scan) else 0)
            return joins * min(len(statement.combiner.body), 8)
        if not isinstance(statement, (Load, Store)) or self.axis is None:
            return 1
        if isinstance(statement, Store) and statement.mode == "any" and statement.mask is not None:
            return 1
        pattern = self.pattern(statement)
        is_partial = pattern is Pattern.SPACED and self.axis.extent.hint < self.count
        if is_partial or (pattern is Pattern.RUNS and self._leaps(statement.address)):
            pattern = Pattern.SCATTERED
        elif pattern is Pattern.SHUFFLED and statement.mask in self._varying:
            pattern = Pattern.RUNS  # Its mask must be spread out too.
        return max(pattern.value * self.count / 16, 1)

    def _leaps(self, address: Index) -> bool:
        """Whether the first vector's runs are too far apart for one load to hold them all."""
        assert self.axis is not None
        if any(isinstance(symbol, Indirect) for symbol in address.symbols):
            return False
        last = min(self.count, self.axis.extent.hint) - 1
        return access.distance(address, self.axis, last) >= self.count

    def steps(self) -> int:
        """How many vectors the axis typically takes."""
        return 1 if self.axis is None else max(-(-self.axis.extent.hint // self.count), 1)


def _index(statement: Statement) -> Index | None:
    if isinstance(statement, (Load, Store)):
        return statement.address
    return statement.index if isinstance(statement, (IndexValue, IndexTest)) else None


def _widens(statement: Statement) -> bool:
    if not isinstance(statement, Op) or statement.op != "cast":
        return False
    return (statement.args[0].dtype, statement.dtype) == (DType.I32, DType.I64)


def _dtypes(statement: Statement) -> list[DType]:
    """The types of the vectors that a statement makes or takes."""
    if isinstance(statement, (Reduce, Scan)):
        return [*statement.combiner.dtypes, *(op.dtype for op in statement.combiner.body)]
    if isinstance(statement, (Store, Indirect)):
        return [statement.value.dtype]
    return [statement.dtype] if isinstance(statement, Value) else []
