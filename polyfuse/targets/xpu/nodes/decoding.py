"""Attention for a few queries, which is bound by reading the keys and the values.

For each block, a work-item first scores one key for all the queries. Then it weighs one vector of
columns, for some of the block's keys. Only the queries and the weights pass through local memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from polyfuse.sdk import (
    BlockAttention,
    DType,
    Index,
    Loop,
    Store,
    ceil_divide,
    combiners,
)
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.xpu.arithmetic import value_type
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.nodes.attention import form_of, query_axes, query_blocks, scoring_of
from polyfuse.targets.xpu.nodes.softmax import F32, MAXIMUM, SUM, OnlineSoftmax
from polyfuse.targets.xpu.nodes.tiles import Operand, Tile, element, places_of, slack
from polyfuse.targets.xpu.reductions import WorkGroup
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.walking import Walker

FEW_QUERIES = 8
_KEYS = 128, 64, 256
_QUERIES_AT_ONCE, _TERMS, _COLUMNS = 4, 16, 8
_KEYS_IN_FLIGHT = 4  # for each work-item
_ANY = combiners.simple("or", DType.BOOL)


@dataclass(frozen=True)
class DecodingShape:
    """A work-group takes `queries` queries, and has a work-item for each of a block's `keys`.

    If there are `parts`, those are the nest's first axis, and take turns at the blocks.
    """

    queries: int
    keys: int
    parts: int = 1

    @property
    def group_size(self) -> int:
        return self.keys

    def blocks(self, nest: Loop) -> list[Index]:
        return query_blocks(form_of(nest), self.queries)


def shapes(a: BlockAttention, limits: Limits) -> list[DecodingShape]:
    """None unless this is a forward pass for few queries."""
    if a.attend is None or a.column is None or a.queries.interval[1] > FEW_QUERIES:
        return []
    queries = min(power_above(a.queries.interval[1]), _QUERIES_AT_ONCE)
    return [DecodingShape(queries, keys) for keys in _KEYS if keys <= limits.largest_group]


class DecodingEmitter:
    def __init__(
        self, statements: Statements, nest: Loop, shape: DecodingShape, group: WorkGroup
    ) -> None:
        self._statements, self._shape, self._group = statements, shape, group
        self._index, self._arithmetic = statements.index, statements.arithmetic
        self._function, self._walker = self._index.function, Walker(self._index)
        self._attention = a = form_of(nest)
        values = a.sums[0].values
        assert a.column is not None and values is not None
        self._column, self._values = a.column, Operand.of(nest, values, [a.key], [a.column])
        vectors = power_above(a.column.extent.interval[1] / _COLUMNS)
        self._scorers, self._weighers = (
            group.team(shape.keys),
            group.team(shape.keys // vectors, True),
        )
        depths = (math.ceil(x.depth.extent.interval[1] / _TERMS) * _TERMS for x in a.products)
        self._queries = [Tile(statements, F32, shape.queries, n, 0, True) for n in depths]
        self._weights = Tile(statements, F32, shape.queries, shape.keys, 0, True)
        self._sums = [self._zeroed(_COLUMNS) for _ in range(shape.queries)]
        self._softmax, self._first_query = OnlineSoftmax(statements, a, shape.queries), ZERO

    def _zeroed(self, width: int) -> Id:
        variable = self._function.variable("sum", value_type(F32, width))
        self._function.write(variable, self._arithmetic.like(variable, 0))
        return variable

    def emit(self, number: Index) -> None:
        a, shape, index = self._attention, self._shape, self._index
        *batches, block = self._walker.unravel(number, blocks := shape.blocks(a.nest))
        self._walker.bind(a.batches, batches)
        self._first_query = index.symbol(block, blocks[-1]) * shape.queries
        for x, tile in zip(a.products, self._queries, strict=True):
            operand = Operand.of(a.nest, x.queries, query_axes(a), [x.depth])
            tile.fill(self._group, operand, (self._first_query, ZERO))
        self._function.barrier()
        count = ceil_divide(a.key.extent, shape.keys)
        part = a.nest.axes[0].index if shape.parts > 1 else ZERO
        with self._function.local_scope(), index.count(part, count, shape.parts) as step:
            first = index.symbol(step, count) * shape.keys
            with self._function.when(self._is_needed(first, step // shape.parts)):
                self._score(first)
                self._function.barrier()
                self._weigh(first)
        self._finish()

    def _at_key(self, first: Index) -> Point:
        """The work-item's key, with a lane for each query."""
        a, (lanes, lane) = self._attention, self._walker.lanes(self._shape.queries)
        key, query = first + self._group.item, self._first_query + lane
        lanes = self._walker.where(lanes, slack([a.key], key), slack(query_axes(a), query))
        return Point(lanes, {a.key: key} | places_of(query_axes(a), query))

    def _is_needed(self, first: Index, turn: Index) -> Id | None:
        """Whether any term of the block is. One that stores its scores must always run."""
        a, arithmetic = self._attention, self._arithmetic
        if not a.conditions or any(isinstance(x, Store) for x in a.stage.body):
            return None
        self._statements.run(a.body_of(a.conditions), point := self._at_key(first))
        tests = *map(self._statements.value, a.conditions), point.lanes.guard, point.lanes.tail
        own = arithmetic.any(reduce(arithmetic.both, tests))
        assert own is not None
        return self._scorers.reduce(_ANY, [own], turn)[0]

    def _score(self, first: Index) -> None:
        a, statements, arithmetic = self._attention, self._statements, self._arithmetic
        softmax, (own,), point = self._softmax, a.sums, self._at_key(first)
        for x, queries in zip(a.products, self._queries, strict=True):
            keys = Operand.of(a.nest, x.keys, [a.key], [x.depth])
            statements.values[x.result] = self._products(queries, keys, first + self._group.item)
        statements.run(scoring_of(a), point)
        counts = None if a.counts is None else statements.value(a.counts)
        scores = self._function.splat(statements.value(own.weight), self._shape.queries)
        counts = arithmetic.both(point.lanes.guard, counts)
        scores = arithmetic.select(counts, scores, arithmetic.like(scores, -math.inf))
        factor = softmax.raise_top(*self._scorers.reduce(MAXIMUM, [scores]))
        for query, total in enumerate(self._sums):
            factors = self._function.read(total), self._function.lane(factor, query)
            self._function.write(total, arithmetic.apply("mul", F32, *factors))
        softmax.add(powers := softmax.powers(scores))
        weights = arithmetic.apply("mul", F32, powers, softmax.scale)
        if own.factor is not None:  # Past the last key it may be a NaN.
            factor = arithmetic.or_zero(counts, statements.value(own.factor))
            weights = arithmetic.apply("mul", F32, weights, factor)
        lanes, lane = self._walker.lanes(self._shape.queries)
        self._weights.store(lane, self._group.item, weights, Point(lanes))

    def _products(self, queries: Tile, keys: Operand, key: Index) -> Id:
        function, total = self._function, self._zeroed(self._shape.queries)
        with self._index.count(0, queries.depth // _TERMS) as step:
            start = self._index.symbol(step, queries.depth // _TERMS) * _TERMS
            terms, running = self._vector(keys, key, start, _TERMS), function.read(total)
            for n in range(_TERMS):
                factors = queries.vector(ZERO, start + n, queries.lines), function.lane(terms, n)
                running = self._arithmetic.multiply_add(F32, *factors, running)
            function.write(total, running)
        return function.read(total)

    def _vector(self, operand: Operand, key: Index, start: Index, width: int) -> Id:
        lanes, lane = self._walker.lanes(width)
        lanes = self._walker.where(
            lanes, slack(operand.lines, key), slack(operand.depth, start + lane)
        )
        places = places_of(operand.lines, key) | places_of(operand.depth, start + lane)
        return element(self._statements, operand, Point(lanes, places), F32)

    def _weigh(self, first: Index) -> None:
        function, team = self._function, self._weighers
        together = min(_KEYS_IN_FLIGHT, team.count)
        with self._index.count(0, team.count // together) as step:
            start = self._index.symbol(step, team.count // together) * together * team.size
            keys = [start + n * team.size + team.member for n in range(together)]
            column = team.number * _COLUMNS
            values = [self._vector(self._values, first + key, column, _COLUMNS) for key in keys]
            for key, vector in zip(keys, values, strict=True):
                weights = self._weights.vector(ZERO, key, self._shape.queries)
                for query, total in enumerate(self._sums):
                    factors = function.lane(weights, query), vector, function.read(total)
                    function.write(total, self._arithmetic.multiply_add(F32, *factors))

    def _finish(self) -> None:
        a, function, softmax, team = self._attention, self._function, self._softmax, self._weighers
        assert a.attend is not None
        function.barrier()
        (totals,) = self._scorers.reduce(SUM, [softmax.total])
        epilogue = [x for x in a.nest.body if x is not a.stage]
        for number, weighted in enumerate(self._sums):
            if number:
                function.barrier()  # Each query's sums pass through the same local memory.
            with function.local_scope():
                (joined,) = team.reduce(SUM, [function.read(weighted)])
            top, total = (function.lane(x, number) for x in (softmax.top, totals))
            results = softmax.results(top, total, joined)
            self._statements.values.update(zip(a.attend.results, results, strict=True))
            lanes, lane = self._walker.lanes(_COLUMNS)
            query, column = self._first_query + number, team.number * _COLUMNS + lane
            slacks = -team.member, slack(query_axes(a), query), slack([self._column], column)
            lanes = self._walker.where(lanes, *slacks)
            with function.when(lanes.guard):
                point = Point(lanes, {self._column: column} | places_of(query_axes(a), query))
                self._statements.run(epilogue, point.guarded(None))
