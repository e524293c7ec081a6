"""The data that a schedule hands to the emitter, and that the emitter hands to a launcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.sdk import Index, Load, Loop, Op, as_index, ceil_divide, product
from polyfuse.sdk.gpu import power_below
from polyfuse.targets.cuda.gpus import Gpu

WARP = 32
SMALLEST_DOT = 16  # of any side of `tl.dot`
OPERAND_BYTES = 96 << 10  # of shared memory, the most that a default schedule gives to `tl.dot`


def largest_tile(nest: Loop, gpu: Gpu) -> int:
    """In elements. To transpose a tile, Triton passes all of it through shared memory."""
    values = (s for s in nest.statements() if isinstance(s, (Load, Op)))
    return power_below(gpu.shared_bytes // max([4, *(x.dtype.itemsize for x in values)]))


@dataclass(frozen=True)
class Tiling:
    """How many steps of each axis of a nest one Triton program holds at once: powers of two.

    An axis with a block of 1 is a scalar, and any other is a dimension of the tile. A stage that
    is longer than its blocks is a loop. If `unroll` is 0 it is written out instead, so that later
    stages find its values in registers. If `programs` is set, that many share the tiles of rows,
    and an "add" into one of the buffers `sums` is kept in registers, then stored in the
    program's own row of that buffer.
    """

    rows: Sequence[int]
    stages: Sequence[Sequence[int]] = ()
    unroll: int = 1
    programs: int | None = None
    sums: Sequence[str] = ()

    def tiles(self, nest: Loop) -> Index:
        pairs = zip(nest.axes, self.rows, strict=True)
        return product(ceil_divide(axis.extent, block) for axis, block in pairs)

    def grid(self, nest: Loop) -> Index:
        return self.tiles(nest) if self.programs is None else as_index(self.programs)


def program_counter(facts: Mapping[str, Any]) -> Callable[..., int]:
    """The function from a launch's arguments to the number of programs that it starts."""
    names = ", ".join(f"a{at}" for at in range(len(facts["types"])))
    scope = {"__builtins__": {"min": min, "max": max}}
    counter: Callable[..., int] = eval(f"lambda {names}: {facts['grid']}", scope)
    return counter
