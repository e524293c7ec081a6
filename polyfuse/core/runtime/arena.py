"""Plan where temporaries live."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import ZERO, Index, Size, ceil_divide, nonnegative
from polyfuse.core.ir.lifetimes import bytes_of, peak_of
from polyfuse.core.ir.program import Call
from polyfuse.core.runtime.executable import Arena, KernelCall

# The alignment that GPU libraries want of their operands, and a multiple of every cache line.
_ALIGNMENT = 256
_SLOTS_TRIED = 64
_LARGE_BYTES, _SLACK_BYTES = 1 << 17, 1 << 20


@dataclass
class _Slot:
    size: Index
    tenants: list[Buffer] = field(default_factory=list)


def last_uses(steps: Sequence[KernelCall | Call]) -> dict[Buffer, int]:
    """The last step that touches each root, in the order of their first uses."""
    return {buffer.root: number for number, step in enumerate(steps) for buffer in step.buffers}


def plan_arena(
    steps: Sequence[KernelCall | Call],
    returned: Collection[Buffer],
    known: Collection[Size],
    trains: bool,
) -> Arena:
    """Give each temporary a slot that no other needs while it lives.

    Left out, to be allocated alone: what is returned, what a call might keep hold of, and what has
    a size that is not `known` when the program starts. An arena adds its whole size to the peak of
    those. So the largest temporaries are left out too, until it adds little; and if the program
    `trains`, all that is large, since saved activations come or go step by step.
    """
    least = peak_of(steps, returned).bytes
    limit = _LARGE_BYTES if trains else max(least + 1, _LARGE_BYTES)
    while True:
        arena = _planned(steps, returned, known, limit)
        peak = arena.size.hint + peak_of(steps, returned, left_out=arena.offsets).bytes
        if peak <= least + _SLACK_BYTES or limit <= _LARGE_BYTES:
            return arena
        limit = max(max(map(bytes_of, arena.offsets)) * 2 // 3, _LARGE_BYTES)


def _planned(
    steps: Sequence[KernelCall | Call],
    returned: Collection[Buffer],
    known: Collection[Size],
    limit: int,
) -> Arena:
    """An arena for the temporaries of less than `limit` bytes."""
    held = {b.root for s in steps if isinstance(s, Call) and s.may_keep_operands for b in s.buffers}
    ends = last_uses(steps)
    slots: list[_Slot] = []
    free: list[_Slot] = []
    homes: dict[Buffer, _Slot] = {}
    for number, step in enumerate(steps):
        roots = list(dict.fromkeys(buffer.root for buffer in step.buffers))
        for root in roots:
            if root.role is not Role.TEMPORARY or root in homes or root in held:
                continue
            if root in returned or not root.span.symbols <= set(known):
                continue
            need = root.span * root.dtype.itemsize
            if need.hint >= limit:
                continue
            slot = _take(free, need)
            if slot is None:
                slots.append(slot := _Slot(need))
            slot.tenants.append(root)
            homes[root] = slot
        free += [homes[root] for root in roots if root in homes and ends[root] == number]
    size, offsets = ZERO, {}
    for slot in slots:
        offsets.update(dict.fromkeys(slot.tenants, size))
        size = size + ceil_divide(slot.size, _ALIGNMENT) * _ALIGNMENT
    return Arena(size, offsets)


def _take(free: list[_Slot], need: Index) -> _Slot | None:
    """The free slot nearest in size, grown if it must be; among equals, the most recently used."""
    best: tuple[float, int] | None = None
    for position in range(max(len(free) - _SLOTS_TRIED, 0), len(free)):
        size = free[position].size
        if nonnegative(size - need) or nonnegative(need - size):
            have, want = max(size.hint, 1), max(need.hint, 1)
            # A small buffer in a large slot would deny it to the next large buffer.
            misfit = have / want if have >= want else 1 + want / have
            if have <= 8 * want and (best is None or misfit <= best[0]):
                best = misfit, position
    if best is None:
        return None
    slot = free.pop(best[1])
    if not nonnegative(slot.size - need):
        slot.size = need
    return slot
