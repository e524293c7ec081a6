"""Take away the masks that cut an axis into pieces, as those of a concatenation do.

With a few equal pieces (a rotary embedding, the gradient of a gated unit), one element of each is
computed together, so what they read in common is read once. Other pieces of the last axis each get
a stage, and compute nothing of the others'.
"""

from __future__ import annotations

import itertools
import math

from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import Loop, Store
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import IndexTest, Load
from polyfuse.core.passes.context import Context

_MOST_PIECES = 4
_MOST_STATEMENTS = 800
# For less, sharing a launch with other nests or having more rows to share out is worth more.
_FEWEST_ELEMENTS, _FEWEST_ROWS, _MOST_STAGES = 1 << 20, 512, 8


def unroll_pieces(program: Program, context: Context) -> Program:
    return program.map_nests(_unrolled)


def _edges(nest: Loop, axis: Axis) -> list[int]:
    """The ends of the pieces within which every test of this axis alone has one answer."""
    if (length := axis.extent.static) is None:
        return []
    edges = {0, length}
    for test in nest.body:
        if isinstance(test, IndexTest) and test.index.symbols == {axis}:
            slope, offset = test.index.stride(axis), test.index.constant
            if slope in (1, -1):
                edges.add(-offset if slope == 1 else offset + 1)
    return sorted(edge for edge in edges if 0 <= edge <= length)


def _piece_length(nest: Loop, axis: Axis) -> int | None:
    length = math.gcd(*_edges(nest, axis))
    return length if length and 1 < axis.extent.constant // length <= _MOST_PIECES else None


def _unrolled(nest: Loop) -> Loop:
    scatters = [x for x in nest.accesses if isinstance(x, Store) and x.mode != "set"]
    if nest.stages:
        return nest if scatters or nest.nodes else _with_stages_unrolled(nest)
    if any(x.mode != "last" for x in scatters):
        return nest
    for cut in reversed(nest.axes):
        if (length := _piece_length(nest, cut)) is None:
            continue
        # Stores that collide keep their order only if they are in the same piece.
        if any(cut.index not in x.index for x in scatters):
            continue
        if len(nest.body) * cut.extent.constant // length > _MOST_STATEMENTS:
            continue
        builder = NestBuilder(length if axis is cut else axis.extent for axis in nest.axes)
        for start in range(0, cut.extent.constant, length):
            places = dict(zip(nest.axes, builder.at, strict=True))
            Copier(builder, {**places, cut: places[cut] + start}).copy(nest.body)
        unrolled = builder.finish()
        return nest if nest_data_race(unrolled) else unrolled
    is_large = nest.extent.hint >= _FEWEST_ELEMENTS
    return _staged(nest) if is_large and nest.axes and not scatters else nest


def _with_stages_unrolled(nest: Loop) -> Loop:
    plain = (x for x in nest.stages if x.kind == "parallel" and len(x.axes) == 1 and not x.locals)
    lengths = {x: n for x in plain if (n := _piece_length(x, x.axes[0])) is not None}
    if not lengths or sum(1 for _ in nest.statements()) * _MOST_PIECES > _MOST_STATEMENTS:
        return nest
    builder = NestBuilder(axis.extent for axis in nest.axes)
    copier = Copier(builder, dict(zip(nest.axes, builder.at, strict=True)))
    for statement in nest.body:
        if not isinstance(statement, Loop) or statement not in lengths:
            copier.copy([statement])
            continue
        with builder.stage([lengths[statement]]) as (at,):
            for start in range(0, statement.extent.constant, lengths[statement]):
                copier.symbols[statement.axes[0]] = at + start
                copier.copy(statement.body)
    unrolled = builder.finish()
    return nest if nest_data_race(unrolled) else unrolled


def _staged(nest: Loop) -> Loop:
    *rows, last = nest.axes
    edges = _edges(nest, last)
    if not 1 < len(edges) - 1 <= _MOST_STAGES or nest.extent.hint < _FEWEST_ROWS * edges[-1]:
        return nest
    # The masks at a window's edges only leave a term out, and the rest is the same in each piece.
    loads = [x for x in nest.body if isinstance(x, Load) and last in x.address.symbols]
    if len({x.buffer for x in loads if x.mask is not None}) < len(edges) - 1:
        return nest
    builder = NestBuilder(axis.extent for axis in rows)
    for first, limit in itertools.pairwise(edges):
        with builder.stage([limit - first]) as (at,):
            places = dict(zip(nest.axes, [*builder.at, first + at], strict=True))
            Copier(builder, places).copy(nest.body)
    staged = builder.finish()
    return nest if nest_data_race(staged) else staged
