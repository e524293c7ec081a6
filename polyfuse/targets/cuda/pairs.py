"""Finding the arithmetic on halves that the GPU can do two at a time.

A sum or a product of halves rounds to the same half whether or not it is first rounded to an f32.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from polyfuse.sdk import Const, DType, Loop, Op, Statement, Value, operands


@dataclass(frozen=True)
class Pairs:
    """`fused` has each such half as `a * b + c`. Nothing else needs the f32s that are `unused`."""

    fused: dict[Op, tuple[Value, Value, Value]]
    unused: set[Value]

    @staticmethod
    def of(nest: Loop) -> Pairs:
        readers: dict[Value, list[Statement]] = defaultdict(list)
        ops = [x for x in nest.statements() if isinstance(x, Op)]
        for statement in nest.statements():
            for value in operands(statement):
                readers[value].append(statement)
        fused = {op: terms for op in ops if (terms := _as_fma(op)) and readers[op.args[0]] == [op]}
        unused: set[Value] = {op.args[0] for op in fused}
        widened = (x for op in unused if isinstance(op, Op) for x in op.args if isinstance(x, Op))
        return Pairs(fused, unused | {x for x in widened if unused.issuperset(readers[x])})


def _as_fma(cast: Op) -> tuple[Value, Value, Value] | None:
    half, wide = cast.dtype, cast.args[0]
    if cast.op != "cast" or not half.is_half or not isinstance(wide, Op) or len(wide.args) != 2:
        return None
    a, b = (_narrowed(x, half) for x in wide.args)
    if a is None or b is None:
        return None
    one, minus_one, minus_zero = (Const(x, half) for x in (1.0, -1.0, -0.0))
    return {"add": (a, one, b), "sub": (b, minus_one, a), "mul": (a, b, minus_zero)}.get(wide.op)


def _narrowed(value: Value, half: DType) -> Value | None:
    if isinstance(value, Const):
        return Const(value.value, half) if half.convert(value.value) == value.value else None
    is_widened = isinstance(value, Op) and value.op == "cast" and value.args[0].dtype is half
    return value.args[0] if isinstance(value, Op) and is_widened else None
