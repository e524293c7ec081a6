"""Convolutions: a kernel on a target that multiplies, and else a library call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import ONE, Index, product, row_major
from polyfuse.core.ir.products import Geometry, convolution_rows, convolve, plain_geometry
from polyfuse.core.ir.scalar import Value, in_range
from polyfuse.core.lowering import products
from polyfuse.core.lowering.common import all_of, aten, cast, is_wanted, result, result_spec
from polyfuse.core.lowering.depthwise import Depthwise
from polyfuse.core.lowering.folding import Reduction
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.library import matrix
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Spec, Tensor

# With fewer, a pixel does not fill a vector, so several must be read as one run.
_FEW_CHANNELS = 16


def _channels_last(shape: Point) -> Point:
    batch, *spatial, _ = row_major((shape[0], *shape[2:], shape[1]))
    return (batch, ONE, *spatial)


class _Convolution:
    """The layouts and the type in which the library takes and gives images and weights."""

    def __init__(self, graph: Graph, x: Tensor) -> None:
        self._graph = graph
        self._widens = x.dtype in graph.capabilities.widened_convolutions
        self.channels_last = graph.capabilities.channels_last and x.rank == 4 and x.numel != 0
        if self.channels_last:
            graph.shared["channels_last"] = True

    def operand(self, x: Tensor) -> Tensor | Buffer:
        if self._widens:
            strides = _channels_last(x.shape) if self.channels_last else None
            x = self._graph.pointwise(x.shape, x.load, x.dtype.arithmetic, strides)
        return self._graph.as_buffer(x, _channels_last(x.shape)) if self.channels_last else x

    def result(self, spec: Spec) -> Buffer:
        strides = _channels_last(spec.shape) if self.channels_last else spec.strides
        dtype = spec.dtype.arithmetic if self._widens else spec.dtype
        return self._graph.empty(spec.shape, dtype, strides, Role.RESULT)


def _rounded(graph: Graph, out: Buffer, like: Tensor) -> Tensor:
    """A result of the library, in the type that it was widened from."""
    y = Tensor.of(out)
    if out.dtype is like.dtype:
        return y
    return graph.pointwise(y.shape, y.load, like.dtype, out.strides)


def _with_margins(graph: Graph, x: Tensor, margins: Sequence[Index | int]) -> Tensor:
    """A padded copy, in which each row of a window is one run, however few the channels."""
    sides = list(zip(x.shape[2:], margins, strict=True))
    shape = (*x.shape[:2], *(extent + 2 * margin for extent, margin in sides))

    def element(at: Point) -> Value:
        place = [i - margin for i, margin in zip(at[2:], margins, strict=True)]
        inside = all_of(in_range(i, 0, n) for i, n in zip(place, x.shape[2:], strict=True))
        return x.load([*at[:2], *place], inside)

    return graph.pointwise(shape, element, strides=_channels_last(shape))


def _generated(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Buffer | None:
    """The result of a plain convolution, if it is to be a kernel."""
    shape = graph.result.shape
    sides = product([shape[0], *shape[2:]]), shape[1], weight.shape[1] * weight.shape[-1]
    if not graph.capabilities.channels_last or not products.is_generated(
        graph, [x, weight], *sides
    ):
        return None
    out = graph.empty(shape, x.dtype, _channels_last(shape))
    if x.shape[1].hint < _FEW_CHANNELS:
        x = _with_margins(graph, x, [padding for _, padding, _ in geometry])
        geometry = [(stride, 0, dilation) for stride, _, dilation in geometry]
    image, filters = (graph.as_buffer(t, _channels_last(t.shape)) for t in (x, weight))
    filters = products.sized(graph, filters, (shape[1], x.shape[1], *weight.shape[2:]))
    with graph.nest(convolution_rows(out)) as builder:
        convolve(builder, image, filters, out, geometry, bias[builder.at[-1:]] if bias else None)
    return out


def _of_patches(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Buffer | None:
    """The result as one matrix product, if the windows tile an image of few channels.

    Libraries pad so few channels of halves, and cuDNN then takes ten times as long as a product.
    """
    shape, (filters, channels, *window) = graph.result.shape, weight.shape
    is_fast_half = x.dtype.is_half and x.dtype not in graph.capabilities.widened_convolutions
    if not is_fast_half or channels.hint >= _FEW_CHANNELS or 0 in (x.numel, weight.numel):
        return None
    if any(tuple(along) != (n, 0, 1) for along, n in zip(geometry, window, strict=True)):
        return None

    def pixel(at: Point) -> Point:
        (image, *place), (channel, *tap) = at[: x.rank - 1], at[x.rank - 1 :]
        return (image, channel, *(i * n + t for i, n, t in zip(place, window, tap, strict=True)))

    rows, depth = (shape[0], *shape[2:]), channels * product(window)
    patches = x.reindex((*rows, channels, *window), pixel)
    a = Tensor.of(graph.as_buffer(patches, row_major(patches.shape)))
    a, b = a.reshape([product(rows), depth]), weight.reshape([filters, depth]).permute([1, 0])
    out = graph.empty(shape, x.dtype, _channels_last(shape))
    flat = out.view(graph.name(), (product(rows), filters), (filters, ONE), out.offset)
    operands = [*([graph.as_buffer(bias)] if bias else []), matrix(graph, a), matrix(graph, b)]
    graph.library("aten.addmm.out" if bias else "aten.mm.out", operands, out=flat)
    return out


def _dense(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any]
) -> Buffer:
    layouts, out = _Convolution(graph, x), None
    if geometry := plain_geometry(x.rank, settings):
        out = _generated(graph, x, weight, bias, geometry)
        out = out or _of_patches(graph, x, weight, bias, geometry)
    if out is None:
        out = layouts.result(graph.result)
        offsets = bias and cast(graph, bias, out.dtype)
        args = [layouts.operand(x), layouts.operand(weight), offsets, *settings]
        graph.library("aten.convolution.default", args, results=[out])
    return out


@lowers(aten.convolution)
def convolution(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    if depthwise := Depthwise.of(graph, x, weight, graph.result.shape, settings):
        return depthwise.result(bias)
    # Eager adds the bias to a half's sum before rounding it, except in a dense one on CUDA.
    rounds_first = graph.device.type == "cuda" and settings[-1] == 1
    if bias is None or (x.dtype.is_half and not rounds_first):
        return _rounded(graph, _dense(graph, x, weight, bias, settings), x)
    y = _rounded(graph, _dense(graph, x, weight, None, settings), x)
    # Added here, the bias costs nothing in the kernel that follows.
    strides = y.buffer.strides if y.buffer.is_dense else None
    return graph.pointwise(y.shape, lambda at: y[at] + bias[at[1:2]], y.dtype, strides)


@lowers(aten.convolution_backward)
def convolution_gradient(
    graph: Graph, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> Sequence[Tensor | None]:
    *settings, mask = rest
    wanted = [mask[which] and is_wanted(graph, which) for which in range(3)]
    of_input = of_weight = None
    if depthwise := Depthwise.of(graph, x, weight, grad.shape, settings):
        of_input = depthwise.input_gradient(grad) if wanted[0] else None
        of_weight = depthwise.weight_gradient(grad) if wanted[1] else None
    elif wanted[0] or wanted[1]:
        layouts = _Convolution(graph, x)
        outs = [layouts.result(result_spec(graph, n)) if wanted[n] else None for n in (0, 1)]
        args = [*map(layouts.operand, (grad, x, weight)), None, *settings, [*wanted[:2], False]]
        graph.library("aten.convolution_backward.default", args, results=[*outs, None])
        of_input, of_weight = (None if out is None else _rounded(graph, out, x) for out in outs)
    of_bias = None
    if wanted[2]:
        channels = Reduction(graph, grad.shape, [0, *range(2, grad.rank)], keepdim=False)
        of_bias = result(graph, channels.of("add", grad.dtype, grad.load).load, 2)
    return of_input, of_weight, of_bias
