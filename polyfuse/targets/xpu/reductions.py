"""Reductions and scans: within a work-item's vector, its subgroup, and then its work-group.

Subgroups exchange values by shuffles, which serve any combiner. SPIR-V's own group operations
know few combiners, and their minimum and maximum drop a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from polyfuse.sdk import Combiner, DType, Index, Value, apply, combiners, idioms, select
from polyfuse.targets.xpu.arithmetic import Arithmetic, memory_type
from polyfuse.targets.xpu.grammar import BuiltIn, Capability
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.module import BOOL, I32, Id, Type

State = Sequence[Id]
_READ_BY_ALL, _FAN_IN = 4, 8  # states in local memory


class States:
    """An array of a combiner's states, private to a work-item or `shared` by its work-group."""

    def __init__(
        self, index: Indexing, combiner: Combiner, width: int, length: int = 1, shared: bool = False
    ) -> None:
        self.index, self.combiner, self.width, self.length = index, combiner, width, length
        function = index.function
        self._arrays = [
            function.local_array(type, length)
            if shared
            else function.variable(combiner.name, type, length)
            for type in (memory_type(dtype, width) for dtype in combiner.dtypes)
        ]

    def _pointers(self, at: Index | int) -> list[Id]:
        return [self.index.function.offset(array, self.index(at)) for array in self._arrays]

    def get(self, at: Index | int = 0) -> State:
        pairs = zip(self._pointers(at), self.combiner.dtypes, strict=True)
        read, arithmetic = self.index.function.read, self.index.arithmetic
        return [arithmetic.from_memory(read(pointer), dtype) for pointer, dtype in pairs]

    def set(self, state: State, at: Index | int = 0) -> None:
        for pointer, part in zip(self._pointers(at), state, strict=True):
            self.index.function.write(pointer, self.index.arithmetic.to_memory(part))

    def clear(self) -> None:
        with self.index.count(0, self.length) as at:
            self.set(self.index.arithmetic.identity(self.combiner), at)

    def append(self, state: State, at: Index | int = 0) -> State:
        old = [*self.get(at)]
        if idioms.is_moments(self.combiner) and state[2].width == 1:
            # Every lane has the same count, so one division serves them all.
            old[2] = self.index.function.lane(old[2], 0)
        joined = self.index.arithmetic.join(self.combiner, old, state)
        self.set(joined, at)
        return joined

    def add_products(self, left: Id, right: Id, at: Index | int = 0) -> None:
        """For a float sum. One that is narrower than the factors takes their lanes in turn."""
        lane, (total,) = self.index.function.lane, self.get(at)
        pairs = (
            [(lane(left, n), lane(right, n)) for n in range(left.width)]
            if self.width == 1
            else [(left, right)]
        )
        for pair in pairs:
            total = self.index.arithmetic.apply("fma", self.combiner.dtypes[0], *pair, total)
        self.set([total], at)

    def absorb(self, other: States) -> None:
        with self.index.count(0, self.length) as at:
            self.append(other.get(at), at)


def reduce_vector(arithmetic: Arithmetic, combiner: Combiner, state: State) -> State:
    if idioms.is_online_softmax(combiner) and state[0].width > 1:
        # With the maximum known first, no partial sum needs rescaling.
        dtype = combiner.dtypes[0]
        (top,) = reduce_vector(arithmetic, combiners.simple("max", dtype), state[:1])
        terms = arithmetic.formula(_scaled_to, dtype, top, *state)
        return [top, *reduce_vector(arithmetic, combiners.simple("add", dtype), [terms])]
    shuffle = arithmetic.function.shuffle
    while (half := state[0].width // 2) > 0:
        low, high = ([shuffle(x, x, range(at, at + half)) for x in state] for at in (0, half))
        state = arithmetic.join(combiner, low, high)
    return state


def _scaled_to(top: Value, own_top: Value, total: Value) -> Value:
    return apply("exp", select(own_top.eq(top), 0, own_top - top)) * total


def scan_vector(arithmetic: Arithmetic, combiner: Combiner, state: State) -> State:
    function, width = arithmetic.function, state[0].width
    padding = [function.splat(part, width) for part in arithmetic.identity(combiner)]
    for distance in _doublings(width):
        lanes = [lane - distance if lane >= distance else width for lane in range(width)]
        earlier = [function.shuffle(*pair, lanes) for pair in zip(state, padding, strict=True)]
        state = arithmetic.join(combiner, earlier, state)
    return state


def _doublings(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length() - 1)]


@dataclass(frozen=True)
class Team:
    """The `size` work-items that share a row, as `member` sees them: team `number` of `count`.

    Runs of `cluster` members are neighbours in one subgroup, where this one is `subgroup_lane`.
    The whole work-group must reach each call, as there are barriers inside.
    """

    index: Indexing
    size: int
    member: Index
    count: int
    number: Index
    cluster: int
    subgroup_lane: Index

    def reduce(self, combiner: Combiner, state: State, turn: Index = ZERO) -> State:
        """The join of all members' states, with the same bits for each of them.

        In a loop with no other barrier, `turn` must count the iterations.
        """
        return self.reduce_all([(combiner, state)], turn)[0]

    def reduce_all(
        self, states: Sequence[tuple[Combiner, State]], turn: Index = ZERO
    ) -> list[State]:
        """Several reductions share their barriers."""
        states = [(combiner, self._butterfly(combiner, state)) for combiner, state in states]
        function, clusters = self.index.function, self.size // self.cluster
        if clusters == 1 or not states:
            return [self._agreed(*pair) for pair in states]
        arrays = [self._publish(combiner, state, 0, turn) for combiner, state in states]
        function.barrier()
        while clusters > _READ_BY_ALL and self.cluster == 1:
            clusters //= _FAN_IN
            with function.when(self.index.less(self.member, clusters)):
                for shared in arrays:
                    own = [self.member + n * clusters for n in range(_FAN_IN)]
                    shared.set(self._join(shared, own, turn), self._place(self.member, turn))
            function.barrier()
        if clusters <= _READ_BY_ALL:
            return [self._join(x, [ZERO + n for n in range(clusters)], turn) for x in arrays]
        own = [self._rank % clusters + n for n in range(0, clusters, self.cluster)]
        joined = ((x.combiner, self._join(x, own, turn)) for x in arrays)
        return [self._agreed(x, self._butterfly(x, state, clusters)) for x, state in joined]

    def _agreed(self, combiner: Combiner, state: State) -> State:
        """After a butterfly, members differ unless swapping the operands changes no bit."""
        is_symmetric = combiner.op == "add" or (combiner.op and not combiner.dtypes[0].is_float)
        return state if is_symmetric else self._from_rank(state, 0)

    def scan(self, combiner: Combiner, state: State, turn: Index) -> tuple[State, State]:
        """The join of the states of the earlier members, and that of all."""
        index, arithmetic = self.index, self.index.arithmetic
        for distance in _doublings(self.cluster):
            state = arithmetic.join(combiner, self._earlier(combiner, state, distance), state)
        before = self._earlier(combiner, state, 1)
        if self.size == self.cluster:
            return before, self._from_rank(state, self.cluster - 1)
        shared = self._publish(combiner, state, self.cluster - 1, turn)
        index.function.barrier()
        total, earlier = (States(index, combiner, state[0].width) for _ in range(2))
        total.clear()
        earlier.clear()
        with index.count(0, self.size // self.cluster) as cluster:
            is_earlier = index.less(cluster, self.member // self.cluster)
            so_far = total.append(shared.get(self._place(cluster, turn)))
            pairs = zip(so_far, earlier.get(), strict=True)
            earlier.set([arithmetic.select(is_earlier, *pair) for pair in pairs])
        return arithmetic.join(combiner, earlier.get(), before), total.get()

    @property
    def _rank(self) -> Index:
        return self.member % self.cluster

    def _place(self, cluster: Index, turn: Index) -> Index:
        """A loop alternates between two halves of an array, which saves a barrier after reading."""
        half = turn % 2 if turn.terms else ZERO
        return (half * (self.size // self.cluster) + cluster) * self.count + self.number

    def _publish(self, combiner: Combiner, state: State, rank: int, turn: Index) -> States:
        """Store to local memory the state of each cluster's member of this rank."""
        index, length = self.index, self.count * self.size // self.cluster * (1 + bool(turn.terms))
        shared = States(index, combiner, state[0].width, length, shared=True)
        chosen = index.arithmetic.apply("eq", index.dtype, index(self._rank), index(rank))
        with index.function.when(chosen if self.cluster > 1 else None):
            shared.set(state, self._place(self.member // self.cluster, turn))
        return shared

    def _join(self, shared: States, clusters: Sequence[Index], turn: Index) -> State:
        states = (shared.get(self._place(cluster, turn)) for cluster in clusters)
        return reduce(partial(self.index.arithmetic.join, shared.combiner), states)

    def _butterfly(self, combiner: Combiner, state: State, members: int = 1 << 30) -> State:
        index = self.index
        for distance in _doublings(min(self.cluster, members)):
            partner = index.arithmetic.apply(
                "xor", index.dtype, index(self.subgroup_lane), index(distance)
            )
            state = index.arithmetic.join(combiner, state, self._from_lane(state, partner))
        return state

    def _earlier(self, combiner: Combiner, state: State, distance: int) -> State:
        """The state of the member `distance` before this in its cluster, or the identity."""
        index, arithmetic = self.index, self.index.arithmetic
        if distance >= self.cluster:
            return arithmetic.identity(combiner)
        source = index(index.extreme("max", self.subgroup_lane - distance, 0))
        exists = index.less(distance - 1, self._rank)
        return arithmetic.or_identity(combiner, exists, self._from_lane(state, source))

    def _from_rank(self, state: State, rank: int) -> State:
        if self.cluster == 1:
            return state
        return self._from_lane(state, self.index(self.subgroup_lane - self._rank + rank))

    def _from_lane(self, state: State, lane: Id) -> State:
        arithmetic, function = self.index.arithmetic, self.index.function
        function.module.capabilities.add(Capability.SubgroupShuffleINTEL)
        lane = arithmetic.resize(lane, I32)

        def shuffled(value: Id) -> Id:
            if value.width > 1:
                return function.vector(
                    [shuffled(function.lane(value, n)) for n in range(value.width)]
                )
            if value.type == BOOL:
                return arithmetic.from_memory(shuffled(arithmetic.to_memory(value)), DType.BOOL)
            if value.type.bits < 32:
                return arithmetic.resize(shuffled(arithmetic.resize(value, I32)), value.type)
            word = arithmetic.bitcast(value, Type("int", value.type.bits))
            moved = function.make("SubgroupShuffleINTEL", word.type, word, lane)
            return arithmetic.bitcast(moved, value.type)

        return [shuffled(part) for part in state]


class WorkGroup:
    """Its `size` work-items, of which this is number `item`, and `lane` in its subgroup."""

    def __init__(self, index: Indexing, size: int, subgroup_size: int) -> None:
        self.index, self.size, self.subgroup_size = index, size, subgroup_size
        self.item = self.lane = ZERO
        built_in = index.function.built_in
        if subgroup_size > 1:
            # Numbered by subgroup, since nothing promises how local ids are mapped to subgroups.
            self.lane = index.symbol(built_in(BuiltIn.SubgroupLocalInvocationId), subgroup_size)
            subgroup = index.symbol(built_in(BuiltIn.SubgroupId), size // subgroup_size)
            self.item = index.symbol(subgroup * subgroup_size + self.lane, size)
        elif size > 1:
            self.item = index.symbol(built_in(BuiltIn.LocalInvocationId), size)

    def team(self, size: int, across: bool = False) -> Team:
        """Its members are neighbours or, `across`, have those of the other teams between them."""
        index, count = self.index, self.size // size
        member, number = self.item % size, self.item // size
        if across:
            member, number = self.item // count, self.item % count
        cluster = 1 if across else min(size, self.subgroup_size)
        member, number = index.symbol(member, size), index.symbol(number, count)
        return Team(index, size, member, count, number, cluster, self.lane)
