"""Reshaping a nest's loops: collapsing, jamming or adding axes, and masking a padded stage."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Axis, Index, ceil_divide, minimum, product, unravel
from polyfuse.core.ir.kernel import Loop, Reduce, Statement, Store
from polyfuse.core.ir.scalar import Load, Value, load, select


def extents(loop: Loop) -> list[Index]:
    return [axis.extent for axis in loop.axes]


def collapse_rows(nest: Loop, count: int | None = None) -> Loop:
    """The nest with one axis in place of its last `count` row axes, or of all of them."""
    kept = 0 if count is None else max(len(nest.axes) - count, 0)
    outer, inner = extents(nest)[:kept], extents(nest)[kept:]
    if len(inner) < 2:
        return nest
    builder = NestBuilder([*outer, product(inner)])
    at = *builder.at[:-1], *unravel(builder.at[-1], inner)
    Copier(builder, dict(zip(nest.axes, at, strict=True))).copy(nest.body)
    return builder.finish()


def collapse_stages(nest: Loop, stages: Collection[Loop]) -> Loop:
    """The nest with one axis in place of those of each of these stages."""
    if all(len(stage.axes) == 1 for stage in stages):
        return nest
    builder = NestBuilder(extents(nest))
    copier = Copier(builder, dict(zip(nest.axes, builder.at, strict=True)))
    for statement in nest.body:
        if isinstance(statement, Loop) and statement in stages:
            with builder.stage([statement.extent]) as (position,):
                at = unravel(position, extents(statement))
                copier.symbols.update(zip(statement.axes, at, strict=True))
                copier.copy(statement.body)
        else:
            copier.copy([statement])
    return builder.finish()


def unroll_and_jam(nest: Loop, factors: Mapping[Axis, int]) -> Loop:
    """Neighbouring rows as one, which share the loop of each stage.

    Where a factor does not divide its extent, the last row is repeated, which must do no harm.
    """
    counts = [factors.get(axis, 1) for axis in nest.axes]
    builder, copiers = NestBuilder(map(ceil_divide, extents(nest), counts)), list[_Row]()
    for offsets in itertools.product(*map(range, counts)):
        places = {
            axis: minimum(at * n + offset, axis.extent - 1) if offset else at * n
            for axis, at, n, offset in zip(nest.axes, builder.at, counts, offsets, strict=True)
        }
        copiers.append(_Row(builder, places, nest.locals, len(copiers)))
    for is_stage, run in itertools.groupby(nest.body, lambda s: isinstance(s, Loop)):
        body = [*run]
        for copier in () if is_stage else copiers:
            copier.copy(body)
        for stage in (s for s in body if isinstance(s, Loop)):
            with builder.stage(extents(stage)) as position:
                for copier in copiers:
                    copier.symbols.update(zip(stage.axes, position, strict=True))
                    copier.copy(stage.body)
    return builder.finish()


class _Row(Copier):
    """Copies one of several rows, which gets local arrays of its own."""

    def __init__(
        self, builder: NestBuilder, at: Mapping[Axis, Index], arrays: Iterable[Buffer], number: int
    ) -> None:
        super().__init__(builder, at)
        self._own = {x: replace(x, name=f"{x.name}__row{number}") for x in arrays}

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return load(self._own.get(old.buffer, old.buffer), index, mask)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        self.builder.store(self._own.get(old.buffer, old.buffer), index, value, mask, old.mode)


def repeated(nest: Loop, times: Index) -> Loop:
    """The nest with a new first axis. Sizes can so choose to run it once or never."""
    builder = NestBuilder([times, *extents(nest)])
    Copier(builder, dict(zip(nest.axes, builder.at[1:], strict=True))).copy(nest.body)
    return builder.finish()


def copy_masked(copier: Copier, body: Iterable[Statement], inside: Value) -> None:
    """Copy a stage's statements into an open stage that also has iterations which do not count.

    Where `inside` is false, memory is not touched and reductions take their identity. Scans are
    not masked, so for them such iterations must come last.
    """
    outer, copier.guard = copier.guard, inside
    for statement in body:
        if isinstance(statement, Reduce):
            pairs = zip(statement.values, statement.combiner.identity, strict=True)
            values = [select(inside, copier.value(value), identity) for value, identity in pairs]
            results = copier.builder.reduce(statement.combiner, values)
            copier.values.update(zip(statement.results, results, strict=True))
        else:
            copier.copy([statement])
    copier.guard = outer
