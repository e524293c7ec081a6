"""Sums across rows: finding them, and splitting them into partial sums and a final kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, ravel
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.scalar import Indirect, Load, Value, load, select
from polyfuse.core.target.loops import extents
from polyfuse.core.target.writer import Names, unused_names


def is_sum_across_rows(access: Load | Store, nest: Loop) -> bool:
    """Whether this is an `add` store that reaches the same elements from every row."""
    if not nest.axes or not isinstance(access, Store) or access.mode != "add":
        return False
    return not any(isinstance(s, Indirect) or s in nest.axes for s in access.address.symbols)


def sums_across_rows(nest: Loop) -> dict[Store, Loop]:
    """The sums across rows that are inside stages, each with its stage."""
    return {
        store: stage
        for stage in nest.stages
        for store in stage.accesses
        if isinstance(store, Store) and is_sum_across_rows(store, nest)
    }


def split_sums(
    kernel: Kernel, workers: int | None = None, names: Names | None = None
) -> tuple[Kernel, Kernel] | None:
    """A *partial* kernel whose `sums_across_rows` go to scratch, and a *final* one that totals it.

    Each sum's scratch is a matrix with a column for each iteration of its stage. By default every
    row stores a row of it, and both are ordinary kernels. With `workers` it has that many rows,
    and the partial kernel still has `add` stores, addressed by column alone: the target must have
    each worker sum its share of the rows from 0, and store the result in its own row.

    The final kernel has a nest for each sum. Gives None unless `kernel` is one nest with such sums.
    """
    if len(kernel.nests) != 1 or not (sums := sums_across_rows(nest := kernel.nests[0])):
        return None
    names, count = names or unused_names(kernel), nest.extent if workers is None else workers
    scratch = {
        store: Buffer.dense(names.fresh("sums"), store.buffer.dtype, [stage.extent * count])
        for store, stage in sums.items()
    }
    redirect = _Redirect(nest, sums, scratch, by_row=workers is None)
    redirect.copy(nest.body)
    totals = tuple(_total(store, stage, scratch[store], count) for store, stage in sums.items())
    return (
        replace(kernel, name=f"{kernel.name}_partial", nests=(redirect.builder.finish(),)),
        replace(kernel, name=f"{kernel.name}_final", nests=totals),
    )


class _Redirect(Copier):
    """Copies a nest, with its sums sent to their scratch."""

    def __init__(
        self, nest: Loop, sums: Mapping[Store, Loop], scratch: Mapping[Store, Buffer], by_row: bool
    ) -> None:
        builder = NestBuilder(extents(nest))
        super().__init__(builder, dict(zip(nest.axes, builder.at, strict=True)))
        self._nest, self._sums, self._scratch, self._by_row = nest, sums, scratch, by_row

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        if (stage := self._sums.get(old)) is None:
            super().store(old, index, value, mask)
        elif self._by_row:
            address = self.index(ravel(self._nest.axes + stage.axes))
            term = value if mask is None else select(mask, value, 0)
            self.builder.store(self._scratch[old], [address], term)
        else:
            column = self.index(ravel(stage.axes))
            self.builder.store(self._scratch[old], [column], value, mask, "add")


def _total(store: Store, stage: Loop, scratch: Buffer, count: Index | int) -> Loop:
    """A nest over the stage's iterations that adds up each column of the scratch."""
    builder = NestBuilder(extents(stage), store.origin)
    copier = Copier(builder, dict(zip(stage.axes, builder.at, strict=True)))
    with builder.stage([count]) as (row,):
        term = load(scratch, [row * stage.extent + copier.index(ravel(stage.axes))])
        (total,) = builder.reduce(combiners.simple("add", scratch.dtype), [term])
    builder.store(store.buffer, [copier.index(store.address)], total, mode="add")
    return builder.finish()
