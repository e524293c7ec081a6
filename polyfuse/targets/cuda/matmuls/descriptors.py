"""Operands that the tensor memory accelerator (TMA) of sm_90 can copy, as blocks of a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from polyfuse.sdk import Buffer, Index, Indirect, Load, Value, access
from polyfuse.targets.cuda.matmuls.form import Side, TiledMatmul
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

_Number = TypeVar("_Number", int, Index)


@dataclass(frozen=True)
class Descriptor:
    """A row-major matrix within a buffer, outside which a copy gives zeros.

    The operand starts at row `first`. Its lines are the rows if it is `along_depth`.
    """

    buffer: Buffer
    offset: int
    shape: tuple[Index, Index]
    stride: int
    first: Index
    along_depth: bool

    def in_order(self, line: _Number, depth: _Number) -> tuple[_Number, _Number]:
        """A place or a size in the operand, as a row and a column of the matrix."""
        return (line, depth) if self.along_depth else (depth, line)

    @staticmethod
    def of(form: TiledMatmul, side: Side, load: Value, step: int) -> Descriptor | None:
        """For a buffer that is aligned, with indices of 32 bits, taken `step` terms at a time."""
        if not isinstance(load, Load) or load.mask is not None or form.bounds is not None:
            return None
        if len(side.axes) != 1 or len(side.depth) != 1:
            return None
        (line,), (depth,), address = side.axes, side.depth, load.address
        along_depth = address.stride(depth) == 1
        outer, inner = (line, depth) if along_depth else (depth, line)
        down, unit = address.stride(outer), VECTOR_BYTES // load.dtype.itemsize
        stride = down.static if down is not None else None
        if address.stride(inner) != 1 or stride is None or stride < inner.extent.interval[1]:
            return None
        offset = address.constant
        rest = address - inner.index - outer.index * stride - offset
        if offset < 0 or offset % unit or stride % unit or access.divisor(rest) % stride:
            return None
        picked = {symbol for symbol in rest.symbols if isinstance(symbol, Indirect)}
        if picked - ({form.group} if side is form.right else set()):
            return None
        if rest == 0:
            rows = outer.extent
        elif along_depth or access.divisor(depth.extent) % step == 0:
            rows = (load.buffer.span - offset - inner.extent) // stride + 1
        else:
            return None  # The next batch would be taken for the end of this one's depth.
        shape = rows, inner.extent
        return Descriptor(load.buffer, offset, shape, stride, rest // stride, along_depth)
