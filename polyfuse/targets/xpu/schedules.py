"""From a kernel to launches: which nests are split, which share a launch, and what to tune."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from polyfuse.sdk import (
    BlockAttention,
    BlockStates,
    Kernel,
    Launch,
    Load,
    Loop,
    Matmul,
    Schedule,
    Store,
    load,
    maximum,
    minimum,
    product,
    repeated,
    split_contraction,
    split_keys,
    split_reduction,
    split_sums,
    sums_across_rows,
    unused_names,
)
from polyfuse.sdk.gpu import power_below, splits
from polyfuse.targets.xpu import costs, cpu_layouts, gpu_layouts, routing
from polyfuse.targets.xpu.costs import Cost, Model
from polyfuse.targets.xpu.layout import Layout
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.nodes import attention, decoding, few_rows, matmul
from polyfuse.targets.xpu.pairs import over_pairs

Shape = Layout | matmul.MatmulShape | attention.AttentionShape | decoding.DecodingShape

_CPU_WIDTH, _CPU_GRAINS = 16, (1 << 15, 1 << 13, 1 << 17)
_GROUPS = gpu_layouts.USUAL_GROUP, 512, 1024
# A work-item's registers in the narrowest subgroup, less what the compiler keeps for itself.
_REGISTERS, _CORE_REGISTERS = 100, 1 << 16
_REGISTERS_IN_ANY_SUBGROUP = 38  # One that is twice as wide has half as many.
_MOST_CODE, _SECONDS_FOR_CODE = 6000, 1e-10  # An instruction must repay the time to compile it.
# A loop waits at each step, more than the counts say. Beside a matmul's many sums, few other
# work-items have room to hide that.
_LOOPED, _LOOPED_MATMUL = 1.05, 1.3
_MOST_TUNED = 8
_WORTH_SPLITTING = 6e-6  # seconds
_GROWN_KEYS, _MOST_PARTS = 2048, 32  # The first is to plan for, if there may be any number.
_FEWEST_STEPS = 4  # in a part of a matmul's depth


@dataclass(frozen=True)
class Piece:
    """A nest, laid out. It waits for the pieces of any earlier `phase`."""

    nest: Loop
    shape: Shape
    subgroup_size: int = 1
    seconds: float = 0
    phase: int = 0
    suffix: str = ""  # of its launch's name


Plan = list[Piece]  # for one nest


class Schedules(Sequence[Schedule]):
    """The default schedule, and the others only once they are asked for. The last is plainest."""

    def __init__(self, kernel: Kernel, limits: Limits) -> None:
        self._kernel, self._limits = kernel, limits

    @cached_property
    def _default(self) -> Schedule:
        planner = _Planner(self._kernel, self._limits)
        return _launches(self._kernel, [next(planner.plans(x)) for x in self._kernel.nests])

    @cached_property
    def _all(self) -> list[Schedule]:
        kernel, planner = self._kernel, _Planner(self._kernel, self._limits)
        choices = [[*planner.plans(nest)][:_MOST_TUNED] for nest in kernel.nests]
        ranks = range(1, max(map(len, choices), default=1))
        others = [_launches(kernel, [x[min(n, len(x) - 1)] for x in choices]) for n in ranks]
        return [self._default, *others, _launches(kernel, [*map(planner.plainest, kernel.nests)])]

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, at: Any) -> Any:
        return self._default if at == 0 else self._all[at]


def estimate(kernel: Kernel, limits: Limits) -> float:
    """The seconds of the default schedule on a GPU."""
    planner = _Planner(kernel, limits)
    return sum(_seconds(next(planner.plans(nest))) for nest in kernel.nests)


def _seconds(plan: Plan) -> float:
    return sum(piece.seconds for piece in plan)


def _after(plan: Plan, phases: int = 1, suffix: str = "_final") -> Plan:
    return [replace(x, phase=x.phase + phases, suffix=x.suffix + suffix) for x in plan]


def _launches(kernel: Kernel, plans: Sequence[Plan]) -> Schedule:
    groups: dict[tuple[int, int], list[Piece]] = {}
    for piece in (piece for plan in plans for piece in plan):
        groups.setdefault((piece.phase, piece.shape.group_size), []).append(piece)
    launches = []
    for _, pieces in sorted(groups.items(), key=lambda item: item[0]):
        name = kernel.name + pieces[0].suffix
        settings = {
            "subgroup_size": min(
                (x.subgroup_size for x in pieces if x.subgroup_size > 1), default=1
            ),
            "nests": [[type(x.shape).__name__, asdict(x.shape)] for x in pieces],
        }
        launches.append(
            Launch(replace(kernel, name=name, nests=tuple(x.nest for x in pieces)), settings)
        )
    return launches


class _Planner:
    def __init__(self, kernel: Kernel, limits: Limits) -> None:
        self._kernel, self._limits, self._names = kernel, limits, unused_names(kernel)
        groups = _GROUPS if len(kernel.nests) == 1 else _GROUPS[:1]  # Then they share a launch.
        self._groups = sorted({min(size, limits.largest_group) for size in groups})

    def plans(self, nest: Loop) -> Iterator[Plan]:
        """From the one that is expected to be fastest."""
        if (form := routing.block_attention(nest, self._limits)) is not None:
            blocks = decoding.shapes(form, self._limits) or attention.shapes(form, self._limits)
            return (self._attention(form, shape) for shape in blocks)
        if not (matmuls := Matmul.all_of(nest)):
            return self._of_loops([nest, *(over_pairs(nest) if self._limits.is_gpu else ())])
        if routing.has_few_rows(matmuls):
            return self._of_loops([*few_rows.forms(matmuls[0])])
        shapes = dict.fromkeys(matmul.shapes(matmuls, self._limits))
        return (self._tiled(matmuls[0], shape) for shape in shapes)

    def plainest(self, nest: Loop) -> Plan:
        """With no vectors, subgroups or matrix units, as far as the nest can do without."""
        matmuls, limits = Matmul.all_of(nest), self._limits
        if nest.nodes and not (matmuls and routing.has_few_rows(matmuls)):
            *_, plan = self.plans(nest)
            return [replace(piece, subgroup_size=1) for piece in plan]
        if not limits.is_gpu:
            return [Piece(*cpu_layouts.choose(nest, limits, 1, _CPU_GRAINS[0]))]
        if (halves := split_sums(self._alone(nest), None, self._names)) is not None:
            first, *totals = (self.plainest(x) for half in halves for x in half.nests)
            return [*first, *(piece for plan in totals for piece in _after(plan))]
        return [Piece(nest, gpu_layouts.plainest(nest, limits))]

    def _alone(self, nest: Loop) -> Kernel:
        return replace(self._kernel, nests=(nest,))

    def _of_loops(self, forms: Sequence[Loop]) -> Iterator[Plan]:
        if not self._limits.is_gpu:
            return (self._on_cpu(forms[-1], grain) for grain in _CPU_GRAINS)
        if sums_across_rows(forms[0]):
            return self._with_sums(forms[0])
        plans = [[piece] for piece in self._pieces(forms)]
        # A second launch can repay itself only if the first takes longer than both would to start.
        if _seconds(plans[0]) > _WORTH_SPLITTING:
            full = self._limits.busy_items // self._groups[0]
            for halves in splits(self._kernel, forms[0], (full // 2, 2 * full), self._names):
                first, second = (self._pieces([half], is_split=True)[0] for half in halves)
                plans.append([first, *_after([second])])
        return iter(sorted(plans, key=_seconds))

    def _on_cpu(self, nest: Loop, grain: int) -> Plan:
        def piece(nest: Loop) -> Piece:
            return Piece(*cpu_layouts.choose(nest, self._limits, _CPU_WIDTH, grain))

        whole = piece(nest)
        assert isinstance(whole.shape, Layout)
        parts = cpu_layouts.parts(whole.nest, whole.shape, self._limits)
        halves = parts > 1 and split_reduction(self._alone(nest), parts, _CPU_WIDTH, self._names)
        return (
            [piece(halves[0].nests[0]), *_after([piece(halves[1].nests[0])])] if halves else [whole]
        )

    def _pieces(self, nests: Sequence[Loop], is_split: bool = False) -> list[Piece]:
        """The best layout of each kind, from the fastest on.

        Large work-groups serve only long stages that have not been split.
        """
        is_short = all(stage.extent.hint <= self._groups[0] for stage in nests[0].stages)
        groups = self._groups[:1] if is_split or is_short else self._groups
        limits, candidates = self._limits, list[tuple[Loop, Layout]]()
        for form in (form for nest in nests for form in gpu_layouts.forms(nest)):
            candidates += [(form, layout) for layout in gpu_layouts.layouts(form, groups)]
        candidates += gpu_layouts.tiles(nests[0], limits, self._groups[0])
        best: dict[object, Piece] = {}
        for piece, _ in sorted(self._costed(candidates), key=lambda pair: pair[0].seconds):
            layout = piece.shape
            assert isinstance(layout, Layout)
            vectors = ((x.width > 1, x.along, x.spacing > 1) for x in (layout.rows, *layout.stages))
            best.setdefault((piece.nest, layout.group_size, layout.held, *vectors), piece)
        return [*best.values()] or self.plainest(nests[0])

    def _costed(self, candidates: Iterable[tuple[Loop, Layout]]) -> Iterator[tuple[Piece, Cost]]:
        """Those that fit the device."""
        limits, models = self._limits, dict[Loop, Model]()
        for nest, layout in candidates:
            if nest not in models:
                models[nest] = Model(nest, limits, self._kernel.alignment)
            cost, subgroup = models[nest].cost(layout), limits.subgroup_size
            if cost.registers > _REGISTERS_IN_ANY_SUBGROUP:
                subgroup = limits.narrowest_subgroup
            fits = cost.fewest_registers <= _REGISTERS and cost.code <= _MOST_CODE
            fits |= all(x.width == 1 for x in (layout.rows, *layout.stages)) and not layout.held
            # A core has only so many registers, and a work-group only so many subgroups.
            fits &= (
                layout.group_size <= self._groups[0]
                or cost.registers * layout.group_size <= _CORE_REGISTERS
            )
            fits &= layout.group_size * limits.subgroup_size <= limits.largest_group * subgroup
            if fits and cost.local_bytes <= limits.local_bytes * 0.9:
                # Only light pointwise work is left free: the compiler may pick 32, and spill.
                is_free = not nest.stages and cost.registers <= _REGISTERS_IN_ANY_SUBGROUP
                seconds = costs.seconds(cost.work) + cost.code * _SECONDS_FOR_CODE
                if nest.stages and not layout.held:
                    seconds *= _LOOPED_MATMUL if nest.nodes else _LOOPED
                yield Piece(nest, layout, 1 if is_free else subgroup, seconds), cost

    def _with_sums(self, nest: Loop) -> Iterator[Plan]:
        """A fixed number of teams keep the sums in registers, or else each row has its own."""
        summed = sums_across_rows(nest).values()
        candidates = [
            (nest, layout)
            for layout in gpu_layouts.layouts(nest, self._groups)
            if layout.rows.width == 1
            if all(layout.held_steps(layout.spaces(nest)[stage]) for stage in summed)
        ]
        costed = sorted(self._costed(candidates), key=lambda pair: pair[0].seconds)
        for piece, cost in costed[:_MOST_TUNED]:
            layout = piece.shape
            assert isinstance(layout, Layout)
            needed = math.ceil((nest.extent.static or 1 << 30) / layout.teams)
            workers = min(cost.resident_groups, needed) * layout.teams
            partial, totals = self._split_sums(nest, workers)
            yield [replace(piece, nest=partial, shape=replace(layout, workers=workers)), *totals]
        if not costed:
            partial, totals = self._split_sums(nest, None)
            yield from ([piece, *totals] for piece in self._pieces([partial]))

    def _split_sums(self, nest: Loop, workers: int | None) -> tuple[Loop, Plan]:
        halves = split_sums(self._alone(nest), workers, self._names)
        assert halves is not None
        return halves[0].nests[0], [x for total in halves[1].nests for x in self._later(total)]

    def _subgroup(self, shape: Shape) -> int:
        """For matmuls and attention, which need all the registers that a work-item can have."""
        size = self._limits.narrowest_subgroup
        return size if shape.group_size >= size else 1

    def _later(self, nest: Loop) -> Plan:
        return _after(next(self.plans(nest)))

    def _tiled(self, form: Matmul, shape: matmul.MatmulShape) -> Plan:
        """With its depth split, if it has too few tiles to fill a GPU."""
        nest, limits, subgroup = form.nest, self._limits, self._subgroup(shape)
        tiles = product(shape.blocks(nest))
        items, steps = max(tiles.hint, 1) * shape.group_size, form.stage.extent.hint // shape.depth
        parts = power_below(min(limits.busy_items / 4 / items, steps // _FEWEST_STEPS, 8))
        if parts == 1 or not limits.is_gpu or len(form.stage.axes) > 1 or form.dot.bounds:
            return [Piece(nest, shape, subgroup)]
        unsplit = Plan()
        if tiles.static is None:  # If they grow, the parts would only take memory.
            is_few = minimum(maximum(2 * tiles.hint + 1 - tiles, 0), 1)
            unsplit = [Piece(repeated(nest, 1 - is_few), shape, subgroup)]
            nest = repeated(nest, is_few)
        partial, final = split_contraction(nest, parts, shape.depth, self._names)
        return [Piece(partial, shape, subgroup), *unsplit, *self._later(final)]

    def _attention(
        self, form: BlockAttention, shape: attention.AttentionShape | decoding.DecodingShape
    ) -> Plan:
        nest, after = form.nest, Plan()
        has_stores = any(isinstance(statement, Store) for statement in form.stage.body)
        if form.attend is not None and not has_stores and (parts := self._parts(form, shape)) > 1:
            nest, final = split_keys(form, parts, shape.keys, self._names)
            shape, after = replace(shape, parts=parts), self._later(final)
        if isinstance(shape, decoding.DecodingShape):
            return [Piece(nest, shape, self._subgroup(shape)), *after]
        # A block that stores its scores must run even if none of its terms is needed.
        if not form.conditions or has_stores or form.key.extent.interval[1] <= shape.keys:
            return [Piece(nest, shape, self._subgroup(shape)), *after]
        states = BlockStates(form, shape.queries, shape.keys)
        finding, table = states.table(self._names)
        at = {
            old: new.index for old, new in zip(form.nest.axes[::-1], nest.axes[::-1], strict=False)
        }
        entry = load(table, [states.line(at) * states.length])
        assert isinstance(entry, Load)
        before = _after(next(self.plans(finding)), 0, "_states")
        own = Piece(
            Loop(nest.axes, (entry, *nest.body)),
            replace(shape, is_tabled=True),
            self._subgroup(shape),
        )
        return [*before, *_after([own, *after], 1 + before[-1].phase, "")]

    def _parts(
        self, form: BlockAttention, shape: attention.AttentionShape | decoding.DecodingShape
    ) -> int:
        """How many work-groups share the keys of a block of queries, if those are few."""
        if form.queries.interval[1] > shape.queries * 2:
            return 1
        groups = max(math.prod(x.hint for x in shape.blocks(form.nest)), 1)
        keys = form.key.extent.static or max(form.key.extent.hint, _GROWN_KEYS)
        wanted = (
            self._limits.busy_items / shape.group_size
            if self._limits.is_gpu
            else 4 * self._limits.compute_units
        )
        return power_below(min(wanted / groups, keys / shape.keys, _MOST_PARTS))
