"""Every scalar operation and cast, on edge values, in whole vectors and in a ragged tail."""

import itertools
import math

import pytest
import torch
from targets.xpu import harness

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import OPERATIONS, DType

pytestmark = harness.needs_runtime

FLOATS = [0.0, 1.0, 0.5, 2.5, 3.0, 1e-40, 6e-8, 1.00390625, 1e30, 65520.0, math.inf, math.nan]
EXACT = {"div", "rem", "fma", "sqrt"} | {name for name, op in OPERATIONS.items() if op.cost <= 1}


def edge_values(dtype):
    if dtype.is_float:
        values = FLOATS + [-x for x in FLOATS]
    else:
        values = [0, 1, 2, 7, -1, -7, dtype.bits, dtype.bits - 1, dtype.lowest, dtype.highest]
    return [dtype.convert(value) for value in values]


def compare(dtype, results, values):
    """`results` maps a name to a type and an expression of a, b and c."""
    target = harness.selected()
    supported = target.target.capabilities().dtypes
    if dtype not in supported:
        pytest.skip(f"the device has no {dtype}")
    results = {name: result for name, result in results.items() if result[0] in supported}
    outputs = ", ".join(f"y_{name}: {kind}[n]" for name, (kind, _) in results.items())
    lines = [f"kernel k(x: {dtype}[3, n]) -> ({outputs}):", "  parallel i < n:"]
    lines += [f"    {name} = x[{row}, i]" for row, name in enumerate("abc")]
    lines += [f"    y_{name}[i] = {expression}" for name, (_, expression) in results.items()]
    program = parse("\n".join(lines))
    pairs = [*itertools.product(values, repeat=2), (values[1], values[1])]
    columns = [[a for a, _ in pairs], [b for _, b in pairs], [a for a, _ in reversed(pairs)]]
    x = torch.tensor(columns, dtype=dtype.torch)
    got, want = (
        harness.build(program, target)([x.to(harness.DEVICE)]),
        harness.reference(program, [x]),
    )
    for name, mine, theirs in zip(results, (y.cpu() for y in got), want, strict=True):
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


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_half], ids=str)
def test_operations_match_the_reference(dtype):
    results = {}
    for name, op in OPERATIONS.items():
        if dtype in op.accepts and name not in ("select", "cast", "bitcast"):
            kind = DType.BOOL if name in ("eq", "ne", "lt", "le") else dtype
            results[name] = kind, f"{name}({', '.join('abc'[: op.arity])})"
    results["select"] = dtype, "select(a == b, c, b)"
    if dtype.is_float:
        results["uncontracted"] = dtype, "(a + 0.1) * (b + 0.3) - (a * b + c)"
    compare(dtype, results, edge_values(dtype))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_casts_match_the_reference(dtype):
    def cast(result, operand="a"):
        via_f32 = DType.F32 not in (dtype, result) and (dtype.is_half or result.is_half)
        return f"{result}(f32({operand}))" if via_f32 else f"{result}({operand})"

    results = {}
    for result in DType:
        if dtype.is_float and result.is_integer:
            wide = cast(dtype.arithmetic) if dtype.is_half else "a"
            results[f"to_{result}"] = result, f"{result}(select(abs({wide}) < 9, abs({wide}), 0))"
        elif result is not dtype:
            results[f"to_{result}"] = result, cast(result)
        if result.bits == dtype.bits and result.is_integer and dtype not in (result, DType.BOOL):
            results[f"as_{result}"] = result, f"bitcast(a, {result})"
    compare(dtype, results, edge_values(dtype))
