"""Expanding a load into the pointwise kernel that computed the element."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, matched
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value, const, select
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store

# These bound the work of each expansion, and its recursion. Fusion joins what they leave apart.
_MOST_STATEMENTS, _DEEPEST = 250, 40


@dataclass
class Producer:
    """A pointwise kernel; the figures include the producers that are inlined into it."""

    nest: Loop
    cost: int = 0
    statements: int = 0
    depth: int = 0
    reads: dict[Buffer, int] = field(default_factory=dict)  # bytes
    valid_until: float = math.inf  # the first step that overwrites something that it reads

    @property
    def is_too_large(self) -> bool:
        return self.statements > _MOST_STATEMENTS or self.depth > _DEEPEST


def pointwise_result(kernel: Kernel, usage: Usage) -> Buffer | None:
    """The buffer, if the kernel does nothing but define each of its elements."""
    if (store := defining_store(kernel)) is None or kernel.nests[0].stages:
        return None
    buffer = store.buffer
    return buffer if buffer.role is Role.TEMPORARY and len(usage.writes[buffer]) == 1 else None


def measure(
    nest: Loop, position: int, inlined: Mapping[Buffer, Producer], usage: Usage
) -> Producer:
    producer = Producer(nest, statements=len(nest.body))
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


class Inliner(Copier):
    """A node's plain operands stay as they are, except those in `bodies`."""

    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        inlined: Mapping[Buffer, Producer],
        expanded: dict[Any, Value],
        guard: Value | None = None,
        bodies: Collection[Load] = (),
    ) -> None:
        super().__init__(builder, symbols, guard)
        self.inlined, self.expanded, self.bodies = inlined, expanded, bodies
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
            inner = Inliner(self.builder, places, self.inlined, self.expanded, mask)
            inner.copy(body)
            self.expanded[key] = inner.value(store.value)
        value = self.expanded[key]
        # Where the load was masked it gave zero, and the guard has kept its own loads from memory.
        if mask is self.guard and old.mask is None:
            return value
        return value if mask is None else select(mask, value, const(0, old.dtype))

    def stage(self, old: Loop) -> None:
        self.expanded = {}
        self.operands.update(x for x in direct_loads(old) if x not in self.bodies)
        super().stage(old)
        self.expanded = {}
