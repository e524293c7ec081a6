"""Moving a gather's NaN for a bad index from a matmul's operand to its result.

The operand is then read as it is stored. The result is the same, since one NaN spoils a whole sum.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Attend, Dot, Loop
from polyfuse.core.ir.scalar import Const, Op, Value, select
from polyfuse.core.target.matmul import Matmul

_KEEP_NAN = "add", "sub", "mul", "cast"


def with_nans_last(nest: Loop) -> Loop:
    if (matmul := Matmul.of(nest)) is None or matmul.stage.extent.interval[0] < 1:
        return nest
    reached, choices = {matmul.left, matmul.right}, []
    for op in reversed([s for s in nest.statements() if isinstance(s, Op)]):
        if op not in reached or not op.dtype.is_float or op.dtype.is_float8:
            continue
        if op.op in _KEEP_NAN:
            reached.update(op.args)
        elif op.op == "select" and op.args[0] not in matmul.stage.body and _is_nan(op.args[2]):
            if op in matmul.stage.body:
                choices.append(op)
    return rewrite(nest, _NansLast, choices) if choices else nest


def _is_nan(value: Value) -> bool:
    return isinstance(value, Const) and math.isnan(value.value)


class _NansLast(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], choices: Collection[Op]
    ) -> None:
        super().__init__(builder, symbols)
        self._choices = choices

    def op(self, old: Op, args: list[Value]) -> Value:
        return args[1] if old in self._choices else super().op(old, args)

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        (total,) = super().node_sum(old)
        for condition in dict.fromkeys(choice.args[0] for choice in self._choices):
            total = select(self.value(condition), total, math.nan)
        return [total]
