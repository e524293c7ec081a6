"""Ragged data, kept as rows and the offsets of their segments: reducing it, and padding it.

No loop's length depends on the data. A scan gives each row its segment, and rows are then scattered
to their segments, so the work does not depend on how uneven those are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.scalar import Value, as_position, at_least, const, index_value, select
from polyfuse.core.lowering.common import (
    Element,
    aten,
    dimension,
    filled,
    position_type,
    replaced,
    result,
    widened,
)
from polyfuse.core.lowering.gathers import Positions, occupied
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.reduction_loops import simple
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scans import scan
from polyfuse.core.lowering.scatters import scattered
from polyfuse.core.lowering.tensor import Point, Tensor

I32, I64 = DType.I32, DType.I64
_JOINS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}
_JOINS |= {"amax": "max", "amin": "min"}


def segment_of_each_row(graph: Graph, starts: Tensor, rows: Index) -> Tensor:
    """Along the last dimension, how many of the ascending `starts` a row has reached, less one."""
    shape, dtype = (*starts.shape[:-1], rows), position_type(starts.shape[-1])
    positions = Positions(starts, rows)

    def place(at: Point) -> tuple[Point, Value]:
        row, valid = positions.at(at)
        return (*at[:-1], row), valid

    start = graph.pointwise(shape, lambda at: select(at_least(at[-1], 1), const(0, dtype), -1))
    marks = scattered(graph, start, starts.shape, place, lambda at: const(1, dtype), "add")
    return scan(
        graph, shape, starts.rank - 1, simple("add", dtype), lambda at: [marks[at]], [dtype]
    )[0]


def require_ascending(graph: Graph, offsets: Tensor) -> None:
    def ascends(at: Point) -> Value:
        return offsets[(*at[:-1], at[-1] - 1)] <= offsets[at]

    if offsets.shape[-1] != 0:
        steps = (*offsets.shape[:-1], offsets.shape[-1] - 1)
        graph.require(
            steps, lambda at: ascends((*at[:-1], at[-1] + 1)), "offsets must not decrease"
        )


@dataclass(frozen=True)
class _Segments:
    """Segments along the dimension `axis`, which is the last of `offsets`."""

    offsets: Tensor
    axis: int
    of_row: Positions

    @staticmethod
    def of(
        graph: Graph, data: Tensor, axis: int, lengths: Tensor | None, offsets: Tensor | None
    ) -> _Segments:
        given, axis = offsets or lengths, dimension(axis, data.rank)
        if given is None or given.dtype not in (I32, I64) or not data.dtype.is_float:
            raise Unsupported("eager refuses these types")
        if given.shape[:-1] != data.shape[:axis] or given.rank == 0:
            raise Unsupported("its segments do not match its data")
        offsets = offsets or _offsets_of(graph, given)
        numbers = segment_of_each_row(graph, offsets, data.shape[axis])
        return _Segments(offsets, axis, Positions(numbers, offsets.shape[-1] - 1))

    def place(self, at: Point) -> tuple[Point, Value]:
        """The element of the result that an element of the data goes to, if any."""
        segment, valid = self.of_row.at(at[: self.axis + 1])
        return replaced(at, self.axis, segment), valid

    def length(self, at: Point) -> Value:
        outer, segment = at[: self.axis], at[self.axis]
        mask = at_least(self.of_row.extent, 1)
        return self.offsets.load((*outer, segment + 1), mask) - self.offsets.load((*outer, segment))

    def joined(self, graph: Graph, op: str, start: Value, term: Element) -> Tensor:
        outer, inner = self.of_row.indices.shape, graph.result.shape[self.axis + 1 :]
        totals = filled(graph, (*outer[:-1], self.of_row.extent, *inner), start)
        return scattered(graph, totals, (*outer, *inner), self.place, term, op)


def _offsets_of(graph: Graph, lengths: Tensor) -> Tensor:
    def earlier(at: Point) -> list[Value]:
        return [lengths.load((*at[:-1], at[-1] - 1), at_least(at[-1], 1)).to(I64)]

    shape = (*lengths.shape[:-1], lengths.shape[-1] + 1)
    return scan(graph, shape, lengths.rank - 1, simple("add", I64), earlier, [I64])[0]


def _start(graph: Graph, reduce: str, initial: Scalar | None, dtype: DType) -> Value:
    if reduce not in _JOINS:
        raise Unsupported(f"there is no reduction {reduce!r}")
    (identity,) = simple(_JOINS[reduce], dtype).identity
    return identity if initial is None else widened(graph.scalar(initial, dtype))


@lowers(aten.segment_reduce.default)
def segment_reduce(
    graph: Graph,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
    **_: Any,
) -> Tensor:
    segments = _Segments.of(graph, data, axis, lengths, offsets)
    ends, rows = segments.offsets, index_value(data.shape[segments.axis])
    if offsets is None and lengths is not None:
        graph.require(lengths.shape, lambda at: lengths[at] >= 0, "lengths contains negative value")
    else:
        require_ascending(graph, ends)

    def fits(at: Point) -> Value:
        first, last = (ends[(*at, n)].to(I64) for n in (0, ends.shape[-1] - 1))
        return last.eq(rows) if offsets is None and not unsafe else (first >= 0) & (last <= rows)

    graph.require(ends.shape[:-1], fits, "the segments' lengths do not add up to the data's")
    start = _start(graph, reduce, initial, data.dtype)
    totals = segments.joined(graph, _JOINS[reduce], start, data.__getitem__)

    def mean(at: Point) -> Value:
        length = segments.length(at).to(start.dtype)
        return totals[at] / (length if initial is None else select(length.eq(0), 1, length))

    return result(graph, mean if reduce == "mean" else totals.load)


@lowers(aten._segment_reduce_backward.default)
def segment_reduce_gradient(
    graph: Graph,
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Scalar | None = None,
) -> Tensor:
    segments = _Segments.of(graph, data, axis, lengths, offsets)
    start = _start(graph, reduce, initial, data.dtype)

    def own(x: Tensor, at: Point) -> Value:
        """What `x` has for the segment of this element of the data."""
        return widened(x.load(segments.place(at)[0], occupied(x)))

    def counted(holds: Element) -> Tensor:
        return segments.joined(graph, "add", const(0, I32), lambda at: holds(at).to(I32))

    def share(at: Point) -> Value:
        length = segments.length(segments.place(at)[0]).to(start.dtype)
        return own(grad, at) / length if reduce == "mean" else own(grad, at)

    def is_extreme(at: Point) -> Value:
        return data[at].isnan() | data[at].eq(own(output, at))

    def share_of_extreme(at: Point) -> Value:
        # Eager shares only a positive gradient among equal extremes.
        whole = own(grad, at)
        shared = select(whole > 0, whole / own(ties, at).to(whole.dtype), whole)
        return select(is_extreme(at), shared, 0)

    def is_divisor(at: Point) -> Value:
        return abs(data[at]) > 0

    def share_of_product(at: Point) -> Value:
        x, product = data[at], own(divisors, at)
        others = select(own(zeros, at) > x.eq(0).to(I32), product * 0, product)
        others = select(own(nans, at) > x.isnan().to(I32), math.nan, others)
        return select(is_divisor(at), own(grad, at) * own(output, at) / x, own(grad, at) * others)

    formula: Element = share
    if reduce == "prod":
        zeros, nans = counted(lambda at: data[at].eq(0)), counted(lambda at: data[at].isnan())
        divisors = segments.joined(
            graph, "mul", start, lambda at: select(is_divisor(at), data[at], 1)
        )
        formula = share_of_product
    elif _JOINS[reduce] != "add":
        ties, formula = counted(is_extreme), share_of_extreme
    return result(graph, lambda at: select(segments.place(at)[1], formula(at), 0))


def _only(offsets: Sequence[Tensor]) -> Tensor:
    if len(offsets) != 1 or offsets[0].rank != 1 or offsets[0].dtype not in (I32, I64):
        raise Unsupported("it does not have one vector of offsets")
    return offsets[0]


@lowers(aten._jagged_to_padded_dense_forward.default)
def to_padded(
    graph: Graph, values: Tensor, lists: Sequence[Tensor], lengths: Any, padding: Scalar = 0.0
) -> Tensor:
    """A segment that is too long is cut."""
    offsets, (batch, width), rows = _only(lists), graph.result.shape[:2], values.shape[0]
    if isinstance(padding, float) and not values.dtype.is_float and not values.dtype.is_bool:
        padding = int(min(max(padding, values.dtype.lowest), values.dtype.highest))

    def fits(at: Point) -> Value:
        first, end = (offsets[(at[0] + n,)].to(I64) for n in (0, 1))
        is_inside = (end <= index_value(rows)) | (first + index_value(width) <= index_value(rows))
        return (first >= 0) & (first <= end) & (is_inside | first.eq(end))

    graph.require([batch], fits, "offsets must not decrease, and must lie within the values")

    def element(at: Point) -> Value:
        row = offsets[at[:1]].to(I64) + index_value(at[1])
        is_data = (row < offsets[(at[0] + 1,)].to(I64)) & occupied(values)
        value = values.load((as_position(row, rows), *at[2:]), is_data)
        return select(is_data, value, graph.scalar(padding, values.dtype))

    return result(graph, element)


@lowers(aten._padded_dense_to_jagged_forward.default)
def from_padded(graph: Graph, padded: Tensor, lists: Sequence[Tensor], total: Any = None) -> Tensor:
    offsets, rows, width = _only(lists), graph.result.shape[0], padded.shape[1]
    if offsets.shape[0] != padded.shape[0] + 1:
        raise Unsupported("its offsets are not known to match its batch")
    require_ascending(graph, offsets)
    if graph.on_host:  # A GPU leaves zeros in the rows that no segment fills.
        last, longest = (offsets.shape[0] - 1,), index_value(width)
        message = "final offset should match total_L value"
        graph.require((), lambda at: offsets[last].to(I64).eq(index_value(rows)), message)
        graph.require(
            padded.shape[:1],
            lambda at: (offsets[(at[0] + 1,)] - offsets[at]).to(I64) <= longest,
            "found a batch item that is longer than the padded input",
        )
    segments = Positions(segment_of_each_row(graph, offsets, rows), padded.shape[0])

    def element(at: Point) -> Value:
        segment, valid = segments.at(at[:1])
        step = index_value(at[0]) - offsets.load((segment,), occupied(padded)).to(I64)
        valid = valid & (step < index_value(width)) & occupied(padded)
        return padded.load((segment, as_position(step, width), *at[1:]), valid)

    return result(graph, element)
