"""Take sums down columns during a kernel that already walks the same data row by row.

A norm's backward then reads its operands once for the input's gradient and for the weight's.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import const, load
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fuse import fuse, links, partners, runs_down_columns
from polyfuse.core.passes.fusion.join_nests import align, join
from polyfuse.core.passes.fusion.merge_stages import merge_stages
from polyfuse.core.target.interface import Capabilities

# A target may add each worker's rows one after another, which drifts if there are very many.
_MOST_ROWS = 1 << 17  # for each of those that keep the device busy
# For less work than this, the extra launches cost more than reading the data again.
_FEWEST_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class _Sums:
    """A kernel of column sums, as three: clear the totals, add to them, and use them."""

    clear: Kernel
    add: Kernel
    finish: Kernel


def sum_across_rows(program: Program, context: Context) -> Program:
    """Fuse all but the column sums, and then join those to the kernels that this has made."""
    kernels = (step for step in program.steps if isinstance(step, Kernel))
    column_sums = {
        k for k in kernels if len(k.nests) == 1 and _is_column_sum(k, context.capabilities)
    }
    if not context.capabilities.sums_across_rows or not column_sums:
        return program
    program = fuse(program, context, held_back=column_sums)
    graph = StepGraph()
    around: dict[Node, list[_Sums]] = defaultdict(list)
    for step in program.steps:
        node = graph.add(step)
        if not isinstance(step, Kernel) or len(step.nests) != 1 or not step.nests[0].stages:
            continue
        for partner in partners(graph, node):
            if not 0 < node.position - partner.position <= REACH:
                continue
            between = graph.between(partner, node)
            joined = (
                None if between is None else _joined(partner, node, around, context.capabilities)
            )
            if between is not None and joined is not None:
                node = graph.merge(partner, node, joined[0], between)
                around[node].append(joined[1])
                break
    steps: list[Step] = []
    for node in graph.nodes():
        steps += [*(s.clear for s in around[node]), node.step, *(s.finish for s in around[node])]
    return program.with_steps(steps)


def _joined(
    first: Node, second: Node, around: dict[Node, list[_Sums]], capabilities: Capabilities
) -> tuple[Kernel, _Sums] | None:
    assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
    kernels = [first.step, second.step]
    columns = [n for n in (0, 1) if _is_column_sum(kernels[n], capabilities)]
    if len(columns) != 1:
        return None
    summed, rows = kernels[columns[0]], kernels[1 - columns[0]]
    if not rows.nests[0].stages or rows.nests[0].nodes or runs_down_columns(rows.nests[0]):
        return None
    if len({b.root for b in (*rows.buffers, *summed.buffers)}) > capabilities.max_buffers:
        return None
    # The totals are used only after the joined kernel, so nothing in it may depend on that.
    finishes = [sums.finish for sums in around[first]]
    if any(set(f.writes) & set(second.step.reads) or _overwrites(second.step, f) for f in finishes):
        return None
    sums = _as_sums(summed)
    if _overwrites(summed, rows) or _overwrites(rows, sums.finish):
        return None
    kernels[columns[0]] = sums.add
    nests = kernels[0].nests[0], kernels[1].nests[0]
    for ours, theirs in links(*kernels):
        alignment = align(*nests, (ours.address, theirs.address))
        if alignment is None:
            continue
        stage_axes = tuple(piece.axis for piece in alignment.staged[columns[0]])
        whole = all(piece.extent == piece.axis.extent for piece in alignment.staged[columns[0]])
        if whole and stage_axes == nests[columns[0]].axes[len(summed.nests[0].stages[0].axes) :]:
            nest = join(*nests, alignment)
            if nest_data_race(nest) is None:
                return Kernel(rows.name, (merge_stages(nest),)), sums
    return None


def _overwrites(kernel: Kernel, other: Kernel) -> bool:
    return not set(kernel.writes).isdisjoint(buffer.root for buffer in other.buffers)


def _is_column_sum(kernel: Kernel, capabilities: Capabilities) -> bool:
    nest = kernel.nests[0]
    if len(nest.stages) != 1 or nest.stages[0].kind != "reduce" or kernel.checks:
        return False
    stage, columns = nest.stages[0], nest.extent.static
    reductions = [statement for statement in stage.body if isinstance(statement, Reduce)]
    early = nest.body[: nest.body.index(stage)]
    return (
        not nest.nodes
        and all(
            reduction.combiner.op == "add" and reduction.combiner.dtypes[0].is_float
            for reduction in reductions
        )
        and not any(isinstance(statement, Store) for statement in (*early, *stage.body))
        and columns is not None
        and columns * sum(f.combiner.dtypes[0].itemsize for f in reductions)
        <= capabilities.local_bytes
        and _FEWEST_ELEMENTS / max(columns, 1) <= stage.extent.hint
        and stage.extent.hint <= _MOST_ROWS * capabilities.busy_rows
        and runs_down_columns(nest)
    )


def _as_sums(kernel: Kernel) -> _Sums:
    nest = kernel.nests[0]
    stage = nest.stages[0]
    columns = [axis.extent for axis in nest.axes]
    reductions = [statement for statement in stage.body if isinstance(statement, Reduce)]
    totals = {
        reduction: Buffer.dense(
            f"{kernel.name}__sum{number}", reduction.combiner.dtypes[0], columns
        )
        for number, reduction in enumerate(reductions)
    }
    clear, finish = (NestBuilder(columns, reductions[0].origin) for _ in range(2))
    add = NestBuilder([*(axis.extent for axis in stage.axes), *columns])

    adder = Copier(add, dict(zip((*stage.axes, *nest.axes), add.at, strict=True)))
    adder.copy(nest.body[: nest.body.index(stage)])
    adder.copy(statement for statement in stage.body if statement not in totals)
    finisher = Copier(finish, dict(zip(nest.axes, finish.at, strict=True)))
    for reduction, total in totals.items():
        clear.store(total, clear.at, const(0, total.dtype))
        add.store(total, add.at[len(stage.axes) :], adder.value(reduction.values[0]), mode="add")
        finisher.values[reduction.results[0]] = load(total, finish.at)
    finisher.copy(statement for statement in nest.body if not isinstance(statement, Loop))
    parts = zip(("clear", "add", "finish"), (clear, add, finish), strict=True)
    return _Sums(*(Kernel(f"{kernel.name}__{part}", (b.finish(),)) for part, b in parts))
