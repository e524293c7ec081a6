"""Reading version 1 of the text, in which matmuls and attention were marked by two combiners."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from polyfuse.core.ir.builder import Copier, rewrite
from polyfuse.core.ir.combiners import Combiner, State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Loop, Reduce, Store, loaded
from polyfuse.core.ir.nest_verifier import verify_scopes
from polyfuse.core.ir.scalar import Const, Indirect, Op, Value, apply, const, select

OLD_VERSIONS = (1,)


@cache
def old_combiner(name: str, dtype: DType) -> Combiner | None:
    """`attend` joined a maximum, a sum of weights, and a sum of weighted values."""

    def attend(a: State, b: State) -> State:
        top = apply("max", a[0], b[0])
        p, q = (select(x[0].eq(dtype.lowest), 0, apply("exp", x[0] - top)) for x in (a, b))
        return top, a[1] * p + b[1] * q, a[2] * p + b[2] * q

    if dtype not in (DType.F32, DType.F64):
        return None
    zero = const(0, dtype)
    if name == "attend":
        return Combiner.of("weighted_sum", [const(dtype.lowest, dtype), zero, zero], attend)
    return Combiner.of("sum", [zero], lambda a, b: [a[0] + b[0]]) if name == "dot" else None


def migrated(nest: Loop) -> Loop:
    """The nest with a node for each marked stage that is one. The others stay plain reductions."""
    stages = (s for s in nest.statements() if isinstance(s, Loop))
    if not any(_marked(stage, "dot") or _marked(stage, "attend") for stage in stages):
        return nest
    verify_scopes(nest)
    return rewrite(nest, _Migration)


def _marked(stage: Loop, name: str) -> Reduce | None:
    """The stage's only reduction, if it has the old combiner of this name."""
    allowed = (Value, Indirect, Store, Loop) if name == "attend" else (Value, Indirect)
    match [s for s in stage.body if not isinstance(s, allowed)]:
        case [Reduce(combiner, values) as old] if combiner is old_combiner(name, values[0].dtype):
            if name == "dot":
                return old if isinstance(values[0], Op) and values[0].op == "mul" else None
            is_unweighted = isinstance(values[1], Const) and values[1].value == 1
            return old if stage.stages and is_unweighted else None
    return None


class _Migration(Copier):
    def stage(self, old: Loop) -> None:
        marked = _marked(old, "dot") or _marked(old, "attend")
        if marked is None:
            return super().stage(old)
        with self.builder.stage([axis.extent for axis in old.axes]) as at:
            self.symbols.update(zip(old.axes, at, strict=True))
            self.copy(s for s in old.body if s is not marked)
            self.builder.origin = marked.origin
            self.values.update(zip(marked.results, self._node(marked), strict=True))

    def _node(self, old: Reduce) -> Sequence[Value]:
        match old.values:
            case [Op("mul", (a, b))]:
                left, right = _unwidened(a), _unwidened(b)
                operands = (left, right) if left.dtype is right.dtype else (a, b)
                return [self.builder.dot(self.value(operands[0]), self.value(operands[1]))]
        score, value = self.value(old.values[0]), self.value(_unwidened(old.values[2]))
        mean, _, top, total = self.builder.attend(score, value, skips_hidden=True)
        return top, total, mean * total


def _unwidened(value: Value) -> Value:
    return value if (load := loaded(value)) is None else load
