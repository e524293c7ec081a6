"""Raise attention that is written out, and its gradients, into attention nodes.

A matmul's operand, or a sum's term, is written out in terms of the kernels that made it. If it is a
softmax of any pointwise function of matmuls, or is computed from one, the step becomes a node, and
those kernels go. So the scores never reach memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.passes.analysis.dataflow import Usage, numbers_defined
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.attention_nodes import Consumer, Node, consumers, node_of
from polyfuse.core.passes.fusion.scores import PlainMatmul
from polyfuse.core.passes.prove_bounds import unproved_dimensions
from polyfuse.core.target.interface import Route, Target

Nodes = Mapping[Consumer, Node]


def raise_attention(program: Program, context: Context) -> Program:
    matmuls = {at: x for at, step in enumerate(program.steps) if (x := PlainMatmul.of(step))}
    if len(matmuls) < 2:
        return program
    usage, nodes = Usage(program), dict[Consumer, Node]()
    taken: set[int] = set()
    for position in reversed(range(len(program.steps))):
        for consumer in () if position in taken else consumers(program, usage, matmuls, position):
            if (node := node_of(consumer)) is not None and _is_wanted(node, context.target):
                nodes[consumer] = node
                taken |= node.chain
                break
    while nodes:
        raising = _Raising(program, usage, context.target, nodes)
        if not raising.failed:
            return program.with_steps(raising.steps)
        nodes = {x: node for x, node in nodes.items() if x not in raising.failed}
    return program


def _is_wanted(node: Node, target: Target) -> bool:
    kernel = node.kernel
    if kernel.checks or not kernel.nodes or target.route(kernel) is not Route.GENERATE:
        return False
    return not any(map(unproved_dimensions, direct_loads(kernel.nests[0])))


def _is_of_statistics(step: Step, consumer: Consumer) -> bool:
    """Whether it is pointwise work on each row's statistics, which can stay as it is."""
    is_pointwise = isinstance(step, Kernel) and not step.nests[0].stages
    return is_pointwise and step.writes[0].numel.hint < consumer.sources.count.hint


class _Raising:
    """The program's steps with all of these nodes in, unless some have `failed`."""

    def __init__(self, program: Program, usage: Usage, target: Target, nodes: Nodes) -> None:
        self._program, self._usage, self._nodes = program, usage, dict(nodes)
        self.failed: set[Consumer] = set()
        self._gone = {x.position for x in nodes}.union(*(node.chain for node in nodes.values()))
        self._stored = self._still_needed()
        for consumer, buffers in self._stored.items():
            node = node_of(consumer, buffers)
            if node is not None and _is_wanted(node, target):
                self._nodes[consumer] = node
            else:
                self.failed.add(consumer)
        self.steps = [] if self.failed else self._in_order()

    def _still_needed(self) -> dict[Consumer, set[Buffer]]:
        """Of what the chains make, that which other steps use, by the node that is to store it."""
        stored: dict[Consumer, set[Buffer]] = defaultdict(set)
        repeaters = defaultdict(list)
        for consumer, node in self._nodes.items():
            for at in node.chain:
                repeaters[at].append(consumer)
        read = self._program.returned.union(*(x.kernel.reads for x in self._nodes.values()))
        for at in sorted(repeaters, reverse=True):
            step = self._program.steps[at]
            for root in step.writes:
                if root in read or not self._gone.issuperset(self._usage.touches[root]):
                    able = [x for x in repeaters[at] if root in self._nodes[x].storable]
                    if able:
                        stored[min(able, key=lambda x: x.position)].add(root)
                    elif _is_of_statistics(step, repeaters[at][0]):
                        self._gone.discard(at)
                    else:
                        self.failed.update(repeaters[at])
        return stored

    def _in_order(self) -> list[Step]:
        """A node takes its consumer's place, or goes before the first use of what it stores."""
        program, usage = self._program, self._usage
        placed: list[tuple[float, Step, Consumer | None]] = [
            (at, step, None) for at, step in enumerate(program.steps) if at not in self._gone
        ]
        for consumer, node in self._nodes.items():
            touches = (at for root in self._stored.get(consumer, ()) for at in usage.touches[root])
            at = min([consumer.position, *(at for at in touches if at not in self._gone)])
            placed.append((at - 0.5, node.kernel, consumer))
            if self._sees_other_values(consumer, at):
                self.failed.add(consumer)
        placed.sort(key=lambda entry: entry[0])
        unwritten = {root: x for x, node in self._nodes.items() for root in node.kernel.writes}
        for _, step, owner in placed:
            early = (unwritten[root] for root in step.reads if root in unwritten)
            self.failed.update(owner or writer for writer in early)
            for root in step.writes if owner else ():
                del unwritten[root]
        return [step for _, step, _ in placed]

    def _sees_other_values(self, consumer: Consumer, at: int) -> bool:
        """Whether the node, just before that step, would miss a write or see one too many."""
        usage, steps, node = self._usage, self._program.steps, self._nodes[consumer]
        if any(numbers_defined(step) for step in steps[at : consumer.position]):
            return True
        if any(usage.touches[root][0] not in self._gone for root in node.kernel.writes):
            return True
        for root in node.kernel.reads:
            writes = [write for write in usage.writes[root] if write < consumer.position]
            reads = [use for use in usage.touches[root] if use not in usage.writes[root]]
            if writes and writes[-1] > min([at - 1, *reads[:1]]):
                return True
        return False
