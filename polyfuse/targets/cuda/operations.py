"""Scalar operations over tiles, with bf16 kept in f32 registers until it is stored.

Converting one value to bf16 is eight times slower than an addition, while rounding within an f32,
or packing two for a store, is not. So a bf16 result is written only in the forms that are read.
"""

from __future__ import annotations

import math
from collections import defaultdict

from polyfuse.sdk import Const, DType, Loop, Op, Statement, Value, operands
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.pairs import Pairs
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape

WIDE_TILE = 4  # elements a thread
_KEEP_BF16 = ("neg", "abs", "min", "max")


class Operations:
    def __init__(self, nest: Loop, scope: Scope, threads: int, in_pairs: bool = False) -> None:
        self._scope, self._threads = scope, threads
        self._pairs = Pairs.of(nest) if in_pairs else Pairs({}, set())
        self._aliases: dict[Value, Value] = {}
        self._deferred: set[Value] = set()
        self._readers: dict[Value, list[Statement]] = defaultdict(list)
        for statement in nest.statements():
            for value in operands(statement):
                self._readers[value].append(statement)

    def alias(self, value: Value, original: Value) -> None:
        self._aliases[value] = self._resolved(original)
        if self._aliases[value] not in self._deferred:
            self._scope.known[value] = self._scope.value(original)

    def write(self, op: Op) -> None:
        if op in self._pairs.unused:
            return
        if op in self._pairs.fused:
            terms = [*map(self.tile, self._pairs.fused[op])]
            text = f"gpu.fma_halves({', '.join(map(str, terms))})"
            self._scope.known[op] = self._scope.share(op.dtype.text, text, common_shape(terms))
            return
        chooses_deferred = op.op == "select" and not self._deferred.isdisjoint(
            map(self._resolved, op.args)
        )
        if op.dtype is DType.BF16 and (op.op == "cast" or chooses_deferred):
            self._deferred.add(op)
            return
        first = op.args[0]
        if op.op == "cast" and first.dtype is DType.BF16:
            tile = self._widened(first)
        elif op.op == "erf" and op.dtype is DType.F32 and self._is_added_to_one(op):
            tile = self._call("erf", "lib.erf_beside_one", self.tile(first))
        else:
            tiles = [None if isinstance(arg, Const) else self.tile(arg) for arg in op.args]
            shape = common_shape(tiles)
            wide = math.prod(shape) >= WIDE_TILE * self._threads
            text = scalars.expression(op, [tile.text if tile else None for tile in tiles], wide)
            if wide and op.dtype is DType.F32 and op.op == "div" and self._is_only_rounded(op):
                text = f"gpu.divide_for_bf16({', '.join(str(self.tile(x)) for x in op.args)})"
            tile = self._scope.share(op.dtype.text if op.op == "cast" else op.op, text, shape)
        self._scope.known[op] = tile

    def tile(self, value: Value) -> Tile:
        """A value in its own type. This must be asked before `Scope.value` of any bf16."""
        if self._resolved(value) in self._deferred:
            self._scope.known[value] = self._call("bf16", "gpu.to_bf16", self._unrounded(value))
        return self._scope.value(value)

    def wide(self, value: Value) -> Tile:
        """An f32 that rounds to this float."""
        if value.dtype is DType.BF16:
            return self._unrounded(value)
        tile = self.tile(value)
        return tile if value.dtype is DType.F32 else Tile(f"{tile}.to(tl.float32)", tile.shape)

    def _resolved(self, value: Value) -> Value:
        return self._aliases.get(value, value)

    def _call(self, wish: str, function: str, tile: Tile) -> Tile:
        return self._scope.share(wish, f"{function}({tile})", tile.shape)

    def _widened(self, value: Value) -> Tile:
        tile = self._unrounded(value)
        return tile if self._is_exact(value) else self._call("rounded", "gpu.round_to_bf16", tile)

    def _unrounded(self, value: Value) -> Tile:
        """An f32 that rounds to this bf16."""
        value = self._resolved(value)
        if isinstance(value, Const):
            return self._scope.value(value.to(DType.F32))
        if not isinstance(value, Op) or value not in self._deferred:
            return self._call("f32", "gpu.from_bf16", self._scope.value(value))
        tiles = [self._scope.value(value.args[0]), *map(self._unrounded, value.args[1:])]
        if value.op == "cast":
            return tiles[0]
        text = f"tl.where({', '.join(map(str, tiles))})"
        return self._scope.share("select", text, common_shape(tiles))

    def _is_exact(self, value: Value, depth: int = 4) -> bool:
        """Whether a value's unrounded form is known to be a bf16 already."""
        value = self._resolved(value)
        if isinstance(value, Const):
            return DType.BF16.convert(value.value) == value.value
        if not isinstance(value, Op) or value.op == "bitcast" or value in self._pairs.fused:
            return value.dtype is DType.BF16
        if value.op == "cast" and value.dtype is DType.F32:
            return DType.BF16.holds(value.args[0].dtype)
        parts = value.args[1:] if value.op == "select" else value.args
        keeps = value.op in (*_KEEP_BF16, "select", "cast")
        return keeps and depth > 0 and all(self._is_exact(part, depth - 1) for part in parts)

    def _is_only_rounded(self, op: Op) -> bool:
        readers = self._readers[op]
        return all(isinstance(x, Op) and x.op == "cast" and x.dtype is DType.BF16 for x in readers)

    def _is_added_to_one(self, op: Op) -> bool:
        return all(
            isinstance(reader, Op)
            and reader.op == "add"
            and any(isinstance(arg, Const) and arg.value == 1 for arg in reader.args)
            for reader in self._readers[op]
        )
