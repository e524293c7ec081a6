"""For `reduce-overhead`: deciding whether a program can be recorded, and describing it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.program import Call, CallKind, Program, leaves
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import ReplayFacts, Runner, Target

_KNOWN_NAMESPACES = ("aten", "prims", "polyfuse")


def replayed(run: Runner, program: Program, use: Use, target: Target, notes: list[str]) -> Runner:
    """The target's replaying form of `run` if it has one; any reason why not goes in `notes`."""

    def give_up(reason: str) -> None:
        if (note := f"not replayed: {reason}") not in notes:
            notes.append(note)

    calls = [step for step in program.steps if isinstance(step, Call)]
    for call in calls:
        if reason := _blocks_replay(call):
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
        frozenset(call.op for call in calls if _runs_on_device(call)),
        give_up,
    )
    replay = target.replayer(run, facts)
    return run if replay is None else _while_constants_stay(replay, run, use.constants, give_up)


def _while_constants_stay(
    replay: Runner, run: Runner, constants: Sequence[Any], give_up: Callable[[str], None]
) -> Runner:
    """Replay only while constants keep their memory: `.data = ...` on a user's tensor frees it."""
    plain = (x for x in constants if type(x) in (torch.Tensor, torch.nn.Parameter))
    tensors = [x for x in plain if x.layout is torch.strided]
    addresses = [x.data_ptr() for x in tensors]

    def checking(inputs: list[Any]) -> Sequence[Any]:
        if [x.data_ptr() for x in tensors] == addresses:
            return replay(inputs)
        give_up("a tensor that was traced as a constant has moved in memory")
        return run(inputs)

    return checking if tensors else replay


def _namespace(call: Call) -> str | None:
    """The namespace of a torch operator. Python functions and saved launches have none."""
    namespace, *rest = call.op.split(".")
    return namespace if len(rest) == 2 else None


def _runs_on_device(call: Call) -> bool:
    return call.kind is CallKind.USER or (call.kind is not CallKind.HOST and bool(_namespace(call)))


def _blocks_replay(call: Call) -> str | None:
    """Why a recording of the program's launches would not be the program."""
    where = call.origin or call.op
    if call.kind is CallKind.CONTROL:
        return f"control flow is decided on the host ({where})"
    # Ranks must agree on whether a collective is recorded, but each would decide alone, by its
    # own addresses, sizes and kept outputs.
    if call.is_collective:
        return f"every rank would have to replay a collective alike ({where})"
    is_custom = _namespace(call) not in (None, *_KNOWN_NAMESPACES)
    if is_custom or (call.is_opaque and call.kind not in (CallKind.HOST, CallKind.USER)):
        return f"an operator may hide a collective, an effect or memory of its own ({where})"
    if call.sizes:
        return f"a size depends on the data ({where})"
    buffers = [x for x in leaves((call.operands, call.results)) if isinstance(x, Buffer)]
    if any(buffer.device is not None for buffer in buffers):
        return f"a tensor is on the host ({where})"
    is_read = call.kind is CallKind.HOST and not call.is_complex_view
    if is_read and buffers and any(x is not None for x in call.results):
        return f"a number is read from a tensor ({where})"
    return None
