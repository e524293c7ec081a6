"""Index expressions as SPIR-V. The emitter does its own counting with them too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from polyfuse.sdk import Axis, Compound, DType, Index, as_index, nonnegative
from polyfuse.targets.xpu.arithmetic import Arithmetic, value_type
from polyfuse.targets.xpu.module import Id

ZERO = as_index(0)


class Indexing:
    """Evaluates indices as `dtype`, given the `values` of their symbols."""

    def __init__(self, arithmetic: Arithmetic, dtype: DType) -> None:
        self.arithmetic, self.function = arithmetic, arithmetic.function
        self.dtype, self.type = dtype, value_type(dtype)
        self.values: dict[object, Id] = {}

    def symbol(self, value: Id | Index, limit: Index | int = 1 << 62) -> Index:
        """A name for a value that is known to lie in `range(limit)`, or else not to matter."""
        if isinstance(value, Index):
            if value.static is not None:
                return value
            value = self(value)
        axis = Axis(f"%{value.number}", limit)
        self.values[axis] = self.arithmetic.resize(value, self.type)
        return axis.index

    def lane(self, width: int) -> Axis:
        """The number of each lane of a vector."""
        axis = Axis("%lane", width)
        self.values[axis] = self.function.module.iota(self.type.times(width))
        return axis

    def is_uniform(self, index: Index) -> bool:
        """Whether all the lanes of a vector agree."""
        return all(self.values[symbol].width == 1 for symbol in index.symbols)

    def __call__(self, index: Index | int) -> Id:
        index = as_index(index)
        constant = self.function.module.constant
        terms = [constant(self.type, index.constant)] if index.constant or not index.terms else []
        for monomial, coefficient in index.terms:
            factors = [self._atom(atom) for atom in monomial]
            if coefficient != 1:
                factors.append(constant(self.type, coefficient))
            terms.append(self._chain("mul", factors))
        return self._chain("add", terms)

    def less(self, left: Index | int, right: Index | int) -> Id:
        return self.arithmetic.apply("lt", self.dtype, self(left), self(right))

    def inside(self, position: Index, limit: Index | int) -> Id | None:
        """As `less`, but None if it is sure to hold."""
        return None if nonnegative(limit - position - 1) else self.less(position, limit)

    def test(self, index: Index, width: int) -> Id:
        """Whether `index >= 0`."""
        # Dividing keeps the sign, and drops the lane if the test changes only between vectors.
        coarse = index if self.is_uniform(index) else index // width
        return self.less(-1, coarse if self.is_uniform(coarse) else index)

    def extreme(self, op: str, left: Index | int, right: Index | int) -> Index:
        """The "min" or the "max" of two indices, which must not come out negative."""
        left, right = as_index(left), as_index(right)
        for low, high in ((left, right), (right, left)):
            if nonnegative(high - low):
                return low if op == "min" else high
        return self.symbol(self.arithmetic.apply(op, self.dtype, self(left), self(right)))

    @contextmanager
    def count(
        self, start: Index | int, stop: Index | int, step: int = 1, rolled: bool = False
    ) -> Iterator[Index]:
        """A loop over `range(start, stop, step)`. One of a single iteration dissolves."""
        if (length := (as_index(stop) - start).static) is not None and 0 < length <= step:
            yield as_index(start)
            return
        with self.function.count(self(start), self(stop), step, rolled) as current:
            yield self.symbol(current)

    def _chain(self, op: str, parts: list[Id]) -> Id:
        # Scalars first, so that as little as possible is done in every lane.
        parts.sort(key=lambda part: part.width)
        return reduce(lambda a, b: self.arithmetic.apply(op, self.dtype, a, b), parts)

    def _atom(self, atom: object) -> Id:
        if not isinstance(atom, Compound):
            return self.values[atom]
        arithmetic, left, right = self.arithmetic, self(atom.left), self(atom.right)
        if atom.op in ("min", "max"):
            return arithmetic.apply(atom.op, self.dtype, left, right)
        if atom.right.interval[0] < 1:
            right = arithmetic.apply("max", self.dtype, right, self(1))
        if nonnegative(atom.left):
            return arithmetic.instruction("UDiv" if atom.op == "//" else "UMod", left, right)
        # For a negative x, x // n is ~(~x // n).
        sign = arithmetic.apply("shr", self.dtype, left, self(self.dtype.bits - 1))
        flipped = arithmetic.instruction("BitwiseXor", left, sign)
        quotient = arithmetic.instruction("UDiv", flipped, right)
        quotient = arithmetic.instruction("BitwiseXor", quotient, sign)
        if atom.op == "//":
            return quotient
        return arithmetic.instruction("ISub", left, arithmetic.instruction("IMul", quotient, right))
