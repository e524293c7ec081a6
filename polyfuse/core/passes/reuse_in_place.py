"""Write a result over an operand that dies with it, where that is proved free of data races."""

from __future__ import annotations

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.data_races import find_data_race
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.lifetimes import bytes_of
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.passes.analysis.dataflow import Merges, Usage, swap_buffers
from polyfuse.core.passes.context import Context

# A smaller buffer gains nothing from cache reuse, and sharing makes equal kernels differ.
_SMALLEST_BYTES = 1 << 14
# Each call must ask whether something else holds an activation, which takes microseconds.
_SMALLEST_ACTIVATION = 1 << 22


def reuse_in_place(program: Program, context: Context) -> Program:
    usage, merges = Usage(program), Merges()
    held = usage.held - _overwritable(program, usage, context)
    for position, step in enumerate(program.steps):
        if not isinstance(step, Kernel):
            continue
        dying = [
            root
            for root in step.reads
            if usage.touches[root][-1] == position and root not in step.writes
            if root not in held and root not in program.returned
            if bytes_of(root) >= _SMALLEST_BYTES
        ]
        for target in step.writes:
            if target.role is not Role.TEMPORARY or usage.touches[target][0] != position:
                continue
            source = next((root for root in dying if _may_overwrite(step, root, target)), None)
            if source is not None:
                dying.remove(source)
                home = merges.find(source)
                # What is returned keeps its own buffer if it can, so that it is no view.
                stays = target in program.returned and home.role is Role.TEMPORARY
                merges.merge(*((home, target) if stays else (target, home)))
    return merges.apply(program)


def _overwritable(program: Program, usage: Usage, context: Context) -> set[Buffer]:
    """The saved activations that a gradient may be written over."""
    saved = program.buffers_at(context.activations)
    large = (x for x in saved if bytes_of(x) >= _SMALLEST_ACTIVATION)
    calls = [step for step in program.steps if isinstance(step, Call) and step.may_keep_operands]
    kept = {buffer.root for call in calls for buffer in call.buffers}
    is_allowed = not (context.options.replays or context.options.checked)
    return {x for x in large if is_allowed and x.is_dense and x not in kept and not usage.writes[x]}


def _may_overwrite(kernel: Kernel, source: Buffer, target: Buffer) -> bool:
    if (source.dtype, source.span, source.device) != (target.dtype, target.span, target.device):
        return False
    addresses, stored = set(), False
    for access in kernel.accesses:
        if access.buffer.root is target:
            stored = True
            if not isinstance(access, Store) or access.mode != "set":
                return False
        elif access.buffer.root is not source:
            continue
        elif stored:
            return False  # It would see the new value.
        addresses.add(access.address)
    if len(addresses) > 1:
        return False
    trial = Merges()
    trial.merge(target, source)
    return find_data_race(swap_buffers(kernel, trial.moved)) is None
