"""Reductions and scans: within a work-item's vector, its subgroup, and then its work-group.

Subgroups exchange values by shuffles, which serve any combiner. SPIR-V's own group operations
know few combiners, and their minimum and maximum drop a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import Combiner, DType, Index
from polyfuse.targets.xpu.arithmetic import Arithmetic, memory_type
from polyfuse.targets.xpu.grammar import Capability
from polyfuse.targets.xpu.indexing import Indexing
from polyfuse.targets.xpu.module import BOOL, I32, Id, Type

State = Sequence[Id]


class States:
    """An array of a combiner's states, private to a work-item or `shared` by its work-group."""

    def __init__(
        self, index: Indexing, combiner: Combiner, width: int, length: int = 1, shared: bool = False
    ) -> None:
        self.index, self.combiner, self.length = index, combiner, length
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
        joined = self.index.arithmetic.join(self.combiner, self.get(at), state)
        self.set(joined, at)
        return joined

    def absorb(self, other: States) -> None:
        with self.index.count(0, self.length) as at:
            self.append(other.get(at), at)


def reduce_vector(arithmetic: Arithmetic, combiner: Combiner, state: State) -> State:
    shuffle = arithmetic.function.shuffle
    while (half := state[0].width // 2) > 0:
        low, high = ([shuffle(x, x, range(at, at + half)) for x in state] for at in (0, half))
        state = arithmetic.join(combiner, low, high)
    return state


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

    def reduce(self, combiner: Combiner, state: State) -> State:
        """The join of all members' states, with the same bits for each of them."""
        state = self._butterfly(combiner, state)
        if self.size > self.cluster:
            shared = self._publish(combiner, state, 0)
            total = States(self.index, combiner, state[0].width)
            total.clear()
            with self.index.count(self._rank, self.size // self.cluster, self.cluster) as cluster:
                total.append(shared.get(self._place(cluster)))
            state = self._butterfly(combiner, total.get())
        return self._from_rank(state, 0)

    def scan(self, combiner: Combiner, state: State) -> tuple[State, State]:
        """The join of the states of the earlier members, and that of all."""
        arithmetic = self.index.arithmetic
        for distance in _doublings(self.cluster):
            state = arithmetic.join(combiner, self._earlier(combiner, state, distance), state)
        before = self._earlier(combiner, state, 1)
        if self.size == self.cluster:
            return before, self._from_rank(state, self.cluster - 1)
        shared = self._publish(combiner, state, self.cluster - 1)
        total, own = States(self.index, combiner, 1), self.member // self.cluster
        total.clear()
        with self.index.count(0, own) as cluster:
            total.append(shared.get(self._place(cluster)))
        before = arithmetic.join(combiner, total.get(), before)
        with self.index.count(own, self.size // self.cluster) as cluster:
            total.append(shared.get(self._place(cluster)))
        self.index.function.barrier()  # The scan's next step writes the same memory.
        return before, total.get()

    @property
    def _rank(self) -> Index:
        return self.member % self.cluster

    def _place(self, cluster: Index) -> Index:
        return cluster * self.count + self.number

    def _publish(self, combiner: Combiner, state: State, rank: int) -> States:
        """Store to local memory the state of each cluster's member of this rank."""
        index = self.index
        length = self.count * self.size // self.cluster
        shared = States(index, combiner, state[0].width, length, shared=True)
        chosen = index.arithmetic.apply("eq", index.dtype, index(self._rank), index(rank))
        with index.function.when(chosen if self.cluster > 1 else None):
            shared.set(state, self._place(self.member // self.cluster))
        index.function.barrier()
        return shared

    def _butterfly(self, combiner: Combiner, state: State) -> State:
        index = self.index
        for distance in _doublings(self.cluster):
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
            if value.type == BOOL:
                return arithmetic.from_memory(shuffled(arithmetic.to_memory(value)), DType.BOOL)
            if value.type.bits < 32:
                return arithmetic.resize(shuffled(arithmetic.resize(value, I32)), value.type)
            word = arithmetic.bitcast(value, Type("int", value.type.bits))
            moved = function.make("SubgroupShuffleINTEL", word.type, word, lane)
            return arithmetic.bitcast(moved, value.type)

        return [shuffled(part) for part in state]
