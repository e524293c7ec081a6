"""One nest, as the code of one of its work-groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from polyfuse.sdk import (
    Buffer,
    Dot,
    Index,
    Load,
    Loop,
    Op,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    sums_across_rows,
)
from polyfuse.targets.xpu.arithmetic import memory_type
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.layout import Layout, Space, transposed_loads
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.reductions import State, States, WorkGroup, reduce_vector, scan_vector
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.vector_accesses import Array
from polyfuse.targets.xpu.walking import Visit, Walker

# A float total takes this many terms before it is added to a second one, to bound rounding.
_BLOCK = 128

Totals = dict[Reduce | Scan, States]


class NestEmitter:
    def __init__(
        self, statements: Statements, nest: Loop, layout: Layout, group: WorkGroup
    ) -> None:
        self.statements, self.nest, self.layout = statements, nest, layout
        self.index, self.arithmetic = statements.index, statements.arithmetic
        self.function, self.walker = self.index.function, Walker(self.index)
        self.team = group.team(layout.team_size, layout.across_rows)
        self.rows, self.spaces = Space(nest.axes, layout.rows), layout.spaces(nest)
        self._sums = sums_across_rows(nest) if layout.workers else {}
        # For local arrays and sums that are in registers, a variable for each step of the stage.
        self._held: dict[Buffer, list[Id]] = {}
        statements.registers = {}
        self._turn = ZERO  # of a scan's loop

    def emit(self, group: Index) -> None:
        index, layout = self.index, self.layout
        self._place_local_arrays()
        if layout.tile:
            self._tile(group)
        elif layout.in_strips:
            self._strip(group)
        elif layout.workers:
            self._work_through_rows(group)
        elif layout.group_size == 1:
            start = group * layout.run
            stop = index.extreme("min", start + layout.run, self.rows.units)
            self.walker.through(self.rows, start, stop, 1, Point(), self._row)
        else:
            self._rows_from(group * layout.teams)

    def _rows_from(self, first: Index) -> None:
        """A unit of rows for each team."""
        index, rows = self.index, self.rows
        unit = index.symbol(first + self.team.number)
        guard = None if rows.units % self.layout.teams == 0 else index.less(unit, rows.units)
        if self.team.size > 1:
            # A team with no row still runs the code, masked, to reach every barrier.
            self.walker.at(rows, unit, Point().guarded(guard), self._row, converged=True)
        else:
            with self.function.when(guard):
                self.walker.at(rows, unit, Point(), self._row)

    def _work_through_rows(self, group: Index) -> None:
        """Each team sums its share of the rows, and stores that in its own row of the scratch."""
        layout, statements = self.layout, self.statements
        for store, stage in self._sums.items():
            for variable in self._hold(store.buffer, stage):
                self.function.write(variable, self.arithmetic.like(variable, 0))
        with self.index.count(group * layout.teams, self.rows.units, layout.workers) as first:
            self._rows_from(first)
            if self.team.size > self.team.cluster or self.nest.locals:
                self.function.barrier()  # The next row writes the same local memory.

        def flush(store: Store, point: Point) -> None:
            row = (group * layout.teams + self.team.number) * self._sums[store].extent
            total = self.function.read(statements.registers[store.buffer])
            address = row + store.address.substitute(point.spread)
            statements.accesses.store(statements.arrays[store.buffer], address, total, point.lanes)

        for store, stage in self._sums.items():
            self._sweep_held(self.spaces[stage], Point(), partial(flush, store))

    def _hold(self, buffer: Buffer, stage: Loop) -> list[Id]:
        space = self.spaces[stage]
        type = memory_type(buffer.dtype, max(space.width, self.rows.width))
        steps = range(self.layout.held_steps(space) or 0)
        self._held[buffer] = [self.function.variable(buffer.name, type) for _ in steps]
        return self._held[buffer]

    def _local_array(self, buffer: Buffer, length: int) -> Array:
        pointer = self.function.local_array(memory_type(buffer.dtype), length)
        return Array(pointer, buffer.dtype, alignment=64)

    def _place_local_arrays(self) -> None:
        teams, width = self.layout.teams, self.rows.width
        _, lane = self.walker.lanes(width)
        for buffer in self.nest.locals:
            if self.layout.keeps_locals_in_registers(self.nest):
                self._hold(buffer, next(stage for stage in self.spaces if buffer in stage.locals))
                continue
            array = self._local_array(buffer, buffer.numel.constant * teams * width)
            for access in self.nest.accesses:
                if access.buffer is buffer:
                    if self.layout.across_rows or self.team.size == 1:
                        place = access.address * teams + self.team.number
                    else:
                        place = self.team.number * buffer.numel + access.address
                    self.statements.redirect[access] = array, place * width + lane

    def _row(self, point: Point) -> None:
        """Every member runs the row's own statements, but only the first stores."""
        team, pending = self.team, _Unordered(self.spaces, self._held)
        straight: list[Statement] = []

        def flush() -> None:
            self.statements.run(straight, point)
            straight.clear()

        for statement in self.nest.body:
            if team.size > 1 and pending.conflicts_with(statement):
                flush()
                self.function.barrier(global_memory=True)
            if isinstance(statement, Loop):
                flush()
                self._stage(statement, point)
            elif isinstance(statement, Store) and team.size > 1:
                flush()
                first = self.arithmetic.both(point.lanes.guard, self.index.less(team.member, 1))
                self.statements.run([statement], point.guarded(first))
            else:
                straight.append(statement)
        flush()

    def _stage(self, stage: Loop, point: Point) -> None:
        space, team = self.spaces[stage], self.team
        # A GPU's work-item joins its lanes at each step, which saves registers.
        width = max(space.width if self.arithmetic.is_cpu else 1, point.lanes.width)
        totals, inside = self._totals(stage, Reduce, width), point.guarded(None)

        def sweep(start: Index, stop: Index, into: Totals) -> None:
            visit = partial(self._iteration, stage, into, ZERO)
            self.walker.through(space, start + team.member, stop, team.size, inside, visit)

        if stage.kind == "scan":
            self._scan_stage(stage, space, point, totals)
        else:
            with self.function.when(point.lanes.guard):
                if self.layout.held_steps(space):
                    self._sweep_held(space, inside, partial(self._iteration, stage, totals, ZERO))
                else:
                    self._in_blocks(stage, space, totals, width, sweep)
        states = [(x.combiner, total.get()) for x, total in totals.items()]
        if space.width > 1:
            states = [(x, reduce_vector(self.arithmetic, x, state)) for x, state in states]
        for reduction, state in zip(totals, team.reduce_all(states), strict=True):
            self._define(reduction, state)

    def _steps(self, space: Space) -> Iterator[Index]:
        """The first unit of each step of the team through a stage."""
        if (count := self.layout.held_steps(space)) is None:
            with self.index.count(0, space.units, self.team.size) as start:
                yield start
        for step in range(count or 0):
            held = {buffer: own[step] for buffer, own in self._held.items() if step < len(own)}
            self.statements.registers = held
            yield ZERO + step * self.team.size

    def _sweep_held(self, space: Space, point: Point, visit: Visit) -> None:
        for start in self._steps(space):
            with self.function.when(self.index.inside(start + self.team.member, space.units)):
                self.walker.at(space, start + self.team.member, point, visit)

    def _totals(self, stage: Loop, kind: type[Reduce | Scan], width: int) -> Totals:
        length = self.layout.run if self.layout.in_strips else 1
        chosen = [statement for statement in stage.body if isinstance(statement, kind)]
        totals: Totals = {s: States(self.index, s.combiner, width, length) for s in chosen}
        for total in totals.values():
            total.clear()
        return totals

    def _in_blocks(
        self,
        stage: Loop,
        space: Space,
        totals: Totals,
        width: int,
        sweep: Callable[[Index, Index, Totals], None],
    ) -> None:
        block = _BLOCK * self.team.size
        short = space.units.interval[1] <= 2 * block
        if short or not any(map(_rounds, totals)):
            sweep(ZERO, space.units, totals)
            return
        with self.index.count(0, space.units, block) as start:
            subtotals = self._totals(stage, Reduce, width)
            sweep(start, self.index.extreme("min", start + block, space.units), subtotals)
            for reduction, total in totals.items():
                total.absorb(subtotals[reduction])

    def _iteration(self, stage: Loop, totals: Totals, place: Index, point: Point) -> None:
        self.statements.run(stage.body, point, partial(self._accumulate, stage, totals, place))

    def _accumulate(
        self,
        stage: Loop,
        totals: Totals,
        place: Index,
        statement: Reduce | Scan,
        state: State,
        point: Point,
    ) -> None:
        along_stage, total = not point.spread.keys().isdisjoint(stage.axes), totals[statement]
        real = self.arithmetic.both(point.lanes.guard, point.lanes.tail if along_stage else None)
        state = self.arithmetic.or_identity(statement.combiner, real, state)
        if along_stage:
            state = [self.function.splat(part, point.lanes.width) for part in state]
        match statement:
            case Dot(values=(Op("mul", factors),)) if real is None and factors[0].dtype.is_float:
                left, right = (self.statements.value(factor) for factor in factors)
                total.add_products(self.function.splat(left, point.lanes.width), right, place)
            case Reduce():
                if along_stage and total.width == 1:
                    state = reduce_vector(self.arithmetic, statement.combiner, state)
                total.append(state, place)
            case Scan():
                self._define(statement, self._scan_step(statement, state, along_stage, total))

    def _define(self, statement: Reduce | Scan, state: State) -> None:
        self.statements.values.update(zip(statement.results, state, strict=True))

    def _scan_stage(self, stage: Loop, space: Space, point: Point, totals: Totals) -> None:
        index, team = self.index, self.team
        carried = self._totals(stage, Scan, point.lanes.width)
        visit = partial(self._iteration, stage, totals | carried, ZERO)
        for start in self._steps(space):
            unit, guard, self._turn = start + team.member, point.lanes.guard, start // team.size
            if space.units % team.size != 0:
                guard = self.arithmetic.both(guard, index.inside(unit, space.units))
            self.walker.at(space, unit, point.guarded(guard), visit, converged=team.size > 1)

    def _scan_step(self, scan: Scan, state: State, along_stage: bool, carried: States) -> State:
        function, join = self.function, partial(self.arithmetic.join, scan.combiner)
        if along_stage:
            state = scan_vector(self.arithmetic, scan.combiner, state)
            total = [function.lane(part, part.width - 1) for part in state]
        elif self.team.size == 1:
            return carried.append(state)
        else:
            total = [function.splat(part, carried.width) for part in state]
        before = carried.get()
        if self.team.size > 1:
            in_team, whole = self.team.scan(scan.combiner, total, self._turn)
            before, total = join(before, in_team), list(whole)
        carried.append(total)
        return join(before, state)

    def _strip(self, group: Index) -> None:
        """A column reduction that reads memory in order, keeping a total for each column."""
        rows, run, stage = self.rows, self.layout.run, self.nest.stages[0]
        position = self.nest.body.index(stage)
        before, after = self.nest.body[:position], self.nest.body[position + 1 :]
        *outer, strip = self.walker.unravel(group, self.layout.blocks(self.nest))
        self.walker.bind(rows.axes[:-1], outer)
        length = self.index.extreme("min", rows.counts[-1] - strip * run, run)
        space, totals = Space(stage.axes), self._totals(stage, Reduce, rows.width)

        def across(work: Callable[[Index, Point], None]) -> None:
            def visit(point: Point) -> None:
                self.statements.run(before, point)
                work(place, point)

            with self.index.count(0, length) as place:
                self.walker.along(rows, strip * run + place, Point(), visit)

        def sweep(start: Index, stop: Index, into: Totals) -> None:
            step = partial(self._iteration, stage, into)
            self.walker.through(space, start, stop, 1, Point(), lambda _: across(step))

        def finish(place: Index, point: Point) -> None:
            for reduction, total in totals.items():
                self._define(reduction, total.get(place))
            self.statements.run(after, point)

        self._in_blocks(stage, space, totals, rows.width, sweep)
        across(finish)

    def _tile(self, group: Index) -> None:
        """Copy the transposed loads into local memory along their own axis, then run the nest."""
        index, statements, (tall, wide) = self.index, self.statements, self.layout.tile
        blocks, (fetched, computed) = self.layout.blocks(self.nest), self.layout.tile_spaces()
        numbers = self.walker.unravel(group, blocks)
        self.walker.bind(self.nest.axes[:-2], numbers[:-2])
        corners = map(index.symbol, numbers[-2:], blocks[-2:])
        parts = zip(self.nest.axes[-2:], corners, computed.axes, strict=True)
        places = {axis: corner * own.extent + own.index for axis, corner, own in parts}
        # An odd pitch spreads a column over the banks of local memory.
        place = computed.axes[1].index * (tall | 1) + computed.axes[0].index
        loads = transposed_loads(self.nest)
        tiles = {load: self._local_array(load.buffer, wide * (tall | 1)) for load in loads}

        def fill(point: Point) -> None:
            statements.run(tiles, point)
            for load, tile in tiles.items():
                address = place.substitute(point.spread)
                statements.accesses.store(tile, address, statements.value(load), point.lanes)

        def inside(work: Visit, point: Point) -> None:
            point = point.moved(places)
            slacks = (axis.extent - 1 - point.spread[axis] for axis in places)
            lanes = self.walker.where(point.lanes, *slacks)
            with self.function.when(lanes.guard):
                work(Point(lanes, point.spread).guarded(None))

        self.walker.box(fetched, self.team.number, self.layout.teams, partial(inside, fill))
        if self.layout.teams > 1:
            self.function.barrier()
        statements.redirect.update({load: (tile, place) for load, tile in tiles.items()})
        self.walker.box(computed, self.team.number, self.layout.teams, partial(inside, self._row))


def _rounds(statement: Reduce | Scan) -> bool:
    return any(op.dtype.is_float and op.op in ("add", "fma") for op in statement.combiner.body)


class _Unordered:
    """What the members of a team may have touched since their last barrier."""

    def __init__(self, spaces: dict[Loop, Space], in_registers: Iterable[Buffer]) -> None:
        # If the stages have one shape, each member reads back only its own part of a local array.
        self._locals_are_private = len({x for stage, x in spaces.items() if stage.locals}) == 1
        self._in_registers = set(in_registers)
        self._touched: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._stored_by_first: set[Buffer] = set()

    def conflicts_with(self, statement: Statement) -> bool:
        """Note `statement`, and say whether a barrier must come before it."""
        accesses = list(self._shared_accesses(statement))
        touched = {access.buffer for access in accesses}
        written = {access.buffer for access in accesses if isinstance(access, Store)}
        conflict = bool(touched & self._written or written & self._touched)
        # The row's own stores are all the first member's, so they are in order among themselves.
        is_by_first = isinstance(statement, Store)
        conflict |= not is_by_first and bool(touched & self._stored_by_first)
        if conflict:
            self._touched, self._written, self._stored_by_first = set(), set(), set()
        if is_by_first:
            self._stored_by_first |= written
        else:
            self._touched |= touched
            self._written |= written
        return conflict

    def _shared_accesses(self, statement: Statement) -> Iterable[Load | Store]:
        for access in statement.accesses if isinstance(statement, Loop) else [statement]:
            if isinstance(access, (Load, Store)) and access.buffer not in self._in_registers:
                if access.buffer.role is not Role.LOCAL or not self._locals_are_private:
                    yield access
