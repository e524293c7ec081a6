"""Make one kernel of a product, any pointwise score, a softmax and a product.

The second product's left operand is written out in terms of the kernels that made it. If that has
the form exp(x - max x) / sum exp(x - max x), and x comes from a product, it is attention.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.attention import as_attention, needed_for
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, make_axes
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, Index, matched, recombine
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Store, loaded
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value, const, load, select
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.prove_bounds import unproved_dimensions
from polyfuse.core.target.interface import Capabilities

F32 = DType.F32
Point = tuple[Index, ...]
_SHORTEST_SIDE = 8
_WIDEST_HEAD = 256  # A row of results, and one of `q`, must fit in registers.
_MOST_STEPS = 48


@dataclass(frozen=True)
class _Product:
    left: Buffer
    right: Buffer
    out: Buffer


def raise_attention(program: Program, capabilities: Capabilities) -> Program:
    if not capabilities.attention:
        return program
    products = {at: p for at, step in enumerate(program.steps) if (p := _as_product(step))}
    if len(products) < 2:
        return program
    usage, steps = Usage(program), dict(enumerate(program.steps))
    for position, product in products.items():
        if product.left.dtype not in capabilities.attention or position not in steps:
            continue
        search = _Search(program, usage, products, position)
        kernel = search.attention()
        if kernel is not None and all(steps.get(at) is program.steps[at] for at in search.chain):
            steps[position] = kernel
            for at in search.chain:
                del steps[at]
    return program.with_steps(list(steps.values()))


def _as_product(step: Step) -> _Product | None:
    if isinstance(step, Call):
        plain = step.op in ("aten.mm.out", "aten.bmm.out") and len(step.args) == 2
        return _Product(step.args[0], step.args[1], step.mutates[0]) if plain else None
    match step.nests[0].body:
        case (Loop(factors=(a, b)) as stage, Store(value=total) as store):
            pass
        case (Loop(factors=(a, b)) as stage, Op("cast", (total,)) as rounded, Store() as store):
            if store.value is not rounded or rounded.dtype is not a.dtype:
                return None
        case _:
            return None
    *batch, row, column = store.index if len(store.index) > 1 else (ZERO, ZERO)
    k, whole = stage.axes[0].index, store.index == make_axes("i", store.buffer.shape)[1]
    if a.index == (*batch, row, k) and b.index == (*batch, k, column) and whole:
        if any(isinstance(s, Reduce) and total in s.results for s in stage.body):
            return _Product(a.buffer, b.buffer, store.buffer) if len(step.nests) == 1 else None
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
    """Looks back from one product. `chain` are the steps between the scores and that product."""

    def __init__(
        self, program: Program, usage: Usage, products: Mapping[int, _Product], position: int
    ) -> None:
        self.program, self.usage, self.products, self.position = program, usage, products, position
        self.second = products[position]
        self.chain: set[int] = set()
        self._first: int | None = None
        self._scored: dict[int, bool] = {}
        self._values: dict[tuple[Buffer, Point], Value | None] = {}
        self._folds: dict[Value, tuple[str | None, Value]] = {}

    def attention(self) -> Kernel | None:
        weights, values, out = self.second.left, self.second.right, self.second.out
        keys, width = values.shape[-2:]
        if not _fits(width) or min(keys.hint, out.shape[-2].hint) < _SHORTEST_SIDE:
            return None
        if keys.interval[0] < 1:
            return None  # With no keys, the result is 0 and not 0 / 0.
        if weights.shape != (*out.shape[:-1], keys) or not self._is_scored(weights, 0):
            return None
        self.builder = builder = NestBuilder(out.shape, self._origin())
        *batch, query, column = builder.at
        with builder.stage([keys]) as (self.key,):
            weight = self._element(weights, (*batch, query, self.key))
            softmax = None if weight is None else self._softmax(builder.place(weight))
            if softmax is None:
                return None
            score, is_safe = softmax
            value = load(values, (*batch, self.key, column)).to(F32)
            top, total, mixed = builder.reduce(combiners.attend(F32), [score, const(1, F32), value])
        mean = select(top.eq(F32.lowest), mixed, mixed / total) if is_safe else mixed / total
        builder.store(out, builder.at, mean.to(out.dtype))
        kernel = Kernel(f"{out.name}__attention", (builder.finish(),))
        return kernel if self._may_replace_chain(kernel) else None

    def _origin(self) -> Any:
        step = self.program.steps[self.position]
        return step.origin if isinstance(step, Call) else next(iter(step.origins), None)

    def _writer(self, buffer: Buffer) -> int | None:
        writes = self.usage.writes.get(buffer.root, [])
        return writes[0] if buffer.role is Role.TEMPORARY and len(writes) == 1 else None

    def _is_scored(self, buffer: Buffer, depth: int) -> bool:
        """Whether the buffer comes from a product of the weights' size, by simple kernels alone."""
        at = self._writer(buffer)
        if at is None or depth > _MOST_STEPS:
            return False
        if at not in self._scored:
            step, weights = self.program.steps[at], self.second.left
            if at in self.products:
                first = self.products[at]
                self._scored[at] = first.out.numel == weights.numel and _fits(first.left.shape[-1])
            elif isinstance(step, Kernel) and _is_simple(step):
                points = step.nests[0].extent.hint
                large = points * max([s.extent.hint for s in step.nests[0].stages] + [1])
                rows = weights.numel.hint // max(weights.shape[-1].hint, 1)
                sources = step.reads if large in (weights.numel.hint, rows) else ()
                scored = [root for root in sources if self._is_scored(root, depth + 1)]
                self._scored[at] = bool(scored)
            else:
                self._scored[at] = False
        return self._scored[at]

    def _element(self, buffer: Buffer, index: Point) -> Value | None:
        """The element as an expression of the product; None if it is to be loaded as it is."""
        at = self._writer(buffer)
        if at is None or not self._scored.get(at) or (place := _in_root(buffer, index)) is None:
            return None
        if (buffer.root, place) not in self._values:
            self.chain.add(at)
            made = self._product(at, place) if at in self.products else self._computed(at, place)
            self._values[buffer.root, place] = made
        return self._values[buffer.root, place]

    def _product(self, at: int, place: Point) -> Value | None:
        if self._first is not None:
            return None
        self._first, first = at, self.products[at]
        *batch, row, column = place
        with self.builder.stage([first.left.shape[-1]]) as (k,):
            a = self._narrowed(first.left, (*batch, row, k))
            b = self._narrowed(first.right, (*batch, k, column))
            (total,) = self.builder.reduce(combiners.dot(F32), [a.to(F32) * b.to(F32)])
        return total.to(first.out.dtype)

    def _narrowed(self, buffer: Buffer, index: Point) -> Value:
        """An operand, from before it was widened if it is wider than the values."""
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
        (fold,) = (statement for statement in stage.body if isinstance(statement, Reduce))
        if stage.extent != self.second.left.shape[-1] or any(
            self.key.atom in index.symbols for index in place
        ):
            return None
        expander.symbols[stage.axes[0]] = self.key
        expander.copy(needed_for(fold.values, [*body[: body.index(stage)], *stage.body]))
        result = self.builder.place(load(store.buffer, place))
        if store.value is fold.results[0]:
            self._folds[result] = fold.combiner.op, expander.value(fold.values[0])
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
                        folds = self._folds.get(top), self._folds.get(total)
                        if folds == (("max", score), ("add", power)) and tested in (None, top):
                            return score, tested is not None
        return None

    def _may_replace_chain(self, kernel: Kernel) -> bool:
        found = as_attention(kernel.nests[0])
        if found is None or self._first is None or kernel.checks:
            return False
        if any(unproved_dimensions(operand) for operand in (found.q, found.k, found.v)):
            return False
        if found.q.dtype is not self.second.left.dtype:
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


def _fits(width: Index) -> bool:
    return width.hint >= _SHORTEST_SIDE and width.interval[1] <= _WIDEST_HEAD


def _is_simple(kernel: Kernel) -> bool:
    """Whether it defines each element of one buffer, by at most one reduction of one value."""
    nest, store = kernel.nests[0], defining_store(kernel)
    if store is None or store is not nest.body[-1]:
        return False
    folds = [s for s in nest.statements() if isinstance(s, Reduce)]
    return (
        len(nest.stages) == len(folds) <= 1
        and all(s.kind == "reduce" and len(s.axes) == 1 and not s.factors for s in nest.stages)
        and all(len(fold.values) == 1 for fold in folds)
    )
