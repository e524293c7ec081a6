"""Writing attention's weights out in terms of the matmuls that their scores come from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from polyfuse.core.ir import combiners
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
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value, apply, load, select
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store

F32 = DType.F32
Point = tuple[Index, ...]
_MOST_STEPS = 64


@dataclass(frozen=True)
class PlainMatmul:
    """A step that stores `left @ right`, or a pointwise function of that, to all of a buffer."""

    nest: Loop
    stage: Contraction
    left: Load
    right: Load
    store: Store
    skips_zeros: bool  # Terms in which `left` is 0 are not needed.

    @staticmethod
    def of(step: Step) -> PlainMatmul | None:
        kernel = step.definition if isinstance(step, Call) else step
        if kernel is None or not kernel.nodes or (store := defining_store(kernel)) is None:
            return None
        (nest,) = kernel.nests
        if store is not nest.body[-1] or store.buffer.role is not Role.TEMPORARY:
            return None
        match nest.stages:
            case (
                Contraction(axes=(_,), dots=(Dot(left=Load() as a, right=Load() as b),)) as stage,
            ):
                dot = stage.dots[0]
                if (
                    _is_plain(a)
                    and _is_plain(b)
                    and a.dtype.arithmetic is F32
                    and dot.bounds is None
                ):
                    return PlainMatmul(nest, stage, a, b, store, _leaves_out_zeros(dot))
        return None


def _is_plain(x: Load) -> bool:
    return x.mask is None and not any(isinstance(s, Indirect) for s in x.address.symbols)


def _leaves_out_zeros(dot: Dot) -> bool:
    match dot.needed:
        case Op("ne", (tested, Const(0))):
            return loaded(tested) is dot.left
    return False


class Sources:
    """Finds the steps that lead from matmuls with `count` results to a buffer, by simple kernels.

    Those have as many iterations as there are scores, or as there are rows of `keys` scores. The
    statistics of rows are part of the way only if `through_rows`.
    """

    def __init__(
        self,
        program: Program,
        usage: Usage,
        matmuls: Mapping[int, PlainMatmul],
        count: Index,
        keys: Index,
        through_rows: bool,
    ) -> None:
        self.program, self.usage, self.matmuls = program, usage, matmuls
        self.count, self.keys, self._through_rows = count, keys, through_rows
        self.found: dict[int, bool] = {}

    def writer(self, buffer: Buffer) -> int | None:
        writes = self.usage.writes.get(buffer.root, [])
        return writes[0] if buffer.role is Role.TEMPORARY and len(writes) == 1 else None

    def is_scored(self, buffer: Buffer, depth: int = 0) -> bool:
        if (at := self.writer(buffer)) is None or depth > _MOST_STEPS:
            return False
        if at not in self.found:
            step = self.program.steps[at]
            if at in self.matmuls:
                self.found[at] = self.matmuls[at].store.buffer.numel.hint == self.count.hint
            else:
                reads = step.reads if isinstance(step, Kernel) and self._may_score(step) else ()
                self.found[at] = True in [self.is_scored(root, depth + 1) for root in reads]
        return self.found[at]

    def _may_score(self, kernel: Kernel) -> bool:
        nest, rows = kernel.nests[0], self.count.hint // max(self.keys.hint, 1)
        if not nest.stages:
            sizes = self.count.hint, *[rows] * self._through_rows
            return is_simple(kernel) and nest.extent.hint in sizes
        fits = self._through_rows and nest.extent.hint == rows
        return fits and (is_simple(kernel) or _online_softmax(kernel) is not None)

    @property
    def has_exponential(self) -> bool:
        steps = (self.program.steps[at] for at, is_scored in self.found.items() if is_scored)
        statements = (s for step in steps if isinstance(step, Kernel) for s in step.statements())
        return any(isinstance(s, Op) and s.op == "exp" for s in statements)


def is_simple(kernel: Kernel) -> bool:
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


def _online_softmax(kernel: Kernel) -> tuple[Store, Store] | None:
    """The stores of the maximum and the total, if it finds those of long rows in one pass."""
    nest = kernel.nests[0]
    match kernel.nests, nest.stages, [x for x in nest.accesses if isinstance(x, Store)]:
        case [_], [Loop([_], [*_, Reduce(combiner, (_, Const(1)), results)])], [top, total]:
            match total.value:
                case Op("add", (first, Op("sub", (second, third)))):
                    is_usual = (top.value, second, third, first) == (*results[:1] * 3, results[1])
                    if is_usual and combiner is combiners.online_softmax(F32):
                        return None if kernel.checks or top.index != total.index else (top, total)
    return None


def _is_cast_of(value: Value, source: Value) -> bool:
    is_half = isinstance(value, Op) and value.op == "cast" and value.dtype.is_half
    return source is (value.args[0] if isinstance(value, Op) and is_half else value)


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


@dataclass(frozen=True)
class Statistic:
    """The maximum or the sum, by `op`, of a term over a row, as it is stored at `place`."""

    op: str | None
    term: Value
    buffer: Buffer
    place: Point


class Scores:
    """Computes elements of scored buffers in an open stage over the keys, whose axis is `key`.

    A row's statistic stays a load. Unless `rounds`, scores are kept in f32 from step to step.
    """

    def __init__(self, sources: Sources, builder: NestBuilder, key: Index, rounds: bool) -> None:
        self._sources, self.builder, self._key, self.rounds = sources, builder, key, rounds
        self.chain: set[int] = set()  # the steps that have been written out
        self.elements: dict[tuple[Buffer, Point], Value | None] = {}
        self.statistics: dict[Value, Statistic] = {}
        self._scored: dict[Value, bool] = {}
        self._batch: Point | None = None

    def copier(self, symbols: Mapping[object, Index]) -> Copier:
        return _Expander(self, symbols)

    def is_scored(self, value: Value) -> bool:
        if value not in self._scored:
            self._scored[value] = isinstance(value, Op) and any(map(self.is_scored, value.args))
        return self._scored[value]

    def element(self, buffer: Buffer, index: Point) -> Value | None:
        """The element as an expression of the matmuls; None if it is to be loaded as it is."""
        at, place = self._sources.writer(buffer), _in_root(buffer, index)
        if at is None or not self._sources.found.get(at) or place is None:
            return None
        if (key := (buffer.root, place)) not in self.elements:
            step = self._sources.program.steps[at]
            if at in self._sources.matmuls:
                self.elements[key] = self._product(self._sources.matmuls[at], place)
            else:
                assert isinstance(step, Kernel)
                self.elements[key] = self._computed(step, *key)
            self.chain.update([at] * (self.elements[key] is not None))
        return self.elements[key]

    def _product(self, matmul: PlainMatmul, place: Point) -> Value | None:
        body, (dot,) = matmul.nest.body, matmul.stage.dots
        sides = zip(place[-2:], matmul.store.buffer.shape[-2:], strict=True)
        if (self._key, self._sources.keys) not in sides:
            return None
        if self._batch not in (None, place[:-2]):  # It is a bias's own matmul.
            return None
        self._batch = place[:-2]
        copier = self.copier(matched(matmul.store.index, place))
        copier.copy(body[: body.index(matmul.stage)])
        with self.builder.stage([matmul.stage.extent]) as (depth,):
            copier.symbols[matmul.stage.axes[0]] = depth
            given = [
                load(x.buffer, [*map(copier.index, x.index)]) for x in (matmul.left, matmul.right)
            ]
            narrow = [self.narrowed(x) for x in given]
            left, right = narrow if narrow[0].dtype is narrow[1].dtype else given
            total = self.builder.dot(left, right)
        copier.values[dot.results[0]], self._scored[total] = total, True
        copier.copy(body[body.index(matmul.stage) + 1 : -1])
        return copier.value(matmul.store.value)

    def narrowed(self, operand: Value) -> Value:
        """An f32 operand from before it was widened, if it has only been copied since."""
        source = operand
        while isinstance(source, Load) and source.dtype is F32:
            at, place = self._sources.writer(source.buffer), _in_root(source.buffer, source.index)
            step = None if at is None else self._sources.program.steps[at]
            if place is None or not isinstance(step, Kernel) or not is_simple(step):
                return operand
            store = step.accesses[-1]
            assert isinstance(store, Store)
            if (earlier := loaded(store.value)) is None or not _is_plain(earlier):
                return operand
            places = matched(store.index, place)
            source = load(earlier.buffer, [recombine(x.substitute(places)) for x in earlier.index])
        return source

    def _computed(self, kernel: Kernel, buffer: Buffer, place: Point) -> Value | None:
        nest = kernel.nests[0]
        (store,) = (x for x in nest.accesses if isinstance(x, Store) and x.buffer is buffer)
        expander = self.copier(matched(store.index, place))
        if not nest.stages:
            expander.copy(nest.body[:-1])
            return expander.value(store.value)
        (stage,) = nest.stages
        (reduction,) = (statement for statement in stage.body if isinstance(statement, Reduce))
        if stage.extent != self._sources.keys or any(self._key.atom in x.symbols for x in place):
            return None
        expander.symbols[stage.axes[0]] = self._key
        expander.copy(needed_for(reduction.values, nest.statements()))
        op, term = reduction.combiner.op, expander.value(reduction.values[0])
        if (pair := _online_softmax(kernel)) is not None:
            op = "max" if store is pair[0] else "add"
            if op == "add" and (top := self.element(pair[0].buffer, place)) is not None:
                term = self.builder.place(apply("exp", term - top))
        elif not _is_cast_of(store.value, reduction.results[0]):
            return None
        result = self.builder.place(load(buffer, place))
        self._scored[result] = True
        self.statistics[self.builder.place(result.to(F32))] = Statistic(op, term, buffer, place)
        return result

    def widened(self, value: Value) -> Value:
        """A half as an f32, without the rounding that made it.

        The rounding of a sum stays, since there a mask such as -10,000 swallows the score.
        """
        match value:
            case Op("cast", (wide,)) if wide.dtype is F32 and value.dtype.is_half:
                terms = wide.args if isinstance(wide, Op) and wide.op in ("add", "sub") else [wide]
                if all(map(self.is_scored, terms)):
                    return wide
            case Op("select", (condition, first, second)) if self.is_scored(value):
                return select(condition, self.widened(first), self.widened(second))
        return value.to(F32)


class _Expander(Copier):
    def __init__(self, scores: Scores, symbols: Mapping[object, Index]) -> None:
        super().__init__(scores.builder, symbols)
        self._scores = scores

    def load(self, old: Load, index: Point, mask: Value | None) -> Value:
        value = self._scores.element(old.buffer, index) if mask is None else None
        return super().load(old, index, mask) if value is None else value

    def op(self, old: Op, args: list[Value]) -> Value:
        widens = old.op == "cast" and old.dtype is F32 and args[0].dtype.is_half
        if widens and not self._scores.rounds:
            return self._scores.widened(args[0])
        return super().op(old, args)
