"""Convolutions: each is a library call, and a dense one also has a contraction that defines it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.scalar import in_range
from polyfuse.core.lowering.common import all_of, aten, cast, is_wanted, result, result_spec
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Spec, Tensor


class Settings(NamedTuple):
    """ATen's arguments after the bias."""

    stride: Sequence[Any]
    padding: Sequence[Any]
    dilation: Sequence[Any]
    transposed: bool
    output_padding: Sequence[Any]
    groups: Any

    @property
    def is_dense(self) -> bool:
        return not self.transposed and self.groups == 1

    def geometry(self, rank: int) -> list[tuple[Index | int, ...]]:
        """The stride, padding and dilation of each spatial dimension. One may serve them all."""
        return [tuple([x[dim % len(x)] for x in self[:3]]) for dim in range(rank - 2)]


class Convolutions:
    """The lowerings of a convolution and its gradients. A target may override their steps."""

    def lowerings(self) -> dict[Any, Callable[..., Any]]:
        return {
            aten.convolution.default: self.forward,
            aten.convolution_backward.default: self.backward,
        }

    def strides(self, graph: Graph, x: Tensor, shape: Point) -> Point | None:
        """The strides that a convolution of `x` wants for this shape; None for eager's."""
        return None

    def forward(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        return self.convolve(graph, x, weight, bias, Settings(*rest))

    def convolve(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        out, definition = self._result(graph, x, graph.result), None
        image, filters = (self._operand(graph, x, tensor) for tensor in (x, weight))
        offsets = bias and graph.laid_out(cast(graph, bias, x.dtype))
        if settings.is_dense and x.dtype.is_float and 0 not in (x.numel, out.numel):
            operands = x.as_held_in(image), weight.as_held_in(filters), offsets
            definition = _definition(graph, out, *operands, settings)
        args = [image, filters, offsets and graph.as_buffer(offsets), *settings]
        graph.library("aten.convolution.default", args, results=[out], definition=definition)
        return Tensor.of(out)

    def backward(
        self, graph: Graph, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
    ) -> Sequence[Tensor | None]:
        *settings, mask = rest
        wanted = [mask[which] and is_wanted(graph, which) for which in range(3)]
        found: Sequence[Tensor | None] = None, None
        if wanted[0] or wanted[1]:
            found = self.gradients(graph, grad, x, weight, Settings(*settings), wanted[:2])
        if not wanted[2]:
            return *found, None
        channels = Reduction(graph, grad.shape, [0, *range(2, grad.rank)], keepdim=False)
        return *found, result(graph, channels.of("add", grad.dtype, grad.load).load, 2)

    def gradients(
        self,
        graph: Graph,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        settings: Settings,
        wanted: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        """The gradients of the input and of the weights."""
        outs = [
            self._result(graph, x, result_spec(graph, n)) if wanted[n] else None for n in (0, 1)
        ]
        operands = [self._operand(graph, x, tensor) for tensor in (grad, x, weight)]
        args = [*operands, None, *settings, [*wanted, False]]
        graph.library("aten.convolution_backward.default", args, results=[*outs, None])
        return [None if out is None else Tensor.of(out) for out in outs]

    def _operand(self, graph: Graph, x: Tensor, tensor: Tensor) -> Buffer:
        spec = graph.operator.arguments.get(tensor)
        eagers = None if spec is None else spec.strides
        return graph.as_buffer(tensor, self.strides(graph, x, tensor.shape) or eagers)

    def _result(self, graph: Graph, x: Tensor, spec: Spec) -> Buffer:
        strides = self.strides(graph, x, spec.shape) or spec.strides
        return graph.empty(spec.shape, x.dtype, strides, Role.RESULT)


def _definition(
    graph: Graph, out: Buffer, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> NestBuilder:
    images, filters, *places = out.shape
    builder = NestBuilder([images, *places, filters], graph.operator.origin)
    image, *place, filter_ = builder.at
    with builder.stage([*weight.shape[2:], x.shape[1]]) as (*tap, channel):
        steps = zip(place, tap, settings.geometry(x.rank), strict=True)
        source = [
            at * stride - padding + k * dilation for at, k, (stride, padding, dilation) in steps
        ]
        inside = all_of(in_range(at, 0, n) for at, n in zip(source, x.shape[2:], strict=True))
        pixel = x.load([image, channel, *source], inside)
        total = builder.dot(pixel, weight.load([filter_, channel, *tap]))
    total = total if bias is None else total + bias[[filter_]]
    builder.store(out, [image, filter_, *place], total.to(out.dtype))
    return builder


for _operator, _lowering in Convolutions().lowerings().items():
    lowers(_operator)(_lowering)
