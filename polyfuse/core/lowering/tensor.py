"""A tensor during lowering: a buffer seen through an index map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import make_axes
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    ZERO,
    Axis,
    Index,
    as_indices,
    dot,
    matched,
    product,
    recombine,
    row_major,
    unravel,
)
from polyfuse.core.ir.scalar import Value, load

Point = tuple[Index, ...]


@dataclass(frozen=True)
class Spec:
    """The dtype, shape and layout of eager PyTorch's tensor."""

    dtype: DType
    shape: Point
    strides: Point


@dataclass(frozen=True, eq=False)
class Tensor:
    """The element at `coordinates` is `buffer[index]`. Views change the map and copy nothing."""

    buffer: Buffer
    shape: Point
    coordinates: Point
    index: Point

    @staticmethod
    def of(buffer: Buffer) -> Tensor:
        _, coordinates = make_axes("d", buffer.shape)
        return Tensor(buffer, buffer.shape, coordinates, coordinates)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    def locate(self, at: Sequence[Index | int]) -> Point:
        """The index in the buffer of the element `at`, which broadcasts against this shape."""
        own = as_indices(at[len(at) - self.rank :])
        places = matched(self.coordinates, own)
        return tuple([recombine(part.substitute(places)) for part in self.index])

    def load(self, at: Sequence[Index | int], mask: Value | None = None) -> Value:
        """The element `at`, in the tensor's own dtype; 0, and no access, where `mask` is false."""
        if self.numel == 0:
            return load(Buffer.dense("empty", self.dtype, [0]), [0])
        return load(self.buffer, self.locate(at), mask)

    def __getitem__(self, at: Sequence[Index | int]) -> Value:
        """The element `at`, ready for arithmetic: a half is widened to f32."""
        return self.load(at).to(self.dtype.arithmetic)

    def reindex(
        self, shape: Sequence[Index | int], source: Callable[[Point], Sequence[Index | int]]
    ) -> Tensor:
        """The view whose element `at` is this tensor's element `source(at)`."""
        extents = as_indices(shape)
        _, coordinates = make_axes("d", extents)
        if product(extents) == 0:
            return Tensor(self.buffer, extents, coordinates, (ZERO,) * len(self.index))
        return Tensor(self.buffer, extents, coordinates, self.locate(source(coordinates)))

    def broadcast_to(self, shape: Sequence[Index | int]) -> Tensor:
        return self.reindex(shape, lambda at: at)

    def permute(self, order: Sequence[int]) -> Tensor:
        inverse = sorted(range(self.rank), key=lambda d: order[d])
        return self.reindex([self.shape[d] for d in order], lambda at: [at[d] for d in inverse])

    def reshape(self, shape: Sequence[Index | int]) -> Tensor:
        """The same elements in row-major order. No extent may be -1."""
        new = as_indices(shape)

        def source(at: Point) -> list[Index]:
            # Dimensions that both shapes share at either end need no division.
            head, tail, common = 0, 0, min(self.rank, len(new))
            while head < common and self.shape[head] == new[head]:
                head += 1
            while head + tail < common and self.shape[-1 - tail] == new[-1 - tail]:
                tail += 1
            middle = slice(head, len(new) - tail)
            position = dot(at[middle], row_major(new[middle]))
            inner = unravel(position, self.shape[head : self.rank - tail])
            return [*at[:head], *inner, *at[middle.stop :]]

        return self.reindex(new, source)

    def as_held_in(self, buffer: Buffer) -> Tensor:
        """The tensor to read: this one if `buffer` shares its memory, else the copy in `buffer`."""
        return self if buffer.root is self.buffer.root else Tensor.of(buffer)

    def layout(self) -> tuple[Point, Index] | None:
        """Strides and offset in the buffer's memory, if the map can be put that way."""
        address = self.buffer.address(self.index)
        axes = [c.atom for c in self.coordinates if isinstance(c.atom, Axis)]
        steps = {axis.index: address.stride(axis) for axis in axes}
        strides = []
        for coordinate, dense in zip(self.coordinates, row_major(self.shape), strict=True):
            stride = steps.get(coordinate, dense)
            if stride is None or stride.hint < 0:
                return None
            strides.append(stride)
        return tuple(strides), address.substitute(dict.fromkeys(axes, ZERO))
