"""About how long a layout of a nest takes on a GPU, and how many registers it needs.

Times are in the bytes that memory would move meanwhile: GPUs of all sizes have about the same
arithmetic, cache speed and work-items for each of those. The rates were fitted on the test bench.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Axis,
    Buffer,
    Load,
    Loop,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    Value,
    access,
    dependencies,
    sums_across_rows,
)
from polyfuse.sdk.gpu import LINE, Footprint, join_cost, strides_of, typical, waves, words
from polyfuse.targets.xpu.layout import Layout, Space, row_bytes, tile_bytes, transposed_loads
from polyfuse.targets.xpu.limits import CORE_ITEMS, Limits
from polyfuse.targets.xpu.rates import RATES
from polyfuse.targets.xpu.steps import Step, lanes_of

_OVERLAP = 3.6
_LAUNCH, _BYTES_A_SECOND = 20, 1.15e7  # for each work-item that the device holds
_INSTRUCTIONS = "operations", "indexing", "requests", "shuffles", "local accesses"
_OF_AN_ITEM = *_INSTRUCTIONS, "lines", "stored sectors", "atomic sectors"
_WAITS = "rounds", "cached rounds", "barriers", "waves", "in turn"
# Work within a group takes turns at one resource, and the groups overlap.
_RESOURCES = (
    ("bytes", "bytes again", "cut lines"),
    ("bytes of the busiest core",),
    _INSTRUCTIONS,
    ("lines",),
    ("loaded sectors", "stored sectors", "atomic sectors"),
    _WAITS,
    ("groups",),
)
_TOGETHER, _CLUSTER = 32, 16  # work-items whose requests coalesce, and that shuffle
_CACHED_BYTES, _SMALL_BUFFER = 128, 1 << 16  # The first is for each work-item.
_OWN_REGISTERS, _FREE_REGISTERS, _MOST_LOADED = 16, 32, 40

Sharing = Sequence[tuple[Space, int]]  # spaces and their work-items, from the fastest on


@dataclass(frozen=True)
class Cost:
    """A compiler would use `registers`, and can do with `fewest_registers`.

    `work` has a count for each of the `RATES`, for each work-item that the device holds.
    """

    work: Mapping[str, float]
    registers: float
    fewest_registers: float
    local_bytes: float
    code: float  # instructions
    resident_groups: int


def seconds(work: Mapping[str, float], rates: Mapping[str, float] = RATES) -> float:
    """The busiest resource sets the time, and any that is nearly as busy adds to it."""
    times = (sum(rates[name] * work[name] for name in names) for names in _RESOURCES)
    overlapped: float = sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP)
    return (overlapped + _LAUNCH) / _BYTES_A_SECOND


class Model:
    """Of one nest. `alignment` is that of the buffers."""

    def __init__(self, nest: Loop, limits: Limits, alignment: int) -> None:
        self.nest, self._limits, self._alignment = nest, limits, alignment
        self.varying, self.sums = access.dependence(nest), sums_across_rows(nest)
        self._steps: dict[object, Step] = {}
        used = {x for stage in nest.stages for s in stage.body for x in dependencies(s)}
        self.row_values = [x for x in nest.body if isinstance(x, Value) and x in used]
        self._bytes = self._least_bytes()

    def cost(self, layout: Layout) -> Cost:
        group, limits = _Group(self, layout), self._limits
        counts, groups = group.counts, max(math.prod(x.hint for x in layout.blocks(self.nest)), 1)
        registers = _OWN_REGISTERS + group.kept + group.in_use
        room = min(
            CORE_ITEMS * min(_FREE_REGISTERS / registers, 1) / layout.group_size,
            2 * limits.local_bytes / max(group.local_bytes, 1),
        )
        cores = max(limits.busy_items // CORE_ITEMS, 1)
        resident, busiest = cores * max(int(room), 1), math.ceil(groups / cores) * cores
        counts["waves"], counts["in turn"] = 1, sum(counts[name] for name in _INSTRUCTIONS)
        work = {name: counts[name] * busiest * layout.group_size for name in _OF_AN_ITEM}
        work |= {name: counts[name] * groups for name in ("bytes again", "cut lines")}
        work |= {"bytes": self._bytes, "loaded sectors": counts["loaded sectors"] * busiest}
        work["bytes of the busiest core"] = (self._bytes + work["bytes again"]) * busiest / groups
        work = {
            name: count / limits.busy_items for name, count in (work | {"groups": groups}).items()
        }
        work |= {name: counts[name] * max(float(waves(groups, resident)), 1) for name in _WAITS}
        width = max(x.width for x in (layout.rows, *layout.stages))
        fewest = _OWN_REGISTERS + group.kept + group.joined + 2 * width + group.in_use / 2
        return Cost(work, registers, fewest, group.local_bytes, group.code, resident)

    def step(self, body: tuple[Statement, ...], axes: Sequence[Axis], space: Space) -> Step:
        vectors = space.vectors
        key = body, space.axes, vectors.width, vectors.along, vectors.spacing == 1
        if key not in self._steps:
            own = [x for x in body if not isinstance(x, Loop) and x not in self.sums]
            self._steps[key] = Step(own, axes, space, self.varying, self._alignment)
        return self._steps[key]

    def _least_bytes(self) -> float:
        nest, touched = self.nest, Counter[tuple[Buffer, bool]]()
        for loop in nest, *nest.stages:
            for x in (x for x in loop.body if x not in self.sums):
                if isinstance(x, (Load, Store)) and x.buffer.role is not Role.LOCAL:
                    moving = strides_of(x, [*nest.axes, *(() if loop is nest else loop.axes)])
                    elements = math.prod(typical(axis.extent) for axis, _ in moving)
                    touched[x.buffer, isinstance(x, Load)] += elements
        return sum(min(n, x.span.hint) * x.dtype.itemsize for (x, _), n in touched.items())


class _Group:
    """What one work-group takes. Registers, waits and `_OF_AN_ITEM` are those of one work-item."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self._model, self._nest, self._layout = model, model.nest, layout
        self.counts: dict[str, float] = defaultdict(float)
        self.kept = self.in_use = self.joined = self.local_bytes = self.code = 0.0
        self._earlier: set[Buffer] = set()
        (self._count_tile if layout.tile else self._count_rows)()

    def _count_rows(self) -> None:
        model, nest, layout = self._model, self._nest, self._layout
        rows, is_private = Space(nest.axes, layout.rows), layout.keeps_locals_in_registers(nest)

        def sharing(stage: Space) -> Sharing:
            parts = [(stage, layout.team_size), (rows, layout.teams)]
            return parts[::-1] if layout.across_rows else parts

        self._count(model.step(nest.body, nest.axes, rows), sharing(Space(())), 1, True)
        self.kept += sum(
            lanes_of(x, rows, model.varying) * words(x.dtype) for x in model.row_values
        )
        for stage, space in layout.spaces(nest).items():
            steps = math.ceil(max(space.units.hint, 1) / layout.team_size)
            step = model.step(
                stage.body, nest.axes + stage.axes, space if space.width > 1 else rows
            )
            self._count(step, sharing(space), steps, layout.held_steps(space) is not None)
            self._count_joins(stage, steps, layout.held_steps(space) is not None)
            self.counts["local accesses"] += steps * step.local_accesses * (not is_private)
            for x in (x for x in stage.body if isinstance(x, Store)):
                if x in model.sums or (is_private and x.buffer in nest.locals):
                    self.kept += words(x.buffer.dtype) * steps * space.width * rows.width
        self.local_bytes += row_bytes(nest) * layout.teams * rows.width * (not is_private)

    def _count_tile(self) -> None:
        nest, layout, fetched = self._nest, self._layout, transposed_loads(self._nest)
        bodies = tuple(fetched), tuple([x for x in nest.body if x not in fetched])
        orders = nest.axes[:-3:-1], nest.axes[-2:]
        for body, axes, box in zip(bodies, orders, layout.tile_spaces(), strict=True):
            steps, space = math.ceil(box.units.constant / layout.teams), Space(axes, box.vectors)
            sides = {axis: count.constant for axis, count in zip(axes, box.counts, strict=True)}
            step = self._model.step(body, nest.axes, space)
            self._count(step, [(space, layout.teams)], steps, True, sides)
            self.counts["local accesses"] += steps * len(fetched) * box.width
        self.counts["barriers"] += 1
        self.local_bytes += tile_bytes(nest, layout.tile)

    def _count(
        self,
        step: Step,
        sharing: Sharing,
        steps: int,
        is_held: bool,
        sides: Mapping[Axis, int] | None = None,
    ) -> None:
        counts, written_out = self.counts, steps if is_held else 1
        again = {
            use for use in step.requests if use.kind == "loaded" and use.buffer in self._earlier
        }
        # Where a stage is held, its values are still in registers.
        uses = {use: n for use, n in step.requests.items() if not (is_held and use in again)}
        near = _box(sharing, _TOGETHER, sides or {})
        for use, requests in uses.items():
            sectors, lines = _touched(use.request, near)
            counts["requests"] += steps * requests
            counts["lines"] += steps * requests * lines / _TOGETHER
            if use.kind != "loaded":
                counts[f"{use.kind} sectors"] += steps * requests * sectors / _TOGETHER
        box = _box(sharing, self._layout.group_size, sides or {})
        for space in (space for space, _ in sharing if space.width > 1):
            box[space.axis] = min(box[space.axis] * space.width, typical(space.axis.extent))
        large = [x for x in uses if x.buffer.span.hint * x.buffer.dtype.itemsize > _SMALL_BUFFER]
        for use in {(x.buffer, x.kind, x.elements): x for x in large}.values():
            self._count_traffic(use.elements, box, steps, use.kind == "loaded", use in again)
        # Work-items that have a partial vector among them run the code for both kinds.
        ragged = (x for x, _ in sharing if x.is_ragged and not x.is_mostly_ragged)
        paths = 1 + sum(near[x.axis] / max(x.counts[x.vectors.along].hint, 1) for x in ragged)
        counts["operations"] += steps * step.operations * paths
        counts["indexing"] += steps * step.indexing * paths
        self.code += written_out * (step.operations + step.indexing + sum(uses.values()))
        if any(use.kind == "loaded" for use in uses):
            is_far = any(use.kind == "loaded" and use not in again for use in large)
            rounds = math.ceil(step.loaded * written_out / _MOST_LOADED) * steps / written_out
            far = is_far * min(rounds, steps) * (1 + step.gathers)
            counts["rounds"] += far
            counts["cached rounds"] += max(rounds - far, 0)
        width = max(space.width for space, _ in sharing)
        self.in_use = max(self.in_use, min(step.loaded * written_out, _MOST_LOADED) + width)
        self.kept += steps * width * (is_held and bool(again))
        self._earlier.update(use.buffer for use in step.requests if use.kind == "loaded")

    def _count_traffic(
        self, elements: Footprint, box: Mapping[Axis, float], steps: int, loads: bool, again: bool
    ) -> None:
        """What reaches the second cache. A core's own serves whatever a step loads twice."""
        sectors, lines = _touched(elements, box)
        self.counts["loaded sectors"] += steps * sectors * loads
        if elements.axes >= box.keys():
            useful = math.prod(box.values()) * elements.itemsize
            self.counts["cut lines"] += steps * max(lines - useful / LINE, 0)
            missed = steps * useful / self._layout.group_size / _CACHED_BYTES - 0.5
            self.counts["bytes again"] += again * steps * useful * min(max(missed, 0), 1)

    def _count_joins(self, stage: Loop, steps: int, is_held: bool) -> None:
        layout, counts = self._layout, self.counts
        size, width = layout.team_size, layout.rows.width
        cluster = 1 if layout.across_rows else min(size, _CLUSTER)
        clusters, levels = size // cluster, math.log2(cluster)
        for join in (x for x in stage.body if isinstance(x, (Reduce, Scan))):
            state = sum(words(x.dtype) for x in join.results) * width
            times, exchanges = 1, levels + min(clusters - 1, 5)
            if isinstance(join, Scan):
                times, exchanges = steps, levels + (size > 1) + clusters - 1
            counts["shuffles"] += times * levels * state
            counts["local accesses"] += times * (exchanges - levels) * state
            counts["operations"] += times * exchanges * join_cost(join) * width
            counts["barriers"] += times * (levels / 4 + math.log2(clusters) / 2)
            self.code += min(exchanges, 10) * (state + join_cost(join) * width)
            self.kept += state
            self.joined = max(self.joined, state)
            arrays = (clusters > 1) * (times if is_held else 1 + isinstance(join, Scan))
            self.local_bytes += 4 * state * clusters * layout.teams * arrays


def _box(sharing: Sharing, items: float, sides: Mapping[Axis, int]) -> dict[Axis, float]:
    """The units along each axis that so many neighbouring work-items cover."""
    box = {}
    for space, count in sharing:
        own = min(items, count)
        items /= own
        for axis, units in reversed([*zip(space.axes, space.counts, strict=False)]):
            box[axis] = min(own, sides.get(axis) or max(units.hint, 1))
            own /= box[axis]
    return box


def _touched(footprint: Footprint, box: Mapping[Axis, float]) -> tuple[float, float]:
    """Sectors and lines."""
    return _under(footprint, *(box.get(axis, 1) for axis, _ in footprint.strides))


@functools.lru_cache(4096)
def _under(footprint: Footprint, *extents: float) -> tuple[float, float]:
    axes = (axis for axis, _ in footprint.strides)
    sectors, lines, _ = footprint.touched(dict(zip(axes, extents, strict=True)))
    return float(sectors), float(lines)
