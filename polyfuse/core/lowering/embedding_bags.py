"""`embedding_bag` and its gradients. The table's rows go straight into their bags."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, as_index
from polyfuse.core.ir.scalar import (
    TRUE,
    Value,
    apply,
    at_least,
    const,
    index_value,
    select,
)
from polyfuse.core.lowering.common import (
    Element,
    Int,
    aten,
    filled,
    position_type,
    result,
    widened,
)
from polyfuse.core.lowering.gathers import Positions, gathered, occupied
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.scatters import scattered, summed_into
from polyfuse.core.lowering.segments import require_ascending, segment_of_each_row
from polyfuse.core.lowering.tensor import Point, Tensor

I32, I64 = DType.I32, DType.I64
_SUM, _MEAN, _MAX = range(3)
_POOLING = aten._embedding_bag_forward_only.default


@dataclass(frozen=True)
class _Entries:
    """Each entry names a row of the table, and is in a bag. Points are an entry and a column."""

    rows: Positions
    bags: Positions
    padding: Int

    @property
    def count(self) -> Index:
        return self.rows.indices.shape[0]

    def counts(self, at: Point) -> Value:
        """Whether the entry is in a bag, and is not padding."""
        row, is_in_bag = self.rows.indices[at[:1]].to(I64), self.bags.at(at[:1])[1]
        return is_in_bag & (TRUE if self.padding == -1 else row.ne(index_value(self.padding)))

    def in_bags(self, at: Point) -> tuple[Point, Value]:
        return (self.bags.at(at[:1])[0], *at[1:]), self.counts(at)

    def in_table(self, at: Point) -> tuple[Point, Value]:
        row, valid = self.rows.at(at[:1])
        return (row, *at[1:]), valid & self.counts(at)

    def embedded(self, table: Tensor, at: Point) -> Value:
        row, valid = self.rows.at(at[:1])
        return widened(gathered(table, (row, at[1]), valid))

    def of_bag(self, x: Tensor, at: Point) -> Value:
        return widened(x.load(self.in_bags(at[: x.rank])[0], occupied(x)))

    def joined(self, graph: Graph, op: str, start: Value, term: Element, *width: Index) -> Tensor:
        totals = filled(graph, (self.bags.extent, *width), start)
        return scattered(graph, totals, (self.count, *width), self.in_bags, term, op)


def _front(x: Tensor, count: Index) -> Tensor:
    return x.reindex([count], lambda at: at)


def _require_offsets(graph: Graph, offsets: Tensor, entries: Index) -> None:
    if offsets.shape[0] != 0:
        graph.require((), lambda at: offsets[[0]].eq(0), "offsets[0] has to be 0")
        graph.require(
            (),
            lambda at: offsets[[offsets.shape[0] - 1]].to(I64) <= index_value(entries),
            "offsets[-1] can not be greater than input's length",
        )
        require_ascending(graph, offsets)


def _uses_fbgemm(graph: Graph, table: Tensor, mode: int, padding: Int) -> bool:
    """Whether eager does. Only that library leaves out any entries past a final offset."""
    is_plain = table.dtype is not DType.F64 and graph.operator.arguments[table].strides[1] == 1
    return graph.on_host and is_plain and mode != _MAX and padding == -1


@lowers(aten._embedding_bag.default, _POOLING)
def embedding_bag(
    graph: Graph,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: Int = -1,
) -> list[Tensor]:
    """The bags; each entry's bag; each bag's size; and for maxima, the rows that they are from."""
    if (table.rank, indices.rank, offsets.rank) != (2, 1, 1):
        raise Unsupported("its indices and offsets are not vectors")
    if weights is not None and weights.dtype is not table.dtype:
        raise Unsupported("eager refuses weights of another type than the table's")
    (count,), (bags, width) = indices.shape, graph.result.shape
    _require_offsets(graph, offsets, count)
    rows = Positions(indices, table.shape[0])
    uses_fbgemm = _uses_fbgemm(graph, table, mode, padding)
    starts = offsets if uses_fbgemm else _front(offsets, bags)
    numbers = segment_of_each_row(graph, starts, count)
    entries = _Entries(rows, Positions(numbers, bags), padding)
    end = _span(starts, count, bags - 1)[1] if bags != 0 else const(0, I64)
    used = graph.pointwise([count], lambda at: select(index_value(at[0]) < end, indices[at], 0))
    graph.check_indices(used, 0, rows.extent, "the embedding table")
    sizes, zero = _sizes(graph, entries, offsets), const(0, table.dtype.arithmetic)

    def term(at: Point) -> Value:
        value = entries.embedded(table, at)
        return value if weights is None else value * weights[at[:1]]

    def finished(at: Point) -> Value:
        size = apply("max", sizes[at[:1]], 1).to(zero.dtype)
        return totals[at] / size if mode == _MEAN else totals[at]

    def size(at: Point) -> Value:
        is_bag = at_least(bags - 1, at[0]) & const(mode != _SUM or not graph.on_host, DType.BOOL)
        return sizes.load(at[:1], is_bag)

    def bag(at: Point) -> Value:
        return apply("min", numbers[at].to(I64), index_value(bags - (mode != _SUM)))

    if mode == _MAX:
        pooled, chosen = _maxima(graph, entries, table)
    elif uses_fbgemm and graph.capabilities.ordered_scatter:
        # A scatter that keeps its order has one thread, and is several times slower than FBGEMM.
        out = graph.empty(graph.result.shape, table.dtype, role=Role.RESULT)
        given = table, indices, offsets, False, mode, False, weights, has_last_offset
        graph.library(str(_POOLING), given, results=[out, None, None, None])
        pooled, chosen = Tensor.of(out), result(graph, size, 3)
    else:
        totals = entries.joined(graph, "add", zero, term, width)
        pooled, chosen = result(graph, finished), result(graph, size, 3)
    return [pooled, result(graph, bag, 1), result(graph, size, 2), chosen]


def _span(starts: Tensor, count: Index, bag: Index) -> tuple[Value, Value]:
    """Where a bag's entries start and end."""
    has_next = at_least(starts.shape[0] - 2, bag)
    first, end = starts.load([bag], at_least(bag, 0)), starts.load([bag + 1], has_next)
    return first.to(I64), select(has_next, end.to(I64), index_value(count))


def _length(starts: Tensor, count: Index, bag: Index) -> Value:
    first, end = _span(starts, count, bag)
    return end - first


def _sizes(graph: Graph, entries: _Entries, offsets: Tensor) -> Tensor:
    if entries.padding != -1:
        return entries.joined(graph, "add", const(0, I32), lambda at: const(1, I32))
    starts = _front(offsets, bags := entries.bags.extent)
    return graph.pointwise([bags], lambda at: _length(starts, entries.count, at[0]))


def _maxima(graph: Graph, entries: _Entries, table: Tensor) -> tuple[Tensor, Tensor]:
    """Eager takes a bag's first entry, and then any that is greater. So only a first NaN wins."""
    dtype, width = position_type(entries.count), table.shape[1]
    none, lowest = const(dtype.highest, dtype), const(-math.inf, table.dtype.arithmetic)
    firsts = entries.joined(graph, "min", none, lambda at: index_value(at[0], dtype))

    def number(at: Point) -> Value:
        value = entries.embedded(table, at)
        return select(value.isnan(), lowest, value)

    def position_if_winner(at: Point) -> Value:
        value, position = entries.embedded(table, at), index_value(at[0], dtype)
        is_first_nan = value.isnan() & position.eq(entries.of_bag(firsts, at))
        return select(is_first_nan | value.eq(entries.of_bag(largest, at)), position, none)

    largest = entries.joined(graph, "max", lowest, number, width)
    winners = entries.joined(graph, "min", none, position_if_winner, width)

    def row(at: Point) -> Value:
        entry, is_filled = Positions(winners, entries.count).at(at)
        chosen = entries.rows.indices.load([entry], occupied(entries.rows.indices))
        return select(is_filled, chosen, 0 if graph.on_host else -1)

    rows = result(graph, row, 3)

    def element(at: Point) -> Value:
        position, valid = Positions(rows, table.shape[0]).at(at)
        return select(winners[at].eq(none), 0, gathered(table, (position, at[1]), valid))

    return result(graph, element), rows


def _bags_of_entries(graph: Graph, given: Tensor, offsets: Tensor, count: Index) -> Tensor:
    """The host's kernel for sums does not keep them."""
    return given if given.shape == (count,) else segment_of_each_row(graph, offsets, count)


@lowers(aten._embedding_bag_backward.default)
def table_gradient(
    graph: Graph,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    rows: Int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: Int = -1,
) -> Tensor:
    if mode == _MAX:

        def place(at: Point) -> tuple[Point, Value]:
            row, valid = Positions(chosen, as_index(rows)).at(at)
            return (row, at[1]), valid & (sizes[at[:1]] > 0)

        return summed_into(graph, grad.shape, place, grad.load)
    if by_frequency:
        raise Unsupported("eager's kernels disagree on how to scale it by frequency")
    numbers = _bags_of_entries(graph, bags, offsets, indices.shape[0])
    entries = _Entries(
        Positions(indices, as_index(rows)), Positions(numbers, grad.shape[0]), padding
    )

    def share(at: Point) -> Value:
        value = grad[at]
        return value / sizes[at[:1]].to(value.dtype) if mode == _MEAN else value

    shares = graph.pointwise(grad.shape, share)

    def term(at: Point) -> Value:
        value = entries.of_bag(shares, at)
        return value if weights is None else value * weights[at[:1]]

    return summed_into(graph, (entries.count, grad.shape[1]), entries.in_table, term)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def weights_gradient(
    graph: Graph,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding: Int = -1,
) -> Tensor:
    numbers = _bags_of_entries(graph, bags, offsets, indices.shape[0])
    entries = _Entries(
        Positions(indices, table.shape[0]), Positions(numbers, grad.shape[0]), padding
    )
    each_entry = Reduction(graph, (entries.count, grad.shape[1]), [1], keepdim=False)
    totals = each_entry.of(
        "add", grad.dtype, lambda at: entries.of_bag(grad, at) * entries.embedded(table, at)
    )
    return result(graph, lambda at: select(entries.counts(at), totals[at], 0))
