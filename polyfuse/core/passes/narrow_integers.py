"""Compute i64 arithmetic on positions in i32, where a bound shows that nothing can overflow.

`arange` and the masks that are made of it are i64, and one such value halves a loop's lanes.
"""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Atom, Axis, Compound, Index, as_index, maximum, product
from polyfuse.core.ir.operations import COMPARISONS
from polyfuse.core.ir.scalar import Const, IndexValue, Op, Value, apply

# Below 2^31 by more than any tile, so that the lanes past the end of a loop do not wrap either.
NARROW_LIMIT = 2**31 - 2**24
# The result of each is no larger in magnitude than the sum of its operands' magnitudes.
_WITHIN_SUM = ("add", "sub", "neg", "abs", "min", "max", "div", "rem")


def magnitude(index: Index) -> Index:
    """A bound on `abs(index)` in terms of sizes."""
    terms = (product(map(_atom_magnitude, atoms)) * abs(factor) for atoms, factor in index.terms)
    return sum(terms, as_index(abs(index.constant)))


def _atom_magnitude(atom: Atom) -> Index:
    if isinstance(atom, Axis):
        return atom.extent
    if not isinstance(atom, Compound) or not atom.varies:
        return maximum(atom.index, -atom.index)
    if atom.op in ("//", "%"):
        return magnitude(atom.left if atom.op == "//" else atom.right)
    return magnitude(atom.left) + magnitude(atom.right)


class Narrower:
    """With `may_assume`, a bound on sizes need only hold usually, and joins `assumptions`."""

    def __init__(self, may_assume: bool) -> None:
        self.assumptions: set[Index] = set()
        self._may_assume = may_assume
        self._known: dict[Value, tuple[Value, Index] | None] = {}

    def result(self, old: Op, args: Sequence[Value]) -> Value | None:
        """A comparison or a cast of i64 operands, made from i32 ones, if they are sure to fit."""
        ends = old.op in COMPARISONS or (old.op == "cast" and old.dtype is not DType.U64)
        if not ends or args[0].dtype is not DType.I64:
            return None
        found = [pair for pair in map(self._narrowed, args) if pair is not None]
        if len(found) < len(args):
            return None
        limits = (NARROW_LIMIT - bound for _, bound in found)
        self.assumptions.update(limit for limit in limits if limit.interval[0] < 0)
        narrow = [value for value, _ in found]
        return narrow[0].to(old.dtype) if old.op == "cast" else apply(old.op, *narrow)

    def _narrowed(self, value: Value) -> tuple[Value, Index] | None:
        """The value as an i32, and a bound on it and on all that it is made from."""
        if value not in self._known:
            found = self._made(value)
            most = found and (found[1].hint if self._may_assume else found[1].interval[1])
            self._known[value] = found if found and most < NARROW_LIMIT else None  # type: ignore[operator]
        return self._known[value]

    def _made(self, value: Value) -> tuple[Value, Index] | None:
        if isinstance(value, Const):
            return value.to(DType.I32), as_index(abs(int(value.value)))
        if isinstance(value, IndexValue):
            return IndexValue(value.index, DType.I32), magnitude(value.index)
        if not isinstance(value, Op):
            return None
        if (
            value.op == "cast"
            and not value.args[0].dtype.is_float
            and value.args[0].dtype.bits < 32
        ):
            return value.args[0].to(DType.I32), as_index(1 << value.args[0].dtype.bits)
        is_shift = value.op == "shr" and isinstance(value.args[1], Const)
        is_masking = (
            value.op == "and" and isinstance(low := value.args[1], Const) and low.value >= 0
        )
        if not (value.op in (*_WITHIN_SUM, "mul", "select") or is_shift or is_masking):
            return None
        choice = value.args[: value.op == "select"]
        found = [pair for pair in map(self._narrowed, value.args[len(choice) :]) if pair]
        if len(found) + len(choice) < len(value.args):
            return None
        bounds = [bound for _, bound in found]
        bound = sum(bounds, product(bounds) if value.op == "mul" else as_index(0))
        return apply(value.op, *choice, *[narrow for narrow, _ in found]), bound
