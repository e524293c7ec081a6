"""Prove each access in bounds, or else mask it and check it at run time."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Axis, Index, nonnegative
from polyfuse.core.ir.kernel import Kernel, Loop, Store, needed_for, operands
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import (
    IndexTest,
    Indirect,
    Load,
    Op,
    Slot,
    Value,
    both,
    in_range,
    index_value,
)
from polyfuse.core.passes.analysis.loops import Access
from polyfuse.core.passes.context import Context
from polyfuse.core.target.access import dependence

Unproved = Mapping[Access, Collection[int]]  # the dimensions of each access that are not proved


def prove_bounds(program: Program, context: Context) -> Program:
    """In checked mode every access is checked, whether or not it is proved."""
    steps: list[Step] = []
    for step in program.steps:
        for buffer in step.buffers:
            _require_inside_root(buffer)
        if isinstance(step, Kernel):
            unproved = {
                access: doubtful
                for access in step.accesses
                if (doubtful := unproved_dimensions(access, not context.options.checked))
            }
            if unproved:
                ahead = dict(_checks_ahead(step, unproved))
                steps += ahead.values()
                nests = [rewrite(nest, _Guard, unproved, ahead) for nest in step.nests]
                step = replace(step, nests=tuple(nests))
        steps.append(step)
    return program.with_steps(steps)


def _checks_ahead(kernel: Kernel, unproved: Unproved) -> Iterator[tuple[Access, Kernel]]:
    """A kernel that checks each operand of a node once, and not once for each of its uses."""
    for nest in (nest for nest in kernel.nests if nest.nodes):
        varying = dependence(nest)
        for load in dict.fromkeys(x for node in nest.nodes for x in node.accesses):
            if load not in unproved or not isinstance(load, Load):
                continue
            needed = needed_for([load], nest.statements())
            sums = any(isinstance(x, Slot) for s in needed for x in operands(s))
            if sums or any(isinstance(s, Load) and s.buffer.root in kernel.writes for s in needed):
                continue
            used = {symbol for index in load.index for symbol in index.symbols} | varying[load]
            loops = (s for s in (nest, *nest.statements()) if isinstance(s, Loop))
            axes = [*dict.fromkeys(a for loop in loops for a in loop.axes if a in used)]
            builder = NestBuilder([axis.extent for axis in axes], load.origin)
            places = dict(zip(axes, builder.at, strict=True))
            _Guard(builder, places, unproved, ()).copy(needed)
            yield load, Kernel(f"{kernel.name}__check_{load.buffer.name}", (builder.finish(),))


def _require_inside_root(view: Buffer) -> None:
    """Refuse a view that exceeds its root. Views of inputs are checked at run time instead."""
    root = view.root
    if root is not view and root.role is not Role.INPUT and view.numel.hint:
        reach, room = (b.span.hint * b.dtype.itemsize for b in (view, root))
        if reach > room or view.offset.hint < 0:
            raise InvalidIR(f"the view {view} reaches outside {root}")


def unproved_dimensions(access: Access, trust_proofs: bool = True) -> list[int]:
    if access.buffer.role is Role.LOCAL:
        return []  # The verifier confines a local array's accesses to the stage's position.
    facts = list(_facts(access.mask))
    doubtful = []
    for dimension, (index, extent) in enumerate(
        zip(access.index, access.buffer.shape, strict=True)
    ):
        # Clamping cannot bring an index into a range that is empty.
        goals = [s.extent - 1 for s in index.symbols if isinstance(s, Indirect)]
        if not (
            trust_proofs and all(_follows(g, facts) for g in (index, extent - 1 - index, *goals))
        ):
            doubtful.append(dimension)
    return doubtful


def _facts(mask: Value | None) -> Iterator[Index]:
    """Indices that are at least 0 wherever the mask holds."""
    if isinstance(mask, IndexTest):
        yield mask.index
    elif isinstance(mask, Op) and mask.op == "and":
        for part in mask.args:
            yield from _facts(part)


def _follows(goal: Index, facts: Sequence[Index]) -> bool:
    """Whether `goal >= 0` wherever all the facts are."""
    if nonnegative(goal):
        return True
    related = [fact for fact in facts if not fact.symbols.isdisjoint(goal.symbols)]
    divisors = {c.right for c in goal.compounds() if c.op == "//"}
    for fact in related:
        if any(nonnegative(goal - fact * scale) for scale in _scales(goal, fact)):
            return True
        if any(nonnegative((goal + 1) * divisor - 1 - fact) for divisor in divisors):
            return True
    if len(related) > 1 and nonnegative(goal - sum(related[1:], related[0])):
        return True
    return bool(related) and nonnegative(_narrowed(goal, related))


def _scales(goal: Index, fact: Index) -> set[int]:
    """Multiples of the fact that cancel one of the goal's terms."""
    own = dict(goal.terms)
    ratios = (own[monomial] // c for monomial, c in fact.terms if monomial in own)
    return {1, *(ratio for ratio in ratios if ratio > 0)}


def _narrowed(goal: Index, facts: Sequence[Index]) -> Index:
    """The goal, with each axis confined to the range that the facts about it alone leave."""
    for axis in [symbol for symbol in goal.symbols if isinstance(symbol, Axis)]:
        low, limit = axis.index * 0, axis.extent
        for fact in facts:
            slope, rest = fact.split(axis)
            if not rest.varies and slope == 1 and nonnegative(-rest - low):
                low = -rest
            elif not rest.varies and slope == -1 and not nonnegative(rest + 1 - limit):
                limit = rest + 1
        goal = goal.substitute({axis: Axis(f"{axis.name}_within", limit - low).index + low})
    return goal


class _Guard(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        unproved: Unproved,
        checked_ahead: Collection[Access],
    ) -> None:
        super().__init__(builder, symbols)
        self.unproved, self.checked_ahead = unproved, checked_ahead

    def _guarded(self, old: Access, index: tuple[Index, ...], mask: Value | None) -> Value | None:
        guarded = mask
        for dimension in self.unproved.get(old, ()):
            at, extent = index[dimension], old.buffer.shape[dimension]
            if old not in self.checked_ahead:
                self.builder.check(index_value(at), 0, extent, f"dimension {dimension}", mask)
            guarded = both(guarded, in_range(at, 0, extent))
            for indirect in (s for s in at.symbols if isinstance(s, Indirect)):
                guarded = both(guarded, in_range(0, 0, indirect.extent))
        return guarded

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return super().load(old, index, self._guarded(old, index, mask))

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        super().store(old, index, value, self._guarded(old, index, mask))
