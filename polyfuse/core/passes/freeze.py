"""For `freezing`: move the work that depends on weights alone into a call that is made once.

That folds a batch norm's statistics, a relative position bias, and a filter's change of layout.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.program import Call, CallKind, Program, Step
from polyfuse.core.passes.dataflow import Merges, Usage, numbers_used
from polyfuse.core.passes.fuse_attention import fuse_attention
from polyfuse.core.passes.inline_producers import inline_producers
from polyfuse.core.passes.remove_dead import remove_dead
from polyfuse.core.target.interface import Capabilities


def freeze(program: Program, capabilities: Capabilities, weights: Collection[int]) -> Program:
    """`weights` are positions of inputs."""
    # What costs nothing where it is used should not be stored.
    for run in (remove_dead, fuse_attention, inline_producers):
        program = run(program, capabilities)
    usage = Usage(program)
    given = [x for at in sorted(weights) if isinstance(x := program.inputs[at], Buffer)]
    fixed = {weight for weight in given if not usage.writes[weight]}
    early: dict[Step, None] = {}
    for step in program.steps:
        own = all(
            root.role is Role.TEMPORARY and len(usage.writes[root]) == 1 for root in step.writes
        )
        pure = not isinstance(step, Call) or (step.kind is CallKind.LIBRARY and not step.ordered)
        if own and pure and fixed.issuperset(step.reads) and not numbers_used(step):
            # What is kept must stay out of the hands of anything that could change it.
            if program.returned.isdisjoint(step.writes) and usage.held.isdisjoint(step.writes):
                early[step] = None
                fixed.update(step.writes)
    late = [step for step in program.steps if step not in early]
    needed = {root for step in late for root in step.reads}
    made = tuple([root for step in early for root in step.writes if root in needed])
    read = {root for step in early for root in step.reads}
    inputs = tuple([weight for weight in given if weight in read])
    if not made or not inputs:
        return program
    merges = Merges()
    results = [replace(root, name=f"{root.name}__kept", role=Role.RESULT) for root in made]
    for root, result in zip(made, results, strict=True):
        merges.merge(root, result)
    arguments = Program(inputs, tuple(early), made), inputs
    once = Call("once", CallKind.CONTROL, arguments, results=tuple(results))
    rest = merges.apply(program.with_steps(late))
    return rest.with_steps([once, *rest.steps])
