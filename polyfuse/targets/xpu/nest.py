"""One nest, as the code of one of its work-groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from polyfuse.sdk import Buffer, Index, Load, Loop, Reduce, Role, Scan, Statement, Store
from polyfuse.targets.xpu.arithmetic import memory_type
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.layout import Layout, Space
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.reductions import State, States, Team, reduce_vector, scan_vector
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.vector_accesses import Array
from polyfuse.targets.xpu.walking import Visit, Walker

# A float total takes this many terms before it is added to a second one, to bound rounding.
_BLOCK = 128

Totals = dict[Reduce | Scan, States]


class NestEmitter:
    def __init__(self, statements: Statements, nest: Loop, layout: Layout, team: Team) -> None:
        self.statements, self.nest, self.layout, self.team = statements, nest, layout, team
        self.index, self.arithmetic = statements.index, statements.arithmetic
        self.function, self.walker = self.index.function, Walker(self.index)

    def emit(self, group: Index) -> None:
        index, layout, rows = self.index, self.layout, self.layout.rows
        self._place_local_arrays()
        if layout.tile:
            self._tile(group)
        elif layout.in_strips:
            self._strip(group)
        elif layout.teams * self.team.size == 1:
            start = group * layout.run
            stop = index.extreme("min", start + layout.run, rows.units)
            self.walker.through(rows, start, stop, 1, Point(), self._row)
        else:
            unit = index.symbol(group * layout.teams + self.team.number)
            exact = rows.units % layout.teams == 0
            guard = None if exact else index.less(unit, rows.units)
            if self.team.size > 1:
                # A team with no row still runs the code, masked, to reach every barrier.
                self.walker.at(rows, unit, Point().guarded(guard), self._row, converged=True)
            else:
                with self.function.when(guard):
                    self.walker.at(rows, unit, Point(), self._row)

    def _local_array(self, buffer: Buffer, length: int) -> Array:
        pointer = self.function.local_array(memory_type(buffer.dtype), length)
        return Array(pointer, buffer.dtype, alignment=64)

    def _place_local_arrays(self) -> None:
        teams, width = self.layout.teams, self.layout.rows.width
        lane = self.index.lane(width).index if width > 1 else ZERO
        for buffer in self.nest.locals:
            array = self._local_array(buffer, buffer.numel.constant * teams * width)
            for access in self.nest.accesses:
                if access.buffer is buffer:
                    if self.layout.across_rows:
                        address = (access.address * teams + self.team.number) * width + lane
                    else:
                        address = self.team.number * buffer.numel + access.address
                    self.statements.redirect[access] = array, address

    def _row(self, point: Point) -> None:
        """Every member runs the row's own statements, but only the first stores."""
        team, pending = self.team, _Unordered(self.nest)
        for statement in self.nest.body:
            if team.size > 1 and pending.conflicts_with(statement):
                self.function.barrier(global_memory=True)
            if isinstance(statement, Loop):
                self._stage(statement, point)
            elif isinstance(statement, Store) and team.size > 1:
                first = self.arithmetic.both(point.lanes.guard, self.index.less(team.member, 1))
                self.statements.run([statement], point.guarded(first))
            else:
                self.statements.run([statement], point)

    def _stage(self, stage: Loop, point: Point) -> None:
        space, team = self.layout.stage(stage), self.team
        width = max(space.width, point.lanes.width)
        totals = self._totals(stage, Reduce, width)
        if stage.kind == "scan":
            self._scan_stage(stage, space, point, totals)
        else:

            def sweep(start: Index, stop: Index, into: Totals) -> None:
                visit = partial(self._iteration, stage, into, ZERO)
                inside = point.guarded(None)
                self.walker.through(space, start + team.member, stop, team.size, inside, visit)

            with self.function.when(point.lanes.guard):
                self._in_blocks(stage, space, totals, width, sweep)
        for reduction, total in totals.items():
            state = total.get()
            if space.width > 1:
                state = reduce_vector(self.arithmetic, reduction.combiner, state)
            self._define(reduction, team.reduce(reduction.combiner, state))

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
        along_stage = stage.axes[-1] in point.spread
        real = self.arithmetic.both(point.lanes.guard, point.lanes.tail if along_stage else None)
        state = self.arithmetic.or_identity(statement.combiner, real, state)
        if isinstance(statement, Reduce):
            totals[statement].append(state, place)
        elif along_stage or self.team.size > 1:
            self._define(
                statement, self._scan_step(statement, state, point.lanes.width, totals[statement])
            )
        else:
            self._define(statement, totals[statement].append(state))

    def _define(self, statement: Reduce | Scan, state: State) -> None:
        self.statements.values.update(zip(statement.results, state, strict=True))

    def _scan_stage(self, stage: Loop, space: Space, point: Point, totals: Totals) -> None:
        index, team = self.index, self.team
        carried = self._totals(stage, Scan, point.lanes.width)
        visit = partial(self._iteration, stage, totals | carried, ZERO)
        with index.count(0, space.units, team.size) as start:
            unit, guard = start + team.member, point.lanes.guard
            if space.units % team.size != 0:
                guard = self.arithmetic.both(guard, index.less(unit, space.units))
            self.walker.at(space, unit, point.guarded(guard), visit, converged=team.size > 1)

    def _scan_step(self, scan: Scan, state: State, width: int, carried: States) -> State:
        function, join = self.function, partial(self.arithmetic.join, scan.combiner)
        state = [function.splat(part, width) for part in state]
        state = scan_vector(self.arithmetic, scan.combiner, state)
        before, total = carried.get(), [function.lane(part, width - 1) for part in state]
        if self.team.size == 1:
            carried.append(total)
            return join(before, state)
        in_team, team_total = self.team.scan(scan.combiner, total)
        carried.append(team_total)
        return join(join(before, in_team), state)

    def _strip(self, group: Index) -> None:
        """A column reduction that reads memory in order, keeping a total for each column."""
        rows, run, stage = self.layout.rows, self.layout.run, self.nest.stages[0]
        position = self.nest.body.index(stage)
        before, after = self.nest.body[:position], self.nest.body[position + 1 :]
        *outer, strip = self.walker.unravel(group, self.layout.blocks)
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
        index, rows, side = self.index, self.layout.rows, self.layout.tile
        *others, slow, fast = rows.axes
        *outer, slow_tile, fast_tile = self.walker.unravel(group, self.layout.blocks)
        self.walker.bind(others, outer)
        corner = {slow: index.symbol(slow_tile) * side, fast: index.symbol(fast_tile) * side}
        # An odd pitch spreads a column over the banks of local memory.
        place = (fast.index - corner[fast]) * (side + 1) + slow.index - corner[slow]
        tiles = {
            load: self._local_array(load.buffer, side * (side + 1)) for load in self.layout.tiled
        }

        def sweep(square: Space, visit: Visit) -> None:
            line, along = square.axes
            length = side // square.width
            with index.count(self.team.number, side * length, self.layout.teams) as unit:
                row = corner[line] + unit // length
                column = corner[along] // square.width + unit % length
                inside: Id | None = None
                for axis, at, count in zip(square.axes, (row, column), square.counts, strict=True):
                    if axis.extent % side != 0:
                        inside = self.arithmetic.both(inside, index.less(at, count))
                with self.function.when(inside):
                    self.walker.bind([line], [row])
                    self.walker.along(square, column, Point(), visit)

        def fill(point: Point) -> None:
            self.statements.run(tiles, point)
            for load, tile in tiles.items():
                value = self.statements.value(load)
                self.statements.accesses.store(
                    tile, place.substitute(point.spread), value, point.lanes
                )

        sweep(Space((fast, slow), rows.width), fill)
        if self.layout.teams > 1:
            self.function.barrier()
        self.statements.redirect.update({load: (tile, place) for load, tile in tiles.items()})
        sweep(Space((slow, fast), rows.width), self._row)


def _rounds(statement: Reduce | Scan) -> bool:
    return any(op.dtype.is_float and op.op in ("add", "fma") for op in statement.combiner.body)


class _Unordered:
    """What the members of a team may have touched since their last barrier."""

    def __init__(self, nest: Loop) -> None:
        # If the stages have one shape, each member reads back only its own part of a local array.
        self._locals_are_private = len({stage.axes for stage in nest.stages}) == 1
        self._touched: set[Buffer] = set()
        self._written: set[Buffer] = set()

    def conflicts_with(self, statement: Statement) -> bool:
        """Note `statement`, and say whether a barrier must come before it."""
        accesses = list(self._shared_accesses(statement))
        touched = {access.buffer for access in accesses}
        written = {access.buffer for access in accesses if isinstance(access, Store)}
        conflict = bool(touched & self._written or written & self._touched)
        if conflict:
            self._touched, self._written = set(), set()
        self._touched |= touched
        self._written |= written
        return conflict

    def _shared_accesses(self, statement: Statement) -> Iterable[Load | Store]:
        for access in statement.accesses if isinstance(statement, Loop) else [statement]:
            if isinstance(access, (Load, Store)):
                if access.buffer.role is not Role.LOCAL or not self._locals_are_private:
                    yield access
