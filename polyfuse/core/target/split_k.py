"""Splitting a contraction's depth, where its result has too few tiles to fill a device."""

from __future__ import annotations

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, as_index, ceil_divide, dot, minimum, row_major
from polyfuse.core.ir.kernel import Bounds, Contraction, Loop, needed_for
from polyfuse.core.ir.scalar import index_value, load
from polyfuse.core.target.loops import extents
from polyfuse.core.target.writer import Names


def split_contraction(nest: Loop, parts: int, granule: int, names: Names) -> tuple[Loop, Loop]:
    """A nest with a new first axis that sums each part of the depth, and one that does the rest.

    The parts start at multiples of `granule`, and are added in order, so every run gives the same
    bits. The nest's only stage must be a contraction with one axis, no bounds and no stores, whose
    operands the nest does not write.
    """
    (stage,) = nest.stages
    assert isinstance(stage, Contraction) and not any(x.bounds for x in stage.dots)
    (depth,), shape = stage.axes, [as_index(parts), *extents(nest)]
    scratch = {
        x: Buffer.dense(names.fresh("partial"), x.results[0].dtype, [nest.extent * parts])
        for x in stage.dots
    }

    def start(part: Index) -> Index:
        return part * ceil_divide(depth.extent, granule) // parts * granule

    partial = NestBuilder(shape)
    part, *row = partial.at
    copier = Copier(partial, dict(zip(nest.axes, row, strict=True)))
    operands = [side for x in stage.dots for side in (x.left, x.right)]
    with partial.stage([depth.extent]) as (position,):
        copier.symbols[depth] = position
        copier.copy(needed_for(operands, nest.statements()))
        ends = position, start(part), minimum(start(part + 1), depth.extent)
        for x in stage.dots:
            left, right, (total,) = copier.value(x.left), copier.value(x.right), x.results
            bounds = Bounds(*map(index_value, ends))
            copier.values[total] = partial.dot(left, right, total.dtype, bounds)
    for x, buffer in scratch.items():
        partial.store(buffer, [dot(partial.at, row_major(shape))], copier.value(x.results[0]))

    final = NestBuilder(extents(nest))
    copier = Copier(final, dict(zip(nest.axes, final.at, strict=True)))
    for x, buffer in scratch.items():
        first = dot(final.at, row_major(extents(nest)))
        sums = [load(buffer, [first + nest.extent * n]) for n in range(parts)]
        copier.values[x.results[0]] = final.place(sum(sums[1:], sums[0]))
    copier.copy(statement for statement in nest.body if statement is not stage)
    return partial.finish(), final.finish()
