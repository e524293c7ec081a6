"""Reductions and scans over a tile, with their loop-carried state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Combiner,
    Const,
    DType,
    Names,
    Reduce,
    Scan,
    SourceWriter,
    Value,
    idioms,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.scope import Scope, Tile


class Joins:
    """The functions that a kernel's combiners become."""

    def __init__(self, names: Names) -> None:
        self.out = SourceWriter("#")
        self._names = names
        self._written: dict[Combiner, str] = {}

    def name(self, combiner: Combiner) -> str:
        if idioms.is_online_softmax(combiner) and _is_f32(combiner):
            return "lib.join_softmax"
        if combiner not in self._written:
            self._written[combiner] = self._names.fresh(f"join_{combiner.name}")
            self._write(combiner)
        return self._written[combiner]

    def _write(self, combiner: Combiner) -> None:
        names: dict[Value, str] = {slot: f"a{at}" for at, slot in enumerate(combiner.left)}
        names |= {slot: f"b{at}" for at, slot in enumerate(combiner.right)}
        self.out.line("@triton.jit")
        with self.out.block(f"def {self._written[combiner]}({', '.join(names.values())}):"):
            for at, op in enumerate(combiner.body):
                text = scalars.expression(op, [names.get(arg) for arg in op.args])
                self.out.line(f"t{at} = {text}")
                names[op] = f"t{at}"
            results = (
                scalars.constant(x) if isinstance(x, Const) else names[x] for x in combiner.results
            )
            self.out.line(f"return {', '.join(results)}")
        self.out.line("\n")


@dataclass(frozen=True)
class Extent:
    """A stage's tile. The rows' own tile is `row_shape`, and `dimensions` are the others."""

    shape: tuple[int, ...]
    row_shape: tuple[int, ...]
    dimensions: tuple[int, ...]
    loops: bool


def merge_simple(reductions: Sequence[Reduce]) -> list[Reduce]:
    """A stage's reductions, with the simple ones made one so that they share their barriers."""
    simple = [reduction for reduction in reductions if reduction.combiner.op is not None]
    if len(simple) < 2:
        return list(reductions)

    def join(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return [
            reduction.combiner([a], [b])[0]
            for reduction, a, b in zip(simple, left, right, strict=True)
        ]

    combiner = Combiner.of("each", [reduction.combiner.identity[0] for reduction in simple], join)
    values, results = zip(
        *((reduction.values[0], reduction.results[0]) for reduction in simple), strict=True
    )
    return [
        Reduce(combiner, values, results),
        *(reduction for reduction in reductions if reduction not in simple),
    ]


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _packed(items: Sequence[object]) -> str:
    return f"({_listed(items)})" if len(items) > 1 else str(items[0])


class Accumulator:
    """Writes one `Reduce` or `Scan`. Making it declares the state, before the stage's loop."""

    def __init__(
        self, statement: Reduce | Scan, scope: Scope, joins: Joins, extent: Extent
    ) -> None:
        self._statement, self._scope, self._joins, self._extent = statement, scope, joins, extent
        self._state: list[Tile] = []
        self._moments = idioms.is_moments(statement.combiner) and _is_f32(statement.combiner)
        if extent.loops:
            shape = extent.shape if isinstance(statement, Reduce) else extent.row_shape
            for identity in statement.combiner.identity:
                self._state.append(scope.assign("state", scalars.constant(identity, shape), shape))

    def _define(self, wish: str, text: str, shape: tuple[int, ...]) -> list[Tile]:
        tiles = [Tile(self._scope.names.fresh(wish), shape) for _ in self._statement.results]
        self._scope.out.line(f"{_listed(tiles)} = {text}")
        return tiles

    def _joined(self, left: Sequence[object], right: Sequence[object]) -> str:
        return f"{self._joins.name(self._statement.combiner)}({_listed([*left, *right])})"

    def _entries(self, inside: Tile | None) -> list[Tile]:
        """The elements, with the identity in the lanes that are past the end."""
        entries = []
        for value, identity in zip(
            self._statement.values, self._statement.combiner.identity, strict=True
        ):
            tile = self._scope.value(value).spread(self._extent.shape)
            if inside is not None:
                tile = Tile(f"tl.where({inside}, {tile}, {scalars.literal(identity)})", tile.shape)
            named = tile.text.isidentifier()
            entries.append(tile if named else self._scope.assign("entry", tile, tile.shape))
        return entries

    def accumulate(self, inside: Tile | None) -> None:
        entries = self._entries(inside)
        if not self._extent.loops:
            self._state = entries
            return
        if self._moments and idioms.is_welford(self._statement, masked=True):
            text = f"lib.add_sample({_listed([*self._state, entries[0], entries[2]])})"
        else:
            text = self._joined(self._state, entries)
        self._scope.out.line(f"{_listed(self._state)} = {text}")

    def finish(self) -> None:
        """After the loop of a reduction: join the lanes."""
        state, shape = self._state, self._extent.row_shape
        dimensions = self._extent.dimensions
        if len(dimensions) > 1 and not shape:
            lanes = math.prod(self._extent.shape)
            state, dimensions = [Tile(f"tl.reshape({tile}, [{lanes}])") for tile in state], (0,)
        for dimension in reversed(dimensions):
            if self._moments:
                text = f"lib.total_moments({_listed(state)}, {dimension}, {bool(shape)})"
            else:
                join = self._joins.name(self._statement.combiner)
                text = f"gpu.reduce({_packed(state)}, {dimension}, {join}, keep_dims={bool(shape)})"
            state = self._define("total", text, shape)
        if not self._extent.loops and not self._moments:
            # Through the identity, as a loop would go: the sum of negative zeros is +0.
            identity = [scalars.constant(x, shape) for x in self._statement.combiner.identity]
            state = self._define("total", self._joined(identity, state), shape)
        self._scope.known.update(zip(self._statement.results, state, strict=True))

    def scan(self) -> None:
        """Lanes past the end need no mask, since they come after every lane that counts."""
        extent, state = self._extent, self._entries(None)
        if extent.dimensions:
            join = self._joins.name(self._statement.combiner)
            text = f"gpu.scan({_packed(state)}, {extent.dimensions[-1]}, {join})"
            state = self._define("running", text, extent.shape)
        identity = [Tile(scalars.constant(x)) for x in self._statement.combiner.identity]
        earlier = [tile.spread(extent.shape) for tile in self._state or identity]
        state = self._define("running", self._joined(earlier, state), extent.shape)
        self._scope.known.update(zip(self._statement.results, state, strict=True))
        if extent.loops:
            for carry, tile, slot in zip(self._state, state, self._statement.results, strict=True):
                self._scope.out.line(f"{carry} = {self._last(tile, slot.dtype)}")

    def _last(self, tile: Tile, dtype: DType) -> str:
        extent, bits = self._extent, scalars.same_width_integer(dtype)
        if not extent.dimensions:
            return tile.text
        text = f"{tile}.to(tl.int8)" if dtype.is_bool else scalars.bitcast(tile.text, bits)
        block = extent.shape[-1]
        chosen = f"tl.arange(0, {block}) == {block - 1}"
        text = f"lib.pick({text}, {chosen}, {extent.dimensions[-1]}, {bool(extent.row_shape)})"
        return f"{text} != 0" if dtype.is_bool else scalars.bitcast(text, dtype)


def _is_f32(combiner: Combiner) -> bool:
    """The functions of `library.py` take no other type."""
    return combiner.dtypes[0] is DType.F32
