"""Remove copies by giving both sides one memory. This puts functional updates back in place."""

from __future__ import annotations

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Load
from polyfuse.core.passes.analysis.dataflow import Merges, Usage
from polyfuse.core.passes.context import Context


def remove_copies(program: Program, context: Context) -> Program:
    return _update_inputs_in_place(_share_memory(program))


def _whole_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """The roots `(source, target)`, if the step copies all of the one's memory to the other's."""
    if not isinstance(step, Kernel) or len(step.nests) != 1 or len(step.nests[0].body) != 2:
        return None
    load, store = step.nests[0].body
    if not (isinstance(load, Load) and isinstance(store, Store)) or store.value is not load:
        return None
    source, target = load.buffer.root, store.buffer.root
    plain = load.mask is None and store.mask is None and store.mode == "set"
    alike = source.dtype is target.dtype is load.dtype and source.device == target.device
    whole = step.nests[0].extent == source.span == target.span
    return (source, target) if plain and alike and whole and load.address == store.address else None


def _share_memory(program: Program) -> Program:
    """Merge where neither side changes afterwards, or where the source is not used again."""
    usage, merges = Usage(program), Merges()
    seen = {*usage.held, *program.returned}
    last_touch = {root: positions[-1] for root, positions in usage.touches.items()}
    last_write = {root: positions[-1] for root, positions in usage.writes.items()}
    steps = []
    for position, step in enumerate(program.steps):
        if (copy := _whole_copy(step)) is not None:
            source, target = merges.find(copy[0]), copy[1]
            fresh = target.role is Role.TEMPORARY and usage.touches[target][0] == position
            frozen = last_write[target] == position and last_write.get(source, -1) < position
            spent = last_touch[source] == position and source not in seen
            if fresh and (spent or (frozen and not (source in seen and target in seen))):
                # What is returned keeps its own buffer if it can, so that it is no view.
                stays = target in program.returned and source.role is Role.TEMPORARY
                home, guest = (target, source) if stays else (source, target)
                merges.merge(guest, home)
                last_touch[home] = max(last_touch[source], last_touch[target])
                last_write[home] = last_write[target]
                if guest in seen:
                    seen.add(home)
                continue
        steps.append(step)
    return merges.apply(program.with_steps(steps))


def _update_inputs_in_place(program: Program) -> Program:
    """Merge an input with its copy if the next and last thing done to it is to copy that back."""
    usage, merges = Usage(program), Merges()
    dropped: set[int] = set()
    for position, step in enumerate(program.steps):
        if (copy := _whole_copy(step)) is None or copy[0].role is not Role.INPUT:
            continue
        source, target = copy
        if target in usage.held or target in program.returned:
            continue
        back = usage.touches[source][-1]
        if usage.touches[source][-2:] != [position, back] or usage.touches[target][0] != position:
            continue
        if _whole_copy(program.steps[back]) == (target, source) and usage.writes[target][-1] < back:
            merges.merge(target, source)
            dropped |= {position, back}
    steps = [step for position, step in enumerate(program.steps) if position not in dropped]
    return merges.apply(program.with_steps(steps))
