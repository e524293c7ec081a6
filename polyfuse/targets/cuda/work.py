"""Counting what a tiling of a nest asks of one multiprocessor, for many tilings at once."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polyfuse.sdk import (
    Axis,
    Buffer,
    Compound,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Loop,
    Op,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    Value,
    access,
    dependencies,
    indices,
)
from polyfuse.sdk.gpu import (
    LINE,
    SECTOR,
    Array,
    division_cost,
    join_cost,
    operation_cost,
    share_of,
    typical,
    waves,
    words,
)
from polyfuse.targets.cuda.geometry import WARP, Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.pairs import Pairs
from polyfuse.targets.cuda.traffic import Layout, Pattern, side_by_side

Work = dict[str, Array]
# What a tile touches beyond the bytes that it uses.
CUTS = "cut lines of loads", "cut lines of stores", "cut sectors of loads", "cut sectors of stores"

_REGISTERS, _MOST_REGISTERS, _WARPS, _PROGRAMS = 1 << 16, 255, 64, 32  # of a multiprocessor
_CACHE_BYTES = 200 << 10  # each multiprocessor's share of the part of L2 that keeps its data
_UNITS = {"sectors": SECTOR, "lines": LINE}
_USUAL_WARPS, _VECTOR_REQUEST = 4, 16 * WARP  # The second is in bytes.
_FEW_ACCESSES, _FEW_INSTRUCTIONS = 8, 256  # of a thread, in one trip
_FEW_SECTORS = 1024  # that a multiprocessor has written only in part
_MOST_LOADED = 64  # registers; the assembler puts further loads off
_CACHED_BYTES = 8 << 20  # A stage that loads less is taken to find it in L2.
# A thread's registers: for nothing, and for each register that the values of each kind would fill.
_REGISTERS_FOR = {
    "nothing": 16, "loaded": 0.9, "carried": 1.2, "kept": 0.7, "shared": 0.8, "elements": 0.25,
}  # fmt: skip
# These are counted for each warp, for each tile, and for each time that a program is waited for.
_INSTRUCTIONS = "operations", "accesses", "indexing", "shuffles", "conversions"
_OF_A_WARP = *_INSTRUCTIONS, "lines", "stored sectors", "atomics"
_OF_A_TILE = "loaded sectors", "loaded lines", "runs", *CUTS
_WAITS = "rounds", "cached rounds", "barriers"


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


def work_of(nest: Loop, tilings: Tilings, gpu: Gpu, alignment: int, vector: int) -> Work:
    """The counts that `costs.py` has a rate for, on the multiprocessor with the most programs."""
    tile = _Tile(nest, tilings, alignment, vector)
    counts, warps, tiles = tile.counts, tilings.warps, tilings.trips(nest.axes)
    programs = tiles if tilings.programs is None else np.minimum(tilings.programs, tiles)
    own = np.ceil(programs / gpu.processors)
    own_tiles = own * np.ceil(tiles / programs)

    wanted = sum(factor * tile.registers[kind] for kind, factor in _REGISTERS_FOR.items())
    registers = np.minimum(wanted, np.minimum(_MOST_REGISTERS, _REGISTERS / (warps * WARP)))
    room = np.minimum(_REGISTERS / (np.ceil(registers / 8) * 8 * WARP), _WARPS) // warps
    resident = np.clip(room, 1, np.minimum(own, _PROGRAMS))
    turns = own_tiles / own * waves(own, resident)

    work = {name: counts[name] * warps * own_tiles for name in _OF_A_WARP}
    work |= {name: counts[name] * turns for name in _WAITS}
    work |= {name: counts[name] * own_tiles for name in _OF_A_TILE}
    instructions = sum(counts[name] for name in _INSTRUCTIONS)
    missed = np.clip(resident * counts["bytes in flight"] / _CACHE_BYTES - 0.5, 0, 1)
    total = sum(tile.bytes.values()) / gpu.processors
    # The fewer bytes an access brings, the fewer are in flight to hide a wait.
    narrowness = work["accesses"] / (work["accesses"] + total / _VECTOR_REQUEST + 1)
    is_cached = total <= _CACHE_BYTES
    return work | {
        "spills": (wanted - registers) * tile.most_trips * warps * own_tiles,
        "bytes": total * (not is_cached),
        "cached bytes": total * is_cached,
        "bytes again": counts["bytes again"] * missed * tiles / gpu.processors,
        "partial sectors": counts["partial sectors"] * warps * own_tiles,
        "instructions in turn": instructions * turns,
        "accesses in turn": counts["accesses"] * turns,
        "waves": turns,
        "programs": own,
        "launches": 1,
        "code": tile.code,
        "instructions alone": instructions * warps * own_tiles / resident,
        "accesses alone": counts["accesses"] * warps * own_tiles / resident,
        "exposed rounds": work["rounds"] * narrowness,
        "bytes alone": total / resident,
        "unrolls": tilings.unroll > 1,
        "overflows": wanted > registers,
        "transposes": tile.transposes,
        "many registers": np.log2(np.maximum(wanted / _MOST_LOADED, 1)),
        "many warps": np.log2(np.maximum(warps / _USUAL_WARPS, 1)),
        "one warp": warps == 1,
        "few programs": 1 / own,
        "many accesses": np.log2(1 + counts["accesses"] / tile.most_trips / _FEW_ACCESSES),
        "many instructions": np.log2(1 + instructions / tile.most_trips / _FEW_INSTRUCTIONS),
        "open sectors": np.log2(1 + resident * warps * counts["partial sectors"] / _FEW_SECTORS),
    }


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


class _Tile:
    """What one tile of rows takes. Instructions and registers are those of one thread."""

    def __init__(self, nest: Loop, tilings: Tilings, alignment: int, vector: int) -> None:
        self._nest, self._tilings, self._varying = nest, tilings, access.dependence(nest)
        self.counts: dict[str, Array] = defaultdict(float)
        self.registers: dict[str, Array] = defaultdict(float, nothing=1)
        self.bytes: dict[tuple[Buffer, bool], float] = {}
        self.code: Array = 0.0
        self.most_trips: Array = 1
        self.transposes: Array = False
        self._layouts: dict[tuple[tuple[Axis, ...], int], Layout] = {}
        self._fastest, self._pairs = access.dominant_axis(nest), Pairs.of(nest)
        self._earlier: set[tuple[Buffer, object]] = set()
        self._patterns = {
            x: Pattern.of(x, self._axes(loop), alignment, vector)
            for loop in (nest, *nest.stages)
            for x in loop.body
            if isinstance(x, (Load, Store)) and x.buffer.role is not Role.LOCAL
        }
        for loop in (nest, *nest.stages):
            self._count(loop)
        self._count_row_values()

    @property
    def _loaded_bytes(self) -> float:
        return sum(size for (_, is_load), size in self.bytes.items() if is_load)

    def _axes(self, loop: Loop) -> tuple[Axis, ...]:
        return loop.axes if loop is self._nest else self._nest.axes + loop.axes

    def _layout(self, axes: Sequence[Axis], first: Axis | None, vector: int) -> Layout:
        """After the contiguous axis, if there is one, Triton takes the outermost first."""
        order = tuple(sorted(axes, key=lambda axis: axis is not first))
        if (key := (order, vector)) not in self._layouts:
            self._layouts[key] = Layout.of(order, self._tilings.blocks, self._tilings.warps, vector)
        return self._layouts[key]

    def _main_layout(self, loop: Loop) -> Layout:
        """That of the values. A row's own are laid out as its longest stage has them."""
        if loop is self._nest and loop.stages:
            loop = max(loop.stages, key=lambda stage: stage.extent.hint)
        own = [self._patterns[x] for x in loop.body if x in self._patterns]
        along = [x.contiguous for x in own if x.contiguous is not None]
        first = self._fastest if self._fastest in along else along[-1] if along else None
        vector = max((x.vector for x in own if x.contiguous is first), default=1)
        return self._layout(self._axes(loop), first, vector)

    def _count(self, loop: Loop) -> None:
        tilings, layout = self._tilings, self._main_layout(loop)
        trips = 1 if loop is self._nest else tilings.trips(loop.axes)
        # Whether all of the stage is in registers, and how many of its trips are under way at once.
        is_bounded = all(math.isfinite(axis.extent.interval[1]) for axis in loop.axes)
        is_held = loop is self._nest or (tilings.unroll == 0) | ((trips == 1) & is_bounded)
        together = np.where(is_held, trips, np.clip(tilings.unroll, 1, trips))
        self.most_trips = np.maximum(self.most_trips, trips / together)

        counts: dict[str, Array] = defaultdict(float)
        for (kind, axes), cost in self._instructions(loop).items():
            counts[kind] += cost * layout.elements(axes)
        before = self._loaded_bytes
        loaded = self._count_accesses(loop, layout, is_held, counts)
        for kind, count in counts.items():
            self.counts[kind] += count * trips
        self.code += together * sum(counts[kind] for kind in _INSTRUCTIONS)
        gathers = any(isinstance(x, Indirect) and isinstance(x.value, Load) for x in loop.body)
        kind = "rounds" if self._loaded_bytes - before > _CACHED_BYTES else "cached rounds"
        self.counts[kind] += (loaded > 0) * (1 + gathers) * np.ceil(trips / together)

        elements = layout.elements(frozenset(self._axes(loop)))
        carried = self._count_joins(loop, layout, trips, is_held)
        held = {
            "loaded": np.minimum(loaded * together, _MOST_LOADED),
            "carried": carried,
            "elements": elements,
        }
        for kind, count in held.items():
            self.registers[kind] = np.maximum(self.registers[kind], count)
        for x in loop.body:
            if isinstance(x, Store) and (x.buffer.role is Role.LOCAL or self._is_summed(x)):
                self.registers["kept"] += elements * trips * words(x.buffer.dtype)

    def _instructions(self, loop: Loop) -> dict[tuple[str, frozenset[Axis]], float]:
        """Those of the arithmetic, by their kind and the axes that they are repeated along."""
        found: dict[tuple[str, frozenset[Axis]], float] = defaultdict(float)
        own = [x for x in loop.body if not isinstance(x, Loop)]
        for statement in own:
            if isinstance(statement, Op):
                found["operations", self._varying[statement]] += self._cost(statement)
            elif isinstance(statement, (Reduce, Scan)):
                found["operations", frozenset(self._axes(loop))] += join_cost(statement)
            elif isinstance(statement, (IndexValue, IndexTest, Indirect)):
                found["indexing", self._varying[statement]] += 2
        for compound in {c for x in own for index in indices(x) for c in index.compounds()}:
            found["indexing", self._along(compound)] += division_cost(compound)
        for axis in self._axes(loop):
            found["indexing", frozenset([axis])] += 1
        return found

    def _cost(self, op: Op) -> float:
        if op in self._pairs.unused or op in self._pairs.fused:
            return (op in self._pairs.fused) / 2
        is_widening = op.op == "cast" and op.args[0].dtype.is_half
        if is_widening and isinstance(op.args[0], Op) and op.args[0] not in self._pairs.fused:
            return 0  # A half that was just rounded is kept as an f32.
        return operation_cost(op)

    def _along(self, compound: Compound) -> frozenset[Axis]:
        axes = (x for x in compound.symbols if isinstance(x, Axis))
        return frozenset().union(
            *(self._varying[x] if isinstance(x, Indirect) else [x] for x in axes)
        )

    def _uses(self, loop: Loop) -> Counter[_Use]:
        own = [x for x in loop.body if isinstance(x, (Load, Store)) and x in self._patterns]
        stores = [x for x in own if isinstance(x, Store) and not self._is_not_written(x)]
        rows: list[Sequence[Load | Store]] = [[x] for x in own if isinstance(x, Load)]
        rows += side_by_side(stores)
        return Counter(self._use(row[0], len(row)) for row in rows)

    def _use(self, x: Load | Store, width: int) -> _Use:
        mode, share = getattr(x, "mode", "load"), share_of(x.mask)
        return _Use(x.buffer, mode, self._patterns[x], _is_scattered(x), width, share)

    def _count_accesses(
        self, loop: Loop, main: Layout, is_held: Array, counts: dict[str, Array]
    ) -> Array:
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
            is_shared = is_load and use.walk(self._axes(loop)) in self._earlier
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
                self.registers["shared"] += is_held * number * elements
        self._earlier.update(x.walk(y) for x in uses for y in (self._nest.axes, self._axes(loop)))
        return loaded

    def _layouts_of(self, use: _Use, loop: Loop, main: Layout) -> list[tuple[Layout, Array]]:
        """The layouts of an access, each with whether a tiling has it.

        An access has a layout of its own, unless it loads fewer elements than there are threads.
        """
        pattern, tilings = use.pattern, self._tilings
        axes = [axis for axis in self._axes(loop) if axis in pattern.axes]
        is_like = pattern.contiguous is main.fastest and len(axes) == len(main.each)
        if not axes or (is_like and use.mode == "load"):
            return [(main, 1)]
        own = self._layout(axes, pattern.contiguous, pattern.vector)
        size = math.prod(tilings.blocks[axis] for axis in axes)
        is_own = (size >= tilings.warps * WARP) | (use.mode != "load")
        return [(own, is_own), (main, np.logical_not(is_own))]

    def _is_summed(self, store: Store) -> bool:
        """Whether it is a sum that stays in registers."""
        return self._tilings.programs is not None and store.mode == "add"

    def _is_not_written(self, store: Store) -> bool:
        """Whether it is such a sum, or notes a fault, which is rare."""
        return self._is_summed(store) or (store.mode == "any" and not store.address.varies)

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
        is_own = len(trip) == len(self._axes(loop)) or use.mode != "load"
        if is_own and not is_again:
            trips = use.share * math.prod(box[x] / trip[x] for x in box)
            useful = use.share * math.prod(box.values()) * pattern.itemsize
            *touched, runs = pattern.touched(trip)
            self.counts["runs"] += runs * trips
            for (unit, size), count in zip(_UNITS.items(), touched, strict=True):
                kind = f"cut {unit} of {'loads' if use.mode == 'load' else 'stores'}"
                self.counts[kind] += np.maximum(count * trips - useful / size, 0)
        if use.mode == "load":
            self.counts["loaded sectors"] += happens * sectors
            self.counts["loaded lines"] += happens * lines
            if not pattern.axes.isdisjoint(self._nest.axes):
                kind = "bytes again" if is_again else "bytes in flight"
                self.counts[kind] += happens * sectors * SECTOR

    def _count_joins(self, loop: Loop, layout: Layout, trips: Array, is_held: Array) -> Array:
        """Count the joining of lanes and warps, and give the registers of the loop's state."""
        joins = [x for x in loop.body if isinstance(x, (Reduce, Scan))]
        if not joins:
            return 0
        rows = layout.elements(frozenset(self._nest.axes))
        levels = np.log2(math.prod(layout.lanes[axis] for axis in loop.axes))
        warps = math.prod(layout.warps[axis] for axis in loop.axes)
        elements, carried = layout.elements(frozenset(self._axes(loop))), 0.0
        for join in joins:
            size = sum(words(x.dtype) for x in join.results)
            steps = rows * (levels + (warps > 1) * (2 + np.log2(warps)))
            if isinstance(join, Scan):  # Each run of a thread is scanned, and a carry is picked.
                runs = elements / (layout.run if layout.fastest in loop.axes else 1)
                steps = trips * (runs * (levels + (warps > 1) * warps / 2) + (trips > 1) * steps)
            self.counts["shuffles"] += steps * size
            own = np.where(is_held, 0, elements) if isinstance(join, Reduce) else 0
            self.counts["operations"] += (steps + own) * join_cost(join)
            self.code += steps * size / (trips if isinstance(join, Scan) else 1)
            carried += size * np.where(is_held, 0, elements if isinstance(join, Reduce) else rows)
        self.counts["barriers"] += (warps > 1) * (trips * 2 if loop.kind == "scan" else 1)
        self.counts["barriers"] += levels / 5 * (trips if loop.kind == "scan" else 1)
        return carried

    def _count_row_values(self) -> None:
        """A row's values stay in registers while its stages use them."""
        nest, layout = self._nest, self._main_layout(self._nest)
        used = {x for stage in nest.stages for s in stage.body for x in dependencies(s)}
        kept = Counter(self._varying[x] for x in nest.body if isinstance(x, Value) and x in used)
        self.registers["kept"] += sum(n * layout.elements(axes) for axes, n in kept.items())


def _is_scattered(touch: Statement) -> bool:
    """Whether each element needs an address of its own, and not an offset from the last one's."""
    return any(
        not isinstance(x, Axis) or isinstance(x, Indirect)
        for index in indices(touch)
        for x in index.atoms()
        if x.varies
    )
