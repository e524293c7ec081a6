"""Integer and grouped matmuls as contractions, for a target that beats the library at them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Bounds
from polyfuse.core.ir.scalar import Value, as_position, at_least, const, index_value, select
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported
from polyfuse.core.lowering.tensor import Tensor

I32 = DType.I32


def integer_matmul(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    """`_int_mm`."""
    if {a.dtype, b.dtype} != {DType.I8}:
        raise Unsupported("only signed bytes are generated")
    return _contracted(graph, a, lambda row, k, column: b.load([k, column]))


def rows_in_groups(graph: Graph, a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    """`_grouped_mm` where each group of rows has a matrix of its own, as in a layer of experts."""
    _require_groups(graph, a, b, ends, (2, 3))
    assert ends is not None
    known: dict[Any, Tensor] = graph.shared.setdefault("groups", {})
    if (key := (ends.buffer, ends.shape, ends.index, a.shape[0])) not in known:
        known[key] = _group_of_each_row(graph, ends, a.shape[0])

    def weight(row: Index, k: Index, column: Index) -> Value:
        return b.load([as_position(known[key].load([row]), b.shape[0]), k, column])

    return _contracted(graph, a, weight)


def depth_in_groups(graph: Graph, a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    """`_grouped_mm` where each group of the depth has its own result: the experts' gradient."""
    _require_groups(graph, a, b, ends, (2, 2))
    assert ends is not None
    out = graph.empty(graph.result.shape, graph.result.dtype)
    with graph.nest(out.shape) as builder:
        group, row, column = builder.at
        with builder.stage(a.shape[1:]) as (k,):
            bounds = Bounds(index_value(k, I32), *_slice(ends, group, a.shape[1]))
            total = builder.dot(a.load([row, k]), b.load([k, column]), bounds=bounds)
        builder.store(out, builder.at, total.to(out.dtype))
    return Tensor.of(out)


def _require_groups(
    graph: Graph, a: Tensor, b: Tensor, ends: Tensor | None, ranks: tuple[int, int]
) -> None:
    is_plain = (a.rank, b.rank) == ranks and a.dtype is b.dtype is graph.result.dtype
    if ends is None or not is_plain or ends.shape[0].interval[0] < 1:
        raise Unsupported("only the library has this form")


def _group_of_each_row(graph: Graph, ends: Tensor, rows: Index) -> Tensor:
    """Eager takes the groups in turn. It leaves a row that is in none undefined."""
    groups = graph.empty([rows], I32)
    with graph.nest(groups.shape) as builder:
        row = index_value(builder.at[0], I32)
        with builder.stage(ends.shape) as (group,):
            first, limit = _slice(ends, group, rows)
            number = select((first <= row) & (row < limit), index_value(group, I32), const(0, I32))
            (last,) = builder.reduce(combiners.simple("max", I32), [number])
        builder.store(groups, builder.at, last)
    return Tensor.of(groups)


def _slice(ends: Tensor, group: Index, length: Index) -> tuple[Value, Value]:
    """Where a group starts and ends. As in any slice, a negative end counts from the back."""
    first, limit = ends.load([group - 1], at_least(group, 1)), ends.load([group])
    first, limit = (select(x < 0, x + index_value(length, I32), x) for x in (first, limit))
    return first, limit


def _contracted(graph: Graph, a: Tensor, right: Callable[[Index, Index, Index], Value]) -> Tensor:
    out = graph.empty(graph.result.shape, graph.result.dtype)
    with graph.nest(out.shape) as builder:
        row, column = builder.at
        with builder.stage(a.shape[1:]) as (k,):
            total = builder.dot(a.load([row, k]), right(row, k, column))
        builder.store(out, builder.at, total.to(out.dtype))
    return Tensor.of(out)
