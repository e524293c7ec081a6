"""Lowerings for what the CPU target would otherwise leave to PyTorch's library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from polyfuse.sdk import DType, Value
from polyfuse.sdk.c_library import Call
from polyfuse.sdk.lowering import (
    Coordinates,
    Graph,
    Reduction,
    Settings,
    Tensor,
    all_of,
    in_range,
    integer_matmul,
    widened,
)

aten = torch.ops.aten
Lowerings = Mapping[Any, Callable[..., Any]]


def without_library(usual: Lowerings) -> Lowerings:
    return {
        **usual,
        aten.convolution.default: partial(_convolution, usual[aten.convolution.default]),
        aten._int_mm.default: _integer_matmul,
    }


def _integer_matmul(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    """Unsigned bytes, which torchao uses on some processors, are signed ones plus 128."""
    if a.dtype is not DType.U8:
        return integer_matmul(graph, a, b)
    signed = graph.pointwise(a.shape, lambda at: a[at].to(DType.I32) - 128, DType.I8)
    products = integer_matmul(graph, signed, b)
    sums = Reduction(graph, b.shape, [0]).of("add", DType.I32, b.load)
    return graph.pointwise(products.shape, lambda at: products[at] + sums[at] * 128)


def _convolution(usual: Callable[..., Tensor], graph: Graph, *arguments: Any) -> Tensor:
    mark = len(graph.steps)
    result = usual(graph, *arguments)
    if not any(isinstance(s, Call) and s.definition is None for s in graph.steps[mark:]):
        return result
    del graph.steps[mark:]
    x, weight, bias, *rest = arguments
    return _in_loops(graph, x, weight, bias, Settings(*rest))


def _in_loops(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    """Any convolution, as a sum over the channels of a group and the taps."""
    shape, rank = graph.result.shape, x.rank
    channels, filters = x.shape[1] // settings.groups, shape[1] // settings.groups

    def term(at: Coordinates) -> Value:
        (image, filter_, *place), (member, *taps) = at[:rank], at[rank:]
        channel = filter_ // filters * channels + member
        source, tests = [], []
        sides = zip(place, taps, settings.geometry(rank), x.shape[2:], strict=True)
        for i, tap, (stride, padding, dilation), extent in sides:
            if settings.transposed:
                reach = i + padding - tap * dilation
                source.append(reach // stride)
                tests.append(in_range(reach % stride, 0, 1))
            else:
                source.append(i * stride - padding + tap * dilation)
            tests.append(in_range(source[-1], 0, extent))
        pair = (channel, filter_ % filters) if settings.transposed else (filter_, member)
        inside = all_of(tests)
        pixel, factor = (
            x.load([image, channel, *source], inside),
            weight.load([*pair, *taps], inside),
        )
        return widened(pixel) * widened(factor)

    whole = (*shape, channels, *weight.shape[2:])
    total = Reduction(graph, whole, range(rank, len(whole)), keepdim=False).of("add", x.dtype, term)
    if bias is None:
        return graph.pointwise(shape, total.load, x.dtype)
    return graph.pointwise(shape, lambda at: total[at] + bias[at[1:2]].to(total.dtype), x.dtype)
