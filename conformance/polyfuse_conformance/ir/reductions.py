"""Every reduction and scan, over awkward lengths, along rows and along columns.

The inputs are chosen so that the order of joining does not matter, wherever that is possible.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from polyfuse.core.ir.dtypes import DType
from polyfuse_conformance.bench import Case
from polyfuse_conformance.ir import data
from polyfuse_conformance.ir.harness import KernelTest, Tolerance, kernel_text

SYMBOLIC_LENGTHS = (0, 1, 2, 3, 77, *(2**p + d for p in (3, 4, 5, 6, 7, 8, 10) for d in (-1, 0, 1)))
STATIC_LENGTHS = (2, 16, 31, 77, 256, 1025)

_EITHER_ZERO = Tolerance(either_zero=True)
_CLOSE = Tolerance(ulps=64, absolute=1e-5, either_zero=True)
# Composing maps x -> a*x + b does not commute, so a scan must keep its operands in order.
_CUSTOM = """\
combiner compose(a: {0} = 1, b: {0} = 0)(c, d):
  yield a * c, b * c + d
combiner span(low: {0} = {1}, high: {0} = {2}, count: i32 = 0)(other_low, other_high, more):
  yield min(low, other_low), max(high, other_high), count + more
"""


@dataclass(frozen=True)
class _CombinerTest:
    """A combiner to test. `operands` are expressions of the element `v`; `results` are types."""

    combiner: str
    dtype: DType
    filler: data.Filler
    operands: str = "v"
    results: tuple[DType, ...] = ()
    tolerance: Tolerance = _EITHER_ZERO

    def test(self, kind: str, rows: int, length: int | str, columns: bool = False) -> KernelTest:
        results = self.results or (self.dtype,)
        names = [f"r{n}" for n in range(len(results))]
        layout = f" strides [1, {rows}]" if columns else ""
        lines = [f"parallel i < {rows}:", f"  for j < {length}:", "    v = x[i, j]"]
        lines.append(f"    {', '.join(names)} = {kind} {self.combiner}({self.operands})")
        if kind == "scan":
            shape = f"[{rows}, {length}]{layout}"
            lines += [f"    y{n}[i, j] = {name}" for n, name in enumerate(names)]
        else:
            shape = f"[{rows}]"
            lines += [f"  y{n}[i] = {name}" for n, name in enumerate(names)]
        outputs = ", ".join(f"y{n}: {dtype}{shape}" for n, dtype in enumerate(results))
        text = kernel_text(f"x: {self.dtype}[{rows}, {length}]{layout}", outputs, "\n".join(lines))
        if self.combiner in ("compose", "span"):
            text = _CUSTOM.format(self.dtype, self.dtype.highest, self.dtype.lowest) + text
        calls = [{"n": n} for n in SYMBOLIC_LENGTHS] if length == "n" else [{}]
        return KernelTest(text, calls, {"x": self.filler}, self.tolerance)


def _combiners() -> Iterator[_CombinerTest]:
    for dtype in DType:
        if dtype.is_bool:
            yield _CombinerTest("and", dtype, data.sprinkled(data.among(True), False))
            yield _CombinerTest("or", dtype, data.sprinkled(data.among(False), True))
            yield _CombinerTest("xor", dtype, data.spread)
        elif not dtype.is_storage_only:
            yield from _numeric_combiners(dtype)


def _numeric_combiners(dtype: DType) -> Iterator[_CombinerTest]:
    special = (math.nan, math.nan) if dtype.is_float else ()
    # All on one side of zero, so that a lane that holds 0 in place of the identity would win.
    above, below = data.between(1, 4), data.between(-4, -1)
    yield _CombinerTest("min", dtype, data.sprinkled(above, *special))
    yield _CombinerTest("max", dtype, data.sprinkled(below, *special))
    if dtype.is_float:
        yield _CombinerTest("add", dtype, data.sprinkled(data.between(-9, 9), math.inf))
        yield _CombinerTest("mul", dtype, data.sprinkled(data.among(1, -1), 2, 3, 0.5, 5))
        yield _CombinerTest("moments", dtype, data.between(-9, 30), "v, 0, 1", (dtype,) * 3, _CLOSE)
        logits = data.sprinkled(data.spread, -math.inf, -math.inf)
        yield _CombinerTest("online_softmax", dtype, logits, "v, 1", (dtype,) * 2, _CLOSE)
    else:
        yield _CombinerTest("add", dtype, data.spread)
        yield _CombinerTest("mul", dtype, data.among(1, -1, 3, 5))
        yield _CombinerTest("and", dtype, data.sprinkled(data.among(-1), -2, 77))
        yield _CombinerTest("or", dtype, data.sprinkled(data.among(0), 1, -128))
        yield _CombinerTest("xor", dtype, data.spread)
    for name in ("argmax", "argmin", "last_argmax", "last_argmin"):
        if dtype in (DType.F32, DType.I64) or name == "argmax":
            filler = data.sprinkled(below if name.endswith("max") else above, *special)
            yield _CombinerTest(name, dtype, filler, "v, j", (dtype, DType.I64))
    if dtype in (DType.F32, DType.I32):
        yield _CombinerTest("span", dtype, data.spread, "v, v, 1", (dtype, dtype, DType.I32))


_QUICK = {"add/f32", "max/f32", "argmax/f32", "argmax/i64", "add/i64", "or/bool", "span/i32"}


def cases() -> Iterator[Case]:
    composition = _CombinerTest("compose", DType.I32, data.spread, "v | 1, v", (DType.I32,) * 2)
    for kind, tested in itertools.product(("reduce", "scan"), [*_combiners(), composition]):
        if (kind, tested.combiner) in (("reduce", "compose"), ("scan", "moments")):
            continue
        name = f"{tested.combiner}/{tested.dtype}"
        quick = name in _QUICK or tested is composition
        yield tested.test(kind, 3, "n").case(f"{kind}/{name}/symbolic", quick)
        also_quick = kind == "reduce" and tested.dtype is DType.F32
        for length in STATIC_LENGTHS if quick else (77,):
            test = tested.test(kind, 5, length)
            yield test.case(f"{kind}/{name}/{length}", (quick or also_quick) and length == 77)
        yield tested.test(kind, 19, 77, columns=True).case(f"{kind}/{name}/columns", quick)
        if quick:
            long = replace(tested.test(kind, 1, 70001), every_schedule=name == "add/f32")
            yield long.case(f"{kind}/{name}/long", kind == "reduce" and name == "argmax/f32")
    yield from _particular()


def _particular() -> Iterator[Case]:
    for dtype in (DType.F32, DType.I64):
        worst = _CombinerTest("argmax", dtype, data.among(dtype.lowest), "v, j", (dtype, DType.I64))
        yield worst.test("reduce", 2, 77).case(f"reduce/all_equal_to_the_identity/{dtype}", True)
    for name, rows, length, columns in (("row", 1, 1 << 20, False), ("column", 4, 1 << 18, True)):
        tenths = _CombinerTest("add", DType.F32, data.among(0.1), tolerance=Tolerance(ulps=256))
        test = tenths.test("reduce", rows, length, columns)
        yield test.case(f"reduce/long_sum_is_accurate/{name}", quick=not columns)
    offset = _CombinerTest(
        "moments", DType.F32, data.between(997, 1003), "v, 0, 1", (DType.F32,) * 3
    )
    test = replace(offset.test("reduce", 2, 1500), tolerance=Tolerance(ulps=1024))
    yield test.case("reduce/variance_far_from_zero", quick=True)
