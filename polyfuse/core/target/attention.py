"""A nest of attention, seen as matmuls between a block of queries and a block of keys.

    parallel b, query, column:
      attention key:
        contract depth:
          total = dot(q[b, query, depth], k[b, key, depth])
        mean, log_sum_exp = attend(score(total), v[b, key, column])

The score does not depend on the column, so a target computes it once for a whole row of results.
The gradients have the same form, with more products and with `dot`s in place of `attend`. In those
of the keys and the values, the model's keys are the "queries" here, and its queries the "keys".
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ONE, Axis, Index
from polyfuse.core.ir.kernel import (
    Attend,
    Attention,
    Check,
    Contraction,
    Dot,
    Loop,
    Statement,
    Store,
    dependencies,
    indices,
    needed_for,
)
from polyfuse.core.ir.nodes import without_factor
from polyfuse.core.ir.scalar import Const, Indirect, Load, Op, Value
from polyfuse.core.target.access import dependence

Varying = Mapping[Value | Indirect, frozenset[Axis]]


@dataclass(frozen=True)
class Product:
    """`result` is the dot product of a query and a key along `depth`. Each may have a body."""

    result: Value
    queries: Value
    keys: Value
    depth: Axis


@dataclass(frozen=True)
class WeightedSum:
    """The sum over the keys of `weight * values`. For `attend`, `weight` is the score.

    With no `values` it is the sum of the weights. `factor`, such as a dropout mask, multiplies the
    weights of `attend` once they have been totalled.
    """

    statement: Attend | Dot
    weight: Value
    values: Value | None
    factor: Value | None = None

    @property
    def counts(self) -> Value | None:
        """Whether a term is within the bounds, as the statement's definition tests it."""
        term = self.statement.values[isinstance(self.statement, Attend)]
        is_bounded = isinstance(term, Op) and term.op == "select" and term is not self.weight
        return term.args[0] if isinstance(term, Op) and is_bounded else None


@dataclass(frozen=True)
class BlockAttention:
    """`query` is the longest axis that only queries vary with. The others are `batches`."""

    nest: Loop
    products: tuple[Product, ...]
    sums: tuple[WeightedSum, ...]
    query: Axis | None
    column: Axis | None  # None if no sum has values
    scored: frozenset[object]  # the products, and the statements of the stage that depend on them

    @staticmethod
    def of(nest: Loop) -> BlockAttention | None:
        if len(nest.stages) != 1 or not isinstance(stage := nest.stages[0], Attention):
            return None
        varying, (key,) = dependence(nest), stage.axes
        if not (products := _products(stage, varying)):
            return None
        scored = _reached_from({product.result for product in products}, stage.body)
        sums = tuple(_weighted_sum(statement, scored) for statement in stage.sums)
        values = [x.values for x in sums if x.values is not None]
        column = nest.axes[-1] if values and nest.axes else None
        if not all({key, column} <= varying.get(x, frozenset()) for x in values):
            return None
        shared = {a for x in (*values, *(p.keys for p in products)) for a in varying[x]}
        moving = {axis for product in products for axis in varying.get(product.queries, ())}
        own = [axis for axis in nest.axes if axis in moving - shared]
        query = max(reversed(own), key=lambda axis: axis.extent.hint, default=None)
        found = BlockAttention(nest, products, sums, query, column, scored)
        return found if found._is_in_blocks() else None

    def _is_in_blocks(self) -> bool:
        """Whether a block's scores can be computed at once, for all columns, ahead of any store."""
        if len(self.sums) > 1 and any(isinstance(x.statement, Attend) for x in self.sums):
            return False
        for x in self.sums:
            term = x.statement.values[isinstance(x.statement, Attend)]
            if term.dtype is not DType.F32 or isinstance(term, Const):
                return False
            is_alike = x.counts is self.counts and x.statement.needed is self.needed
            if not is_alike or (x.values is None) != (self.column is None):
                return False
        if not self.scored.isdisjoint([*self.operands, *self.conditions]):
            return False
        sides = [x for product in self.products for x in (product.queries, product.keys)]
        early = needed_for([*self.scoring, *self.conditions, *sides], self.nest.statements())
        late = needed_for(self.operands, self.nest.statements())
        written = {x.buffer.root for x in self.nest.accesses if isinstance(x, Store)}
        return not (
            any(self.column in index.symbols for s in early for index in indices(s))
            or any(isinstance(s, Load) and s.buffer.root in written for s in (*early, *late))
            or any(isinstance(s, Store) and s.mode != "any" for s in self.stage.body)
        )

    @property
    def stage(self) -> Loop:
        return self.nest.stages[0]

    @property
    def key(self) -> Axis:
        return self.stage.axes[0]

    @property
    def batches(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.nest.axes if axis not in (self.query, self.column))

    @property
    def queries(self) -> Index:
        """How many share their keys."""
        return ONE if self.query is None else self.query.extent

    @property
    def attend(self) -> Attend | None:
        first = self.sums[0].statement
        return first if isinstance(first, Attend) else None

    @property
    def counts(self) -> Value | None:
        """Whether a query and a key are within the bounds, if there are any."""
        return self.sums[0].counts

    @property
    def needed(self) -> Value | None:
        return self.sums[0].statement.needed

    @property
    def conditions(self) -> list[Value]:
        """A term may be skipped unless all of these hold."""
        return [x for x in (self.counts, self.needed) if x is not None]

    @property
    def operands(self) -> list[Value]:
        """What is multiplied: each product's queries and keys, and then each sum's values."""
        sides = [x for product in self.products for x in (product.queries, product.keys)]
        return sides + [x.values for x in self.sums if x.values is not None]

    @cached_property
    def scoring(self) -> list[Statement]:
        """What the stage does once it has the products: its weights, its bounds and any stores."""
        stores = [statement for statement in self.stage.body if isinstance(statement, Store)]
        goals = [x for s in self.sums for x in (s.weight, s.factor, s.counts) if x is not None]
        return needed_for([*goals, *stores], self.stage.body)

    def body_of(self, goals: Iterable[Statement | Value]) -> list[Statement]:
        """The statements, from anywhere in the nest, that compute these."""
        return needed_for(goals, self.nest.statements())


def _products(stage: Attention, varying: Varying) -> tuple[Product, ...]:
    (key,), found = stage.axes, []
    for inner in stage.stages:
        assert isinstance(inner, Contraction)
        # By the time that a target has the nest, its checks are stores.
        if len(inner.axes) > 1 or any(isinstance(x, (Check, Store)) for x in inner.body):
            return ()
        for dot in inner.dots:
            axes = {x: varying.get(x, frozenset()) for x in (dot.left, dot.right)}
            queries, keys = sorted((dot.left, dot.right), key=lambda x: key in axes[x])
            if dot.bounds is not None or dot.results[0].dtype is not DType.F32:
                return ()
            if key in axes[queries] or key not in axes[keys] or isinstance(queries, Const):
                return ()
            found.append(Product(dot.results[0], queries, keys, inner.axes[0]))
    return tuple(found)


def _reached_from(sources: set[object], body: Iterable[Statement]) -> frozenset[object]:
    reached = set(sources)
    for statement in body:
        if not reached.isdisjoint(dependencies(statement)):
            reached.add(statement)
    return frozenset(reached)


def _weighted_sum(statement: Attend | Dot, scored: frozenset[object]) -> WeightedSum:
    if isinstance(statement, Attend):
        return WeightedSum(statement, statement.score, *without_factor(statement.value))
    weight, values = sorted((statement.left, statement.right), key=lambda x: x not in scored)
    is_one = isinstance(values, Const) and values.value == 1
    return WeightedSum(statement, weight, None if is_one else values)
