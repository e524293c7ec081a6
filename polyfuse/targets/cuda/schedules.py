"""From a kernel to launches: which nests are split, which share a launch, and what to tune."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from polyfuse.sdk import (
    Kernel,
    Launch,
    Loop,
    Names,
    Schedule,
    split_sums,
    sums_across_rows,
    unused_names,
)
from polyfuse.sdk.gpu import splits
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.rates import RATES
from polyfuse.targets.cuda.tilings import Piece, Space

Plan = list[Piece]  # for one nest

_SHARED_WARPS = 4  # Nests that have as many can share a launch.
_PROGRAMS_FOR_EACH_PROCESSOR = 4, 16  # that a split aims at
_MOST_TUNED = 12


def schedule(kernel: Kernel, gpu: Gpu) -> Schedule:
    """The one that is expected to be fastest."""
    return _launches(kernel, [plans[0] for plans in _plans(kernel, gpu, 1)])


def estimate(kernel: Kernel, gpu: Gpu) -> float:
    """The seconds of that schedule."""
    return sum(_nanoseconds(plans[0]) for plans in _plans(kernel, gpu, 1)) / 1e9


def ranked(kernel: Kernel, gpu: Gpu, variety: int = 2) -> list[Schedule]:
    """Unlike schedules, from the fastest that is expected. More `variety` gives more of them."""
    choices = _plans(kernel, gpu, variety)
    ranks = range(max(map(len, choices), default=1))
    found: dict[str, Schedule] = {}
    for launches in (_launches(kernel, [x[min(n, len(x) - 1)] for x in choices]) for n in ranks):
        shapes = [[str(nest.extent) for nest in launch.kernel.nests] for launch in launches]
        found.setdefault(json.dumps([shapes, [x.settings for x in launches]]), launches)
    return list(found.values())


class Schedules(Sequence[Schedule]):
    """The default schedule, and the others only once they are asked for."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self._kernel, self._gpu, self._default = kernel, gpu, schedule(kernel, gpu)

    @cached_property
    def _all(self) -> list[Schedule]:
        best, *others = ranked(self._kernel, self._gpu)
        plainest = max(reversed([best, *others]), key=_plainness)
        rivals = [x for x in others[: _MOST_TUNED - 2] if x is not plainest]
        return [self._default, *rivals] + ([] if plainest is best else [plainest])

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, at: Any) -> Any:
        return self._default if at == 0 else self._all[at]


def _plainness(launches: Schedule) -> tuple[int, bool, float]:
    tilings = [(x.settings["warps"], t) for x in launches for t in x.settings["nests"]]
    sizes = (
        math.prod(t["rows"]) * max(map(math.prod, t["stages"]), default=1) / w for w, t in tilings
    )
    return -len(launches), all(t["unroll"] == 1 for _, t in tilings), -max(sizes, default=0)


def _launches(kernel: Kernel, plans: Sequence[Plan]) -> Schedule:
    groups: dict[tuple[int, int], list[Piece]] = {}
    for plan in plans:
        for piece in plan:
            groups.setdefault((piece.phase, piece.warps), []).append(piece)
    return [
        Launch(
            replace(
                kernel,
                name=f"{kernel.name}_{at}" if at else kernel.name,
                nests=tuple(piece.nest for piece in pieces),
            ),
            {
                "warps": warps,
                "vector": max(piece.vector for piece in pieces),
                "nests": [asdict(piece.tiling) for piece in pieces],
            },
        )
        for at, ((_, warps), pieces) in enumerate(sorted(groups.items(), key=lambda item: item[0]))
    ]


def _nanoseconds(plan: Plan) -> float:
    return sum(piece.nanoseconds for piece in plan)


def _plans(kernel: Kernel, gpu: Gpu, variety: int) -> list[list[Plan]]:
    """For each nest, its plans from the best on."""
    planner = _Planner(kernel, gpu, variety, unused_names(kernel))
    return [sorted(planner.plans(nest), key=_nanoseconds) for nest in kernel.nests]


class _Planner:
    def __init__(self, kernel: Kernel, gpu: Gpu, variety: int, names: Names) -> None:
        self._kernel, self._gpu, self._variety, self._names = kernel, gpu, variety, names
        self._space = Space(gpu, kernel.alignment)

    def plans(self, nest: Loop) -> Iterator[Plan]:
        if sums_across_rows(nest):
            yield from self._with_sums(nest)
            return
        is_shared = len(self._kernel.nests) > 1 and not nest.locals
        space = replace(self._space, warps=[_SHARED_WARPS]) if is_shared else self._space
        pieces = space.pieces(nest, self._variety)
        yield from ([piece] for piece in pieces)
        # A second launch can repay itself only if the first takes longer than both would to start.
        if self._variety > 1 or pieces[0].nanoseconds > 3 * RATES["launches"]:
            programs = (n * self._gpu.processors for n in _PROGRAMS_FOR_EACH_PROCESSOR)
            for halves in splits(self._kernel, nest, programs, self._names):
                first, second = (space.pieces(half, self._variety) for half in halves)
                for rank in range(max(len(first), len(second))):
                    yield [first[rank % len(first)], replace(second[rank % len(second)], phase=1)]

    def _with_sums(self, nest: Loop) -> Iterator[Plan]:
        """A fixed number of programs keep the sums in registers, or else each row has its own."""
        pieces = replace(self._space, sums=True).pieces(nest, self._variety)
        for piece in pieces[: 1 if self._variety == 1 else None]:
            programs = max(min(piece.tiling.tiles(piece.nest).hint, piece.tiling.programs or 0), 2)
            partial, totals = self._split_sums(piece.nest, programs)
            scratch = [store.buffer.name for store in sums_across_rows(partial)]
            tiling = replace(piece.tiling, programs=programs, sums=scratch)
            yield [replace(piece, nest=partial, tiling=tiling), *totals]
        if not pieces:
            partial, totals = self._split_sums(nest, None)
            yield from ([piece, *totals] for piece in self._space.pieces(partial, self._variety))

    def _split_sums(self, nest: Loop, programs: int | None) -> tuple[Loop, Plan]:
        halves = split_sums(replace(self._kernel, nests=(nest,)), programs, self._names)
        assert halves is not None
        planner = _Planner(halves[1], self._gpu, 1, self._names)
        plans = [min(planner.plans(total), key=_nanoseconds) for total in halves[1].nests]
        return halves[0].nests[0], [replace(x, phase=x.phase + 1) for p in plans for x in p]
