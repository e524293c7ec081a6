"""Choosing, for one nest, the axes that become lanes and those that threads share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from polyfuse.sdk import Axis, Buffer, Load, Loop, Reduce, Store, access
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.collisions import is_disjoint, ordered_stores, summed_across_rows
from polyfuse.targets.cpu.lanes import Lanes, Pattern
from polyfuse.targets.cpu.short_rows import ShortRows, find_short_rows

_LOOP_CYCLES = 4  # entering and leaving a vector loop
_ACROSS_LANES_JOINS = 10  # the shuffles and joins that end a reduction along the lanes
_TRANSPOSED_CYCLES = 6  # an access through a tile, on the scale of `Pattern`
_SMALLEST_TRANSPOSED = 8


@dataclass(frozen=True)
class Plan:
    """Either `rows` has an axis, and the stages are plain loops over vectors of rows, or it has
    none, and each stage has lanes of its own."""

    nest: Loop
    rows: Lanes
    stages: Mapping[Loop, Lanes]
    serial: tuple[Axis, ...]  # row axes whose stores collide: one thread takes them in order
    summed: tuple[Buffer, ...]
    row_cycles: float  # for each row, outside its stages
    stage_cycles: Mapping[Loop, float]  # for each iteration
    across: Axis | None = None  # with the lanes' axis, it spans the transposing tiles
    transposed: tuple[Load | Store, ...] = ()
    short_rows: tuple[ShortRows, ...] = ()

    @property
    def cycles(self) -> float:
        """The typical cost of the whole nest."""
        inner = sum(stage.extent.hint * cycles for stage, cycles in self.stage_cycles.items())
        return max(self.nest.extent.hint, 1) * (self.row_cycles + inner)

    def lanes(self, loop: Loop) -> Lanes:
        """Those of the nest itself, or of one of its stages."""
        return self.stages.get(loop, self.rows)

    def iterations(self, loop: Loop) -> int:
        """How often that loop's body typically runs in the whole nest."""
        return self.nest.extent.hint * (1 if loop is self.nest else loop.extent.hint)

    def unroll_factor(self, loop: Loop) -> int:
        """A vector loop's unroll factor: above 1 if the loop's overhead is as large as its work,
        and it runs long enough to repay the compiler's time."""
        lanes, iterations = self.lanes(loop), self.iterations(loop)
        long = (
            lanes.steps() >= 4 * tuning.UNROLL_FACTOR and iterations >= tuning.UNROLLED_ITERATIONS
        )
        light = not loop.stages and lanes.cycles(loop.body) <= tuning.UNROLLED_STEP_CYCLES
        return tuning.UNROLL_FACTOR if long and light else 1

    def jammed(self, stage: Loop) -> int:
        """A column reduction's unroll-and-jam factor: the steps taken for each accumulator load."""
        light = self.rows.cycles(stage.body) <= tuning.JAMMED_STEP_CYCLES
        long = stage.axes[-1].extent.hint >= 2 * tuning.JAMMED_STEPS
        return tuning.JAMMED_STEPS if light and long and stage.kind == "reduce" else 1


def plan_nest(nest: Loop, register_bytes: int, narrow: bool) -> Plan:
    """The cheapest way to run a nest."""
    return min(_Planner(nest, register_bytes, narrow).plans(), key=lambda plan: plan.cycles)


class _Planner:
    def __init__(self, nest: Loop, register_bytes: int, narrow: bool) -> None:
        self.nest, self.machine = nest, (register_bytes, narrow)
        self.summed = tuple(summed_across_rows(nest))
        self.shared = [touch for touch in nest.accesses if touch.buffer not in self.summed]
        self.serial = tuple(axis for axis in nest.axes if not is_disjoint(axis, self.shared))

    def plans(self) -> Iterator[Plan]:
        if not self.summed:
            for axis in _lane_axes(self.nest, self.shared):
                plan = self._along_rows(axis)
                yield self._with_tiles(plan)
                if short_rows := tuple(find_short_rows(self.nest, plan.rows)):
                    yield _with_short_rows(plan, short_rows)
        yield self._along_stages()

    def _along_rows(self, axis: Axis) -> Plan:
        nest = self.nest
        lanes = Lanes(nest.body, axis, *self.machine)
        vectors_per_row = lanes.steps() / max(axis.extent.hint, 1)
        own = lanes.cycles(nest.body) + _LOOP_CYCLES / lanes.steps()
        inner = {stage: lanes.cycles(stage.body) * vectors_per_row for stage in nest.stages}
        stages = dict.fromkeys(nest.stages, lanes)
        return Plan(nest, lanes, stages, self.serial, (), own * vectors_per_row, inner)

    def _along_stages(self) -> Plan:
        nest = self.nest
        scalars = Lanes((), None, *self.machine)
        stages, inner = {}, {}
        for stage in nest.stages:
            axes = (*_lane_axes(stage, stage.accesses), None)
            choices = [Lanes(stage.body, axis, *self.machine) for axis in axes]
            costs = {lanes: _iteration_cycles(stage, lanes) for lanes in choices}
            stages[stage] = min(costs, key=costs.__getitem__)
            inner[stage] = costs[stages[stage]]
        own = scalars.cycles(nest.body)
        return Plan(nest, scalars, stages, self.serial, self.summed, own, inner)

    def _with_tiles(self, plan: Plan) -> Plan:
        """`plan` with the strided accesses that are contiguous along another axis transposed."""
        nest, lanes = self.nest, plan.rows
        if nest.stages or ordered_stores(nest.accesses):
            return plan
        strided = {touch for touch in nest.accesses if _is_strided(touch, nest, lanes)}
        groups = {
            axis: tuple(touch for touch in access.transposable(nest, axis) if touch in strided)
            for axis in nest.axes
            if axis.extent.hint >= _SMALLEST_TRANSPOSED
        }
        across = max(groups, key=lambda axis: len(groups[axis]), default=None)
        if across is None or not groups[across] or lanes.axis is None or lanes.axis not in groups:
            return plan
        # Transposed stores cost a little more, since their lines are fetched in short runs.
        padding = lanes.steps() * lanes.count / max(lanes.axis.extent.hint, 1)
        saved = sum(
            (lanes.pattern(touch).value - Pattern.CONTIGUOUS.value) * padding
            - (_TRANSPOSED_CYCLES - Pattern.CONTIGUOUS.value + isinstance(touch, Store))
            for touch in groups[across]
        )
        cycles = plan.row_cycles - saved / 16
        return replace(plan, row_cycles=cycles, across=across, transposed=groups[across])


def _with_short_rows(plan: Plan, short_rows: tuple[ShortRows, ...]) -> Plan:
    lanes = plan.rows
    assert lanes.axis is not None
    vectors_per_row = lanes.steps() / max(lanes.axis.extent.hint, 1)

    def saved(loop: Loop) -> float:
        own = [touch for rows in short_rows for touch in rows.columns if touch in loop.body]
        gains = (lanes.pattern(touch).value - Pattern.CONTIGUOUS.value for touch in own)
        return sum(gains) * lanes.count / 16 * vectors_per_row

    added = sum(rows.cycles(lanes.count) for rows in short_rows) * vectors_per_row
    row_cycles = plan.row_cycles + added - saved(plan.nest)
    inner = {stage: cycles - saved(stage) for stage, cycles in plan.stage_cycles.items()}
    return replace(plan, row_cycles=row_cycles, stage_cycles=inner, short_rows=short_rows)


def _lane_axes(loop: Loop, accesses: Sequence[Load | Store]) -> list[Axis]:
    """The axes that can move innermost and run in lanes without reordering colliding stores."""
    colliding = [axis for axis in loop.axes if not is_disjoint(axis, accesses)]
    stores = ordered_stores(accesses)
    # The lanes of one store act in order, but not those of two stores, or of a loop of them.
    if not loop.stages and len({store.buffer for store in stores}) == len(stores):
        colliding = colliding[:-1]
    return [axis for axis in reversed(loop.axes) if axis not in colliding]


def _iteration_cycles(stage: Loop, lanes: Lanes) -> float:
    if lanes.axis is None:
        return lanes.cycles(stage.body)
    sweep = lanes.cycles(stage.body) * lanes.steps() + _LOOP_CYCLES
    joins = sum(min(len(s.combiner.body), 8) for s in stage.body if isinstance(s, Reduce))
    ending = _ACROSS_LANES_JOINS * joins / max(stage.extent.hint, 1)
    return sweep / max(lanes.axis.extent.hint, 1) + ending


def _is_strided(touch: Load | Store, nest: Loop, lanes: Lanes) -> bool:
    """Whether it is linear in every row axis, with lanes too far apart for a few shuffles."""
    if any(touch.address.stride(axis) is None for axis in nest.axes):
        return False
    return lanes.varies(touch) and lanes.pattern(touch).has_long_stride
