"""The closed set of scalar operations, and what each one means.

Operands of one operation have one type, except where noted. Integers wrap. Floats follow IEEE 754:
NaN, infinities and signed zeros are kept, and nothing is contracted or reassociated.
"""

import math
from dataclasses import dataclass

from polyfuse.core.ir.dtypes import DType

FLOATS = frozenset({DType.F32, DType.F64})
FLOAT8S = frozenset(dtype for dtype in DType if dtype.is_float8)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
ORDERED = NUMBERS | {DType.BOOL}
ANY = frozenset(DType)


@dataclass(frozen=True)
class Operation:
    """`cost` is roughly in additions. A target may leave a `derived` one to the SDK's expansion.

    `ulps` is the error that a target may make; with 0, there is one right result.
    """

    arity: int
    accepts: frozenset[DType]
    meaning: str
    cost: int = 1
    derived: bool = False
    ulps: float = 0


def _library(
    arity: int, name: str, cost: int = 30, derived: bool = True, ulps: int = 4
) -> Operation:
    return Operation(arity, FLOATS, f"C's `{name}`, to within {ulps} ulp", cost, derived, ulps)


COMPARISONS = frozenset({"eq", "ne", "lt", "le"})

OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, NUMBERS, "a + b"),
    "sub": Operation(2, NUMBERS, "a - b"),
    "mul": Operation(2, NUMBERS, "a * b"),
    "div": Operation(
        2, NUMBERS, "floats: correctly rounded; integers: toward zero, x/0 is 0, MIN/-1 is MIN", 8
    ),
    "rem": Operation(
        2, NUMBERS, "the remainder with a's sign, exact (`fmod`); integers: x%0 and x%-1 are 0", 30
    ),
    "fma": Operation(3, FLOATS, "a * b + c, rounded once"),
    "neg": Operation(1, NUMBERS, "-a; flips the sign of a zero"),
    "abs": Operation(1, NUMBERS, "|a|; abs(MIN) is MIN"),
    "min": Operation(2, NUMBERS, "the smaller; NaN if either is; either zero for -0 and +0"),
    "max": Operation(2, NUMBERS, "the larger; NaN if either is; either zero for -0 and +0"),
    "and": Operation(2, BITS, "bitwise; logical on bool"),
    "or": Operation(2, BITS, "bitwise; logical on bool"),
    "xor": Operation(2, BITS, "bitwise; logical on bool"),
    "not": Operation(1, BITS, "bitwise; logical on bool"),
    "shl": Operation(2, INTEGERS, "a << b; 0 if b is negative or at least the width"),
    "shr": Operation(
        2, INTEGERS, "a >> b, arithmetic if signed; all sign bits if b is negative or too large"
    ),
    "eq": Operation(2, ORDERED, "a == b, a bool; false for NaN"),
    "ne": Operation(2, ORDERED, "a != b, a bool; true for NaN"),
    "lt": Operation(2, NUMBERS, "a < b, a bool; false for NaN"),
    "le": Operation(2, NUMBERS, "a <= b, a bool; false for NaN"),
    "select": Operation(3, ANY, "b if the bool a, else c"),
    "cast": Operation(
        1,
        ANY,
        "to a float: nearest even; float to integer: toward zero, unspecified if out of range; "
        "integer to integer: wraps; to bool: a != 0. Storage-only types convert only to and from "
        "f32, and f8e4m3 saturates",
    ),
    "bitcast": Operation(1, ANY - {DType.BOOL}, "the same bits, as another type of that width", 0),
    "floor": Operation(1, FLOATS, "round down"),
    "ceil": Operation(1, FLOATS, "round up"),
    "trunc": Operation(1, FLOATS, "round toward zero"),
    "round": Operation(1, FLOATS, "round to nearest, ties to even"),
    "sqrt": Operation(1, FLOATS, "correctly rounded", 8),
    "exp": _library(1, "exp", 12, derived=False),
    "log": _library(1, "log", 16, derived=False),
    "sin": _library(1, "sin", derived=False),
    "cos": _library(1, "cos", derived=False),
    "rsqrt": Operation(1, FLOATS, "1 / sqrt(a), to within 2 ulp", 12, derived=True, ulps=2),
    "mulhi": Operation(2, frozenset({DType.U32}), "the upper half of a * b", 3, derived=True),
    "expm1": _library(1, "expm1"),
    "log1p": _library(1, "log1p"),
    "tanh": _library(1, "tanh", 20),
    "erf": _library(1, "erf", 20),
    "erfc": _library(1, "erfc", 40, ulps=16),
    "atan2": _library(2, "atan2", 40),
    "pow": Operation(
        2, FLOATS, "C's `pow`; the error may grow with |b * log(a)|", 40, True, math.inf
    ),
}
