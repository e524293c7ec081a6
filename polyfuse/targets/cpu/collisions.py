"""Find the axes along which a scatter's stores never collide, and the sums to privatise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polyfuse.sdk import (
    Axis,
    Buffer,
    Index,
    Load,
    Loop,
    Store,
    is_sum_across_rows,
    nonnegative,
)

# A thread's private sums cover the whole buffer, so that must not be much larger than a row.
_SUMS_SLACK = 16


def ordered_stores(accesses: Iterable[Load | Store]) -> list[Store]:
    """The stores that may collide, and then take effect in row-major order."""
    return [a for a in accesses if isinstance(a, Store) and a.mode not in ("set", "any")]


def is_disjoint(axis: Axis, accesses: Sequence[Load | Store]) -> bool:
    """Whether different steps of `axis` are proved never to meet at an ordered store."""
    buffers = {store.buffer for store in ordered_stores(accesses)}
    return all(_tells(axis, [a.address for a in accesses if a.buffer is b]) for b in buffers)


def _tells(axis: Axis, addresses: list[Index]) -> bool:
    """Whether equal addresses imply equal values of the axis: one formula recovers it from each."""
    first = addresses[0]
    stride = first.stride(axis)
    if stride is None or stride == 0 or not nonnegative(stride):
        return False
    # A common offset does not affect collisions.
    offset = first.substitute({s: Index((), 0) for s in first.symbols if s.varies})
    others = [first.split(atom)[0] for atom in first.atoms() if atom.varies and atom is not axis]
    periods = [p for p in (stride * axis.extent, *others) if not p.varies and nonnegative(p)]
    return any(
        all((address - offset) % period // stride == axis.index for address in addresses)
        for period in periods
    )


def summed_across_rows(nest: Loop) -> list[Buffer]:
    """The buffers that every row only adds to, at the same places: each thread keeps its own."""
    if not nest.stages:
        return []
    longest = max(stage.extent.hint for stage in nest.stages)
    buffers = dict.fromkeys(store.buffer for store in ordered_stores(nest.accesses))
    return [
        buffer
        for buffer in buffers
        if all(is_sum_across_rows(touch, nest) for touch in nest.accesses if touch.buffer is buffer)
        and buffer.span.hint <= _SUMS_SLACK * max(longest, 1024)
    ]
