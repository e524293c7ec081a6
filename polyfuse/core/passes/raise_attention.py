"""Raise a matmul, any pointwise score, a softmax and a second matmul into an attention node.

The second matmul's left operand is written out in terms of the kernels that made it. If that has
the form exp(x - max x) / sum exp(x - max x), and x comes from a matmul, it is attention.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, Index, matched, recombine
from polyfuse.core.ir.kernel import (
    Contraction,
    Dot,
    Kernel,
    Loop,
    Reduce,
    Store,
    loaded,
    needed_for,
)
from polyfuse.core.ir.nodes import direct_loads
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value, load, select
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.prove_bounds import unproved_dimensions
from polyfuse.core.target.interface import Route

F32 = DType.F32
Point = tuple[Index, ...]
_MOST_STEPS = 48


@dataclass(frozen=True)
class _Matmul:
    """A step that stores `left @ right`, or a pointwise function of that, to all of a buffer."""

    nest: Loop
    stage: Contraction
    left: Load
    right: Load
    store: Store


def raise_attention(program: Program, context: Context) -> Program:
    matmuls = {at: found for at, step in enumerate(program.steps) if (found := _as_matmul(step))}
    if len(matmuls) < 2:
        return program
    usage, steps = Usage(program), dict(enumerate(program.steps))
    for position in matmuls:
        if position not in steps:
            continue
        search = _Search(program, usage, matmuls, position)
        kernel = search.attention()
        if kernel is None or context.target.route(kernel) is not Route.GENERATE:
            continue
        if all(steps.get(at) is program.steps[at] for at in search.chain):
            steps[position] = kernel
            for at in search.chain:
                del steps[at]
    return program.with_steps(list(steps.values()))


def _as_matmul(step: Step) -> _Matmul | None:
    kernel = step.definition if isinstance(step, Call) else step
    if kernel is None or not kernel.nodes or (store := defining_store(kernel)) is None:
        return None
    (nest,) = kernel.nests
    match nest.stages:
        case (
            Contraction(
                axes=(_,), dots=(Dot(left=Load() as a, right=Load() as b, bounds=None),)
            ) as stage,
        ):
            gathers = any(isinstance(s, Indirect) for x in (a, b) for s in x.address.symbols)
            is_plain = a.mask is None and b.mask is None and a.dtype.arithmetic is F32
            if (
                is_plain
                and not gathers
                and store is nest.body[-1]
                and store.buffer.role is Role.TEMPORARY
            ):
                return _Matmul(nest, stage, a, b, store)
    return None


def _in_root(buffer: Buffer, index: Point) -> Point | None:
    """The same element as an index of the buffer's root."""
    root = buffer.root
    if buffer is root:
        return index
    if not root.is_dense or root.dtype is not buffer.dtype:
        return None
    address = buffer.address(index)
    pairs = zip(root.strides, root.shape, strict=True)
    return tuple([ZERO if n == 1 else recombine(address // step % n) for step, n in pairs])


class _Expander(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        element: Callable[[Buffer, Point], Value | None],
    ) -> None:
        super().__init__(builder, symbols)
        self.element = element

    def load(self, old: Load, index: Point, mask: Value | None) -> Value:
        value = self.element(old.buffer, index) if mask is None else None
        return super().load(old, index, mask) if value is None else value


class _Search:
    """Looks back from one matmul. `chain` are the steps between the scores and that matmul."""

    def __init__(
        self, program: Program, usage: Usage, matmuls: Mapping[int, _Matmul], position: int
    ) -> None:
        self.program, self.usage, self.matmuls, self.position = program, usage, matmuls, position
        self.second = matmuls[position]
        self.keys = self.second.stage.extent
        self.chain: set[int] = set()
        self._first: int | None = None
        self._scored: dict[int, bool] = {}
        self._values: dict[tuple[Buffer, Point], Value | None] = {}
        self._reductions: dict[Value, tuple[str | None, Value]] = {}

    def attention(self) -> Kernel | None:
        nest, stage, weights = self.second.nest, self.second.stage, self.second.left
        # With no keys, the result is 0 and not 0 / 0.
        if self.keys.interval[0] < 1 or not self._is_scored(weights.buffer, 0):
            return None
        self.builder = builder = NestBuilder([axis.extent for axis in nest.axes], weights.origin)
        copier = Copier(builder, dict(zip(nest.axes, builder.at, strict=True)))
        copier.copy(nest.body[: nest.body.index(stage)])
        with builder.stage([self.keys]) as (self.key,):
            copier.symbols[stage.axes[0]] = self.key
            weight = self._element(weights.buffer, tuple(map(copier.index, weights.index)))
            softmax = None if weight is None else self._softmax(builder.place(weight))
            if softmax is None or self._first is None:
                return None
            score, is_safe = softmax
            copier.copy(needed_for([self.second.right], stage.body))
            mean, _, top, _ = builder.attend(score, copier.value(self.second.right))
        total = mean if is_safe else select(top.eq(F32.lowest), math.nan, mean)
        copier.values[stage.dots[0].results[0]] = builder.place(total)
        copier.copy(nest.body[nest.body.index(stage) + 1 :])
        kernel = Kernel(f"{self.second.store.buffer.name}__attention", (builder.finish(),))
        return kernel if self._may_replace_chain(kernel) else None

    def _writer(self, buffer: Buffer) -> int | None:
        writes = self.usage.writes.get(buffer.root, [])
        return writes[0] if buffer.role is Role.TEMPORARY and len(writes) == 1 else None

    def _is_scored(self, buffer: Buffer, depth: int) -> bool:
        """Whether the buffer comes from a matmul of the weights' size, by simple kernels alone."""
        at = self._writer(buffer)
        if at is None or depth > _MOST_STEPS:
            return False
        if at not in self._scored:
            step, scores = self.program.steps[at], self.second.left.buffer.numel
            if at in self.matmuls:
                self._scored[at] = self.matmuls[at].store.buffer.numel == scores
            elif isinstance(step, Kernel) and _is_simple(step):
                points = step.nests[0].extent.hint
                large = points * max([s.extent.hint for s in step.nests[0].stages] + [1])
                rows = scores.hint // max(self.keys.hint, 1)
                sources = step.reads if large in (scores.hint, rows) else ()
                scored = [root for root in sources if self._is_scored(root, depth + 1)]
                self._scored[at] = bool(scored)
            else:
                self._scored[at] = False
        return self._scored[at]

    def _element(self, buffer: Buffer, index: Point) -> Value | None:
        """The element as an expression of the first matmul; None if it is to be loaded as it is."""
        at = self._writer(buffer)
        if at is None or not self._scored.get(at) or (place := _in_root(buffer, index)) is None:
            return None
        if (buffer.root, place) not in self._values:
            self.chain.add(at)
            made = self._score(at, place) if at in self.matmuls else self._computed(at, place)
            self._values[buffer.root, place] = made
        return self._values[buffer.root, place]

    def _score(self, at: int, place: Point) -> Value | None:
        if self._first is not None:
            return None
        self._first, first = at, self.matmuls[at]
        body, (dot,) = first.nest.body, first.stage.dots
        copier = Copier(self.builder, matched(first.store.index, place))
        copier.copy(body[: body.index(first.stage)])
        with self.builder.stage([first.stage.extent]) as (depth,):
            copier.symbols[first.stage.axes[0]] = depth
            left, right = (
                self._narrowed(x.buffer, tuple(map(copier.index, x.index)))
                for x in (first.left, first.right)
            )
            if left.dtype is not right.dtype:
                left, right = left.to(F32), right.to(F32)
            copier.values[dot.results[0]] = self.builder.dot(left, right)
        copier.copy(body[body.index(first.stage) + 1 : -1])
        return copier.value(first.store.value)

    def _narrowed(self, buffer: Buffer, index: Point) -> Value:
        """Load an operand; if it is wider than the values, from before it was widened."""
        at, place = self._writer(buffer), _in_root(buffer, index)
        step = None if at is None else self.program.steps[at]
        if buffer.dtype is not self.second.right.dtype and isinstance(step, Kernel):
            store = step.accesses[-1]
            if place is not None and isinstance(store, Store) and _is_simple(step):
                if (source := loaded(store.value)) is not None and source.mask is None:
                    places = matched(store.index, place)
                    if not any(isinstance(s, Indirect) for s in source.address.symbols):
                        moved = tuple([recombine(i.substitute(places)) for i in source.index])
                        return self._narrowed(source.buffer, moved)
        return load(buffer, index)

    def _computed(self, at: int, place: Point) -> Value | None:
        step = self.program.steps[at]
        assert isinstance(step, Kernel)
        nest = step.nests[0]
        *body, store = nest.body
        assert isinstance(store, Store)
        places = matched(store.index, place)
        expander = _Expander(self.builder, places, self._element)
        if not nest.stages:
            expander.copy(body)
            return expander.value(store.value)
        # A row's reduction stays a load, and its term at this key is noted for the comparison.
        stage = nest.stages[0]
        (reduction,) = (statement for statement in stage.body if isinstance(statement, Reduce))
        if stage.extent != self.keys or any(self.key.atom in index.symbols for index in place):
            return None
        expander.symbols[stage.axes[0]] = self.key
        expander.copy(needed_for(reduction.values, [*body[: body.index(stage)], *stage.body]))
        result = self.builder.place(load(store.buffer, place))
        if store.value is reduction.results[0]:
            self._reductions[result] = reduction.combiner.op, expander.value(reduction.values[0])
        return result

    def _softmax(self, weight: Value) -> tuple[Value, bool] | None:
        """The score, and whether a row with nothing but -inf gives zeros."""
        while isinstance(weight, Op) and weight.op == "cast" and weight.args[0].dtype.is_float:
            if weight.dtype not in (F32, self.second.left.dtype):
                return None
            weight = weight.args[0]
        tested = None
        match weight:
            case Op("select", (Op("eq", (top, Const(F32.lowest))), Const(0), rest)):
                tested, weight = top, rest
        match weight:
            case Op("mul", (power, Op("div", (Const(1), total)))) | Op("div", (power, total)):
                match power:
                    case Op("exp", (Op("sub", (score, top)),)) if power.dtype is F32:
                        reductions = self._reductions.get(top), self._reductions.get(total)
                        if reductions == (("max", score), ("add", power)) and tested in (None, top):
                            return score, tested is not None
        return None

    def _may_replace_chain(self, kernel: Kernel) -> bool:
        operands = direct_loads(kernel.nests[0])
        if kernel.checks or not kernel.nodes or any(map(unproved_dimensions, operands)):
            return False
        users = {*self.chain, self.position}
        made = {root for at in self.chain for root in self.program.steps[at].writes}
        return (
            made.isdisjoint(self.program.returned | set(kernel.reads))
            and all(users.issuperset(self.usage.touches[root]) for root in made)
            # The chain's loads now happen later, so nothing may have changed what they read.
            and not any(
                self.usage.touches[root][0] < at < self.position
                and any(
                    root in self.program.steps[use].reads
                    for use in self.usage.touches[root]
                    if use < at
                )
                for root in kernel.reads
                for at in self.usage.writes[root]
            )
        )


def _is_simple(kernel: Kernel) -> bool:
    """Whether it defines each element of one buffer, by at most one reduction of one value."""
    nest, store = kernel.nests[0], defining_store(kernel)
    if store is None or store is not nest.body[-1]:
        return False
    reductions = [s for s in nest.statements() if isinstance(s, Reduce)]
    return (
        len(nest.stages) == len(reductions) <= 1
        and all(s.kind == "reduce" and len(s.axes) == 1 and type(s) is Loop for s in nest.stages)
        and all(len(reduction.values) == 1 for reduction in reductions)
    )
