"""Combiners: how a reduction or a scan joins two partial results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.scalar import Const, Op, Slot, Value, apply, const, reapply, select

State = Sequence[Value]


@dataclass(frozen=True, eq=False)
class Combiner:
    """An associative function of two tuples, with an identity; a reduction's also commutes.

    `results` are expressions of `left`, `right` and constants. `name` is only a label.
    """

    name: str
    left: tuple[Slot, ...]
    right: tuple[Slot, ...]
    results: tuple[Value, ...]
    identity: tuple[Const, ...]

    @staticmethod
    def of(name: str, identity: Sequence[Const], join: Callable[[State, State], State]) -> Combiner:
        left, right = (tuple(Slot(x.dtype) for x in identity) for _ in range(2))
        return Combiner(name, left, right, tuple(join(left, right)), tuple(identity))

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(slot.dtype for slot in self.left)

    @cached_property
    def op(self) -> str | None:
        """The scalar operation, if the combiner is nothing but that one."""
        only = self.results[0]
        if len(self.results) == 1 and isinstance(only, Op) and len(only.args) == 2:
            if only.args[0] is self.left[0] and only.args[1] is self.right[0]:
                return only.op
        return None

    @cached_property
    def body(self) -> tuple[Op, ...]:
        """The operations that compute `results`, each after its operands."""
        ordered: dict[Op, None] = {}

        def visit(value: Value) -> None:
            if isinstance(value, Op) and value not in ordered:
                for arg in value.args:
                    visit(arg)
                ordered[value] = None

        for result in self.results:
            visit(result)
        return tuple(ordered)

    def __call__(self, left: State, right: State) -> tuple[Value, ...]:
        """Expressions for the join of two states; `left` holds the earlier elements."""
        values: dict[Value, Value] = dict(zip(self.left + self.right, [*left, *right], strict=True))
        for op in self.body:
            values[op] = reapply(op, [values.get(arg, arg) for arg in op.args])
        return tuple(values.get(result, result) for result in self.results)


SIMPLE_COMBINERS = ("add", "mul", "min", "max", "and", "or", "xor")


@cache
def simple(op: str, dtype: DType) -> Combiner:
    """The combiner that is one of `SIMPLE_COMBINERS`."""
    identities: dict[str, Number] = {"mul": 1, "min": dtype.highest, "max": dtype.lowest, "and": -1}
    identity = const(identities.get(op, 0), dtype)
    return Combiner.of(op, [identity], lambda a, b: [apply(op, a[0], b[0])])


def extreme(op: str, dtype: DType, position: DType, last: bool = False) -> Combiner:
    """`(value, position)` of the "max" or "min": NaN beats all, and the first or last tie wins."""
    return _extreme(op, dtype, position, last)  # `cache` would tell keywords from positions.


@cache
def _extreme(op: str, dtype: DType, position: DType, last: bool) -> Combiner:
    def join(a: State, b: State) -> State:
        beats = a[0] > b[0] if op == "max" else a[0] < b[0]
        ties = a[0].eq(b[0]) | (a[0].isnan() & b[0].isnan())
        preferred = a[1] > b[1] if last else a[1] < b[1]
        keep = beats | (a[0].isnan() & ~b[0].isnan()) | (ties & preferred)
        return select(keep, a[0], b[0]), select(keep, a[1], b[1])

    # The identity has the worst position too, so that it loses every tie.
    worst = dtype.lowest if op == "max" else dtype.highest
    identity = const(worst, dtype), const(-1 if last else position.highest, position)
    return Combiner.of(f"{'last_' if last else ''}arg{op}", identity, join)


@cache
def moments(dtype: DType) -> Combiner:
    """`(mean, sum of squared deviations, count)`, joined as by Welford and Chan."""

    def join(a: State, b: State) -> State:
        count = a[2] + b[2]
        share = b[2] / apply("max", count, 1)
        delta = b[0] - a[0]
        step = delta * share
        # A side that is empty must not turn the other's infinity, or its square, into NaN.
        spread = select((a[2] * b[2]).eq(0), 0, delta * step * a[2])
        return select(b[2].eq(0), a[0], a[0] + step), a[1] + b[1] + spread, count

    return Combiner.of("moments", [const(0, dtype)] * 3, join)


@cache
def softmax_mean(dtype: DType) -> Combiner:
    """`(weighted mean, log-sum-exp, maximum, sum of weights)`, which defines `Attend`.

    A score x weighs exp(x - maximum), and enters as `(value, x, x, 1)`. A mean, unlike a sum of
    weighted values, cannot overflow. It is 0 if every score is -inf.
    """

    def join(a: State, b: State) -> State:
        top = apply("max", a[2], b[2])
        p, q = (select(x[2].eq(dtype.lowest), 0, apply("exp", x[2] - top) * x[3]) for x in (a, b))
        total = p + q
        divisor = select(total.eq(0), 1, total)
        log_sum = select(abs(top).eq(dtype.highest), top, top + apply("log", total))
        return a[0] * (p / divisor) + b[0] * (q / divisor), log_sum, top, total

    zero, lowest = const(0, dtype), const(dtype.lowest, dtype)
    return Combiner.of("softmax_mean", [zero, lowest, lowest, zero], join)


@cache
def online_softmax(dtype: DType) -> Combiner:
    """`(maximum, sum of exp(x - maximum))` in one pass. An element x enters as `(x, 1)`."""

    def join(a: State, b: State) -> State:
        shrink = apply("exp", select(a[0].eq(b[0]), 0, -abs(a[0] - b[0])))
        total = select(a[0] < b[0], a[1] * shrink + b[1], b[1] * shrink + a[1])
        return apply("max", a[0], b[0]), total

    return Combiner.of("online_softmax", [const(dtype.lowest, dtype), const(0, dtype)], join)
