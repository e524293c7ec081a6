"""Attention: the one kind of nest whose stage holds another stage.

    parallel b, query, column:
      for key:
        for depth:
          total = reduce dot(q[b, query, depth] * k[b, key, depth])
        top, weight, sum = reduce attend(score(total), 1, v[b, key, column])

The score does not depend on the column, so a target computes it once for a whole row of results.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from polyfuse.core.ir import combiners
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import (
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    dependencies,
    indices,
    loaded,
)
from polyfuse.core.ir.scalar import Const, IndexValue, Indirect, Load, Op, Value


@dataclass(frozen=True)
class Attention:
    """The parts of such a nest. `q`, `k` and `v` are unmasked, and move evenly along their axes."""

    nest: Loop
    q: Load
    k: Load
    v: Load
    query: Axis | None  # the longest axis that only `q` moves along
    product: Reduce
    fold: Reduce

    @property
    def stage(self) -> Loop:
        return self.nest.stages[0]

    @property
    def key(self) -> Axis:
        return self.stage.axes[0]

    @property
    def depth(self) -> Axis:
        return self.stage.stages[0].axes[0]

    @property
    def column(self) -> Axis:
        return self.nest.axes[-1]

    @property
    def batches(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.nest.axes[:-1] if axis is not self.query)

    @property
    def scoring(self) -> list[Statement]:
        """What the stage does once it has the product: its scores, and any stores."""
        stores = [statement for statement in self.stage.body if isinstance(statement, Store)]
        return needed_for([self.fold.values[0], *stores], self.stage.body)

    @property
    def window(self) -> tuple[Value, Value] | None:
        """The first and the last key, if all scores outside those are -inf. They are i32."""
        match self.fold.values[0]:
            case Op("select", (Op("and", (Op("le", (first, a)), Op("le", (b, last)))), _, other)):
                own = {first, last}.isdisjoint(self.stage.body)
                is_key = a is b and isinstance(a, IndexValue) and a.index == self.key.index
                hides = isinstance(other, Const) and other.value == other.dtype.lowest
                return (first, last) if own and is_key and hides and a.dtype is DType.I32 else None
        return None


def needed_for(goals: Iterable[Statement | Value], body: Iterable[Statement]) -> list[Statement]:
    """The statements of `body`, in order, that are among the goals or that those need."""
    needed: set[object] = set(goals)
    kept = []
    for statement in reversed(list(body)):
        if statement in needed:
            kept.append(statement)
            needed.update(dependencies(statement))
    return kept[::-1]


def as_attention(nest: Loop) -> Attention | None:
    if len(nest.stages) != 1 or not nest.axes or len(nest.stages[0].stages) != 1:
        return None
    stage = nest.stages[0]
    inner, column = stage.stages[0], nest.axes[-1]
    folds = [statement for statement in stage.body if isinstance(statement, (Reduce, Scan))]
    if len(stage.axes) != 1 or len(inner.axes) != 1 or inner.factors is None or len(folds) != 1:
        return None
    fold, (key,), (depth,) = folds[0], stage.axes, inner.axes
    if not isinstance(fold, Reduce) or fold.combiner is not combiners.attend(DType.F32):
        return None
    q, k = sorted(inner.factors, key=lambda load: key in load.address.symbols)
    one, v = fold.values[1], loaded(fold.values[2])
    if v is None or not isinstance(one, Const) or one.value != 1 or key in q.address.symbols:
        return None
    written = {access.buffer.root for access in nest.accesses if isinstance(access, Store)}
    for load, axes in ((q, [depth]), (k, [key, depth]), (v, [key, column])):
        if load.mask is not None or load.buffer.root in written or load.dtype is not q.dtype:
            return None
        if any(isinstance(symbol, Indirect) for symbol in load.address.symbols):
            return None
        if any(load.address.stride(axis) is None for axis in axes):
            return None
    shared = k.address.symbols | v.address.symbols
    own = [a for a in nest.axes[:-1] if a not in shared and q.address.stride(a) is not None]
    (product,) = (statement for statement in inner.body if isinstance(statement, Reduce))
    query = max(reversed(own), key=lambda axis: axis.extent.hint, default=None)
    found = Attention(nest, q, k, v, query, product, fold)
    early = needed_for([x for s in found.scoring for x in dependencies(s)], nest.body)
    if any(column in i.symbols for s in (q, k, *found.scoring, *early) for i in indices(s)):
        return None
    if any(isinstance(s, Load) and s.buffer.root in written for s in (*early, *found.scoring)):
        return None
    if any(isinstance(s, Store) and s.mode != "any" for s in stage.body):
        return None
    return found
