"""Splitting a long scan over few rows into a partial and a final kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.combiners import SIMPLE_COMBINERS, Combiner
from polyfuse.core.ir.index import Index, ceil_divide, dot, row_major
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Scan, Statement, Store
from polyfuse.core.ir.scalar import Load, at_least, load, select
from polyfuse.core.target.idioms import extreme_kind
from polyfuse.core.target.loops import copy_masked, extents
from polyfuse.core.target.writer import Names, unused_names


def split_scan(
    kernel: Kernel, parts: int, granule: int = 1, names: Names | None = None
) -> tuple[Kernel, Kernel] | None:
    """A *partial* and a *final* flat kernel that together do the work of `kernel`.

    Both have `parts` rows for each original row, each starting at a multiple of `granule`. The
    first reduces each part into scratch buffers; the second scans each part, starting from the
    totals of those before it. Gives None unless the kernel is one nest whose only stage has one
    scan that can be cut, and no reduction. Pass `names` to keep several splits' scratch apart.
    """
    if parts < 2 or len(kernel.nests) != 1 or (scan := _only_scan(kernel.nests[0])) is None:
        return None
    nest = kernel.nests[0]
    if not _can_reduce(scan.combiner) or not _can_repeat(nest, scan):
        return None
    split = _Split(nest, scan, parts, granule, names or unused_names(kernel))
    return (
        replace(kernel, name=f"{kernel.name}_partial", nests=(split.partial(),)),
        replace(kernel, name=f"{kernel.name}_final", nests=(split.final(),)),
    )


def _only_scan(nest: Loop) -> Scan | None:
    match [s for s in nest.statements() if isinstance(s, (Scan, Reduce))]:
        case [Scan() as scan] if len(nest.stages) == 1:
            return scan
    return None


def _can_reduce(combiner: Combiner) -> bool:
    """A reduction's combiner must commute. The simple ones do, as do cummax's and cummin's."""
    last_extremes = ("max", True), ("min", True)
    return combiner.op in SIMPLE_COMBINERS or extreme_kind(combiner) in last_extremes


def _can_repeat(nest: Loop, scan: Scan) -> bool:
    """Every part runs the row's own statements, and both kernels run what precedes the scan."""
    stage = nest.stages[0]
    stored = {access.buffer for access in nest.accesses if isinstance(access, Store)}
    if any(isinstance(s, Load) and s.buffer in stored for s in nest.body):
        return False
    ordered = {a.buffer for a in nest.accesses if isinstance(a, Load) or a.mode != "any"}
    repeated = *nest.body, *stage.body[: stage.body.index(scan)]
    return not any(isinstance(s, Store) and s.buffer in ordered for s in repeated)


class _Split:
    def __init__(self, nest: Loop, scan: Scan, parts: int, granule: int, names: Names) -> None:
        self.nest, self.scan, self.parts, self.stage = nest, scan, parts, nest.stages[0]
        at = self.stage.body.index(scan)
        self.before, self.after = self.stage.body[:at], self.stage.body[at + 1 :]
        self.length = ceil_divide(self.stage.extent, parts * granule) * granule
        shape = [nest.extent * parts]
        self.totals = [Buffer.dense(names.fresh("totals"), x.dtype, shape) for x in scan.results]

    def _start(self) -> tuple[NestBuilder, Copier, Index]:
        """A nest over rows and parts, a copier into it, and where the row's totals start."""
        builder = NestBuilder([*extents(self.nest), self.parts])
        row = builder.at[:-1]
        copier = Copier(builder, dict(zip(self.nest.axes, row, strict=True)))
        copier.copy(statement for statement in self.nest.body if statement is not self.stage)
        return builder, copier, dot(row, row_major(extents(self.nest))) * self.parts

    def _copy_step(self, copier: Copier, offset: Index, body: Sequence[Statement]) -> None:
        position = copier.builder.at[-1] * self.length + offset
        copier.symbols[self.stage.axes[0]] = position
        copy_masked(copier, body, at_least(self.stage.extent - 1, position))

    def partial(self) -> Loop:
        builder, copier, first = self._start()
        total = Reduce(self.scan.combiner, self.scan.values, self.scan.results)
        with builder.stage([self.length]) as (offset,):
            self._copy_step(copier, offset, [*self.before, total])
        for buffer, slot in zip(self.totals, total.results, strict=True):
            builder.store(buffer, [first + builder.at[-1]], copier.value(slot))
        return builder.finish()

    def final(self) -> Loop:
        (builder, copier, first), scan = self._start(), self.scan
        with builder.stage([self.parts]) as (part,):
            earlier = at_least(builder.at[-1] - 1, part)
            pairs = zip(self.totals, scan.combiner.identity, strict=True)
            terms = [select(earlier, load(x, [first + part]), identity) for x, identity in pairs]
            carry = builder.reduce(scan.combiner, terms)
        with builder.stage([self.length]) as (offset,):
            self._copy_step(copier, offset, self.before)
            running = builder.scan(scan.combiner, [copier.value(value) for value in scan.values])
            copier.values.update(zip(scan.results, scan.combiner(carry, running), strict=True))
            self._copy_step(copier, offset, self.after)
        return builder.finish()
