"""The interpreter that defines what a kernel means.

It runs one statement at a time for a whole box of iterations, which gives the same result as any
other order because a valid kernel has no data races.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import (
    Attend,
    Attention,
    Check,
    Contraction,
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
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Value,
)
from polyfuse.core.reference import accesses, reductions
from polyfuse.core.reference.arithmetic import carrier, constant, evaluate
from polyfuse.core.reference.boxes import Box, pieces

POINTS_IN_A_BOX = 1 << 18
ROWS_IN_A_CONTRACTION = 1 << 20
POINTS_IN_ATTENTION = 1 << 24


@dataclass(frozen=True)
class Fault:
    """A check that failed, and a value that failed it."""

    check: Check
    value: int


def run_kernel(
    kernel: Kernel,
    tensors: Mapping[Buffer, Tensor],
    numbers: Mapping[str, Any] | None = None,
    *,
    wide: bool = False,
) -> list[Fault]:
    """Run a kernel, flat or not, in place on `tensors`, and give the checks that failed.

    `tensors` has the memory of each buffer's root: only where a tensor starts matters, not its
    shape. `numbers` has each size and argument by name. With `wide`, f32 values are computed in
    float64, and rounded only when stored or cast. An access out of range raises `WildAccess`.
    """
    if not kernel.buffers and not any(isinstance(s, Check) for s in kernel.statements()):
        return []
    elements = {b: accesses.elements_of(b, tensors[b.root]) for b in kernel.buffers}
    device = next((x.device for x in elements.values()), torch.device("cpu"))
    run = _Run(elements, frozenset(kernel.writes), numbers or {}, device, wide)
    with torch.autocast(device.type, enabled=False):
        for nest in kernel.nests:
            longest = max([math.prod(run.extents(stage)) for stage in nest.stages] + [1])
            for rows in pieces(run.extents(nest), _rows_in_a_box(nest, longest)):
                _Frame(run, dict(zip(nest.axes, rows, strict=True))).execute(nest)
    return list(run.faults.values())


def _rows_in_a_box(nest: Loop, longest: int) -> int:
    """A contraction never holds all of its terms, and a row of attention shares its scores."""
    if not nest.stages or not all(map(_is_dense_node, nest.stages)):
        return max(POINTS_IN_A_BOX // longest, 1)
    if any(isinstance(stage, Attention) for stage in nest.stages):
        return max(POINTS_IN_ATTENTION // longest, 1)
    return ROWS_IN_A_CONTRACTION


def _is_dense_node(stage: Loop) -> bool:
    """Whether `einsum` can take its sums. Any other node is run by its definition."""
    dots = [statement for statement in stage.body if isinstance(statement, Dot)]
    is_dense = all(dot.bounds is None and dot.left.dtype.is_float for dot in dots)
    return is_dense and isinstance(stage, (Contraction, Attention))


@dataclass
class _Run:
    """What lasts for a whole launch."""

    elements: dict[Buffer, Tensor]
    written: frozenset[Buffer]
    numbers: Mapping[str, Any]
    device: torch.device
    wide: bool
    faults: dict[Check, Fault] = field(default_factory=dict)

    def extents(self, loop: Loop) -> list[int]:
        return [axis.extent.evaluate(self.numbers) for axis in loop.axes]


class _Frame:
    """The values of one box of rows, or of one box of a stage within those rows."""

    def __init__(self, run: _Run, ranges: dict[Axis, range], rows: _Frame | None = None) -> None:
        self.run, self.rows = run, rows or self
        self.box = Box(ranges, run.numbers, run.device)
        self.values: dict[Value, Tensor] = {}
        self.locals: dict[Buffer, Tensor] = {}
        # The running total of each reduction or scan of this stage, with an element for each row.
        self.totals: dict[Reduce | Scan, reductions.State] = {}
        if rows is not None:
            found = rows.box.atoms.items()
            self.box.atoms = {k: self._widened(x) for k, x in found if isinstance(k, Indirect)}

    def execute(self, loop: Loop) -> None:
        last_use = {x: s for s in loop.body for x in operands(s)} if not loop.stages else {}
        for statement in loop.body:
            self._execute(statement)
            for operand in operands(statement):
                if last_use.get(operand) is statement:
                    self.values.pop(operand, None)

    def _execute(self, statement: Statement) -> None:
        box, args = self.box, [self._value(operand) for operand in operands(statement)]
        match statement:
            case Op():
                self.values[statement] = evaluate(statement, args, self.run.wide)
            case Load():
                self.values[statement] = self._load(statement, *args)
            case Store():
                self._store(statement, *args)
            case IndexValue():
                self.values[statement] = box.tensor(statement.index).to(statement.dtype.torch)
            case IndexTest():
                self.values[statement] = box.tensor(statement.index) >= 0
            case Indirect():
                last = statement.extent.evaluate(box.sizes) - 1
                box.atoms[statement] = args[0].long().clamp(0, max(last, 0))
            case Check():
                self._check(statement, *args)
            case Reduce() | Scan():
                self._reduce_or_scan(statement, args)
            case Loop():
                self._stage(statement)

    def _value(self, value: Value) -> Tensor:
        if (known := self.values.get(value)) is not None:
            return known
        if isinstance(value, (Const, Argument)):
            number = value.value if isinstance(value, Const) else self.run.numbers[value.name]
            return constant(number, value.dtype, self.run.wide, self.run.device)
        if self.rows is self:
            raise KeyError(value)
        return self._widened(self.rows._value(value))

    def _widened(self, of_rows: Tensor) -> Tensor:
        """A tensor over the rows, with a dimension added for each axis of this stage."""
        return of_rows.reshape(of_rows.shape + (1,) * (len(self.box.shape) - of_rows.dim()))

    def _load(self, load: Load, mask: Tensor | None = None) -> Tensor:
        if load.buffer.role is Role.LOCAL:
            value = self._local(load)
            return value if mask is None else torch.where(mask, value, value.new_zeros(()))
        value = accesses.load(self.run.elements[load.buffer], load, self.box, mask)
        may_change = load.buffer.root in self.run.written
        return value.to(carrier(load.dtype, self.run.wide), copy=may_change)

    def _store(self, store: Store, value: Tensor, mask: Tensor | None = None) -> None:
        if store.buffer.role is Role.LOCAL:
            kept = self._local(store)
            kept.copy_(value if mask is None else torch.where(mask, value, kept))
        else:
            accesses.store(self.run.elements[store.buffer], store, self.box, value, mask)

    def _local(self, access: Load | Store) -> Tensor:
        """This box's part of a local array. The IR keeps it to the iteration's own position."""
        buffer, rows = access.buffer, self.rows.box.shape
        if buffer not in self.rows.locals:
            dtype = carrier(buffer.dtype, self.run.wide)
            shape = (*rows, buffer.span.constant)
            self.rows.locals[buffer] = torch.zeros(shape, dtype=dtype, device=self.run.device)
        array, affine = self.rows.locals[buffer], self.box.affine(access.address)
        if affine is None or affine.bounds(self.box.shape)[1] >= array.shape[-1]:
            raise accesses.WildAccess(f"the local array {buffer} is accessed at {access.address}")
        strides = array.stride()[:-1] + affine.strides[len(rows) :]
        return array.as_strided(self.box.shape, strides, affine.first)

    def _check(self, check: Check, value: Tensor, mask: Tensor | None = None) -> None:
        value = value.long()
        failed = (value < self.box.tensor(check.low)) | (value >= self.box.tensor(check.limit))
        failed = failed if mask is None else failed & mask
        if check not in self.run.faults and failed.any():
            self.run.faults[check] = Fault(check, int(value.expand(failed.shape)[failed][0]))

    def _stage(self, stage: Loop) -> None:
        reductions = [statement for statement in stage.body if isinstance(statement, Reduce)]
        self.totals = {r: [self._value(x) for x in r.combiner.identity] for r in reductions}
        for spans in pieces(self.run.extents(stage), POINTS_IN_A_BOX):
            ranges = self.box.ranges | dict(zip(stage.axes, spans, strict=True))
            frame = _Frame(self.run, ranges, self)
            if _is_dense_node(stage):
                frame._node(stage)
            else:
                frame.execute(stage)
        for reduction in reductions:
            for result, total in zip(reduction.results, self.totals[reduction], strict=True):
                self.values[result] = total.squeeze(-1)

    def _node(self, node: Loop) -> None:
        """Run a node as its definition says, but without holding all of its terms at once."""
        totals, wide = self.rows.totals, self.run.wide
        sums = [statement for statement in node.body if isinstance(statement, (Dot, Attend))]
        effects = [s for s in node.statements() if isinstance(s, (Store, Check, Loop))]
        inner = [part for stage in node.stages for part in stage.body]
        needs = [x for s in sums for x in (s.parts[:2] if isinstance(s, Dot) else s.values)]
        needed = set(needed_for([*needs, *effects, *inner], node.statements()))
        for statement in node.body:
            if statement in needed:
                self._execute(statement)
        state: reductions.State
        for total in sums:
            if isinstance(total, Dot):
                dtype = carrier(total.results[0].dtype, wide)
                state = [self._contracted(*(self._value(x).to(dtype) for x in total.parts[:2]))]
            else:
                state = self._attended(*map(self._value, total.values[:2]))
            totals[total] = reductions.join(total.combiner, totals[total], state, wide)

    def _contracted(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of `a * b` over this stage, as a last dimension of 1."""
        every, rank = list(range(len(self.box.shape))), len(self.rows.box.shape)
        a, b = self._widened(a), self._widened(b)
        a = a.expand(*a.shape[:rank], *self.box.shape[rank:])
        return torch.einsum(a, every, b, every, every[:rank])[..., None]

    def _attended(self, value: Tensor, score: Tensor) -> reductions.State:
        score = self._widened(score)
        score = score.expand(*score.shape[:-1], self.box.shape[-1])
        top = score.amax(-1, keepdim=True)
        weights = torch.where(score == -math.inf, 0, (score - top).exp())
        total = weights.sum(-1, keepdim=True)
        mean = self._contracted(weights / torch.where(total == 0, 1, total), value)
        return [mean, torch.where(top.isinf(), top, top + total.log()), top, total]

    def _reduce_or_scan(self, statement: Reduce | Scan, args: list[Tensor]) -> None:
        combiner, totals, wide = statement.combiner, self.rows.totals, self.run.wide
        shape, rows = self.box.shape, self.rows.box.shape
        terms = [x.expand(shape).reshape(*rows, -1) for x in args[: len(statement.values)]]
        combine = reductions.reduce if isinstance(statement, Reduce) else reductions.scan
        state = combine(combiner, terms, wide)
        if statement in totals:
            state = reductions.join(combiner, totals[statement], state, wide)
        totals[statement] = [x[..., -1:] for x in state]
        if isinstance(statement, Scan):
            self.values.update(zip(statement.results, state, strict=True))
