"""Reorder steps where that lowers the peak of memory.

A step that frees more than it allocates runs as soon as it can. One that allocates more than it
could ever free waits until another needs it. All others keep their order, and so their locality.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.lifetimes import bytes_of, peak_of
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.passes.analysis.step_graph import Node, StepGraph
from polyfuse.core.passes.context import Context

# Less than these is not worth a move, or another order.
_FEWEST_BYTES, _LEAST_GAIN = 1 << 16, 0.01


def order_steps(program: Program, context: Context) -> Program:
    released = program.buffers_at(context.activations)
    peak = peak_of(program.steps, program.returned, released).bytes
    if peak < _FEWEST_BYTES:
        return program
    steps = _Scheduler(program, released).order()
    is_lower = peak_of(steps, program.returned, released).bytes < (1 - _LEAST_GAIN) * peak
    return program.with_steps(steps) if is_lower else program


class _Scheduler:
    def __init__(self, program: Program, released: Collection[Buffer]) -> None:
        graph = StepGraph()
        self._nodes = [graph.add(step) for step in program.steps]
        self._returned, self._allocated = program.returned, set(released)
        self._done: dict[Node, None] = {}
        self._users: dict[Buffer, dict[Node, None]] = defaultdict(dict)  # those yet to run
        self._followers: dict[Node, list[Node]] = defaultdict(list)
        self._roots: dict[Node, list[Buffer]] = {}
        for node in self._nodes:
            roots = dict.fromkeys(buffer.root for buffer in node.step.buffers)
            self._roots[node] = [x for x in roots if x.role is not Role.INPUT or x in released]
            for root in self._roots[node]:
                self._users[root][node] = None
            for need in node.needs:
                self._followers[need].append(node)
        self._makers = {
            root: next(iter(users)) for root, users in self._users.items() if root not in released
        }

    def order(self) -> list[Step]:
        for node in [*(x for x in self._nodes if not self._can_wait(x)), *self._nodes]:
            waiting = [node]
            while waiting:
                if missing := [need for need in waiting[-1].needs if need not in self._done]:
                    waiting += sorted(missing, key=lambda need: -need.position)
                else:
                    self._run(waiting.pop())
        return [node.step for node in self._done]

    def _can_wait(self, node: Node) -> bool:
        sizes = (
            bytes_of(x) * (1 if self._makers.get(x) is node else -1) for x in self._roots[node]
        )
        return sum(sizes) >= _FEWEST_BYTES

    def _run(self, first: Node) -> None:
        """Run the step, and then each that this lets free memory."""
        ready = [first]
        while ready:
            if (node := ready.pop()) in self._done:
                continue
            self._done[node], affected = None, list(self._followers[node])
            for root in self._roots[node]:
                self._allocated.add(root)
                del self._users[root][node]
                affected += self._users[root] if len(self._users[root]) == 1 else ()
            ready += filter(self._frees, affected)

    def _frees(self, node: Node) -> bool:
        if node in self._done or not self._done.keys() >= node.needs:
            return False
        roots = self._roots[node]
        dying = (x for x in roots if len(self._users[x]) == 1 and x not in self._returned)
        born = (x for x in roots if x not in self._allocated)
        return sum(map(bytes_of, dying)) - sum(map(bytes_of, born)) >= _FEWEST_BYTES
