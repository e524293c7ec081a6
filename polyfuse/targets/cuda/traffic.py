"""How Triton spreads a tile over threads, and what an access then asks of the memory system.

Blocks are arrays with an entry for each tiling that is being considered, and so are the results.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from polyfuse.sdk import (
    Axis,
    Compound,
    Index,
    IndexTest,
    Indirect,
    Load,
    Loop,
    Op,
    Store,
    Value,
    access,
)
from polyfuse.sdk.gpu import LINE, Array, Footprint, strides_of, typical
from polyfuse.targets.cuda.geometry import WARP, Tiling

_ROUND = 16  # The most that a symbolic size is known to be a multiple of.
_LONGEST_ROW = 16


@dataclass(frozen=True)
class Tilings:
    """As `Tiling` and its number of warps, but with an entry in each array for each of many."""

    blocks: Mapping[Axis, Array]
    warps: Array
    unroll: Array
    programs: Array | None = None

    @staticmethod
    def of(nest: Loop, tiling: Tiling, warps: int) -> Tilings:
        loops = zip((nest, *nest.stages), (tiling.rows, *tiling.stages), strict=True)
        blocks = {a: float(n) for loop, own in loops for a, n in zip(loop.axes, own, strict=True)}
        return Tilings(blocks, float(warps), float(tiling.unroll), tiling.programs)

    def trips(self, axes: Sequence[Axis]) -> Array:
        return math.prod(np.ceil(typical(axis.extent) / self.blocks[axis]) for axis in axes)


@dataclass(frozen=True)
class Layout:
    """Along each axis: the elements that a thread has, and how many lanes and warps share them.

    A thread's elements along `fastest` come in runs of `run`.
    """

    fastest: Axis | None
    run: Array
    each: Mapping[Axis, Array]
    lanes: Mapping[Axis, Array]
    warps: Mapping[Axis, Array]

    @staticmethod
    def of(
        order: Sequence[Axis], blocks: Mapping[Axis, Array], warps: Array, vector: int
    ) -> Layout:
        """Lanes fill the first axis of `order` and then the next, and then so do warps."""
        each, lanes, groups = {}, {}, {}
        size = math.prod(blocks[axis] for axis in order)
        run = (
            np.clip(size / (warps * WARP), 1, np.minimum(vector, blocks[order[0]])) if order else 1
        )
        free_lanes: Array = WARP
        for axis in order:
            runs = blocks[axis] / run if axis is order[0] else blocks[axis]
            lanes[axis] = np.minimum(runs, free_lanes)
            groups[axis] = np.minimum(runs / lanes[axis], warps)
            free_lanes, warps = free_lanes / lanes[axis], warps / groups[axis]
            each[axis] = blocks[axis] / (lanes[axis] * groups[axis])
        return Layout(order[0] if order else None, run, each, lanes, groups)

    def elements(self, axes: frozenset[Axis]) -> Array:
        """How many a thread has of a value that varies along these axes."""
        return math.prod(each for axis, each in self.each.items() if axis in axes)


@dataclass(frozen=True)
class Pattern(Footprint):
    """What matters of an access. A thread may take `vector` elements at once along `contiguous`."""

    contiguous: Axis | None
    vector: int

    @staticmethod
    def of(touch: Load | Store, axes: Sequence[Axis], alignment: int, longest: int) -> Pattern:
        """`alignment` is the buffer's, and no vector has more than `longest` elements."""
        itemsize, along = touch.buffer.dtype.itemsize, access.contiguous_axis(touch, axes)
        moving = strides_of(touch, axes)
        if along is None:
            return Pattern(moving, itemsize, itemsize, None, 1)
        start = _granule(touch.address, along)
        vector = math.gcd(start, _mask_granule(touch.mask, along), longest)
        vector = math.gcd(vector, max(min(alignment, _ROUND) // itemsize, 1))
        if len(axes) > 1:  # A long run's ragged end is left to the last program.
            vector = math.gcd(vector, _granule(along.extent, along))
        if access.step(touch.address, along) < 0:  # type: ignore[operator]
            vector = 1
        return Pattern(moving, itemsize, math.gcd(start * itemsize, LINE), along, vector)


def _granule(index: Index, axis: Axis) -> int:
    """The longest aligned runs of the axis over which Triton sees the index step evenly.

    It is 0 for runs of any length.
    """
    found = index.constant
    for monomial, factor in index.terms:
        own = [atom for atom in monomial if axis in atom.symbols or isinstance(atom, Indirect)]
        if own == [axis]:
            continue
        for atom in monomial:
            if isinstance(atom, Compound) and axis in atom.symbols:
                divides = atom.op in ("//", "%")
                sides = _granule(atom.left, axis), _granule(atom.right, axis)
                found = math.gcd(found, *sides) if divides else 1
                factor *= atom.op == "//"
            elif not atom.varies:
                known = math.gcd(atom.index.hint, _ROUND)
                factor *= known if 2 * known >= _ROUND else 1
        found = math.gcd(found, factor)
    return found


def _mask_granule(mask: Value | None, axis: Axis) -> int:
    if isinstance(mask, Op):
        parts = mask.args if mask.dtype.is_bool else ()
        return math.gcd(*(_mask_granule(x, axis) for x in parts))
    if isinstance(mask, IndexTest) and axis in mask.index.symbols:
        return _granule(mask.index + ((access.step(mask.index, axis) or 0) < 0), axis)
    return int(isinstance(mask, Load) and axis in mask.address.symbols)


def side_by_side(stores: Sequence[Store]) -> list[list[Store]]:
    """The stores in groups, of which any with several fills a short row. Those go as one tile."""
    groups: dict[object, list[Store]] = {}
    for store in stores:
        is_plain = store.mode == "set" and store.mask is None
        start = store.address - store.address.constant
        groups.setdefault((store.buffer, start) if is_plain else store, []).append(store)
    rows = [row for group in groups.values() for row in _rows(group)]
    places = {store: row for row in rows for store in row}
    in_order = {places.get(store, [store])[0]: places.get(store, [store]) for store in stores}
    return list(in_order.values())


def _rows(stores: list[Store]) -> list[list[Store]]:
    """Of stores whose addresses differ by constants, the runs that are as long as a step."""
    stores, address = sorted(stores, key=lambda x: x.address.constant), stores[0].address
    steps = (access.step(address, x) for x in address.symbols if type(x) is Axis)
    length = min((step for step in steps if step), key=abs, default=0)
    if not 1 < length <= _LONGEST_ROW or len(stores) % length:
        return []
    rows = [stores[at : at + length] for at in range(0, len(stores), length)]
    offsets = ([x.address.constant - row[0].address.constant for x in row] for row in rows)
    return rows if all(own == [*range(length)] for own in offsets) else []
