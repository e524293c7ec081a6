"""Reduce in two steps where rows interleave in memory, as a group norm's do on channels-last data.

Each row is then many short runs. Reducing down every column first reads memory in order, and
leaves only one short run for each row to finish.
"""

from __future__ import annotations

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.kernel import Kernel, Reduce, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import load
from polyfuse.core.passes.analysis.loops import SHORT_RUN, SMALL_WORK, fastest_axis, footprint
from polyfuse.core.passes.context import Context


def split_interleaved(program: Program, context: Context) -> Program:
    steps: list[Step] = []
    for step in program.steps:
        steps += _split(step) if isinstance(step, Kernel) and _is_interleaved(step) else [step]
    return program.with_steps(steps)


def _is_interleaved(kernel: Kernel) -> bool:
    nest = kernel.nests[0]
    if len(kernel.nests) != 1 or len(nest.stages) != 1 or kernel.checks or nest.nodes:
        return False
    stage = nest.stages[0]
    if stage.kind != "reduce" or len(stage.axes) < 2 or stage.axes[-1].extent.hint >= SHORT_RUN:
        return False
    if any(isinstance(s, Store) for s in (*nest.body[: nest.body.index(stage)], *stage.body)):
        return False
    weighted = [(access.address, footprint(access)) for access in stage.accesses]
    return (
        nest.extent.hint * stage.extent.hint > SMALL_WORK
        and fastest_axis([*nest.axes, *stage.axes], weighted) is stage.axes[-1]
        and fastest_axis([*nest.axes, *stage.axes[:-1]], weighted) in nest.axes
    )


def _split(kernel: Kernel) -> list[Kernel]:
    nest = kernel.nests[0]
    stage = nest.stages[0]
    *across, run = stage.axes
    start = nest.body.index(stage)
    shape = [axis.extent for axis in (*nest.axes, run)]
    reductions = [statement for statement in stage.body if isinstance(statement, Reduce)]
    partials = {
        reduction: [
            Buffer.dense(f"{kernel.name}__part{number}_{part}", dtype, shape)
            for part, dtype in enumerate(reduction.combiner.dtypes)
        ]
        for number, reduction in enumerate(reductions)
    }

    columns = NestBuilder(shape)
    copier = Copier(columns, dict(zip((*nest.axes, run), columns.at, strict=True)))
    copier.copy(nest.body[:start])
    with columns.stage(axis.extent for axis in across) as at:
        copier.symbols.update(zip(across, at, strict=True))
        copier.copy(stage.body)
    for reduction, buffers in partials.items():
        for buffer, result in zip(buffers, reduction.results, strict=True):
            columns.store(buffer, columns.at, copier.value(result))

    rows = NestBuilder(shape[:-1], reductions[0].origin)
    copier = Copier(rows, dict(zip(nest.axes, rows.at, strict=True)))
    copier.copy(nest.body[:start])
    with rows.stage([run.extent]) as at:
        for reduction, buffers in partials.items():
            results = rows.reduce(reduction.combiner, [load(b, (*rows.at, *at)) for b in buffers])
            copier.values.update(zip(reduction.results, results, strict=True))
    copier.copy(nest.body[start + 1 :])
    return [
        Kernel(f"{kernel.name}__columns", (columns.finish(),)),
        Kernel(kernel.name, (rows.finish(),)),
    ]
