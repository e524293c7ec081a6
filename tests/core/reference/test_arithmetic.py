"""The reference's scalar operations, against Python's exact arithmetic."""

import itertools
import math
import operator
import random
from fractions import Fraction

import pytest
import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.operations import COMPARISONS, INTEGERS
from polyfuse.core.ir.scalar import Op, Slot
from polyfuse.core.reference.arithmetic import carrier, evaluate


def run(op, dtype, rows, result=None):
    result = result or (DType.BOOL if op in COMPARISONS else dtype)
    columns = [
        torch.tensor(c, dtype=dtype.torch).view(carrier(dtype)) for c in zip(*rows, strict=True)
    ]
    statement = Op(op, tuple(Slot(dtype) for _ in columns), result)
    return evaluate(statement, columns, wide=False).view(result.torch).tolist()


def integers(dtype):
    chooser = random.Random(0)
    ends = [
        dtype.lowest,
        dtype.lowest + 1,
        dtype.highest,
        dtype.highest // 2,
        dtype.highest // 2 + 1,
    ]
    near = [0, 1, 2, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, 2**63 + 2**39 + 1]
    return [dtype.convert(x) for x in (*ends, *near, *(chooser.getrandbits(64) for _ in range(9)))]


def toward_zero(a, b):
    return math.trunc(Fraction(a, b)) if b else 0


def rounded(exact, dtype):
    """The nearest float to a fraction, with ties to even."""
    if exact == 0:
        return 0.0
    digits, least = (24, -149) if dtype is DType.F32 else (53, -1074)
    power = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    power += abs(exact) >= Fraction(2) ** power
    unit = Fraction(2) ** max(power - digits, least)
    nearest = round(exact / unit) * unit
    if abs(nearest) > torch.finfo(dtype.torch).max:
        return math.inf if exact > 0 else -math.inf
    return float(nearest)


@pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str))
def test_integer_operations(dtype):
    binary = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *COMPARISONS)}
    binary |= {"min": min, "max": max, "and": operator.and_, "or": operator.or_, "div": toward_zero}
    binary["rem"] = lambda a, b: a - toward_zero(a, b) * b if b else 0
    binary["shl"] = lambda a, b: a << b if 0 <= b < dtype.bits else 0
    binary["shr"] = lambda a, b: a >> (b if 0 <= b < dtype.bits else 64)
    if dtype is DType.U32:
        binary["mulhi"] = lambda a, b: a * b >> 32
    pairs = list(itertools.product(integers(dtype), repeat=2))
    for op, exact in binary.items():
        assert run(op, dtype, pairs) == [dtype.convert(exact(*pair)) for pair in pairs], op
    singles = [(x,) for x in integers(dtype)]
    for op, exact in {"neg": operator.neg, "abs": abs, "not": operator.invert}.items():
        assert run(op, dtype, singles) == [dtype.convert(exact(x)) for (x,) in singles], op
    for result in (other for other in DType if other is not dtype and not other.is_storage_only):
        wanted = [
            rounded(Fraction(x), result) if result.is_float else result.convert(x)
            for (x,) in singles
        ]
        assert run("cast", dtype, singles, result) == wanted, result


@pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str))
def test_floats_become_integers_toward_zero(dtype):
    numbers = [0.9, -0.9, 77.5, dtype.highest * 0.75, float(dtype.lowest)]
    assert run("cast", DType.F64, [(x,) for x in numbers], dtype) == [int(x) for x in numbers]


def floats(dtype, count):
    chooser, reach = random.Random(1), 126 if dtype is DType.F32 else 1022
    powers = (chooser.choice([0, 1, chooser.randint(-reach - 20, reach)]) for _ in range(count))
    return [
        dtype.convert(math.ldexp(chooser.choice([-1, 1]) * chooser.uniform(1, 2), p))
        for p in powers
    ]


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_fma_rounds_once(dtype):
    values = floats(dtype, 3000)
    rows = list(zip(values[::3], values[1::3], values[2::3], strict=True))
    rows += [
        (a, b, dtype.convert(-a * b)) for a, b, _ in rows if math.isfinite(dtype.convert(a * b))
    ]
    rows.append((1 + 2**-12, 1 + 2**-12, 2.0**-60))  # Rounding to f64 first would make a tie.
    wanted = [rounded(Fraction(a) * Fraction(b) + Fraction(c), dtype) for a, b, c in rows]
    assert run("fma", dtype, rows) == wanted
    special = [(-0.0, 1.0, -0.0), (0.0, math.inf, 1.0), (3e38, 3e38, -math.inf), (1.0, -1.0, 1.0)]
    assert str(run("fma", dtype, special)) == "[-0.0, nan, -inf, 0.0]"


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_square_roots_and_remainders_are_exact(dtype):
    values = floats(dtype, 4000)
    roots = run("sqrt", dtype, [(abs(x),) for x in values])
    assert roots == [dtype.convert(math.sqrt(abs(x))) for x in values]
    pairs = list(itertools.pairwise(values))
    assert run("rem", dtype, pairs) == [math.fmod(*pair) for pair in pairs]
    assert str(run("sqrt", dtype, [(-0.0,), (math.inf,), (-1.0,)])) == "[-0.0, inf, nan]"
