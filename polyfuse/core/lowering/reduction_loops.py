"""Helpers that build a reduction's loops: for each row, combine a window of elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from polyfuse.core.ir import combiners
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.combiners import Combiner, State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ONE, ZERO, Index, as_indices, product
from polyfuse.core.ir.scalar import Value, index_value
from polyfuse.core.lowering.arithmetic import operation
from polyfuse.core.lowering.common import Element, Int, dimension
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.tensor import Point, Tensor

# A reduction this short is unrolled, which makes it pointwise, and free to fuse with anything.
SHORT_REDUCTION = 8

Finish = Callable[..., Sequence[Value]]


def simple(op: str, dtype: DType) -> Combiner:
    """The combiner for "add", "mul", "min" or "max" of elements of this type."""
    return combiners.simple(operation(op, dtype), dtype.arithmetic)


def _as_they_are(*state: Value) -> Sequence[Value]:
    return state


def reduce_rows(
    graph: Graph,
    rows: Sequence[Int],
    window: Sequence[Int],
    combiner: Combiner,
    terms: Callable[[Point, Point], State],
    finish: Callable[[Point, State], Sequence[Value]] = lambda row, state: state,
    unroll: int = SHORT_REDUCTION,
) -> list[Tensor]:
    """For each row, join `terms(row, tap)` over the window; a tensor for each finished value."""
    if (taps := short_window(window, unroll)) is not None:
        return pointwise_results(
            graph, rows, lambda at: finish(at, _unrolled(combiner, [terms(at, k) for k in taps]))
        )
    with graph.nest(rows) as builder:
        with builder.stage(as_indices(window)) as tap:
            state = builder.reduce(combiner, terms(builder.at, tap))
        return _stored(graph, builder, rows, finish(builder.at, state))


def short_window(window: Sequence[Int], most: int) -> list[Point] | None:
    """The window's taps in order, if there are known to be no more than `most`."""
    extents = as_indices(window)
    count = product(extents).static
    if count is None or count > most:
        return None
    ranges = [range(n.constant if count else 0) for n in extents]
    return [as_indices(tap) for tap in itertools.product(*ranges)]


def pointwise_results(
    graph: Graph, rows: Sequence[Int], values: Callable[[Point], Sequence[Value]]
) -> list[Tensor]:
    """A tensor for each of the values, from one kernel."""
    with graph.nest(rows) as builder:
        return _stored(graph, builder, rows, values(builder.at))


def _stored(
    graph: Graph, builder: NestBuilder, rows: Sequence[Int], values: Sequence[Value]
) -> list[Tensor]:
    buffers = [graph.empty(rows, value.dtype) for value in values]
    for buffer, value in zip(buffers, values, strict=True):
        builder.store(buffer, builder.at, value)
    return [Tensor.of(buffer) for buffer in buffers]


def _unrolled(combiner: Combiner, terms: Sequence[State]) -> State:
    # A sum starts from zero even so, as eager's does: that of -0.0 alone is +0.0.
    states = [combiner.identity, *terms] if combiner.op == "add" or not terms else terms
    state = states[0]
    for term in states[1:]:
        state = combiner(state, term)
    return state


class Reduction:
    """Reduces some dimensions of a shape. With `keepdim`, the results broadcast against it."""

    def __init__(
        self, graph: Graph, shape: Point, dims: Iterable[int], keepdim: bool = True
    ) -> None:
        self.graph, self.shape = graph, shape
        self.dims = sorted({dimension(dim, len(shape)) for dim in dims}) if shape else []
        self.window = [shape[dim] for dim in self.dims]
        self.count = product(self.window)
        self._kept = [dim for dim in range(len(shape)) if keepdim or dim not in self.dims]
        self.rows = tuple([ONE if dim in self.dims else shape[dim] for dim in self._kept])

    def size(self, dtype: DType) -> Value:
        """How many elements each row has."""
        return index_value(self.count, dtype)

    def element(self, row: Point, tap: Sequence[Index]) -> Point:
        places = dict(zip(self._kept, row, strict=True)) | dict(zip(self.dims, tap, strict=True))
        return tuple([places.get(dim, ZERO) for dim in range(len(self.shape))])

    def reduce(
        self, combiner: Combiner, terms: Callable[[Point], State], finish: Finish = _as_they_are
    ) -> list[Tensor]:
        """Join `terms(at)` over each row. `finish` is given the parts of the joined state."""
        return reduce_rows(
            self.graph,
            self.rows,
            self.window,
            combiner,
            lambda row, tap: terms(self.element(row, tap)),
            lambda row, state: finish(*state),
        )

    def of(
        self, op: str, dtype: DType, term: Element, finish: Callable[[Value], Value] | None = None
    ) -> Tensor:
        """Join `term(at)` with one operation, in the arithmetic type of `dtype`."""
        (total,) = self.reduce(
            simple(op, dtype),
            lambda at: [term(at).to(dtype.arithmetic)],
            lambda total: [total if finish is None else finish(total)],
        )
        return total

    def mean(self, dtype: DType, term: Element) -> Tensor:
        return self.of("add", dtype, term, lambda total: total / self.size(total.dtype))
