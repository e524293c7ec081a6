"""Softmax and its logarithm, as successive reductions that the fuser joins into one kernel."""

from __future__ import annotations

import math
from typing import Any

import torch

from polyfuse.core.ir import combiners
from polyfuse.core.ir.scalar import Value, const, select
from polyfuse.core.lowering.common import aten, result
from polyfuse.core.lowering.folding import Reduction
from polyfuse.core.lowering.functions import exp, log
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor

# With the statistics an operator of their own, a backward graph can keep just them and recompute
# the log-probabilities, which are as large as the vocabulary.
_OPERATORS = torch.library.Library("polyfuse", "FRAGMENT")
_OPERATORS.define("softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor)")


def _eager_statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    top = x.amax(dim, keepdim=True)
    return top, (x - top).exp().sum(dim, keepdim=True)


_OPERATORS.impl("softmax_statistics", _eager_statistics, "CompositeExplicitAutograd")
SOFTMAX_STATISTICS = torch.ops.polyfuse.softmax_statistics.default


@lowers(SOFTMAX_STATISTICS)
def statistics(graph: Graph, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each row's maximum, and its sum of `exp(x - maximum)`."""
    rows, dtype = Reduction(graph, x.shape, [dim]), x.dtype.arithmetic
    longest = graph.capabilities.online_softmax_above
    if longest is None or rows.count.hint <= longest:
        top = rows.of("max", dtype, x.load)
        return top, rows.of("add", dtype, lambda at: exp(x[at] - top[at]))
    # Two passes would have met inf - inf if the maximum is infinite.
    top, total = rows.fold(
        combiners.online_softmax(dtype),
        lambda at: [x[at], const(1, dtype)],
        lambda top, total: [top, total + (top - top)],
    )
    return top, total


def _reciprocal(graph: Graph, total: Tensor) -> Tensor:
    return graph.pointwise(total.shape, lambda at: 1 / total[at])


@lowers(aten._softmax)
def softmax(graph: Graph, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    top, total = statistics(graph, x, dim)
    scale = _reciprocal(graph, total)
    return result(graph, lambda at: exp(x[at] - top[at]) * scale[at])


@lowers(aten._safe_softmax)
def safe_softmax(graph: Graph, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row that is masked out altogether gives zeros."""
    if x.dtype is not graph.result.dtype:
        x = result(graph, x.load)
    top, total = statistics(graph, x, dim)
    scale = _reciprocal(graph, total)
    return result(
        graph, lambda at: select(top[at].eq(-math.inf), 0, exp(x[at] - top[at]) * scale[at])
    )


@lowers(aten._log_softmax)
def log_softmax(graph: Graph, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    top, total = statistics(graph, x, dim)
    shift = graph.pointwise(total.shape, lambda at: log(total[at]))
    return result(graph, lambda at: x[at] - top[at] - shift[at])


@lowers(aten._softmax_backward_data)
def softmax_gradient(graph: Graph, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    total = Reduction(graph, y.shape, [dim]).of("add", y.dtype, lambda at: grad[at] * y[at])
    return result(graph, lambda at: y[at] * (grad[at] - total[at]))


def known_row_sums(graph: Graph) -> dict[tuple[Tensor, int], Tensor]:
    """Sums along a dimension that a tensor's lowering could give without a pass over it."""
    sums: dict[tuple[Tensor, int], Tensor] = graph.shared.setdefault("row_sums", {})
    return sums


@lowers(aten._log_softmax_backward_data)
def log_softmax_gradient(graph: Graph, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    rows = Reduction(graph, y.shape, [dim])
    total = known_row_sums(graph).get((grad, dim % max(y.rank, 1)))
    sums = rows.of("add", y.dtype, grad.load) if total is None else total

    def element(at: Point) -> Value:
        return grad[at] - exp(y[at]) * sums[at]

    return result(graph, element)
