"""A value's range must hold whatever the reference computes."""

import random

import pytest
import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.ranges import value_range
from polyfuse.core.ir.scalar import Const, Op, Slot, const, load
from polyfuse.core.reference import arithmetic

INTEGERS = [DType.I8, DType.U8, DType.I16, DType.I32, DType.I64]
NUMBERS = [0, 1, 3, 4, 7, 8, 15, 16, 100, 255, -1, -8, -128, 2**20]


def tree(chooser, dtype, depth):
    if dtype is DType.BF16:
        return Op("cast", (tree(chooser, DType.F32, depth),), dtype)
    if depth <= 0:
        number = const(chooser.choice(NUMBERS), dtype)
        return chooser.choice([number, number, Slot(dtype)])
    ops = "add sub mul cast cast select".split()
    op = chooser.choice(
        ops if dtype.is_float else [*ops, *"and and or xor shr shl div rem".split()]
    )
    if op == "cast":
        source = chooser.choice([*INTEGERS, *[DType.BF16] * 3 * dtype.is_float])
        return Op(op, (tree(chooser, source, depth - 1),), dtype)
    args = tree(chooser, dtype, depth - 1), tree(chooser, dtype, chooser.choice([0, depth - 1]))
    return Op(op, (Slot(DType.BOOL),) * (op == "select") + args, dtype)


def evaluated(value):
    if isinstance(value, Op):
        return arithmetic.evaluate(value, [evaluated(arg) for arg in value.args], False)
    if isinstance(value, Const):
        return torch.full([64], value.value, dtype=value.dtype.torch)
    if value.dtype.is_float or value.dtype.is_bool:
        return torch.randn(64) if value.dtype.is_float else torch.rand(64) < 0.5
    return (torch.randint(-(2**62), 2**62, [64]) >> torch.randint(63, [64])).to(value.dtype.torch)


def test_random_expressions_stay_in_their_ranges():
    chooser, narrow = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(1500):
        value = tree(chooser, chooser.choice([*INTEGERS, DType.F32]), 3)
        if (known := value_range(value)) is not None:
            found = evaluated(value).tolist()
            assert known[0] <= min(found) and max(found) <= known[1]
            assert all(x == int(x) for x in found)
            narrow += known[1] - known[0] < 200
    assert narrow > 200


@pytest.mark.parametrize(("low", "limit", "stays"), [(0, 16, False), (1, 16, True), (0, 15, True)])
def test_a_check_goes_only_if_it_cannot_fail(low, limit, stays):
    builder = NestBuilder([8])
    code = load(Buffer.dense("x", DType.U8, [8]), builder.at) >> 4
    builder.check(code.to(DType.I64), low, limit, "dimension 0")
    assert bool(builder.finish().body) == stays
