"""For `max-autotune`: put a node in the place of its library call where that is measured faster.

The candidate kernel also does the pointwise work that follows, or other matmuls of one operand.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.passes.analysis.dataflow import Usage, numbers_used, with_role
from polyfuse.core.passes.context import Context, Offer
from polyfuse.core.passes.fuse import fused
from polyfuse.core.passes.prove_bounds import unproved_dimensions
from polyfuse.core.passes.remove_dead import without_unused_stores
from polyfuse.core.target.interface import Route

_MOST_SIBLINGS, _SIBLINGS_REACH = 4, 8


def race_library(program: Program, context: Context) -> Program:
    taken: list[Offer] = []
    if (accepts := context.is_faster) is not None:
        offers = {offer.anchor: offer for offer in _Survey(program, context).offers()}
        # In the program's order, the kernels that are tuned here are those that will be built.
        taken = [offers[s] for s in program.steps if s in offers and accepts(offers[s])]
    gone = {step for offer in taken for step in offer.steps}
    kernels = {offer.anchor: offer.kernel for offer in taken}
    steps = [kernels.get(s, s) for s in program.steps if s in kernels or s not in gone]
    steps = [_without_definition(step) for step in steps]
    results = [root for offer in taken for root in offer.results]
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)


def _without_definition(step: Step) -> Step:
    return replace(step, definition=None) if isinstance(step, Call) and step.definition else step


class _Survey:
    def __init__(self, program: Program, context: Context) -> None:
        self._program, self._context, self._usage = program, context, Usage(program)

    def offers(self) -> Iterator[Offer]:
        """The candidate kernels. No two of them replace the same step."""
        steps, followers = self._program.steps, set()
        alone: dict[int, Kernel] = {}
        for at, call in reversed(list(enumerate(steps))):
            kernel = call.definition if isinstance(call, Call) else None
            if kernel is None or not _can_stand_alone(kernel):
                continue
            offer = self._with_epilogue(at, kernel)
            if offer is not None and offer.anchor not in followers:
                followers.add(offer.anchor)
                # No sibling may start before this result, which may now come later.
                (out,) = kernel.writes
                bisect.insort(self._usage.writes[out], self._usage.touches[out][1])
                yield offer
            elif self._is_raced(kernel):
                alone[at] = kernel
        while alone:
            first = next(reversed(alone))
            group = [first, *self._siblings(first, alone)]
            kernels = [alone.pop(at) for at in group]
            kernel = Kernel(kernels[0].name, tuple([k.nests[0] for k in kernels]))
            yield Offer(tuple([steps[at] for at in group]), steps[first], kernel)

    def _is_raced(self, kernel: Kernel) -> bool:
        return self._context.target.route(kernel) is not Route.LIBRARY

    def _with_epilogue(self, at: int, kernel: Kernel) -> Offer | None:
        """The matmul, delayed until the first step that reads it, and fused with that step."""
        (out,), usage, steps = kernel.writes, self._usage, self._program.steps
        if usage.touches[out][0] != at or len(usage.touches[out]) < 2:
            return None
        later = usage.touches[out][1]
        after = steps[later]
        if not isinstance(after, Kernel) or len(after.nests) != 1 or after.checks:
            return None
        if usage.is_clobbered(kernel, at, later):
            return None
        if isinstance(both := fused(kernel, after, self._context), str) or not self._is_raced(both):
            return None
        needed = set(after.writes)
        if len(usage.touches[out]) > 2 or out in self._program.returned:
            needed.add(out)
        return Offer((steps[at], after), after, without_unused_stores(both, needed))

    def _siblings(self, first: int, alone: dict[int, Kernel]) -> Sequence[int]:
        """Matmuls soon after this one, of the same operand, that can as well start with it."""
        lead, found = alone[first], []
        for at in range(first + 1, first + 1 + _SIBLINGS_REACH):
            kernel = alone.get(at)
            if kernel is None or self._usage.is_clobbered(kernel, first - 1, at):
                continue
            left, own = (direct_loads(k.nests[0])[0] for k in (lead, kernel))
            shares = left.buffer.root is own.buffer.root and left.address == own.address
            is_new = all(self._usage.touches[root][0] == at for root in kernel.writes)
            is_own = all(root.role is not Role.INPUT for root in kernel.writes)
            if shares and is_new and is_own and numbers_used(kernel) <= numbers_used(lead):
                found.append(at)
        return found[: min(_MOST_SIBLINGS, self._context.capabilities.max_nests) - 1]


def _can_stand_alone(kernel: Kernel) -> bool:
    """Whether it needs no check, and its operands lie apart from its result."""
    (nest,) = kernel.nests
    if not nest.nodes or any(map(unproved_dimensions, nest.accesses)) or nest_data_race(nest):
        return False
    return set(kernel.reads).isdisjoint(kernel.writes)
