"""Short rows that are adjacent in memory, such as a few class scores or a block of a quantiser.

With a row in each lane, a vector's worth of them is one run of memory. Transposing that run turns
each strided access into a plain one, and leaves nothing to be done across the lanes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from polyfuse.sdk import Buffer, Index, Indirect, Load, Loop, Role, Store, as_index
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.lanes import Lanes


@dataclass(frozen=True, eq=False)
class ShortRows:
    """Rows of `length` elements from `start` on, and the column that each access touches."""

    buffer: Buffer
    start: Index
    length: int
    columns: Mapping[Load | Store, Index]

    def has(self, kind: type[Load | Store]) -> bool:
        return any(isinstance(touch, kind) for touch in self.columns)

    def cycles(self, lanes: int) -> float:
        """The cost of transposing one vector of rows, in and out."""
        squares = -(-self.length // lanes) * (self.has(Load) + self.has(Store))
        return squares * lanes * math.log2(lanes)


def find_short_rows(nest: Loop, lanes: Lanes) -> Iterator[ShortRows]:
    """The buffers whose every row is loaded whole, stored whole, or both."""
    lengths = [stage.extent.static for stage in nest.stages]
    if not all(length and length <= tuning.LONGEST_SHORT_ROW for length in lengths):
        return
    touches: dict[Buffer, list[tuple[Load | Store, Loop | None]]] = defaultdict(list)
    for stage in (None, *nest.stages):
        for statement in (stage or nest).body:
            if isinstance(statement, (Load, Store)) and statement.buffer.role is not Role.LOCAL:
                touches[statement.buffer].append((statement, stage))
    for own in touches.values():
        if all(_is_plainly_strided(touch, lanes) for touch, _ in own):
            yield from filter(None, [_as_short_rows(own, lanes)])


def _is_plainly_strided(touch: Load | Store, lanes: Lanes) -> bool:
    return (
        touch.mask is None
        and (isinstance(touch, Load) or touch.mode == "set")
        and not any(isinstance(symbol, Indirect) for symbol in touch.address.symbols)
        and lanes.pattern(touch).has_long_stride
    )


def _as_short_rows(
    touches: list[tuple[Load | Store, Loop | None]], lanes: Lanes
) -> ShortRows | None:
    starts: dict[Load | Store, Index] = {}
    reached: dict[type, set[int]] = defaultdict(set)
    for touch, stage in touches:
        offsets, axes = {touch.address.constant}, stage.axes if stage else ()
        for axis in axes:
            stride = touch.address.stride(axis)
            if stride is None or stride.static is None:
                return None
            offsets = {at + n * stride.static for at in offsets for n in range(axis.extent.hint)}
        start = touch.address.substitute(dict.fromkeys(axes, as_index(0)))
        starts[touch] = start - start.constant
        reached[type(touch)] |= offsets
    first = min(map(min, reached.values()))
    start, *others = {start + first for start in starts.values()}
    stride = lanes.stride(start)
    length = None if stride is None else stride.static
    if others or length is None or not 0 < length <= tuning.LONGEST_SHORT_ROW:
        return None
    if any(offsets != set(range(first, first + length)) for offsets in reached.values()):
        return None
    columns = {touch: touch.address - start for touch in starts}
    return ShortRows(touches[0][0].buffer, start, length, columns)
