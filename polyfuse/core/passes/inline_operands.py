"""Compute a matmul's weights inside it, where the target takes an operand with a body.

Weights that are unpacked, scaled, cast or gathered are then never written out. That holds for any
pointwise work on the program's inputs, so no format is known here by name. The tokens that are
gathered for a layer of experts are read in place too.
"""

from __future__ import annotations

from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.kernel import Kernel, loaded
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Load, Op
from polyfuse.core.passes.analysis.dataflow import Usage, with_role
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import Inliner, Producer, measure, pointwise_result
from polyfuse.core.passes.fusion.nans import with_nans_last
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul

# What is this much smaller than the weights, such as their scales, may be computed beforehand.
_SMALL_SHARE = 1 / 12


def inline_operands(program: Program, context: Context) -> Program:
    usage, target = Usage(program), context.target
    steps: list[Step] = []
    results: list[Buffer] = []
    for position, step in enumerate(program.steps):
        for choose in _weights, _gathered_rows:
            kernel = step.definition if isinstance(step, Call) else step
            if kernel is None or len(kernel.nests) != 1 or not (matmul := Matmul.of(*kernel.nests)):
                break
            operand, inlined = choose(program, usage, matmul, position)
            if operand is None or operand.buffer not in inlined:
                continue
            nest = rewrite(matmul.nest, Inliner, inlined, {}, None, [operand])
            kernel = replace(kernel, nests=(with_nans_last(nest),))
            if target.generates(kernel) and target.route(kernel) is Route.GENERATE:
                results += [root for root in step.writes if root.role is Role.RESULT]
                step = kernel
        steps.append(step)
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)


_Choice = tuple[Load | None, dict[Buffer, Producer]]


def _weights(program: Program, usage: Usage, matmul: Matmul, position: int) -> _Choice:
    _, rows, columns, _ = matmul.extents
    weights = loaded(matmul.left if rows.hint > columns.hint else matmul.right)
    return weights, {} if weights is None else _body(program, usage, weights.buffer, position)


def _gathered_rows(program: Program, usage: Usage, matmul: Matmul, position: int) -> _Choice:
    """The rows of a grouped matmul, if they are only a copy in the order of their groups."""
    if matmul.group is None or (rows := loaded(matmul.left)) is None:
        return None, {}
    made_at = next(iter(usage.writes[rows.buffer.root]), position)
    step = program.steps[made_at]
    if not isinstance(step, Kernel) or pointwise_result(step, usage) is not rows.buffer:
        return None, {}
    producer = measure(step.nests[0], made_at, {}, usage)
    computes = any(
        isinstance(s, Op) and s.dtype.is_float and s.op != "select" for s in step.statements()
    )
    if computes or rows.buffer in program.returned or producer.valid_until <= position:
        return None, {}
    return rows, {rows.buffer: producer}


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
