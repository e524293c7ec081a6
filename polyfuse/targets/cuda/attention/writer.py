"""Attention in Triton: each program holds a block of queries, and loops over blocks of keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.sdk import (
    Attend,
    Axis,
    BlockAttention,
    Const,
    DType,
    Index,
    Load,
    Op,
    Statement,
    Value,
    access,
    as_index,
    ceil_divide,
    product,
    unmasked,
    unravel,
)
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import SMALLEST_DOT, WARP, Tiling
from polyfuse.targets.cuda.matmuls.form import Side
from polyfuse.targets.cuda.matmuls.operands import Block, OperandWriter
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.operations import Operations
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape, conjunction
from polyfuse.targets.cuda.tile_accesses import Lanes

_NOTHING = 'float("-inf")'
_BATCHES_AT_ONCE = 8  # whose keys and values L2 holds
_SEARCHED_AT_ONCE = 256
_STEPS_TO_PEEL = 4


def whole(axis: Axis | None) -> int:
    """The length of a tile that holds all of a depth, or of the columns."""
    return 1 if axis is None else max(power_above(axis.extent.interval[1]), SMALLEST_DOT)


class AttentionWriter(NestWriter):
    """Tiles have queries down their first dimension, and keys or columns along their second.

    One of two settings says how to pass over keys that are not needed. `lists` names the buffer
    of the blocks to visit. With `searches`, a program finds its first and last key itself.
    If there are `parts`, those are the nest's first axis, and take turns at the blocks of keys.
    """

    def __init__(
        self,
        attention: BlockAttention,
        tiling: Tiling,
        scope: Scope,
        joins: Joins,
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(attention.nest, tiling, scope, joins, settings["warps"] * WARP)
        self._attention, self._settings, self._contiguous = attention, settings, None
        self._keys, self._rows = tiling.stages[0]
        self._first_query = as_index(0)
        self._row_masks: list[Tile] = []
        self._places: dict[Axis, Index] = {}  # as the start of a block and a lane
        self._queries: list[Tile] = []
        self._state: list[Tile] = []

    def write(self, program: Tile) -> None:
        a, scope = self._attention, self._scope
        self._enter_rows(program)
        self._queries = [
            self._operand(a, x.queries, x.depth, a.query, self._first_query) for x in a.products
        ]
        shape = self._rows, whole(a.column)
        self._state = [self._filled("sum", "0", shape) for _ in a.sums]
        if a.attend is not None:
            top, total = (
                self._filled(*x, (self._rows, 1)) for x in (("top", _NOTHING), ("total", "0"))
            )
            self._state = [top, total, *self._state, self._halvings()]
        self._write_loops()
        if a.attend is not None:
            scope.known.update(zip(a.attend.results, self._softmax_results(), strict=True))
        else:
            scope.known.update(
                zip((x.statement.results[0] for x in a.sums), self._state, strict=True)
            )
        columns = [] if a.column is None else self._block(a.column, shape[1], 1, as_index(0))
        epilogue = [s for s in a.nest.body if s is not a.stage and not self._is_list(s)]
        self._write_body(epilogue, Lanes(shape, (*self._row_masks, *columns)))

    def _filled(self, wish: str, number: str, shape: tuple[int, int]) -> Tile:
        return self._scope.assign(wish, f"tl.full({list(shape)}, {number}, tl.float32)", shape)

    def _scalar(self, wish: str, text: object, extent: Index) -> Index:
        """A number that is computed as text, for use in indices."""
        tile = self._scope.assign(wish, text)
        self._scope.known[axis := Axis(tile.text, extent)] = tile
        return axis.index

    def _enter_rows(self, program: Tile) -> None:
        """Define the batch and the queries. Blocks that a causal mask gives most work go first."""
        a, scope = self._attention, self._scope
        batches, blocks = product(x.extent for x in a.batches), ceil_divide(a.queries, self._rows)
        together = math.gcd(access.divisor(batches), _BATCHES_AT_ONCE) if blocks != 1 else 1
        number = self._scalar("tile", program, batches * blocks)
        group, block, member = unravel(number, [batches // together, blocks, as_index(together)])
        places = unravel(group * together + member, [axis.extent for axis in a.batches])
        for axis, place in zip(a.batches, places, strict=True):
            scope.known[axis] = scope.assign(axis.name, scope.typed(place))
        if a.query is None:
            only = f"tl.arange(0, {self._rows})[:, None] < 1"
            self._row_masks = [scope.assign("only", only, (self._rows, 1))]
            return
        if blocks != 1:
            block = block if _is_transposed(a) else blocks - 1 - block
            self._first_query = self._scalar("block", scope.typed(block), blocks) * self._rows
        self._row_masks = self._block(a.query, self._rows, 0, self._first_query)

    def _block(self, axis: Axis, length: int, dimension: int, first: Index) -> list[Tile]:
        """Define an axis as a block along one dimension, and give its mask if it needs one."""
        scope, shape = self._scope, (length, 1) if dimension == 0 else (1, length)
        steps = scope.steps(length, dimension, 2)
        text = steps if first == 0 else f"{scope.index(first)} + {steps}"
        scope.known[axis] = scope.share(axis.name, text, shape)
        lane = Axis(f"lane_{dimension}", length)
        scope.known[lane], self._places[axis] = Tile(steps, shape), first + lane.index
        if access.divisor(axis.extent) % length == 0:
            return []
        inside = f"{scope.known[axis]} < {scope.index(axis.extent)}"
        return [scope.share(f"{axis.name}_inside", inside, shape)]

    def _load(self, load: Load, lanes: Lanes) -> None:
        """A table of blocks has one element for a tile, which shows only in terms of lanes."""
        is_divided = any(load.address.compounds())
        moved = replace(load, address=load.address.substitute(self._places)) if is_divided else load
        super()._load(moved, lanes)
        self._scope.known[load] = self._scope.known[moved]

    def _operand(
        self,
        a: BlockAttention,
        value: Value,
        along: Axis,
        axis: Axis | None,
        first: Index,
        is_whole: bool = False,
    ) -> Tile:
        """A block of an operand, with zeros past its ends, unless it `is_whole` along `axis`."""
        line = Axis("line", self._keys if axis is a.key else self._rows)
        term = Axis("term", whole(along))
        places = {} if axis is None else {axis: first + line.index}
        inside = [along.extent - 1 - term.index]
        if axis is not None and not is_whole and self._is_ragged(axis, line.extent.constant):
            inside.append(axis.extent - 1 - places[axis])
        side = Side((value,), tuple(a.body_of([value])), tuple(places), (along,))
        block = Block((line, term), places, [term.index], inside, inside)
        return OperandWriter(side, block, self._scope, self._joins, self._threads).tiles(slice(1))[
            0
        ]

    def _write_loops(self) -> None:
        a, scope, keys = self._attention, self._scope, self._attention.key.extent
        blocks, parts = ceil_divide(keys, self._keys), self._settings.get("parts", 1)
        if (lists := next(filter(self._is_list, a.nest.body), None)) is not None:
            assert isinstance(lists, Load)
            start = lists.address.substitute({a.query: self._first_query})
            line = scope.assign("line", f"{scope.known[lists.buffer]} + {scope.typed(start)}")
            counts = [scope.assign("count", f"tl.load({line} + {n})") for n in range(2)]
            for n, (form, count) in enumerate(zip((a, unmasked(a)), counts, strict=True)):
                entries = f"{line} + {scope.typed(2 + n * blocks)}"
                self._write_loop(form, f"0, {count}", f"tl.load({entries} + {{}})", is_whole=n > 0)
        elif parts > 1 or self._settings.get("searches"):
            part = a.nest.axes[0].index if parts > 1 else as_index(0)
            steps = ceil_divide(blocks - part, parts)
            found = self._search(part, parts) if self._settings.get("searches") else None
            self._write_loop(
                a, found or f"0, {scope.typed(steps)}", f"{{}} * {parts} + {scope.index(part)}"
            )
        elif self._is_ragged(a.key, self._keys) and blocks.hint >= _STEPS_TO_PEEL:
            middle = scope.typed(keys // self._keys)
            self._write_loop(a, f"0, {middle}", "{}", is_whole=True)
            self._write_loop(a, f"{middle}, {scope.typed(blocks)}", "{}")
        else:
            self._write_loop(a, f"0, {scope.typed(blocks)}", "{}")

    def _is_list(self, statement: Statement) -> bool:
        return isinstance(statement, Load) and statement.buffer.name == self._settings.get("lists")

    def _search(self, part: Index, parts: int) -> str:
        """The range of a program's own blocks, from the first that it needs to the last."""
        a, scope = self._attention, self._scope
        length = ceil_divide(a.key.extent, self._keys * parts) * self._keys
        low, high = (
            scope.assign(*x)
            for x in (("low", scope.typed(length)), ("high", scope.typed(length * 0)))
        )
        lane, start = Axis("lane", length + _SEARCHED_AT_ONCE), scope.names.fresh("start")
        shape = 1, power_above(min(length.interval[1], _SEARCHED_AT_ONCE))
        with self._accesses.block(f"for {start} in range(0, {scope.typed(length)}, {shape[1]}):"):
            scope.known[lane] = scope.assign(
                "lane", f"{start} + {scope.steps(shape[1], 1, 2)}", shape
            )
            key = (lane.index // self._keys * parts + part) * self._keys + lane.index % self._keys
            scope.known[a.key] = scope.assign(a.key.name, scope.index(key), shape)
            inside = scope.assign("inside", scope.test(a.key.extent - 1 - a.key.index), shape)
            lanes = Lanes((self._rows, shape[1]), (*self._row_masks, inside))
            self._write_body(a.body_of(a.conditions), lanes)
            tests = [*map(scope.value, a.conditions), inside]
            counts = scope.assign(
                "counts", conjunction([*tests, *lanes.masks_for(common_shape(tests))])
            )
            lanes_at = scope.known[lane]
            scope.out.line(
                f"{low} = tl.minimum({low}, -lib.highest(tl.where({counts}, -{lanes_at}, -{low})))"
            )
            scope.out.line(
                f"{high} = tl.maximum({high}, lib.highest(tl.where({counts}, {lanes_at} + 1, 0)))"
            )
        return f"{low} // {self._keys}, ({high} + {self._keys - 1}) // {self._keys}"

    def _write_loop(
        self, a: BlockAttention, steps: str, block: str, is_whole: bool = False
    ) -> None:
        """`block` gives the block's number, with the step in place of its braces."""
        scope, step = self._scope, self._scope.names.fresh("step")
        operations, self._operations = self._operations, _Scoring(a, scope, self._threads)
        rows = Lanes((self._rows, self._keys), tuple(self._row_masks))
        early = {*a.body_of(a.scoring), *(x.weight for x in a.sums)}
        self._write_body([s for s in a.nest.body if s in early], rows)
        with self._accesses.block(f"for {step} in range({steps}):"):
            text = f"tl.cast({block.format(step)}, {scalars.type_name(scope.index_type)})"
            first = (
                self._scalar("key_block", text, ceil_divide(a.key.extent, self._keys)) * self._keys
            )
            for x, queries in zip(a.products, self._queries, strict=True):
                keys = self._operand(a, x.keys, x.depth, a.key, first, is_whole)
                zeros = f"tl.full({list(rows.shape)}, 0, tl.float32)"
                text = f"gpu.dot({queries}, tl.trans({keys}), {zeros})"
                scope.known[x.result] = scope.assign("product", text, rows.shape)
            values = [
                self._operand(a, x.values, a.column, a.key, first, is_whole)
                for x in a.sums
                if x.values is not None and a.column is not None
            ]
            inside = self._block(a.key, self._keys, 1, first)[: 0 if is_whole else 1]
            self._write_body(a.scoring, Lanes(rows.shape, (*rows.masks, *inside)))
            counts = None if a.counts is None else scope.value(a.counts)
            self._add_block(a, values, conjunction([*inside, counts]))
        del self._places[a.key]
        self._operations = operations

    def _add_block(self, a: BlockAttention, values: Sequence[Tile], counts: Tile | None) -> None:
        scope, shape = self._scope, (self._rows, self._keys)
        for number, x in enumerate(a.sums):
            weights = self._operations.wide(x.weight).spread(shape).text
            if counts is not None:
                weights = f"tl.where({counts}, {weights}, {_NOTHING if a.attend else 0.0})"
            if isinstance(x.statement, Attend):
                top, total, mixed, halvings = self._state
                found, scale = (scope.names.fresh(wish) for wish in ("weights", "scale"))
                given = f"{top}, {total}, {weights}, {halvings}"
                scope.out.line(f"{top}, {total}, {found}, {scale} = lib.attend({given})")
                if x.factor is not None:  # Past the last key it may be a NaN.
                    factor = f"{found} * {scope.value(x.factor)}"
                    found = factor if counts is None else f"tl.where({counts}, {factor}, 0.0)"
                scope.out.line(f"{mixed} = gpu.dot({found}, {values[0]}, {mixed} * {scale})")
            elif values:
                total = self._state[number]
                scope.out.line(f"{total} = gpu.dot({weights}, {values[number]}, {total})")
            else:
                row_sums = f"gpu.reduce({weights}, 1, lib.add, keep_dims=True)"
                scope.out.line(f"{self._state[number]} += {row_sums}")

    def _halvings(self) -> Tile:
        """How often to halve the weights, so that no sum overflows where the mean does not.

        Sums of f16 values cannot overflow, and weights in f16 would lose their digits.
        """
        attention, scope = self._attention, self._scope
        text = "tl.full([1, 1], 0, tl.float32)"
        if attention.operands[-1].dtype is not DType.F16:
            text = f"tl.ceil(tl.log2({text} + {scope.typed(attention.key.extent)}))"
        return scope.assign("halvings", text, (1, 1))

    def _softmax_results(self) -> list[Tile]:
        scope, (top, total, mixed, halvings) = self._scope, self._state
        # The running maximum ignores a NaN, but the total propagates it.
        text = f'tl.where(({total} != {total}) & ({top} != float("inf")), {total}, {top})'
        top = scope.assign("top", text, top.shape)
        mean = scope.assign("mean", f"{mixed} * lib.reciprocal_or_one({total})", mixed.shape)
        total = scope.assign("total", f"{total} * tl.exp2({halvings})", top.shape)
        text = f'tl.where(tl.abs({top}) == float("inf"), {top}, {top} + tl.log({total}))'
        return [mean, scope.assign("log_sum_exp", text, top.shape), top, total]


def _is_transposed(a: BlockAttention) -> bool:
    """Whether the rows are the model's keys: a gradient that loads no statistic for each row."""
    early = a.body_of(a.scoring)
    loads = (x for x in a.nest.body if isinstance(x, Load) and x in early and x.dtype is DType.F32)
    return a.attend is None and not any(a.query in x.address.symbols for x in loads)


class _Scoring(Operations):
    """Where the weights are then rounded to halves, scores take quicker functions than usual.

    Their errors are a few ulps of an f32, or for `tanh` of 1.
    """

    def __init__(self, attention: BlockAttention, scope: Scope, threads: int) -> None:
        super().__init__(attention.nest, scope, threads)
        is_rounded = all(x.dtype.is_half for x in attention.operands)
        self._rough = attention.scored if is_rounded else frozenset()

    def write(self, op: Op) -> None:
        match op.op if op in self._rough and op.dtype is DType.F32 else None, op.args:
            case "exp" | "tanh", (x,):
                self._scope.known[op] = self._call(op.op, f"lib.rough_{op.op}", self.tile(x))
            case "div", (x, Const(divisor)) if 1e-30 < abs(divisor) < 1e30:
                text = f"{self.tile(x)} * {1 / divisor!r}"
                self._scope.known[op] = self._scope.share("scaled", text, self.tile(x).shape)
            case _:
                super().write(op)
