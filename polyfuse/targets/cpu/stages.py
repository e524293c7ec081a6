"""Writing one stage: its loops, and the accumulators of its reductions and scans."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack

from polyfuse.sdk import DType, Loop, Reduce, Scan, Statement, Store, combiners, idioms
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.context import NestContext
from polyfuse.targets.cpu.interleaved_stores import find_interleaved
from polyfuse.targets.cpu.loops import Level, plain_loops, shared_loops, steps_of_block, sweep
from polyfuse.targets.cpu.reductions import is_carried_in_f64, ordered_step, rounds

# For a stage of unknown length. Past 2**levels blocks the top level is a plain running total.
_CASCADE_LEVELS = 14


class StageWriter:
    """The lanes run either along one of the stage's axes, or along the nest's rows.

    In a tiled nest there are accumulators for each vector `t` of the tile.
    """

    def __init__(self, nest: NestContext, stage: Loop) -> None:
        self.nest, self.stage, self.out = nest, stage, nest.out
        self.lanes = lanes = nest.plan.stages[stage]
        self.along = lanes.axis if lanes.axis in stage.axes else None
        self.outer = [axis for axis in stage.axes if axis is not self.along]
        stateful = [s for s in stage.body if isinstance(s, (Reduce, Scan))]
        self.names = {
            s: nest.fresh("scan" if isinstance(s, Scan) else "reduction") for s in stateful
        }
        self.reductions = [s for s in stateful if isinstance(s, Reduce)]
        self.t, self.vectors = ("t", "vectors") if nest.tile else ("0", "1")
        self.depth = self._depth()
        self.chain = tuning.CHAIN_STEPS * self.depth
        self.steps = self._static_steps()
        long = self.steps is None or self.steps > self.chain
        self.cascaded = [reduction for reduction in self.reductions if long and rounds(reduction)]
        self.blocks = self._blocks()

    def _depth(self) -> int:
        """How many independent accumulators hide the latency of a join."""
        if self.nest.tile > 1 or (self.along is None and not self.nest.tile):
            return 1
        steps = self.lanes.steps() if self.along else self.stage.extent.hint
        if steps < 16:
            return 1
        light = self.lanes.cycles(self.stage.body) <= tuning.LIGHT_STEP_CYCLES
        slow_join = any(reduction.combiner.op != "add" for reduction in self.reductions)
        registers = sum(len(reduction.values) for reduction in self.reductions)
        return 4 if (light or slow_join) and registers <= 3 and steps >= 64 else 2

    def _static_steps(self) -> int | None:
        total = self.stage.extent.static
        if total is None or self.along is None:
            return total
        return total // self.along.extent.hint * self.lanes.steps()

    def _blocks(self) -> Level | None:
        """A symbolic axis always has blocks, so that nothing runs ahead of an empty loop."""
        if self.along is None:
            jammed = self.nest.plan.jammed(self.stage) if self.nest.tile > 1 else 1
            return Level(self.stage.axes[-1], jammed) if jammed > 1 else None
        size, extent = self.chain * self.lanes.count, self.along.extent.static
        if extent is None or (extent > size and (self.cascaded or self.nest.shares_rows)):
            return Level(self.along, size)
        return None

    def write(self) -> None:
        for statement in self.names:
            self._declare(statement)
        counter = self.nest.fresh("steps") if self.cascaded else ""
        if counter:
            self.out.line(f"i64 {counter} = 0;")
        self.nest.wait()
        with self._loops():
            self._write_body()
            if counter:
                self._write_checkpoint(counter)
        if not self.reductions:
            self.nest.wait()
        for reduction in self.reductions:
            self._finish(reduction)

    def _loops(self) -> AbstractContextManager[None]:
        levels = [*map(Level, self.outer)]
        if self.blocks:
            levels = [*(x for x in levels if x.axis is not self.blocks.axis), self.blocks]
        if self.nest.shares_rows:
            return shared_loops(self.out, levels, "row_team")
        if not levels:
            return self.out.block("{", "}")
        count = self.stage.extent.static or tuning.UNROLLED_STATEMENTS
        small = count * len(self.stage.body) < tuning.UNROLLED_STATEMENTS
        return plain_loops(self.out, levels, small and self.along is None and not self.nest.tile)

    def _write_body(self) -> None:
        lanes, body = self.lanes, self.stage.body
        with ExitStack() as loops:
            jammed = self.along is None and self.blocks
            if jammed:
                loops.enter_context(self.nest.tile_sweep())
                loops.enter_context(steps_of_block(self.out, jammed))
            for statement in body:
                if lanes.axis is not None and not lanes.varies(statement):
                    self.nest.statements.write(statement, lanes)
            self.nest.prefetcher.look_ahead(self.stage)
            if self.along is not None:
                unroll_factor = self.nest.plan.unroll_factor(self.stage)
                row = self.nest.placement.aligned_row(self.stage)
                loops.enter_context(sweep(self.out, lanes, self.blocks, unroll_factor, row))
            elif self.nest.tile and not jammed:
                loops.enter_context(self.nest.tile_sweep())
            self.nest.prefetcher.write(self.stage)
            interleaved = find_interleaved(self.stage, lanes) if self.along else {}
            for statement in body:
                if isinstance(statement, Store) and statement in interleaved:
                    self.nest.statements.write_interleaved(interleaved[statement], lanes)
                elif lanes.axis is None or lanes.varies(statement):
                    self._write_statement(statement)

    def _write_statement(self, statement: Statement) -> None:
        statements, lanes = self.nest.statements, self.lanes
        if not isinstance(statement, (Reduce, Scan)):
            statements.write(statement, lanes)
            return
        array = self.names[statement]
        name = f"{array}[{self.t}]"
        values = ", ".join(statements.vector(value, lanes) for value in statement.values)
        if isinstance(statement, Reduce):
            self.out.line(f"{name}.add({{{values}}}, {'where' if self.along else 'Full{}'});")
        elif is_carried_in_f64(statement):
            halves = f"{array}[2 * {self.t}], {array}[2 * {self.t} + {0 if self.along else 1}]"
            result = statements.name(statement.results[0])
            self.out.line(f"const auto {result} = scan_in_f64({halves}, {values});")
        else:
            results = ", ".join(map(statements.name, statement.results))
            self.out.line(f"const auto [{results}] = {name}.next({{{values}}});")

    def _type(self, reduction: Reduce) -> str:
        step = ordered_step(reduction, [*self.outer, *filter(None, [self.along])])
        return self.nest.state_types.name(reduction.combiner, self.lanes.count, step)

    def _state_bytes(self, statement: Reduce | Scan) -> int:
        return sum(value.dtype.itemsize for value in statement.values) * self.lanes.count

    def _declare(self, statement: Reduce | Scan) -> None:
        nest, name, state = self.nest, self.names[statement], self._state_bytes(statement)
        if isinstance(statement, Scan):
            combiner, count, halves = statement.combiner, self.lanes.count, 1
            if is_carried_in_f64(statement):
                combiner = combiners.simple(str(combiner.op), DType.F64)
                count, halves = min(count, nest.register_bytes // 8), 2
            kind = "Running" if self.along else "RunningLanes"
            element = f"{kind}<{nest.state_types.name(combiner, count)}>"
            nest.declare_for_tile(name, element, state, halves, constructed=True)
            return
        welford = idioms.is_welford(statement)
        kind, parts = ("Welford", self.depth + 2) if welford else ("Accumulator", self.depth)
        element = f"{kind}<{self._type(statement)}, {self.depth}>"
        nest.declare_for_tile(name, element, parts * state, constructed=True)
        if statement in self.cascaded:
            levels = (self.steps // self.chain).bit_length() if self.steps else _CASCADE_LEVELS
            element, size = f"Cascade<{self._type(statement)}, {levels}>", (levels + 1) * state
            nest.placement.arrays.declare(
                f"{name}_blocks", element, nest.tile or 1, size, self.vectors
            )

    def _each_vector(self, text: str) -> None:
        self.out.line(f"for (int t = 0; t < vectors; ++t) {text}" if self.nest.tile else text)

    def _write_checkpoint(self, counter: str) -> None:
        taken = str(self.lanes.steps()) if self.along else "1"
        if self.blocks:
            taken = f"{self.blocks.last} - {self.blocks.first}"
            taken = f"blocks({taken}, {self.lanes.count})" if self.along else taken
        with self.out.block(f"if (({counter} += {taken}) >= {self.chain}) {{", "}"):
            self.out.line(f"{counter} = 0;")
            for reduction in self.cascaded:
                name = self.names[reduction]
                self._each_vector(f"{name}_blocks[{self.t}].push({name}[{self.t}].drain());")

    def _finish(self, reduction: Reduce) -> None:
        name = self.names[reduction]
        total = f"{name}[{self.t}].drain()"
        if reduction in self.cascaded:
            total = f"{name}_blocks[{self.t}].total().join({total})"
        self.nest.declare_for_tile(
            f"{name}_total", self._type(reduction), self._state_bytes(reduction)
        )
        result = f"{name}_total[{self.t}]"
        self._each_vector(f"{result} = {f'across_lanes({total})' if self.along else total};")
        if self.nest.shares_rows:
            self.nest.declare_for_tile(
                f"{name}_shown", self._type(reduction), self._state_bytes(reduction)
            )
            self.out.line(f"row_team.join({name}_total, {name}_shown, {self.vectors});")
        statements = self.nest.statements
        for number, slot in enumerate(reduction.results):
            if self.along is None:
                statements.names[slot] = f"{result}.s{number}"
            else:
                value = f"{result}.s{number}[0]"
                self.out.line(f"const {slot.dtype} {statements.name(slot)} = {value};")
