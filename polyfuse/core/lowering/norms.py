"""Layer, RMS, group and batch normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import product
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.scalar import Value, const
from polyfuse.core.lowering.common import (
    Element,
    Int,
    aten,
    conformed,
    is_wanted,
    result,
    result_spec,
)
from polyfuse.core.lowering.functions import rsqrt
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.reductions import moments, moments_in_one_pass
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor

Results = Sequence[Tensor | None]
_EPSILON = {DType.F32: 2.0**-23, DType.F64: 2.0**-52}


def _scaled(value: Value, weight: Tensor | None, at: Point) -> Value:
    return value if weight is None else value * weight[at].to(value.dtype)


def _shifted(value: Value, bias: Tensor | None, at: Point) -> Value:
    return value if bias is None else value + bias[at].to(value.dtype)


def _inverse_deviation(rows: Reduction, squares: Tensor, eps: Scalar) -> Tensor:
    graph, dtype = rows.graph, squares.dtype
    return graph.pointwise(
        rows.rows, lambda at: rsqrt(squares[at] / rows.size(dtype) + graph.scalar(eps, dtype))
    )


def _last(graph: Graph, x: Tensor, shape: Sequence[Int]) -> Reduction:
    return Reduction(graph, x.shape, range(x.rank - len(shape), x.rank))


def _parameter_gradient(rows: Reduction, which: int, dtype: DType, term: Element) -> Tensor | None:
    if not is_wanted(rows.graph, which):
        return None
    spec = result_spec(rows.graph, which)
    return conformed(rows.graph, rows.of("add", dtype, term, lambda t: t.to(spec.dtype)), which)


@lowers(aten.native_layer_norm)
def layer_norm(
    graph: Graph,
    x: Tensor,
    shape: Sequence[Int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
) -> Results:
    rows = _last(graph, x, shape)
    mean, squares = moments(rows, x)
    scale = _inverse_deviation(rows, squares, eps)
    y = result(
        graph, lambda at: _shifted(_scaled((x[at] - mean[at]) * scale[at], weight, at), bias, at)
    )
    return y, conformed(graph, mean, 1), conformed(graph, scale, 2)


def _row_norm_gradient(
    rows: Reduction,
    grad: Tensor,
    x: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    weight: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and the weight; with no `mean`, those of an RMS norm."""
    graph, dtype = rows.graph, x.dtype.arithmetic

    def normalised(at: Point) -> Value:
        return _scaled(x[at] if mean is None else x[at] - mean[at].to(dtype), scale, at)

    def weighted(at: Point) -> Value:
        return _scaled(grad[at].to(dtype), weight, at)

    of_input = None
    if is_wanted(graph, 0):
        slope = rows.mean(dtype, lambda at: weighted(at) * normalised(at))
        level = None if mean is None else rows.mean(dtype, weighted)

        def element(at: Point) -> Value:
            centred = weighted(at) if level is None else weighted(at) - level[at]
            return _scaled(centred - normalised(at) * slope[at], scale, at)

        of_input = result(graph, element)
    columns = Reduction(graph, x.shape, range(x.rank - len(rows.dims)), keepdim=False)
    of_weight = _parameter_gradient(
        columns, 1, dtype, lambda at: grad[at].to(dtype) * normalised(at)
    )
    return of_input, of_weight


@lowers(aten.native_layer_norm_backward)
def layer_norm_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: Any,
) -> Results:
    rows = _last(graph, x, shape)
    mean, scale = mean.reshape(rows.rows), scale.reshape(rows.rows)
    gradients = _row_norm_gradient(rows, grad, x, mean, scale, weight)
    columns = Reduction(graph, x.shape, range(x.rank - len(shape)), keepdim=False)
    return *gradients, _parameter_gradient(columns, 2, x.dtype, grad.load)


@lowers(aten._fused_rms_norm)
def rms_norm(
    graph: Graph, x: Tensor, shape: Sequence[Int], weight: Tensor | None, eps: Scalar | None
) -> Results:
    rows, dtype = _last(graph, x, shape), x.dtype.arithmetic
    squares = rows.of("add", dtype, lambda at: x[at] * x[at])
    scale = _inverse_deviation(rows, squares, _EPSILON[dtype] if eps is None else eps)
    y = result(graph, lambda at: _scaled(x[at] * scale[at], weight, at))
    return y, conformed(graph, scale, 1)


@lowers(aten._fused_rms_norm_backward)
def rms_norm_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Int],
    scale: Tensor,
    weight: Tensor | None,
    mask: Any,
) -> Results:
    rows = _last(graph, x, shape)
    return _row_norm_gradient(rows, grad, x, None, scale.reshape(rows.rows), weight)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """`[batch, channel, ...]` as `[batch, group, member, ...]`."""
    size = x.shape[1] // groups
    shape: list[Int] = [x.shape[0], groups, size, *x.shape[2:]]
    return x.reindex(shape, lambda at: [at[0], at[1] * size + at[2], *at[3:]])


@lowers(aten.native_group_norm)
def group_norm(
    graph: Graph,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Int,
    channels: Int,
    area: Int,
    groups: int,
    eps: Scalar,
) -> Results:
    grouped = _by_group(x, groups)
    rows = Reduction(graph, grouped.shape, range(2, grouped.rank), keepdim=False)
    interleaved = _may_be_channels_last(graph, x)
    mean, squares = (moments_in_one_pass if interleaved else moments)(rows, grouped)
    scale = _inverse_deviation(rows, squares, eps)

    def group(at: Point) -> Point:
        return at[0], at[1] // grouped.shape[2]

    def factor(at: Point) -> Value:
        return _scaled(scale[group(at)], weight, at[:2])

    def shift(at: Point) -> Value:
        return _shifted(-(mean[group(at)] * factor(at)), bias, at[:2])

    if interleaved:
        # With a factor and a shift stored for each plane, the innermost loop divides no index.
        factors, shifts = (graph.pointwise(x.shape[:2], element) for element in (factor, shift))
        y = result(graph, lambda at: x[at] * factors[at[:2]] + shifts[at[:2]])
    else:
        # A group is one run of memory, which a single kernel can read twice from the cache.
        y = result(graph, lambda at: _shifted((x[at] - mean[group(at)]) * factor(at), bias, at[:2]))
    return y, conformed(graph, mean, 1), conformed(graph, scale, 2)


def _may_be_channels_last(graph: Graph, x: Tensor) -> bool:
    """Whether `x` is channels-last, or the passes may make it so to suit a convolution."""
    layout, sources = x.layout(), list[Point]()
    # On a GPU, eager first makes a contiguous copy, which the passes will inline.
    if graph.steps and isinstance(last := graph.steps[-1], Kernel) and x.buffer in last.writes:
        sources += [source.strides for source in last.buffers if source.shape == x.shape]
    sources += [layout[0]] if layout is not None else []
    already = x.rank > 2 and any(strides[1] == 1 for strides in sources)
    return already or (x.rank == 4 and "channels_last" in graph.shared)


@lowers(aten.native_group_norm_backward)
def group_norm_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: Int,
    channels: Int,
    area: Int,
    groups: int,
    mask: Any,
) -> Results:
    dtype, size = x.dtype.arithmetic, x.shape[1] // groups

    def group(at: Point) -> Point:
        return at[0], at[1] // size

    def normalised(at: Point) -> Value:
        return _scaled(x[at] - mean[group(at)].to(dtype), scale, group(at))

    # One pass sums each plane; all three gradients need only those sums.
    planes = Reduction(graph, x.shape, range(2, x.rank), keepdim=False)
    levels = planes.of("add", dtype, grad.load)
    slopes = planes.of("add", dtype, lambda at: grad[at] * normalised(at))

    def group_mean(sums: Tensor) -> Tensor:
        members = _by_group(
            graph.pointwise(sums.shape, lambda at: _scaled(sums[at], weight, at)), groups
        )
        count = graph.scalar(size * planes.count, dtype)
        rows = Reduction(graph, members.shape, [2], keepdim=False)
        return rows.of("add", dtype, members.load, lambda total: total / count)

    of_input = None
    if is_wanted(graph, 0):
        level, slope = group_mean(levels), group_mean(slopes)

        def element(at: Point) -> Value:
            centred = _scaled(grad[at], weight, at[1:2]) - level[group(at)]
            return _scaled(centred - normalised(at) * slope[group(at)], scale, group(at))

        of_input = result(graph, element)
    columns = Reduction(graph, levels.shape, [0], keepdim=False)
    of_weight = _parameter_gradient(columns, 1, dtype, slopes.load)
    return of_input, of_weight, _parameter_gradient(columns, 2, dtype, levels.load)


def _channels(graph: Graph, x: Tensor) -> Reduction:
    return Reduction(graph, x.shape, [0, *range(2, x.rank)], keepdim=False)


def _running_scale(graph: Graph, variance: Tensor, eps: Scalar, dtype: DType) -> Tensor:
    offset = graph.scalar(eps, dtype)
    return graph.pointwise(variance.shape, lambda at: rsqrt(variance[at].to(dtype) + offset))


def _saved(graph: Graph, statistic: Tensor, which: int) -> Tensor:
    """A statistic for the backward pass. Some devices save an empty one outside training."""
    if product(result_spec(graph, which).shape) == 0:
        return result(graph, lambda at: const(0, statistic.dtype), which)
    return conformed(graph, statistic, which)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_by_running_statistics(
    graph: Graph,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    dtype = x.dtype.arithmetic
    scale = _running_scale(graph, variance, eps, dtype)
    factor = graph.pointwise(scale.shape, lambda at: _scaled(scale[at], weight, at))
    shift = graph.pointwise(
        scale.shape, lambda at: _shifted(-_scaled(factor[at], mean, at), bias, at)
    )
    y = result(graph, lambda at: x[at] * factor[at[1:2]] + shift[at[1:2]])
    return y, _saved(graph, mean, 1), _saved(graph, scale, 2)


def _batch_norm_by_batch_statistics(
    rows: Reduction, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Scalar
) -> tuple[Results, Tensor, Tensor]:
    """The operator's first three results, and the mean and squared deviations behind them."""
    graph = rows.graph
    mean, squares = moments(rows, x)
    scale = _inverse_deviation(rows, squares, eps)
    factor = graph.pointwise(scale.shape, lambda at: _scaled(scale[at], weight, at))
    y = result(graph, lambda at: _shifted((x[at] - mean[at[1:2]]) * factor[at[1:2]], bias, at[1:2]))
    return (y, _saved(graph, mean, 1), _saved(graph, scale, 2)), mean, squares


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_history(
    graph: Graph,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    return _batch_norm_by_batch_statistics(_channels(graph, x), x, weight, bias, eps)[0]


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm(
    graph: Graph,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    running = running_mean, running_variance
    if not training:
        results = batch_norm_by_running_statistics(graph, x, weight, bias, *running, momentum, eps)
        return *results, conformed(graph, running_mean, 3), conformed(graph, running_variance, 4)
    rows, dtype = _channels(graph, x), x.dtype.arithmetic
    results, mean, squares = _batch_norm_by_batch_statistics(rows, x, weight, bias, eps)
    rate = graph.scalar(momentum, dtype)

    def updated(old: Tensor, new: Element, which: int) -> Tensor:
        return result(graph, lambda at: rate * new(at) + (1 - rate) * old[at].to(dtype), which)

    new_mean = updated(running_mean, mean.load, 3)
    freedom = graph.scalar(rows.count - 1, dtype)
    return *results, new_mean, updated(running_variance, lambda at: squares[at] / freedom, 4)


@lowers(aten.native_batch_norm_backward)
def batch_norm_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    saved_mean: Tensor | None,
    saved_scale: Tensor | None,
    training: bool,
    eps: Scalar,
    mask: Any,
) -> Results:
    rows, dtype = _channels(graph, x), x.dtype.arithmetic
    mean, scale = saved_mean, saved_scale
    if not training:
        assert running_variance is not None
        mean, scale = running_mean, _running_scale(graph, running_variance, eps, dtype)
    assert mean is not None and scale is not None

    def centred(at: Point) -> Value:
        return x[at] - mean[at[1:2]].to(dtype)

    def per_channel(element: Element) -> Tensor:
        return graph.pointwise(rows.rows, element)

    total = rows.of("add", dtype, grad.load)
    products = rows.of("add", dtype, lambda at: grad[at] * centred(at))
    of_weight = per_channel(lambda at: _scaled(products[at], scale, at))
    factor = per_channel(lambda at: _scaled(scale[at].to(dtype), weight, at))
    level = per_channel(lambda at: total[at] / rows.size(dtype))
    slope = per_channel(lambda at: _scaled(of_weight[at], scale, at) / rows.size(dtype))

    def element(at: Point) -> Value:
        value = grad[at] - level[at[1:2]] - centred(at) * slope[at[1:2]] if training else grad[at]
        return value * factor[at[1:2]]

    return (
        result(graph, element) if is_wanted(graph, 0) else None,
        conformed(graph, of_weight, 1) if is_wanted(graph, 1) else None,
        conformed(graph, total, 2) if is_wanted(graph, 2) else None,
    )
