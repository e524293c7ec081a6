"""Counting what a tile's loads and stores take: instructions, sectors, lines and bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polyfuse.sdk import Axis, Buffer, Indirect, Load, Loop, Role, Statement, Store, access, indices
from polyfuse.sdk.gpu import LINE, SECTOR, Array, share_of, typical
from polyfuse.targets.cuda.geometry import WARP
from polyfuse.targets.cuda.traffic import Layout, Pattern, Tilings, side_by_side

# What a tile touches beyond the bytes that it uses.
CUTS = "cut lines of loads", "cut lines of stores", "cut sectors of loads", "cut sectors of stores"
_UNITS = {"sectors": SECTOR, "lines": LINE}


def axes_inside(nest: Loop, loop: Loop) -> tuple[Axis, ...]:
    """Those that are in scope in `loop`, which is the nest or one of its stages."""
    return loop.axes if loop is nest else nest.axes + loop.axes


@dataclass(frozen=True)
class _Use:
    """A load, or a store of `width` elements side by side, and all the others that are like it."""

    buffer: Buffer
    mode: str
    pattern: Pattern
    is_scattered: bool
    width: int
    share: float

    @property
    def whole(self) -> Pattern:
        """The pattern, with the elements that are side by side as one."""
        return replace(self.pattern, itemsize=self.pattern.itemsize * self.width)

    def walk(self, axes: Sequence[Axis]) -> tuple[Buffer, object]:
        """Equal for accesses, even of different stages, that move alike along these axes."""
        return self.buffer, tuple(stride for axis, stride in self.pattern.strides if axis in axes)


class AccessCounter:
    """Give it a nest's loops in order. It adds to the `totals` and the `registers` of a tile.

    `bytes` are those of the whole nest, by their buffer and by whether they are loaded.
    """

    def __init__(
        self,
        nest: Loop,
        tilings: Tilings,
        alignment: int,
        vector: int,
        totals: dict[str, Array],
        registers: dict[str, Array],
    ) -> None:
        self._nest, self._tilings, self._totals, self._registers = nest, tilings, totals, registers
        self.bytes: dict[tuple[Buffer, bool], float] = {}
        self.transposes: Array = False
        self._layouts: dict[tuple[tuple[Axis, ...], int], Layout] = {}
        self._fastest = access.dominant_axis(nest)
        self._earlier: set[tuple[Buffer, object]] = set()
        self._patterns = {
            x: Pattern.of(x, axes_inside(nest, loop), alignment, vector)
            for loop in (nest, *nest.stages)
            for x in loop.body
            if isinstance(x, (Load, Store)) and x.buffer.role is not Role.LOCAL
        }

    @property
    def loaded_bytes(self) -> float:
        return sum(size for (_, is_load), size in self.bytes.items() if is_load)

    def _layout(self, axes: Sequence[Axis], first: Axis | None, vector: int) -> Layout:
        """After the contiguous axis, if there is one, Triton takes the outermost first."""
        order = tuple(sorted(axes, key=lambda axis: axis is not first))
        if (key := (order, vector)) not in self._layouts:
            self._layouts[key] = Layout.of(order, self._tilings.blocks, self._tilings.warps, vector)
        return self._layouts[key]

    def main_layout(self, loop: Loop) -> Layout:
        """That of the values. A row's own are laid out as its longest stage has them."""
        if loop is self._nest and loop.stages:
            loop = max(loop.stages, key=lambda stage: stage.extent.hint)
        own = [self._patterns[x] for x in loop.body if x in self._patterns]
        along = [x.contiguous for x in own if x.contiguous is not None]
        first = self._fastest if self._fastest in along else along[-1] if along else None
        vector = max((x.vector for x in own if x.contiguous is first), default=1)
        return self._layout(axes_inside(self._nest, loop), first, vector)

    def _uses(self, loop: Loop) -> Counter[_Use]:
        own = [x for x in loop.body if isinstance(x, (Load, Store)) and x in self._patterns]
        stores = [x for x in own if isinstance(x, Store) and not self._is_not_written(x)]
        rows: list[Sequence[Load | Store]] = [[x] for x in own if isinstance(x, Load)]
        rows += side_by_side(stores)
        return Counter(self._use(row[0], len(row)) for row in rows)

    def _use(self, x: Load | Store, width: int) -> _Use:
        mode, share = getattr(x, "mode", "load"), share_of(x.mask)
        return _Use(x.buffer, mode, self._patterns[x], _is_scattered(x), width, share)

    def count(self, loop: Loop, main: Layout, is_held: Array, counts: dict[str, Array]) -> Array:
        """Add those of one trip to `counts`, and give the registers that its loads fill."""
        uses = self._uses(loop)
        loaded: Array = 0.0
        sizes = ((x, size) for (x, is_load), size in self.bytes.items() if is_load)
        read = {x for x, size in sizes if size >= x.span.hint * x.dtype.itemsize}  # all of each
        for use, number in uses.items():
            pattern, is_load = use.pattern, use.mode == "load"
            is_again = is_load and (
                use.walk(self._nest.axes) in self._earlier or use.buffer in read
            )
            is_shared = is_load and use.walk(axes_inside(self._nest, loop)) in self._earlier
            # Where a stage is held, the next one shares its loads.
            times = number * np.logical_not(is_held) if is_shared else number
            for layout, share in self._layouts_of(use, loop, main):
                is_along = pattern.contiguous is layout.fastest
                run = np.minimum(layout.run, pattern.vector) if is_along else 1
                requests = share * times * layout.elements(pattern.axes) / run
                counts["accesses"] += requests * use.width
                counts["indexing"] += requests * 3 * use.is_scattered
                counts["shuffles"] += requests * use.width * (use.width.bit_count() > 1)
                if layout is not main:
                    self._count_conversion(pattern, layout, main, share * times, counts)
                self._count_traffic(use, layout, run, requests * use.share, counts)
                loaded += is_load * requests * np.maximum(run * pattern.itemsize / 4, 1)
            self._count_bytes(use, number)
            self._count_tile_traffic(use, loop, use.share * (times > 0), is_again)
            if is_shared:
                elements = main.elements(pattern.axes) * self._tilings.trips(loop.axes)
                self._registers["shared"] += is_held * number * elements
        self._earlier.update(
            x.walk(y) for x in uses for y in (self._nest.axes, axes_inside(self._nest, loop))
        )
        return loaded

    def _layouts_of(self, use: _Use, loop: Loop, main: Layout) -> list[tuple[Layout, Array]]:
        """The layouts of an access, each with whether a tiling has it.

        An access has a layout of its own, unless it loads fewer elements than there are threads.
        """
        pattern, tilings = use.pattern, self._tilings
        axes = [axis for axis in axes_inside(self._nest, loop) if axis in pattern.axes]
        is_like = pattern.contiguous is main.fastest and len(axes) == len(main.each)
        if not axes or (is_like and use.mode == "load"):
            return [(main, 1)]
        own = self._layout(axes, pattern.contiguous, pattern.vector)
        size = math.prod(tilings.blocks[axis] for axis in axes)
        is_own = (size >= tilings.warps * WARP) | (use.mode != "load")
        return [(own, is_own), (main, np.logical_not(is_own))]

    def is_summed(self, store: Store) -> bool:
        """Whether it is a sum that stays in registers."""
        return self._tilings.programs is not None and store.mode == "add"

    def _is_not_written(self, store: Store) -> bool:
        """Whether it is such a sum, or notes a fault, which is rare."""
        return self.is_summed(store) or (store.mode == "any" and not store.address.varies)

    def _count_conversion(
        self, pattern: Pattern, layout: Layout, main: Layout, times: Array, counts: dict[str, Array]
    ) -> None:
        """Values change their layout through shared memory."""
        differs = layout.run != main.run if main.fastest in pattern.axes else False
        for x in pattern.axes:
            differs |= (layout.lanes[x] != main.lanes[x]) | (layout.warps[x] != main.warps[x])
        elements = layout.elements(pattern.axes) + main.elements(pattern.axes)
        counts["conversions"] += differs * times * elements
        counts["barriers"] += differs * times
        self.transposes |= differs & (times > 0) & (len(pattern.axes) > 1)

    def _count_traffic(
        self, use: _Use, layout: Layout, run: Array, requests: Array, counts: dict[str, Array]
    ) -> None:
        """What each of a warp's instructions touches. Lanes past the end ask for nothing."""
        pattern, tilings = use.whole, self._tilings
        box = {
            x: layout.lanes[x] * (layout.run if x is layout.fastest else 1) for x in pattern.axes
        }
        real = {x: np.minimum(box[x], typical(x.extent)) for x in box}
        sectors, lines, _ = pattern.touched(real)
        for x in box:
            requests = requests * typical(x.extent) / (tilings.trips([x]) * tilings.blocks[x])
            requests = requests * box[x] / real[x]
        counts["lines"] += requests * lines
        if use.mode != "load":
            is_plain = use.mode in ("set", "any", "last")
            counts["stored sectors" if is_plain else "atomics"] += requests * sectors
            whole = math.prod(real.values()) * pattern.itemsize / SECTOR * run / layout.run
            counts["partial sectors"] += requests * np.maximum(sectors - whole, 0)

    def _count_bytes(self, use: _Use, number: int) -> None:
        """Of the whole nest. Each byte is taken to reach memory once."""
        key, buffer = (use.buffer, use.mode == "load"), use.buffer
        elements = use.share * use.width * math.prod(typical(x.extent) for x in use.pattern.axes)
        elements *= number
        size = self.bytes.get(key, 0) + elements * buffer.dtype.itemsize
        self.bytes[key] = min(size, buffer.span.hint * buffer.dtype.itemsize)

    def _count_tile_traffic(self, use: _Use, loop: Loop, happens: Array, is_again: bool) -> None:
        """What reaches L2. A program's own cache serves whatever it loads twice in a stage."""
        pattern, blocks = use.whole, self._tilings.blocks
        trip = {x: np.minimum(blocks[x], typical(x.extent)) for x in pattern.axes}
        box = trip | {x: typical(x.extent) for x in trip if x not in self._nest.axes}
        sectors, lines, _ = pattern.touched(box)
        is_own = len(trip) == len(axes_inside(self._nest, loop)) or use.mode != "load"
        if is_own and not is_again:
            trips = use.share * math.prod(box[x] / trip[x] for x in box)
            useful = use.share * math.prod(box.values()) * pattern.itemsize
            *touched, runs = pattern.touched(trip)
            self._totals["runs"] += runs * trips
            for (unit, size), count in zip(_UNITS.items(), touched, strict=True):
                kind = f"cut {unit} of {'loads' if use.mode == 'load' else 'stores'}"
                self._totals[kind] += np.maximum(count * trips - useful / size, 0)
        if use.mode == "load":
            self._totals["loaded sectors"] += happens * sectors
            self._totals["loaded lines"] += happens * lines
            if not pattern.axes.isdisjoint(self._nest.axes):
                kind = "bytes again" if is_again else "bytes in flight"
                self._totals[kind] += happens * sectors * SECTOR


def _is_scattered(touch: Statement) -> bool:
    """Whether each element needs an address of its own, and not an offset from the last one's."""
    return any(
        not isinstance(x, Axis) or isinstance(x, Indirect)
        for index in indices(touch)
        for x in index.atoms()
        if x.varies
    )
