"""When each buffer takes up memory, and the most that is taken at once, at the typical sizes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from polyfuse.core.ir.buffer import Buffer, Role


class UsesBuffers(Protocol):
    @property
    def buffers(self) -> Sequence[Buffer]: ...


def bytes_of(root: Buffer) -> int:
    return root.span.hint * root.dtype.itemsize


@dataclass(frozen=True)
class Peak:
    """`alive` are the roots in memory during the step at `position`."""

    position: int
    alive: tuple[Buffer, ...]

    @property
    def bytes(self) -> int:
        return sum(map(bytes_of, self.alive))


def peak_of(
    steps: Sequence[UsesBuffers],
    returned: Collection[Buffer],
    released: Collection[Buffer] = (),
    left_out: Collection[Buffer] = (),
) -> Peak:
    """A buffer lives from its first use to its last. Inputs count only if they are `released`."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for root in (buffer.root for buffer in step.buffers):
            if (root.role is not Role.INPUT or root in released) and root not in left_out:
                first = 0 if root in released else spans.get(root, (number,))[0]
                spans[root] = first, len(steps) - 1 if root in returned else number
    changes = [0] * (len(steps) + 1)
    for root, (first, last) in spans.items():
        changes[first] += bytes_of(root)
        changes[last + 1] -= bytes_of(root)
    levels = list(itertools.accumulate(changes))
    at = levels.index(max(levels))
    return Peak(at, tuple(root for root, (first, last) in spans.items() if first <= at <= last))
