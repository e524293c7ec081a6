"""Counting what a tiling of a nest asks of one multiprocessor, for many tilings at once."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from polyfuse.sdk import (
    Axis,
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
    Store,
    Value,
    access,
    dependencies,
    indices,
)
from polyfuse.sdk.gpu import (
    Array,
    division_cost,
    join_cost,
    operation_cost,
    waves,
    words,
)
from polyfuse.targets.cuda.access_counts import CUTS, AccessCounter, axes_inside
from polyfuse.targets.cuda.geometry import WARP
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.pairs import Pairs
from polyfuse.targets.cuda.traffic import Layout, Tilings

Work = dict[str, Array]

_REGISTERS, _MOST_REGISTERS, _WARPS, _PROGRAMS = 1 << 16, 255, 64, 32  # of a multiprocessor
_CACHE_BYTES = 200 << 10  # each multiprocessor's share of the part of L2 that keeps its data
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
    total = sum(tile.accesses.bytes.values()) / gpu.processors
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
        "transposes": tile.accesses.transposes,
        "many registers": np.log2(np.maximum(wanted / _MOST_LOADED, 1)),
        "many warps": np.log2(np.maximum(warps / _USUAL_WARPS, 1)),
        "one warp": warps == 1,
        "few programs": 1 / own,
        "many accesses": np.log2(1 + counts["accesses"] / tile.most_trips / _FEW_ACCESSES),
        "many instructions": np.log2(1 + instructions / tile.most_trips / _FEW_INSTRUCTIONS),
        "open sectors": np.log2(1 + resident * warps * counts["partial sectors"] / _FEW_SECTORS),
    }


class _Tile:
    """What one tile of rows takes. Instructions and registers are those of one thread."""

    def __init__(self, nest: Loop, tilings: Tilings, alignment: int, vector: int) -> None:
        self._nest, self._tilings, self._varying = nest, tilings, access.dependence(nest)
        self.counts: dict[str, Array] = defaultdict(float)
        self.registers: dict[str, Array] = defaultdict(float, nothing=1)
        self.code: Array = 0.0
        self.most_trips: Array = 1
        self.accesses = AccessCounter(nest, tilings, alignment, vector, self.counts, self.registers)
        self._pairs = Pairs.of(nest)
        for loop in (nest, *nest.stages):
            self._count(loop)
        self._count_row_values()

    def _count(self, loop: Loop) -> None:
        tilings, layout = self._tilings, self.accesses.main_layout(loop)
        trips = 1 if loop is self._nest else tilings.trips(loop.axes)
        # Whether all of the stage is in registers, and how many of its trips are under way at once.
        is_bounded = all(math.isfinite(axis.extent.interval[1]) for axis in loop.axes)
        is_held = loop is self._nest or (tilings.unroll == 0) | ((trips == 1) & is_bounded)
        together = np.where(is_held, trips, np.clip(tilings.unroll, 1, trips))
        self.most_trips = np.maximum(self.most_trips, trips / together)

        counts: dict[str, Array] = defaultdict(float)
        for (kind, axes), cost in self._instructions(loop).items():
            counts[kind] += cost * layout.elements(axes)
        before = self.accesses.loaded_bytes
        loaded = self.accesses.count(loop, layout, is_held, counts)
        for kind, count in counts.items():
            self.counts[kind] += count * trips
        self.code += together * sum(counts[kind] for kind in _INSTRUCTIONS)
        gathers = any(isinstance(x, Indirect) and isinstance(x.value, Load) for x in loop.body)
        kind = "rounds" if self.accesses.loaded_bytes - before > _CACHED_BYTES else "cached rounds"
        self.counts[kind] += (loaded > 0) * (1 + gathers) * np.ceil(trips / together)

        elements = layout.elements(frozenset(axes_inside(self._nest, loop)))
        carried = self._count_joins(loop, layout, trips, is_held)
        held = {
            "loaded": np.minimum(loaded * together, _MOST_LOADED),
            "carried": carried,
            "elements": elements,
        }
        for kind, count in held.items():
            self.registers[kind] = np.maximum(self.registers[kind], count)
        for x in loop.body:
            if isinstance(x, Store) and (x.buffer.role is Role.LOCAL or self.accesses.is_summed(x)):
                self.registers["kept"] += elements * trips * words(x.buffer.dtype)

    def _instructions(self, loop: Loop) -> dict[tuple[str, frozenset[Axis]], float]:
        """Those of the arithmetic, by their kind and the axes that they are repeated along."""
        found: dict[tuple[str, frozenset[Axis]], float] = defaultdict(float)
        own = [x for x in loop.body if not isinstance(x, Loop)]
        for statement in own:
            if isinstance(statement, Op):
                found["operations", self._varying[statement]] += self._cost(statement)
            elif isinstance(statement, (Reduce, Scan)):
                found["operations", frozenset(axes_inside(self._nest, loop))] += join_cost(
                    statement
                )
            elif isinstance(statement, (IndexValue, IndexTest, Indirect)):
                found["indexing", self._varying[statement]] += 2
        for compound in {c for x in own for index in indices(x) for c in index.compounds()}:
            found["indexing", self._along(compound)] += division_cost(compound)
        for axis in axes_inside(self._nest, loop):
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

    def _count_joins(self, loop: Loop, layout: Layout, trips: Array, is_held: Array) -> Array:
        """Count the joining of lanes and warps, and give the registers of the loop's state."""
        joins = [x for x in loop.body if isinstance(x, (Reduce, Scan))]
        if not joins:
            return 0
        rows = layout.elements(frozenset(self._nest.axes))
        levels = np.log2(math.prod(layout.lanes[axis] for axis in loop.axes))
        warps = math.prod(layout.warps[axis] for axis in loop.axes)
        elements, carried = layout.elements(frozenset(axes_inside(self._nest, loop))), 0.0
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
        nest, layout = self._nest, self.accesses.main_layout(self._nest)
        used = {x for stage in nest.stages for s in stage.body for x in dependencies(s)}
        kept = Counter(self._varying[x] for x in nest.body if isinstance(x, Value) and x in used)
        self.registers["kept"] += sum(n * layout.elements(axes) for axes, n in kept.items())
