"""Sorting one short run of integers, such as the experts that a batch's tokens chose.

The library's radix sort takes two launches for each byte of the keys. Here one launch sorts chunks
by counting, and in a second each key finds its place by a binary search of every chunk.
"""

from __future__ import annotations

from polyfuse.sdk import DType, Value, at_least, combiners, const, index_value, select
from polyfuse.sdk.lowering import Graph, Tensor, as_position, is_permutation, sort_permutation

# Up to the first length the library needs one launch, and past the second it is faster.
_SHORTEST, _LONGEST = 4097, 1 << 15
_CHUNK, I32 = 512, DType.I32


def sort(
    graph: Graph, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    length = x.shape[0].static if x.rank == 1 else None
    is_short = length is not None and _SHORTEST <= length <= _LONGEST
    if not (is_short and x.dtype.is_integer) or is_permutation(graph, x, dim):
        return sort_permutation(graph, x, dim, descending)
    keys, order = graph.empty(x.shape, x.dtype), graph.empty(x.shape, I32)
    values, indices = graph.empty(x.shape, x.dtype), graph.empty(x.shape, DType.I64)
    (size,), add = x.shape, combiners.simple("add", I32)

    def goes_first(other: Value, key: Value, wins_ties: Value) -> Value:
        return ((key < other) if descending else (other < key)) | (other.eq(key) & wins_ties)

    with graph.nest(x.shape) as builder:
        (own,) = builder.at
        key, start = x.load([own]), own // _CHUNK * _CHUNK
        with builder.stage([_CHUNK]) as (at,):
            inside = at_least(size - 1, start + at)
            ahead = goes_first(x.load([start + at], inside), key, at_least(own - 1, start + at))
            (rank,) = builder.reduce(add, [(ahead & inside).to(I32)])
        place = as_position(index_value(start, I32) + rank, size)
        builder.store(keys, [place], key, mode="any")
        builder.store(order, [place], index_value(own, I32), mode="any")

    with graph.nest(x.shape) as builder:
        (own,) = builder.at
        key = Tensor.of(keys).load([own])
        with builder.stage([(size + _CHUNK - 1) // _CHUNK]) as (chunk,):
            count: Value = const(0, I32)
            for bit in reversed(range(_CHUNK.bit_length())):
                further = count + (1 << bit)
                last = index_value(chunk * _CHUNK - 1, I32) + further
                other = Tensor.of(keys).load([as_position(last, size)])
                inside = (further <= _CHUNK) & (last < index_value(size, I32))
                ahead = goes_first(other, key, last < index_value(own, I32))
                count = select(inside & ahead, further, count)
            (rank,) = builder.reduce(add, [count])
        place = as_position(rank, size)
        builder.store(values, [place], key, mode="any")
        builder.store(indices, [place], Tensor.of(order).load([own]).to(DType.I64), mode="any")
    graph.shared.setdefault("permutations", {})[indices] = 0
    return Tensor.of(values), Tensor.of(indices)
