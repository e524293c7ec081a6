"""A launch as a Triton module. Each of its nests gets a range of one grid of programs."""

from __future__ import annotations

import builtins
import keyword
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from polyfuse.sdk import (
    Axis,
    BlockAttention,
    DType,
    Index,
    Kernel,
    Launch,
    Loop,
    Names,
    Reduce,
    Scan,
    Size,
    Source,
    SourceWriter,
    as_index,
    operands,
    unroll_stages,
)
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.attention.writer import AttentionWriter
from polyfuse.targets.cuda.geometry import WARP, Tiling
from polyfuse.targets.cuda.matmuls.writer import MatmulWriter
from polyfuse.targets.cuda.nests import NestWriter
from polyfuse.targets.cuda.reductions import Joins
from polyfuse.targets.cuda.scope import Scope, Tile

_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from polyfuse.targets.cuda import intrinsics as gpu
from polyfuse.targets.cuda import library as lib

"""
_RESERVED = (*keyword.kwlist, *dir(builtins), "triton", "tl", "libdevice", "gpu", "lib")
_ROUND = 16
_FEW_PROGRAMS = 2048  # Admitting the next kernel early halves the rate at which programs start.


def emit(launch: Launch, overlaps: bool) -> Source:
    """`overlaps` lets the kernel start while the one before it ends, which needs sm_90."""
    kernel, warps = launch.kernel, launch.settings["warps"]
    settings = {**launch.settings, "overlaps": overlaps}
    tilings = [Tiling(**tiling) for tiling in launch.settings["nests"]]
    grid = sum((t.grid(n) for t, n in zip(tilings, kernel.nests, strict=True)), as_index(0))
    names = Names(_RESERVED)
    name, joins, out = names.fresh(kernel.name), Joins(names), SourceWriter("#")
    keys = [*kernel.buffers, *kernel.sizes, *((x.name, x.dtype) for x in kernel.arguments)]
    wishes = [x.name for x in kernel.buffers] + [x.name for x in kernel.sizes]
    wishes += [x.name for x in kernel.arguments]
    known: dict[Any, Tile] = {k: Tile(names.fresh(w)) for k, w in zip(keys, wishes, strict=True)}
    scope = Scope(out, names, DType.I32 if kernel.narrow else DType.I64, known)

    out.origins(kernel)
    out.line("@triton.jit")
    with out.block(f"def {name}({', '.join(map(str, known.values()))}):"):
        wide = ".to(tl.int64)" * (not kernel.narrow)
        program = scope.assign("program", f"tl.program_id(0){wide}")
        if overlaps and launch.settings.get("prefetch"):
            for nest, tiling, own in _each_nest(kernel, tilings, scope, program):
                MatmulWriter(nest, tiling, scope, joins, launch.settings).prefetch(own)
        if overlaps:
            out.line("gpu.wait_for_predecessor()")
            if grid.hint <= _FEW_PROGRAMS and not launch.settings.get("warps_along"):
                out.line("gpu.admit_successor()")
        for number in kernel.arguments:
            if number.dtype is DType.F32:
                key = number.name, number.dtype
                scope.known[key] = scope.assign(number.name, f"{known[key]}.to(tl.float32)")
        for nest, tiling, own in _each_nest(kernel, tilings, scope, program):
            _writer(nest, tiling, scope, joins, settings).write(own)
    facts = _signature(kernel, grid, launch.settings["vector"]) | {
        "warps": warps,
        "stages": launch.settings.get("stages", 1),
        "overlaps": overlaps,
        "float8": _has_float8(kernel),
    }
    return Source(name, f"{_IMPORTS}\n{joins.out.text()}{out.text()}", facts=facts)


def _has_float8(kernel: Kernel) -> bool:
    statements = list(kernel.statements())
    statements += [
        op for s in statements if isinstance(s, (Reduce, Scan)) for op in s.combiner.body
    ]
    return any(value.dtype.is_float8 for s in statements for value in operands(s))


def _writer(
    nest: Loop, tiling: Tiling, scope: Scope, joins: Joins, settings: Mapping[str, Any]
) -> NestWriter:
    # Bundles store the settings' keys: "products" marks a matmul, "stages" is pipeline depth.
    if settings.get("products"):
        return MatmulWriter(nest, tiling, scope, joins, settings)
    if (attention := BlockAttention.of(nest)) is not None:
        return AttentionWriter(attention, tiling, scope, joins, settings)
    if not tiling.unroll:
        widths = [blocks[-1] for blocks in tiling.stages]
        nest = unroll_stages(nest, widths)
        tiling = replace(tiling, stages=[[width] for width in widths if width > 1])
    return NestWriter(nest, tiling, scope, joins, settings["warps"] * WARP, in_pairs=True)


def _each_nest(
    kernel: Kernel, tilings: list[Tiling], scope: Scope, program: Tile
) -> Iterator[tuple[Loop, Tiling, Tile]]:
    """Open each nest's branch in turn, and give the program's number among that nest's."""
    if len(tilings) == 1:
        yield kernel.nests[0], tilings[0], program
        return
    first = as_index(0)
    for nest, tiling in zip(kernel.nests, tilings, strict=True):
        end = first + tiling.grid(nest)
        mine = f"({program} >= {scope.index(first)}) & ({program} < {scope.index(end)})"
        number = Axis("program", end)
        with scope.block(f"if {mine}:"):
            scope.known[number] = program
            yield nest, tiling, scope.assign("own", scope.index(number.index - first))
        first = end


def _signature(kernel: Kernel, grid: Index, lanes: int) -> dict[str, Any]:
    """What a build and a launch need to know of the parameters, which `grid` calls a0, a1, ..."""
    types = [scalars.pointer_type(buffer.dtype) for buffer in kernel.buffers]
    places = {size: at for at, size in enumerate(kernel.sizes, len(types))}
    types += ["i32" if kernel.narrow else "i64"] * len(places)
    types += ["fp64" if number.dtype.is_float else "i64" for number in kernel.arguments]
    renamed = {size: Size(f"a{at}", size.low, size.hint).index for size, at in places.items()}
    # Vectors need round strides, so there is a second build for sizes as round as the first seen.
    factors = ([at, math.gcd(size.hint, _ROUND)] for size, at in places.items())
    # Triton makes each vector as long as its pointer's alignment allows, and moves the tile through
    # shared memory between vectors of different lengths. So no more is promised than `lanes` need.
    return {
        "types": types,
        "alignments": [
            min(kernel.alignment, lanes * x.dtype.itemsize, _ROUND) for x in kernel.buffers
        ],
        "round_sizes": [[at, factor] for at, factor in factors if factor >= _ROUND // 2],
        "grid": str(grid.substitute(renamed)),
    }
