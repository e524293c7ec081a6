"""One nest as Triton statements: a program takes a tile of rows, and runs each stage over it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from polyfuse.sdk import (
    Axis,
    Buffer,
    Const,
    DType,
    Index,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Loop,
    Op,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    Value,
    access,
    as_index,
    ceil_divide,
    product,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import Tiling
from polyfuse.targets.cuda.operations import WIDE_TILE, Operations
from polyfuse.targets.cuda.reductions import Accumulator, Extent, Joins, merge_simple
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape, conjunction
from polyfuse.targets.cuda.tile_accesses import Lanes, TileAccesses

_WIDEST_VECTOR = 8  # elements


class NestWriter:
    """The tile's dimensions are the blocked axes of the rows, then those of the widest stage."""

    def __init__(
        self,
        nest: Loop,
        tiling: Tiling,
        scope: Scope,
        joins: Joins,
        threads: int,
        in_pairs: bool = False,
    ) -> None:
        self._nest, self._tiling, self._scope, self._joins = nest, tiling, scope, joins
        self._threads, self._accesses = threads, TileAccesses(nest, scope)
        self._row_rank = _count_blocked(tiling.rows)
        self._rank = self._row_rank + max(map(_count_blocked, tiling.stages), default=0)
        self._blocks = dict(zip(nest.stages, tiling.stages, strict=True))
        self._operations = Operations(nest, scope, threads, in_pairs)
        self._locals: dict[Buffer, Value] = {}
        self._sums: dict[Store, Tile] = {}
        self._stage: Loop | None = None
        self._contiguous = access.dominant_axis(nest) if nest.stages else None

    def write(self, program: Tile) -> None:
        if self._tiling.programs is None:
            self._write_tile(program)
            return
        scope, rows = self._scope, self._shape(self._tiling.rows, 0)
        for stage, blocks in self._blocks.items():
            shape = self._stage_shape(rows, blocks)
            for store in stage.accesses:
                if isinstance(store, Store) and store.buffer.name in self._tiling.sums:
                    zero = scalars.constant(Const(0, store.buffer.dtype), shape)
                    self._sums[store] = scope.assign("sum", zero, shape)
        tile_id, steps = scope.names.fresh("tile_id"), self._own_tiles(program)
        with self._accesses.block(f"for {tile_id} in {steps}:"):
            self._write_tile(Tile(tile_id))
        for store, total in self._sums.items():
            self._write_sum(store, total, program)

    def _own_tiles(self, program: Tile) -> str:
        """The range of tiles that a program takes, where a fixed number of programs share them."""
        tiles = self._scope.typed(self._tiling.tiles(self._nest))
        return f"range({program}, {tiles}, {self._tiling.programs})"

    def _is_ragged(self, axis: Axis, block: int) -> bool:
        return access.divisor(axis.extent) % block != 0

    def _write_sum(self, store: Store, total: Tile, program: Tile) -> None:
        text, buffer, first = total.text, store.buffer, store.address.constant
        length = buffer.span // (self._tiling.programs or 1)
        for _ in range(self._row_rank):
            text = f"gpu.reduce({text}, 0, lib.add, keep_dims=False)"
        column = self._scope.assign("column", f"{first} + tl.arange(0, {total.shape[-1]})")
        pointer = f"{self._scope.known[buffer]} + ({program} * {length} + {column})"
        self._scope.out.line(f"tl.store({pointer}, {text}, {column} < {length})")

    def _starts(self, tile: Tile) -> list[Index]:
        """Where along each axis the tile with this number starts."""
        axes, blocks = self._nest.axes, self._tiling.rows
        counts = [ceil_divide(axis.extent, block) for axis, block in zip(axes, blocks, strict=True)]
        number = Axis("tile", product(counts))
        self._scope.known[number] = tile
        starts = []
        for at, (count, block) in enumerate(zip(counts, blocks, strict=True)):
            position = number.index // product(counts[at + 1 :]) % count
            starts.append(position * block if count != 1 else as_index(0))
        return starts

    def _write_tile(self, tile: Tile) -> None:
        scope, axes, blocks = self._scope, self._nest.axes, self._tiling.rows
        starts = self._starts(tile)
        lanes = self._enter(
            axes, blocks, [scope.typed(x) if x != 0 else None for x in starts], Lanes()
        )
        if not self._has_ragged_vector():
            self._write_body(self._nest.body, lanes)
            return
        # Triton loads a vector only under a mask that it knows to be the same for all of it.
        whole = scope.test(axes[-1].extent - starts[-1] - blocks[-1])
        with self._accesses.block(f"if {whole}:"):
            self._write_body(self._nest.body, Lanes(lanes.shape, lanes.masks[:-1]))
        with self._accesses.block("else:"):
            self._write_body(self._nest.body, lanes)

    def _has_ragged_vector(self) -> bool:
        """Whether a long run of elements ends in the middle of a vector."""
        if self._nest.stages or len(self._nest.axes) != 1:
            return False
        extent, block = self._nest.axes[0].extent, self._tiling.rows[0]
        is_long = extent.hint >= 8 * block and block >= WIDE_TILE * self._threads
        return is_long and access.divisor(extent) % _WIDEST_VECTOR != 0

    def _shape(self, blocks: Sequence[int], first: int) -> tuple[int, ...]:
        blocked = tuple(block for block in blocks if block > 1)
        return (
            (1,) * first + blocked + (1,) * (self._rank - first - len(blocked)) if blocked else ()
        )

    def _stage_shape(self, rows: tuple[int, ...], blocks: Sequence[int]) -> tuple[int, ...]:
        own = self._shape(blocks, self._rank - _count_blocked(blocks))
        return common_shape([Tile("", rows), Tile("", own)])

    def _enter(
        self,
        axes: Sequence[Axis],
        blocks: Sequence[int],
        starts: Sequence[Tile | None],
        outer: Lanes,
    ) -> Lanes:
        """Define each axis as its block of positions from its start."""
        scope, masks, tiles = self._scope, list(outer.masks), [Tile("", outer.shape)]
        dimension = 0 if self._stage is None else self._rank - _count_blocked(blocks)
        for axis, block, start in zip(axes, blocks, starts, strict=True):
            if block == 1:
                text = f"tl.cast({start or 0}, {scalars.type_name(scope.index_type)})"
                scope.known[axis] = scope.assign(
                    axis.name, start if start and self._stage is None else text
                )
                continue
            text = scope.steps(block, dimension, self._rank)
            shape = self._shape([block], dimension)
            tiles.append(scope.share(axis.name, f"{start} + {text}" if start else text, shape))
            scope.known[axis], dimension = tiles[-1], dimension + 1
            if self._is_ragged(axis, block):
                inside = f"{tiles[-1]} < {scope.index(axis.extent)}"
                masks.append(scope.share(f"{axis.name}_inside", inside, shape))
        return Lanes(common_shape(tiles), tuple(masks))

    def _write_stage(self, stage: Loop, rows: Lanes) -> None:
        scope, blocks = self._scope, self._blocks[stage]
        pairs = list(zip(stage.axes, blocks, strict=True))
        looped = [axis for axis, block in pairs if not fits(axis.extent, block)]
        if not self._row_rank:
            self._rank = _count_blocked(blocks)
        dimensions = tuple(range(self._rank - _count_blocked(blocks), self._rank))
        extent = Extent(self._stage_shape(rows.shape, blocks), rows.shape, dimensions, bool(looped))
        scans = {
            s: Accumulator(s, scope, self._joins, extent) for s in stage.body if isinstance(s, Scan)
        }
        reductions = merge_simple([s for s in stage.body if isinstance(s, Reduce)])
        accumulators = [
            Accumulator(reduction, scope, self._joins, extent) for reduction in reductions
        ]
        self._accesses.flush()
        self._stage = stage
        with ExitStack() as loops:
            starts: list[Tile | None] = []
            for axis, block in pairs:
                starts.append(Tile(scope.names.fresh("start")) if axis in looped else None)
                if axis in looped:
                    steps = self._range(axis.extent, block, axis is looped[-1])
                    loops.enter_context(self._accesses.block(f"for {starts[-1]} in {steps}:"))
            lanes = self._enter(stage.axes, blocks, starts, rows)
            for statement in stage.body:
                self._write_statement(statement, lanes)
                if isinstance(statement, Scan):
                    scans[statement].scan()
            for accumulator in accumulators:
                accumulator.accumulate(conjunction(lanes.masks[len(rows.masks) :]))
            self._accesses.flush()
        self._stage = None
        for accumulator in accumulators:
            accumulator.finish()

    def _range(self, extent: Index, block: int, innermost: bool) -> str:
        limit = self._scope.typed(extent) if extent.hint >= 1 << 30 else self._scope.index(extent)
        if innermost and self._tiling.unroll > 1:
            return f"tl.range(0, {limit}, {block}, loop_unroll_factor={self._tiling.unroll})"
        return f"range(0, {limit}, {block})"

    def _write_body(self, body: Iterable[Statement], lanes: Lanes) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                self._write_stage(statement, lanes)
            else:
                self._write_statement(statement, lanes)
        self._accesses.flush()

    def _write_statement(self, statement: Statement, lanes: Lanes) -> None:
        scope = self._scope
        match statement:
            case Op():
                self._operations.write(statement)
            case Reduce() | Scan():
                for value in statement.values:
                    self._operations.tile(value)
            case Load():
                self._load(statement, lanes)
            case Store():
                self._store(statement, lanes)
            case IndexTest():
                tile = scope.test(statement.index)
                scope.known[statement] = scope.share("holds", tile, tile.shape)
            case IndexValue():
                small = max(map(abs, statement.index.interval)) < 2**31
                wide = statement.dtype is DType.I64 and scope.index_type is DType.I32 and not small
                tile = scope.index(statement.index, wide)
                text = f"tl.cast({tile}, {scalars.type_name(statement.dtype)})"
                scope.known[statement] = scope.share("position", text, tile.shape)
            case Indirect():
                tile, top = scope.value(statement.value), scope.index(statement.extent - 1)
                text = f"tl.maximum(tl.minimum({tile}, {top}), 0)"
                text += f".to({scalars.type_name(scope.index_type)})"
                scope.known[statement] = scope.share(statement.name, text, tile.shape)

    def _load(self, load: Load, lanes: Lanes) -> None:
        if load.buffer.role is not Role.LOCAL:
            tile = self._accesses.load(load, lanes, self._is_contiguous(load), self._eviction(load))
            self._scope.known[load] = tile
        elif load.mask is None:
            self._operations.alias(load, self._locals[load.buffer])
        else:
            tile = self._operations.tile(self._locals[load.buffer])
            self._scope.known[load] = self._or_zero(tile, [load.mask], load.dtype)

    def _or_zero(self, tile: Tile, masks: Sequence[Value | Tile | None], dtype: DType) -> Tile:
        mask = conjunction(self._scope.value(m) if isinstance(m, Value) else m for m in masks)
        if mask is None:
            return tile
        text = f"tl.where({mask}, {tile}, {scalars.literal(Const(dtype.convert(0), dtype))})"
        return self._scope.assign("kept", text, common_shape([tile, mask]))

    def _is_contiguous(self, load: Load) -> bool:
        axis = self._contiguous
        return self._stage is not None and axis is not None and access.step(load.address, axis) == 1

    def _eviction(self, load: Load) -> str:
        """Keep in the cache what a later stage will load again, and only until it has."""
        readers = [
            stage
            for stage, blocks in self._blocks.items()
            if not all(map(fits, (axis.extent for axis in stage.axes), blocks))
            and any(x.buffer is load.buffer for x in stage.accesses)
        ]
        if self._stage not in readers:
            return ""
        if len(readers) < 2 or load.address.symbols.isdisjoint(self._nest.axes):
            return ""
        return "evict_first" if self._stage is readers[-1] else "evict_last"

    def _store(self, store: Store, lanes: Lanes) -> None:
        if store.buffer.role is Role.LOCAL:
            self._locals[store.buffer] = store.value
            return
        value = self._operations.tile(store.value)
        if store in self._sums:
            term = self._or_zero(value, [*lanes.masks, store.mask], store.buffer.dtype)
            self._scope.out.line(f"{self._sums[store]} += {term}")
        else:
            self._accesses.store(store, lanes)


def fits(extent: Index, block: int) -> bool:
    """Whether one block is sure to cover an axis."""
    return extent.interval[1] <= block


def _count_blocked(blocks: Sequence[int]) -> int:
    return sum(block > 1 for block in blocks)
