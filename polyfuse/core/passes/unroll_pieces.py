"""Where masks cut an axis into a few equal pieces, compute one element of each piece together.

A concatenation of halves (a rotary embedding, the gradient of a gated unit) then has no masks, and
what the pieces read in common is read once.
"""

from __future__ import annotations

import math

from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.index import Axis
from polyfuse.core.ir.kernel import Loop, Store
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import IndexTest
from polyfuse.core.passes.context import Context

_MOST_PIECES = 4
_MOST_STATEMENTS = 800


def unroll_pieces(program: Program, context: Context) -> Program:
    return program.map_nests(_unrolled)


def _piece_length(nest: Loop, axis: Axis) -> int | None:
    """The longest piece within which every test of this axis alone has one answer."""
    length = axis.extent.static
    if length is None:
        return None
    for test in nest.body:
        if isinstance(test, IndexTest) and test.index.symbols == {axis}:
            slope, offset = test.index.stride(axis), test.index.constant
            if slope in (1, -1):
                length = math.gcd(length, -offset if slope == 1 else offset + 1)
    return length if 1 < axis.extent.constant // length <= _MOST_PIECES else None


def _unrolled(nest: Loop) -> Loop:
    if nest.stages or any(isinstance(a, Store) and a.mode != "set" for a in nest.accesses):
        return nest
    for cut in reversed(nest.axes):
        if (length := _piece_length(nest, cut)) is None:
            continue
        if len(nest.body) * cut.extent.constant // length > _MOST_STATEMENTS:
            continue
        builder = NestBuilder(length if axis is cut else axis.extent for axis in nest.axes)
        for start in range(0, cut.extent.constant, length):
            places = dict(zip(nest.axes, builder.at, strict=True))
            Copier(builder, {**places, cut: places[cut] + start}).copy(nest.body)
        unrolled = builder.finish()
        return nest if nest_data_race(unrolled) else unrolled
    return nest
