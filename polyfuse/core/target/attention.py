"""A nest of attention whose operands can be read as strided matrices.

    parallel b, query, column:
      attention key:
        contract depth:
          total = dot(q[b, query, depth], k[b, key, depth])
        mean, log_sum_exp = attend(score(total), v[b, key, column])

The score does not depend on the column, so a target computes it once for a whole row of results.
"""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import (
    Attend,
    Attention,
    Check,
    Contraction,
    Dot,
    Loop,
    Statement,
    Store,
    dependencies,
    indices,
    needed_for,
)
from polyfuse.core.ir.scalar import IndexValue, Indirect, Load, Value


@dataclass(frozen=True)
class StridedAttention:
    """`q`, `k` and `v` are unmasked loads of one type, which move evenly along their axes."""

    nest: Loop
    q: Load
    k: Load
    v: Load
    query: Axis | None  # the longest axis that only `q` moves along
    dot: Dot
    attend: Attend

    @staticmethod
    def of(nest: Loop) -> StridedAttention | None:
        if (
            len(nest.stages) != 1
            or not nest.axes
            or not isinstance(stage := nest.stages[0], Attention)
        ):
            return None
        match stage.stages, stage.sums:
            case (Contraction(axes=(depth,), dots=(Dot(bounds=None) as dot,)) as inner,), (
                Attend() as attend,
            ):
                loads = [x for x in (*dot.parts, attend.value) if isinstance(x, Load)]
            case _:
                return None
        is_checked = any(isinstance(statement, Check) for statement in inner.body)
        if len(loads) < 3 or attend.score.dtype is not DType.F32 or is_checked:
            return None
        (key,), column = stage.axes, nest.axes[-1]
        (q, k), v = sorted(loads[:2], key=lambda load: key in load.address.symbols), loads[2]
        for load, axes in ((q, [depth]), (k, [key, depth]), (v, [key, column])):
            if load.dtype is not q.dtype or not _is_strided(load, axes):
                return None
        shared = k.address.symbols | v.address.symbols
        own = [a for a in nest.axes[:-1] if a not in shared and q.address.stride(a) is not None]
        query = max(reversed(own), key=lambda axis: axis.extent.hint, default=None)
        found = StridedAttention(nest, q, k, v, query, dot, attend)
        return found if key not in q.address.symbols and found._has_plain_score() else None

    def _has_plain_score(self) -> bool:
        """Whether it is the same for every column, and reads nothing that the nest writes."""
        early = needed_for([x for s in self.scoring for x in dependencies(s)], self.nest.body)
        parts = self.q, self.k, *self.scoring, *early
        written = {x.buffer.root for x in self.nest.accesses if isinstance(x, Store)}
        return not (
            any(self.column in index.symbols for s in parts for index in indices(s))
            or any(isinstance(s, Load) and s.buffer.root in written for s in (*parts, self.v))
            or any(isinstance(s, Store) and s.mode != "any" for s in self.stage.body)
        )

    @property
    def score(self) -> Value:
        """It is -inf outside the bounds."""
        return self.attend.values[1]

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
        """What the stage does once it has the dot product: its scores, and any stores."""
        stores = [statement for statement in self.stage.body if isinstance(statement, Store)]
        return needed_for([self.score, *stores], self.stage.body)

    @property
    def window(self) -> tuple[Value, Value] | None:
        """The first key and the one past the last, if the bounds are i32 and are on the keys."""
        if self.attend.bounds is None:
            return None
        position, first, limit = self.attend.bounds
        is_key = isinstance(position, IndexValue) and position.index == self.key.index
        is_fixed = {first, limit}.isdisjoint(self.stage.body)
        return (first, limit) if is_key and is_fixed and position.dtype is DType.I32 else None


def _is_strided(load: Load, axes: list[Axis]) -> bool:
    gathers = any(isinstance(symbol, Indirect) for symbol in load.address.symbols)
    is_even = all(load.address.stride(axis) is not None for axis in axes)
    return load.mask is None and is_even and not gathers
