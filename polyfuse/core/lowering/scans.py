"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.combiners import Combiner, State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import const, index_value, select
from polyfuse.core.lowering.common import (
    at_least_1d,
    aten,
    dimension,
    inserted,
    position_type,
    widened,
    without,
)
from polyfuse.core.lowering.functions import log_add_exp
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import simple
from polyfuse.core.lowering.reductions import ordered_type
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor


def scan(
    graph: Graph,
    shape: Point,
    dim: int,
    combiner: Combiner,
    terms: Callable[[Point], State],
    dtypes: Sequence[DType],
) -> list[Tensor]:
    """A tensor for each part of the running join of `terms(at)` along `dim`."""
    buffers = [graph.empty(shape, dtype) for dtype in dtypes]
    if buffers[0].numel != 0:
        with graph.nest(without(shape, dim)) as builder, builder.stage([shape[dim]]) as (step,):
            at = inserted(builder.at, dim, step)
            for buffer, value in zip(buffers, builder.scan(combiner, terms(at)), strict=True):
                builder.store(buffer, at, value.to(buffer.dtype))
    return [Tensor.of(buffer) for buffer in buffers]


def running_total(graph: Graph, counts: Tensor) -> Tensor:
    """The running sum of a vector of integers or bools, as i64."""
    adding = simple("add", DType.I64)
    (total,) = scan(
        graph, counts.shape, 0, adding, lambda at: [counts[at].to(DType.I64)], [DType.I64]
    )
    return total


@cache
def _log_sum(dtype: DType) -> Combiner:
    return Combiner.of("logaddexp", [const(-math.inf, dtype)], lambda a, b: [log_add_exp(*a, *b)])


def _running(
    combiner: Callable[[DType], Combiner], graph: Graph, x: Tensor, dim: int, **_: Any
) -> Tensor:
    dtype, line = graph.result.dtype, at_least_1d(x)
    (running,) = scan(
        graph,
        line.shape,
        dimension(dim, x.rank),
        combiner(dtype.arithmetic),
        lambda at: [widened(line.load(at).to(dtype))],
        [dtype],
    )
    return running.reshape(x.shape)


lowers(aten.cumsum.default)(partial(_running, partial(simple, "add")))
lowers(aten.cumprod.default)(partial(_running, partial(simple, "mul")))
lowers(aten.logcumsumexp.default, aten._logcumsumexp)(partial(_running, _log_sum))


@cache
def _latest_extreme(op: str, dtype: DType) -> Combiner:
    """A "max" or "min" combiner that takes the later of -0 and +0, as eager does."""

    def join(a: State, b: State) -> State:
        wins = a[0] <= b[0] if op == "max" else b[0] <= a[0]
        return [select(wins | b[0].isnan(), b[0], a[0])]

    return Combiner.of(f"latest_{op}", simple(op, dtype).identity, join)


def _running_extreme(op: str, graph: Graph, x: Tensor, dim: int) -> Sequence[Tensor | None]:
    if x.dtype.is_float and not graph.operator.wanted[1]:
        return _running(partial(_latest_extreme, op), graph, x, dim), None
    line, dim = at_least_1d(x), dimension(dim, x.rank)
    dtype, position = ordered_type(x.dtype), position_type(line.shape[dim])
    parts = scan(
        graph,
        line.shape,
        dim,
        combiners.extreme(op, dtype, position, True),
        lambda at: [line.load(at).to(dtype), index_value(at[dim], position)],
        [x.dtype, DType.I64],
    )
    return [part.reshape(x.shape) for part in parts]


lowers(aten.cummax.default)(partial(_running_extreme, "max"))
lowers(aten.cummin.default)(partial(_running_extreme, "min"))
