"""Attention by blocks of keys: which a block of queries can skip, and sharing them among parts."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    Axis,
    Index,
    as_index,
    ceil_divide,
    dot,
    minimum,
    product,
    ravel,
    row_major,
    unravel,
)
from polyfuse.core.ir.kernel import Attend, Bounds, Dot, Loop, Statement, Store, indices
from polyfuse.core.ir.ranges import value_range
from polyfuse.core.ir.scalar import (
    FALSE,
    TRUE,
    Const,
    IndexTest,
    IndexValue,
    Load,
    Op,
    Value,
    at_least,
    const,
    index_value,
    load,
    select,
)
from polyfuse.core.target.access import dependence
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.loops import extents
from polyfuse.core.target.writer import Names


@dataclass(frozen=True)
class BlockStates:
    """Blocks of `rows` queries and `keys` keys, in a table with a line for each block of queries.

    A block is hidden if all its terms may be skipped. It is wholly seen if it has all its keys and
    `unmasked` computes it rightly. Batches and queries that have one mask share a line.
    """

    HIDDEN: ClassVar[int] = 0
    PARTLY_SEEN: ClassVar[int] = 1
    WHOLLY_SEEN: ClassVar[int] = 2

    attention: BlockAttention
    rows: int
    keys: int

    @property
    def length(self) -> Index:
        """Of a line."""
        return ceil_divide(self.attention.key.extent, self.keys)

    @property
    def lines(self) -> Index:
        return product(self._extents().values())

    def line(self, at: Mapping[Axis, Index]) -> Index:
        """The line for the batch and the first query of a block."""
        counts, query = self._extents(), self.attention.query
        places = [at[axis] // (self.rows if axis is query else 1) for axis in counts]
        return dot(places, row_major(list(counts.values())))

    def _extents(self) -> dict[Axis, Index]:
        a, varying = self.attention, dependence(self.attention.nest)
        used = {axis for test in a.conditions for axis in varying[test]}
        axes = (axis for axis in a.nest.axes if axis in used)
        return {x: ceil_divide(x.extent, self.rows if x is a.query else 1) for x in axes}

    @property
    def is_tabled(self) -> bool:
        """Whether `state` needs no loop: the mask has a table of blocks, or straight edges."""
        builder = NestBuilder([self.lines, self.length])
        return self._by_blocks(builder, self._first(*builder.at)) is not None

    def _sides(self) -> dict[Axis, int]:
        a = self.attention
        return {a.key: self.keys} | {x: self.rows for x in self._extents() if x is a.query}

    def _first(self, line: Index, block: Index) -> dict[Axis, Index]:
        counts, sides = self._extents(), self._sides()
        numbers = [*unravel(line, [*counts.values()]), block]
        at = zip([*counts, self.attention.key], numbers, strict=True)
        return {axis: number * sides.get(axis, 1) for axis, number in at}

    def state(self, builder: NestBuilder, line: Index, block: Index) -> Value:
        """As a u8."""
        a, first = self.attention, self._first(line, block)
        some, every = self._by_blocks(builder, first) or self._by_terms(builder, first)
        every = every & at_least(a.key.extent - first[a.key], self.keys)
        wholly, partly = (const(state, DType.U8) for state in (self.WHOLLY_SEEN, self.PARTLY_SEEN))
        return select(some, select(every, wholly, partly), self.HIDDEN)

    def table(self, names: Names) -> tuple[Loop, Buffer]:
        """A nest that finds the states, and the flat buffer that it stores them in."""
        counts = [*self._extents().values()]
        builder = NestBuilder([*counts, self.length])
        table = Buffer.dense(names.fresh("states"), DType.U8, [self.lines * self.length])
        line, block = dot(builder.at[:-1], row_major(counts)), builder.at[-1]
        builder.store(table, [line * self.length + block], self.state(builder, line, block))
        return builder.finish(), table

    def _by_terms(self, builder: NestBuilder, first: Mapping[Axis, Index]) -> tuple[Value, Value]:
        """Whether any term is needed, and whether all are seen. A ragged block repeats its last."""
        a, copier, sides = self.attention, Copier(builder, first), self._sides()
        with builder.stage(reversed([*sides.values()])) as steps:
            for axis, step in zip(reversed([*sides]), steps, strict=True):
                copier.symbols[axis] = minimum(first[axis] + step, axis.extent - 1)
            copier.copy(a.body_of(a.conditions))
            (some,), (every,) = (
                builder.reduce(combiners.simple(op, DType.BOOL), [_all(map(copier.value, tests))])
                for op, tests in (("or", a.conditions), ("and", _seen(a)))
            )
        return some, every

    def _by_blocks(
        self, builder: NestBuilder, first: Mapping[Axis, Index]
    ) -> tuple[Value, Value] | None:
        """The same from the mask's tables of blocks, or from corners if its edges are straight."""
        a, copier = self.attention, Copier(builder, first)
        steps = {a.key: Axis("key", self.keys), a.query: Axis("row", self.rows)}
        anywhere = {axis: at + steps[axis].index for axis, at in first.items() if axis in steps}
        tables: list[Load] = []
        unknown: list[Value] = []

        def extremes(test: Value) -> tuple[Value, Value]:
            """Whether it may hold in the block, and whether it must."""
            body = a.body_of([test])
            parts = [index for statement in body for index in indices(statement)]
            if all(part.substitute(anywhere).symbols.isdisjoint(steps.values()) for part in parts):
                tables.extend(x for x in body if isinstance(x, Load) and a.key in x.address.symbols)
                copier.copy(body)
                return copier.value(test), copier.value(test)
            match test:
                case Op("not", (inner,)):
                    may, must = extremes(inner)
                    return ~must, ~may
                case Op("and" | "or" as op, (left, right)):
                    pairs = zip(extremes(left), extremes(right), strict=True)
                    may, must = (x & y if op == "and" else x | y for x, y in pairs)
                    return may, must
            if _is_half_plane(test, a.query, a.key):
                corners = [_copied(test, body, builder, at) for at in self._corners(first)]
                return functools.reduce(operator.or_, corners), _all(corners)
            unknown.append(test)
            return TRUE, FALSE

        some = _all(extremes(test)[0] for test in a.conditions)
        is_tabled = (bool(tables) or not unknown) and not isinstance(some, Const)
        return (some, _all(extremes(test)[1] for test in _seen(a))) if is_tabled else None

    def _corners(self, first: Mapping[Axis, Index]) -> Iterator[dict[Axis, Index]]:
        sides = self._sides()
        ends = ((first[x], minimum(first[x] + side, x.extent) - 1) for x, side in sides.items())
        return ({**first, **dict(zip(sides, at, strict=True))} for at in itertools.product(*ends))


def _copied(
    value: Value, body: Iterable[Statement], builder: NestBuilder, at: Mapping[Axis, Index]
) -> Value:
    copier = Copier(builder, at)
    copier.copy(body)
    return copier.value(value)


def _is_half_plane(test: Value, *axes: Axis | None) -> bool:
    """Whether it orders sums of positions. Then it holds in a block as it does at the corners."""

    def is_linear(value: Value) -> bool:
        if isinstance(value, Op):
            return value.op in ("add", "sub") and all(map(is_linear, value.args))
        if isinstance(value, (IndexValue, IndexTest)):
            return all(axis is None or value.index.stride(axis) is not None for axis in axes)
        return isinstance(value, Const)

    def never_wraps(value: Value) -> bool:
        if isinstance(value, Op):
            whole = int(value.dtype.lowest), int(value.dtype.highest)
            return value_range(value) != whole and all(map(never_wraps, value.args))
        return value.dtype.is_integer

    if isinstance(test, Op) and test.op in ("lt", "le"):
        return all(is_linear(side) and never_wraps(side) for side in test.args)
    return isinstance(test, IndexTest) and is_linear(test)


def _all(tests: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, tests)


def _seen(attention: BlockAttention) -> list[Value]:
    """The conditions, without any flag that lets every term through."""
    varying = dependence(attention.nest)

    def without_flag(condition: Value) -> Value:
        match condition:
            case Op("or", (test, flag)) if not varying[flag]:
                return test
        return condition

    return [*map(without_flag, attention.conditions)]


def unmasked(attention: BlockAttention) -> BlockAttention:
    """The attention for a block that is wholly seen, without the masks that this decides."""
    known = dict(fact for test in _seen(attention) for fact in _implied(test, True))
    return BlockAttention.of(rewrite(attention.nest, _Unmasked, known)) or attention


def _implied(test: Value, truth: bool) -> Iterator[tuple[Value, bool]]:
    yield test, truth
    if isinstance(test, Op) and test.op in ("not", "and" if truth else "or"):
        for part in test.args:
            yield from _implied(part, truth != (test.op == "not"))


class _Unmasked(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], known: Mapping[Value, bool]
    ) -> None:
        super().__init__(builder, symbols)
        self._known = known

    def value(self, old: Value) -> Value:
        return const(self._known[old], DType.BOOL) if old in self._known else super().value(old)

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        return self.sum_with(old, None, None)


def split_keys(
    attention: BlockAttention, parts: int, granule: int, names: Names
) -> tuple[Loop, Loop]:
    """A nest with a new first axis that attends to each part of the keys, and one for the rest.

    The parts take turns at runs of `granule` keys, so a cache that is partly filled leaves them
    even shares. They are joined in order, so every run gives the same bits. The stage must end in
    `attend`, and have no stores.
    """
    nest, attend = attention.nest, attention.attend
    assert attend is not None
    rows = [axis for axis in nest.axes if axis is not attention.column]
    shapes = {"means": nest.axes, "tops": rows, "totals": rows}
    counts = {name: product(axis.extent for axis in axes) for name, axes in shapes.items()}
    scratch = {x: Buffer.dense(names.fresh(x), DType.F32, [n * parts]) for x, n in counts.items()}

    def place(copier: Copier, name: str, part: Index) -> list[Index]:
        return [part * counts[name] + copier.index(ravel(shapes[name]))]

    partial = NestBuilder([as_index(parts), *extents(nest)])
    part, *row = partial.at
    copier = Copier(partial, dict(zip(nest.axes, row, strict=True)))
    before = nest.body[: nest.body.index(attention.stage)]
    copier.copy(statement for statement in before if not isinstance(statement, Store))
    with partial.stage([attention.key.extent]) as (key,):
        copier.symbols[attention.key] = key
        copier.copy(statement for statement in attention.stage.body if statement is not attend)
        turn = index_value(key // granule % parts, DType.I32)
        if attention.counts is not None:
            turn = select(copier.value(attention.counts), turn, -1)
        own = Bounds(turn, *(index_value(part + n, DType.I32) for n in range(2)))
        needed = None if attend.needed is None else copier.value(attend.needed)
        mean, _, top, total = copier.sum_with(attend, own, needed)
    for name, result in zip(scratch, (mean, top, total), strict=True):
        mode = "set" if name == "means" else "any"
        partial.store(scratch[name], place(copier, name, part), result, mode=mode)

    final = NestBuilder(extents(nest))
    copier = Copier(final, dict(zip(nest.axes, final.at, strict=True)))
    with final.stage([parts]) as (part,):
        mean, top, total = (load(x, place(copier, name, part)) for name, x in scratch.items())
        results = final.reduce(attend.combiner, [mean, top, top, total])
    copier.values.update(zip(attend.results, results, strict=True))
    copier.copy(statement for statement in nest.body if statement is not attention.stage)
    return partial.finish(), final.finish()
