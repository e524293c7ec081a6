"""The nests that `tl.dot` can take, and what their operands look like."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from polyfuse.sdk import (
    Axis,
    Bounds,
    Copier,
    Dot,
    DType,
    Index,
    IndexValue,
    Indirect,
    Load,
    Loop,
    Matmul,
    NestBuilder,
    Reduce,
    Statement,
    Store,
    Value,
    access,
    dependencies,
    needed_for,
    product,
    unravel,
)

_TOTALS = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.I8: DType.I32}
_SHORT_SUM, _SMALL_TILE = 256, 16
_TYPICAL_STEP = 256
# With fewer rows for each group, every row may as well read its own weights.
_FEWEST_ROWS_IN_A_GROUP = 2
GROWN_ROWS = 64  # to plan for, if there are few at first but there may be any number
LONGEST_PROLOGUE = 8192  # elements, which a program holds at once
_MOST_GROUPS = 4096  # Each program keeps their spans in registers.


@dataclass(frozen=True)
class Side:
    """The left or the right operands of the dots. Their *lines* are the rows, or the columns."""

    values: tuple[Value, ...]
    body: tuple[Statement, ...]
    axes: tuple[Axis, ...]
    depth: tuple[Axis, ...]

    @property
    def lines(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def is_plain(self) -> bool:
        return all(isinstance(value, Load) for value in self.values)

    @cached_property
    def loads(self) -> list[Load]:
        """Those that move along the depth, the one that brings most bytes first."""
        loads = (s for s in self.body if isinstance(s, Load))
        moving = (x for x in loads if not x.address.symbols.isdisjoint(self.depth))
        return sorted(moving, key=lambda x: -x.buffer.numel.hint * x.dtype.itemsize)

    @cached_property
    def along_depth(self) -> bool:
        """Whether memory runs along the depth, and not across the lines."""
        if not self.loads or not self.axes:
            return True
        down, across = (distance(self.loads[0], axes[-1]) for axes in (self.depth, self.axes))
        return across == 0 or down <= across


def can_be_grouped(groups: Index) -> bool:
    return 1 < (groups.static or 0) <= _MOST_GROUPS


def is_table(load: Load) -> bool:
    """Whether it reads floats at a place that only data decides."""
    is_picked = all(isinstance(symbol, Indirect) for symbol in load.address.symbols)
    is_float = load.dtype.is_float and load.dtype.bits in (16, 32)
    return is_float and is_picked and load.address.varies and load.mask is None


def distance(load: Load, axis: Axis) -> float:
    """The bytes that a load moves by for a step of an axis, on average."""
    return access.distance(load.address, axis, _TYPICAL_STEP) * load.dtype.itemsize / _TYPICAL_STEP


@dataclass(frozen=True)
class TiledMatmul:
    """Dots over the same rows and columns. With a `group`, each row picks its right operands.

    The axes in `apart` are taken as batches, though only one side may vary with them.
    """

    matmuls: tuple[Matmul, ...]
    group: Indirect | None = None
    apart: frozenset[Axis] = frozenset()

    @staticmethod
    def of(nest: Loop, grouped: bool | None = None) -> TiledMatmul | None:
        """Unless `grouped` says otherwise, rows are taken in groups where that pays."""
        if not (matmuls := Matmul.all_of(nest, prologue=True)):
            return None
        first, form = matmuls[0], TiledMatmul(tuple(matmuls))
        kinds = {(m.rows, m.columns, m.left.dtype, m.dot.bounds) for m in matmuls}
        totals = {m.dot.results[0].dtype for m in matmuls}
        if len(kinds) > 1 or not first.columns or totals != {_TOTALS.get(form.dtype)}:
            return None
        if not form._has_plain_bounds() or form._has_effects_on_operands():
            return None
        group, *others = {m.group for m in matmuls}
        if form.prologue:
            return form if {group, *others} == {None} and form._has_plain_prologue() else None
        if group is None or others:
            return None if others else form
        if grouped is None:
            is_many = (
                first.batches[-1].extent.interval[1] > _FEWEST_ROWS_IN_A_GROUP * group.extent.hint
            )
            is_plain = len(first.batches) == 1 and len(first.stage.axes) == 1 and not form.bounds
            grouped = is_many and is_plain and can_be_grouped(group.extent)
        return replace(form, group=group) if grouped else form

    def _has_plain_bounds(self) -> bool:
        """Whether each batch sums one run of the depth."""
        if self.bounds is None:
            return True
        (position, *ends), varying = self.bounds, access.dependence(self.nest)
        is_depth = isinstance(position, IndexValue) and (position.index.atom,) == self.stage.axes
        return is_depth and all(varying.get(end, frozenset()) <= {*self.batches} for end in ends)

    def _has_plain_prologue(self) -> bool:
        """Whether it only reduces short runs, which vary with nothing but the rows."""
        varying, rows = access.dependence(self.nest), {*self.matmuls[0].rows}
        for stage in self.prologue:
            is_short = len(stage.axes) == 1 and stage.extent.interval[1] <= LONGEST_PROLOGUE
            if not is_short or not all(isinstance(s, (Value, Reduce)) for s in stage.body):
                return False
            if any(not varying[s] <= {*rows, *stage.axes} for s in stage.body if s in varying):
                return False
        return self.left.lines.interval[1] <= _SMALL_TILE and not self.batches

    def _has_effects_on_operands(self) -> bool:
        stores = [x for x in self.nest.accesses if isinstance(x, Store)]
        read = {s.buffer.root for s in (*self.left.body, *self.right.body) if isinstance(s, Load)}
        if not all(isinstance(s, (Value, Indirect, Dot)) for s in self.stage.body):
            return True
        return any(store.buffer.root in read for store in stores)

    @property
    def nest(self) -> Loop:
        return self.matmuls[0].nest

    @property
    def stage(self) -> Loop:
        return self.matmuls[0].stage

    @property
    def prologue(self) -> tuple[Loop, ...]:
        """The stages before the contraction, whose results the left operands use."""
        return self.nest.stages[:-1]

    @property
    def dtype(self) -> DType:
        return self.matmuls[0].left.dtype

    @property
    def bounds(self) -> Bounds | None:
        return self.matmuls[0].dot.bounds

    @property
    def batches(self) -> tuple[Axis, ...]:
        batches = self.matmuls[0].batches
        return batches if self.group is None else batches[:-1]

    @cached_property
    def left(self) -> Side:
        first = self.matmuls[0]
        rows = first.rows if self.group is None else first.batches[-1:]
        return self._side([m.left for m in self.matmuls], rows, None)

    @cached_property
    def right(self) -> Side:
        return self._side([m.right for m in self.matmuls], self.matmuls[0].columns, self.group)

    def _side(self, values: list[Value], axes: tuple[Axis, ...], given: Indirect | None) -> Side:
        body = needed_for(values, (s for s in self.nest.statements() if s is not given))
        own = tuple(axis for axis in axes if axis not in self.apart)
        return Side(tuple(values), tuple(body), own, self.stage.axes)

    @property
    def is_plain(self) -> bool:
        return self.left.is_plain and self.right.is_plain

    @property
    def rows(self) -> int:
        """How many usually share their right operand."""
        lines = self.left.lines
        if self.group is None:
            return lines.hint
        return max(-(-lines.hint // self.group.extent.hint), 0 if lines.static else GROWN_ROWS)

    @property
    def narrow_and_wide(self) -> tuple[Side, Side]:
        """The side with fewer lines, and then the other: the weights."""
        is_tall = self.group is None and self.rows > self.right.lines.hint
        return (self.right, self.left) if is_tall else (self.left, self.right)

    @property
    def few(self) -> int:
        """How many lines of the narrow side usually share the weights."""
        return self.rows if self.narrow_and_wide[0] is self.left else self.right.lines.hint

    @cached_property
    def gathers(self) -> list[Load]:
        """The loads of the weights that data sends somewhere else for each term."""
        varying, (_, wide) = access.dependence(self.nest), self.narrow_and_wide
        moving = {s for s in wide.body if isinstance(s, Indirect) and varying[s] & {*wide.depth}}
        return [s for s in wide.body if isinstance(s, Load) and s.address.symbols & moving]

    def as_matrices(self) -> TiledMatmul:
        """With one axis for each of the batches, the rows and the columns, where there are any."""
        groups = [self.batches, self.left.axes, self.right.axes]
        builder = NestBuilder(product(axis.extent for axis in group) for group in groups)
        copier = Copier(builder, {})
        for group, position in zip(groups, builder.at, strict=True):
            places = unravel(position, [axis.extent for axis in group])
            copier.symbols.update(zip(group, places, strict=True))
        if self.stage.extent.hint <= _SHORT_SUM or self.few <= _SMALL_TILE:
            # Such a matmul is bound by memory, so the epilogue's loads are issued before it.
            ahead = itertools.takewhile(lambda s: not isinstance(s, Store), self.nest.body)
            copier.copy(x for x in ahead if isinstance(x, Load) and not dependencies(x))
        copier.copy(self.nest.body)
        form = TiledMatmul.of(builder.finish(), grouped=self.group is not None)
        assert form is not None
        return form
