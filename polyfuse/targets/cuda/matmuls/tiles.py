"""The tiles worth trying for a matmul, the best first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polyfuse.sdk import Load, access, product
from polyfuse.sdk.gpu import power_above, power_below
from polyfuse.targets.cuda.geometry import OPERAND_BYTES, SMALLEST_DOT, WARP, largest_tile
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.matmuls.descriptors import Descriptor
from polyfuse.targets.cuda.matmuls.form import Side, TiledMatmul, distance
from polyfuse.targets.cuda.matmuls.packings import packing_of


@dataclass(frozen=True)
class Shape:
    """`parts` programs share a tile's depth. If `resident` is set, that many run on each
    processor, and each takes one tile after another. `MatmulWriter` explains the rest.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1
    resident: int = 0
    warps_along: str | None = None
    descriptors: bool = False
    flatten: bool = False
    prefetch: int = 0


# From large to small, for two-byte terms.
_SHAPES = (
    Shape(128, 256, 64, 8, 3),
    Shape(128, 128, 64, 8, 3),
    Shape(128, 128, 64, 4, 3),
    Shape(128, 128, 32, 4, 4),
    Shape(128, 64, 64, 4, 4),
    Shape(64, 128, 64, 4, 3),
    Shape(64, 128, 128, 4, 4),
    Shape(64, 64, 64, 4, 3),
    Shape(64, 64, 128, 4, 5),
    Shape(64, 32, 128, 4, 5),
    Shape(64, 16, 256, 4, 4),
    Shape(32, 32, 128, 4, 5),
    Shape(16, 32, 256, 2, 4),
)
_PERSISTENT_SHAPES = (
    Shape(128, 256, 64, 8, 3, resident=1, flatten=True),
    Shape(128, 256, 64, 8, 4, resident=1),
    Shape(128, 128, 64, 8, 4, resident=1),
    Shape(128, 128, 64, 4, 3, resident=2),
    Shape(128, 128, 64, 8, 4, resident=1, flatten=True),
    Shape(128, 64, 64, 4, 3, resident=2),
)
_MOST_TRIED = 7
_MOST_SUMS = 128  # that a thread keeps in registers
FEW_ROWS = 32
# What a warp takes of each line in a step. Each term is written out, so less of a long body.
_RUN_BYTES, _SHORTEST_RUN, _LONGEST_RUN = 256, 32, {True: 512, False: 128}
_SHORT_BODY = 40
_SMALL_WEIGHTS, _PREFETCHED = 12 << 20, 32 << 10
_WORTH_SPLITTING = 96 << 10
_BUSY = 0.8  # the share of the processors that can draw all of the memory's speed


def shapes(forms: Sequence[TiledMatmul], gpu: Gpu, takes_descriptors: bool) -> list[Shape]:
    """The first is sure to fit the GPU's shared memory."""
    if have_few_rows(forms):
        return for_few_rows(forms, gpu, forms[0].few)
    found = _for_many_rows(forms, gpu)
    if takes_descriptors and all(is_persistent(form, gpu) for form in forms):
        usable = [
            replace(_deepened(shape, forms), descriptors=True) for shape in _PERSISTENT_SHAPES
        ]
        usable = [shape for shape in usable if _fits(shape, forms, gpu, gpu.shared_bytes - 8192)]
        if len(forms[0].matmuls) > 1 or forms[0].group is not None:
            usable = [shape for shape in usable if not shape.flatten]
        if forms[0].dtype.itemsize == 1:  # Their epilogue is long, and a second program hides it.
            usable.sort(key=lambda shape: -shape.resident)
        found = [*usable, *found[-2:]]
    return found


def have_few_rows(forms: Sequence[TiledMatmul]) -> bool:
    """Whether reading or unpacking the weights is the limit, and they are all on one side."""
    is_limited = (form.few <= FEW_ROWS or not form.narrow_and_wide[1].is_plain for form in forms)
    sides = {form.narrow_and_wide[0] is form.left for form in forms}
    return len(sides) == 1 and all(is_limited) and all(len(x.stage.axes) == 1 for x in forms)


def is_persistent(form: TiledMatmul, gpu: Gpu) -> bool:
    """Whether the TMA can copy the weights, and there are tiles enough for every processor."""
    if not gpu.has_descriptors or have_few_rows([form]):
        return False
    copied = all(Descriptor.of(form, form.right, x, 128) for x in form.right.values)
    return copied and form.nest.extent.hint >= 128 * 128 * gpu.processors


def _deepened(shape: Shape, forms: Sequence[TiledMatmul]) -> Shape:
    return replace(shape, depth=shape.depth * 2 // max(form.dtype.itemsize for form in forms))


def _fits(shape: Shape, forms: Sequence[TiledMatmul], gpu: Gpu, room: int) -> bool:
    def fits(form: TiledMatmul) -> bool:
        lines = shape.rows * len({*form.left.values}) + shape.columns * len({*form.right.values})
        tile, threads = shape.rows * shape.columns, shape.warps * WARP
        operands = form.dtype.itemsize * lines * shape.depth * shape.stages
        # Whole tiles that the epilogue loads take as many registers as the sums do.
        held = len(form.matmuls) + max(_tiles_loaded(form) - 1, 0)
        is_small = tile <= largest_tile(form.nest, gpu) and tile * held <= _MOST_SUMS * threads
        return is_small and operands * max(shape.resident, 1) <= room

    return all(map(fits, forms))


def _tiles_loaded(form: TiledMatmul) -> int:
    varying, sides = access.dependence(form.nest), {*form.left.axes, *form.right.axes}
    return sum(isinstance(x, Load) and sides <= varying[x] for x in form.nest.body)


def _for_many_rows(forms: Sequence[TiledMatmul], gpu: Gpu) -> list[Shape]:
    """The largest tiles that keep the GPU busy."""
    sides = [(form.rows, form.right.lines.hint, form.stage.extent.hint) for form in forms]
    limits = [max(power_above(max(side)), SMALLEST_DOT) for side in zip(*sides, strict=True)]

    def clipped(shape: Shape) -> Shape:
        shape = _deepened(shape, forms)
        rows, columns, depth = map(min, (shape.rows, shape.columns, shape.depth), limits)
        steps = math.ceil(max(length for *_, length in sides) / depth)
        warps = min(shape.warps, max(rows * columns // 1024, 4))
        return Shape(rows, columns, depth, warps, min(shape.stages, max(steps, 2)))

    found = list(dict.fromkeys(map(clipped, _SHAPES)))
    idle = sum(3 * sum(_tiles(form, shape) for form in forms) < gpu.processors for shape in found)
    found = found[min(idle, max(len(found) - _MOST_TRIED // 2, 0)) :]
    fitting = (shape for shape in found if _fits(shape, forms, gpu, OPERAND_BYTES))
    return list(dict.fromkeys([next(fitting, found[-1]), *found[:_MOST_TRIED]]))


def _tiles(form: TiledMatmul, shape: Shape) -> int:
    batches = product(axis.extent for axis in form.batches).hint
    rows, columns = form.left.lines.hint, form.right.lines.hint
    return batches * math.ceil(rows / shape.rows) * math.ceil(columns / shape.columns)


def bytes_of_a_term(side: Side) -> float:
    """For each line, over all of the dots."""
    if not side.loads:
        return 1
    if (count := packing_of(side).count) > 1:
        return side.loads[0].dtype.itemsize / count * len({*side.values})
    axis = side.depth[-1] if side.along_depth else side.axes[-1]
    size = min(distance(side.loads[0], axis), side.loads[0].dtype.itemsize)
    return max(size, 1 / 8) * len({*side.values})


def _weight_bytes(form: TiledMatmul) -> float:
    terms = form.nest.extent.hint / max(form.few, 1) * form.stage.extent.hint
    return terms * bytes_of_a_term(form.narrow_and_wide[1])


def for_few_rows(forms: Sequence[TiledMatmul], gpu: Gpu, few: int) -> list[Shape]:
    """Every warp takes long runs of 16 lines. With few rows indeed, the warps share those lines.

    That makes enough programs with no split of the depth, but each reads all of the other operand.
    """
    form = forms[0]
    narrow, wide = form.narrow_and_wide
    few = few if narrow.lines.static and form.group is None else max(few, 8)
    few = min(power_above(few), 2 * FEW_ROWS)
    weight, other = bytes_of_a_term(wide), few * bytes_of_a_term(narrow)
    length = max(each.stage.extent.hint for each in forms)
    total = sum(map(_weight_bytes, forms))
    is_light = not form.gathers and len(wide.body) <= _SHORT_BODY * len(form.matmuls)
    run = min(_RUN_BYTES * len({*wide.values}) / weight, _LONGEST_RUN[is_light])
    can_split = all(
        x.stage.extent.static and not (x.bounds or x.group or x.prologue) for x in forms
    )
    # The weights' loads start only after a prologue, so prefetches keep the memory busy meanwhile.
    prefetches = gpu.overlaps and (total <= _SMALL_WEIGHTS or any(x.prologue for x in forms))

    def shaped(along: str, warps: int, lines: int) -> Shape:
        """`lines` are those of one warp."""
        sharing, stages = warps if along == "depth" else 1, 3
        depth = min(power_below(run * 16 / lines), power_above(length / sharing))
        depth, lines = max(depth, _SHORTEST_RUN) * sharing, lines * warps // sharing
        room = OPERAND_BYTES / (lines * weight + other)
        while depth > _SHORTEST_RUN * sharing and (stages - 1) * depth > room:
            depth //= 2
        stages += weight >= len(form.matmuls) and stages * depth <= room
        rows, columns = (few, lines) if narrow is form.left else (lines, few)
        prefetch = _PREFETCHED * prefetches
        shape = Shape(rows, columns, depth, warps, stages, warps_along=along, prefetch=prefetch)
        # A second launch takes as long as a processor does to read `_WORTH_SPLITTING` bytes.
        busy, size = programs(shape) / gpu.processors, length * lines * weight
        if not can_split or size < (_WORTH_SPLITTING if busy < _BUSY else 8 * _WORTH_SPLITTING):
            return shape
        return replace(
            shape, parts=min(power_above(1.9 / busy), power_below(length / depth / 2), 16)
        )

    def programs(shape: Shape) -> int:
        return max(sum(_tiles(each, shape) for each in forms), 1)

    shared = [shaped("depth", 4, 16), shaped("depth", 4, 32)]
    if len(form.matmuls) > 1 and programs(shared[0]) > gpu.processors:
        shared[0] = shaped("depth", 2, 16)
    elif len(form.matmuls) > 1 and not wide.is_plain:  # Unpacking needs all of a processor's lanes.
        shared[0] = shaped("depth", 8, 16)
    own = [shaped("lines", 4, 16), shaped("lines", 4, 32)]
    # With a line for each thread, a load that gives each line one element is not copied ahead.
    all_move = sum(isinstance(s, Load) for s in wide.body) == len(wide.loads)
    if few > FEW_ROWS and all_move and packing_of(wide).count > 1:
        own.reverse()
    is_needed = few <= 8 or programs(own[0]) < 0.9 * gpu.processors
    if not wide.along_depth:
        found = [*own, shaped("depth", 4, 64)]
        found = found[::-1] if weight < 1 and packing_of(wide).count == 1 and few <= 8 else found
    else:
        found = [*shared, *own] if is_needed and other <= 16 * weight else [*own, *shared]
    others = replace(found[0], stages=7 - found[0].stages), replace(found[0], parts=1)
    return list(dict.fromkeys([found[0], *others, *found[1:]]))
