"""Windows along one dimension: which inputs an output covers, and which outputs cover an input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.core.ir.index import (
    Index,
    as_index,
    ceil_divide,
    exact_quotient,
    maximum,
    minimum,
)
from polyfuse.core.ir.scalar import Value, at_least, in_range
from polyfuse.core.lowering.common import Int, all_of
from polyfuse.core.lowering.tensor import Point

Tap = tuple[Index, Value]


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at even steps, over `inputs` elements and their padding."""

    inputs: Index
    outputs: Index
    size: Index
    stride: Index
    padding: Index
    dilation: Index

    @property
    def taps(self) -> Index:
        return self.size

    def tap(self, output: Index, k: Index) -> Tap:
        position = output * self.stride - self.padding + k * self.dilation
        return position, in_range(position, 0, self.inputs)

    def first(self, output: Index) -> Index:
        """The window's first position that is not in the padding before the input."""
        start = output * self.stride - self.padding
        return maximum(start, start % self.dilation)

    def count(self, output: Index, with_padding: bool) -> Index:
        """The window's length. What hangs over the padding never counts."""
        start = output * self.stride - self.padding
        if with_padding:
            return minimum(self.size, self.inputs + self.padding - start)
        return minimum(start + self.size, self.inputs) - maximum(start, 0)

    @property
    def covers(self) -> Index:
        """The most windows that span one input."""
        return ceil_divide((self.size - 1) * self.dilation + 1, self.stride)

    def cover(self, position: Index, k: Index) -> Tap:
        output = (position + self.padding) // self.stride - k
        offset = (position + self.padding) % self.stride + k * self.stride
        hits = at_least((self.size - 1) * self.dilation, offset) & at_least(
            0, offset % self.dilation
        )
        return output, hits & in_range(output, 0, self.outputs)

    def reader(self, position: Index, k: Index) -> Tap:
        """The output whose tap `k` is this input."""
        start = position + self.padding - k * self.dilation
        output = start // self.stride
        return output, at_least(0, start % self.stride) & in_range(output, 0, self.outputs)

    def offset(self, position: Index, output: Index) -> Index:
        """Which tap of an output's window an input is."""
        return (position + self.padding - output * self.stride) // self.dilation


@dataclass(frozen=True)
class Adaptive:
    """Windows that share `inputs` elements among `outputs` as evenly as can be."""

    inputs: Index
    outputs: Index

    @property
    def taps(self) -> Index:
        if (size := exact_quotient(self.inputs, self.outputs)) is not None:
            return size
        if self.inputs.static is None or self.outputs.static is None:
            return self.inputs // self.outputs + 2
        counts = (self.count(as_index(output)).constant for output in range(self.outputs.static))
        return as_index(max(counts, default=0))

    def first(self, output: Index) -> Index:
        return output * self.inputs // self.outputs

    def tap(self, output: Index, k: Index) -> Tap:
        position = self.first(output) + k
        return position, at_least(self.count(output) - 1, k) & in_range(position, 0, self.inputs)

    def count(self, output: Index, with_padding: bool = False) -> Index:
        return ceil_divide((output + 1) * self.inputs, self.outputs) - self.first(output)

    # An output covers an input just when, with the roles swapped, the input covers the output.
    @property
    def covers(self) -> Index:
        return Adaptive(self.outputs, self.inputs).taps

    def cover(self, position: Index, k: Index) -> Tap:
        if (size := exact_quotient(self.inputs, self.outputs)) is not None and size != 0:
            return position // size, in_range(position // size, 0, self.outputs)
        return Adaptive(self.outputs, self.inputs).tap(position, k)


Window = Sliding | Adaptive


def sliding(
    inputs: Point,
    outputs: Point,
    size: Sequence[Int],
    stride: Sequence[Int],
    padding: Sequence[Int],
    dilation: Sequence[Int] = (1,),
) -> list[Sliding]:
    """A window for each extent. A setting given once holds for all; stride defaults to the size."""
    settings = [
        [as_index(given[dim % len(given)]) for given in (size, stride or size, padding, dilation)]
        for dim in range(len(inputs))
    ]
    return [Sliding(n, m, *rest) for n, m, rest in zip(inputs, outputs, settings, strict=True)]


def _joined(at: Point, taps: Sequence[Tap]) -> tuple[Point, Value]:
    moved = (*at[: len(at) - len(taps)], *[position for position, _ in taps])
    return moved, all_of(mask for _, mask in taps)


def tapped(windows: Sequence[Window], at: Point, k: Point) -> tuple[Point, Value]:
    """The input at tap `k` of the output `at`, whose last coordinates the windows are for."""
    parts = zip(windows, at[-len(windows) :], k, strict=True)
    return _joined(at, [window.tap(output, step) for window, output, step in parts])


def covering(windows: Sequence[Window], at: Point, k: Point) -> tuple[Point, Value]:
    """The output that is number `k` of those that may cover the input `at`."""
    parts = zip(windows, at[-len(windows) :], k, strict=True)
    return _joined(at, [window.cover(position, step) for window, position, step in parts])


def reading(windows: Sequence[Sliding], at: Point, k: Point) -> tuple[Point, Value]:
    """The output whose tap `k` is the input `at`."""
    parts = zip(windows, at[-len(windows) :], k, strict=True)
    return _joined(at, [window.reader(position, step) for window, position, step in parts])
