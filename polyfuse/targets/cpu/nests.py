"""Writing the loops of one nest. There are three shapes:

- scalar rows, whose stages are vector loops (row reductions, norms, scans);
- a vector loop over rows, which holds any stages as short plain loops (pointwise, pooling);
- tiles of rows, where each step of a stage runs across the whole tile (column reductions).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from polyfuse.sdk import (
    Indirect,
    Load,
    Loop,
    Op,
    Reduce,
    Scan,
    SourceWriter,
    Statement,
    Store,
    Value,
    dependencies,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.collisions import ordered_stores
from polyfuse.targets.cpu.expressions import scalar_index, value_type
from polyfuse.targets.cpu.folds import FoldTypes
from polyfuse.targets.cpu.loops import (
    Level,
    plain_loops,
    shared_loops,
    steps_of_block,
    sweep,
    task_count,
)
from polyfuse.targets.cpu.memory import Memory
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.prefetches import Prefetcher
from polyfuse.targets.cpu.stages import StageWriter
from polyfuse.targets.cpu.statements import StatementWriter, is_looked_through
from polyfuse.targets.cpu.weaves import weaves


def row_cycles(plan: Plan) -> str:
    """An expression for the cost of one row."""
    stages = plan.stage_cycles.items()
    inner = (f"{cycles:.3g} * f64({scalar_index(stage.extent)})" for stage, cycles in stages)
    return " + ".join([f"{plan.row_cycles:.3g}", *inner])


class NestWriter:
    """Writes the body of a function that every thread of `team` calls."""

    def __init__(self, out: SourceWriter, plan: Plan, folds: FoldTypes, register_bytes: int):
        self.out, self.plan, self.folds, self.register_bytes = out, plan, folds, register_bytes
        self.nest, self.lanes = plan.nest, plan.rows
        self.tile = self._tile_vectors()
        # Whether the threads may all work on each row, as the team `crew`, when rows are few.
        self.shares_rows = self._may_share_rows()
        self.memory = Memory(out, plan, self.lanes.count * max(self.tile, 1))
        self.statements = StatementWriter(out, self.memory.place)
        self._numbers = itertools.count()
        self._blocks = self._lane_blocks()
        is_cut = self._blocks is not None and self._blocks.block == "width"
        self.prefetcher = Prefetcher(
            plan, self.memory, self.statements, self.lanes.count * self.tile, is_cut
        )
        self._kept: dict[Value | Indirect, str] = {}

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def declare_for_tile(
        self, name: str, element: str, itemsize: int, each: int = 1, constructed: bool = False
    ) -> None:
        """An array of `each` elements for every vector of the tile. Those of one are registers."""
        if self.tile <= 1:
            self.out.line(f"{element} {name}[{each}];")
            return
        live = "vectors" if each == 1 else f"{each} * vectors"
        self.memory.arrays.declare(name, element, each * self.tile, itemsize, live * constructed)

    def _tile_vectors(self) -> int:
        """How many vectors of rows are in progress together; 0 if the nest has no tiles."""
        lanes, nest = self.lanes, self.nest
        lengths = [stage.extent.static for stage in nest.stages]
        short = all(n is not None and n <= tuning.SHORT_STAGE for n in lengths)
        if lanes.axis is None or short or self.plan.records:
            return 0
        folds = (s for s in nest.statements() if isinstance(s, (Reduce, Scan)))
        state = sum(value.dtype.itemsize for fold in folds for value in fold.values)
        rows = tuning.TILE_BYTES // max(state, 4)
        if kept := sum(b.span.hint * b.dtype.itemsize for b in nest.locals):
            rows = min(rows, tuning.LOCAL_BYTES // kept)
        most = max(rows // lanes.count, 1)
        if lanes.axis.extent.static is None:
            return min(most, max(lanes.steps(), 4))
        tiles = -(-lanes.steps() // most)
        return -(-lanes.steps() // tiles)

    def _outer_tasks(self) -> int:
        """How many tasks there are sure to be without splitting the lanes' axis."""
        tasks = 1
        for axis in self.nest.axes:
            if axis is not self.lanes.axis and axis not in self.plan.serial:
                tasks *= axis.extent.static or 1
        return tasks

    def _may_share_rows(self) -> bool:
        nest = self.nest
        if not nest.stages or (self.lanes.axis is not None and not self.tile):
            return False
        if nest.locals or ordered_stores(nest.accesses):
            return False
        if any(stage.kind == "scan" for stage in nest.stages):
            return False
        rows_at_once = self.lanes.count * max(self.tile, 1)
        if nest.extent.hint >= tuning.MANY_TASKS * rows_at_once:
            return False
        if any(stage.extent.static is None for stage in nest.stages):
            return True
        cycles = self.plan.cycles / max(nest.extent.hint, 1) * rows_at_once
        return cycles >= tuning.SHARED_ROW_CYCLES

    def _lane_blocks(self) -> Level | None:
        """How the rows' vector axis is cut up. If it is symbolic it always is, so that nothing
        runs ahead of an empty loop."""
        axis, count = self.lanes.axis, self.lanes.count
        if axis is None:
            return None
        few = self._outer_tasks() < tuning.MANY_TASKS
        if self.plan.across is not None:
            return Level(axis, self.memory.tile_shape()[1])
        if self.tile:
            return Level(axis, "width" if few and not self.shares_rows else self.tile * count)
        if few and self.plan.serial and axis not in self.plan.serial:
            return Level(axis, "width")
        longest = max((stage.extent.hint for stage in self.nest.stages), default=1)
        elements = (self.nest.extent.static or 0) * longest // (4 * tuning.MANY_TASKS)
        elements = min(max(elements, tuning.BLOCK_ELEMENTS), tuning.LARGEST_BLOCK_ELEMENTS)
        size = max(elements // (longest * count), 1) * count
        extent = axis.extent.static
        revisited = axis is not self.nest.axes[-1]
        if revisited:
            size = min(size, tuning.BLOCK_ELEMENTS)
        cut = extent is None or (extent > size and (few or revisited))
        return Level(axis, size) if cut else None

    def write(self) -> None:
        self.memory.declare()
        shared, serial = self._levels()
        team = self._choose_teams(shared)
        with shared_loops(self.out, shared, team), plain_loops(self.out, serial):
            if self.lanes.axis is None:
                self._write_scalar_row()
            elif self.tile:
                self._write_tile()
            else:
                self._write_vectors()
        self.memory.finish()

    def _levels(self) -> tuple[list[Level], list[Level]]:
        """The loops that threads share, and those within them that one thread takes in order."""
        plan = self.plan
        levels = [Level(a) for a in self.nest.axes if a not in (self.lanes.axis, plan.across)]
        if plan.across is not None:
            levels.append(Level(plan.across, self.memory.tile_shape()[0]))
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
            "const Team crew = together ? team : Team{}, apart = together ? Team{} : team;"
        )
        return "apart"

    def wait(self) -> None:
        """Make what each of a crew has stored visible to the others, if any of them loads it."""
        if self.shares_rows and self._has_hazards():
            self.out.line("crew.wait();")

    def _has_hazards(self) -> bool:
        touched = [touch.buffer for touch in self.nest.accesses]
        stores = (s for s in self.nest.accesses if isinstance(s, Store) and s.mode != "any")
        return any(touched.count(store.buffer) > 1 for store in stores)

    def _write_row_statement(self, statement: Statement) -> None:
        if not self.shares_rows or not isinstance(statement, Store):
            self.statements.write(statement, self.lanes)
            return
        self.wait()
        with self.out.block("if (crew.rank == 0) {", "}"):
            self.statements.write(statement, self.lanes)
        self.wait()

    def _write_scalar_row(self) -> None:
        for statement in self.nest.body:
            if isinstance(statement, Loop):
                StageWriter(self, statement).write()
            else:
                self._write_row_statement(statement)
        self.memory.end_row()

    def _write_ahead(self, body: Sequence[Statement]) -> list[Statement]:
        """Write the statements that all lanes share, and give the others."""
        rest = []
        for statement in body:
            if isinstance(statement, Loop) or self.lanes.varies(statement):
                rest.append(statement)
            else:
                self._write_row_statement(statement)
        return rest

    def _write_vectors(self) -> None:
        self.memory.transpose(Load)
        across = self.plan.across
        with nullcontext() if across is None else steps_of_block(self.out, Level(across)):
            rest = self._write_ahead(self.nest.body)
            self.prefetcher.look_ahead(self.nest)
            turns, row = self.plan.turns(self.nest), self.memory.aligned_row(self.nest)
            with sweep(self.out, self.lanes, self._blocks, turns, row):
                self.prefetcher.write(self.nest)
                self.memory.transpose_records(Load)
                woven = {store: all_ for all_ in weaves(self.nest, self.lanes) for store in all_}
                for statement in rest:
                    if isinstance(statement, Loop):
                        StageWriter(self, statement).write()
                    elif isinstance(statement, Store) and statement in woven:
                        if woven.keys().isdisjoint(stores := woven.pop(statement)):
                            self.statements.write_woven(stores, self.lanes)
                    else:
                        self.statements.write(statement, self.lanes)
                self.memory.transpose_records(Store)
        self.memory.transpose(Store)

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
                    StageWriter(self, stage).write()
            elif rest := self._write_ahead(run):
                self._write_across_tile(rest, body[body.index(run[-1]) + 1 :])

    def _write_across_tile(self, run: Sequence[Statement], later: Sequence[Statement]) -> None:
        """Write row statements, keeping the values that `later` ones need for each vector."""
        needed = _needs(later)
        kept: dict[Value | Indirect, str] = {
            s: self.fresh("kept") for s in run if isinstance(s, (Value, Indirect)) and s in needed
        }
        for item, array in kept.items():
            dtype = item.value.dtype if isinstance(item, Indirect) else item.dtype
            self.declare_for_tile(array, value_type(dtype, self.lanes.count), self.register_bytes)
        with self.tile_sweep():
            for statement in run:
                self._write_row_statement(statement)
            for item, array in kept.items():
                self.out.line(f"{array}[t] = {self._name(item)};")
        self._kept |= kept

    def _name(self, item: Value | Indirect) -> str:
        return item.name if isinstance(item, Indirect) else self.statements.name(item)

    @contextmanager
    def tile_sweep(self) -> Iterator[None]:
        """The vector loop across a tile. In it, `t` counts vectors and kept values are at hand."""
        assert self._blocks is not None
        with sweep(self.out, self.lanes, self._blocks):
            offset = f"u64({self.lanes.axis} - {self._blocks.first}) / {self.lanes.count}"
            self.out.line(f"const i64 t = {0 if self.tile == 1 else offset};")
            for item, array in self._kept.items():
                self.out.line(f"const auto {self._name(item)} = {array}[t];")
            yield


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
