"""Drop stores and calls whose results nothing uses. Checks and ordered calls always stay."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import without_dead
from polyfuse.core.ir.kernel import Kernel, Loop, Statement, Store
from polyfuse.core.ir.program import Call, Program, Step, leaves
from polyfuse.core.passes.analysis.dataflow import numbers_defined, numbers_in, numbers_used
from polyfuse.core.passes.context import Context


def remove_dead(program: Program, context: Context) -> Program:
    live: set[Hashable] = {*program.returned, *numbers_in(leaves(program.outputs))}
    kept: list[Step] = []
    for step in reversed(program.steps):
        if isinstance(step, Call):
            provides = (*step.writes, *numbers_defined(step))
            if not step.ordered and not any(_is_live(item, live) for item in provides):
                continue
        else:
            step = without_unused_stores(step, live)
            if not step.nests:
                continue
        live.update(step.reads)
        live.update(numbers_used(step))
        kept.append(step)
    return program.with_steps(kept[::-1])


def _is_live(item: Hashable, live: Collection[Hashable]) -> bool:
    return item in live or (isinstance(item, Buffer) and item.role is Role.INPUT)


def without_unused_stores(kernel: Kernel, live: Collection[Hashable]) -> Kernel:
    while True:
        loaded = {a.buffer.root for a in kernel.accesses if not isinstance(a, Store)}
        written = (*kernel.writes, *kernel.locals)
        dead = {root for root in written if not _is_live(root, live) and root not in loaded}
        if not dead:
            return kernel
        nests = [Loop(n.axes, without_dead(_without_stores(n, dead))) for n in kernel.nests]
        kernel = replace(kernel, nests=tuple([nest for nest in nests if nest.body]))


def _without_stores(loop: Loop, dead: set[Buffer]) -> tuple[Statement, ...]:
    return tuple(
        Loop(s.axes, _without_stores(s, dead)) if isinstance(s, Loop) else s
        for s in loop.body
        if not (isinstance(s, Store) and s.buffer.root in dead)
    )
