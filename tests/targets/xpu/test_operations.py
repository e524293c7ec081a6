"""Every scalar operation and cast, on edge values, in whole vectors and in a ragged tail."""

import itertools
import math

import pytest
import torch
from targets.xpu import harness, samples

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import OPERATIONS, DType

pytestmark = harness.needs_runtime

FLOATS = [
    0.0,
    1.0,
    0.5,
    2.5,
    3.0,
    1e-40,
    3.9183149698404465e-39,
    1e-310,
    6e-8,
    1.00390625,
    1e30,
    65520.0,
    math.inf,
    math.nan,
]
EXACT = {"div", "rem", "fma", "sqrt"} | {name for name, op in OPERATIONS.items() if op.cost <= 1}


def edge_values(dtype):
    if dtype.is_float:
        values = FLOATS + [-x for x in FLOATS]
    else:
        values = [0, 1, 2, 7, -1, -7, dtype.bits, dtype.bits - 1, dtype.lowest, dtype.highest]
    return [dtype.convert(value) for value in values]


def compare(dtype, results_of):
    target = harness.selected()
    supported = target.target.capabilities().dtypes
    if dtype not in supported:
        pytest.skip(f"the device has no {dtype}")
    results, values = results_of(dtype, supported), edge_values(dtype)
    program = parse(samples.elementwise(dtype, results))
    pairs = [*itertools.product(values, repeat=2), (values[1], values[1])]
    columns = [[a for a, _ in pairs], [b for _, b in pairs], [a for a, _ in reversed(pairs)]]
    x = torch.tensor(columns, dtype=dtype.torch)
    got, want = (
        harness.build(program, target)([x.to(harness.DEVICE)]),
        harness.reference(program, [x]),
    )
    for name, mine, theirs in zip(results, (y.cpu() for y in got), want, strict=True):
        if mine.is_floating_point() and mine.itemsize == 1:
            mine, theirs = mine.float(), theirs.float()
        if name in OPERATIONS and name not in EXACT and dtype.is_float:
            close = {
                "rtol": 16 * torch.finfo(dtype.torch).eps,
                "atol": torch.finfo(dtype.torch).tiny,
            }
            torch.testing.assert_close(mine, theirs, equal_nan=True, msg=name, **close)
            continue
        harness.assert_close(mine, theirs, name, tolerance=0)
        if mine.is_floating_point() and name not in ("min", "max"):
            assert ((mine.signbit() == theirs.signbit()) | theirs.isnan()).all(), name


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_storage_only], ids=str)
def test_operations_match_the_reference(dtype):
    compare(dtype, samples.operations)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_casts_match_the_reference(dtype):
    compare(dtype, samples.casts)


def test_exp_is_accurate_from_underflow_to_overflow():
    program = parse("kernel k(x: f32[n]) -> (y: f32[n]):\n  parallel i < n:\n    y[i] = exp(x[i])")
    x = torch.linspace(-110, 90, 200_001)
    (got,) = harness.build(program, harness.selected())([x.to(harness.DEVICE)])
    ulps = 3 if harness.NATIVE else 1
    torch.testing.assert_close(got.cpu(), x.double().exp().float(), rtol=ulps * 2**-23, atol=2e-45)
