"""A matmul in Triton: each program sums tiles of the result, and then runs the epilogue on them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.sdk import (
    Axis,
    Const,
    Index,
    IndexValue,
    Loop,
    Store,
    Value,
    access,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    product,
    unravel,
)
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import WARP, Tiling
from polyfuse.targets.cuda.matmuls.descriptors import Descriptor
from polyfuse.targets.cuda.matmuls.form import Side, TiledMatmul
from polyfuse.targets.cuda.matmuls.operands import Block, OperandWriter, lane_index
from polyfuse.targets.cuda.matmuls.packings import Packing, packing_of
from polyfuse.targets.cuda.matmuls.prefetches import write_prefetches
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile
from polyfuse.targets.cuda.tile_accesses import Lanes

_BAND = 8  # rows of tiles that are taken together, so that their operands stay in the cache
_SHALLOWEST_DOT = 32


class MatmulWriter(NestWriter):
    """The settings, besides the tiling, are these.

    `warps_along` is for few rows. Each warp then has a dot of its own, of its part of the tile's
    "depth" or "lines", and the weights are its left operand, which stays in registers.
    `descriptors` lets the TMA copy operands. `flatten` overlaps a tile's loads with the epilogue
    of the one before. `prefetch` is the bytes of weights that a program asks for early. `spans`
    names the buffers that say which rows each batch has, if it is a group.
    """

    def __init__(
        self, nest: Loop, tiling: Tiling, scope: Scope, joins: Joins, settings: Mapping[str, Any]
    ) -> None:
        super().__init__(nest, tiling, scope, joins, settings["warps"] * WARP)
        self._rank, self._contiguous, self._settings = 2, None, settings
        self._lengths = dict(zip(nest.axes, tiling.rows, strict=True))
        form = TiledMatmul.of(nest, grouped=False)
        assert form is not None
        form = replace(form, apart=frozenset(x for x, n in self._lengths.items() if n == 1))
        self._form, (self._step,) = form, tiling.stages[-1]
        self._along: str | None = settings.get("warps_along")
        self._first: dict[Axis, Index] = {}  # where the tile starts
        self._descriptors: dict[Value, tuple[Descriptor, Tile]] = {}
        spans = (x.buffer for x in nest.accesses if x.buffer.name in settings.get("spans", ()))
        self._spans, self._groups = next(spans, None), Tile("")
        self._sides = form.left, form.right  # in the order that `tl.dot` takes them
        if self._along and (self._spans is not None or form.narrow_and_wide[1] is form.right):
            self._sides = form.right, form.left

    def prefetch(self, program: Tile) -> None:
        """What may run before the wait for the last kernel, and so must read no data."""
        side, ends = self._sides[0], (self._form.bounds or ())[1:]
        is_known = self._spans is None and all(isinstance(x, (Const, IndexValue)) for x in ends)
        if is_known and side.along_depth:
            self._starts(program)
            starts, size = (
                {**self._first, side.depth[0]: self._ends()[0]},
                self._settings["prefetch"],
            )
            write_prefetches(self._scope, side, starts, self._lines(side), size)

    def write(self, program: Tile) -> None:
        for side in self._sides if self._settings.get("descriptors") else ():
            found = {x: Descriptor.of(self._form, side, x, self._step) for x in side.values}
            if all(found.values()):
                self._descriptors |= {x: (d, self._make(d, side)) for x, d in found.items() if d}
        super().write(program)

    def _make(self, descriptor: Descriptor, side: Side) -> Tile:
        scope, block = self._scope, descriptor.in_order(self._lines(side), self._step)
        base = f"{scope.known[descriptor.buffer]} + {descriptor.offset}"
        shape = ", ".join(scope.index(extent).text for extent in descriptor.shape)
        layout = f"[{shape}], [{descriptor.stride}, 1], {list(block)}"
        return scope.assign("descriptor", f"tl.make_tensor_descriptor({base}, {layout})")

    def _own_tiles(self, program: Tile) -> str:
        scope = self._scope
        if self._spans is None:
            steps = super()._own_tiles(program)
            return f"tl.{steps[:-1]}, flatten=True)" if self._settings.get("flatten") else steps
        (batch, _), (_, rows), (column, columns) = self._lengths.items()
        groups = f"{scope.known[self._spans]}, {batch.extent}, {power_above(batch.extent.hint)}"
        across = scope.typed(ceil_divide(column.extent, columns))
        self._groups = scope.assign("groups", f"lib.tiles_of_groups({groups}, {rows}, {across})")
        return f"range({program}, {self._groups}[0], {self._tiling.programs})"

    def _is_ragged(self, axis: Axis, block: int) -> bool:
        starts_anywhere = self._spans is not None and axis in self._form.left.axes
        return starts_anywhere or super()._is_ragged(axis, block)

    def _lines(self, side: Side) -> int:
        return self._lengths[side.axes[0]] if side.axes else 1

    def _scalar(self, wish: str, text: object, extent: Index) -> Index:
        """A number that is computed as text, for use in indices."""
        tile = self._scope.assign(wish, text)
        self._scope.known[axis := Axis(tile.text, extent)] = tile
        return axis.index

    def _starts(self, tile: Tile) -> list[Index]:
        starts = self._starts_in_bands(tile) if self._spans is None else self._starts_in_group(tile)
        self._first = dict(zip(self._nest.axes, starts, strict=True))
        return starts

    def _starts_in_group(self, tile: Tile) -> list[Index]:
        (batch, _), (row, rows), (column, columns) = self._lengths.items()
        place = self._scope.assign("place", f"lib.place_of_tile({self._groups}, {tile}, {rows})")
        extents = batch.extent, row.extent, ceil_divide(column.extent, columns)
        kind = scalars.type_name(self._scope.index_type)
        at = [self._scalar("at", f"{place}[{n}].to({kind})", x) for n, x in enumerate(extents)]
        return [at[0], at[1], at[2] * columns]

    def _starts_in_bands(self, tile: Tile) -> list[Index]:
        scope = self._scope
        counts = [ceil_divide(axis.extent, block) for axis, block in self._lengths.items()]
        number = self._scalar("tile", tile, product(counts))
        at = list(unravel(number, counts))
        if self._form.left.axes and 1 not in counts[-2:]:
            rows, columns = counts[-2:]
            within = number % (rows * columns)
            top = scope.assign("top", scope.typed(within // (columns * _BAND) * _BAND))
            height = scope.assign("height", f"tl.minimum({scope.index(rows)} - {top}, {_BAND})")
            rest = scope.assign("rest", scope.typed(within % (columns * _BAND)))
            at[-2] = self._scalar("row_tile", f"{top} + {rest} % {height}", rows)
            at[-1] = self._scalar("column_tile", f"{rest} // {height}", columns)
        return [n * block for n, block in zip(at, self._tiling.rows, strict=True)]

    def _store(self, store: Store, lanes: Lanes) -> None:
        """At once, since registers are too few to keep several results of a large tile."""
        super()._store(store, lanes)
        self._accesses.flush()

    def _ends(self) -> tuple[Index, Index]:
        """The run of the depth that this tile sums."""
        scope, bounds, length = self._scope, self._form.bounds, self._form.stage.extent
        if bounds is None:
            return as_index(0), length

        def clamped(end: Value) -> Index:
            if isinstance(end, (Const, IndexValue)):
                index = end.index if isinstance(end, IndexValue) else as_index(int(end.value))
                return maximum(minimum(index.substitute(self._first), length), 0)
            text = f"tl.maximum(tl.minimum({scope.value(end)}, {scope.typed(length)}), 0)"
            text += f".to({scalars.type_name(scope.index_type)})"
            return self._scalar("end", text, length + 1)

        return clamped(bounds.first), clamped(bounds.limit)

    def _write_stage(self, stage: Loop, rows: Lanes) -> None:
        if stage is self._form.stage:
            self._write_contraction()
            return
        # A prologue's tile has the rows, and its own axis in the place of the columns.
        axes = self._form.left.axes
        blocks, shape = [self._lengths[axis] for axis in axes], (self._lines(self._form.left), 1)
        writer = NestWriter(
            Loop(axes, (stage,)),
            Tiling(blocks, [self._blocks[stage]]),
            self._scope,
            self._joins,
            self._threads,
        )
        writer._write_stage(stage, Lanes(shape, (*rows.masks_for(shape),)) if axes else Lanes())

    def _write_contraction(self) -> None:
        scope, form, step = self._scope, self._form, self._step
        self._accesses.flush()
        shape = [self._lines(side) for side in self._sides]
        if self._along:
            warps = self._settings["warps"]
            shape = [warps, shape[0] // (warps if self._along == "lines" else 1), shape[1]]
        results = [matmul.dot.results[0] for matmul in form.matmuls]
        zeros = scalars.constant(Const(0, results[0].dtype), shape)
        totals = [scope.assign("total", zeros, tuple(shape)) for _ in results]
        (first, limit), packing = self._ends(), packing_of(self._sides[0])
        if any(access.divisor(end) % packing.period for end in (first, limit)):
            packing = Packing()
        shallowest = _SHALLOWEST_DOT * packing.count // packing.joined
        shallowest *= shape[0] if self._along == "depth" else 1
        step = max(step, shallowest)
        if not form.is_plain and access.divisor(first) % step == 0 and access.divisor(limit) % step:
            # A body is slow under masks, so those are kept to short steps at the end.
            middle = limit // step * step
            self._write_loop(totals, packing, first, middle, step)
            first, step = middle, max(math.gcd(step // 4, access.divisor(limit)), shallowest)
        self._write_loop(totals, packing, first, limit, step)
        if self._along and self._settings["overlaps"] and self._tiling.programs is None:
            # Any earlier, and the next kernel's programs would crowd onto a few processors.
            scope.out.line("gpu.admit_successor()")
        for result, total in zip(results, totals, strict=True):
            scope.known[result] = self._gathered(total)

    def _gathered(self, total: Tile) -> Tile:
        """The warps' sums as one tile of rows and columns."""
        if not self._along:
            return total
        wide, narrow = map(self._lines, self._sides)
        if self._along == "depth":
            text = f"gpu.reduce({total}, 0, lib.add, keep_dims=False)"
        else:
            text = f"tl.reshape({total}, {[wide, narrow]})"
        if self._sides[1] is self._form.left and self._form.left.axes:
            return self._scope.assign("total", f"tl.trans({text})", (narrow, wide))
        return self._scope.assign("total", text, (wide, narrow))

    def _write_loop(
        self, totals: Sequence[Tile], packing: Packing, first: Index, limit: Index, step: int
    ) -> None:
        if first == limit:
            return
        scope, start, end = self._scope, first // step, ceil_divide(limit, step)
        most = end if not end.varies else ceil_divide(self._form.stage.extent, step)
        number = Axis(scope.names.fresh("step"), most)
        # `program_id(1)` is 0, and hides the trip count. Unrolled, the loop would stall on
        # instruction fetches, and its loads would not be copied ahead.
        hidden = " + tl.program_id(1)" * (not self._settings.get("flatten"))
        with self._accesses.block(
            f"for {number} in range({scope.typed(start)}, {scope.typed(end)}{hidden}):"
        ):
            scope.known[number] = Tile(number.name)
            ends = [end if access.divisor(end) % step else None for end in (first, limit)]
            left, right = (
                self._operands(side, packing, number.index, step, *ends) for side in self._sides
            )
            for lefts, rights in zip(left, right, strict=True):
                for total, a, b in zip(totals, lefts, rights, strict=True):
                    turned = f"tl.permute({b}, {[0, 2, 1] if self._along else [1, 0]})"
                    scope.out.line(f"{total} = gpu.dot({a}, {turned}, {total})")

    def _operands(
        self,
        side: Side,
        packing: Packing,
        number: Index,
        step: int,
        first: Index | None,
        limit: Index | None,
    ) -> list[list[Tile]]:
        """For each part of a step, each dot's tile of lines by depth. An end is given if ragged."""
        if side.values[0] in self._descriptors:
            return [[self._copied(side, value, number * step) for value in side.values]]
        is_packed, warps = side is self._sides[0], self._settings["warps"] if self._along else 1
        warp, elements = Axis("warp", warps), step // packing.count
        lines, line_start, element = self._lines(side), as_index(0), number * elements
        if self._along == "depth":
            elements //= warps
            element += lane_index(warp) * elements
        elif self._along and is_packed:
            lines //= warps
            line_start = lane_index(warp) * lines
        line, joined = Axis("line", lines), packing.joined
        term = Axis("term", elements * (1 if is_packed else joined))
        at = {axis: self._first[axis] + line_start + lane_index(line) for axis in side.axes}
        inside = [
            axis.extent - 1 - at[axis] for axis in at if self._is_ragged(axis, self._lines(side))
        ]
        lanes = (warp, line, term) if self._along else (line, term)

        def writer(positions: list[Index]) -> OperandWriter:
            below = [] if limit is None else [limit - 1 - positions[0]]
            above = [] if first is None else [positions[0] - first]
            block = Block(lanes, self._first | at, positions, inside + below, below + above)
            return OperandWriter(side, block, self._scope, self._joins, self._threads)

        parts = range(0, packing.count, joined)
        if is_packed:
            whole = writer(
                [packing.position(element + term.index, f) for f in range(packing.count)]
            )
            return [whole.tiles(slice(part, part + joined)) for part in parts]
        element, field = element + term.index // joined, term.index % joined
        return [writer([packing.position(element, field + part)]).tiles(slice(1)) for part in parts]

    def _copied(self, side: Side, value: Value, position: Index) -> Tile:
        scope, (descriptor, name) = self._scope, self._descriptors[value]
        row, column = descriptor.in_order(self._first[side.axes[0]], position)
        row += descriptor.first.substitute(self._first)
        text = f"{name}.load([{scope.typed(row)}, {scope.typed(column)}])"
        return scope.share("block", text if descriptor.along_depth else f"tl.trans({text})")
