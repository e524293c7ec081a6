"""Compute a pointwise result where it is used, when that costs no more than storing it."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Index, matched
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value, const, select
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.context import Context

# Up to this many evaluations of each element count as one.
_ONCE = 1.25
# The most work worth recomputing, in additions: for a tensor, and for a single number.
_CHEAP, _CHEAP_SCALAR = 6, 80
# Recomputing may read this much more than reading the stored result would.
_EXTRA_READS = 1.5
# These bound the work of each expansion, and its recursion. Fusion joins what they leave apart.
_MOST_STATEMENTS, _DEEPEST = 250, 40


@dataclass
class _Producer:
    """A pointwise kernel; the figures include the producers that are inlined into it."""

    nest: Loop
    cost: int = 0
    statements: int = 0
    depth: int = 0
    reads: dict[Buffer, int] = field(default_factory=dict)  # bytes
    valid_until: float = math.inf  # the first step that overwrites something that it reads


def inline_producers(program: Program, context: Context) -> Program:
    usage = Usage(program)
    evaluations = _evaluations(program)
    pinned = usage.viewed | usage.called | program.returned
    inlined: dict[Buffer, _Producer] = {}
    steps: list[Step] = []
    for position, step in enumerate(program.steps):
        if isinstance(step, Kernel):
            buffer = _pointwise_result(step, usage)
            if buffer is not None:
                producer = _measure(step.nests[0], position, inlined, usage)
                needed = buffer in pinned
                in_time = usage.touches[buffer][-1] < producer.valid_until
                if in_time and _pays(producer, buffer, evaluations[buffer], needed):
                    inlined[buffer] = producer
                    if not needed:
                        continue
            if any(isinstance(a, Load) and a.buffer in inlined for a in step.accesses):
                nests = [rewrite(nest, _Inliner, inlined, {}) for nest in step.nests]
                step = replace(step, nests=tuple(nests))
        steps.append(step)
    return program.with_steps(steps)


def _pointwise_result(kernel: Kernel, usage: Usage) -> Buffer | None:
    """The buffer, if the kernel does nothing but define each of its elements."""
    if (store := defining_store(kernel)) is None or kernel.nests[0].stages:
        return None
    buffer = store.buffer
    return buffer if buffer.role is Role.TEMPORARY and len(usage.writes[buffer]) == 1 else None


def _evaluations(program: Program) -> dict[Buffer, int]:
    """How many elements of each buffer the kernels load, counting repeats."""
    counts: dict[Buffer, int] = defaultdict(int)
    for kernel in (step for step in program.steps if isinstance(step, Kernel)):
        for nest in kernel.nests:
            for loop in (nest, *nest.stages):
                trips = nest.extent.hint * (1 if loop is nest else loop.extent.hint)
                if loop.stages and loop is not nest:  # A row of attention shares its scores.
                    trips //= max(nest.axes[-1].extent.hint, 1)
                for load in (statement for statement in loop.body if isinstance(statement, Load)):
                    # A piece of a concatenation is masked off for the other pieces.
                    size = load.buffer.numel.hint
                    piece = load.mask is not None and trips <= 8 * size
                    counts[load.buffer] += min(trips, size) if piece else trips
    return counts


def _measure(
    nest: Loop, position: int, inlined: Mapping[Buffer, _Producer], usage: Usage
) -> _Producer:
    producer = _Producer(nest, statements=len(nest.body))
    for statement in nest.body:
        if isinstance(statement, Op) and statement.op != "cast":
            producer.cost += OPERATIONS[statement.op].cost
        elif isinstance(statement, Load) and (inner := inlined.get(statement.buffer)) is not None:
            producer.cost += inner.cost
            producer.statements += inner.statements - 2
            producer.depth = max(producer.depth, inner.depth + 1)
            producer.reads.update(inner.reads)
            producer.valid_until = min(producer.valid_until, inner.valid_until)
        elif isinstance(statement, Load):
            buffer, writes = statement.buffer, usage.writes[statement.buffer.root]
            gathers = any(isinstance(symbol, Indirect) for symbol in statement.address.symbols)
            producer.cost += 1 + 6 * (gathers + len(list(statement.address.compounds())))
            elements = min(buffer.numel.hint, nest.extent.hint)
            producer.reads[buffer] = elements * buffer.dtype.itemsize
            if (later := bisect.bisect_right(writes, position)) < len(writes):
                producer.valid_until = min(producer.valid_until, writes[later])
    return producer


def _pays(producer: _Producer, buffer: Buffer, evaluations: int, stored_anyway: bool) -> bool:
    if producer.statements > _MOST_STATEMENTS or producer.depth > _DEEPEST:
        return False
    if stored_anyway:
        return not producer.reads and producer.cost <= _CHEAP
    elements = buffer.numel.hint
    if evaluations <= _ONCE * elements:
        return True
    if buffer.numel == 1:
        return producer.cost <= _CHEAP_SCALAR
    light = sum(producer.reads.values()) <= _EXTRA_READS * elements * buffer.dtype.itemsize
    return light and producer.cost <= _CHEAP


class _Inliner(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        inlined: Mapping[Buffer, _Producer],
        expanded: dict[Any, Value],
        guard: Value | None = None,
    ) -> None:
        super().__init__(builder, symbols, guard)
        self.inlined, self.expanded = inlined, expanded
        self.operands: set[Load] = set()

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        producer = self.inlined.get(old.buffer)
        if producer is None or old in self.operands:
            return super().load(old, index, mask)
        mask = None if mask is None else self.builder.place(mask)
        if isinstance(mask, Const) and not mask.value:
            return const(0, old.dtype)
        key = old.buffer, index, mask
        if key not in self.expanded:
            *body, store = producer.nest.body
            assert isinstance(store, Store)
            places = matched(store.index, index)
            inner = _Inliner(self.builder, places, self.inlined, self.expanded, mask)
            inner.copy(body)
            self.expanded[key] = inner.value(store.value)
        value = self.expanded[key]
        # Where the load was masked it gave zero, and the guard has kept its own loads from memory.
        if mask is self.guard and old.mask is None:
            return value
        return value if mask is None else select(mask, value, const(0, old.dtype))

    def stage(self, old: Loop) -> None:
        self.expanded = {}
        self.operands.update(direct_loads(old))
        super().stage(old)
        self.expanded = {}
