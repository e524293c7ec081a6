"""One step's tile of a matmul's operand: its body, evaluated for a block of lines and of depth."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from polyfuse.sdk import (
    Argument,
    Axis,
    Buffer,
    Copier,
    Index,
    IndexValue,
    Indirect,
    Load,
    Loop,
    NestBuilder,
    Slot,
    Statement,
    Value,
    access,
    as_index,
    needed_for,
    nonnegative,
    operands,
    unravel,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import Tiling
from polyfuse.targets.cuda.matmuls.form import Side, is_table
from polyfuse.targets.cuda.matmuls.halves import Halves, joined
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape, conjunction
from polyfuse.targets.cuda.tile_accesses import Lanes

_COPIED_BYTES, _MOST_PIECES = 4, 32


@dataclass(frozen=True)
class Block:
    """A part of an operand. `lanes` has an axis for each dimension of its tile, the depth's last.

    `places` gives the nest's axes in terms of those, and `positions` the depth, for each of the
    terms that a lane takes. Memory may be read where all of `inside` are at least 0, and they fall
    along every lane. A term counts if all of `counted` are at least 0 too.
    """

    lanes: tuple[Axis, ...]
    places: Mapping[Axis, Index]
    positions: Sequence[Index]
    inside: Sequence[Index]
    counted: Sequence[Index]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(lane.extent.constant for lane in self.lanes)


def define_lane(scope: Scope, lane: Axis, dimension: int, rank: int) -> None:
    length = lane.extent.constant
    shape = tuple(length if d == dimension else 1 for d in range(rank))
    scope.known[lane] = scope.share(lane.name, scope.steps(length, dimension, rank), shape)


def lane_index(lane: Axis) -> Index:
    return as_index(0) if lane.extent == 1 else lane.index


class OperandWriter(NestWriter):
    """Triton computes a tile in the layout of `tl.dot` only if it comes from constants and loads
    alone, each either small or copied ahead. Any other goes through shared memory, a term at a
    time, and takes five times as long.

    So each element is loaded once, and repeated in registers for the lanes that share it.
    """

    def __init__(self, side: Side, block: Block, scope: Scope, joins: Joins, threads: int) -> None:
        builder, self._block = NestBuilder([]), block
        self._terms: list[list[Value]] = [[] for _ in side.values]
        kept = Buffer.dense("terms", side.values[0].dtype, [1 << 10])  # from being dropped as dead
        reduced = _from_prologue(side, block, scope)
        for position in block.positions:
            depth = unravel(position, [axis.extent for axis in side.depth])
            copier = Copier(builder, {**block.places, **dict(zip(side.depth, depth, strict=True))})
            copier.values |= reduced
            copier.copy(side.body)
            for terms, value in zip(self._terms, side.values, strict=True):
                terms.append(builder.place(copier.value(value)))
                builder.store(kept, [0], terms[-1])
        super().__init__(builder.finish(), Tiling(()), scope, joins, threads)
        self._written: set[Statement] = set()
        for dimension, lane in enumerate(block.lanes):
            define_lane(scope, lane, dimension, len(block.lanes))

    def tiles(self, fields: slice) -> list[Tile]:
        """For each dot, the tile with these of each lane's terms, and zeros where none counts."""
        return [self._tile(terms[fields]) for terms in self._terms]

    def _tile(self, terms: Sequence[Value]) -> Tile:
        scope, block, first = self._scope, self._block, terms[0]
        shape = *block.shape[:-1], block.shape[-1] * len(terms)
        if isinstance(first, Load) and len(terms) == 1:
            for statement in needed_for([first], self._nest.body)[:-1]:
                self._write_once(statement)
            masks = self._tests([*block.inside, *block.counted])
            pointer = self._pointer(first, first.address)
            whole = common_shape([Tile("", (1,) * (len(shape) - 2) + shape[-2:]), pointer])
            return self._loaded(first, pointer.spread(whole), masks).spread(shape)
        tile = Halves(scope, first.dtype, shape, self._single).tile(terms)
        if (counted := conjunction(self._tests(block.counted))) is None:
            return tile.spread(shape)
        counted = self._repeated(counted.spread(block.shape), len(shape) - 1, len(terms))
        bits = scalars.same_width_integer(first.dtype)
        text = f"tl.where({counted}, {scalars.bitcast(tile.spread(shape).text, bits)}, 0)"
        return scope.assign("counted", scalars.bitcast(text, first.dtype), shape)

    def _single(self, value: Value) -> Tile:
        for statement in needed_for([value], self._nest.body):
            self._write_once(statement)
        return self._operations.tile(value)

    def _write_once(self, statement: Statement) -> None:
        if statement not in self._written:
            self._written.add(statement)
            self._write_statement(statement, Lanes(self._block.shape))
            if isinstance(statement, IndexValue):
                if math.prod((tile := self._scope.known[statement]).shape) < self._threads:
                    self._scope.known[statement] = self._as_loaded(tile)

    def _load(self, load: Load, lanes: Lanes) -> None:
        scope, axes = self._scope, self._block.lanes
        if _is_lookup(load, self._nest):
            scope.known[load] = self._looked_up(load)
            return
        runs = {d: run for d, lane in enumerate(axes) if (run := _run(load, lane)) > 1}
        fewer = [
            Axis(f"{x.name}_run", x.extent // runs[d]) if d in runs else x
            for d, x in enumerate(axes)
        ]
        for dimension in runs:
            define_lane(scope, fewer[dimension], dimension, len(axes))
        coarse = {axes[d]: fewer[d].index * run for d, run in runs.items()}
        count = fewer[-1].extent.constant
        is_small = axes[-1] in coarse and count <= _MOST_PIECES
        if is_small and not self._is_copied_ahead(load, load.address.substitute(coarse), fewer):
            starts = (as_index(n * runs[len(axes) - 1]) for n in range(count))
            tile = joined(
                scope, [self._at(load, coarse | {axes[-1]: start}) for start in starts], 1
            )
        else:
            tile = self._at(load, coarse)
        for dimension, run in runs.items():
            tile = self._repeated(tile, dimension, run)
        scope.known[load] = tile

    def _is_copied_ahead(self, load: Load, address: Index, lanes: Sequence[Axis]) -> bool:
        """Triton needs four aligned bytes for each thread, or else fewer elements than threads."""
        count = math.prod(lane.extent.constant for lane in lanes if lane in address.symbols)
        least = max(_COPIED_BYTES // load.dtype.itemsize, 1)
        vectors = (x for x in lanes if address.stride(x) == 1 and x.extent.constant >= least)
        is_aligned = any(access.divisor(address - lane.index) % least == 0 for lane in vectors)
        return (
            least == 1 or count < self._threads or (is_aligned and count >= least * self._threads)
        )

    def _at(self, load: Load, places: Mapping[Axis, Index]) -> Tile:
        """The load for only these places of the lanes."""
        lanes, pointer = self._block.lanes, self._pointer(load, load.address.substitute(places))
        own = None if load.mask is None else self._scope.value(load.mask)
        shape = common_shape([pointer, own]) or (1,) * len(lanes)
        unused = {lane: as_index(0) for lane, n in zip(lanes, shape, strict=True) if n == 1}
        masks = self._tests(
            [index.substitute({**unused, **places}) for index in self._block.inside]
        )
        return self._loaded(load, pointer.spread(shape), masks)

    def _looked_up(self, load: Load) -> Tile:
        scope, offset = self._scope, self._scope.typed(load.address)
        table = self._as_loaded(Tile(f"{scope.known[load.buffer]}.to(tl.int64)"))
        text = f"gpu.look_up({table}, {offset}, {scalars.type_name(load.dtype)})"
        return scope.share("entry", text, common_shape([table, offset]))

    def _as_loaded(self, tile: Tile) -> Tile:
        shape = tile.shape or (1,) * len(self._block.lanes)
        return self._scope.share("given", f"gpu.as_loaded({tile.spread(shape)})", shape)

    def _pointer(self, load: Load, address: Index) -> Tile:
        offset = self._scope.typed(address)
        return Tile(f"({self._scope.known[load.buffer]} + {offset})", offset.shape)

    def _tests(self, indices: Sequence[Index]) -> list[Tile]:
        tests = (self._scope.test(index) for index in indices if not nonnegative(index))
        return [replace(test, text=f"({test})") for test in tests]

    def _loaded(self, load: Load, pointer: Tile, masks: Sequence[Tile]) -> Tile:
        own = None if load.mask is None else self._scope.value(load.mask)
        mask = conjunction([*masks, own])
        pointer = pointer.spread(common_shape([pointer, mask]))
        # With its zero spelt in any other way, an operand makes a detour through registers.
        zero = 0.0 if load.dtype.is_float and not load.dtype.is_float8 else 0
        text = f"tl.load({pointer}, {mask}, {zero})" if mask else f"tl.load({pointer})"
        name = f"{self._scope.known[load.buffer]}_at"
        return self._scope.share(name, text + " != 0" * load.dtype.is_bool, pointer.shape)

    def _repeated(self, tile: Tile, dimension: int, times: int) -> Tile:
        if times == 1:
            return tile
        before, (length, *after) = tile.shape[:dimension], tile.shape[dimension:]
        spread = Tile(f"tl.expand_dims({tile}, {dimension + 1})").spread(
            (*before, length, times, *after)
        )
        shape = *before, length * times, *after
        return self._scope.share("repeated", f"tl.reshape({spread}, {list(shape)})", shape)


def _from_prologue(side: Side, block: Block, scope: Scope) -> dict[Value, Value]:
    """The results that the body uses, as arguments whose tiles have the block's dimensions."""
    found: dict[Value, Value] = {}
    for result in dict.fromkeys(x for s in side.body for x in operands(s) if isinstance(x, Slot)):
        tile = scope.known[result]
        if tile.shape and len(block.lanes) > len(tile.shape):
            # After a `reshape`, Triton would give each thread the whole operand, and spill it.
            tile = scope.share("reduced", f"tl.expand_dims({tile}, 0)", (1, *tile.shape))
        scope.known[tile.text, result.dtype] = tile
        found[result] = Argument(tile.text, result.dtype)
    return found


def _run(load: Load, lane: Axis) -> int:
    """How many neighbouring lanes load the same element, if it is some but not all of them."""
    address, run = load.address, lane.extent.constant // 2
    if load.mask is not None or any(isinstance(s, Indirect) for s in address.symbols):
        return 1
    while run > 1 and lane in address.symbols:
        which, within = Axis("which", lane.extent // run), Axis("within", run)
        if within not in address.substitute({lane: which.index * run + within.index}).symbols:
            return run
        run //= 2
    return 1


def _is_lookup(load: Load, nest: Loop) -> bool:
    """Only a load that follows another is sure to stay behind the wait for the kernel before."""
    return is_table(load) and sum(isinstance(s, Load) for s in needed_for([load], nest.body)) > 1
