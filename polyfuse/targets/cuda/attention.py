"""Attention in Triton: each program loops over the keys for a block of queries (online softmax)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from polyfuse.sdk import (
    Axis,
    DType,
    Kernel,
    Launch,
    Load,
    Schedule,
    StridedAttention,
    access,
    ceil_divide,
    product,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import OPERAND_BYTES, SMALLEST_DOT, Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile
from polyfuse.targets.cuda.tile_accesses import Lanes
from polyfuse.targets.cuda.tilings import power_above

# Queries, keys, warps, and pipeline depth. The first that fits is the default.
_SHAPES = ((128, 64, 8, 3), (64, 64, 4, 3), (128, 64, 4, 3), (128, 128, 8, 2), (64, 32, 4, 2))
# The fallback, for scores whose loads fit none of those shapes. It prefetches nothing.
_FEWER_KEYS, _UNPIPELINED = (64, 16, 4, 2), (64, 32, 4, 1)
_PLAINEST = (16, 16, 2, 1)
_NOTHING = 'float("-inf")'


def _whole(axis: Axis) -> int:
    return max(power_above(axis.extent.interval[1]), SMALLEST_DOT)


def schedules(kernel: Kernel, attention: StridedAttention, gpu: Gpu) -> list[Schedule]:
    depth, width = _whole(attention.depth), _whole(attention.column)
    queries = 1 if attention.query is None else attention.query.extent.hint
    batches = product(axis.extent for axis in attention.batches).hint
    itemsize, varying = attention.q.dtype.itemsize, access.dependence(attention.nest)
    biases = [x for x in attention.scoring if isinstance(x, Load) and attention.key in varying[x]]

    def fits(rows: int, keys: int, warps: int, pipeline_depth: int) -> bool:
        q, kv = rows * depth * itemsize, keys * (depth + width) * itemsize
        # Triton also loads the score's biases and masks ahead, through shared memory.
        bias = sum(
            keys * (rows if attention.query in varying[x] else 1) * x.dtype.itemsize for x in biases
        )
        shared = q + (pipeline_depth - 1) * (kv + bias) + kv * gpu.multiplies_in_shared_memory
        busy = rows <= 64 or (queries >= rows and batches * queries >= rows * gpu.processors)
        return q + pipeline_depth * kv <= OPERAND_BYTES and shared <= gpu.shared_bytes and busy

    shapes = [shape for shape in _SHAPES if fits(*shape)]
    shapes = shapes or [_FEWER_KEYS if fits(*_FEWER_KEYS) else _UNPIPELINED]
    found: list[Schedule] = []
    for rows, keys, warps, pipeline_depth in [*shapes, _PLAINEST]:
        blocks = {attention.query: rows, attention.column: width}
        tiling = Tiling([blocks.get(axis, 1) for axis in attention.nest.axes], [[keys, rows]])
        settings = {
            "warps": warps,
            "vector": 8,
            "stages": pipeline_depth,
            "nests": [asdict(tiling)],
        }
        found.append([Launch(kernel, settings)])
    return found


class AttentionWriter(NestWriter):
    """Tiles have queries down their first dimension, and keys or columns along their second."""

    def __init__(
        self, attention: StridedAttention, tiling: Tiling, scope: Scope, joins: Joins, threads: int
    ) -> None:
        super().__init__(attention.nest, tiling, scope, joins, threads)
        self._attention, self._contiguous = attention, None
        self._keys, self._rows = tiling.stages[0]

    def write(self, program: Tile) -> None:
        a, scope = self._attention, self._scope
        rows = self._enter_rows(program)
        columns = self._block(a.column, _whole(a.column), 1)
        lanes = Lanes((self._rows, _whole(a.column)), (*rows, *columns))
        start = a.nest.body.index(a.stage)
        self._write_body(a.nest.body[:start], lanes)
        depth = _whole(a.depth)
        q = self._scope.matrix(a.q, (self._rows, depth), [*rows, *self._block(a.depth, depth, 1)])
        top = scope.assign(
            "top", f"tl.full([{self._rows}, 1], {_NOTHING}, tl.float32)", (self._rows, 1)
        )
        total = scope.assign("total", f"tl.full([{self._rows}, 1], 0, tl.float32)", top.shape)
        mixed = scope.assign("mixed", f"tl.full({list(lanes.shape)}, 0, tl.float32)", lanes.shape)
        halvings, first = self._halvings(), scope.names.fresh("first")
        with self._accesses.block(f"for {first} in range({self._window(rows)}, {self._keys}):"):
            # Keys are loaded as rows, as they lie in memory, and then transposed.
            down = self._block(a.key, self._keys, 0, first)
            k = self._scope.matrix(
                a.k, (self._keys, depth), [*down, *self._block(a.depth, depth, 1)]
            )
            v = self._scope.matrix(a.v, (self._keys, lanes.shape[1]), [*down, *columns])
            shape = self._rows, self._keys
            zeros = f"tl.full({list(shape)}, 0, tl.float32)"
            text = f"gpu.dot({q}, tl.trans({k}), {zeros})"
            scope.known[a.dot.results[0]] = scope.assign("product", text, shape)
            along = self._block(a.key, self._keys, 1, first)
            self._forget_expressions()
            self._write_body(a.scoring, Lanes(shape, (*rows, *along)))
            score = self._operations.tile(a.score).spread(shape).text
            if along:
                score = f"tl.where({along[0]}, {score}, {_NOTHING})"
            state = f"{top}, {total}, {mixed}"
            scope.out.line(f"{state} = lib.attend({state}, {score}, {v}, {halvings})")
        # The running maximum ignores a NaN, but the total propagates it.
        text = f'tl.where(({total} != {total}) & ({top} != float("inf")), {total}, {top})'
        top = scope.assign("top", text, top.shape)
        text = f"{mixed} * lib.reciprocal_or_one({total})"
        mean = scope.assign("mean", text, mixed.shape)
        total = scope.assign("total", f"{total} * tl.exp2({halvings})", top.shape)
        text = f'tl.where(tl.abs({top}) == float("inf"), {top}, {top} + tl.log({total}))'
        results = mean, scope.assign("log_sum_exp", text, top.shape), top, total
        scope.known.update(zip(a.attend.results, results, strict=True))
        self._write_body(a.nest.body[start + 1 :], lanes)

    def _halvings(self) -> Tile:
        """How often to halve the weights, so that no sum overflows where the mean does not.

        Sums of f16 values cannot overflow, and weights in f16 would lose their digits.
        """
        attention, scope = self._attention, self._scope
        keys = f"tl.full([1, 1], 0, tl.float32) + {scope.typed(attention.key.extent)}"
        text = (
            "tl.full([1, 1], 0, tl.float32)"
            if attention.v.dtype is DType.F16
            else f"tl.ceil(tl.log2({keys}))"
        )
        return scope.assign("halvings", text, (1, 1))

    def _forget_expressions(self) -> None:
        self._scope.known = {k: v for k, v in self._scope.known.items() if not isinstance(k, str)}

    def _enter_rows(self, program: Tile) -> list[Tile]:
        """Define the batch and the queries. Late queries go first: they see the most keys."""
        a, scope = self._attention, self._scope
        counts = [axis.extent for axis in a.batches]
        counts += [] if a.query is None else [ceil_divide(a.query.extent, self._rows)]
        number = Axis("tile", product(counts))
        scope.known[number] = program
        at = [number.index // product(counts[n + 1 :]) % count for n, count in enumerate(counts)]
        for axis, position in zip(a.batches, at, strict=False):
            scope.known[axis] = scope.assign(axis.name, scope.typed(position))
        if a.query is None:
            return [
                scope.assign("only", f"tl.arange(0, {self._rows})[:, None] < 1", (self._rows, 1))
            ]
        first = scope.typed((counts[-1] - 1 - at[-1]) * self._rows)
        return self._block(a.query, self._rows, 0, first.text)

    def _block(self, axis: Axis, block: int, dimension: int, first: str = "") -> list[Tile]:
        """Define an axis as a block along one dimension, and give its mask if it needs one."""
        scope, shape = self._scope, (block, 1) if dimension == 0 else (1, block)
        steps = f"tl.arange(0, {block}).to({scalars.type_name(scope.index_type)})"
        steps += "[:, None]" if dimension == 0 else "[None, :]"
        scope.known[axis] = scope.assign(axis.name, f"{first} + {steps}" if first else steps, shape)
        if access.divisor(axis.extent) % block == 0 and (first or axis.extent == block):
            return []
        inside = f"{scope.known[axis]} < {scope.index(axis.extent)}"
        return [scope.assign(f"{axis.name}_inside", inside, shape)]

    def _window(self, rows: Sequence[Tile]) -> str:
        """The bounds of the loop over keys."""
        scope, keys = self._scope, self._scope.typed(self._attention.key.extent)
        if (window := self._attention.window) is None:
            return f"0, {keys}"
        first, limit = (scope.value(end).spread((self._rows, 1)).text for end in window)
        if rows:
            first, limit = (
                f"tl.where({rows[0]}, {first}, 2147483647)",
                f"tl.where({rows[0]}, {limit}, 0)",
            )
        high = scope.assign("high", f"tl.minimum(lib.highest(tl.maximum({limit}, 0)), {keys})")
        # Never far past the end: loads run ahead of the loop, and its counter must not wrap.
        low = scope.assign("low", f"tl.minimum(-lib.highest(-tl.maximum({first}, 0)), {high})")
        return f"{low} // {self._keys} * {self._keys}, {high}"
