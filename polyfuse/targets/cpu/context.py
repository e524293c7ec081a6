"""The state that the writers of a nest and of its stages share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from polyfuse.sdk import Indirect, SourceWriter, Store, Value
from polyfuse.targets.cpu.blocking import choose_blocking
from polyfuse.targets.cpu.loops import sweep
from polyfuse.targets.cpu.placement import Placement
from polyfuse.targets.cpu.plan import Plan
from polyfuse.targets.cpu.prefetches import Prefetcher
from polyfuse.targets.cpu.reductions import StateTypes
from polyfuse.targets.cpu.statements import StatementWriter


class NestContext:
    """One nest's plan, blocking and variables, and the loop over its tile of rows.

    `kept` names the arrays that hold a row's values, for each vector of the tile, between stages.
    """

    def __init__(self, out: SourceWriter, plan: Plan, state_types: StateTypes, register_bytes: int):
        self.out, self.plan = out, plan
        self.state_types, self.register_bytes = state_types, register_bytes
        self.tile, self.shares_rows, self.blocks = choose_blocking(plan)
        self.placement = Placement(out, plan, plan.rows.count * max(self.tile, 1))
        self.statements = StatementWriter(out, self.placement.place)
        is_cut = self.blocks is not None and self.blocks.block == "width"
        self.prefetcher = Prefetcher(
            plan, self.placement, self.statements, plan.rows.count * self.tile, is_cut
        )
        self.kept: dict[Value | Indirect, str] = {}
        self._numbers = itertools.count()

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
        self.placement.arrays.declare(name, element, each * self.tile, itemsize, live * constructed)

    def wait(self) -> None:
        """A barrier for the threads that share a row, if one may touch what another stored."""
        if self.shares_rows and self._has_hazards():
            self.out.line("row_team.wait();")

    def _has_hazards(self) -> bool:
        touched = [touch.buffer for touch in self.plan.nest.accesses]
        stores = (s for s in self.plan.nest.accesses if isinstance(s, Store) and s.mode != "any")
        return any(touched.count(store.buffer) > 1 for store in stores)

    def name(self, item: Value | Indirect) -> str:
        return item.name if isinstance(item, Indirect) else self.statements.name(item)

    @contextmanager
    def tile_sweep(self) -> Iterator[None]:
        """The vector loop across a tile. In it, `t` counts vectors and kept values are at hand."""
        assert self.blocks is not None
        with sweep(self.out, self.plan.rows, self.blocks):
            offset = f"u64({self.plan.rows.axis} - {self.blocks.first}) / {self.plan.rows.count}"
            self.out.line(f"const i64 t = {0 if self.tile == 1 else offset};")
            for item, array in self.kept.items():
                self.out.line(f"const auto {self.name(item)} = {array}[t];")
            yield
