"""Moving a gather's NaN for a bad index from a matmul's operand to its result.

The operand is then read as it is stored. The result is the same, since one NaN spoils a whole sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Contraction, Loop, needed_for
from polyfuse.core.ir.scalar import Const, Op, Value, select
from polyfuse.core.target.access import dependence
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.matmul import Matmul

_KEEP_NAN = "add", "sub", "mul", "cast"


def with_nans_last(nest: Loop) -> Loop:
    """In attention, the NaN of a key or of its value goes to that key's products."""
    if (attention := BlockAttention.of(nest)) is not None:
        varying, along = (
            dependence(nest),
            {attention.column, *(x.depth for x in attention.products)},
        )
        operands = [x for x in attention.operands if attention.key in varying[x]]
        choices = _choices(nest, operands, lambda x: along.isdisjoint(varying.get(x, ())))
    elif (matmul := Matmul.of(nest)) is not None and matmul.stage.extent.interval[0] > 0:
        body = matmul.stage.body
        choices = _choices(nest, [matmul.left, matmul.right], lambda x: x not in body)
        choices = [choice for choice in choices if choice in body]
    else:
        return nest
    return rewrite(nest, _NansLast, nest, choices) if choices else nest


def _choices(nest: Loop, operands: Iterable[Value], is_fixed: Callable[[Value], bool]) -> list[Op]:
    """The selections of a NaN that is sure to reach an operand, by a condition that `is_fixed`."""
    reached, choices = set(operands), []
    for op in reversed([s for s in nest.statements() if isinstance(s, Op)]):
        if op not in reached or not op.dtype.is_float or op.dtype.is_float8:
            continue
        if op.op in _KEEP_NAN:
            reached.update(op.args)
        elif op.op == "select" and is_fixed(op.args[0]) and _is_nan(op.args[2]):
            choices.append(op)
    return choices


def _is_nan(value: Value) -> bool:
    return isinstance(value, Const) and math.isnan(value.value)


class _NansLast(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        nest: Loop,
        choices: Collection[Op],
    ) -> None:
        super().__init__(builder, symbols)
        self._nest, self._choices = nest, choices

    def op(self, old: Op, args: list[Value]) -> Value:
        return args[1] if old in self._choices else super().op(old, args)

    def stage(self, old: Loop) -> None:
        super().stage(old)
        if isinstance(old, Contraction):
            conditions = [*dict.fromkeys(choice.args[0] for choice in self._choices)]
            self.copy(needed_for(conditions, self._nest.statements()))
            for result, condition in itertools.product(
                [x.results[0] for x in old.dots], conditions
            ):
                total = select(self.value(condition), self.value(result), math.nan)
                self.values[result] = self.builder.place(total)
