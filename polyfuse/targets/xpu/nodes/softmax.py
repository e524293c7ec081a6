"""The running maximum and sum of a softmax whose scores come a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

from polyfuse.sdk import BlockAttention, DType, Value, apply, combiners, select
from polyfuse.targets.xpu.arithmetic import value_type
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.statements import Statements

F32 = DType.F32
MAXIMUM, SUM = combiners.simple("max", F32), combiners.simple("add", F32)
_EXPONENT = 0x7F800000


class OnlineSoftmax:
    """For `width` queries. A work-item keeps the `total` of its own keys alone."""

    def __init__(self, statements: Statements, attention: BlockAttention, width: int) -> None:
        index = statements.index
        self._arithmetic, self._function = statements.arithmetic, index.function
        constant, type = self._function.module.constant, value_type(F32, width)
        self._top, self._total = (self._function.variable(x, type) for x in ("top", "total"))
        self._function.write(self._top, constant(type, -math.inf))
        self._function.write(self._total, constant(type, 0.0))
        # Weights are scaled by a power of two, so that no sum overflows where the mean does not.
        # Sums of f16 values cannot, and weights in f16 would lose their digits.
        self.scale = constant(type.times(1), 1.0)
        if attention.operands[-1].dtype is not DType.F16:
            keys = self._arithmetic.cast(index(attention.key.extent), index.dtype, F32)
            self.scale = self._of(_below_reciprocal, keys)

    def _of(self, function: Callable[..., Value], *args: Id) -> Id:
        return self._arithmetic.formula(function, F32, *args)

    @property
    def top(self) -> Id:
        return self._function.read(self._top)

    @property
    def total(self) -> Id:
        return self._function.read(self._total)

    def raise_top(self, block_top: Id) -> Id:
        """Take in a block's maximum, and give the factor for all that was summed before."""
        old = self.top
        self._function.write(self._top, top := self._arithmetic.apply("max", F32, old, block_top))
        factor = self._of(_power, old, top)
        self._function.write(self._total, self._arithmetic.apply("mul", F32, self.total, factor))
        return factor

    def powers(self, scores: Id) -> Id:
        return self._of(_power, scores, self.top)

    def add(self, powers: Id) -> None:
        self._function.write(self._total, self._arithmetic.apply("add", F32, self.total, powers))

    def results(self, top: Id, total: Id, weighted: Id) -> list[Id]:
        """Those of `attend`, from the total of all the keys and their scaled weighted sum."""
        inverse = self._of(lambda x, scale: 1 / (select(x.eq(0), 1, x) * scale), total, self.scale)
        mean = self._arithmetic.apply("mul", F32, weighted, inverse)
        return [mean, self._of(_log_sum, top, total), top, total]


def _below_reciprocal(count: Value) -> Value:
    return 0.5 / (apply("max", count, 1).bitcast(DType.I32) & _EXPONENT).bitcast(F32)


def _power(score: Value, top: Value) -> Value:
    return apply("exp", score - select(top.eq(-math.inf), 0, top))


def _log_sum(top: Value, total: Value) -> Value:
    return select(abs(top).eq(math.inf), top, top + apply("log", total))
