"""Folding scalars must change no result: the reference runs the same tree, folded and not."""

import math
import random

import pytest
import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.operations import COMPARISONS, OPERATIONS
from polyfuse.core.ir.scalar import Const, Op, Slot, apply, const, reapply, select
from polyfuse.core.reference import arithmetic

NUMBERS = [0, 1, -1, 2, 4, 3, 255, -128, 2**24 + 1, 2**31, 2**60 + 2**36 + 1, -(2**63)]
FLOATS = [
    *map(float, NUMBERS),
    -0.0,
    0.5,
    0.1,
    1e-40,
    3e38,
    1 + 2**-11 + 2**-30,
    math.inf,
    math.nan,
]
FOLDED = [
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "and",
    "or",
    "xor",
    "not",
    "select",
    *sorted(COMPARISONS),
]
CPU = torch.device("cpu")


def numbers_of(dtype):
    return FLOATS if dtype.is_float else NUMBERS


def tensor_of(number, dtype):
    return arithmetic.constant(dtype.convert(number), dtype, False, CPU)


def evaluated(value, inputs):
    if isinstance(value, Op):
        return arithmetic.evaluate(value, [evaluated(arg, inputs) for arg in value.args], False)
    return tensor_of(value.value, value.dtype) if isinstance(value, Const) else inputs[value]


def folded(value):
    return reapply(value, [folded(arg) for arg in value.args]) if isinstance(value, Op) else value


def tree(chooser, dtype, depth, slots):
    if depth == 0:
        return chooser.choice([slots[dtype], const(chooser.choice(numbers_of(dtype)), dtype)])
    op = chooser.choice([*FOLDED, *["cast"] * 10])
    source = chooser.choice(list(DType)) if op == "cast" or op in COMPARISONS else dtype
    if op == "cast":
        # A float that is out of an integer's range has no specified result.
        valid = (
            source is not dtype
            and source.casts_directly_to(dtype)
            and not (source.is_float and dtype.is_integer)
        )
    else:
        valid = source in OPERATIONS[op].accepts and (dtype.is_bool or op not in COMPARISONS)
    if not valid:
        return tree(chooser, dtype, depth, slots)
    dtypes = [DType.BOOL, dtype, dtype] if op == "select" else [source] * OPERATIONS[op].arity
    args = [tree(chooser, x, chooser.choice([0, depth - 1, depth - 1]), slots) for x in dtypes]
    return Op(op, tuple(args), dtype)


@pytest.mark.parametrize(
    "seeds", [range(4000), pytest.param(range(4000, 60000), marks=pytest.mark.slow)]
)
def test_folding_changes_no_result(seeds):
    slots = {dtype: Slot(dtype) for dtype in DType}
    inputs = {
        slot: torch.stack([tensor_of(x, dtype) for x in (numbers_of(dtype) * 2)[: len(FLOATS)]])
        for dtype, slot in slots.items()
    }
    for seed in seeds:
        chooser = random.Random(seed)
        written = tree(chooser, chooser.choice(list(DType)), 3, slots)
        both = evaluated(folded(written), inputs), evaluated(written, inputs)
        if written.dtype.is_float8:  # They are carried as bits, in which NaNs differ.
            both = (x.view(written.dtype.torch) for x in both)
        got, want = (repr(x.tolist()) for x in torch.broadcast_tensors(*both))
        assert got == want, f"seed {seed}: {written}".replace(", origin=None", "")


@pytest.mark.parametrize("half", [DType.F16, DType.BF16, DType.F8E5M2])
def test_only_picked_halves_skip_their_rounding(half):
    other = DType.BF16 if half is DType.F16 else DType.F16
    x, y, foreign = (Slot(dtype).to(DType.F32) for dtype in (half, half, other))
    picked = [abs(x), -x, apply("max", x, 0), select(x < y, x, -y), apply("min", x, math.inf)]
    rounded = [x + y, apply("max", x, 0.1), select(x < y, x, foreign), abs(x * y)]
    for value in picked:
        assert value.to(half).to(DType.F32) is value
    for value in rounded:
        assert value.to(half).to(DType.F32).args[0].dtype is half
