"""Bounds on values that are whole numbers, such as the fields that a packed weight is cut into."""

from __future__ import annotations

import math
import operator

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Const, IndexValue, Op, Value

Range = tuple[int, int]

# Every whole number up to this magnitude is a value of the type.
_EXACT_UP_TO = {DType.BF16: 1 << 8, DType.F16: 1 << 11, DType.F32: 1 << 24, DType.F64: 1 << 53}
_DEPTH = 8


def value_range(value: Value, depth: int = _DEPTH) -> Range | None:
    """The least and the greatest that it can be. None for a float that may not be whole."""
    found = None
    if isinstance(value, Const) and float(value.value).is_integer():
        found = int(value.value), int(value.value)
    elif isinstance(value, IndexValue) and all(map(math.isfinite, value.index.interval)):
        found = int(value.index.interval[0]), int(value.index.interval[1])
    elif isinstance(value, Op) and depth:
        args = value.args[value.op == "select" :]
        known = [r for r in (value_range(arg, depth - 1) for arg in args) if r is not None]
        found = _before_wrapping(value, *known) if len(known) == len(args) else None
    if found is not None and holds_all(value.dtype, found):
        return found
    return None if value.dtype.is_float else (int(value.dtype.lowest), int(value.dtype.highest))


def holds_all(dtype: DType, numbers: Range) -> bool:
    """Whether each whole number of the range is a value of this type."""
    if dtype.is_float:
        return max(map(abs, numbers)) <= _EXACT_UP_TO.get(dtype, 0)
    return dtype.lowest <= numbers[0] and numbers[1] <= dtype.highest


def _before_wrapping(op: Op, a: Range, b: Range = (0, 0), *others: Range) -> Range | None:
    if op.op == "cast":
        return a
    if op.op == "select":
        return min(a[0], b[0]), max(a[1], b[1])
    if op.op in ("add", "sub", "mul"):
        corners = [getattr(operator, op.op)(x, y) for x in a for y in b]
        return min(corners), max(corners)
    if op.dtype.is_float:
        return None
    if op.op == "and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if op.op in ("or", "xor") and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    if op.op == "shr" and b[0] == b[1] and 0 <= b[0] < op.dtype.bits:
        return a[0] >> b[0], a[1] >> b[0]
    if op.op in ("div", "rem") and a[0] >= 0 and b[0] > 0:
        return 0, a[1] // b[0] if op.op == "div" else b[1] - 1
    return None
