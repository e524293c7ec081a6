"""The statements of nodes, each made together with its definition as an ordinary reduction."""

from __future__ import annotations

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir import combiners
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Attend, Bounds, Dot, Loop, loaded
from polyfuse.core.ir.scalar import Const, Load, Op, Origin, Slot, Value, const, select


def accumulator(dtype: DType) -> DType:
    """The type that products of this type are usually summed in."""
    if dtype.is_float:
        return dtype.arithmetic
    return DType.I32 if DType.I32.holds(dtype) else DType.I64


def make_dot(
    left: Value,
    right: Value,
    total: DType | None = None,
    bounds: Bounds | None = None,
    origin: Origin | None = None,
    needed: Value | None = None,
) -> Dot:
    """`total` is the accumulator's type."""
    total = total or accumulator(left.dtype)
    if left.dtype is not right.dtype or left.dtype.is_bool:
        raise InvalidIR(f"dot takes two numbers of one type, not ({left.dtype}, {right.dtype})")
    if total.bits < 32 or total.is_float != left.dtype.is_float or not total.holds(left.dtype):
        raise InvalidIR(f"products of {left.dtype} cannot be summed in {total}")
    term = _or_else(bounds, left.to(total) * right.to(total), 0)
    combiner = combiners.simple("add", total)
    return Dot(
        combiner,
        (term,),
        (Slot(total),),
        origin,
        left=left,
        right=right,
        bounds=bounds,
        needed=_as_test(needed),
    )


def make_attend(
    score: Value,
    value: Value,
    bounds: Bounds | None = None,
    skips_hidden: bool = False,
    origin: Origin | None = None,
    needed: Value | None = None,
) -> Attend:
    dtype = score.dtype
    if not value.dtype.is_float or dtype is not value.dtype.arithmetic:
        wanted = "a value that is a float, and a score of the type that it is computed in"
        raise InvalidIR(f"attend takes {wanted}, not ({dtype}, {value.dtype})")
    seen = _or_else(bounds, score, dtype.lowest)
    state = _or_else(bounds, value.to(dtype), 0), seen, seen, const(1, dtype)
    return Attend(
        combiners.softmax_mean(dtype),
        state,
        tuple(Slot(dtype) for _ in state),
        origin,
        score=score,
        value=value,
        bounds=bounds,
        needed=_as_test(needed),
        skips_hidden=skips_hidden,
    )


def _as_test(needed: Value | None) -> Value | None:
    if needed is not None and not needed.dtype.is_bool:
        raise InvalidIR(f"needs takes a bool, not {needed.dtype}")
    return None if isinstance(needed, Const) else needed


def _or_else(bounds: Bounds | None, value: Value, outside: float) -> Value:
    if bounds is None:
        return value
    if {end.dtype for end in bounds} not in ({DType.I32}, {DType.I64}):
        raise InvalidIR("a position and its bounds must all be i32, or all be i64")
    position, first, limit = bounds
    return select((first <= position) & (position < limit), value, outside)


def with_dropout(value: Value, kept: Value, scale: Value) -> Value:
    """The value for an `attend` whose weights are dropped unless `kept`, and else scaled."""
    return select(kept, scale, 0) * value.to(scale.dtype)


def without_factor(value: Value) -> tuple[Value, Value | None]:
    """What `with_dropout` was given: the value, and the factor of its weight if it has one."""
    match value:
        case Op("mul", (Op("select", (_, _, Const(0))) as factor, values)):
            match values:
                case Op("cast", (half,)) if half.dtype.is_half:
                    return half, factor
            return values, factor
    return value, None


def direct_loads(loop: Loop) -> list[Load]:
    """The operands of the loop's sums that are plain loads. Targets need these in memory."""
    sums = [s for s in loop.statements() if isinstance(s, (Dot, Attend))]
    operands = (
        x
        for s in sums
        for x in (s.parts[:2] if isinstance(s, Dot) else without_factor(s.value)[:1])
    )
    return [load for load in map(loaded, operands) if load is not None]
