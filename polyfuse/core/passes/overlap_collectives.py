"""Put work between each collective and the wait for it. The collectives keep their order."""

from __future__ import annotations

from dataclasses import replace

from polyfuse.core.ir.program import Call, CallKind, Program, Step
from polyfuse.core.passes.analysis.step_graph import Node, StepGraph
from polyfuse.core.passes.context import Context

# Work that moves ahead of a wait makes its results live earlier, so at most one library call or
# this many kernels move.
_KERNELS_OF_COVER = 8


def overlap_collectives(program: Program, context: Context) -> Program:
    if not any(isinstance(step, Call) and step.is_wait for step in program.steps):
        return program
    graph, order = StepGraph(), []
    delayed: dict[Node, Step] = {}
    cover: dict[Node, int] = {}  # for each delayed wait, the work that has gone ahead of it

    def release(wanted: set[Node]) -> None:
        for node in reversed(delayed):
            if node in wanted:
                wanted |= node.needs
        for node in [node for node in delayed if node in wanted]:
            order.append(delayed.pop(node))
            cover.pop(node, None)

    for step in program.steps:
        # A wait has no effect to keep in order: it may fall behind later collectives.
        if isinstance(step, Call) and step.is_wait:
            node = graph.add(replace(step, ordered=False))
            delayed[node], cover[node] = step, 0
        elif not (node := graph.add(step)).needs.isdisjoint(delayed):
            delayed[node] = step
        else:
            order.append(step)
            cover.update({wait: done + _work(step) for wait, done in cover.items()})
        bare = {wait for wait, done in cover.items() if done < _KERNELS_OF_COVER}
        for later in delayed:
            if not bare.isdisjoint(later.needs):
                bare.add(later)
        release({node for node in delayed if node not in bare and node not in cover})
    return program.with_steps([*order, *delayed.values()])


def _work(step: Step) -> int:
    if not isinstance(step, Call):
        return 1
    return 0 if step.kind is CallKind.HOST or step.is_collective else _KERNELS_OF_COVER
