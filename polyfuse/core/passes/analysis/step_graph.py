"""The steps of a program as a dependence graph whose nodes can be merged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, Host, Program, Step
from polyfuse.core.passes.analysis.dataflow import numbers_defined, numbers_used

# Merging steps further apart than this would take long to check, and would keep buffers alive.
REACH = 256


@dataclass(eq=False)
class Node:
    step: Step
    position: int
    sealed: bool  # not to be merged
    needs: set[Node] = field(default_factory=set)
    merged_into: Node | None = None

    @property
    def current(self) -> Node:
        node = self
        while node.merged_into is not None:
            node = node.merged_into
        return node


def writes_input(step: Step) -> bool:
    return any(root.role is Role.INPUT for root in step.writes)


class StepGraph:
    """Steps are added in order. The order stays one that respects every dependence."""

    def __init__(self) -> None:
        self._order: list[Node | None] = []
        self._writer: dict[Hashable, Node] = {}
        self._readers: dict[Hashable, list[Node]] = defaultdict(list)
        self._hidden: dict[Hashable, set[Buffer]] = {}
        self._checks: list[Node] = []
        self._last_effect: Node | None = None

    def add(self, step: Step, sealed: bool = False) -> Node:
        node = Node(step, len(self._order), sealed)
        reads: set[Hashable] = {*step.reads, *numbers_used(step)}
        reads = reads.union(*[self._hidden[item] for item in reads if item in self._hidden])
        writes = [*step.writes, *numbers_defined(step)]
        node.needs.update(self._writer[item] for item in (*reads, *writes) if item in self._writer)
        for item in writes:
            node.needs.update(self._readers.pop(item, ()))
            self._writer[item] = node
        for item in reads:
            if isinstance(item, Buffer):
                self._readers[item].append(node)
        if isinstance(step, Call) and step.may_keep_operands:
            # A result may be a view of an argument, so reading the one is reading the other.
            kept = {item for item in reads if isinstance(item, Buffer)}
            self._hidden.update({x: kept for x in step.results if isinstance(x, (Buffer, Host))})
        ordered = isinstance(step, Call) and step.ordered
        if ordered or writes_input(step):
            # Nothing that can be seen from outside happens after a check that would have failed.
            self._checks = list(dict.fromkeys(check.current for check in self._checks))
            node.needs.update(self._checks, filter(None, [self._last_effect]))
        if ordered:
            self._checks, self._last_effect = [], node
        elif isinstance(step, Kernel) and step.checks:
            self._checks.append(node)
        self._order.append(node)
        return node

    def neighbours(self, root: Buffer, most: int) -> Iterator[Node]:
        """The step that last wrote `root`, and the latest that have read it since."""
        if root in self._writer:
            yield self._writer[root].current
        for node in self._readers[root][-most:]:
            yield node.current

    def between(self, first: Node, second: Node) -> set[Node] | None:
        """The steps after `first` that `second` waits for; None if one waits for `first`."""
        found: set[Node] = set()
        waiting = [second]
        while waiting:
            node = waiting.pop()
            node.needs = {need.current for need in node.needs} - {node}
            for need in node.needs:
                if need is first and node is not second:
                    return None
                if need.position > first.position and need not in found:
                    found.add(need)
                    waiting.append(need)
        return found

    def merge(self, first: Node, second: Node, step: Step, between: set[Node]) -> Node:
        """Put `step` in the place of both. What `second` waits for moves ahead of it."""
        first.step, second.merged_into = step, first
        first.needs |= second.needs - {first}
        self._order[second.position] = None
        if between:
            start, end = first.position, second.position
            others = [n for n in self._order[start + 1 : end] if n not in between]
            moved = [*sorted(between, key=lambda node: node.position), first, *others]
            self._order[start:end] = moved
            for position, node in enumerate(moved, start):
                if node is not None:
                    node.position = position
        while self._order[-1] is None:
            self._order.pop()
        return first

    def nodes(self) -> list[Node]:
        return [node for node in self._order if node is not None]

    def program(self, original: Program) -> Program:
        return original.with_steps([node.step for node in self.nodes()])
