"""Compute a short reduction inside the longer one that consumes it, with its terms written out.

The least of many distances is then one kernel. A row keeps its own point in registers, and the
distances never reach memory.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.builder import Copier, rewrite
from polyfuse.core.ir.combiners import State
from polyfuse.core.ir.index import as_index
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import Load
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import Inliner, measure

_MOST_STATEMENTS = 1200
_FEWEST_TERMS = 1 << 22  # in all; fewer do not repay the time that so long a kernel takes to build
_LEAST_REUSE = 8  # of each element that the short reduction reads
_CHAINS = 4  # of dependent joins, which the processor overlaps


def inline_reductions(program: Program, context: Context) -> Program:
    usage, steps = Usage(program), dict(enumerate(program.steps))
    for position, step in enumerate(program.steps):
        if not isinstance(step, Kernel) or steps[position] is not step or not _is_short(step):
            continue
        (result,) = step.writes
        if result in usage.viewed | program.returned or len(usage.touches[result]) != 2:
            continue
        user = steps[later := usage.touches[result][1]]
        if not isinstance(user, Kernel) or not _reduces_once(user, step):
            continue
        producer = measure(rewrite(step.nests[0], _Unroller), position, {}, usage)
        if later < producer.valid_until:
            nest = rewrite(user.nests[0], Inliner, {result: producer}, {})
            steps[later] = replace(user, nests=(nest,))
            del steps[position]
    return program.with_steps([*steps.values()])


def _is_plain_reduction(kernel: Kernel) -> bool:
    stages = kernel.nests[0].stages
    is_one = len(kernel.nests) == len(stages) == 1 and not kernel.nodes
    return is_one and stages[0].kind == "reduce"


def _is_short(kernel: Kernel) -> bool:
    """Whether it defines a temporary by a few terms, whose operands many rows share."""
    if not _is_plain_reduction(kernel) or (store := defining_store(kernel)) is None:
        return False
    (nest,), (stage,) = kernel.nests, kernel.nests[0].stages
    terms = nest.extent.hint * stage.extent.hint
    return (
        store.buffer.role is Role.TEMPORARY
        and store is nest.body[-1]
        and len(stage.axes) == 1
        and 0 < (stage.extent.static or 0) * len(stage.body) <= _MOST_STATEMENTS
        and terms >= _FEWEST_TERMS
        and all(_LEAST_REUSE * root.numel.hint <= terms for root in kernel.reads)
    )


def _reduces_once(user: Kernel, producer: Kernel) -> bool:
    """Whether its stage takes each element of the producer's result once."""
    (result,), nest = producer.writes, user.nests[0]
    touches = [x for x in user.accesses if x.buffer is result]
    if not _is_plain_reduction(user) or len(touches) != 1 or not isinstance(touches[0], Load):
        return False
    is_once = nest.extent * nest.stages[0].extent == result.numel
    is_apart = set(user.writes).isdisjoint(producer.reads)
    return is_once and is_apart and touches[0] in nest.stages[0].body


class _Unroller(Copier):
    def stage(self, old: Loop) -> None:
        terms: dict[Reduce, list[State]] = {x: [] for x in old.body if isinstance(x, Reduce)}
        for step in range(old.extent.constant):
            self.symbols[old.axes[0]] = as_index(step)
            self.copy(statement for statement in old.body if statement not in terms)
            for reduction, chains in terms.items():
                term = [*map(self.value, reduction.values)]
                if step < _CHAINS:
                    chains.append(term)
                else:
                    joined = reduction.combiner(chains[step % _CHAINS], term)
                    chains[step % _CHAINS] = [*map(self.builder.place, joined)]
        for reduction, chains in terms.items():
            total = functools.reduce(reduction.combiner, [reduction.combiner.identity, *chains])
            self.values.update(zip(reduction.results, map(self.builder.place, total), strict=True))
