"""Losses that check their operands: the negative log-likelihood, and binary cross-entropy."""

from __future__ import annotations

import math

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Value, apply, const, index_value, select
from polyfuse.core.lowering.common import Int, aten, inserted, position_type, result, without
from polyfuse.core.lowering.gathers import Positions, gathered
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.random import require_probabilities
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.reductions import known_row_sums
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_NONE, _MEAN = 0, 1


class _Targets:
    """The class of each row of `x`, and how much the row counts."""

    def __init__(
        self, graph: Graph, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Int
    ) -> None:
        self.dim = min(1, x.rank - 1)
        self.shape = without(x.shape, self.dim)
        self._target, self._ignored = target.reshape(self.shape), index_value(ignored)
        self._weight, self._dtype = weight, x.dtype.arithmetic
        classes = graph.pointwise(self.shape, lambda at: select(self.counts(at), self.of(at), 0))
        self.positions = Positions(classes, x.shape[self.dim])

    def of(self, at: Point) -> Value:
        return self._target.load(at).to(DType.I64)

    def counts(self, at: Point) -> Value:
        return self.of(at).ne(self._ignored)

    def weight(self, at: Point) -> Value:
        if self._weight is None:
            return const(1, self._dtype)
        position, valid = self.positions.at(at)
        return gathered(self._weight, [position], valid).to(self._dtype)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def negative_log_likelihood(
    graph: Graph, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Int
) -> tuple[Tensor, Tensor]:
    targets, dtype = _Targets(graph, x, target, weight, ignored), x.dtype.arithmetic
    targets.positions.checked(graph, "the classes")

    def loss(at: Point) -> Value:
        position, valid = targets.positions.at(at)
        chosen = gathered(x, inserted(at, targets.dim, position), valid).to(dtype)
        return select(targets.counts(at), -chosen * targets.weight(at), 0)

    if reduction == _NONE and x.rank > 1:
        return result(graph, loss), result(graph, lambda at: const(0, dtype), 1)
    rows = Reduction(graph, targets.shape, range(len(targets.shape)), keepdim=False)
    total = rows.of("add", dtype, graph.pointwise(targets.shape, loss).load)
    count = rows.of("add", dtype, lambda at: select(targets.counts(at), targets.weight(at), 0))
    joined = result(graph, lambda at: total[at] / count[at] if reduction == _MEAN else total[at])
    return joined, result(graph, count.load, 1)


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def negative_log_likelihood_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Int,
    count: Tensor,
) -> Tensor:
    targets = _Targets(graph, x, target, weight, ignored)
    dim, narrow = targets.dim, position_type(targets.positions.extent)
    seed = grad.reshape([]) if grad.numel == 1 else grad

    def share(at: Point) -> Value:
        value = seed[at] / count[()] if reduction == _MEAN else seed[at]
        value = select(targets.positions.at(at)[1], -value * targets.weight(at), math.nan)
        return select(targets.counts(at), value, 0)

    shares = graph.pointwise(targets.shape, share, x.dtype)
    # The forward pass checked the classes, so they fit the narrow type, which vectorises better.
    classes = graph.pointwise(targets.shape, targets.positions.indices.load, narrow)

    def element(at: Point) -> Value:
        row = without(at, dim)
        return select(classes[row].eq(index_value(at[dim], narrow)), shares.load(row), 0)

    gradient = result(graph, element)
    sums = shares.reindex(inserted(targets.shape, dim, 1), lambda at: without(at, dim))
    known_row_sums(graph)[gradient, dim] = sums
    return gradient


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    graph: Graph, p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    require_probabilities(graph, p, "input")
    require_probabilities(graph, target, "target")
    target = target.reshape(p.shape)

    def loss(at: Point) -> Value:
        no, yes = (apply("max", x, -100) for x in (apply("log1p", -p[at]), apply("log", p[at])))
        value = (target[at] - 1) * no - target[at] * yes
        return value if weight is None else value.to(p.dtype).to(value.dtype) * weight[at]

    if reduction == _NONE:
        return result(graph, loss)
    rows = Reduction(graph, p.shape, range(p.rank), keepdim=False)
    total = rows.mean(p.dtype, loss) if reduction == _MEAN else rows.of("add", p.dtype, loss)
    return result(graph, total.load)
