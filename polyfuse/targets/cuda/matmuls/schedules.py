"""From a kernel of matmuls to launches, with those that groups or a split depth add."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from polyfuse.sdk import Kernel, Launch, Loop, Schedule, split_contraction, unused_names
from polyfuse.targets.cuda import schedules as plain
from polyfuse.targets.cuda.geometry import Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.matmuls import tiles
from polyfuse.targets.cuda.matmuls.form import TiledMatmul
from polyfuse.targets.cuda.matmuls.groups import by_group
from polyfuse.targets.cuda.matmuls.packings import packing_of
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES
from polyfuse.targets.cuda.tilings import Style

_RESIDENT_WARPS = 16  # on each processor, where only the data tells how many tiles there are


class Schedules(Sequence[Schedule]):
    """Each is made only once it is asked for."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self._kernel, self._gpu = kernel, gpu
        self._forms = [form.as_matrices() for form in map(TiledMatmul.of, kernel.nests) if form]
        takes_descriptors = kernel.narrow and kernel.alignment >= VECTOR_BYTES
        self._shapes = tiles.shapes(self._forms, gpu, takes_descriptors)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, at: Any) -> Any:
        found = self._shapes[at]
        return list(map(self._schedule, found)) if isinstance(at, slice) else self._schedule(found)

    def _schedule(self, shape: tiles.Shape) -> Schedule:
        kernel, names = self._kernel, unused_names(self._kernel)
        has_bytes = shape.warps_along or any(form.dtype.itemsize == 1 for form in self._forms)
        settings: dict[str, Any] = {"warps": shape.warps, "vector": 16 if has_bytes else 8}
        settings |= {"stages": shape.stages, "products": True, "nests": []}
        for name in ("warps_along", "descriptors", "flatten", "prefetch"):
            settings |= {name: getattr(shape, name)} if getattr(shape, name) else {}
        before, nests, after = [], [], []
        for form in self._forms:
            nest, resident = form.nest, shape.resident
            granule = math.lcm(shape.depth, packing_of(form.narrow_and_wide[1]).period)
            if form.group is not None:
                finder, nest, spans = by_group(form, names)
                before.append(finder)
                settings.setdefault("spans", []).append(spans.name)
                resident = resident or _RESIDENT_WARPS // shape.warps
            elif shape.parts > 1 and granule * shape.parts <= form.stage.extent.hint:
                nest, final = split_contraction(nest, shape.parts, granule, names)
                after.append(final)
            nests.append(nest)
            blocks = [shape.rows] * len(form.left.axes) + [shape.columns]
            blocks = [1] * (len(nest.axes) - len(blocks)) + blocks
            programs = resident * self._gpu.processors or None
            settings["nests"].append(asdict(Tiling(blocks, [[shape.depth]], programs=programs)))
        matmuls = Launch(replace(kernel, nests=tuple(nests)), settings)
        # There are few groups, so each program that finds a span takes many rows at once.
        finders = self._plain("spans", before, Style(warps=4, depth=2))
        return [*finders, matmuls, *self._plain("final", after, Style())]

    def _plain(self, suffix: str, nests: Sequence[Loop], style: Style) -> Schedule:
        kernel = replace(self._kernel, name=f"{self._kernel.name}_{suffix}", nests=tuple(nests))
        return plain.schedule(kernel, self._gpu, style)
