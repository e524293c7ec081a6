"""Matmuls that the core leaves to the library, and that the CPU's matrix units do faster."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from polyfuse.sdk import (
    DType,
    Index,
    Value,
    as_index,
    at_least,
    combiners,
    const,
    index_value,
    select,
)
from polyfuse.sdk.lowering import Graph, Tensor, Unsupported, as_position
from polyfuse.targets.cpu.routing import is_large, multiplied_types
from polyfuse.targets.cpu.toolchain import Isa
from polyfuse.targets.cpu.units import unit_for

aten, I32 = torch.ops.aten, DType.I32


def matmul_lowerings(isa: Isa) -> Mapping[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    if unit_for(DType.I8, isa.units) is not None:
        found[aten._int_mm.default] = _integer_matmul
    if multiplied_types(isa):
        found[aten._grouped_mm.default] = _grouped_matmul
    return found


def _integer_matmul(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if {a.dtype, b.dtype} != {DType.I8}:
        raise Unsupported("the matrix unit takes signed bytes")
    return _contracted(graph, a, lambda row, k, column: b.load([k, column]))


def _grouped_matmul(
    graph: Graph,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Rows in groups, each with a matrix of its own: the forward pass of a layer of experts."""
    is_plain = bias is None and a.dtype is b.dtype is graph.result.dtype
    if ends is None or (a.rank, b.rank) != (2, 3) or not is_plain or b.shape[0].interval[0] < 1:
        raise Unsupported("only groups of rows are generated")
    groups = _group_of_each_row(graph, ends, a.shape[0])

    def weight(row: Index, k: Index, column: Index) -> Value:
        return b.load([as_position(groups.load([row]), b.shape[0]), k, column])

    return _contracted(graph, a, weight)


def _group_of_each_row(graph: Graph, ends: Tensor, rows: Index) -> Tensor:
    """Eager takes each group as a slice, in turn. It leaves a row that is in none undefined."""
    groups = graph.empty([rows], I32)

    def bound(value: Value) -> Value:
        return select(value < 0, value + index_value(rows, I32), value)

    with graph.nest([rows]) as builder:
        row = index_value(builder.at[0], I32)
        with builder.stage(ends.shape) as (group,):
            first, limit = ends.load([group - 1], at_least(group, 1)), ends.load([group])
            holds = (bound(first) <= row) & (row < bound(limit))
            number = select(holds, index_value(group, I32), const(0, I32))
            (last,) = builder.reduce(combiners.simple("max", I32), [number])
        builder.store(groups, builder.at, last)
    return Tensor.of(groups)


def _contracted(graph: Graph, a: Tensor, right: Callable[[Index, Index, Index], Value]) -> Tensor:
    (rows, columns), depth = graph.result.shape, a.shape[1]
    if not is_large(as_index(1), rows, columns, depth):
        raise Unsupported("the library is as quick on so small a matmul")
    out = graph.empty(graph.result.shape, graph.result.dtype)
    with graph.nest(out.shape) as builder:
        row, column = builder.at
        with builder.stage([depth]) as (k,):
            total = builder.dot(a.load([row, k]), right(row, k, column))
        builder.store(out, builder.at, total.to(out.dtype))
    return Tensor.of(out)
