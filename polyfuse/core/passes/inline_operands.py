"""Compute a matmul's weights inside it, where the target takes an operand with a body.

Weights that are unpacked, scaled, cast or gathered are then never written out. That holds for any
pointwise work on the program's inputs, so no format is known here by name. The tokens that are
gathered for a layer of experts are read in place too, and so are attention's paged and quantised
caches.
"""

from __future__ import annotations

from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.index import matched, recombine
from polyfuse.core.ir.kernel import Kernel, Loop, Store, loaded
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Load, Op
from polyfuse.core.passes.analysis.dataflow import Usage, with_role
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.inlining import Inliner, Producer, measure, pointwise_result
from polyfuse.core.passes.fusion.nans import with_nans_last
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul

# What is this much smaller than the weights, such as their scales, may be computed beforehand.
_SMALL_SHARE = 1 / 12
_FEW_QUERIES = 64


def inline_operands(program: Program, context: Context) -> Program:
    usage, target = Usage(program), context.target
    steps: list[Step] = []
    results: list[Buffer] = []
    for position, step in enumerate(program.steps):
        for choose in _weights, _gathered_rows, _attended:
            kernel = step.definition if isinstance(step, Call) else step
            if kernel is None or len(kernel.nests) != 1 or not kernel.nodes:
                break
            operands, inlined = choose(program, usage, kernel.nests[0], position)
            if not any(operand.buffer in inlined for operand in operands):
                continue
            nest = rewrite(kernel.nests[0], Inliner, inlined, {}, None, operands)
            kernel = replace(kernel, nests=(with_nans_last(nest),))
            if target.generates(kernel) and target.route(kernel) is Route.GENERATE:
                results += [root for root in step.writes if root.role is Role.RESULT]
                step = kernel
        steps.append(step)
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)


_Choice = tuple[list[Load], dict[Buffer, Producer]]


def _weights(program: Program, usage: Usage, nest: Loop, position: int) -> _Choice:
    if (matmul := Matmul.of(nest)) is None:
        return [], {}
    _, rows, columns, _ = matmul.extents
    weights = loaded(matmul.left if rows.hint > columns.hint else matmul.right)
    if weights is None or len(usage.touches[weights.buffer.root]) != 2:
        return [], {}
    return [weights], _body(program, usage, weights.buffer, position, from_inputs=True)


def _gathered_rows(program: Program, usage: Usage, nest: Loop, position: int) -> _Choice:
    """The rows of a grouped matmul, if they are only a copy in the order of their groups."""
    matmul = Matmul.of(nest)
    if matmul is None or matmul.group is None or (rows := loaded(matmul.left)) is None:
        return [], {}
    producer = _producer(program, usage, rows.buffer, position)
    if producer is None or any(
        isinstance(s, Op) and s.dtype.is_float and s.op != "select" for s in producer.nest.body
    ):
        return [], {}
    return [rows], {rows.buffer: producer}


def _attended(program: Program, usage: Usage, nest: Loop, position: int) -> _Choice:
    """Operands that are only copies; and any keys and values that so few queries read just once."""
    if (attention := BlockAttention.of(nest)) is None:
        return [], {}
    operands = [x for x in attention.operands if isinstance(x, Load)]
    inlined: dict[Buffer, Producer] = {}
    is_decoding = attention.queries.interval[1] <= _FEW_QUERIES <= attention.key.extent.hint
    for operand in operands:
        if is_decoding and attention.key in operand.address.symbols:
            inlined |= _body(program, usage, operand.buffer, position, from_inputs=False)
        elif (producer := _producer(program, usage, operand.buffer, position)) is not None:
            if _copies_runs(producer.nest, operand, attention):
                inlined[operand.buffer] = producer
    return operands, inlined


def _copies_runs(copy: Loop, operand: Load, attention: BlockAttention) -> bool:
    """Whether the operand can be read where it is copied from, as evenly spaced runs of memory."""
    match copy.body:
        case [Load(mask=None) as source, Store() as store]:
            address = recombine(source.address.substitute(matched(store.index, operand.index)))
            along = {attention.column, *(product.depth for product in attention.products)}
            strides = {x: address.stride(x) for x in (*along, attention.query, attention.key) if x}
            return None not in strides.values() and any(strides[x] == 1 for x in along if x)
    return False


def _producer(program: Program, usage: Usage, buffer: Buffer, used_at: int) -> Producer | None:
    """The pointwise kernel that makes a buffer, if it could as well run where that is used."""
    made_at = next(iter(usage.writes[buffer.root]), used_at)
    step = program.steps[made_at]
    if not isinstance(step, Kernel) or pointwise_result(step, usage) is not buffer:
        return None
    producer = measure(step.nests[0], made_at, {}, usage)
    return None if buffer in program.returned or producer.valid_until <= used_at else producer


def _body(
    program: Program, usage: Usage, operand: Buffer, used_at: int, from_inputs: bool
) -> dict[Buffer, Producer]:
    """The pointwise kernels that lead to an operand, which `from_inputs` must do all the way."""
    chain: dict[int, Kernel] = {}
    waiting = [] if operand.root in program.returned else [operand]
    while waiting:
        buffer = waiting.pop()
        if buffer.role is Role.INPUT or buffer.numel.hint <= _SMALL_SHARE * operand.numel.hint:
            continue
        position = next(iter(usage.writes[buffer.root]), used_at)
        step = program.steps[position]
        if not isinstance(step, Kernel) or pointwise_result(step, usage) is not buffer:
            if from_inputs:
                return {}  # Whatever makes it can take on the pointwise work instead.
        elif position not in chain and (from_inputs or buffer not in program.returned):
            chain[position] = step
            waiting += [x.buffer for x in step.accesses if isinstance(x, Load)]
    inlined: dict[Buffer, Producer] = {}
    for position, kernel in sorted(chain.items()):
        producer = measure(kernel.nests[0], position, inlined, usage)
        if producer.is_too_large or producer.valid_until <= used_at:
            return {}
        inlined[kernel.writes[0]] = producer
    return inlined
