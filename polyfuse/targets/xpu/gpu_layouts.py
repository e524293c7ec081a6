"""The space of one nest's layouts on a GPU. `costs.py` ranks them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from polyfuse.sdk import Axis, Load, Loop, access, collapse_rows, collapse_stages
from polyfuse.sdk.gpu import power_above, typical
from polyfuse.targets.xpu.layout import (
    SCALARS,
    Layout,
    Space,
    Vectors,
    for_tiles,
    row_bytes,
    tile_bytes,
    with_last_axes,
)
from polyfuse.targets.xpu.limits import Limits

USUAL_GROUP = 256
_COALESCED, _CLUSTER = 32, 16  # work-items
_SHORT_STAGE = 256
_TILE_ELEMENTS, _TILE_SIDE = 4096, 64


def forms(nest: Loop) -> Iterator[Loop]:
    """Flat axes waste no lanes, but cost divisions."""
    if (axis := access.column_axis(nest)) is not None:
        nest = with_last_axes(nest, axis)
    yield nest
    if not nest.stages and len(nest.axes) > 1:
        yield collapse_rows(nest)
    elif (flat := collapse_stages(nest, nest.stages)) is not nest:
        yield flat


def layouts(nest: Loop, groups: Sequence[int]) -> Iterator[Layout]:
    """With work-groups of these sizes, of which the first is the usual one."""
    widest = 16 if any(_is_narrow_load(x) for x in nest.accesses) else 8
    if not nest.stages:
        for vectors in _vectors(nest.axes, groups[0], widest):
            yield Layout(groups[0], rows=vectors)
        return
    longest = max(nest.stages, key=lambda stage: stage.extent.hint)
    length, across = typical(longest.extent), access.is_column_reduction(nest)
    for size in (1 << n for n in range(min(power_above(length), max(groups)).bit_length())):
        if not across and size < _CLUSTER and length > _SHORT_STAGE:
            continue
        sizes = [group for group in groups if group >= size]
        for group in sizes if across and size > 1 else sizes[:1]:
            plain = Layout(group // size, size, across and size > 1)
            if across or length <= _SHORT_STAGE:
                for vectors in _vectors(nest.axes, plain.teams, 8):
                    yield from _held_or_not(replace(plain, rows=vectors), nest)
            offered = _vectors(longest.axes, size, widest)
            for stages in {
                tuple([_fitted(x, s, longest) for s in nest.stages]): 0 for x in offered
            }:
                yield from _held_or_not(replace(plain, stages=stages), nest)


def tiles(nest: Loop, limits: Limits, group: int) -> Iterator[tuple[Loop, Layout]]:
    """Layouts that pass transposed loads through local memory."""
    if (tiled := for_tiles(nest)) is None:
        return
    slow, fast = (typical(axis.extent) for axis in tiled.axes[-2:])
    for elements in _TILE_ELEMENTS, _TILE_ELEMENTS // 2, _TILE_ELEMENTS // 4:
        tall = _side(slow, max(_TILE_SIDE, elements // fast))
        tile = tall, _side(fast, elements // tall)
        if tile_bytes(tiled, tile) <= limits.row_bytes:
            choices = [(Vectors(8), _outer(4, -2, n), _outer(8, -2, n)) for n in tile]
            for fetched in choices[0]:
                for computed in choices[1]:
                    yield tiled, Layout(group, rows=computed, stages=[fetched], tile=tile)


def plainest(nest: Loop, limits: Limits) -> Layout:
    """No vectors, and teams that are large enough to have room for their local arrays."""
    group = min(USUAL_GROUP, limits.largest_group)
    size = power_above(max((stage.extent.hint for stage in nest.stages), default=1) // 4)
    size = max(size, power_above(group * row_bytes(nest) / limits.row_bytes))
    return Layout(group // min(size, group), min(size, group))


def _is_narrow_load(touch: object) -> bool:
    return isinstance(touch, Load) and touch.dtype.itemsize == 1


def _side(extent: int, wanted: int) -> int:
    """Of equal tiles, in whole vectors unless one tile covers the axis."""
    count = max(round(extent / wanted), 1)
    return extent if count == 1 else math.ceil(extent / count / 8) * 8


def _vectors(axes: Sequence[Axis], side_by_side: int, widest: int) -> Iterator[Vectors]:
    """For a loop that so many neighbouring work-items share."""
    yield SCALARS
    for width in (n for n in (2, 4, 8, 16) if axes and n <= widest):
        last = typical(axes[-1].extent)
        if width < 2 * last:
            yield Vectors(width)
        if width > 8:
            continue
        if 1 < side_by_side and side_by_side * width < 2 * last:
            yield Vectors(width, spacing=side_by_side)
        # Along an outer axis, the lanes share all the index arithmetic of the inner ones.
        for along in sorted({-len(axes), -2}) if len(axes) > 1 and width > 2 else ():
            inner = math.prod(typical(axis.extent) for axis in axes[along + 1 :])
            vectors = _outer(width, along, inner, min(side_by_side, _COALESCED))
            if Space(tuple(axes), vectors).block < 2 * typical(axes[along].extent):
                yield vectors


def _outer(width: int, along: int, inner: int, coalesced: int = _COALESCED) -> Vectors:
    return Vectors(width, along, power_above(coalesced / inner))


def _fitted(vectors: Vectors, stage: Loop, longest: Loop) -> Vectors:
    """The longest stage's vectors for another stage. A scan's lanes must be neighbours."""
    if stage.kind == "scan":
        return Vectors(vectors.width)
    return vectors if stage.axes == longest.axes else SCALARS


def _held_or_not(layout: Layout, nest: Loop) -> Iterator[Layout]:
    held = replace(layout, held=True)
    steps = [held.held_steps(space) for space in held.spaces(nest).values()]
    if any(steps):
        yield held
    if any(count != 1 for count in steps):
        yield layout
