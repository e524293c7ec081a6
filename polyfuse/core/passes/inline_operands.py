"""Compute a matmul's weights inside it, where the target takes an operand with a body.

Weights that are unpacked, scaled, cast or gathered are then never written out. That holds for any
pointwise work on the program's inputs, so no format is known here by name.
"""

from __future__ import annotations

from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.kernel import Kernel, loaded
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Load
from polyfuse.core.passes.analysis.dataflow import Usage, with_role
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import Inliner, Producer, measure, pointwise_result
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul

# What is this much smaller than the weights, such as their scales, may be computed beforehand.
_SMALL_SHARE = 1 / 12


def inline_operands(program: Program, context: Context) -> Program:
    usage, target = Usage(program), context.target
    steps: list[Step] = []
    results: list[Buffer] = []
    for position, step in enumerate(program.steps):
        kernel = step.definition if isinstance(step, Call) else step
        if kernel is not None and (weights := _larger_operand(kernel)) is not None:
            inlined = _body(program, usage, weights.buffer, position)
            if weights.buffer in inlined:
                nest = rewrite(kernel.nests[0], Inliner, inlined, {}, None, [weights])
                kernel = replace(kernel, nests=(nest,))
                if target.generates(kernel) and target.route(kernel) is Route.GENERATE:
                    results += [root for root in step.writes if root.role is Role.RESULT]
                    step = kernel
        steps.append(step)
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)


def _larger_operand(kernel: Kernel) -> Load | None:
    if len(kernel.nests) != 1 or (matmul := Matmul.of(kernel.nests[0])) is None:
        return None
    _, rows, columns, _ = matmul.extents
    return loaded(matmul.left if rows.hint > columns.hint else matmul.right)


def _body(program: Program, usage: Usage, weights: Buffer, used_at: int) -> dict[Buffer, Producer]:
    """The pointwise kernels that lead from inputs to the weights, if those are only used here."""
    if len(usage.touches[weights.root]) != 2 or weights.root in program.returned:
        return {}
    chain: dict[int, Kernel] = {}
    waiting = [weights]
    while waiting:
        buffer = waiting.pop()
        if buffer.role is Role.INPUT or buffer.numel.hint <= _SMALL_SHARE * weights.numel.hint:
            continue
        position = next(iter(usage.writes[buffer.root]), used_at)
        step = program.steps[position]
        if not isinstance(step, Kernel) or pointwise_result(step, usage) is not buffer:
            return {}  # Whatever makes it can take on the pointwise work instead.
        if position not in chain:
            chain[position] = step
            waiting += [x.buffer for x in step.accesses if isinstance(x, Load)]
    inlined: dict[Buffer, Producer] = {}
    for position, kernel in sorted(chain.items()):
        producer = measure(kernel.nests[0], position, inlined, usage)
        if producer.is_too_large or producer.valid_until <= used_at:
            return {}
        inlined[kernel.writes[0]] = producer
    return inlined
