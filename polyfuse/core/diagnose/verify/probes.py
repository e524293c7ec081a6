"""Instrumented variants of a kernel, which also store an intermediate value."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from polyfuse.core.bundles.cases import Case, Tensors, computable
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, product, ravel
from polyfuse.core.ir.kernel import (
    Dot,
    Kernel,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    needed_for,
    operands,
)
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.scalar import Argument, Load, Op, Value, const

Nesting = tuple[Loop, ...]

_MOST_SHOWN = 1 << 28


def values(case: Case, value: Value, run: Callable[[Case], Tensors]) -> Tensor:
    """What `value` is in each iteration of the loops around it, when `run` runs the kernel."""
    axes = [axis for loop in _definition(case.kernel, value)[0] for axis in loop.axes]
    extents = [axis.extent for axis in axes]
    probe = Buffer.dense("polyfuse_probe", value.dtype, [product(extents)])
    address = ravel(axes)
    shape = [extent.evaluate(case.numbers) for extent in extents]
    if case.length(probe) > _MOST_SHOWN:
        raise PolyfuseError(f"the value has the shape {shape}, too large to keep; --shrink first")
    kernel = _extended(case.kernel, value, [Store(probe, (address,), value, None, "set", address)])
    return run(replace(case, kernel=kernel))[probe].reshape(shape)


def named(case: Case, name: str) -> Iterator[tuple[Case, Value]]:
    """Each value that has this name in the kernel's text, with a case that holds that value."""
    lines = to_text(case.kernel).split("\n")
    header = next(n for n, line in enumerate(lines) if line.startswith("kernel "))
    for number in range(header + 1, len(lines)):
        found = re.match(r"( +)([\w, ]+) = (?!position\()", lines[number])
        if found and name in found[2].split(", "):
            # The parser forgets names, so a store of the value is put in to find it by.
            marked = list(lines)
            marked.insert(number + 1, f"{found[1]}polyfuse_mark[0] = {name}")
            marked.insert(header + 1, "  local polyfuse_mark: f32[1]")
            yield _unmarked(case, parse("\n".join(marked)).steps[0])


def collisions(case: Case, buffer: Buffer) -> Tensor:
    """Which elements of an output are stored by more than one iteration."""
    counts = Buffer("polyfuse_counts", DType.I32, buffer.shape, buffer.strides)

    def counting(statement: Statement) -> list[Statement]:
        if isinstance(statement, Store) and statement.buffer is buffer:
            count = replace(statement, buffer=counts, value=const(1, DType.I32), mode="add")
            return [statement, count]
        return [statement]

    kernel = replace(case.kernel, nests=tuple(edited(n, counting) for n in case.kernel.nests))
    zeros = torch.zeros(counts.span.evaluate(case.numbers), dtype=torch.int32, device=case.device)
    counted = replace(case, kernel=kernel, tensors={**case.tensors, counts: zeros})
    return counted.interpreted()[counts] > 1


def source_of_nan(case: Case) -> Statement | None:
    """The statement in which a NaN that the kernel stores first appears, if it stores one."""
    defined = {x for statement in case.kernel.statements() for x in _results(statement)}
    local_stores = {s.buffer: s for s in case.kernel.accesses if isinstance(s, Store)}

    def holds_nan(buffer: Buffer) -> bool:
        return buffer in case.tensors and bool(computable(case.tensors[buffer]).isnan().any())

    def holding_nan(statement: Statement) -> Statement | None:
        if isinstance(statement, Dot):  # It has far too many terms to look at each.
            sources = needed_for(statement.parts[:2], case.kernel.statements())
            return next((x for x in sources if isinstance(x, Load) and holds_nan(x.buffer)), None)
        if isinstance(statement, Load) and statement.buffer in case.kernel.locals:
            statement = local_stores[statement.buffer]
        for value in operands(statement):
            if value in defined and value.dtype.is_float:
                if _ever(case, value, lambda x: x.ne(x)):
                    return _definition(case.kernel, value)[1]
        return None

    for store in case.kernel.accesses:
        if isinstance(store, Store) and (found := holding_nan(store)) is not None:
            while (earlier := holding_nan(found)) is not None:
                found = earlier
            return found
    return None


def casts_out_of_range(case: Case) -> bool:
    """Whether a float that no integer of the type can hold is cast to one, which may give any."""

    def outside(dtype: DType, x: Value) -> Value:
        return ~((x > float(dtype.lowest - 1)) & (x < float(dtype.highest + 1)))

    return any(
        _ever(case, op.args[0], functools.partial(outside, op.dtype))
        for op in case.kernel.statements()
        if isinstance(op, Op) and op.op == "cast" and op.dtype.is_integer
        if op.args[0].dtype.is_float and not isinstance(op.args[0], Argument)
    )


def _ever(case: Case, value: Value, test: Callable[[Value], Value]) -> bool:
    """Whether the test of a float holds in any iteration, according to the reference."""
    flag = Buffer.dense("polyfuse_flag", DType.I32, [1])
    holds = test(value.to(value.dtype.arithmetic))
    store = Store(flag, (ZERO,), const(1, DType.I32), holds, "any", ZERO)
    kernel = _extended(case.kernel, value, [*_operations(holds, value), store])
    return bool(replace(case, kernel=kernel).interpreted()[flag] == 1)


def _operations(result: Value, start: Value) -> list[Statement]:
    """The operations that lead from `start` to `result`, each after its operands."""
    if result is start or not isinstance(result, Op):
        return []
    return [*dict.fromkeys(op for arg in result.args for op in _operations(arg, start)), result]


def _extended(kernel: Kernel, value: Value, statements: list[Statement]) -> Kernel:
    """The nest that defines a value, with statements added where the value is known."""
    around, _ = _definition(kernel, value)
    nest, loop = around[0], around[-1]
    longer = Loop(loop.axes, (*loop.body, *statements))
    changed = longer if loop is nest else edited(nest, lambda s: [longer if s is loop else s])
    return replace(kernel, nests=(changed,))


def nestings(kernel: Kernel) -> Iterator[Nesting]:
    """Each loop of a kernel, after those around it."""

    def within(around: Nesting) -> Iterator[Nesting]:
        yield around
        for stage in around[-1].stages:
            yield from within((*around, stage))

    for nest in kernel.nests:
        yield from within((nest,))


def edited(loop: Loop, change: Callable[[Statement], list[Statement]]) -> Loop:
    """The loop, with each statement at any depth replaced by those that `change` gives."""
    body = [new for old in loop.body for new in change(old)]
    return Loop(loop.axes, tuple(edited(s, change) if isinstance(s, Loop) else s for s in body))


def _unmarked(case: Case, marked: object) -> tuple[Case, Value]:
    assert isinstance(marked, Kernel)
    (mark,) = (s for s in marked.accesses if s.buffer.name == "polyfuse_mark")
    assert isinstance(mark, Store)
    nests = tuple(edited(nest, lambda s: [] if s is mark else [s]) for nest in marked.nests)
    kernel = replace(marked, nests=nests)
    pairs = zip(kernel.buffers, case.kernel.buffers, strict=True)
    tensors = {new: case.tensors[old] for new, old in pairs if old in case.tensors}
    return replace(case, kernel=kernel, tensors=tensors), mark.value


def _results(statement: Statement) -> tuple[Value, ...]:
    if isinstance(statement, (Reduce, Scan)):
        return statement.results
    return (statement,) if isinstance(statement, Value) else ()


def _definition(kernel: Kernel, value: Value) -> tuple[Nesting, Statement]:
    """The loops in which the value exists, and the statement that makes it."""
    return next(
        (around[:-1] if isinstance(statement, Reduce) else around, statement)
        for around in nestings(kernel)
        for statement in around[-1].body
        if any(result is value for result in _results(statement))
    )
