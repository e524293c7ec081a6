"""Expansions, evaluated with NumPy, against mpmath and C's special cases."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import torch

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import Const, Slot
from polyfuse.core.target.expansions import bf16_bits_to_f32, expand, f32_to_bf16_bits

FLOATS = [DType.F32, DType.F64]
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-30, 1e-40, 1e30, 200.0, math.inf, math.nan]
SPECIAL += [-x for x in SPECIAL]


def wide(function):
    return lambda *xs: function(*(x.astype(np.longdouble) for x in xs)).astype(xs[0].dtype)


def fma(a, b, c):
    """Dekker's split in long double, which is as good as fused for these tests."""
    high_a, high_b = (x * (2**32 + 1) - (x * (2**32 + 1) - x) for x in (a, b))
    exact = (high_a * high_b + c) + high_a * (b - high_b) + (a - high_a) * b
    return np.where(np.isfinite(exact), exact, a * b + c)


BASIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "eq": np.equal,
    "ne": np.not_equal, "lt": np.less, "shl": np.left_shift, "shr": np.right_shift,
    "select": np.where, "trunc": np.trunc, "sqrt": np.sqrt, "exp": wide(np.exp),
    "log": wide(np.log), "fma": wide(fma),
}  # fmt: skip


def numpy_type(dtype):
    return torch.empty(0, dtype=dtype.torch).numpy().dtype


def evaluate(function, dtype, *arrays):
    slots = [Slot(dtype) for _ in arrays]
    known = {s: np.asarray(a, numpy_type(dtype)) for s, a in zip(slots, arrays, strict=True)}

    def visit(value):
        kind = numpy_type(value.dtype)
        assert value.dtype is not DType.F64 or dtype is DType.F64
        if isinstance(value, Const):
            return np.full(len(arrays[0]), value.value, kind)
        if value not in known:
            args = [visit(arg) for arg in value.args]
            conversions = {"cast": lambda x: x.astype(kind), "bitcast": lambda x: x.view(kind)}
            known[value] = (BASIC | conversions)[value.op](*args)
        return known[value]

    with np.errstate(all="ignore"):
        return visit(function(*slots))


def expanded(op, dtype, *arrays):
    return evaluate(lambda *args: expand(op, args), dtype, *arrays)


def samples(op, dtype, count=500):
    random = np.random.default_rng(0)

    def spread(reach):
        sizes = 10 ** random.uniform(-30, math.log10(reach), count)
        near = random.uniform(-min(reach, 1.5), min(reach, 1.5), count)
        signed = sizes * random.choice([-1, 1], count)
        return np.concatenate([signed, near, random.uniform(-reach, reach, count)])

    if op == "pow":
        bases = abs(spread(100)) + 1e-3
        return bases, random.uniform(-1, 1, len(bases)) * np.minimum(80 / abs(np.log(bases)), 12)
    if op == "atan2":
        return spread(10), random.permutation(spread(10))
    reach = {"erf": 6.5, "erfc": 10 if dtype is DType.F32 else 27, "tanh": 20}.get(op, 80)
    x = spread(reach)
    return (abs(x) if op == "rsqrt" else x[x > -1] if op == "log1p" else x,)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("op", "bound"),
    [("rsqrt", 2), ("erfc", 8)]
    + [(op, 3) for op in ("expm1", "log1p", "tanh", "erf", "atan2", "pow")],
)
def test_error_is_within_the_stated_ulps(op, bound, dtype):
    arrays = [x.astype(numpy_type(dtype)) for x in samples(op, dtype)]
    exact = {"rsqrt": lambda x: 1 / mpmath.sqrt(x), "pow": mpmath.power}.get(op)
    worst = 0
    with mpmath.workprec(100):
        for got, *args in zip(expanded(op, dtype, *arrays), *arrays, strict=True):
            want = (exact or getattr(mpmath, op))(*(mpmath.mpf(float(x)) for x in args))
            ulp = float(np.spacing(got.dtype.type(abs(float(want)))))
            assert math.isfinite(got)
            worst = max(worst, float(abs(float(got) - want) / ulp))
    assert worst <= bound


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "op", [name for name, op in OPERATIONS.items() if op.derived and DType.F32 in op.accepts]
)
def test_special_values_are_those_of_c(op, dtype):
    rows = list(itertools.product(SPECIAL, repeat=OPERATIONS[op].arity))
    columns = torch.tensor(rows, dtype=dtype.torch).T
    want = getattr(torch, op)(*columns.double()).to(dtype.torch)
    got = torch.from_numpy(expanded(op, dtype, *columns.numpy()))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-44, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


def test_mulhi_is_the_upper_half():
    a, b = [0, 1, 2**32 - 1, 0xD2511F53], [5, 2**32 - 1, 2**32 - 1, 0x9E3779B9]
    want = [x * y >> 32 for x, y in zip(a, b, strict=True)]
    assert expanded("mulhi", DType.U32, a, b).tolist() == want


def test_bf16_conversions_match_torch_around_every_value():
    patterns = np.arange(1 << 16, dtype=np.uint16)
    widened = torch.from_numpy(patterns).view(torch.bfloat16).float().numpy()
    assert evaluate(bf16_bits_to_f32, DType.U16, patterns).tobytes() == widened.tobytes()
    for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF):
        x = (widened.view(np.uint32) | low).view(np.float32)
        got = torch.from_numpy(evaluate(f32_to_bf16_bits, DType.F32, x)).view(torch.bfloat16)
        want = torch.from_numpy(x).bfloat16()
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_basic_operation_has_no_expansion():
    with pytest.raises(InvalidIR, match="exp is not a derived operation"):
        expand("exp", [Slot(DType.F32)])
