"""Grouped and transposed convolutions, and gradients, as contractions that the routines take.

A transposed convolution is the gradient of an ordinary one's input, so three forms serve them all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import Buffer, Index, Value, as_index, ceil_divide, product, unravel
from polyfuse.sdk.lowering import (
    Coordinates,
    Graph,
    Settings,
    Tensor,
    all_of,
    channels_last,
    const,
    in_range,
    pinned,
)
from polyfuse.targets.cpu.routing import is_large

_MOST_PHASES = 16
# In a group. With fewer, a tile of sums is too narrow to beat the library.
_FEWEST_CHANNELS, _FEWEST_COLUMNS = 32, 64


@dataclass(frozen=True)
class _Phase:
    """Along one dimension: every `stride`th pixel from `first`, which the same `taps` reach.

    The nth of those pixels takes its tap `t` from the result at `n + start - t * step`.
    """

    first: int
    stride: int
    taps: range
    start: int
    step: int

    @staticmethod
    def all_of(window: int, stride: int, padding: int, dilation: int) -> list[_Phase]:
        common, phases = math.gcd(stride, dilation), []
        for first in range(stride):
            hits = [k for k in range(window) if (first + padding - k * dilation) % stride == 0]
            taps = range(hits[0] if hits else window, window, stride // common)
            start = (first + padding - taps.start * dilation) // stride
            phases.append(_Phase(first, stride, taps, start, dilation // common))
        return phases


@dataclass(frozen=True)
class ConvolutionMatmuls:
    """The convolution from `image` to `result`, which are shapes. Each side is channels-last."""

    graph: Graph
    image: Coordinates
    result: Coordinates
    weight: Tensor
    groups: int
    geometry: Sequence[tuple[int, ...]]  # the window, stride, padding and dilation of each side

    @staticmethod
    def of(
        graph: Graph, x: Coordinates, y: Coordinates, weight: Tensor, settings: Settings
    ) -> ConvolutionMatmuls | None:
        """None if it is small, or has few channels in a group."""
        image, result = (y, x) if settings.transposed else (x, y)
        sides = zip(weight.shape[2:], settings.geometry(weight.rank), strict=True)
        numbers = [[as_index(n).static for n in (window, *rest)] for window, rest in sides]
        groups = as_index(settings.groups).static
        if groups is None or any(None in side for side in numbers) or 0 in (*x, *y):
            return None
        geometry = [tuple(n or 0 for n in side) for side in numbers]
        filters, channels = weight.shape[0] // groups, weight.shape[1]
        rows, depth = product([result[0], *result[2:]]), product(weight.shape[1:])
        if min(filters.hint, channels.hint) < _FEWEST_CHANNELS:
            return None
        if not is_large(as_index(groups), rows, filters, depth):
            return None
        if math.prod(stride for _, stride, *_ in geometry) > _MOST_PHASES:
            return None
        if len(x) == 4:
            graph.shared["channels_last"] = True
        return ConvolutionMatmuls(graph, image, result, weight, groups, geometry)

    @property
    def _channels(self) -> Index:
        """Those of one group."""
        return self.weight.shape[1]

    @property
    def _filters(self) -> Index:
        return self.weight.shape[0] // self.groups

    def applied(self, x: Tensor, is_transposed: bool, bias: Tensor | None = None) -> Tensor | None:
        """The convolution of `x`, or its transpose. None if the library is faster."""
        if (self._channels if is_transposed else self._filters).hint < _FEWEST_COLUMNS:
            return None
        return self._spread(x, bias) if is_transposed else self._convolved(x, bias)

    def _convolved(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = self._laid_out(x), self._laid_out(self.weight)
        out, (images, _, *places) = self._empty(self.result), self.result
        with self.graph.nest([self.groups, images, *places, self._filters]) as builder:
            group, image, *place, column = builder.at
            filter_ = group * self._filters + column
            with builder.stage([*weight.shape[2:], self._channels]) as (*tap, channel):
                pixel = self._pixel(x, [image, group * self._channels + channel], place, tap)
                total = builder.dot(pixel, weight.load([filter_, channel, *tap]))
            builder.store(out, [image, filter_, *place], _finished(total, bias, filter_, out))
        return Tensor.of(out)

    def _spread(self, y: Tensor, bias: Tensor | None) -> Tensor:
        """The image's gradient. Each phase of the stride is a convolution with its own taps."""
        y, out = self._laid_out(y), self._empty(self.image)
        for phases in itertools.product(*(_Phase.all_of(*side) for side in self.geometry)):
            self._spread_phase(y, bias, out, phases)
        return Tensor.of(out)

    def _spread_phase(
        self, y: Tensor, bias: Tensor | None, out: Buffer, phases: Sequence[_Phase]
    ) -> None:
        window = [len(phase.taps) for phase in phases]
        weight = self._weights_by_tap(phases) if all(window) else None
        sides = zip(self.image[2:], phases, strict=True)
        counts = [ceil_divide(extent - phase.first, phase.stride) for extent, phase in sides]
        with self.graph.nest([self.groups, self.image[0], *counts, self._channels]) as builder:
            group, image, *place, column = builder.at
            total: Value = const(0, out.dtype.arithmetic)
            if weight is not None:
                with builder.stage([*window, self._filters]) as (*tap, filter_):
                    steps = zip(place, tap, phases, strict=True)
                    source = [n + phase.start - t * phase.step for n, t, phase in steps]
                    term = _padded(y, [image, group * self._filters + filter_], source)
                    total = builder.dot(term, weight.load([group, *tap, filter_, column]))
            channel = group * self._channels + column
            pixel = [n * x.stride + x.first for n, x in zip(place, phases, strict=True)]
            builder.store(out, [image, channel, *pixel], _finished(total, bias, channel, out))

    def _weights_by_tap(self, phases: Sequence[_Phase]) -> Tensor:
        def element(at: Coordinates) -> Value:
            group, *tap, filter_, channel = at
            taps = [x.taps.start + t * x.taps.step for t, x in zip(tap, phases, strict=True)]
            return self.weight.load([group * self._filters + filter_, channel, *taps])

        window = (len(phase.taps) for phase in phases)
        shape: list[Index | int] = [self.groups, *window, self._filters, self._channels]
        return Tensor.of(pinned(self.graph, self.graph.pointwise(shape, element)))

    def weight_gradient(self, x: Tensor, y: Tensor) -> Tensor:
        """A matmul whose depth is all the pixels."""
        x, y, out = self._laid_out(x), self._laid_out(y), self._empty(self.weight.shape)
        pixels = [self.result[0], *self.result[2:]]
        rows: list[Index | int] = [self.groups, *out.shape[2:], self._filters, self._channels]
        with self.graph.nest(rows) as builder:
            group, *tap, row, channel = builder.at
            filter_ = group * self._filters + row
            with builder.stage([product(pixels)]) as (position,):
                image, *place = unravel(position, pixels)
                pixel = self._pixel(x, [image, group * self._channels + channel], place, tap)
                total = builder.dot(y.load([image, filter_, *place]), pixel)
            builder.store(out, [filter_, channel, *tap], total.to(out.dtype))
        return Tensor.of(out)

    def _pixel(
        self, x: Tensor, lead: list[Index], place: Sequence[Index], tap: Sequence[Index]
    ) -> Value:
        steps = zip(place, tap, self.geometry, strict=True)
        return _padded(x, lead, [n * step - pad + k * gap for n, k, (_, step, pad, gap) in steps])

    def _laid_out(self, x: Tensor) -> Tensor:
        return self.graph.laid_out(x, channels_last(x.shape))

    def _empty(self, shape: Coordinates) -> Buffer:
        return self.graph.empty(shape, self.weight.dtype, channels_last(shape))


def _padded(x: Tensor, lead: list[Index], place: Sequence[Index]) -> Value:
    inside = all_of(in_range(at, 0, n) for at, n in zip(place, x.shape[2:], strict=True))
    return x.load([*lead, *place], inside)


def _finished(total: Value, bias: Tensor | None, channel: Index, out: Buffer) -> Value:
    return (total if bias is None else total + bias[[channel]]).to(out.dtype)
