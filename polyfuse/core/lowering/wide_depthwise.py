"""Depthwise convolutions with large windows, on channels-last images.

An iteration takes a run of neighbouring pixels and one row of the window. They share most of their
loads, so the arithmetic is the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index, as_index, ceil_divide, row_major
from polyfuse.core.ir.scalar import Const, Value, apply, const, in_range, load
from polyfuse.core.lowering.channels_last import FEW_CHANNELS, channels_last
from polyfuse.core.lowering.common import widened
from polyfuse.core.lowering.convolutions import Settings
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import Reduction, simple
from polyfuse.core.lowering.tensor import Point, Tensor
from polyfuse.core.lowering.windows import Sliding, reading, sliding, tapped

_RUNS = 8, 7, 6, 5, 9  # The first that divides a row best is taken.
_WIDEST_WINDOW = 15

Source = Callable[[Sequence[Sliding], Point, Point], tuple[Point, Value]]


@dataclass(frozen=True)
class WideDepthwise:
    graph: Graph
    x: Tensor
    weight: Tensor
    shape: Point  # the result's
    windows: Sequence[Sliding]
    width: int  # of the window

    @staticmethod
    def of(
        graph: Graph, x: Tensor, weight: Tensor, shape: Point, settings: Settings
    ) -> WideDepthwise | None:
        stride, padding, dilation, transposed, _, groups = settings
        if x.rank != 4 or transposed or not shape[1] == x.shape[1] == groups or x.numel == 0:
            return None
        width = weight.shape[-1].static
        if width is None or width > _WIDEST_WINDOW or x.shape[1].hint < FEW_CHANNELS:
            return None
        graph.shared["channels_last"] = True
        windows = sliding(x.shape[2:], shape[2:], weight.shape[2:], stride, padding, dilation)
        return WideDepthwise(graph, x, weight, shape, windows, width)

    def result(self, bias: Tensor | None) -> Tensor:
        return self._filtered(self.x, self.shape, tapped, bias, _run_for(self.shape[-1]))

    def input_gradient(self, grad: Tensor) -> Tensor:
        # In a run of whole strides, it is known which taps reach each pixel.
        stride = self.windows[-1].stride.static or 1
        run = _run_for(self.x.shape[-1]) if stride == 1 else stride * max(_RUNS[0] // stride, 1)
        return self._filtered(grad, self.x.shape, reading, None, run)

    def _filtered(
        self, x: Tensor, shape: Point, source: Source, bias: Tensor | None, run: int
    ) -> Tensor:
        graph, (images, channels, height, width) = self.graph, shape
        x, filters = self._laid_out(x), filters_by_tap(graph, self.weight)
        blocks = ceil_divide(width, run)
        whole = images, height, blocks, as_index(run), channels  # A row has room for whole runs.
        out = graph.empty(whole, x.dtype, row_major(whole))
        with graph.nest([images, height, blocks, channels]) as builder:
            image, row, block, channel = builder.at
            pixels = [(image, channel, row, block * run + n) for n in range(run)]
            with builder.stage(self.weight.shape[2:3]) as (down,):
                taps = [(down, as_index(k)) for k in range(self.width)]
                weights = [widened(load(filters, [*tap, channel])) for tap in taps]
                totals = [
                    builder.reduce(simple("add", x.dtype), [_dot(x, places, weights)])[0]
                    for places in ([source(self.windows, at, k) for k in taps] for at in pixels)
                ]
            for n, total in enumerate(totals):
                value = total if bias is None else total + bias[[channel]]
                builder.store(out, [image, row, block, n, channel], value.to(out.dtype))
        strides = out.strides[0], out.strides[4], out.strides[1], out.strides[3]
        return Tensor.of(out.view(graph.name(), shape, strides))

    def weight_gradient(self, grad: Tensor) -> Tensor:
        """Each image has its own sums first, which keeps the threads busy."""
        graph, (images, channels, height, width) = self.graph, self.shape
        x, grad, run = self._laid_out(self.x), self._laid_out(grad), _run_for(width)
        parts = graph.empty([images, *self.weight.shape[2:], channels], x.dtype.arithmetic)
        with graph.nest([images, self.weight.shape[2], channels]) as builder:
            image, down, channel = builder.at
            with builder.stage([height, ceil_divide(width, run)]) as (row, block):
                pixels = [(image, channel, row, block * run + n) for n in range(run)]
                exist = [in_range(at[-1], 0, width) for at in pixels]
                upstream = [widened(grad.load(*pair)) for pair in zip(pixels, exist, strict=True)]
                totals: list[Value] = []
                for k in range(self.width):
                    found = (tapped(self.windows, at, (down, as_index(k))) for at in pixels)
                    places = [(at, m & e) for (at, m), e in zip(found, exist, strict=True)]
                    totals += builder.reduce(simple("add", x.dtype), [_dot(x, places, upstream)])
            for k, total in enumerate(totals):
                builder.store(parts, [image, down, k, channel], total)
        each = Tensor.of(parts)
        sums = Reduction(graph, each.shape, [0], keepdim=False).of("add", each.dtype, each.load)
        return graph.pointwise(self.weight.shape, lambda at: sums[*at[2:], at[0]], grad.dtype)

    def _laid_out(self, x: Tensor) -> Tensor:
        return self.graph.laid_out(x, channels_last(x.shape))


def _run_for(width: Index) -> int:
    return min(_RUNS, key=lambda run: -width.hint % run)


def _dot(x: Tensor, places: Iterable[tuple[Point, Value]], factors: Sequence[Value]) -> Value:
    total: Value | None = None
    for (at, mask), factor in zip(places, factors, strict=True):
        if not (isinstance(mask, Const) and not mask.value):
            term = widened(x.load(at, mask))
            total = term * factor if total is None else apply("fma", term, factor, total)
    return const(0, x.dtype.arithmetic) if total is None else total


def filters_by_tap(graph: Graph, weight: Tensor) -> Buffer:
    """The weights by tap and then by channel, as a channels-last image needs them."""
    shape = (*weight.shape[2:], weight.shape[0])
    return pinned(graph, graph.pointwise(shape, lambda at: weight[at[-1], as_index(0), *at[:-1]]))


def pinned(graph: Graph, x: Tensor) -> Buffer:
    """A view of all of it. Passes neither inline a buffer that has one, nor lay it out afresh."""
    return x.buffer.view(graph.name(x.buffer.name), x.buffer.shape, x.buffer.strides)
