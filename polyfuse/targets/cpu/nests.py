"""Writing the loops of one nest. There are three shapes:

- scalar rows, whose stages are vector loops (row reductions, norms, scans);
- a vector loop over rows, which holds any stages as short plain loops (pointwise, pooling);
- tiles of rows, where each step of a stage runs across the whole tile (column reductions).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

from polyfuse.sdk import (
    Indirect,
    Load,
    Loop,
    Op,
    Statement,
    Store,
    Value,
    dependencies,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.blocking import transpose_shape
from polyfuse.targets.cpu.context import NestContext
from polyfuse.targets.cpu.expressions import scalar_index, value_type
from polyfuse.targets.cpu.interleaved_stores import find_interleaved
from polyfuse.targets.cpu.loops import (
    Level,
    plain_loops,
    shared_loops,
    steps_of_block,
    sweep,
    task_count,
)
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.stages import StageWriter
from polyfuse.targets.cpu.statements import is_looked_through


def row_cycles(plan: Plan) -> str:
    """An expression for the cost of one row."""
    stages = plan.stage_cycles.items()
    inner = (f"{cycles:.3g} * f64({scalar_index(stage.extent)})" for stage, cycles in stages)
    return " + ".join([f"{plan.row_cycles:.3g}", *inner])


class NestWriter:
    """Writes the body of a function that every thread of `team` calls."""

    def __init__(self, context: NestContext) -> None:
        self.context, self.out, self.plan = context, context.out, context.plan
        self.nest, self.lanes = self.plan.nest, self.plan.rows
        self.tile, self.shares_rows, self._blocks = (
            context.tile,
            context.shares_rows,
            context.blocks,
        )
        self.placement, self.statements = context.placement, context.statements

    def write(self) -> None:
        self.placement.declare()
        shared, serial = self._levels()
        team = self._choose_teams(shared)
        with shared_loops(self.out, shared, team), plain_loops(self.out, serial):
            if self.lanes.axis is None:
                self._write_scalar_row()
            elif self.tile:
                self._write_tile()
            else:
                self._write_vectors()
        self.placement.finish()

    def _levels(self) -> tuple[list[Level], list[Level]]:
        """The loops that threads share, and those within them that one thread takes in order."""
        plan = self.plan
        levels = [Level(a) for a in self.nest.axes if a not in (self.lanes.axis, plan.across)]
        if plan.across is not None:
            levels.append(Level(plan.across, transpose_shape(plan)[0]))
        levels += filter(None, [self._blocks])
        if plan.across is None:
            # In the order of memory: axes faster than the lanes' find a block still cached.
            levels.sort(key=lambda level: self.nest.axes.index(level.axis))
        serial = [level for level in levels if level.axis in plan.serial]
        return [level for level in levels if level not in serial], serial

    def _choose_teams(self, shared: Sequence[Level]) -> str:
        """Define what the loops need to know of the threads; give the team that shares rows."""
        if self._blocks is not None and self._blocks.block == "width":
            width = f"team.block({scalar_index(self._blocks.axis.extent)})"
            if self.tile:
                width = f"min<i64>({width}, {self.tile * self.lanes.count})"
            self.out.line(f"const i64 width = {width};")
        if not self.shares_rows:
            return "team"
        limit = tuning.SHARED_ROW_CYCLES / (self.lanes.count * max(self.tile, 1))
        long = f"{row_cycles(self.plan)} >= {limit:.6g}"
        self.out.line(f"const bool together = team.shares_each({task_count(shared)}, {long});")
        self.out.line(
            "const Team row_team = together ? team : Team{}, apart = together ? Team{} : team;"
        )
        return "apart"

    def _write_row_statement(self, statement: Statement) -> None:
        if not self.shares_rows or not isinstance(statement, Store):
            self.statements.write(statement, self.lanes)
            return
        self.context.wait()
        with self.out.block("if (row_team.rank == 0) {", "}"):
            self.statements.write(statement, self.lanes)
        self.context.wait()

    def _write_scalar_row(self) -> None:
        for statement in self.nest.body:
            if isinstance(statement, Loop):
                StageWriter(self.context, statement).write()
            else:
                self._write_row_statement(statement)
        self.placement.end_row()

    def _write_ahead(self, body: Sequence[Statement]) -> list[Statement]:
        """Write the statements that are uniform across lanes, and give the others."""
        rest = []
        for statement in body:
            if isinstance(statement, Loop) or self.lanes.varies(statement):
                rest.append(statement)
            else:
                self._write_row_statement(statement)
        return rest

    def _write_vectors(self) -> None:
        self.placement.transpose(Load)
        across = self.plan.across
        with nullcontext() if across is None else steps_of_block(self.out, Level(across)):
            rest = self._write_ahead(self.nest.body)
            self.context.prefetcher.look_ahead(self.nest)
            unroll_factor = self.plan.unroll_factor(self.nest)
            row = self.placement.aligned_row(self.nest)
            with sweep(self.out, self.lanes, self._blocks, unroll_factor, row):
                self.context.prefetcher.write(self.nest)
                self.placement.transpose_short_rows(Load)
                interleaved = find_interleaved(self.nest, self.lanes)
                for statement in rest:
                    if isinstance(statement, Loop):
                        StageWriter(self.context, statement).write()
                    elif isinstance(statement, Store) and statement in interleaved:
                        self.statements.write_interleaved(interleaved[statement], self.lanes)
                    else:
                        self.statements.write(statement, self.lanes)
                self.placement.transpose_short_rows(Store)
        self.placement.transpose(Store)

    def _write_tile(self) -> None:
        assert self._blocks is not None
        vectors = f"blocks({self._blocks.last} - {self._blocks.first}, {self.lanes.count})"
        self.out.line(f"const int vectors = {1 if self.tile == 1 else vectors};")
        body = self.nest.body
        for is_stage, group in itertools.groupby(body, lambda s: isinstance(s, Loop)):
            run = list(group)
            if is_stage:
                for stage in run:
                    assert isinstance(stage, Loop)
                    StageWriter(self.context, stage).write()
            elif rest := self._write_ahead(run):
                self._write_across_tile(rest, body[body.index(run[-1]) + 1 :])

    def _write_across_tile(self, run: Sequence[Statement], later: Sequence[Statement]) -> None:
        """Write row statements, keeping the values that `later` ones need for each vector."""
        needed = _needs(later)
        kept: dict[Value | Indirect, str] = {
            s: self.context.fresh("kept")
            for s in run
            if isinstance(s, (Value, Indirect)) and s in needed
        }
        for item, array in kept.items():
            dtype = item.value.dtype if isinstance(item, Indirect) else item.dtype
            self.context.declare_for_tile(
                array, value_type(dtype, self.lanes.count), self.context.register_bytes
            )
        with self.context.tile_sweep():
            for statement in run:
                self._write_row_statement(statement)
            for item, array in kept.items():
                self.out.line(f"{array}[t] = {self.context.name(item)};")
        self.context.kept |= kept


def _needs(body: Sequence[Statement]) -> set[Value | Indirect]:
    """What these statements use, with the operands that masks and casts are looked through to."""
    needed: set[Value | Indirect] = set()
    waiting = [x for s in Loop((), tuple(body)).statements() for x in dependencies(s)]
    while waiting:
        item = waiting.pop()
        if item not in needed:
            needed.add(item)
            if isinstance(item, Op) and is_looked_through(item):
                waiting.extend(item.args)
    return needed
