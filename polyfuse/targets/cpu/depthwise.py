"""Convolutions with one small filter for each channel.

They are weighted poolings, which take any layout and fuse with their neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from polyfuse.sdk import Value, load, select
from polyfuse.sdk.lowering import (
    Coordinates,
    Graph,
    Reduction,
    Settings,
    Sliding,
    Tensor,
    all_of,
    const,
    filters_by_tap,
    in_range,
    reading,
    short_window,
    sliding,
    tapped,
    widened,
)

# With more taps than this, it pays to keep operands in registers between pixels.
_MOST_TAPS, _MOST_TAPS_IN_A_LINE = 9, 32


@dataclass(frozen=True)
class Depthwise:
    graph: Graph
    x: Tensor
    weight: Tensor
    shape: Coordinates  # the result's
    windows: Sequence[Sliding]
    taps: Sequence[Coordinates]

    @staticmethod
    def of(
        graph: Graph, x: Tensor, weight: Tensor, shape: Coordinates, settings: Settings
    ) -> Depthwise | None:
        """The depthwise form; None for any other convolution, or one with a large window."""
        stride, padding, dilation, transposed, _, groups = settings
        window = weight.shape[2:]
        taps = short_window(window, _MOST_TAPS_IN_A_LINE if len(window) == 1 else _MOST_TAPS)
        is_depthwise = not transposed and shape[1] == x.shape[1] == groups
        if not (is_depthwise and taps and x.numel != 0):
            return None
        windows = sliding(x.shape[2:], shape[2:], window, stride, padding, dilation)
        return Depthwise(graph, x, weight, shape, windows, taps)

    def result(self, bias: Tensor | None) -> Tensor:
        filters = filters_by_tap(self.graph, self.weight)

        def element(at: Coordinates) -> Value:
            terms = [self._input(at, k) * widened(load(filters, [*k, at[1]])) for k in self.taps]
            total = sum(terms, const(0, self.x.dtype.arithmetic))
            return total if bias is None else total + bias[at[1:2]]

        return self.graph.pointwise(self.shape, element, self.x.dtype)

    def input_gradient(self, grad: Tensor) -> Tensor:
        filters = filters_by_tap(self.graph, self.weight)

        def element(at: Coordinates) -> Value:
            terms = [
                widened(grad.load(*reading(self.windows, at, k)))
                * widened(load(filters, [*k, at[1]]))
                for k in self.taps
            ]
            return sum(terms, const(0, grad.dtype.arithmetic))

        return self.graph.pointwise(self.x.shape, element, grad.dtype)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        def term(k: Coordinates, at: Coordinates) -> Value:
            return grad[at] * self._input(at, k)

        channels = Reduction(self.graph, self.shape, [0, *range(2, grad.rank)], keepdim=False)
        sums = [channels.of("add", grad.dtype, partial(term, k)) for k in self.taps]

        def element(at: Coordinates) -> Value:
            chosen: Value = const(0, grad.dtype.arithmetic)
            for tap, total in zip(self.taps, sums, strict=True):
                here = all_of(in_range(i, k, k + 1) for i, k in zip(at[2:], tap, strict=True))
                chosen = select(here, total[at[:1]], chosen)
            return chosen

        return self.graph.pointwise(self.weight.shape, element, grad.dtype)

    def _input(self, at: Coordinates, tap: Coordinates) -> Value:
        return widened(self.x.load(*tapped(self.windows, at, tap)))
