"""Attention and its gradients, as two tiled matmuls for each block of keys.

A work-item owns one query. It has that query's scores for some of a block's keys, and then its sums
for some columns, so a softmax needs only one exchange. The weights pass through local memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

from polyfuse.sdk import (
    Axis,
    BlockAttention,
    BlockStates,
    DType,
    Index,
    Load,
    Loop,
    Statement,
    Value,
    ceil_divide,
    unmasked,
)
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.nodes.softmax import F32, MAXIMUM, SUM, OnlineSoftmax
from polyfuse.targets.xpu.nodes.tiles import (
    LINES,
    Operand,
    Sums,
    Tile,
    bytes_of,
    on_matrix_units,
    padded_depth,
    places_of,
    slack,
)
from polyfuse.targets.xpu.reductions import WorkGroup, reduce_vector
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.vector_accesses import Lanes
from polyfuse.targets.xpu.walking import Walker

_BLOCKS = (64, 64), (64, 32), (32, 32), (32, 16), (16, 16), (16, 8), (8, 8)  # queries, keys
_MOST_SUMS, _MOST_MEMBERS = 32, 16  # for each work-item, and for each query
_EXCHANGED_BYTES = 16  # for each work-item

# A vector's keys within their block, the lanes that store them, and their weights for each sum.
Scored = tuple[Index, Point, list[Id]]


@dataclass(frozen=True)
class AttentionShape:
    """A work-group takes `queries` queries, each with `members` work-items, by blocks of `keys`.

    `units` is the subgroup size of the matrix units, or 0. If there are `parts`, those are the
    nest's first axis, and take turns at the blocks. If `is_tabled`, the nest's first statement
    loads the state of its first block, from a table of `BlockStates`. If it `widens`, its tiles
    hold halves as f32.
    """

    queries: int
    keys: int
    members: int
    units: int = 0
    parts: int = 1
    is_tabled: bool = False
    widens: bool = False

    @property
    def group_size(self) -> int:
        return self.queries * self.members

    def blocks(self, nest: Loop) -> list[Index]:
        return query_blocks(form_of(nest), self.queries)

    def columns(self, attention: BlockAttention) -> int:
        """Those of each member."""
        whole = 0 if attention.column is None else attention.column.extent.interval[1]
        return math.ceil(whole / self.members / LINES) * LINES

    def tile_type(self, operand: Value) -> DType:
        return F32 if self.widens else operand.dtype

    def local_bytes(self, a: BlockAttention) -> int:
        total, columns = _EXCHANGED_BYTES * self.group_size, self.columns(a) * self.members
        for x in a.products:
            depth = padded_depth(x.depth.extent.interval[1], dtype := self.tile_type(x.keys))
            total += bytes_of(self.queries + self.keys, depth, dtype)
        for dtype in (self.tile_type(x.values) for x in a.sums if x.values is not None):
            total += bytes_of(self.queries, self.keys, dtype) + columns * self.keys * dtype.itemsize
        return total


def form_of(nest: Loop) -> BlockAttention:
    attention = BlockAttention.of(nest)
    assert attention is not None
    return attention


def query_blocks(attention: BlockAttention, queries: int) -> list[Index]:
    return [*(axis.extent for axis in attention.batches), ceil_divide(attention.queries, queries)]


def query_axes(attention: BlockAttention) -> list[Axis]:
    return [] if attention.query is None else [attention.query]


def scoring_of(attention: BlockAttention) -> list[Statement]:
    """All that leads from the products to the weights, with what it needs of the row."""
    goals = [y for x in attention.sums for y in (x.weight, x.factor, x.counts) if y is not None]
    return attention.body_of([*attention.scoring, *goals])


def shapes(a: BlockAttention, limits: Limits) -> list[AttentionShape]:
    """Those that fit, from the largest. The last needs no matrix units."""
    has_units = limits.has_matrix_units and any(on_matrix_units(x.dtype) for x in a.operands)
    found = [*_shapes(a, limits, limits.narrowest_subgroup)][:3] if has_units else []
    on_vectors = [*_shapes(a, limits, 0)]
    return list(dict.fromkeys([*(found or on_vectors[:2]), *on_vectors[-1:]]))


def _shapes(a: BlockAttention, limits: Limits, units: int) -> Iterator[AttentionShape]:
    columns = 0 if a.column is None else a.column.extent.interval[1]
    most = [max(power_above(min(x.interval[1], 64)), 16) for x in (a.queries, a.key.extent)]
    for queries, keys in dict.fromkeys(tuple(map(min, block, most)) for block in _BLOCKS):
        sums = columns * len(a.sums) + keys * len(a.products)
        members = min(power_above(sums / _MOST_SUMS), _MOST_MEMBERS)
        shape = AttentionShape(queries, keys, members, units)
        if not limits.is_gpu:
            # The CPU runtime makes work-items the lanes of its vectors. With one for each query,
            # it can tell that they all read the same key.
            shape = AttentionShape(queries, keys, 1, widens=True)
        fits = shape.local_bytes(a) <= limits.local_bytes
        is_whole = not units or (queries >= units and keys >= 16)
        if fits and is_whole and shape.group_size <= min(limits.largest_group, 512):
            yield shape


class AttentionEmitter:
    def __init__(
        self, statements: Statements, nest: Loop, shape: AttentionShape, group: WorkGroup
    ) -> None:
        self._statements, self._shape, self._group = statements, shape, group
        self._index, self._arithmetic = statements.index, statements.arithmetic
        self._function, self._walker = self._index.function, Walker(self._index)
        self._attention = a = form_of(nest)
        self._team = group.team(shape.members, across=True)
        self._first_query = ZERO

        def tile(dtype: DType, lines: int, depth: int, shared: bool) -> Tile:
            return Tile(statements, dtype, lines, depth, shape.units, shared)

        types = [(shape.tile_type(x.keys), x.depth.extent.interval[1]) for x in a.products]
        depths = [(dtype, padded_depth(depth, dtype)) for dtype, depth in types]
        self._queries = [tile(dtype, shape.queries, depth, False) for dtype, depth in depths]
        self._keys = [tile(dtype, shape.keys, depth, True) for dtype, depth in depths]
        dtypes = [shape.tile_type(x.values) for x in a.sums if x.values is not None]
        columns = shape.columns(a)
        self._values = [tile(x, columns * shape.members, shape.keys, True) for x in dtypes]
        self._weights = [tile(x, shape.queries, shape.keys, False) for x in dtypes]
        # With no values, a sum is of the weights, and each lane has a part of it.
        self._sums = [Sums(statements, group, F32, max(columns // LINES, 1)) for _ in a.sums]
        self._softmax = a.attend and OnlineSoftmax(statements, a, 1)

    def emit(self, number: Index) -> None:
        a, shape, index = self._attention, self._shape, self._index
        *batches, block = self._walker.unravel(number, blocks := shape.blocks(a.nest))
        self._walker.bind(a.batches, batches)
        # The blocks that a causal mask gives the most work go first.
        block = blocks[-1] - 1 - block if a.attend else block
        self._first_query = index.symbol(block, blocks[-1]) * shape.queries
        for x, tile in zip(a.products, self._queries, strict=True):
            operand = Operand.of(a.nest, x.queries, query_axes(a), [x.depth])
            tile.fill(self._group, operand, (self._first_query, ZERO))
        count = ceil_divide(a.key.extent, shape.keys)
        part = a.nest.axes[0].index if shape.parts > 1 else ZERO
        with index.count(part, count, shape.parts) as step:
            self._visit(index.symbol(step, count))
        self._finish()

    def _visit(self, block: Index) -> None:
        a, statements, arithmetic = self._attention, self._statements, self._arithmetic
        if not self._shape.is_tabled:
            self._add_block(block * self._shape.keys, None)
            return
        entry = a.nest.body[0]
        assert isinstance(entry, Load)
        address = entry.address.substitute(places_of(query_axes(a), self._first_query)) + block
        state = statements.accesses.load(statements.arrays[entry.buffer], address, Lanes())
        is_seen, is_whole = (
            arithmetic.apply(op, entry.dtype, state, arithmetic.like(state, other))
            for op, other in (("ne", BlockStates.HIDDEN), ("eq", BlockStates.WHOLLY_SEEN))
        )
        with self._function.when(is_seen):
            self._add_block(block * self._shape.keys, is_whole)

    def _add_block(self, first: Index, is_whole: Id | None) -> None:
        """No barrier ends it: the next block's first one comes before any write that needs it."""
        a, group, team, function = self._attention, self._group, self._team, self._function
        for x, tile in zip(a.products, self._keys, strict=True):
            tile.fill(group, Operand.of(a.nest, x.keys, [a.key], [x.depth]), (first, ZERO))
        function.barrier()
        for y, tile in zip(a.sums, self._values, strict=False):
            assert y.values is not None and a.column is not None
            tile.fill(group, Operand.of(a.nest, y.values, [a.column], [a.key]), (ZERO, first))
        scored = self._score(first, is_whole)
        for key, point, weights in (
            self._normalise(self._softmax, [*scored]) if self._softmax else scored
        ):
            for tile, weight in zip(self._weights, weights, strict=False):
                tile.store(team.number, key, weight, point)
            for sums, weight in () if self._values else zip(self._sums, weights, strict=True):
                sums.update(partial(self._arithmetic.apply, "add", F32, weight))
        function.barrier()
        for sums, values, own in zip(self._sums, self._values, self._weights, strict=False):
            sums.multiply(values, team.member * self._shape.columns(a), own, [team.number])

    def _score(self, first: Index, is_whole: Id | None) -> Iterator[Scored]:
        """The member's keys, a vector at a time.

        If the members outnumber the vectors, the spare ones repeat others' work, to no effect.
        """
        a, shape, team, function = self._attention, self._shape, self._team, self._function
        members = min(shape.members, shape.keys // LINES)
        own, count = team.member % members * (shape.keys // members), shape.keys // members // LINES
        products = [Sums(self._statements, self._group, F32, count) for _ in a.products]
        for sums, keys, queries in zip(products, self._keys, self._queries, strict=True):
            sums.multiply(keys, own, queries, [team.number])
        plain = a if is_whole is None else unmasked(a)
        for block in range(count):
            lanes, lane = self._walker.lanes(LINES)
            key = own + block * LINES + lane
            lanes = self._walker.where(lanes, members - 1 - team.member)
            weigh = partial(self._weigh, [x.get(block) for x in products], first + key, lanes)
            if is_whole is None or len(plain.products) != len(a.products):
                yield key, Point(lanes), weigh(a)
            else:
                forms = partial(weigh, plain), partial(weigh, a)
                yield key, Point(lanes), function.choose_all(is_whole, *forms)

    def _weigh(self, products: list[Id], key: Index, lanes: Lanes, a: BlockAttention) -> list[Id]:
        """The weights of each sum. For `attend`, the score and any factor."""
        statements, arithmetic = self._statements, self._arithmetic
        statements.values.update(zip((x.result for x in a.products), products, strict=True))
        query = self._first_query + self._team.number
        lanes = self._walker.where(lanes, slack([a.key], key), slack(query_axes(a), query))
        statements.run(scoring_of(a), Point(lanes, {a.key: key} | places_of(query_axes(a), query)))
        counts = None if a.counts is None else statements.value(a.counts)
        counts = reduce(arithmetic.both, (lanes.guard, lanes.tail, counts))
        weights = []
        for x in a.sums:
            weight = statements.value(x.weight)
            if x.weight.dtype.is_half and (x.values is None or self._shape.widens):
                weight = arithmetic.cast(weight, x.weight.dtype, F32)
            nothing = arithmetic.like(weight, -math.inf if a.attend else 0)
            weights.append(arithmetic.select(counts, weight, nothing))
            if x.factor is not None:  # Past the last key it may be a NaN.
                weights.append(arithmetic.or_zero(counts, statements.value(x.factor)))
        return [self._function.splat(x, LINES) for x in weights]

    def _normalise(self, softmax: OnlineSoftmax, scored: list[Scored]) -> list[Scored]:
        arithmetic, dtype = self._arithmetic, self._values[0].dtype
        tops = reduce(partial(arithmetic.apply, "max", F32), (x[0] for _, _, x in scored))
        (top,) = self._team.reduce(MAXIMUM, reduce_vector(arithmetic, MAXIMUM, [tops]))
        self._sums[0].update(partial(arithmetic.apply, "mul", F32, softmax.raise_top(top)))
        found = []
        for key, point, (scores, *factors) in scored:
            powers = softmax.powers(scores)
            softmax.add(*reduce_vector(arithmetic, SUM, [powers]))
            weights = reduce(
                partial(arithmetic.apply, "mul", F32), [*factors, softmax.scale], powers
            )
            found.append(
                (key, point, [arithmetic.cast(weights, F32, dtype) if dtype.is_half else weights])
            )
        return found

    def _finish(self) -> None:
        a, team, statements, softmax = self._attention, self._team, self._statements, self._softmax
        query, columns = self._first_query + team.number, self._shape.columns(a)
        epilogue = [x for x in a.nest.body[self._shape.is_tabled :] if x is not a.stage]
        if softmax:
            (total,) = team.reduce(SUM, [softmax.total])
        for block in range(max(columns // LINES, 1)):
            sums, places = [x.get(block) for x in self._sums], places_of(query_axes(a), query)
            if a.column is None:
                sums = [
                    team.reduce(SUM, reduce_vector(self._arithmetic, SUM, [x]))[0] for x in sums
                ]
                lanes = self._walker.where(Lanes(), -team.member)
            else:
                lanes, lane = self._walker.lanes(LINES)
                places[a.column] = team.member * columns + block * LINES + lane
                lanes = self._walker.where(lanes, slack([a.column], places[a.column]))
            results = softmax.results(softmax.top, total, sums[0]) if softmax else sums
            slots = (slot for x in a.sums for slot in x.statement.results)
            statements.values.update(zip(slots, results, strict=True))
            lanes = self._walker.where(lanes, slack(query_axes(a), query))
            with self._function.when(lanes.guard):
                statements.run(epilogue, Point(lanes, places).guarded(None))
