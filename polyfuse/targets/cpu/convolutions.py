"""The CPU's lowerings of convolutions: as loops, for its own routine, or for the library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.sdk import DType, Index, Value, as_index, product
from polyfuse.sdk.lowering import (
    FEW_CHANNELS,
    ChannelsLastConvolutions,
    Convolutions,
    Coordinates,
    Graph,
    Settings,
    Tensor,
    WideDepthwise,
    all_of,
    channels_last,
    in_range,
)
from polyfuse.targets.cpu.convolution_matmuls import ConvolutionMatmuls
from polyfuse.targets.cpu.depthwise import Depthwise
from polyfuse.targets.cpu.routing import is_large


class CpuConvolutions(ChannelsLastConvolutions):
    """`generated` are the matmul routine's dtypes. The library is slow on those halves."""

    def __init__(self, generated: frozenset[DType]) -> None:
        self._generated = generated

    def forward(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        if depthwise := self._depthwise(graph, x, weight, graph.result.shape, Settings(*rest)):
            return depthwise.result(bias)
        return super().forward(graph, x, weight, bias, *rest)

    def convolve(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        if x.dtype not in self._generated or x.numel == 0:
            return super().convolve(graph, x, weight, bias, settings)
        images, filters, *places = graph.result.shape
        if not settings.is_dense:
            form = ConvolutionMatmuls.of(graph, x.shape, graph.result.shape, weight, settings)
            if form and (generated := form.applied(x, settings.transposed, bias)):
                return generated
        sides = as_index(1), product([images, *places]), filters, weight.shape[1] * weight.shape[-1]
        if not (settings.is_dense and is_large(*sides)):
            image, filters_in_f32 = self._widened(graph, x, x, weight)
            y = super().convolve(graph, image, filters_in_f32, bias, settings)
            return _rounded(graph, y, x.dtype)
        if x.shape[1].hint < FEW_CHANNELS:
            x = _with_margins(graph, x, [padding for _, padding, _ in settings.geometry(x.rank)])
            settings = settings._replace(padding=[0])
        return _ForTheRoutine().convolve(graph, x, weight, bias, settings)

    def gradients(
        self,
        graph: Graph,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        settings: Settings,
        wanted: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        if depthwise := self._depthwise(graph, x, weight, grad.shape, settings):
            of_input = depthwise.input_gradient(grad) if wanted[0] else None
            return of_input, depthwise.weight_gradient(grad) if wanted[1] else None
        ours: list[Tensor | None] = [None, None]
        if x.dtype in self._generated:
            if form := ConvolutionMatmuls.of(graph, x.shape, grad.shape, weight, settings):
                sides = (grad, x) if settings.transposed else (x, grad)
                ours[0] = form.applied(grad, not settings.transposed) if wanted[0] else None
                ours[1] = form.weight_gradient(*sides) if wanted[1] else None
        if not any(rest := [want and own is None for want, own in zip(wanted, ours, strict=True)]):
            return ours
        wide_grad, wide_x, wide_weight = self._widened(graph, x, grad, x, weight)
        found = super().gradients(graph, wide_grad, wide_x, wide_weight, settings, rest)
        theirs = [gradient and _rounded(graph, gradient, x.dtype) for gradient in found]
        return [own or other for own, other in zip(ours, theirs, strict=True)]

    def _depthwise(
        self, graph: Graph, x: Tensor, weight: Tensor, shape: Coordinates, settings: Settings
    ) -> Depthwise | WideDepthwise | None:
        if x.dtype not in self._generated:
            return None
        given = graph, x, weight, shape, settings
        return Depthwise.of(*given) or WideDepthwise.of(*given)

    def _widened(self, graph: Graph, x: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if not (x.dtype.is_half and x.dtype in self._generated):
            return operands
        return [
            graph.pointwise(t.shape, t.load, DType.F32, self.strides(graph, x, t.shape))
            for t in operands
        ]


class _ForTheRoutine(Convolutions):
    """Lowers a convolution for the matmul routine, which reads channels-last images of any rank."""

    def strides(self, graph: Graph, x: Tensor, shape: Coordinates) -> Coordinates:
        if x.rank == 4:
            graph.shared["channels_last"] = True
        return channels_last(shape)


def _rounded(graph: Graph, y: Tensor, dtype: DType) -> Tensor:
    return y if y.dtype is dtype else graph.pointwise(y.shape, y.load, dtype, y.buffer.strides)


def _with_margins(graph: Graph, x: Tensor, margins: Sequence[Index | int]) -> Tensor:
    """A padded copy, in which each row of a window is one run, however few the channels."""
    sides = list(zip(x.shape[2:], margins, strict=True))
    shape = (*x.shape[:2], *(extent + 2 * margin for extent, margin in sides))

    def element(at: Coordinates) -> Value:
        place = [i - margin for i, margin in zip(at[2:], margins, strict=True)]
        inside = all_of(in_range(i, 0, n) for i, n in zip(place, x.shape[2:], strict=True))
        return x.load([*at[:2], *place], inside)

    return graph.pointwise(shape, element, strides=channels_last(shape))
