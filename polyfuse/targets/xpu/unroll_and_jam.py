"""Several rows of a reduction in one work-item, so that they share what they all load."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from polyfuse.sdk import Axis, Copier, Load, Loop, NestBuilder, Store, access, ceil_divide, minimum

_FACTORS, _FEWEST_ROWS = (4, 8), 32
_SHORTEST_STAGE = 16


def unroll_and_jam(nest: Loop, factors: Mapping[Axis, int]) -> Loop:
    """Neighbouring rows as one, with one loop for their only stage.

    Where a factor does not divide its extent, the last row is repeated, which must do no harm.
    """
    (stage,), counts = nest.stages, [factors.get(axis, 1) for axis in nest.axes]
    builder = NestBuilder(map(ceil_divide, (axis.extent for axis in nest.axes), counts))
    copiers, position = [], nest.body.index(stage)
    for offsets in itertools.product(*map(range, counts)):
        places = {
            axis: minimum(at * n + offset, axis.extent - 1) if offset else at * n
            for axis, at, n, offset in zip(nest.axes, builder.at, counts, offsets, strict=True)
        }
        copiers.append(Copier(builder, places))
        copiers[-1].copy(nest.body[:position])
    with builder.stage(axis.extent for axis in stage.axes) as at:
        for copier in copiers:
            copier.symbols.update(zip(stage.axes, at, strict=True))
            copier.copy(stage.body)
    for copier in copiers:
        copier.copy(nest.body[position + 1 :])
    return builder.finish()


def over_pairs(nest: Loop) -> Iterator[Loop]:
    """Forms of a reduction over all pairs of two sets of rows, as for their distances.

    Each takes several rows of the smaller set at once, so the larger is read that much less often.
    """
    if len(nest.stages) != 1 or nest.nodes or not _may_repeat_rows(nest):
        return
    (stage,), varying, rows = nest.stages, access.dependence(nest), {*nest.axes}
    loads = [x for x in stage.body if isinstance(x, Load) and not varying[x] <= rows]
    if stage.extent.hint < _SHORTEST_STAGE or not loads or any(rows <= varying[x] for x in loads):
        return
    largest = max(loads, key=lambda x: x.buffer.span.hint)
    axis = max((x for x in nest.axes if x not in varying[largest]), key=lambda x: x.extent.hint)
    if axis.extent.hint >= _FEWEST_ROWS and not rows.isdisjoint(varying[largest]):
        yield from (unroll_and_jam(nest, {axis: factor}) for factor in _FACTORS)


def _may_repeat_rows(nest: Loop) -> bool:
    """Whether it only sets its results, after a reduction, and reads none of them."""
    stores = [x for x in nest.accesses if isinstance(x, Store)]
    read = {x.buffer for x in nest.accesses if isinstance(x, Load)}
    is_plain = all(x in nest.body and x.mode == "set" and x.buffer not in read for x in stores)
    return is_plain and nest.stages[0].kind == "reduce"
