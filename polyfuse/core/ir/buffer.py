"""Buffers: typed, strided arrays, and views of them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    ONE,
    ZERO,
    Index,
    Symbol,
    as_indices,
    dot,
    maximum,
    minimum,
    product,
)
from polyfuse.core.ir.index import row_major as row_major_strides

# The name of the buffer in which kernels record failed checks; no other buffer is given it.
FAULT_RECORD = "fault_record"


class Role(enum.Enum):
    """Who provides a buffer's memory."""

    INPUT = "input"  # the caller
    TEMPORARY = "temporary"  # the executable; it outlives the call only if it is returned
    RESULT = "result"  # the call step that returns it
    LOCAL = "local"  # the kernel: one array for each iteration of its outer loop


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. Two buffers are the same only if they are one object.

    A view has a `base`, which is never itself a view, and its `offset` counts its own elements
    from the start of the base's memory. Buffers with the same `root` form an alias set.
    An input with a symbolic offset is addressed from the start of its tensor's storage; any other
    input, from the tensor's first element. `device` is None for the program's own device.
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    role: Role = Role.TEMPORARY
    offset: Index = ZERO
    base: Buffer | None = None
    device: str | None = None

    @staticmethod
    def dense(
        name: str, dtype: DType, shape: Sequence[Index | int], role: Role = Role.TEMPORARY
    ) -> Buffer:
        """A row-major buffer."""
        extents = as_indices(shape)
        return Buffer(name, dtype, extents, row_major_strides(extents), role)

    @property
    def root(self) -> Buffer:
        return self.base or self

    @cached_property
    def numel(self) -> Index:
        return product(self.shape)

    @cached_property
    def span(self) -> Index:
        """How many elements lie between the start of the memory and the end of this buffer."""
        if self.numel == 0:
            return ZERO
        end = dot([extent - 1 for extent in self.shape], self.strides, self.offset + 1)
        if end == self.numel:
            return end
        return maximum(end, 0) * minimum(self.numel, 1)

    @cached_property
    def is_dense(self) -> bool:
        """Whether the elements are known to fill a run of memory, once each."""
        left = [(s, n) for s, n in zip(self.strides, self.shape, strict=True) if n != 1]
        reach = ONE
        while left:
            found = next((pair for pair in left if pair[0] == reach), None)
            if found is None:
                return self.numel == 0
            left.remove(found)
            reach = reach * found[1]
        return True

    @cached_property
    def may_overlap(self) -> bool:
        """Whether two indices may name one element, as in an expanded tensor."""
        reach = 1
        pairs = zip(self.strides, self.shape, strict=True)
        for stride, extent in sorted((s.hint, n.hint) for s, n in pairs):
            if extent > 1:
                if stride < reach:
                    return self.numel != 0
                reach += stride * (extent - 1)
        return False

    @cached_property
    def sizes(self) -> frozenset[Symbol]:
        """The sizes that the layout, and that of the root, depend on."""
        own = frozenset().union(*[x.symbols for x in (*self.shape, *self.strides, self.offset)])
        return own if self.base is None else own | self.base.sizes

    def address(self, index: Sequence[Index]) -> Index:
        """The position of an element, counted in elements from the start of the root's memory."""
        return dot(index, self.strides, self.offset)

    def view(
        self,
        name: str,
        shape: Sequence[Index | int],
        strides: Sequence[Index | int],
        offset: Index = ZERO,
        dtype: DType | None = None,
    ) -> Buffer:
        """Another array in the same memory; `offset` counts from the start of that memory."""
        layout = as_indices(shape), as_indices(strides)
        return Buffer(name, dtype or self.dtype, *layout, self.role, offset, self.root, self.device)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"
