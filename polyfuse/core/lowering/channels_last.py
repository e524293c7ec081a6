"""Convolutions for a device whose libraries and kernels are faster on channels-last data."""

from __future__ import annotations

from typing import Any

from polyfuse.core.ir.index import ONE, product, row_major
from polyfuse.core.lowering.convolutions import Convolutions, Settings
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.matmuls import multiply_into
from polyfuse.core.lowering.tensor import Point, Tensor

# With fewer channels, a pixel does not fill a vector.
FEW_CHANNELS = 16


def channels_last(shape: Point) -> Point:
    batch, *spatial, _ = row_major((shape[0], *shape[2:], shape[1]))
    return (batch, ONE, *spatial)


class ChannelsLastConvolutions(Convolutions):
    def strides(self, graph: Graph, x: Tensor, shape: Point) -> Point | None:
        if x.rank != 4 or x.numel == 0:
            return None
        graph.shared["channels_last"] = True  # The norms that follow should expect it.
        return channels_last(shape)

    def rounds_before_bias(self, graph: Graph, settings: Settings) -> bool:
        """Whether eager, on this device, rounds a half's sum before it adds the bias."""
        return False

    def forward(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        settings = Settings(*rest)
        if bias is None or (x.dtype.is_half and not self.rounds_before_bias(graph, settings)):
            return self.convolve(graph, x, weight, bias, settings)
        y = self.convolve(graph, x, weight, None, settings)
        # Added here, the bias costs nothing in the kernel that follows.
        strides = y.buffer.strides if y.buffer.is_dense else None
        return graph.pointwise(y.shape, lambda at: y[at] + bias[at[1:2]], y.dtype, strides)

    def convolve(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        if not _cuts_into_patches(x, weight, settings):
            return super().convolve(graph, x, weight, bias, settings)
        # Libraries pad so few channels of halves, and then take up to ten times as long.
        shape, (filters, channels, *window) = graph.result.shape, weight.shape

        def pixel(at: Point) -> Point:
            (image, *place), (channel, *tap) = at[: x.rank - 1], at[x.rank - 1 :]
            return (
                image,
                channel,
                *(i * n + t for i, n, t in zip(place, window, tap, strict=True)),
            )

        rows, depth = (shape[0], *shape[2:]), channels * product(window)
        patches = x.reindex((*rows, channels, *window), pixel)
        a = graph.laid_out(patches, row_major(patches.shape)).reshape([product(rows), depth])
        out = graph.empty(shape, x.dtype, channels_last(shape))
        flat = out.view(graph.name(), (product(rows), filters), (filters, ONE), out.offset)
        b = weight.reshape([filters, depth]).permute([1, 0])
        multiply_into(graph, flat, *([bias] if bias else []), a, b)
        return Tensor.of(out)


def _cuts_into_patches(x: Tensor, weight: Tensor, settings: Settings) -> bool:
    """Whether the windows tile a half-precision image of few channels."""
    is_narrow = x.dtype.is_half and weight.shape[1].hint < FEW_CHANNELS
    windows = zip(settings.geometry(x.rank), weight.shape[2:], strict=True)
    tiles = all(along == (extent, 0, 1) for along, extent in windows)
    return settings.is_dense and is_narrow and tiles and 0 not in (x.numel, weight.numel)
