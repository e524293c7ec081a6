"""Replace a library call by the kernel that defines it, where the target would rather generate."""

from __future__ import annotations

from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.passes.analysis.dataflow import with_role
from polyfuse.core.passes.context import Context
from polyfuse.core.target.interface import Route
from polyfuse.core.target.plain_loops import in_plain_loops


def route_nodes(program: Program, context: Context) -> Program:
    steps: list[Step] = []
    results: list[Buffer] = []
    for step in program.steps:
        if isinstance(step, Call) and step.definition is not None:
            route = context.target.route(step.definition)
            if route is not Route.GENERATE and context.capabilities.has_library:
                # Together with the work that follows it, the definition may yet win.
                is_kept = route is Route.RACE or context.is_faster
                steps.append(step if is_kept else replace(step, definition=None))
                continue
            results += [root for root in step.writes if root.role is Role.RESULT]
            step = step.definition
        if isinstance(step, Call) or not step.nodes or context.target.generates(step):
            steps.append(step)
        else:  # As ordinary reductions, they fuse like any other.
            steps += in_plain_loops(step)
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)
