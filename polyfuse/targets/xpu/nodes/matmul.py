"""Tiled matmuls. A work-group computes each operand's body once, into local memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from polyfuse.sdk import (
    Dot,
    DType,
    Index,
    IndexValue,
    Indirect,
    Load,
    Loop,
    Matmul,
    Store,
    Value,
    access,
    ceil_divide,
    needed_for,
)
from polyfuse.sdk.gpu import power_above, typical
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.module import Id
from polyfuse.targets.xpu.nodes.tiles import (
    LINES,
    Operand,
    Sums,
    Tile,
    bytes_of,
    on_matrix_units,
    places_of,
    slack,
)
from polyfuse.targets.xpu.reductions import WorkGroup
from polyfuse.targets.xpu.statements import Point, Statements
from polyfuse.targets.xpu.walking import Walker

_SUMMED_IN = dict.fromkeys((DType.F16, DType.BF16, DType.F32), DType.F32) | {DType.I8: DType.I32}
_MOST_DOTS, _MOST_SUMS = 2, 64  # The second is for each work-item.
_FEW_ROWS = 32


@dataclass(frozen=True)
class MatmulShape:
    """`across` work-items share a tile's `columns`, and `down` its `rows`; `depth` is of one step.

    `units` is the subgroup size of the matrix units, or 0 to multiply on vectors.
    """

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    units: int = 0

    @property
    def group_size(self) -> int:
        return self.down * self.across

    def blocks(self, nest: Loop) -> list[Index]:
        """Tiles that read the same weights are neighbours."""
        matmul = Matmul.all_of(nest)[0]
        _, rows, columns, _ = matmul.extents
        tiles = ceil_divide(columns, self.columns), ceil_divide(rows, self.rows)
        return [*(axis.extent for axis in matmul.batches), *tiles]


def can_be_tiled(matmuls: list[Matmul]) -> bool:
    first, *others = matmuls
    if len(matmuls) > _MOST_DOTS or not first.rows or not first.columns:
        return False
    if not all(isinstance(x, (Value, Indirect, Dot)) for x in first.stage.body):
        return False  # Tiles compute only the operands, so they would drop a check.
    alike = first.rows, first.columns, first.left.dtype, first.dot.bounds
    if any((x.rows, x.columns, x.left.dtype, x.dot.bounds) != alike for x in others):
        return False
    if any(_SUMMED_IN.get(x.left.dtype) is not x.dot.results[0].dtype for x in matmuls):
        return False
    nest, sides = first.nest, [side for x in matmuls for side in (x.left, x.right)]
    written = {x.buffer for x in nest.accesses if isinstance(x, Store)}
    early = needed_for([*sides, *(first.dot.bounds or ())], nest.statements())
    is_stale = any(isinstance(x, Load) and x.buffer in written for x in early)
    return not is_stale and _bounds_the_depth(first)


def _bounds_the_depth(matmul: Matmul) -> bool:
    """Whether any bounds are a range of the depth that is the same for a whole batch."""
    if matmul.dot.bounds is None:
        return True
    (position, *ends), varying = matmul.dot.bounds, access.dependence(matmul.nest)
    is_depth = isinstance(position, IndexValue) and (position.index.atom,) == matmul.stage.axes
    return is_depth and all(varying.get(x, frozenset()) <= {*matmul.batches} for x in ends)


def shapes(matmuls: list[Matmul], limits: Limits) -> Iterator[MatmulShape]:
    """From the one that is likely to be fastest. The last needs no matrix units."""
    first, dtype = matmuls[0], matmuls[0].left.dtype
    rows, columns = (power_above(typical(x)) for x in first.extents[1:3])
    units = limits.narrowest_subgroup * (limits.has_matrix_units and on_matrix_units(dtype))
    operands = [len({getattr(x, side) for x in matmuls}) for side in ("left", "right")]
    most = _MOST_SUMS if units and len(matmuls) == 1 else _MOST_SUMS // 2
    # Few rows are bound by reading the weights, which long steps do in whole lines of memory.
    steps = (256, 128) if rows <= _FEW_ROWS else (64, 128)
    for tall, wide, step in (128, 128, steps[0]), (64, 64, steps[1]), (64, 128, steps[0]):
        tall = max(min(tall, rows), LINES)
        wide = max(min(wide if rows > _FEW_ROWS else 64, columns), 16)
        across = min(wide, 64)
        down = min(max(tall // 32, 2 * (tall > LINES), 1), limits.largest_group // across)
        while tall * wide * len(matmuls) > most * down * across:
            tall, wide = (tall, wide // 2) if wide > across else (tall // 2, wide)
        depth = step // dtype.itemsize
        sizes = (n * bytes_of(x, depth, dtype) for n, x in zip(operands, (tall, wide), strict=True))
        depth //= power_above(sum(sizes) / limits.local_bytes)
        yield (shape := MatmulShape(tall, wide, depth, down, across, units))
    yield replace(shape, units=0)


class MatmulEmitter:
    def __init__(
        self, statements: Statements, nest: Loop, shape: MatmulShape, group: WorkGroup
    ) -> None:
        self._statements, self._nest, self._shape, self._group = statements, nest, shape, group
        self._index, self._walker = statements.index, Walker(statements.index)
        self._matmuls = Matmul.all_of(nest)
        self._team = group.team(shape.across)

    def emit(self, number: Index) -> None:
        shape, statements, first = self._shape, self._statements, self._matmuls[0]
        numbers = self._walker.unravel(number, blocks := shape.blocks(self._nest))
        self._walker.bind(first.batches, numbers[:-2])
        column, row = map(self._index.symbol, numbers[-2:], blocks[-2:])
        row, column = row * shape.rows, column * shape.columns
        # The work-item's rows, from the first on, and its columns, within the tile.
        own_row = self._team.number * (shape.rows // shape.down)
        own_columns = [self._team.member + n for n in range(0, shape.columns, shape.across)]
        count = shape.rows // shape.down // LINES
        dtype = first.dot.results[0].dtype
        sums = [
            Sums(statements, self._group, dtype, count, len(own_columns)) for _ in self._matmuls
        ]
        self._multiply(sums, row, column, own_row, own_columns)
        epilogue = [x for x in self._nest.body if x is not first.stage]
        for block in range(count):
            for line, own_column in enumerate(own_columns):
                for matmul, totals in zip(self._matmuls, sums, strict=True):
                    statements.values[matmul.dot.results[0]] = totals.get(block, line)
                lanes, lane = self._walker.lanes(LINES)
                down = first.rows, row + own_row + block * LINES + lane
                across = first.columns, column + own_column
                lanes = self._walker.where(lanes, slack(*down), slack(*across))
                with self._index.function.when(lanes.guard):
                    point = Point(lanes, places_of(*down) | places_of(*across))
                    statements.run(epilogue, point.guarded(None))

    def _multiply(
        self, sums: list[Sums], row: Index, column: Index, own_row: Index, own_columns: list[Index]
    ) -> None:
        shape, first, function = self._shape, self._matmuls[0], self._index.function
        tiles: dict[tuple[Value, bool], tuple[Tile, Operand, Index]] = {}
        for x in self._matmuls:
            sides = (x.left, x.rows, shape.rows, row), (x.right, x.columns, shape.columns, column)
            for is_left, (value, axes, lines, start) in zip((True, False), sides, strict=True):
                if (value, is_left) not in tiles:
                    tile = Tile(
                        self._statements, value.dtype, lines, shape.depth, shape.units, is_left
                    )
                    tiles[value, is_left] = (
                        tile,
                        Operand.of(x.nest, value, axes, x.stage.axes),
                        start,
                    )
        ends = self._ends()

        def counts(point: Point) -> Id:
            term = point.spread[first.stage.axes[0]]
            tests = (
                self._index.test(x, point.lanes.width) for x in (term - ends[0], ends[1] - 1 - term)
            )
            return self._index.arithmetic.apply("and", DType.BOOL, *tests)

        steps = ceil_divide(ends[1], shape.depth)
        with self._index.count(ends[0] // shape.depth, steps) as step:
            term = (
                self._index.symbol(step, ceil_divide(first.stage.extent, shape.depth)) * shape.depth
            )
            for tile, operand, start in tiles.values():
                tile.fill(self._group, operand, (start, term), counts if first.dot.bounds else None)
            function.barrier()
            for x, totals in zip(self._matmuls, sums, strict=True):
                totals.multiply(
                    tiles[x.left, True][0], own_row, tiles[x.right, False][0], own_columns
                )
            function.barrier()

    def _ends(self) -> list[Index]:
        """The first term and the limit, within the depth."""
        statements, index, first = self._statements, self._index, self._matmuls[0]
        if first.dot.bounds is None:
            return [ZERO, first.stage.extent]
        _, *ends = first.dot.bounds
        statements.run(needed_for(ends, self._nest.statements()), Point())
        return [index.symbol(statements.clamped(x, first.stage.extent)) for x in ends]
