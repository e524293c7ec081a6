"""The space of one nest's schedules: the forms that its loops can take, and the tiles of each."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from polyfuse.sdk import (
    Axis,
    Loop,
    access,
    collapse_rows,
    collapse_stages,
    sums_across_rows,
    unroll_residues,
)
from polyfuse.sdk.gpu import Array, power_above, typical
from polyfuse.targets.cuda import rewrites
from polyfuse.targets.cuda.costs import nanoseconds
from polyfuse.targets.cuda.geometry import WARP, Tiling, largest_tile
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.traffic import Tilings
from polyfuse.targets.cuda.work import work_of

_WARPS = 1, 2, 4, 8, 16, 32
_LARGEST_TILE, _MOST_BLOCKED_AXES, _MOST_ELEMENTS = 1 << 15, 3, 64  # the last for each thread
_UNROLLS = 1, 4, 0
_MOST_RUNS, _MOST_STATEMENTS = 48, 1000  # of stages that are written out
_LONGEST_CHAIN = 2048  # of additions in one lane; more would lose digits
_FEWEST_TO_ALIGN = 1 << 18  # elements
# Triton takes about a millisecond for each of a thread's instructions, so they must repay that.
_NANOSECONDS_FOR_CODE, _LONG_CODE = 1.0, 12_000
_HOPELESS = 3  # times the best that is expected
_RESIDENT_WARPS = 16, 32  # that a fixed number of programs gives each multiprocessor


@dataclass(frozen=True)
class Piece:
    """A tiled nest and its expected time. It waits for the pieces of any earlier `phase`."""

    nest: Loop
    tiling: Tiling
    warps: int
    vector: int
    nanoseconds: float
    phase: int = 0


@dataclass(frozen=True)
class Space:
    """`alignment` is that of the buffers. `sums` keeps sums across rows in registers."""

    gpu: Gpu
    alignment: int
    warps: Sequence[int] = _WARPS
    sums: bool = False

    def pieces(self, nest: Loop, count: int = 1) -> list[Piece]:
        """The best first. For each form and way to unroll it, up to `count` unlike tilings."""
        forms = [(form, vector) for form in self._forms(nest) for vector in _vectors(form)]
        found = [piece for form, vector in forms for piece in self._best(form, vector, count)]
        return sorted(found, key=lambda piece: piece.nanoseconds)

    def _forms(self, nest: Loop) -> Iterator[Loop]:
        """Flat axes waste no lanes, but cost divisions."""
        flat = collapse_stages(nest, nest.stages)
        forms = [flat] if nest.locals or self.sums or flat is nest else [flat, nest]
        forms += filter(None, [unroll_residues(nest), rewrites.jam_first_axis(nest)])
        for form in forms:
            counts = {1, min(2, len(form.axes)), len(form.axes)} - {0}
            yield from (collapse_rows(form, count) for count in sorted(counts))
        points = nest.extent.hint * max((stage.extent.hint for stage in nest.stages), default=1)
        is_aligned = self.alignment >= rewrites.VECTOR_BYTES
        if is_aligned and points >= _FEWEST_TO_ALIGN and not nest.locals and not self.sums:
            if not nest.stages and len(nest.axes) > 1 and rewrites.ragged_run(nest, nest.axes):
                flat = rewrites.sink_last_axis(nest)
            if (aligned := rewrites.align_stages(flat)) is not flat:
                yield aligned

    def _best(self, nest: Loop, vector: int, count: int) -> Iterator[Piece]:
        tilings = self._tilings(nest)
        if not len(tilings.warps):
            return
        work = work_of(nest, tilings, self.gpu, self.alignment, vector)
        times = nanoseconds(work) + _NANOSECONDS_FOR_CODE * work["code"]
        times = times * (1 + (work["code"] / _LONG_CODE) ** 2) * np.ones_like(tilings.warps)
        is_too_large = _tile_size(nest, tilings) > largest_tile(nest, self.gpu)
        times[is_too_large & work["transposes"]] = np.inf
        order = np.argsort(times, kind="stable")
        order = order[np.isfinite(times[order]) & (times[order] <= _HOPELESS * times[order[0]])]
        taken = Counter[tuple[float, float]]()
        for at in order[: 1 if count == 1 else None]:
            taken[kind := (tilings.unroll[at], tilings.warps[at])] += 1
            if taken[kind] < count or at == order[0]:
                tiling, warps = _one(nest, tilings, at), int(tilings.warps[at])
                yield Piece(nest, tiling, warps, vector, float(times[at]))

    def _tilings(self, nest: Loop) -> Tilings:
        """The stages share their choices: a block for the last axis, and one for the one before."""
        rows = _blockable(nest)
        lasts = [[s.axes[-n] for s in nest.stages if len(s.axes) >= n] for n in (1, 2)]
        groups = [*([axis] for axis in rows), *filter(None, lasts)]
        limits = [min(max(map(_whole, group)), _LARGEST_TILE) for group in groups]
        unrolls = _UNROLLS if nest.stages else (1,)
        resident = _RESIDENT_WARPS if self.sums else (0,)
        *columns, warps, unroll, resident = _grid(
            tuple(limits), tuple(self.warps), unrolls, resident
        )
        blocks = {axis: np.ones_like(warps) for loop in (nest, *nest.stages) for axis in loop.axes}
        for group, column in zip(groups, columns, strict=True):
            blocks |= {axis: np.minimum(column, _whole(axis)) for axis in group}
        programs = np.maximum(resident // warps, 1) * self.gpu.processors if self.sums else None
        every = Tilings(blocks, warps, unroll, programs)
        kept = self._is_valid(nest, every)
        return Tilings(
            {axis: block[kept] for axis, block in blocks.items()},
            warps[kept],
            unroll[kept],
            None if programs is None else programs[kept],
        )

    def _is_valid(self, nest: Loop, tilings: Tilings) -> Array:
        blocks, is_written_out = tilings.blocks, tilings.unroll == 0
        valid, loops, statements = np.ones(len(is_written_out), bool), False, 0
        summed = sums_across_rows(nest).values() if self.sums else ()
        for stage in nest.stages:
            trips, last = tilings.trips(stage.axes), stage.axes[-1]
            is_whole = np.all([blocks[x] >= x.extent.interval[1] for x in stage.axes], axis=0)
            if stage.locals or stage in summed:
                valid &= is_whole | is_written_out
            if stage in summed:
                valid &= (blocks[last] > 1) & (stage.extent.static is not None)
            can_be_written_out = (trips <= _MOST_RUNS) & ((stage.extent.static or 0) > 0)
            if stage.kind == "scan" or len(stage.axes) > 1:
                can_be_written_out &= math.prod(blocks[x] for x in stage.axes) == 1
            valid &= can_be_written_out | ~is_written_out
            is_widest = math.prod(blocks[x] for x in stage.axes) >= 4 * WARP
            valid &= (trips <= _LONGEST_CHAIN) | is_widest
            loops, statements = loops | (trips > 1), statements + trips * len(stage.body)
        valid &= ~is_written_out | (statements <= _MOST_STATEMENTS)
        return valid & (loops | (tilings.unroll == 1))


def _vectors(nest: Loop) -> list[int]:
    """A thread takes runs of all that a nest accesses, which spreads a strided load's lanes out."""
    along = access.dominant_axis(nest)
    steps = (access.step(x.address, along) for x in nest.accesses if along is not None)
    return [rewrites.vector_length(nest), *[1] * any(step not in (0, 1) for step in steps)]


def _whole(axis: Axis) -> int:
    """The block that is sure to cover the axis if it has a modest bound, or else usually does."""
    bound = axis.extent.interval[1]
    return power_above(bound if bound <= _LARGEST_TILE else typical(axis.extent))


def _blockable(nest: Loop) -> list[Axis]:
    """The last row axis, and those others that the most data is contiguous along."""
    touched = access.traffic(nest)
    ranked = sorted(nest.axes[:-1], key=touched.__getitem__)[::-1]
    return [*nest.axes[-1:], *ranked][:_MOST_BLOCKED_AXES]


@functools.lru_cache(256)
def _grid(limits: tuple[int, ...], *others: tuple[int, ...]) -> tuple[Array, ...]:
    """Powers of two up to the limits that suit the first of `others`, the numbers of warps."""
    powers = itertools.product(*(range(limit.bit_length()) for limit in limits))
    most = min(math.prod(limits), _LARGEST_TILE)
    tiles = [x for x in powers if 1 << sum(x) <= most and sum(map(bool, x)) <= _MOST_BLOCKED_AXES]
    blocks = 2.0 ** np.array(tiles).reshape(len(tiles), len(limits))
    choices = np.array([*itertools.product(*others)], float)
    size, threads = blocks.prod(1)[:, None], choices[:, 0] * WARP
    # A tile fills its threads, unless it is the largest and they are the fewest.
    is_filled = size >= np.where(threads == threads.min(), np.minimum(threads, most), threads)
    tile, choice = np.nonzero(is_filled & (size <= threads * _MOST_ELEMENTS))
    return *blocks[tile].T, *choices[choice].T


def _tile_size(nest: Loop, tilings: Tilings) -> Array:
    rows, *stages = (
        math.prod(tilings.blocks[x] for x in loop.axes) for loop in (nest, *nest.stages)
    )
    return rows * functools.reduce(np.maximum, stages, 1)


def _one(nest: Loop, tilings: Tilings, at: int) -> Tiling:
    rows, *stages = (
        [int(tilings.blocks[x][at]) for x in loop.axes] for loop in (nest, *nest.stages)
    )
    programs = None if tilings.programs is None else int(tilings.programs[at])
    return Tiling(rows, stages, int(tilings.unroll[at]), programs)
