"""Every scalar operation on every type that it takes, at all combinations of edge values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.kernel_printer import number_text
from polyfuse.core.ir.operations import COMPARISONS, OPERATIONS
from polyfuse_conformance.bench import Case
from polyfuse_conformance.ir import data
from polyfuse_conformance.ir.harness import KernelTest, Tolerance, kernel_text

_RANDOM_VALUES = 301
_LIBRARY = ("exp", "log", "sin", "cos", "expm1", "log1p", "tanh", "erf", "atan2")
# The operation's own bound, and one more for the reference's rounding.
_TOLERANCES = dict.fromkeys(_LIBRARY, Tolerance(ulps=5)) | {
    "rsqrt": Tolerance(ulps=3),
    "erfc": Tolerance(ulps=17),
    "pow": Tolerance(ulps=5, per_ln_unit=2),
    "min": Tolerance(either_zero=True),
    "max": Tolerance(either_zero=True),
}
_QUICK = (DType.F32, DType.I32, DType.BOOL)
_QUICK_OTHERS = {"div/i64", "rem/i64", "mul/i8", "shl/i64", "shr/u8", "lt/u32", "mulhi/u32"}
_QUICK_CASTS = {"f32_to_f16", "f16_to_f32", "f32_to_bf16", "bf16_to_f32", "f32_to_bool"}
_QUICK_CASTS |= {"f32_to_i64", "i64_to_f32", "i64_to_i8", "u8_to_i32", "bool_to_f32"}
_QUICK_CASTS |= {"f32_to_f8e4m3", "f8e4m3_to_f32", "f32_to_f8e5m2", "f8e5m2_to_f32"}


def cases() -> Iterator[Case]:
    for op, operation in OPERATIONS.items():
        if op not in ("cast", "bitcast"):
            for dtype in (dtype for dtype in DType if dtype in operation.accepts):
                quick = dtype in _QUICK or f"{op}/{dtype}" in _QUICK_OTHERS
                yield _operation(op, dtype).case(f"scalar/{op}/{dtype}", quick)
    for source, result in itertools.permutations(DType, 2):
        pair = f"{source}_to_{result}"
        if source.casts_directly_to(result):
            yield _cast(source, result).case(f"scalar/cast/{pair}", pair in _QUICK_CASTS)
        if source.bits == result.bits and DType.BOOL not in (source, result):
            test = _pointwise(f"bitcast(a[i], {result})", result, [source])
            yield test.case(f"scalar/bitcast/{pair}", pair == "f32_to_i32")
    for dtype in DType:
        yield _constants(dtype).case(f"scalar/constants/{dtype}", dtype in _QUICK)
    yield from _combinations()


def _pointwise(
    expression: str,
    result: DType,
    dtypes: Sequence[DType],
    tolerance: Tolerance | None = None,
    edges: Sequence[Number] = (),
) -> KernelTest:
    # Three operands take every third edge value, or there would be too many combinations.
    choices = [data.edge_values(dtype) for dtype in dtypes]
    choices = [c[:: 3 if len(dtypes) == 3 and len(c) > 20 else 1] for c in choices]
    rows = list(itertools.product(*([edges] if edges else choices)))
    count = len(rows) + _RANDOM_VALUES
    names = "abc"[: len(dtypes)]
    inputs = ", ".join(f"{x}: {dtype}[{count}]" for x, dtype in zip(names, dtypes, strict=True))
    body = f"parallel i < {count}:\n  y[i] = {expression}"
    rest = data.between(0, 127) if edges and result.is_integer else data.spread
    fillers = {x: data.starting_with([row[n] for row in rows], rest) for n, x in enumerate(names)}
    text = kernel_text(inputs, f"y: {result}[{count}]", body)
    return KernelTest(text, fillers=fillers, tolerance=tolerance or Tolerance())


def _operation(op: str, dtype: DType) -> KernelTest:
    arity = OPERATIONS[op].arity
    dtypes = [DType.BOOL, dtype, dtype] if op == "select" else [dtype] * arity
    expression = f"{op}({', '.join(f'{name}[i]' for name in 'abc'[:arity])})"
    result = DType.BOOL if op in COMPARISONS else dtype
    return _pointwise(expression, result, dtypes, _TOLERANCES.get(op))


def _cast(source: DType, result: DType) -> KernelTest:
    edges: list[Number] = []
    if source.is_float and result.is_integer:
        # What is out of range has no specified result.
        near_ends = [result.highest * 0.75, result.highest * 0.5, result.lowest, 126.9]
        numbers = [source.convert(x) for x in (*data.edge_values(source), *near_ends)]
        edges = [x for x in numbers if result.lowest - 1 < x < result.highest + 1]
    elif source.is_float8:
        edges = [*data.every_value(source)]
    elif result.is_float8:
        edges = [*data.edge_values(source), *data.rounding_boundaries(result)]
    elif result.is_half:
        unit = 2.0 ** (-11 if result is DType.F16 else -8)
        ties = [1 + unit, 1 + 3 * unit, 1 + unit + 2**-23, 65519.9, 65520.0, 2**-25, 3 * 2**-25]
        edges = [*data.edge_values(source), *ties, *(-tie for tie in ties)]
    elif source.is_integer and result.is_float:
        edges = [*data.edge_values(source), 2**24 + 1, 2**24 + 3, 2**53 + 1, 2**60 + 2**36 + 1]
    return _pointwise(f"{result}(a[i])", result, [source], edges=edges)


def _constants(dtype: DType) -> KernelTest:
    numbers = [number_text(dtype.convert(x), dtype) for x in data.edge_values(dtype)]
    stores = "".join(f"\n  y[{n}, i] = {number}" for n, number in enumerate(numbers))
    return KernelTest(kernel_text("", f"y: {dtype}[{len(numbers)}, 3]", f"parallel i < 3:{stores}"))


def _combinations() -> Iterator[Case]:
    """Sequences of operations that a vendor's optimiser may wrongly simplify."""
    f32, i8, i32, u8 = DType.F32, DType.I8, DType.I32, DType.U8
    for name, expression, result, dtypes in (
        ("no_contraction", "a[i] * b[i] + c[i]", f32, [f32] * 3),
        ("no_reassociation", "(a[i] + b[i]) - a[i]", f32, [f32] * 2),
        ("no_reciprocal", "a[i] / 3.0", f32, [f32]),
        ("zero_is_not_neutral", "(a[i] + 0.0) + b[i] * 0.0", f32, [f32] * 2),
        ("f16_round_trip", "a[i] - f32(f16(a[i]))", f32, [f32]),
        ("bf16_round_trip", "a[i] - f32(bf16(a[i]))", f32, [f32]),
        ("f8e4m3_round_trip", "a[i] - f32(f8e4m3(a[i]))", f32, [f32]),
        ("f8e5m2_round_trip", "a[i] - f32(f8e5m2(a[i]))", f32, [f32]),
        ("i8_wraps_before_widening", "i32(a[i] * b[i] + a[i])", i32, [i8] * 2),
        ("u8_wraps_before_comparing", "a[i] + b[i] < a[i]", DType.BOOL, [u8] * 2),
        ("signed_overflow_wraps", "a[i] + 1 < a[i]", DType.BOOL, [i32]),
        ("constant_divisors", "a[i] / 4 + a[i] % 8 + a[i] / -3 + a[i] / 0", i32, [i32]),
        ("constant_shifts", "(a[i] << 32) ^ (a[i] >> 40) ^ (a[i] << 3)", i32, [i32]),
        ("not_is_logical", "i32(~(a[i] < b[i]))", i32, [f32] * 2),
    ):
        yield _pointwise(expression, result, dtypes).case(f"scalar/{name}", quick=True)
    for dtype, values in (
        (DType.F32, (0.1, -0.0, math.inf, 1e-40)),
        (DType.F64, (0.1, 1e300, math.nan)),
        (DType.I64, (1, -7, 2**40 + 1, -(2**63))),
    ):
        body = f"parallel i < 5:\n  y[i] = a[i] * {dtype}($factor)"
        text = kernel_text(f"a: {dtype}[5], $factor", f"y: {dtype}[5]", body)
        test = KernelTest(text, [{"factor": value} for value in values])
        yield test.case(f"scalar/argument/{dtype}", quick=True)
