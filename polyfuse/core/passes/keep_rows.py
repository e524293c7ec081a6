"""Hand a row from one stage to the next in a local array, not through main memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Index, dot, row_major
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Load, Value, load
from polyfuse.core.passes.analysis.loops import Access, by_position
from polyfuse.core.passes.context import Context


def keep_rows(program: Program, context: Context) -> Program:
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Kernel) and not step.locals:
            plans = [_plan(nest, context.capabilities.local_bytes) for nest in step.nests]
            if any(plans):
                nests = [rewrite(n, _Keeper, p) for n, p in zip(step.nests, plans, strict=True)]
                step = replace(step, nests=tuple(nests))
        steps.append(step)
    return program.with_steps(steps)


def _plan(nest: Loop, room: int) -> dict[Access, Buffer]:
    """The local array for each store whose row is kept, and for each load that it serves."""
    plan: dict[Access, Buffer] = {}
    roots = [access.buffer.root for access in nest.accesses if isinstance(access, Store)]
    for number, stage in enumerate(nest.stages[:-1]):
        length = stage.extent.static
        for store in (access for access in stage.accesses if isinstance(access, Store)):
            dtype, root = store.buffer.dtype, store.buffer.root
            if store.mask is not None or store.mode != "set" or roots.count(root) > 1:
                continue
            if length is None or length * dtype.itemsize > room:
                continue
            place = by_position(stage, store.address)
            loads = [
                access
                for later in nest.stages[number + 1 :]
                for access in later.accesses
                if access.buffer.root is root and later.extent == length
                if access.mask is None and by_position(later, access.address) == place
            ]
            if loads:
                room -= length * dtype.itemsize
                local = Buffer.dense(f"{root.name}__row", dtype, [length], Role.LOCAL)
                plan.update(dict.fromkeys([store, *loads], local))
    return plan


class _Keeper(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], plan: Mapping[Access, Buffer]
    ) -> None:
        super().__init__(builder, symbols)
        self.plan = plan
        self.position: list[Index] = []

    def stage(self, old: Loop) -> None:
        extents = [axis.extent for axis in old.axes]
        with self.builder.stage(extents) as at:
            self.symbols.update(zip(old.axes, at, strict=True))
            self.position = [dot(at, row_major(extents))]
            self.copy(old.body)

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        local = self.plan.get(old)
        return super().load(old, index, mask) if local is None else load(local, self.position)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        # The store to main memory is dropped afterwards, unless a later step needs it.
        super().store(old, index, value, mask)
        if old in self.plan:
            self.builder.store(self.plan[old], self.position, value)
