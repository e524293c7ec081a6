"""Compute a pointwise result where it is used, when that costs no more than storing it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import Attention, Kernel
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Indirect, Load
from polyfuse.core.passes.analysis.dataflow import Usage
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import Inliner, Producer, measure, pointwise_result

# Up to this many evaluations of each element count as one.
_ONCE = 1.25
# The most work worth recomputing, in additions: for a tensor, and for a single number.
_CHEAP, _CHEAP_SCALAR = 6, 80
# Recomputing may read this much more than reading the stored result would.
_EXTRA_READS = 1.5
# Attention computes a bias for each score if that costs up to this much, or if it is so large.
_CHEAP_BIAS, _LARGE_BIAS_BYTES = 16, 32 << 20
_PASSES_OF_A_GRADIENT = 4
_LONG_ROW = 128


def inline_producers(program: Program, context: Context) -> Program:
    usage = Usage(program)
    evaluations = _evaluations(program)
    biases = _of_each_score(program)
    pinned = usage.viewed | usage.called | program.returned
    inlined: dict[Buffer, Producer] = {}
    steps: list[Step] = []
    for position, step in enumerate(program.steps):
        if isinstance(step, Kernel):
            buffer = pointwise_result(step, usage)
            if buffer is not None:
                producer = measure(step.nests[0], position, inlined, usage)
                needed = buffer in pinned
                in_time = usage.touches[buffer][-1] < producer.valid_until
                is_bias = buffer in biases and not needed
                is_bias = is_bias and _saves_a_square(producer, buffer, evaluations[buffer])
                pays = is_bias or _pays(producer, buffer, evaluations[buffer], needed)
                if in_time and pays and not _picks_for_a_sum(step, program, usage):
                    inlined[buffer] = producer
                    if not needed:
                        continue
            if any(isinstance(a, Load) and a.buffer in inlined for a in step.accesses):
                nests = [rewrite(nest, Inliner, inlined, {}) for nest in step.nests]
                step = replace(step, nests=tuple(nests))
        steps.append(step)
    return program.with_steps(steps)


def _picks_for_a_sum(kernel: Kernel, program: Program, usage: Usage) -> bool:
    """Whether it gathers an element of each long row of a temporary, for a sum over the rows.

    On its own it can join the kernel that walks those rows, which may then write over them.
    """
    (nest,), user = kernel.nests, program.steps[usage.touches[kernel.writes[0]][-1]]
    if not isinstance(user, Kernel) or user.nests[0].axes or not user.nests[0].stages:
        return False
    return any(
        x.buffer.role is Role.TEMPORARY
        and x.buffer.numel.hint >= _LONG_ROW * nest.extent.hint
        and any(isinstance(symbol, Indirect) for symbol in x.address.symbols)
        and any(type(symbol) is Axis for symbol in x.address.symbols)
        for x in nest.accesses
    )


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


def _of_each_score(program: Program) -> set[Buffer]:
    """The masks and biases that attention loads."""
    nodes = (node for step in program.steps if isinstance(step, Kernel) for node in step.nodes)
    stages = (node for node in nodes if isinstance(node, Attention))
    return {x.buffer for stage in stages for x in stage.body if isinstance(x, Load)}


def _saves_a_square(producer: Producer, bias: Buffer, evaluations: int) -> bool:
    """Whether attention should compute a mask or a bias that is made from much less."""
    size = bias.numel.hint * bias.dtype.itemsize
    is_cheap = bias.dtype.is_bool or producer.cost <= _CHEAP_BIAS or size >= _LARGE_BIAS_BYTES
    is_cheap = is_cheap or evaluations <= _PASSES_OF_A_GRADIENT * bias.numel.hint
    return is_cheap and 4 * sum(producer.reads.values()) <= size and not producer.is_too_large


def _pays(producer: Producer, buffer: Buffer, evaluations: int, stored_anyway: bool) -> bool:
    if producer.is_too_large:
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
