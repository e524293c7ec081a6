"""For `reduce-overhead`: deciding whether a program can be recorded, and describing it."""

from __future__ import annotations

from collections.abc import Collection

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.program import Call, CallKind, Program, leaves
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import ReplayFacts, Runner, Target


def replayed(run: Runner, program: Program, use: Use, target: Target, notes: list[str]) -> Runner:
    """The target's replaying form of `run` if it has one; `notes` hears of any reason why not."""

    def give_up(reason: str) -> None:
        if (note := f"not replayed: {reason}") not in notes:
            notes.append(note)

    for step in program.steps:
        if isinstance(step, Call) and (reason := _blocks_replay(step)):
            give_up(reason)
            return run
    given = program.inputs[: len(program.inputs) - len(use.constants)]

    def positions(roots: Collection[Buffer]) -> frozenset[int]:
        return frozenset(i for i, x in enumerate(given) if isinstance(x, Buffer) and x in roots)

    facts = ReplayFacts(
        use.stable,
        positions({x for x in given if isinstance(x, Buffer) and x.sizes}),
        positions({root for step in program.steps for root in step.writes}),
        positions(program.returned),
        use.saved_outputs,
        use.is_backward,
        give_up,
    )
    return target.replayer(run, facts) or run


def _blocks_replay(call: Call) -> str | None:
    """Why a recording of the program's launches would not be the program."""
    where = call.origin or call.op
    if call.kind is CallKind.CONTROL:
        return f"control flow is decided on the host ({where})"
    if call.sizes:
        return f"a size depends on the data ({where})"
    buffers = [x for x in leaves((call.operands, call.results)) if isinstance(x, Buffer)]
    if any(buffer.device is not None for buffer in buffers):
        return f"a tensor is on the host ({where})"
    if call.kind is CallKind.HOST and buffers and any(x is not None for x in call.results):
        return f"a number is read from a tensor ({where})"
    return None
