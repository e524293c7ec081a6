"""Inputs for kernels. A filler gives a buffer's elements, in the order of its memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from polyfuse.core.ir.dtypes import DType, Number

Filler = Callable[[DType, int, Generator], Tensor]


def tensor_of(numbers: Sequence[Number], dtype: DType) -> Tensor:
    return torch.tensor([dtype.convert(number) for number in numbers], dtype=dtype.torch)


def edge_values(dtype: DType) -> list[Number]:
    if dtype.is_bool:
        return [False, True]
    if dtype.is_integer:
        low, high, bits = int(dtype.lowest), int(dtype.highest), dtype.bits
        near = [0, 1, 2, 3, 7, 77, -1, -2, -7, bits - 1, bits, bits + 1, 2 ** (bits // 2)]
        return [*near, low, low + 1, high - 1, high, high // 2 + 1, high // 3]
    info = torch.finfo(dtype.torch)
    sizes = [0.0, 0.1, 0.5, 0.5 - info.eps / 4, 1.0, 1 + info.eps, 1.5, 2.0, 2.5, 3.0, math.pi]
    sizes += [1e-5, 9.5, 88.5, 104.0, 710.0, 1e4, 0.5 / info.eps + 0.5, 1 / info.eps + 1, 3e9]
    sizes += [info.tiny, info.tiny * info.eps, info.tiny / 3, info.max, math.inf]
    return [math.nan, *sizes, *(-size for size in sizes)]


def every_value(dtype: DType) -> list[float]:
    """Every value of an 8-bit float type, in the order of their bits."""
    return torch.arange(256, dtype=torch.uint8).view(dtype.torch).tolist()


def rounding_boundaries(dtype: DType) -> list[float]:
    """Each number of an 8-bit float, each tie between two, and the f32s on both sides of those."""
    sizes = [x for x in every_value(dtype)[:128] if math.isfinite(x)]
    sizes.append(2 * sizes[-1] - sizes[-2])  # Rounding up to this one overflows.
    points = torch.tensor([*sizes, *((a + b) / 2 for a, b in itertools.pairwise(sizes))])
    around = [points.nextafter(torch.tensor(way)) for way in (-math.inf, math.inf)]
    positive = torch.cat([points, *around])
    return torch.cat([positive, -positive]).tolist()


def spread(dtype: DType, count: int, generator: Generator) -> Tensor:
    """Any bits for an integer, and floats of moderate magnitudes."""
    if dtype.is_bool:
        return torch.rand(count, generator=generator) < 0.5
    if dtype.is_integer:
        noise = torch.randint(256, (count * 8,), generator=generator, dtype=torch.uint8)
        return noise.view(dtype.torch)[:count] if count else tensor_of([], dtype)
    scale = 2.0 ** torch.randint(-6, 5, (count,), generator=generator)
    return (torch.randn(count, generator=generator, dtype=torch.float64) * scale).to(dtype.torch)


def between(low: int, high: int) -> Filler:
    """Whole numbers, both ends included. Sums of small ones are exact in any order."""

    def fill(dtype: DType, count: int, generator: Generator) -> Tensor:
        drawn = torch.randint(low, high + 1, (count,), generator=generator)
        return drawn > (low + high) // 2 if dtype.is_bool else drawn.to(dtype.torch)

    return fill


def among(*numbers: Number) -> Filler:
    def fill(dtype: DType, count: int, generator: Generator) -> Tensor:
        picks = torch.randint(len(numbers), (count,), generator=generator).tolist()
        return tensor_of([numbers[pick] for pick in picks], dtype)

    return fill


def starting_with(numbers: Sequence[Number], rest: Filler = spread) -> Filler:
    def fill(dtype: DType, count: int, generator: Generator) -> Tensor:
        tail = rest(dtype, max(count - len(numbers), 0), generator)
        return torch.cat([tensor_of(numbers[:count], dtype), tail])

    return fill


def sprinkled(common: Filler, *rare: Number) -> Filler:
    """`common`, with each of `rare` at one random place."""

    def fill(dtype: DType, count: int, generator: Generator) -> Tensor:
        values = common(dtype, count, generator)
        for number in rare if count else ():
            at = int(torch.randint(count, (), generator=generator))
            values[at : at + 1] = tensor_of([number], dtype)
        return values

    return fill
