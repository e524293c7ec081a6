"""The tolerance of a kernel's outputs against the reference's, by the IR's rules.

Most operations are exactly rounded, so many outputs have one right value, to the bit.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Kernel, Reduce, Scan, Store, dependencies
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value

_REFERENCE_ULPS = 2
_NEVER_ROUND = ("min", "max", "select", "neg", "abs")


def output_tolerances(kernel: Kernel) -> dict[Buffer, float]:
    """The relative error allowed in each output; infinite if no such bound holds, as for a sum."""
    of_buffer: dict[Buffer, float] = defaultdict(float)
    of_value: dict[Value | Indirect, float] = defaultdict(float)
    for statement in kernel.statements():
        given = [of_value[x] for x in dependencies(statement)]
        unbounded = math.inf if any(given) else 0.0
        match statement:
            case Op():
                of_value[statement] = _of_operation(statement, given)
            case Indirect():
                of_value[statement] = unbounded
            case Load():
                of_value[statement] = unbounded or of_buffer[statement.buffer]
            case Reduce() | Scan():
                rounds = any(map(_rounds, statement.combiner.body))
                of_value.update(dict.fromkeys(statement.results, math.inf if rounds else unbounded))
            case Store(buffer=buffer):
                rounds = statement.mode in ("add", "mul") and buffer.dtype.is_float
                own = math.inf if rounds or any(given[1:]) else given[0]
                of_buffer[buffer] = max(of_buffer[buffer], own)
    return {buffer: of_buffer[buffer] for buffer in kernel.buffers if buffer in kernel.writes}


def may_pick_either_zero(kernel: Kernel) -> bool:
    """Whether it takes the `min` or `max` of floats, which is either of -0 and +0."""
    for statement in kernel.statements():
        if isinstance(statement, Store) and statement.mode in ("min", "max"):
            return True
        parts = statement.combiner.body if isinstance(statement, (Reduce, Scan)) else (statement,)
        if any(isinstance(x, Op) and x.op in ("min", "max") and x.dtype.is_float for x in parts):
            return True
    return False


def _of_operation(op: Op, given: list[float]) -> float:
    unit = torch.finfo(op.dtype.torch).eps if op.dtype.is_float else math.inf
    if not any(given):
        ulps = OPERATIONS[op.op].ulps
        return (ulps + _REFERENCE_ULPS) * unit if ulps else 0.0
    if op.op in ("neg", "abs") or (op.op == "select" and not given[0]):
        return max(given)
    if op.op in ("mul", "div") or (op.op == "add" and all(map(_is_positive, op.args))):
        return sum(given) + unit
    return math.inf


def _rounds(op: Op) -> bool:
    return op.dtype.is_float and op.op not in _NEVER_ROUND


def _is_positive(value: Value) -> bool:
    if isinstance(value, Const):
        return value.value > 0
    return isinstance(value, Op) and value.op == "exp"
