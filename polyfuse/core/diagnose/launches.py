"""Taking apart the arguments of one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir.kernel import Kernel


def numbers_of(kernel: Kernel, given: Sequence[Any]) -> dict[str, Any]:
    """The sizes and the host numbers, by name."""
    names = [size.name for size in kernel.sizes] + [x.name for x in kernel.arguments]
    return dict(zip(names, given[len(kernel.buffers) :], strict=True))


def written_positions(kernel: Kernel) -> list[int]:
    return [n for n, buffer in enumerate(kernel.buffers) if buffer.root in kernel.writes]


def with_own_outputs(kernel: Kernel, given: Sequence[Any]) -> list[Any]:
    """Arguments for a launch that leaves no trace in the given ones."""
    copies = list(given)
    for position in written_positions(kernel):
        copies[position] = given[position].detach().clone()
    return copies
