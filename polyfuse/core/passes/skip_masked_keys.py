"""Say which of attention's terms its mask makes needless, so that a target skips whole blocks.

Where a NaN or an infinity would get through the mask, a kernel first looks for such operands. If it
finds one, every term is needed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, Axis, Index
from polyfuse.core.ir.kernel import Attend, Dot, Kernel, Loop, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Load, Value, const, load
from polyfuse.core.passes.analysis.dataflow import Usage
from polyfuse.core.passes.analysis.loops import typical_stride
from polyfuse.core.passes.analysis.masks import Masks
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.flatten import fingerprint
from polyfuse.core.target.access import dependence
from polyfuse.core.target.attention import BlockAttention

# Below this size, the keys that are skipped do not pay for the extra launches.
_FEWEST_KEYS = 192
# For fewer, looking at the operands beforehand would take as long as attending to them.
_FEWEST_QUERIES_TO_TEST = 32


@dataclass(frozen=True)
class _Flag:
    """A buffer that the step at `position` sets if one of `tests` fails."""

    buffer: Buffer
    tests: frozenset[Hashable]
    position: int


def skip_masked_keys(program: Program, context: Context) -> Program:
    usage, flags = Usage(program), list[_Flag]()
    steps: list[Step] = []
    for position, step in enumerate(program.steps):
        if isinstance(step, Kernel) and (found := _masked(step, context)) is not None:
            attention, masks = found
            flag = Buffer.dense(f"{step.name}__odd", DType.I64, [1])
            tests = dict(_test(attention, *pair, flag) for pair in masks.limits.items())
            for earlier in flags[-2:]:
                if earlier.tests >= tests.keys():
                    if not usage.is_clobbered(
                        Kernel("", (*tests.values(),)), earlier.position, position
                    ):
                        flag = earlier.buffer
                        break
            else:
                flags.append(_Flag(flag, frozenset(tests), position))
                steps += _looking(flag, [*tests.values()], context.capabilities.max_nests)
            nest = rewrite(attention.nest, _Marked, attention, masks, flag if tests else None)
            step = replace(step, nests=(nest,))
        steps.append(step)
    return program.with_steps(steps)


def _masked(kernel: Kernel, context: Context) -> tuple[BlockAttention, Masks] | None:
    if not kernel.nodes or len(kernel.nests) > 1 or kernel.checks:
        return None
    attention = BlockAttention.of(kernel.nests[0])
    if attention is None or attention.conditions or attention.key.extent.hint < _FEWEST_KEYS:
        return None
    if any(isinstance(statement, Store) for statement in attention.stage.body):
        return None
    masks = Masks(attention)
    can_test = attention.queries.hint >= _FEWEST_QUERIES_TO_TEST
    can_test = can_test and DType.I64 in context.capabilities.dtypes
    return (attention, masks) if masks.causes and (can_test or not masks.limits) else None


def _test(
    attention: BlockAttention, value: Value, limit: float, flag: Buffer
) -> tuple[Hashable, Loop]:
    """A nest that sets the flag unless all of a value is below the limit, and a key for it."""
    body = attention.body_of([value])
    addresses = [x.address for x in body if isinstance(x, Load)]
    axes: list[Axis] = sorted(
        dependence(attention.nest).get(value, ()),
        key=lambda axis: (-sum(typical_stride(x, axis) for x in addresses), axis.name),
    )
    builder = NestBuilder([axis.extent for axis in axes], attention.sums[0].statement.origin)
    every = [s for loop in (attention.nest, *attention.nest.nodes) for s in loop.axes]
    copier = Copier(builder, dict.fromkeys(every, ZERO) | dict(zip(axes, builder.at, strict=True)))
    copier.copy(body)
    is_odd = ~(abs(copier.value(value).to(DType.F32)) < limit)
    builder.store(flag, [0], const(1, flag.dtype), is_odd, "any")
    kernel = Kernel("", (builder.finish(),))
    return (fingerprint(kernel), kernel.reads), kernel.nests[0]


def _looking(flag: Buffer, tests: Sequence[Loop], most: int) -> list[Kernel]:
    if not tests:
        return []
    builder = NestBuilder([], tests[0].accesses[-1].origin)
    builder.store(flag, [0], const(0, flag.dtype))
    groups = [(builder.finish(),), *(tests[at : at + most] for at in range(0, len(tests), most))]
    return [Kernel(f"{flag.name}{number}", tuple(nests)) for number, nests in enumerate(groups)]


class _Marked(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        attention: BlockAttention,
        masks: Masks,
        flag: Buffer | None,
    ) -> None:
        super().__init__(builder, symbols)
        self._attention, self._causes, self._flag = attention, masks.causes, flag

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        if old not in self._attention.stage.body:
            return super().node_sum(old)
        seen = functools.reduce(operator.and_, (self._lacks(*cause) for cause in self._causes))
        return self.sum_with(
            old, None, seen if self._flag is None else seen | load(self._flag, [0]).ne(0)
        )

    def _lacks(self, old: Value, truth: bool | None) -> Value:
        value = self.value(old)
        if truth is None:
            return value.to(value.dtype.arithmetic).ne(value.dtype.lowest)
        return ~value if truth else value
