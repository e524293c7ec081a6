"""From a kernel to launches: which nests are split, which share a launch, and what to tune."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from polyfuse.sdk import (
    Kernel,
    Launch,
    Loop,
    Schedule,
    collapse_stages,
    split_reduction,
    split_scan,
    split_sums,
    sums_across_rows,
    unused_names,
)
from polyfuse.targets.cuda import rewrites
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.tilings import (
    Piece,
    Style,
    Tiler,
    fits_registers,
    vector_length,
)

STYLES = (
    Style(),
    Style(depth=2),
    Style(depth=0.5),
    Style(warps=2),
    Style(warps=0.5),
    Style(warps=2, depth=0.5),
    Style(warps=0.5, depth=2),
    Style(spread=2),
    Style(spread=0.5),
    *(Style(reverse=name) for name in ("align", "flat", "registers", "vector", "wide", "window")),
)
_SCAN_GRANULE, _REDUCTION_GRANULE = 128, 16


class Schedules(Sequence[Schedule]):
    """The default schedule, and the others only once they are asked for."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self._kernel, self._gpu = kernel, gpu
        self._default = schedule(kernel, gpu, STYLES[0])

    @cached_property
    def _distinct(self) -> list[Schedule]:
        found: dict[str, Schedule] = {}
        others = (schedule(self._kernel, self._gpu, style) for style in STYLES[1:])
        for launches in (self._default, *others):
            shapes = [[str(nest.extent) for nest in launch.kernel.nests] for launch in launches]
            found.setdefault(json.dumps([shapes, [x.settings for x in launches]]), launches)
        return list(found.values())

    def __len__(self) -> int:
        return len(self._distinct)

    def __getitem__(self, at: Any) -> Any:
        return self._default if at == 0 else self._distinct[at]


def schedule(kernel: Kernel, gpu: Gpu, style: Style) -> Schedule:
    planner = _Planner(kernel, Tiler(gpu, style, kernel.alignment >= rewrites.VECTOR_BYTES))
    groups: dict[tuple[int, int], list[Piece]] = {}
    for nest in kernel.nests:
        for phase, piece in planner.plan(nest, 0):
            groups.setdefault((phase, piece.warps), []).append(piece)
    return [
        Launch(
            replace(
                kernel,
                name=f"{kernel.name}_{at}" if at else kernel.name,
                nests=tuple(p.nest for p in pieces),
            ),
            {
                "warps": warps,
                "vector": _vector(pieces, style),
                "nests": [asdict(piece.tiling) for piece in pieces],
            },
        )
        for at, ((_, warps), pieces) in enumerate(sorted(groups.items(), key=lambda item: item[0]))
    ]


def _vector(pieces: Sequence[Piece], style: Style) -> int:
    length = max(vector_length(piece.nest) for piece in pieces)
    return 8 if style.decide("vector", length == 8) else 4


class _Planner:
    def __init__(self, kernel: Kernel, tiler: Tiler) -> None:
        self._kernel, self._tiler = kernel, tiler
        self._names = unused_names(kernel)

    def plan(self, nest: Loop, phase: int) -> list[tuple[int, Piece]]:
        """The pieces of a nest, each with its phase. A phase waits for all the earlier ones."""
        if sums := sums_across_rows(nest):
            return self._plan_sums(collapse_stages(nest, set(sums.values())), phase)
        halves = self._split(nest) or [nest]
        return [(phase + at, self._tiler.tile(half)) for at, half in enumerate(halves)]

    def _split(self, nest: Loop) -> Sequence[Loop] | None:
        if len(nest.stages) != 1 or nest.locals or (parts := self._tiler.parts(nest)) < 2:
            return None
        kernel = replace(self._kernel, nests=(nest,))
        if nest.stages[0].kind == "scan":
            halves = split_scan(kernel, parts, _SCAN_GRANULE, self._names)
        else:
            halves = split_reduction(kernel, parts, _REDUCTION_GRANULE, self._names)
        return halves and [half.nests[0] for half in halves]

    def _plan_sums(self, nest: Loop, phase: int) -> list[tuple[int, Piece]]:
        tiler = self._tiler
        stages = sums_across_rows(nest).values()
        if fits_registers(nest) and all(stage.extent.static for stage in stages):
            piece = tiler.in_registers(nest, fewest_warps=2)
            resident = max(int(16 * tiler.style.spread) // piece.warps, 1)
            programs = max(min(piece.tiling.tiles(piece.nest).hint, resident * tiler.processors), 2)
            nest, totals = self._split_sums(piece.nest, programs)
            scratch = [store.buffer.name for store in sums_across_rows(nest)]
            piece = Piece(nest, replace(piece.tiling, programs=programs, sums=scratch), piece.warps)
        else:
            nest, totals = self._split_sums(nest, None)
            piece = tiler.tile(nest)
        return [(phase, piece), *(x for total in totals for x in self.plan(total, phase + 1))]

    def _split_sums(self, nest: Loop, programs: int | None) -> tuple[Loop, Sequence[Loop]]:
        halves = split_sums(replace(self._kernel, nests=(nest,)), programs, self._names)
        assert halves is not None
        return halves[0].nests[0], halves[1].nests
