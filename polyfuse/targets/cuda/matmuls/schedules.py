"""From a kernel of matmuls to launches, with those that groups or a split depth add."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from polyfuse.sdk import (
    Index,
    Kernel,
    Launch,
    Loop,
    Names,
    Schedule,
    maximum,
    minimum,
    repeated,
    split_contraction,
    unused_names,
)
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.cuda import schedules as plain
from polyfuse.targets.cuda.geometry import Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.matmuls import tiles
from polyfuse.targets.cuda.matmuls.form import GROWN_ROWS, TiledMatmul
from polyfuse.targets.cuda.matmuls.groups import by_group
from polyfuse.targets.cuda.matmuls.packings import packing_of
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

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
        names, forms = unused_names(self._kernel), self._forms
        lines, few = forms[0].narrow_and_wide[0].lines, min(shape.rows, shape.columns)
        if not shape.warps_along or lines.static is not None or forms[0].group is not None:
            return self._launches(self._kernel.name, forms, shape, names)
        # A small tile would be slow if the rows grew, so each call launches the one that suits it.
        large = replace(tiles.for_few_rows(forms, self._gpu, GROWN_ROWS)[0], parts=1)
        if few >= GROWN_ROWS:
            return self._launches(self._kernel.name, forms, large, names)
        is_few = minimum(maximum(2 * few + 1 - lines, 0), 1)
        return [
            *self._launches(
                f"{self._kernel.name}_many", _repeated(forms, 1 - is_few), large, names
            ),
            *self._launches(self._kernel.name, _repeated(forms, is_few), shape, names),
        ]

    def _launches(
        self, name: str, forms: Sequence[TiledMatmul], shape: tiles.Shape, names: Names
    ) -> Schedule:
        has_bytes = shape.warps_along or any(form.dtype.itemsize == 1 for form in forms)
        settings: dict[str, Any] = {"warps": shape.warps, "vector": 16 if has_bytes else 8}
        settings |= {"stages": shape.stages, "products": True, "nests": []}
        for key in ("warps_along", "descriptors", "flatten", "prefetch"):
            settings |= {key: getattr(shape, key)} if getattr(shape, key) else {}
        before, nests, after = [], [], []
        for form in forms:
            nest, resident = form.nest, shape.resident
            if form.group is not None:
                finder, nest, spans = by_group(form, names)
                before.append(finder)
                settings.setdefault("spans", []).append(spans.name)
                resident = resident or _RESIDENT_WARPS // shape.warps
            elif shape.parts > 1:
                granule = math.lcm(shape.depth, packing_of(form.narrow_and_wide[1]).period)
                if granule * shape.parts <= form.stage.extent.hint:
                    nest, final = split_contraction(nest, shape.parts, granule, names)
                    after.append(final)
            nests.append(nest)
            blocks = [shape.rows] * len(form.left.axes) + [shape.columns]
            blocks = [1] * (len(nest.axes) - len(blocks)) + blocks
            programs = resident * self._gpu.processors or None
            steps = [[power_above(x.extent.interval[1])] for x in form.prologue] + [[shape.depth]]
            settings["nests"].append(asdict(Tiling(blocks, steps, programs=programs)))
        matmuls = Launch(replace(self._kernel, name=name, nests=tuple(nests)), settings)
        finders = self._plain(f"{name}_spans", before)
        return [*finders, matmuls, *self._plain(f"{name}_final", after)]

    def _plain(self, name: str, nests: Sequence[Loop]) -> Schedule:
        kernel = replace(self._kernel, name=name, nests=tuple(nests))
        return plain.schedule(kernel, self._gpu)


def _repeated(forms: Sequence[TiledMatmul], times: Index) -> list[TiledMatmul]:
    """The matmuls, with a new first axis that runs them once or never."""
    found = [TiledMatmul.of(repeated(form.nest, times), grouped=False) for form in forms]
    return [form for form in found if form is not None]
