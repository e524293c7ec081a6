"""Strides, masks, indirect access, symbolic sizes and kernels of several stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import ACCUMULATIONS
from polyfuse_conformance.bench import Case
from polyfuse_conformance.ir import data
from polyfuse_conformance.ir.harness import KernelTest, Tolerance, kernel_text
from polyfuse_conformance.ir.written import cases_in


def cases() -> Iterator[Case]:
    yield from cases_in("accesses.ir", "access")
    for mode, dtype in itertools.product(ACCUMULATIONS, ("i32", "i64", "f32", "f64")):
        quick = dtype == "f32" or (mode, dtype) == ("add", "i64")
        yield _accumulation(mode, dtype).case(f"access/accumulate/{mode}/{dtype}", quick)
    for element in DType:
        quick = element in (DType.BOOL, DType.F8E4M3)
        yield _every_access(element).case(f"access/every_kind/{element}", quick)


def _accumulation(mode: str, dtype: str) -> KernelTest:
    body = f"parallel i < 1031:\n  y[position(at[i], 9) if keep[i]] {mode}= x[i]"
    inputs = f"x: {dtype}[1031], at: i64[1031], keep: bool[1031], y: {dtype}[9]"
    values = data.sprinkled(data.among(1, -1), 2, 3, 5) if mode == "mul" else data.between(-99, 99)
    if dtype.startswith("f"):
        values = data.sprinkled(values, *[float("nan")] * 4)
    fillers = {"x": values, "y": data.between(1, 9), "at": data.between(0, 8)}
    return KernelTest(kernel_text(inputs, "", body), [{}], fillers, Tolerance(either_zero=True))


def _every_access(dtype: DType) -> KernelTest:
    body = """
        parallel i < 77:
          dense[i] = x[i]
          strided[2 * i] = x[3 * i]
          masked[i if keep[i]] = x[i - 5 if i >= 5]
          gathered[i] = x[position(at[i], 231)]
    """
    outputs = [f"{name}: {dtype}[160]" for name in ("dense", "strided", "masked", "gathered")]
    text = kernel_text(f"x: {dtype}[231], keep: bool[77], at: i32[77]", ", ".join(outputs), body)
    return KernelTest(text, fillers={"at": data.between(0, 230)})
