"""Rewrites of a nest that use more of each vector's lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from polyfuse.sdk import (
    Copier,
    DType,
    IndexValue,
    Loop,
    NestBuilder,
    Op,
    Reduce,
    Statement,
    Value,
    access,
    apply,
    collapse_rows,
    combiners,
    idioms,
    indices,
    select,
    unroll_and_jam,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.collisions import ordered_stores
from polyfuse.targets.cpu.lanes import fits_i32

I32, I64 = DType.I32, DType.I64
_LONGEST_PERIOD = 4  # the widest stride that shuffles serve


def with_narrow_positions(nest: Loop, narrow: bool) -> Loop:
    """`nest` with positions as i32 where they fit: one i64 vector would halve a loop's lanes."""
    if not any(_is_narrowable(statement, narrow) for statement in nest.statements()):
        return nest
    builder = NestBuilder(axis.extent for axis in nest.axes)
    copier = _Narrower(builder, dict(zip(nest.axes, builder.at, strict=True)))
    copier.narrow = narrow
    copier.copy(nest.body)
    return builder.finish()


def _is_narrowable(value: object, narrow: bool) -> bool:
    if not isinstance(value, IndexValue) or value.dtype is not I64:
        return False
    return value.index.varies and (narrow or fits_i32(value.index))


class _Narrower(Copier):
    narrow = False

    def _as_i32(self, value: Value) -> Value:
        """Exact for a position; any other value keeps its order against all positions."""
        if isinstance(value, IndexValue) and _is_narrowable(value, self.narrow):
            return IndexValue(value.index, I32)
        return apply("max", apply("min", value, I32.highest), I32.lowest).to(I32)

    def op(self, old: Op, args: list[Value]) -> Value:
        if any(_is_narrowable(arg, self.narrow) for arg in args):
            if old.op in ("eq", "ne", "lt", "le"):
                return apply(old.op, *map(self._as_i32, args))
            if old.op == "cast":
                return self._as_i32(args[0]).to(old.dtype)
        return super().op(old, args)

    def copy(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if not isinstance(statement, Reduce) or not self._copy_extreme(statement):
                super().copy([statement])

    def _copy_extreme(self, old: Reduce) -> bool:
        kind = idioms.extreme_kind(old.combiner)
        if kind is None or not _is_narrowable(self.value(old.values[1]), self.narrow):
            return False
        value, position = map(self.value, old.values)
        combiner = combiners.extreme(kind[0], value.dtype, I32, kind[1])
        self.builder.origin = old.origin
        best, at = self.builder.reduce(combiner, [value, self._as_i32(position)])
        nowhere = old.combiner.identity[1]
        wide = select(at.eq(combiner.identity[1]), nowhere, at.to(I64))
        self.values.update(zip(old.results, (best, wide), strict=True))
        return True


def with_short_axis_merged(nest: Loop, lanes: int) -> Loop | None:
    """A pointwise nest with its last two axes as one, if the last alone cannot fill a vector."""
    if nest.stages or len(nest.axes) < 2 or ordered_stores(nest.accesses):
        return None
    length = nest.axes[-1].extent.static
    return None if length is None or length >= lanes else collapse_rows(nest, 2)


def with_short_axis_jammed(nest: Loop) -> Loop | None:
    """A nest that takes a few interleaved rows at once, such as the coordinates of points.

    Between them, their strided accesses use whole vectors.
    """
    length = nest.axes[-1].extent.static or 0 if nest.axes else 0
    if not 1 < length <= _LONGEST_PERIOD or ordered_stores(nest.accesses):
        return None
    inner = (touch for loop in nest.stages or [nest] for touch in loop.accesses)
    is_interleaved = any(touch.address.stride(nest.axes[-1]) == 1 for touch in inner)
    is_short = length * len([*nest.statements()]) <= tuning.UNROLLED_STATEMENTS
    fits = length * sum(x.span.hint * x.dtype.itemsize for x in nest.locals) <= tuning.LOCAL_BYTES
    is_worth_it = is_interleaved and is_short and fits
    return unroll_and_jam(nest, {nest.axes[-1]: length}) if is_worth_it else None


def with_phases_unrolled(nest: Loop) -> Loop | None:
    """A pointwise nest that takes a whole period of its last axis at each step, if its indices
    divide that axis by a small number, as those of upsampling or of unpacking bits do."""
    if nest.stages or not nest.axes or ordered_stores(nest.accesses):
        return None
    *outer, last = nest.axes
    parts = (part for s in nest.body for index in indices(s) for part in index.compounds())
    divisors = (c.right.static for c in parts if c.op in ("//", "%") and c.left.stride(last) == 1)
    period = math.lcm(*(d for d in divisors if d is not None and d <= _LONGEST_PERIOD))
    if not 1 < period <= _LONGEST_PERIOD or access.divisor(last.extent) % period:
        return None
    builder = NestBuilder([*(axis.extent for axis in outer), last.extent // period])
    for phase in range(period):
        coordinates = [*builder.at[:-1], builder.at[-1] * period + phase]
        Copier(builder, dict(zip(nest.axes, coordinates, strict=True))).copy(nest.body)
    return builder.finish()
