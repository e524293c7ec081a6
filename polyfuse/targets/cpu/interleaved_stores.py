"""Interleave several strided stores into whole vector stores."""

from __future__ import annotations

from collections.abc import Iterator

from polyfuse.sdk import Loop, Store
from polyfuse.targets.cpu.lanes import Lanes, Pattern


def find_interleaved(loop: Loop, lanes: Lanes) -> dict[Store, list[Store]]:
    """For each store that is interleaved, the group to write in its place: none until the last."""
    found: dict[Store, list[Store]] = {}
    for group in _groups(loop, lanes):
        found |= {store: [] for store in group} | {max(group, key=loop.body.index): group}
    return found


def _groups(loop: Loop, lanes: Lanes) -> Iterator[list[Store]]:
    """Each group of stores that fills a range, in address order. All may be delayed to the last."""
    stores = [touch for touch in loop.body if isinstance(touch, Store)]
    for buffer in dict.fromkeys(store.buffer for store in stores):
        touches = [touch for touch in loop.accesses if touch.buffer is buffer]
        own = [store for store in stores if store.buffer is buffer]
        if lanes.axis is None or len(own) < 2 or touches[-len(own) :] != own:
            continue
        own.sort(key=lambda store: store.address.constant)
        offsets = [(store.address - own[0].address).static for store in own]
        if None in offsets or len({*offsets}) < len(own) or any(x.mode != "set" for x in own):
            continue
        stride = lanes.stride(own[0].address)
        length = 0 if stride is None else stride.static or 0
        for first in range(0, len(own), length) if length > 1 else ():
            group = own[first : first + length]
            if len(group) == length and all(
                store.mask is None
                and lanes.pattern(store) is Pattern.SHUFFLED
                and store.address - group[0].address == number
                for number, store in enumerate(group)
            ):
                yield group
