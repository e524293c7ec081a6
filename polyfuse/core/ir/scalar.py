"""Scalar values in SSA form. A statement that computes a value is that value.

Values are made freely, as expressions, with the functions and operators here; a `NestBuilder`
puts them in order inside loops. They compare by identity, so equality is spelt `a.eq(b)`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.index import Axis, Index, as_index, as_indices, nonnegative
from polyfuse.core.ir.operations import COMPARISONS, OPERATIONS


@dataclass(frozen=True)
class Origin:
    """Where an operation came from. The fields are the user's text: never trust their content."""

    operator: str
    module: str = ""
    line: str = ""

    def __str__(self) -> str:
        place = self.line
        if self.module:
            place = f"{self.module} ({self.line})" if self.line else f"the module {self.module}"
        return f"{self.operator}, from {place}" if place else self.operator


class Value:
    """A scalar. Python numbers mix with it and take its type."""

    __slots__ = ()
    dtype: DType

    def __bool__(self) -> bool:
        raise TypeError("a scalar of the IR has no truth value: use select(), & or |")

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Value:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Value:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return apply("ne", self, other)

    def isnan(self) -> Value:
        return self.ne(self) if self.dtype.is_float else FALSE

    def to(self, dtype: DType) -> Value:
        """This value cast to `dtype`, by way of f32 if either type is storage-only."""
        if dtype is self.dtype:
            return self
        if isinstance(self, Const) and (dtype.is_float or math.isfinite(self.value)):
            return const(self.value, dtype)
        if isinstance(self, Argument) and self.dtype is DType.F64 and dtype is DType.F32:
            return Argument(self.name, dtype)  # The host rounds it, so the device needs no f64.
        if dtype.is_integer and (narrowed := _without_widening(self, dtype)) is not None:
            return narrowed
        if isinstance(self, Op) and self.op == "cast" and self.dtype.holds(self.args[0].dtype):
            (source,) = self.args
            # Integers wrap where floats do not, so a float in between must stay.
            if source.dtype is dtype or (dtype.is_float and not source.dtype.is_storage_only):
                if not dtype.is_storage_only or source.dtype is dtype:
                    return source.to(dtype)
        if isinstance(self, Op) and self.op == "cast" and self.dtype.is_storage_only:
            if dtype is self.args[0].dtype and _needs_no_rounding(self.args[0], self.dtype):
                return self.args[0]
        if not self.dtype.casts_directly_to(dtype):
            return self.to(DType.F32).to(dtype)
        return Op("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else Op("bitcast", (self,), dtype)


Operand = Value | Number


@dataclass(frozen=True, eq=False, slots=True)
class Const(Value):
    """A literal. It is an operand, never a statement. Make one with `const`."""

    value: Number
    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class Argument(Value):
    """The program's host number `name`, passed to the kernel as an i64, f32 or f64."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class Slot(Value):
    """A value defined elsewhere: a reduction's or a scan's result, or a combiner's parameter."""

    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class Op(Value):
    """One of `OPERATIONS`; `dtype` is the result's. Make one with `apply`."""

    op: str
    args: tuple[Value, ...]
    dtype: DType
    origin: Origin | None = None

    def __repr__(self) -> str:
        """Without the operands, which are shared, so that in full they could be exponential."""
        return f"<{self.op}: {self.dtype}>"


@dataclass(frozen=True, eq=False, slots=True)
class Load(Value):
    """An element of a buffer. Where `mask` is false, memory is not touched and the value is 0."""

    buffer: Buffer
    index: tuple[Index, ...]
    mask: Value | None
    dtype: DType
    address: Index
    origin: Origin | None = None


@dataclass(frozen=True, eq=False, slots=True)
class IndexValue(Value):
    """An index expression as an i32 or i64 value."""

    index: Index
    dtype: DType
    origin: Origin | None = None


@dataclass(frozen=True, eq=False, slots=True)
class IndexTest(Value):
    """The bool `index >= 0`. In a mask it is a fact that the bounds proof can use."""

    index: Index
    dtype: DType = DType.BOOL
    origin: Origin | None = None


class Indirect(Axis):
    """An integer value used as an index: `max(min(value, extent - 1), 0)`.

    It is also the statement that computes it.
    """

    value: Value

    def __new__(cls, name: str, extent: Index | int, value: Value) -> Self:
        def fill(indirect: Self) -> None:
            indirect._span(name, extent)
            indirect.value = value

        return cls._interned((name, as_index(extent), value), fill)


def const(number: Number, dtype: DType) -> Const:
    return Const(dtype.convert(number), dtype)


TRUE = const(True, DType.BOOL)
FALSE = const(False, DType.BOOL)


def load(buffer: Buffer, index: Sequence[Index | int], mask: Value | None = None) -> Value:
    if buffer.numel == 0 or (isinstance(mask, Const) and not mask.value):
        return const(0, buffer.dtype)
    at = as_indices(index)
    mask = None if isinstance(mask, Const) else mask
    return Load(buffer, at, mask, buffer.dtype, buffer.address(at))


def index_value(index: Index | int, dtype: DType = DType.I64) -> Value:
    """An index as a value of any type."""
    index = as_index(index)
    if index.static is not None:
        return const(index.static, dtype)
    if dtype in (DType.I32, DType.I64):
        return IndexValue(index, dtype)
    small = max(map(abs, index.interval)) < 2**31
    return IndexValue(index, DType.I32 if small else DType.I64).to(dtype)


def as_exact_index(value: Value) -> Index | None:
    """The index that an integer is sure to equal."""
    if isinstance(value, Const):
        return as_index(int(value.value)) if value.dtype.is_integer else None
    is_exact = isinstance(value, IndexValue) and (
        value.dtype is DType.I64 or max(map(abs, value.index.interval)) < 2**31
    )
    return value.index if isinstance(value, IndexValue) and is_exact else None


def at_least(index: Index | int, low: Index | int) -> Value:
    """The bool `index >= low`."""
    excess = as_index(index) - low
    if nonnegative(excess):
        return TRUE
    return FALSE if nonnegative(-1 - excess) else IndexTest(excess)


def in_range(index: Index | int, low: Index | int, limit: Index | int) -> Value:
    """The bool `low <= index < limit`."""
    return at_least(index, low) & at_least(as_index(limit) - 1, index)


def as_position(value: Value, extent: Index | int) -> Index:
    """An integer value as an index, clamped into `0 <= index < extent`."""
    if extent == 1 or extent == 0:
        return as_index(0)
    wide = value if value.dtype in (DType.I32, DType.I64) else value.to(DType.I64)
    return Indirect("k", extent, wide).index


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return apply("select", condition, if_true, if_false)


def both(first: Value | None, second: Value | None) -> Value | None:
    """The conjunction of two masks, where None is no mask."""
    return first if second is None else second if first is None else first & second


def apply(op: str, *operands: Operand) -> Value:
    """The operation `op` on these operands, folded where that cannot change any result."""
    alike = operands[1:] if op == "select" else operands
    dtype = next((x.dtype for x in alike if isinstance(x, Value)), None)
    if dtype is None:
        raise InvalidIR(f"{op} needs an operand with a type, not only Python numbers")
    args = tuple([x if isinstance(x, Value) else const(x, dtype) for x in operands])
    check_operands(op, args)
    result = DType.BOOL if op in COMPARISONS else dtype
    folded = _fold(op, args, result)
    return Op(op, args, result) if folded is None else folded


def check_operands(op: str, args: Sequence[Value]) -> None:
    operation = OPERATIONS.get(op)
    if operation is None:
        raise InvalidIR(f"there is no scalar operation {op!r}")
    if len(args) == operation.arity and (op != "select" or args[0].dtype.is_bool):
        dtype = args[-1].dtype
        alike = args[1:] if op == "select" else args
        if dtype in operation.accepts and all(arg.dtype is dtype for arg in alike):
            return
    raise InvalidIR(f"{op} does not take ({', '.join(str(arg.dtype) for arg in args)})")


def reapply(statement: Op, args: Sequence[Value]) -> Value:
    """The same operation on other operands."""
    if statement.op == "cast":
        return args[0].to(statement.dtype)
    if statement.op == "bitcast":
        return args[0].bitcast(statement.dtype)
    return apply(statement.op, *args)


# For f32, computing these in f64 and rounding again gives the correctly rounded result.
_ON_CONSTANTS: dict[str, Callable[..., Number]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *COMPARISONS)
}


def _without_widening(value: Value, dtype: DType) -> Value | None:
    """A widened integer, or a choice of such, as `dtype`. One wide value slows a whole loop."""

    def unwidened(part: Value) -> Value | None:
        match part:
            case Const():
                return part.to(dtype)
            case Op("cast", (source,)) if source.dtype.is_integer:
                return source.to(dtype) if part.dtype.holds(source.dtype) else None
        return None

    if not value.dtype.is_integer:
        return None
    if isinstance(value, Op) and value.op == "select":
        first, second = map(unwidened, value.args[1:])
        return None if first is None or second is None else select(value.args[0], first, second)
    return unwidened(value)


def _needs_no_rounding(value: Value, dtype: DType, depth: int = 4) -> bool:
    """Whether the value only selects among values of `dtype`, or changes their signs."""
    match value:
        case Const():
            return dtype.convert(value.value) == value.value
        case Op("cast", (source,)):
            return source.dtype is dtype
        case Op("abs" | "neg" | "min" | "max" | "select") if depth:
            choices = value.args[value.op == "select" :]
            return all(_needs_no_rounding(choice, dtype, depth - 1) for choice in choices)
    return False


def _is(value: Value, number: Number) -> bool:
    """Whether `value` is this very constant, with the same sign if it is a zero."""
    if not isinstance(value, Const) or value.value != number:
        return False
    return not value.dtype.is_float or math.copysign(1, value.value) == math.copysign(1, number)


def _fold(op: str, args: tuple[Value, ...], dtype: DType) -> Value | None:
    first, last = args[0], args[-1]
    if op == "select":
        if isinstance(first, Const):
            return args[1] if first.value else last
        return last if args[1] is last else None
    if op == "not" and dtype.is_bool:
        if isinstance(first, IndexTest):
            return IndexTest(-1 - first.index)
        if isinstance(first, Op) and first.op == "not":
            return first.args[0]
        return const(not first.value, dtype) if isinstance(first, Const) else None
    if op in ("and", "or") and first is last:
        return first
    if op in ("lt", "le") and (a := as_exact_index(first)) is not None:
        if (b := as_exact_index(last)) is not None:
            if isinstance(decided := at_least(b, a + (op == "lt")), Const):
                return decided
    constants = [arg.value for arg in args if isinstance(arg, Const)]
    if not constants:
        return None
    if len(constants) == len(args) and op in _ON_CONSTANTS:
        return const(_ON_CONSTANTS[op](*constants), dtype)
    for this, other in ((first, last), (last, first)):
        if op in ("and", "or") and dtype.is_bool and isinstance(this, Const):
            return other if this.value == (op == "and") else this
        # Adding +0.0 is not the identity: it clears the sign of -0.0.
        if (op == "mul" and _is(this, 1)) or (op == "add" and _is(this, -0.0)):
            return other
    if (op == "div" and _is(last, 1)) or (op == "sub" and _is(last, 0.0)):
        return first
    if op == "div" and dtype.is_float and isinstance(last, Const):
        fraction, exponent = math.frexp(last.value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # A power of two has an exact inverse.
            return first * (1 / last.value)
    return None


def conjuncts(mask: Value) -> list[Value]:
    """The tests that a mask joins with `and`, each once."""
    parts: dict[Value, None] = {}
    waiting, seen = [mask], set()
    while waiting:
        part = waiting.pop()
        if part in seen:
            continue
        seen.add(part)
        if isinstance(part, Op) and part.op == "and":
            waiting.extend(reversed(part.args))
        else:
            parts[part] = None
    return list(parts)
