"""Building nests, and copying them with changes. Every pass is written with these two classes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    ZERO,
    Axis,
    Index,
    as_index,
    as_indices,
    nonnegative,
    recombine,
    within,
)
from polyfuse.core.ir.kernel import (
    Attend,
    Bounds,
    Check,
    Dot,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    dependencies,
    make_stage,
)
from polyfuse.core.ir.nodes import make_attend, make_dot
from polyfuse.core.ir.ranges import value_range
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Slot,
    Value,
    as_exact_index,
    at_least,
    both,
    const,
    index_value,
    load,
    reapply,
    select,
)


def make_axes(prefix: str, extents: Iterable[Index | int]) -> tuple[list[Axis], tuple[Index, ...]]:
    """Axes for these extents, and a coordinate for each extent. An extent of 1 needs no axis."""
    axes: list[Axis] = []
    coordinates = []
    for extent in extents:
        if extent != 1:
            axes.append(Axis(f"{prefix}{len(axes)}", extent))
        coordinates.append(ZERO if extent == 1 else axes[-1].index)
    return axes, tuple(coordinates)


@dataclass(eq=False)
class _Scope:
    axes: Sequence[Axis]
    body: list[Statement] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)
    memory: dict[Buffer, dict[Hashable, Value]] = field(default_factory=dict)
    placed: dict[Any, Any] = field(default_factory=dict)


class NestBuilder:
    """Builds one nest over rows of the given extents; `at` is the current row.

    It takes values as expressions and puts them in order. It shares equal ones, lifts out of a
    stage what does not depend on it, hands a stored value straight to a later load of the same
    element, and drops what nothing uses. A load is ordered when it is first placed or used.
    """

    def __init__(self, extents: Iterable[Index | int], origin: Origin | None = None) -> None:
        axes, self.at = make_axes("i", extents)
        self.origin = origin
        self._row = _Scope(axes)
        self._scopes = [self._row]  # from the outermost to the innermost
        # the innermost open stage, unless it has one iteration
        self._open_stage: _Scope | None = None
        self._indirects = 0

    @contextmanager
    def stage(self, extents: Iterable[Index | int]) -> Iterator[tuple[Index, ...]]:
        """Open an inner loop, and give its coordinates. A loop of one iteration is inlined."""
        axes, coordinates = make_axes("j" if len(self._scopes) == 1 else "l", extents)
        around, stage = self._open_stage, _Scope(axes)
        self._open_stage = stage if axes else None
        self._scopes += [stage] if axes else []
        yield coordinates
        self._open_stage = around
        if axes:
            self._scopes.pop()
            self._scopes[-1].body.append(make_stage(axes, stage.body))

    def store(
        self,
        buffer: Buffer,
        index: Sequence[Index | int],
        value: Value,
        mask: Value | None = None,
        mode: str = "set",
    ) -> None:
        if value.dtype is not buffer.dtype:
            raise InvalidIR(f"cannot store a {value.dtype} in {buffer}")
        value, mask = self.place(value), None if mask is None else self.place(mask)
        if buffer.numel == 0 or (isinstance(mask, Const) and not mask.value):
            return
        at = tuple([self.place_index(part) for part in as_indices(index)])
        mask = None if isinstance(mask, Const) else mask
        scope, address = self._scopes[-1], buffer.address(at)
        scope.body.append(Store(buffer, at, value, mask, mode, address, self.origin))
        for known in (each.memory for each in self._scopes):
            if (elements := known.get(buffer.root)) is not None:
                known[buffer.root] = _apart_from(elements, address, buffer)
        if mask is None and mode == "set":
            scope.memory.setdefault(buffer.root, {})[address, buffer.dtype, None] = value

    def check(
        self,
        value: Value,
        low: Index | int,
        limit: Index | int,
        subject: str,
        mask: Value | None = None,
        is_index: bool = True,
    ) -> None:
        value, mask = self.place(value), None if mask is None else self.place(mask)
        if isinstance(mask, Const) and not mask.value:
            return
        # An index is checked only where its proof is not to be trusted.
        known = None if isinstance(value, IndexValue) else value_range(value)
        if known and nonnegative(known[0] - as_index(low)):
            if nonnegative(as_index(limit) - 1 - known[1]):
                return
        mask = None if isinstance(mask, Const) else mask
        check = Check(value, as_index(low), as_index(limit), mask, subject, self.origin, is_index)
        scope = self._scopes[-1]
        if scope.known.setdefault((Check, value, check.low, check.limit, mask), check) is check:
            scope.body.append(check)

    def reduce(self, combiner: Combiner, values: Sequence[Value]) -> tuple[Value, ...]:
        """Join `values` over the open stage. Use the results only after it has closed."""
        return self._join(Reduce(combiner, tuple(values), _slots(combiner), self.origin))

    def scan(self, combiner: Combiner, values: Sequence[Value]) -> tuple[Value, ...]:
        """Join `values` up to and including this iteration of the open stage."""
        return self._join(Scan(combiner, tuple(values), _slots(combiner), self.origin))

    def dot(
        self,
        left: Value,
        right: Value,
        total: DType | None = None,
        bounds: Bounds | None = None,
        needed: Value | None = None,
    ) -> Value:
        """The sum of `left * right` over the open stage, which becomes a node."""
        left, right, bounds = self.place(left), self.place(right), self._placed_bounds(bounds)
        needed = None if needed is None else self.place(needed)
        return self._join(make_dot(left, right, total, bounds, self.origin, needed))[0]

    def attend(
        self,
        score: Value,
        value: Value,
        bounds: Bounds | None = None,
        skips_hidden: bool = False,
        needed: Value | None = None,
    ) -> tuple[Value, ...]:
        """The results of `Attend` over the open stage, which becomes a node."""
        score, value, bounds = self.place(score), self.place(value), self._placed_bounds(bounds)
        needed = None if needed is None else self.place(needed)
        return self._join(make_attend(score, value, bounds, skips_hidden, self.origin, needed))

    def _placed_bounds(self, bounds: Bounds | None) -> Bounds | None:
        return bounds and Bounds(*map(self.place, bounds))

    def _join(self, given: Reduce | Scan) -> tuple[Value, ...]:
        combiner, placed = given.combiner, tuple([self.place(value) for value in given.values])
        if tuple(value.dtype for value in placed) != combiner.dtypes:
            raise InvalidIR(f"{combiner.name} joins {combiner.dtypes}, not these values")
        if (stage := self._open_stage) is None:
            # Through the identity, as any longer loop would go: a sum of -0.0 is +0.0.
            adds = isinstance(given, Reduce) or combiner.op == "add"
            joined = combiner(combiner.identity, placed) if adds else placed
            return tuple([self.place(value) for value in joined])
        made = replace(given, values=placed)
        first: Reduce | Scan = stage.known.setdefault((type(made), combiner, placed), made)
        if first is made:
            stage.body.append(made)
            home = self._scopes[-2] if isinstance(made, Reduce) else stage
            home.placed.update({result: result for result in made.results})
        return first.results

    def finish(self) -> Loop:
        return Loop(tuple(self._row.axes), without_dead(self._row.body))

    def place(self, value: Value) -> Value:
        """The statement of this nest that computes `value`, added now if there is none."""
        placed: Value | None = self._placed(value)
        if placed is not None:
            return placed
        if isinstance(value, (Const, Argument)):
            label = repr(value.value) if isinstance(value, Const) else value.name
            placed = self._row.known.setdefault((type(value), label, value.dtype), value)
        elif isinstance(value, Op):
            placed = self._place_op(value)
        elif isinstance(value, Load):
            placed = self._place_load(value)
        elif isinstance(value, (IndexValue, IndexTest)):
            index = self.place_index(value.index)
            made = type(value)(index, value.dtype, value.origin or self.origin)
            placed = self._share((type(value), index, value.dtype), made, index.symbols)
        else:
            raise InvalidIR(
                "a reduction's or a scan's result is used outside the loop that defines it"
            )
        assert placed is not None
        home = self._home([placed])
        home.placed[placed] = placed
        # An expression may mean something else in the next stage, which can reuse an axis.
        self._scopes[-1].placed[value] = placed
        return placed

    def place_index(self, index: Index) -> Index:
        """`index`, with the indirect indices in it computed by this nest."""
        found = [s for s in index.symbols if isinstance(s, Indirect)]
        if not found:
            return index
        in_order = [a for c in index.compounds() for a in c.left.atoms() + c.right.atoms()]
        found.sort(key=(index.atoms() + in_order).index)
        return index.substitute({s: self._place_indirect(s).index for s in found})

    def _place_indirect(self, indirect: Indirect) -> Indirect:
        placed: Indirect | None = self._placed(indirect)
        if placed is None:
            value = self.place(indirect.value)
            made = Indirect(f"k{self._indirects}", indirect.extent, value)
            placed = self._share((Indirect, value, indirect.extent), made, [value])
            self._indirects += placed is made
            self._home([value]).placed[placed] = placed
        return placed

    def _place_op(self, op: Op) -> Value:
        args = tuple([self.place(arg) for arg in op.args])
        if any(new is not old for new, old in zip(args, op.args, strict=True)):
            folded = reapply(op, args)
            if not isinstance(folded, Op) or folded.op != op.op or folded.args != args:
                return self.place(folded)
        made = Op(op.op, args, op.dtype, op.origin or self.origin)
        placed: Value = self._share((op.op, args, op.dtype), made, args)
        return placed

    def _place_load(self, value: Load) -> Value:
        mask = None if value.mask is None else self.place(value.mask)
        if isinstance(mask, Const):
            return self.place(load(value.buffer, value.index, mask))
        index = tuple([self.place_index(part) for part in value.index])
        address = value.address if index == value.index else value.buffer.address(index)
        root, key = value.buffer.root, (address, value.dtype, mask)
        for scope in reversed(self._scopes):
            if (known := scope.memory.get(root, {}).get(key)) is not None:
                return known
        if mask is not None and len(self._scopes) > 1:
            known = self._row.memory.get(root, {}).get((address, value.dtype, None))
            if known is not None:
                return self.place(select(mask, known, const(0, value.dtype)))
        home = self._home([mask, *(symbol for part in index for symbol in part.symbols)])
        for stage in self._scopes[self._scopes.index(home) + 1 :]:
            if root in stage.memory:
                if any(isinstance(s, Store) and s.buffer.root is root for s in stage.body):
                    home = stage
        made = Load(value.buffer, index, mask, value.dtype, address, value.origin or self.origin)
        home.body.append(made)
        home.placed[made] = home.memory.setdefault(root, {})[key] = made
        return made

    def _placed(self, item: Value | Indirect) -> Any:
        for scope in reversed(self._scopes):
            if (found := scope.placed.get(item)) is not None:
                return found
        return None

    def _home(self, needs: Collection[object]) -> _Scope:
        """The outermost scope in which all of these placed values and axes exist."""
        for depth in range(len(self._scopes) - 1, 0, -1):
            stage, outer = self._scopes[depth], self._scopes[:depth]
            for need in needs:
                if need in stage.axes:
                    return stage
                if need in stage.placed and not any(need in scope.placed for scope in outer):
                    return stage
        return self._row

    def _share(self, key: Any, statement: Any, needs: Collection[object]) -> Any:
        home = self._home(needs)
        first = home.known.setdefault(key, statement)
        if first is statement:
            home.body.append(statement)
            home.placed[statement] = statement
        return first


def _slots(combiner: Combiner) -> tuple[Slot, ...]:
    return tuple([Slot(dtype) for dtype in combiner.dtypes])


def _apart_from(
    elements: dict[Any, Value], address: Index, buffer: Buffer
) -> dict[Hashable, Value]:
    """The known elements that a store to `address` is sure to leave alone."""
    return {
        key: value
        for key, value in elements.items()
        if key[1] is buffer.dtype and (key[0] - address).static not in (0, None)
    }


def without_dead(
    body: Sequence[Statement], used: set[Value | Indirect] | None = None
) -> tuple[Statement, ...]:
    """The statements that a store or a check depends on."""
    used = set() if used is None else used
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, Loop):
            if inner := without_dead(statement.body, used):
                kept.append(make_stage(statement.axes, inner))
            continue
        if isinstance(statement, (Reduce, Scan)):
            live = any(result in used for result in statement.results)
        else:
            live = isinstance(statement, (Store, Check)) or statement in used
        if live:
            kept.append(statement)
            used.update(dependencies(statement))
    return tuple(reversed(kept))


class Copier:
    """Copies statements into a builder, with `symbols` (axes and sizes) replaced.

    Memory is touched only where `guard` holds. Override `load`, `store`, `check`, `op` or
    `reduction`, which receive a statement and its parts, already copied; or `node_sum` or `stage`.
    """

    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], guard: Value | None = None
    ) -> None:
        self.builder, self.guard = builder, guard
        self.symbols = dict(symbols)
        self.values: dict[Value, Value] = {}

    def value(self, old: Value) -> Value:
        return self.values.get(old, old)

    def index(self, old: Index) -> Index:
        return recombine(old.substitute(self.symbols))

    def copy(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                self.stage(statement)
            elif isinstance(statement, Indirect):
                extent, value = self.index(statement.extent), self.value(statement.value)
                # A gather at an `arange` is a plain load.
                if (place := as_exact_index(value)) is None or not within(place, extent):
                    place = self.builder.place_index(Indirect("k", extent, value).index)
                self.symbols[statement] = place
            else:
                self.builder.origin = statement.origin or self.builder.origin
                self._copy(statement)

    def _copy(self, old: Statement) -> None:
        place = self.builder.place
        if isinstance(old, Op):
            self.values[old] = place(self.op(old, [self.value(arg) for arg in old.args]))
        elif isinstance(old, Load):
            at = tuple([self.index(part) for part in old.index])
            self.values[old] = place(self.load(old, at, self._mask(old.mask)))
        elif isinstance(old, Store):
            at = tuple([self.index(part) for part in old.index])
            self.store(old, at, self.value(old.value), self._mask(old.mask))
        elif isinstance(old, IndexValue):
            self.values[old] = place(index_value(self.index(old.index), old.dtype))
        elif isinstance(old, IndexTest):
            self.values[old] = place(at_least(self.index(old.index), 0))
        elif isinstance(old, Check):
            self.check(old, self.value(old.value), self._mask(old.mask))
        elif isinstance(old, (Dot, Attend)):
            self.values.update(zip(old.results, self.node_sum(old), strict=True))
        elif isinstance(old, (Reduce, Scan)):
            results = self.reduction(old, [self.value(value) for value in old.values])
            self.values.update(zip(old.results, results, strict=True))

    def reduction(self, old: Reduce | Scan, values: list[Value]) -> Sequence[Value]:
        join = self.builder.reduce if isinstance(old, Reduce) else self.builder.scan
        return join(self.combiner(old.combiner), values)

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        bounds = old.bounds and Bounds(*map(self.value, old.bounds))
        return self.sum_with(old, bounds, None if old.needed is None else self.value(old.needed))

    def sum_with(
        self, old: Dot | Attend, bounds: Bounds | None, needed: Value | None
    ) -> Sequence[Value]:
        """A copy of the sum, with these conditions in place of its own."""
        first, second = map(self.value, old.parts[:2])
        if isinstance(old, Attend):
            return self.builder.attend(first, second, bounds, old.skips_hidden, needed)
        return [self.builder.dot(first, second, old.results[0].dtype, bounds, needed)]

    def _mask(self, old: Value | None) -> Value | None:
        return both(self.guard, None if old is None else self.value(old))

    def op(self, old: Op, args: list[Value]) -> Value:
        return reapply(old, args)

    def combiner(self, old: Combiner) -> Combiner:
        return old

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return load(old.buffer, index, mask)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        self.builder.store(old.buffer, index, value, mask, old.mode)

    def check(self, old: Check, value: Value, mask: Value | None) -> None:
        low, limit = self.index(old.low), self.index(old.limit)
        self.builder.check(value, low, limit, old.subject, mask, old.is_index)

    def stage(self, old: Loop) -> None:
        if old.extent == 0:
            for reduction in old.body:
                if isinstance(reduction, Reduce):
                    self.values.update(
                        zip(reduction.results, reduction.combiner.identity, strict=True)
                    )
            return
        with self.builder.stage([self.index(axis.extent) for axis in old.axes]) as at:
            self.symbols.update(zip(old.axes, at, strict=True))
            self.copy(old.body)


def rewrite(nest: Loop, copier: type[Copier] = Copier, *settings: Any) -> Loop:
    """`nest` with the same loops, copied by `copier(builder, symbols, *settings)`."""
    builder = NestBuilder(axis.extent for axis in nest.axes)
    copier(builder, dict(zip(nest.axes, builder.at, strict=True)), *settings).copy(nest.body)
    return builder.finish()
