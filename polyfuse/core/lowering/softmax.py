"""Softmax, as successive reductions that the fuser joins into one kernel."""

from __future__ import annotations

import math
from typing import Any

import torch

from polyfuse.core.ir import combiners
from polyfuse.core.ir.scalar import const, select
from polyfuse.core.lowering.common import aten, cast, result
from polyfuse.core.lowering.functions import exp
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Tensor

# With the statistics an operator of their own, a backward graph can keep just them and recompute
# the log-probabilities, which are as large as the vocabulary.
_OPERATORS = torch.library.Library("polyfuse", "FRAGMENT")
_OPERATORS.define("softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor)")


def _eager_statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    top = x.amax(dim, keepdim=True)
    return top, (x - top).exp().sum(dim, keepdim=True)


_OPERATORS.impl("softmax_statistics", _eager_statistics, "CompositeExplicitAutograd")
SOFTMAX_STATISTICS = torch.ops.polyfuse.softmax_statistics.default


def _powers(graph: Graph, x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, `exp(x - maximum)`, and each row's sum of that."""
    rows, dtype = Reduction(graph, x.shape, [dim]), x.dtype.arithmetic
    longest = graph.capabilities.online_softmax_above
    if longest is None or rows.count.hint <= longest:
        top = rows.of("max", dtype, x.load)
        powers = graph.pointwise(x.shape, lambda at: exp(x[at] - top[at]))
        if rows.count.static is None and not graph.on_host:
            # Registers cannot keep such a row, and on a GPU a store costs more than exp does.
            return top, powers, rows.of("add", dtype, lambda at: exp(x[at] - top[at]))
        return top, powers, rows.of("add", dtype, powers.load)
    # Two passes would have met inf - inf if the maximum is infinite.
    top, total = rows.reduce(
        combiners.online_softmax(dtype),
        lambda at: [x[at], const(1, dtype)],
        lambda top, total: [top, total + (top - top)],
    )
    return top, graph.pointwise(x.shape, lambda at: exp(x[at] - top[at])), total


@lowers(SOFTMAX_STATISTICS)
def statistics(graph: Graph, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    top, _, total = _powers(graph, x, dim)
    return top, total


def _reciprocal(graph: Graph, total: Tensor) -> Tensor:
    return graph.pointwise(total.shape, lambda at: 1 / total[at])


@lowers(aten._softmax)
def softmax(graph: Graph, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _, powers, total = _powers(graph, x, dim)
    scale = _reciprocal(graph, total)
    return result(graph, lambda at: powers[at] * scale[at])


@lowers(aten._safe_softmax)
def safe_softmax(graph: Graph, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row that is masked out altogether gives zeros."""
    top, powers, total = _powers(graph, cast(graph, x, graph.result.dtype), dim)
    scale = _reciprocal(graph, total)
    return result(graph, lambda at: select(top[at].eq(-math.inf), 0, powers[at] * scale[at]))


@lowers(aten._softmax_backward_data)
def softmax_gradient(graph: Graph, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    total = Reduction(graph, y.shape, [dim]).of("add", y.dtype, lambda at: grad[at] * y[at])
    return result(graph, lambda at: y[at] * (grad[at] - total[at]))
