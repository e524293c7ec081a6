"""Splitting a long reduction over few rows into a partial and a final kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, as_index, ceil_divide, dot, product, row_major
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Store
from polyfuse.core.ir.scalar import Load, at_least, load
from polyfuse.core.target.access import is_column_reduction
from polyfuse.core.target.loops import copy_masked, extents
from polyfuse.core.target.writer import Names, unused_names


def split_reduction(
    kernel: Kernel, parts: int, granule: int = 1, names: Names | None = None
) -> tuple[Kernel, Kernel] | None:
    """A *partial* and a *final* flat kernel that together do the work of `kernel`.

    The first has about `parts` rows for each original row, and leaves their states in scratch
    buffers; the second joins those and does the rest. A part that cuts the stage's fastest axis
    starts at a multiple of `granule`, and a ragged end is masked. The contiguous axis stays the
    last of the rows or of the stage. Gives None unless the kernel is one nest whose only stage is
    a reduction that can be cut. Pass `names` to keep several splits' scratch apart.
    """
    if len(kernel.nests) != 1 or not _can_split(nest := kernel.nests[0]):
        return None
    cut = _choose_cut(nest.stages[0], parts, granule)
    if cut is None:
        return None
    split = _Split(nest, cut, names or unused_names(kernel))
    return (
        replace(kernel, name=f"{kernel.name}_partial", nests=(split.partial(),)),
        replace(kernel, name=f"{kernel.name}_final", nests=(split.final(),)),
    )


def _can_split(nest: Loop) -> bool:
    if len(nest.stages) != 1 or nest.stages[0].kind != "reduce":
        return False
    stage = nest.stages[0]
    stores = [access for access in stage.accesses if isinstance(access, Store)]
    if any(store.mode == "last" for store in stores):
        return False
    # What comes before the stage is loaded again by both kernels, but stored only by the second.
    in_stage = {store.buffer for store in stores if store.mode != "any"}
    stored: set[Buffer] = set()
    for access in nest.body[: nest.body.index(stage)]:
        if isinstance(access, (Load, Store)) and access.buffer in in_stage:
            return False
        if isinstance(access, Load) and access.buffer in stored:
            return False
        if isinstance(access, Store):
            stored.add(access.buffer)
    return not any(isinstance(a, Load) and a.buffer in stored for a in stage.accesses)


@dataclass(frozen=True)
class _Cut:
    """The stage's axes before `axis` become rows, and that one is cut into `count` runs."""

    axis: int
    count: int
    length: Index


def _choose_cut(stage: Loop, parts: int, granule: int) -> _Cut | None:
    at = 0
    while at + 1 < len(stage.axes) and 2 * stage.axes[at].extent.hint <= parts:
        parts //= max(stage.axes[at].extent.hint, 1)
        at += 1
    extent = stage.axes[at].extent
    unit = granule if at + 1 == len(stage.axes) else 1
    units = -(-extent.hint // unit)
    count = max(min(parts, units), 1)
    if extent.static is None:
        length = ceil_divide(extent, count * unit) * unit
    else:
        even = (n for n in range(count, count * 3 // 4, -1) if extent.static % (n * unit) == 0)
        run = max(-(-units // next(even, count)), 1) * unit
        count, length = -(-extent.static // run), as_index(run)
    return _Cut(at, count, length) if count > 1 or at > 0 else None


class _Split:
    def __init__(self, nest: Loop, cut: _Cut, names: Names) -> None:
        self.nest, self.cut, self.stage = nest, cut, nest.stages[0]
        position = nest.body.index(self.stage)
        self.before, self.after = nest.body[:position], nest.body[position + 1 :]
        self.reductions = [s for s in self.stage.body if isinstance(s, Reduce)]
        self.rows = extents(nest)
        self.parts = [*extents(self.stage)[: cut.axis], as_index(cut.count)]
        self.parts_first = is_column_reduction(nest)
        length = nest.extent * product(self.parts)
        self.scratch = {
            slot: Buffer.dense(names.fresh("partial"), slot.dtype, [length])
            for reduction in self.reductions
            for slot in reduction.results
        }

    def _ordered(self, row: Sequence[Index], part: Sequence[Index]) -> list[Index]:
        return [*part, *row] if self.parts_first else [*row, *part]

    def partial(self) -> Loop:
        shape = self._ordered(self.rows, self.parts)
        builder = NestBuilder(shape)
        edge = len(self.parts if self.parts_first else self.rows)
        row, part = builder.at[:edge], builder.at[edge:]
        if self.parts_first:
            row, part = part, row
        copier = Copier(builder, dict(zip(self.nest.axes, row, strict=True)))
        copier.copy(s for s in self.before if not isinstance(s, Store))
        cut_axis, *inner = self.stage.axes[self.cut.axis :]
        with builder.stage([self.cut.length, *(axis.extent for axis in inner)]) as at:
            position = part[-1] * self.cut.length + at[0]
            coordinates = (*part[:-1], position, *at[1:])
            copier.symbols.update(zip(self.stage.axes, coordinates, strict=True))
            copy_masked(copier, self.stage.body, at_least(cut_axis.extent - 1, position))
        address = dot(builder.at, row_major(shape))
        for slot, buffer in self.scratch.items():
            builder.store(buffer, [address], copier.value(slot))
        return builder.finish()

    def final(self) -> Loop:
        builder = NestBuilder(self.rows)
        copier = Copier(builder, dict(zip(self.nest.axes, builder.at, strict=True)))
        copier.copy(self.before)
        count = product(self.parts)
        with builder.stage([count]) as part:
            strides = row_major(self._ordered(self.rows, [count]))
            address = dot(self._ordered(builder.at, part), strides)
            for reduction in self.reductions:
                builder.origin = reduction.origin
                states = [load(self.scratch[slot], [address]) for slot in reduction.results]
                joined = builder.reduce(reduction.combiner, states)
                copier.values.update(zip(reduction.results, joined, strict=True))
        copier.copy(self.after)
        return builder.finish()
