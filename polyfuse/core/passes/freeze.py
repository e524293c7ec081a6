"""For `freezing`: move the work that depends on weights alone into a call that is made once.

This constant-folds a batch norm's statistics, a position bias, and a filter's change of layout.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.program import ONCE, Call, CallKind, Program, Step
from polyfuse.core.passes.analysis.dataflow import Merges, Usage, numbers_used
from polyfuse.core.passes.context import Context


def freeze(program: Program, context: Context) -> Program:
    if not (weights := context.frozen):
        return program
    usage = Usage(program)
    given = unwritten_weights(program, weights)
    fixed = set(given)
    early: dict[Step, None] = {}
    for step in program.steps:
        own = all(
            root.role is Role.TEMPORARY and len(usage.writes[root]) == 1 for root in step.writes
        )
        pure = not isinstance(step, Call) or (step.kind is CallKind.LIBRARY and not step.ordered)
        if own and pure and fixed.issuperset(step.reads) and not numbers_used(step):
            # A kept result must not reach anything that could change it.
            if program.returned.isdisjoint(step.writes) and usage.held.isdisjoint(step.writes):
                early[step] = None
                fixed.update(step.writes)
    late = [step for step in program.steps if step not in early]
    needed = {root for step in late for root in step.reads}
    made = [root for step in early for root in step.writes if root in needed]
    kept = {replace(root, name=f"{root.name}__kept", role=Role.RESULT): root for root in made}
    once = once_call(given, list(early), kept)
    if not kept or not once.reads:
        return program
    merges = Merges()
    for result, root in kept.items():
        merges.merge(root, result)
    rest = merges.apply(program.with_steps(late))
    return rest.with_steps([once, *rest.steps])


def unwritten_weights(program: Program, weights: Collection[int]) -> list[Buffer]:
    written = {root for step in program.steps for root in step.writes}
    given = (program.inputs[at] for at in sorted(weights))
    return [x for x in given if isinstance(x, Buffer) and x not in written]


def once_call(
    weights: Sequence[Buffer], steps: Sequence[Step], kept: Mapping[Buffer, Buffer]
) -> Call:
    """`kept` maps each result of the call to what the steps write."""
    read = {root for step in steps for root in step.reads}
    inputs = tuple([weight for weight in weights if weight in read])
    arguments = Program(inputs, tuple(steps), tuple(kept.values())), inputs
    return Call(ONCE, CallKind.CONTROL, arguments, results=tuple(kept))
