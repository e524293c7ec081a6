"""Binary search, and the operators that count or group elements by where they fall."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, maximum, minimum
from polyfuse.core.ir.scalar import Value, as_position, at_least, const, index_value, select
from polyfuse.core.lowering.arithmetic import is_finite, less, less_or_equal
from polyfuse.core.lowering.common import (
    Int,
    aten,
    conformed,
    filled,
    position_type,
    result,
    widened,
)
from polyfuse.core.lowering.elementwise import Operand, promoted, read
from polyfuse.core.lowering.gathers import Positions, gathered, occupied
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scans import running_total
from polyfuse.core.lowering.scatters import scattered
from polyfuse.core.lowering.tensor import Point, Tensor

# A search in a sequence of unknown length takes enough steps for any that fits in memory.
_MOST_STEPS = 40


def _count_before(sequence: Tensor, row: Point, value: Value, right: bool) -> Value:
    """How many elements of a sorted row come before `value`; equal ones do if `right`."""
    length = sequence.shape[-1]
    dtype = position_type(length * 2)
    steps = _MOST_STEPS if length.static is None else length.static.bit_length()
    count: Value = const(0, dtype)
    for step in reversed(range(steps)):
        further = count + (1 << step)
        place = (*row, as_position(further - 1, length))
        last = widened(sequence.load(place, occupied(sequence)).to(value.dtype))
        # Put this way round, a NaN comes after every number, as it does in eager.
        beyond = less(widened(value), last) if right else less_or_equal(widened(value), last)
        count = select((further <= index_value(length, dtype)) & ~beyond, further, count)
    return count


@lowers(aten.searchsorted)
def search_sorted(
    graph: Graph,
    sequence: Tensor,
    x: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Tensor:
    ordered = sequence
    if sorter is not None:
        order = Positions(sorter, sequence.shape[-1]).checked(graph, "the sorted sequence")

        def element(at: Point) -> Value:
            position, valid = order.at(at)
            return gathered(sequence, (*at[:-1], position), valid)

        ordered = graph.pointwise(sequence.shape, element)
    dtype, right = promoted([sequence, x]), right or side == "right"
    return result(
        graph,
        lambda at: _count_before(ordered, at[: ordered.rank - 1], read(graph, x, at, dtype), right),
    )


@lowers(aten.bucketize)
def bucketize(graph: Graph, x: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return search_sorted(graph, boundaries, x, **options)


def count_repeats(graph: Graph, repeats: Tensor) -> Tensor:
    everywhere = Reduction(graph, repeats.shape, range(repeats.rank), keepdim=False)
    return everywhere.of("add", DType.I64, lambda at: select(repeats[at] < 0, 0, repeats[at]))


@lowers(aten.repeat_interleave.Tensor)
def repeat_positions(graph: Graph, repeats: Tensor, output_size: Int | None = None) -> Tensor:
    length = graph.result.shape[0]
    graph.check_indices(repeats, 0, length + 1, "the repeats")
    ends = running_total(graph, repeats)
    if repeats.numel != 0:
        total = ends.reindex([], lambda at: [repeats.numel - 1])
        graph.check_indices(total, length, length + 1, "the sum of the repeats")
    return result(graph, lambda at: _count_before(ends, (), index_value(at[0]), right=True))


def _triangle_positions(
    graph: Graph, ends: Tensor, first_column: Callable[[Value], Value | int]
) -> Tensor:
    """Rows above columns, for a triangle whose rows end at these running totals."""

    def element(at: Point) -> Value:
        number = index_value(at[1])
        row = _count_before(ends, (), number, right=True).to(DType.I64)
        earlier = ends.load([as_position(row - 1, ends.numel)], occupied(ends))
        column = number - select(row > 0, earlier, 0) + first_column(row)
        return select(at_least(at[0], 1), column, row)

    return result(graph, element)


def _row_ends(graph: Graph, rows: Int, length: Callable[[Index], Index]) -> Tensor:
    return running_total(graph, graph.pointwise([rows], lambda at: index_value(length(at[0]))))


def _clipped(count: Index, limit: Int) -> Index:
    return minimum(maximum(count, 0), limit)


@lowers(aten.tril_indices)
def lower_positions(graph: Graph, rows: Int, columns: Int, offset: Int = 0, **_: Any) -> Tensor:
    ends = _row_ends(graph, rows, lambda row: _clipped(row + offset + 1, columns))
    return _triangle_positions(graph, ends, lambda row: 0)


@lowers(aten.triu_indices)
def upper_positions(graph: Graph, rows: Int, columns: Int, offset: Int = 0, **_: Any) -> Tensor:
    ends = _row_ends(graph, rows, lambda row: _clipped(columns - row - offset, columns))
    shift = index_value(offset)
    return _triangle_positions(graph, ends, lambda row: select(row + shift > 0, row + shift, 0))


@lowers(aten.histc)
def histogram(
    graph: Graph, x: Tensor, bins: Int = 100, low: Scalar = 0, high: Scalar = 0
) -> Tensor:
    fixed = all(isinstance(n, (int, float)) for n in (low, high))
    if x.dtype not in (DType.F32, DType.F64) or not fixed:
        raise Unsupported("its bins are not those of full floats between fixed bounds")
    start, end = (graph.scalar(n, x.dtype.arithmetic) for n in (low, high))
    if low == high and x.numel != 0:
        if x.numel.interval[0] < 1:
            raise Unsupported("it takes its range from data that may be empty")
        whole = Reduction(graph, x.shape, range(x.rank), keepdim=False)
        least, most = (whole.of(op, x.dtype, x.load)[()] for op in ("min", "max"))
        graph.require((), lambda at: is_finite(least) & is_finite(most), "its range is not finite")
        margin = least.eq(most).to(x.dtype)
        start, end = least - margin, most + margin

    def place(at: Point) -> tuple[list[Index], Value]:
        scaled = (x[at] - start) * index_value(bins, start.dtype) / (end - start)
        inside = (x[at] >= start) & (x[at] <= end)
        return [as_position(select(inside, scaled, 0).to(DType.I64), bins)], inside

    empty, one = filled(graph, [bins], const(0, DType.I64)), const(1, DType.I64)
    return conformed(graph, scattered(graph, empty, x.shape, place, lambda at: one, "add"))
