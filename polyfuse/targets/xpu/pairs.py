"""Several rows of a reduction in one work-item, so that they share what they all load."""

from __future__ import annotations

from collections.abc import Iterator

from polyfuse.sdk import Load, Loop, Store, access, unroll_and_jam

_FACTORS, _FEWEST_ROWS = (4, 8), 32
_SHORTEST_STAGE = 16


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
