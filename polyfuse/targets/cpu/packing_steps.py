"""An operand's body, written out as the vectors that one step of its packer stores."""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.sdk import (
    Axis,
    Buffer,
    DType,
    Index,
    Indirect,
    Loop,
    NestBuilder,
    Op,
    Statement,
    Value,
    access,
    as_index,
    at_least,
    const,
    product,
    select,
    unravel,
)
from polyfuse.targets.cpu.lanes import Lanes
from polyfuse.targets.cpu.lookups import with_lookups
from polyfuse.targets.cpu.packed_matmuls import Operand, TermOrder
from polyfuse.targets.cpu.simplifier import Simplifier

DWORDS = Buffer.dense("dwords", DType.F32, [1 << 20])  # stands for where the step stores


class PackingStep:
    """Along the depth, a step is a block of one line, and `inner` is the lane.

    Across the lines, `line` is the lane, and `inner` counts steps of `dwords` within a block.
    The operand's `outer_axes` are the last of the `batches`.
    With `is_last`, the block is the ragged one after the whole ones.
    """

    def __init__(
        self, x: Operand, order: TermOrder, is_last: bool, register_bytes: int, narrow: bool
    ) -> None:
        self._x, self._order, self._is_last = x, order, is_last
        self.dwords = max(x.period // order.terms, 1)
        for count in order.lanes, order.lanes // 2:  # A body with 64-bit values has half the lanes.
            nest = self._unrolled(count)
            *self.batches, self.line, self.block, self.inner = nest.axes
            lane = self.inner if x.along_depth else self.line
            self.body = (with_lookups(nest, lane, count) if x.along_depth else nest).body
            self.lanes = Lanes(self.body, lane, register_bytes, narrow)
            if self.lanes.count >= count:
                self.lanes.count = count
                break

    def _unrolled(self, count: int) -> Loop:
        x, order = self._x, self._order
        whole = x.depth.extent // order.block
        steps = as_index(count if x.along_depth else order.dwords // self.dwords)
        fixed, along = (*x.batches, *x.outer_axes), x.axes[len(x.outer_axes) :]
        lines = [axis.extent for axis in along]
        extents = [*(axis.extent for axis in fixed), product(lines), whole, steps]
        builder = NestBuilder(as_index(2) if n in (0, 1) else n for n in extents)  # All need names.
        *batches, line, block, inner = builder.at
        places = dict(zip(fixed, batches, strict=True))
        places.update(zip(along, unravel(line, lines), strict=True))
        start = (whole if self._is_last else block) * order.block
        if x.along_depth:
            dwords = {inner + at: inner + at for at in range(0, order.dwords, count)}
        else:
            dwords = {line + at: inner * self.dwords + at for at in range(self.dwords)}
        for address, dword in dwords.items():
            positions = (start + order.term(dword, place) for place in range(order.terms))
            first, *others = (self._term(builder, places, k) for k in positions)
            value = Op("dword_of", (first, *others), DType.F32) if others else first
            builder.store(DWORDS, [address], value)
        return builder.finish()

    def _term(self, builder: NestBuilder, places: dict[Axis, Index], k: Index) -> Value:
        """The operand at this depth, widened to 32 bits. It is 0 past the end."""
        x = self._x
        copier = Simplifier(builder, {**places, x.depth: k})
        copier.copy(x.before_stage)
        copier.guard = at_least(x.depth.extent - 1, k) if self._is_last else None
        copier.copy(x.body[len(x.before_stage) :])
        term, wide = copier.value(x.value), DType.F32 if x.value.dtype.is_float else DType.I32
        if term.dtype is not wide:
            term = copier.op(Op("cast", (x.value,), wide), [term])
        if copier.guard is not None:
            term = select(copier.guard, term, const(0, wide))
        return builder.place(term)

    def levels(self, loops: Sequence[Axis]) -> list[list[Statement]]:
        """The statements by how many of these loops they must be inside."""
        varying = access.dependence(Loop((), self.body))
        found: list[list[Statement]] = [[] for _ in range(len(loops) + 1)]
        for statement in self.body:
            axes = varying[statement] if isinstance(statement, (Value, Indirect)) else loops
            level = max((n for n, axis in enumerate(loops, 1) if axis in axes), default=0)
            found[level].append(statement)
        return found
