"""Matmuls and convolutions on `tl.dot`: a program sums one tile of the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from polyfuse.sdk import (
    Axis,
    Copier,
    DType,
    Index,
    Indirect,
    Kernel,
    Launch,
    Load,
    Loop,
    Matmul,
    NestBuilder,
    Schedule,
    Store,
    access,
    ceil_divide,
    dependencies,
    needed_for,
    product,
    unravel,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.geometry import OPERAND_BYTES, SMALLEST_DOT, Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile
from polyfuse.targets.cuda.tile_accesses import Lanes
from polyfuse.targets.cuda.tilings import largest_tile, power_above

# Rows, columns, depth, warps, and pipeline depth; from large to small.
_SHAPES = (
    (128, 256, 64, 8, 3),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (128, 128, 32, 4, 4),
    (128, 64, 64, 4, 4),
    (64, 128, 64, 4, 3),
    (64, 128, 128, 4, 4),
    (64, 64, 64, 4, 3),
    (64, 64, 128, 4, 5),
    (64, 32, 128, 4, 5),
    (64, 16, 256, 4, 4),
    (32, 32, 128, 4, 5),
    (16, 32, 256, 2, 4),
)
_MOST_TRIED = 7
_SHORT_SUM = 256
_Shape = tuple[int, int, int, int, int]


def schedules(kernel: Kernel, gpu: Gpu) -> list[Schedule]:
    nests = [_as_matrices(matmul) for matmul in map(tiled_matmul, kernel.nests) if matmul]
    kernel = replace(kernel, nests=tuple(nests))
    found: list[Schedule] = []
    for rows, columns, depth, warps, pipeline_depth in _shapes(nests, gpu):
        tilings = [Tiling([1] * (len(n.axes) - 2) + [rows, columns], [[depth]]) for n in nests]
        settings = {"warps": warps, "vector": 8, "stages": pipeline_depth, "products": True}
        found.append([Launch(kernel, settings | {"nests": list(map(asdict, tilings))})])
    return found


def tiled_matmul(nest: Loop) -> Matmul | None:
    """The nest's matmul, if `tl.dot` can take its operands straight from memory."""
    if (matmul := Matmul.of(nest)) is None or not (matmul.rows and matmul.columns):
        return None
    loads, varying = [x for x in matmul.dot.parts if isinstance(x, Load)], access.dependence(nest)
    stores = [x for x in nest.accesses if isinstance(x, Store)]
    is_refused = (
        len(loads) < 2
        or not matmul.left.dtype.is_half
        or matmul.dot.results[0].dtype is not DType.F32
        or any(isinstance(s, Indirect) for x in loads for s in x.address.symbols)
        or set(matmul.stage.accesses) != set(loads)
        or any(not varying[x].issuperset(matmul.stage.axes) for x in loads)
        or any(store.buffer.root is x.buffer.root for store in stores for x in loads)
        or any(store.mode == "last" for store in stores)
    )
    return None if is_refused else matmul


def _as_matrices(matmul: Matmul) -> Loop:
    """The nest with one axis for each of its batches, if it has any, its rows and its columns."""
    nest, groups = matmul.nest, [matmul.batches, matmul.rows, matmul.columns]
    builder = NestBuilder(product(axis.extent for axis in group) for group in groups)
    copier = Copier(builder, {})
    for group, position in zip(groups, builder.at, strict=True):
        copier.symbols.update(zip(group, unravel(position, [a.extent for a in group]), strict=True))
    if nest.stages[0].extent.hint <= _SHORT_SUM:
        # A short sum is bound by memory, so the epilogue's loads are issued before the matmul.
        ahead = itertools.takewhile(lambda statement: not isinstance(statement, Store), nest.body)
        copier.copy(x for x in ahead if isinstance(x, Load) and not dependencies(x))
    copier.copy(nest.body)
    return builder.finish()


def _shapes(nests: Sequence[Loop], gpu: Gpu) -> list[_Shape]:
    """The largest tiles that keep the GPU busy. The first is sure to fit its shared memory."""
    sides = [(*(axis.extent.hint for axis in n.axes[-2:]), n.stages[0].extent.hint) for n in nests]
    limits = [max(power_above(max(side)), SMALLEST_DOT) for side in zip(*sides, strict=True)]

    def clipped(shape: _Shape) -> _Shape:
        rows, columns, depth = map(min, shape, limits)
        steps = math.ceil(max(length for *_, length in sides) / depth)
        warps = min(shape[3], max(rows * columns // 1024, 4))
        return rows, columns, depth, warps, min(shape[4], max(steps, 2))

    def programs(shape: _Shape) -> int:
        blocks = [[1] * (len(nest.axes) - 2) + [*shape[:2]] for nest in nests]
        return sum(Tiling(b).tiles(nest).hint for b, nest in zip(blocks, nests, strict=True))

    def fits(shape: _Shape) -> bool:
        rows, columns, depth, _, pipeline_depth = shape
        operands = 2 * (rows + columns) * depth * pipeline_depth
        return operands <= OPERAND_BYTES and rows * columns <= largest

    largest = min(largest_tile(nest, gpu) for nest in nests)
    shapes = list(dict.fromkeys(map(clipped, _SHAPES)))
    idle = sum(3 * programs(shape) < gpu.processors for shape in shapes)
    shapes = shapes[min(idle, max(len(shapes) - _MOST_TRIED // 2, 0)) :][:_MOST_TRIED]
    return list(dict.fromkeys([next(filter(fits, shapes), shapes[-1]), *shapes]))


class MatmulWriter(NestWriter):
    """Writes the contraction as a loop of `tl.dot`s over one tile, and the rest as in any nest."""

    def __init__(
        self, nest: Loop, tiling: Tiling, scope: Scope, joins: Joins, threads: int
    ) -> None:
        super().__init__(nest, tiling, scope, joins, threads)
        self._rank, self._contiguous = 2, None

    def _write_stage(self, stage: Loop, rows: Lanes) -> None:
        scope, (depth,), matmul = self._scope, self._blocks[stage], Matmul.of(self._nest)
        assert matmul is not None
        left, right = matmul.left, matmul.right
        assert isinstance(left, Load) and isinstance(right, Load)
        total = scope.assign("total", f"tl.full({list(rows.shape)}, 0, tl.float32)", rows.shape)
        step = Axis(scope.names.fresh("step"), ceil_divide(stage.extent, depth))
        steps = scope.typed(step.extent).text
        if (step.extent.static or 0) > 1:
            # `program_id(1)` is 0, and hides the trip count. Unrolled, the loop would stall on
            # instruction fetches.
            steps += " + tl.program_id(1)"
        with self._accesses.block(f"for {step} in range(0, {steps}):"):
            scope.known[step] = Tile(step.name)
            a = self._operand(left, stage, step.index, rows, (rows.shape[0], depth), 1)
            b = self._operand(right, stage, step.index, rows, (depth, rows.shape[1]), 0)
            scope.out.line(f"{total} = gpu.dot({a}, {b}, {total})")
        scope.known[matmul.dot.results[0]] = total

    def _operand(
        self, load: Load, stage: Loop, step: Index, rows: Lanes, shape: tuple[int, int], along: int
    ) -> Tile:
        """One block of an operand, with the depth along one dimension, and zeros past its end."""
        scope, depth = self._scope, shape[along]
        scope.known = {key: tile for key, tile in scope.known.items() if not isinstance(key, str)}
        masks = [mask for mask in rows.masks if mask.shape[along] == 1]
        lane = Axis("lane", depth)
        text = f"tl.arange(0, {depth}).to({scalars.type_name(scope.index_type)})"
        place = ("[:, None]", (depth, 1)) if along == 0 else ("[None, :]", (1, depth))
        scope.known[lane] = scope.assign("lane", text + place[0], place[1])
        extents = [axis.extent for axis in stage.axes]
        if access.divisor(extents[-1]) % depth == 0:  # A block then lies within one tap.
            *at, block = unravel(step, [*extents[:-1], extents[-1] // depth])
            at.append(block * depth + lane.index)
        else:
            position = step * depth + lane.index
            at = list(unravel(position, extents)) if extents[1:] else [position]
            masks.append(scope.test(stage.extent - 1 - position))
        for axis, index in zip(stage.axes, at, strict=True):
            tile = scope.typed(index)
            scope.known[axis] = scope.assign(axis.name, tile, tile.shape)
        if load.mask is not None:
            for statement in needed_for([load.mask], stage.body):
                self._write_statement(statement, Lanes(shape))
            masks.append(scope.value(load.mask))
        return scope.matrix(load, shape, masks)
