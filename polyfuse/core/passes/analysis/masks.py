"""Finding where a mask makes a term of attention vanish, whatever its query and key are."""

from __future__ import annotations

import math

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Attend
from polyfuse.core.ir.ranges import value_range
from polyfuse.core.ir.scalar import Const, Load, Op, Value
from polyfuse.core.target.access import dependence
from polyfuse.core.target.attention import BlockAttention, WeightedSum

# Any one of these hides a term: a bool that has this truth, or with None a float that is -inf.
Causes = dict[tuple[Value, bool | None], None]

# Products of a few numbers below this are far from overflowing an f32.
ORDINARY = 1e8
_LARGEST = 1e38


class Masks:
    """`causes` hide a term of each sum, provided that each value in `limits` is below its limit.

    That proviso is for attention that is written out, which lets a NaN or an infinity through its
    mask, as 0 * NaN or as NaN - inf.
    """

    def __init__(self, attention: BlockAttention) -> None:
        self._attention, self._varying = attention, dependence(attention.nest)
        self._products = {product.result: product for product in attention.products}
        self._scored = attention.scored
        self._is_exempt = attention.attend is not None and attention.attend.skips_hidden
        self.limits: dict[Value, float] = {}
        first, *others = map(self._vanishes, attention.sums)
        self.causes: Causes = {x: None for x in first if all(x in each for each in others)}

    def _vanishes(self, term: WeightedSum) -> Causes:
        others = [x for x in (term.values, term.factor) if x is not None]
        if not all(self._is_finite(x) for x in others):
            return {}
        is_score = isinstance(term.statement, Attend)
        return self._equals(term.weight, -math.inf if is_score else 0)

    def _equals(self, value: Value, number: float) -> Causes:
        """What makes the value this number, which is -inf or 0."""
        match value:
            case Op("cast", (inner,)) if inner.dtype.is_float and not value.dtype.is_float8:
                return self._equals(inner, number)
            case Op("select", (condition, first, second)):
                for truth, chosen, other in (True, first, second), (False, second, first):
                    if isinstance(chosen, Const) and chosen.value == number:
                        own: Causes = (
                            {} if condition in self._scored else {(condition, truth): None}
                        )
                        return own | self._further(other, number, own)
            case Op("exp", (inner,)) if number == 0:
                return self._equals(inner, -math.inf)
            case Op("sub", (inner, shift)) if number and shift not in self._scored:
                return self._given(self._equals(inner, number), shift, math.inf)
            case Op("add", (first, second)) if not number:
                causes, others = self._equals(first, 0), self._equals(second, 0)
                return {cause: None for cause in causes if cause in others}
            case Op("mul" | "div", (inner, Const(scale))) if 0 < abs(scale) < math.inf:
                return self._equals(inner, number) if scale > 0 or not number else {}
            case Op("neg", (inner,)) if not number:
                return self._equals(inner, number)
            case Op("add" | "mul" as op, (first, second)) if (op == "add") == bool(number):
                return self._given(self._equals(first, number), second) or self._given(
                    self._equals(second, number), first
                )
            case Load() if number and self._is_shared(value):
                return {(value, None): None}
        return {}

    def _further(self, value: Value, number: float, known: Causes) -> Causes:
        """Causes besides those known. If there are none, nothing more need be below a limit."""
        limits = dict(self.limits)
        if not (causes := self._equals(value, number)).keys() - known.keys():
            self.limits = limits
        return causes

    def _is_shared(self, bias: Load) -> bool:
        """Whether so many scores use each element that looking for masks in it costs little."""
        a = self._attention
        return (
            a.key in self._varying[bias]
            and not {*a.batches, a.query} - {None} <= self._varying[bias]
        )

    def _given(self, causes: Causes, other: Value, limit: float | None = None) -> Causes:
        """The causes, if `other` can be kept finite."""
        if causes and limit is not None and not self._is_exempt:
            self._limit(other, limit)
        return causes if causes and (limit is not None or self._is_finite(other)) else {}

    def _limit(self, value: Value, limit: float) -> float:
        self.limits[value] = min(self.limits.get(value, math.inf), limit)
        return limit

    def _is_finite(self, value: Value) -> bool:
        return self._is_exempt or self._magnitude(value) < _LARGEST

    def _magnitude(self, value: Value) -> float:
        """A bound on the absolute value; infinite if there is none, or if it may be a NaN."""
        if (product := self._products.get(value)) is not None:
            depth = min(product.depth.extent.interval[1], 2**31)
            return depth * self._magnitude(product.queries) * self._magnitude(product.keys)
        if not value.dtype.is_float:
            return max(map(abs, value_range(value) or (value.dtype.lowest, value.dtype.highest)))
        if isinstance(value, Const):
            return abs(value.value) if math.isfinite(value.value) else math.inf
        square = {self._attention.query, self._attention.key} <= self._varying.get(value, set())
        if value not in self._scored and not square:
            return self._limit(value, ORDINARY)
        if not isinstance(value, Op):
            return math.inf
        sizes = [self._magnitude(part) for part in value.args[value.op == "select" :]]
        if not all(size < _LARGEST for size in sizes):
            return math.inf
        match value.op, value.args[-1]:
            case "cast", _ if value.dtype in (DType.F32, DType.BF16):
                return 2 * sizes[0]
            case "add" | "sub" | "neg" | "abs" | "min" | "max" | "select", _:
                return sum(sizes)
            case "mul", _:
                return sizes[0] * sizes[1]
            case "div", Const(divisor) if divisor:
                return sizes[0] / abs(divisor)
            case "tanh", _:
                return 1
        return math.inf
