"""Choosing the tile of one nest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    Index,
    Indirect,
    Load,
    Loop,
    Op,
    Reduce,
    Role,
    Store,
    access,
    collapse_rows,
    collapse_stages,
)
from polyfuse.targets.cuda import rewrites
from polyfuse.targets.cuda.geometry import WARP, Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

_LONGEST_IN_REGISTERS = 16384
_MOST_WARPS = 32
_SHORT_BODY = 16


@dataclass(frozen=True)
class Style:
    """Departures from the heuristics, as factors: what `max-autotune` varies."""

    warps: float = 1
    depth: float = 1  # elements a thread
    spread: float = 1  # programs that share a long stage; the width of a transposing tile
    reverse: str = ""  # the name of a decision to take the other way

    def decide(self, name: str, default: bool) -> bool:
        return default != (name == self.reverse)


@dataclass(frozen=True)
class Piece:
    nest: Loop
    tiling: Tiling
    warps: int


def power_above(number: float) -> int:
    return 1 << max(math.ceil(number) - 1, 0).bit_length()


def power_below(number: float) -> int:
    return 1 << max(int(number), 1).bit_length() - 1


def typical(extent: Index) -> int:
    """The extent to plan for. A symbolic one counts as at least 16, since it may grow."""
    return max(extent.hint, 1 if extent.static is not None else 16)


def _is_short(stage: Loop) -> bool:
    return stage.extent.interval[1] <= _LONGEST_IN_REGISTERS


def fits_registers(nest: Loop) -> bool:
    return all(map(_is_short, nest.stages))


def largest_tile(nest: Loop, gpu: Gpu) -> int:
    """In elements. To transpose a tile, Triton passes all of it through shared memory."""
    values = (s for s in nest.statements() if isinstance(s, (Load, Op)))
    return power_below(gpu.shared_bytes // max([4, *(x.dtype.itemsize for x in values)]))


def _waste(extent: Index, block: int) -> float:
    """The padded extent over the real one, with blocks of this size."""
    return -(-typical(extent) // block) * block / typical(extent)


def _best_block(extent: Index, budget: int) -> int:
    largest = min(power_below(budget), power_above(typical(extent)))
    blocks = [largest >> shift for shift in range(8) if largest >> shift >= min(largest, WARP)]
    least = min(_waste(extent, block) for block in blocks)
    return next(block for block in blocks if _waste(extent, block) <= least * 1.12)


def _share_out(axes: Sequence[Axis], budget: int, given: dict[Axis, int]) -> list[int]:
    """Blocks for the axes: those `given`, then the fastest ones until the budget is spent."""
    blocks = dict(given)
    for axis in reversed(axes):
        if axis not in blocks:
            blocks[axis] = _best_block(axis.extent, budget // math.prod(blocks.values()))
    return [blocks[axis] for axis in axes]


def _main_accesses(nest: Loop) -> list[Load | Store]:
    """The accesses that most of the traffic is made of."""
    accesses = [x for x in nest.accesses if x.buffer.role is not Role.LOCAL]
    axes = ([s for s in x.address.symbols if isinstance(s, Axis)] for x in accesses)
    reach = [math.prod(axis.extent.hint for axis in group) for group in axes]
    points = nest.extent.hint * max((stage.extent.hint for stage in nest.stages), default=1)
    most = min(max(reach, default=0), points)
    return [x for x, n in zip(accesses, reach, strict=True) if 4 * n >= most]


def _itemsize(nest: Loop) -> int:
    return max(min((x.buffer.dtype.itemsize for x in _main_accesses(nest)), default=4), 2)


def vector_length(nest: Loop) -> int:
    """Elements in one access of a thread. A load may be over 16 bytes, but a store may not."""
    stored = (x.buffer.dtype.itemsize for x in _main_accesses(nest) if isinstance(x, Store))
    return VECTOR_BYTES // min(max([_itemsize(nest), *stored]), 4)


def _has_large_state(nest: Loop) -> bool:
    """Whether each lane of some loop carries three registers or more."""
    for stage in nest.stages:
        reductions = (s for s in stage.body if isinstance(s, Reduce))
        if (
            sum(max(x.dtype.itemsize, 4) for reduction in reductions for x in reduction.results)
            >= 12
        ):
            return True
    return False


def _gathers_rows(nest: Loop) -> bool:
    varying = access.dependence(nest)
    indirects = (s for s in nest.statements() if isinstance(s, Indirect))
    return any(nest.axes[-1] not in varying[indirect] for indirect in indirects)


class Tiler:
    """Heuristics for one GPU."""

    def __init__(self, gpu: Gpu, style: Style, aligned: bool) -> None:
        self._gpu, self.processors, self.style, self._aligned = gpu, gpu.processors, style, aligned

    def tile(self, nest: Loop) -> Piece:
        if not nest.stages:
            return self._pointwise(nest)
        if self._is_window(nest):
            return self._window(nest)
        along = access.column_axis(nest)
        return self._rows(nest) if along is None else self._columns(nest, along)

    def _warps(self, wish: float) -> int:
        return min(power_below(wish * self.style.warps), _MOST_WARPS)

    def _depth(self, wish: float) -> int:
        return power_below(wish * self.style.depth)

    def _row_blocks(self, nest: Loop, budget: int) -> tuple[Loop, list[int]]:
        """Tile the rows. One flat axis wastes no lanes, but costs divisions."""
        if len(nest.axes) > 1 and budget > 1:
            last = nest.axes[-1].extent
            if not (_waste(last, budget) < 1.05 or (typical(last) >= WARP and _gathers_rows(nest))):
                nest = collapse_rows(nest)
        if len(nest.axes) == 1:
            return nest, [min(budget, power_above(typical(nest.extent)))]
        return nest, _share_out(nest.axes, budget, {})

    def _pointwise(self, nest: Loop) -> Piece:
        if len(nest.axes) > 1:
            across = access.transposed_axis(nest)
            if across is not None and self.style.decide("flat", True):
                return self._transposing(nest, across)
            if self._has_ragged_rows(nest) and self.style.decide("align", True):
                return self._rows(rewrites.sink_last_axis(nest))
        warps = self._warps(4)
        plenty = typical(nest.extent) / (2 * self.processors * warps * WARP)
        # A GPU starts about one program a nanosecond, so one that moves little must take more.
        vectors = 2 if plenty > 256 and len(_main_accesses(nest)) <= 3 else 1
        depth = self._depth(min(vectors * VECTOR_BYTES // _itemsize(nest), max(plenty, 1)))
        nest, blocks = self._row_blocks(nest, warps * WARP * depth)
        return Piece(nest, Tiling(blocks), warps)

    def _has_ragged_rows(self, nest: Loop) -> bool:
        many = typical(nest.extent) >= 4 * self.processors * typical(nest.axes[-1].extent)
        return self._aligned and many and rewrites.ragged_run(nest, nest.axes) is not None

    def _transposing(self, nest: Loop, across: Axis) -> Piece:
        # A small nest takes the usual number of warps, so that it can share a launch.
        warps, last = self._warps(8 if typical(nest.extent) > 1 << 24 else 4), nest.axes[-1]
        plenty = typical(nest.extent) / (2 * self.processors * warps * WARP)
        budget = warps * WARP * self._depth(min(16 if warps > 4 else 32, max(plenty, 4)))
        side = power_above(math.sqrt(budget) * self.style.spread)
        width = _best_block(last.extent, max(side, budget // power_above(typical(across.extent))))
        given = {last: width, across: _best_block(across.extent, budget // width)}
        return Piece(nest, Tiling(_share_out(nest.axes, budget, given)), warps)

    def _is_window(self, nest: Loop) -> bool:
        """Whether the stages are so short that one thread should run each row's."""
        longest = max(stage.extent.interval[1] for stage in nest.stages)
        if nest.locals or longest > 64 or typical(nest.extent) < 64 * self.processors:
            return False
        ragged = any(len(stage.axes) > 1 for stage in nest.stages)
        return self.style.decide("window", ragged or access.is_column_reduction(nest))

    def _window(self, nest: Loop) -> Piece:
        warps = self._warps(4)
        plenty = typical(nest.extent) / (4 * self.processors * warps * WARP)
        depth = self._depth(min(VECTOR_BYTES // _itemsize(nest), max(plenty, 1)))
        nest, blocks = self._row_blocks(nest, warps * WARP * depth)
        unroll = min(max((s.axes[-1].extent.hint for s in nest.stages), default=1), 8)
        return Piece(nest, Tiling(blocks, [[1] * len(s.axes) for s in nest.stages], unroll), warps)

    def _stage_blocks(self, nest: Loop, budget: int) -> tuple[Loop, list[list[int]]]:
        """Tile the stages. Those with locals, and those that would waste lanes, get one axis."""

        def is_wasteful(stage: Loop) -> bool:
            pairs = zip(stage.axes, _share_out(stage.axes, budget, {}), strict=True)
            return math.prod(_waste(axis.extent, block) for axis, block in pairs) > 1.15

        flat = [s for s in nest.stages if nest.locals or self.style.decide("flat", is_wasteful(s))]
        nest = collapse_stages(nest, flat)
        return nest, [
            _share_out(stage.axes, budget, {})
            if len(stage.axes) > 1
            else [min(budget, power_above(typical(stage.extent)))]
            for stage in nest.stages
        ]

    def _rows(self, nest: Loop) -> Piece:
        """A row reduction: the lanes are along the stages."""
        longest = power_above(max(typical(stage.extent) for stage in nest.stages))
        reuses = len(nest.stages) > 1
        if nest.locals or (
            fits_registers(nest) and self.style.decide("registers", reuses or longest <= 4096)
        ):
            return self.in_registers(nest)
        if self._aligned and self.style.decide("align", True):
            nest = rewrites.align_stages(nest)
        most_warps, vectors = 8, 1 if _has_large_state(nest) else 2
        if reuses:  # Fewer, larger programs keep the rows that will be loaded again in the cache.
            most_warps, vectors = 16, 1
        elif len(nest.stages[0].axes) > 1 and typical(nest.extent) >= 4 * self.processors:
            most_warps, vectors = 2, 2 * vectors  # Warps of such a tile often wait for each other.
        warps = self._warps(min(most_warps, max(longest // (8 * WARP), 4)))
        budget = warps * WARP * self._depth(vectors * VECTOR_BYTES // _itemsize(nest))
        nest, stages = self._stage_blocks(nest, budget)
        nest, rows = self._row_blocks(nest, budget // max(map(math.prod, stages), default=1))
        return Piece(nest, Tiling(rows, stages), warps)

    def in_registers(self, nest: Loop, fewest_warps: int = 4) -> Piece:
        """Each stage that is short, or that has a local array, is one block."""
        nest = collapse_stages(nest, nest.stages)
        stages = [
            [power_above(s.extent.interval[1] if _is_short(s) or s.locals else 1024)]
            for s in nest.stages
        ]
        (longest,) = max(stages, default=[1])
        plenty = typical(nest.extent) * longest / (self.processors * 8 * WARP)
        depth = self._depth(min(16, max(plenty, 4)))
        warps = self._warps(min(max(longest / (depth * WARP), fewest_warps), 16))
        warps = max(warps, min(longest // (64 * WARP), _MOST_WARPS))
        nest, rows = self._row_blocks(nest, max(warps * WARP * depth // longest, 1))
        return Piece(nest, Tiling(rows, stages), warps)

    def _columns(self, nest: Loop, along: Axis) -> Piece:
        """A column reduction: the lanes are along the rows, with a few steps of the stage."""
        itemsize = _itemsize(nest)
        # A long body has many values alive for each element, so a thread takes fewer elements.
        heavy = _has_large_state(nest) or any(len(s.body) > _SHORT_BODY for s in nest.stages)
        crowded = typical(nest.extent) * itemsize >= 256 * self.processors
        warps = self._warps(2 if crowded and not heavy else 4)
        budget = warps * WARP * self._depth(8 if heavy else 4 * VECTOR_BYTES // itemsize)
        longest = power_above(max(typical(stage.extent) for stage in nest.stages))
        width = max(256 // itemsize, budget // longest) * (
            4 if self.style.decide("wide", False) else 1
        )
        # With few rows, narrower tiles make more programs. A sector of memory is 32 bytes.
        width = min(
            width, budget, max(power_below(typical(nest.extent) / self.processors), 32 // itemsize)
        )
        if nest.locals:
            longest = power_above(max(s.extent.hint for s in nest.stages if s.locals))
            most = min(_LONGEST_IN_REGISTERS, largest_tile(nest, self._gpu))
            width = max(min(width, most // longest), 1)
            budget = width * longest
            warps = self._warps(min(max(budget / (16 * WARP), 1), 16))
        if along is nest.axes[-1]:
            nest, rows = self._row_blocks(nest, width)
        else:
            rows = _share_out(nest.axes, width, {along: _best_block(along.extent, width)})
        nest, stages = self._stage_blocks(nest, budget // math.prod(rows))
        return Piece(nest, Tiling(rows, stages), warps)

    def parts(self, nest: Loop) -> int:
        """How many programs should share each row's only stage."""
        rows, steps = typical(nest.extent), typical(nest.stages[0].extent)
        wanted = 8 * self.processors * self.style.spread
        if access.is_column_reduction(nest):
            tiles = math.ceil(rows * _itemsize(nest) / 256)
            worthwhile = steps // 64 if steps >= 512 and rows * steps >= 1 << 21 else 1
        else:
            tiles, worthwhile = rows, steps // 8192 if steps >= 32768 else 1
        return max(min(int(wanted / tiles), worthwhile), 1)
