"""Recognising the standard combiners, for which a target may have faster code.

They are known by identity: a combiner that only has such a name is not one of them.
"""

from __future__ import annotations

from polyfuse.core.ir import combiners
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Reduce, Scan
from polyfuse.core.ir.scalar import Const, Op, Value

_FLOATS = (DType.F32, DType.F64)
_POSITIONS = (DType.I32, DType.I64)


def is_moments(combiner: Combiner) -> bool:
    return any(combiner is combiners.moments(dtype) for dtype in _FLOATS)


def is_online_softmax(combiner: Combiner) -> bool:
    return any(combiner is combiners.online_softmax(dtype) for dtype in _FLOATS)


def extreme_kind(combiner: Combiner) -> tuple[str, bool] | None:
    """For an argmax or an argmin: "max" or "min", and whether the last of several ties wins."""
    op, last = combiner.name[-3:], combiner.name.startswith("last")
    if op not in ("min", "max") or len(combiner.dtypes) != 2:
        return None
    value, position = combiner.dtypes
    if value.is_storage_only or value.is_bool or position not in _POSITIONS:
        return None
    return (op, last) if combiner is combiners.extreme(op, value, position, last) else None


def takes_single_elements(statement: Reduce | Scan, masked: bool = False) -> bool:
    """Whether moments take `(x, 0, 1)`, or an online softmax `(x, 1)`, and not partial results.

    With `masked`, a `select` may also make the count 0, as it does past the end of a part.
    """
    if not is_moments(statement.combiner) and not is_online_softmax(statement.combiner):
        return False
    _, *deviations, count = map(_possible_constants, statement.values)
    return deviations in ([], [{0}]) and count <= ({0, 1} if masked else {1})


def is_welford(statement: Reduce | Scan, masked: bool = False) -> bool:
    """Whether Welford's update can stand in for each join: these are moments of single elements."""
    return is_moments(statement.combiner) and takes_single_elements(statement, masked)


def _possible_constants(value: Value) -> set[float | None]:
    """None stands for any value that is not a constant."""
    if isinstance(value, Op) and value.op == "select":
        return _possible_constants(value.args[1]) | _possible_constants(value.args[2])
    return {value.value if isinstance(value, Const) else None}
