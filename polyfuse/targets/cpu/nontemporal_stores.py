"""Choose the stores that are non-temporal: those that fill whole cache lines of a large output."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    Buffer,
    Index,
    Loop,
    Reduce,
    Role,
    Scan,
    Size,
    Store,
    access,
    as_index,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.lanes import CACHE_LINE, Pattern
from polyfuse.targets.cpu.plan import Plan


@dataclass(frozen=True)
class NontemporalStores:
    """`leads` has, for each loop whose rows are unaligned, the store to align its vectors for."""

    stores: frozenset[Store]
    leads: dict[Loop, Store]


def typical_bytes(buffer: Buffer) -> int:
    return buffer.span.hint * buffer.dtype.itemsize


def choose_nontemporal(plan: Plan) -> NontemporalStores:
    stores, leads = set(), {}
    for loop in (plan.nest, *plan.nest.stages):
        if (axis := plan.lanes(loop).axis) is None:
            continue
        large = [
            s
            for s in loop.body
            if isinstance(s, Store) and _may_be_nontemporal(s, loop, axis, plan)
        ]
        aligned = [s for s in large if _is_whole_lines(row_start(s, axis), s)]
        if (
            large
            and not aligned
            and _may_shift(loop, axis, plan)
            and _is_long(large[0], loop, plan)
        ):
            lead = leads[loop] = large[0]
            alike = (s for s in large if s.buffer.dtype.itemsize == lead.buffer.dtype.itemsize)
            aligned = [s for s in alike if _is_whole_lines(s.address - lead.address, s)]
        stores.update(aligned)
    return NontemporalStores(frozenset(stores), leads)


def row_start(store: Store, axis: Axis) -> Index:
    return store.address.substitute({axis: as_index(0)})


def _may_be_nontemporal(store: Store, loop: Loop, axis: Axis, plan: Plan) -> bool:
    buffer = store.buffer
    if buffer.role is Role.LOCAL or typical_bytes(buffer) <= tuning.NONTEMPORAL_ABOVE_BYTES:
        return False
    touches = [touch for touch in plan.nest.accesses if touch.buffer is buffer]
    if not all(
        isinstance(touch, Store)
        and touch.mode == "set"
        and touch in loop.body
        and plan.lanes(loop).pattern(touch) is Pattern.CONTIGUOUS
        for touch in touches
    ):
        return False
    # Parts of a concatenation should not share lines.
    return len(touches) == 1 or _is_long(store, loop, plan) or _is_whole_lines(axis.extent, store)


def _is_long(store: Store, loop: Loop, plan: Plan) -> bool:
    """Whether a row is long enough to outweigh its ends, where a line gets both kinds of store."""
    lanes, size = plan.lanes(loop), store.buffer.dtype.itemsize
    shortest = tuning.ODD_ROW_BYTES * (1 if lanes.count * size >= CACHE_LINE else 4)
    return lanes.axis is not None and lanes.axis.extent.hint * size >= shortest


def _is_whole_lines(elements: Index, store: Store) -> bool:
    """For typical sizes. A non-temporal store to a part of a line is slow, but correct."""
    hints = {s: as_index(s.hint) for s in elements.symbols if isinstance(s, Size)}
    size = store.buffer.dtype.itemsize
    return access.divisor(elements.substitute(hints)) * size % CACHE_LINE == 0


def _may_shift(loop: Loop, axis: Axis, plan: Plan) -> bool:
    """Whether the vectors may start anywhere. A result's bits must not depend on an address."""
    if axis not in loop.axes or loop.stages or plan.across is not None or plan.short_rows:
        return False
    return not any(isinstance(statement, (Reduce, Scan)) for statement in loop.body)
