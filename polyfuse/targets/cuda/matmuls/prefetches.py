"""Bringing a tile's first weights into L2 while the kernel before it ends.

A prefetch changes no value, so it is safe even if that kernel is writing the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

from polyfuse.sdk import Axis, Index, Indirect, Load, maximum, minimum, needed_for
from polyfuse.sdk.gpu import power_above, power_below
from polyfuse.targets.cuda.matmuls.form import Side, distance
from polyfuse.targets.cuda.matmuls.operands import define_lane, lane_index
from polyfuse.targets.cuda.scope import Scope

_CACHE_LINE = 128


def write_prefetches(
    scope: Scope, side: Side, starts: Mapping[Axis, Index], lines: int, size: int
) -> None:
    """About `size` bytes in all, for this many lines, from where each axis starts."""
    (depth,), line, loads = side.depth, Axis("line", lines), _streamed(side)
    define_lane(scope, line, 0, 2)
    places = {**starts, **{axis: starts[axis] + line.index for axis in side.axes}}
    for load in loads:
        terms = min(size / lines / sum(distance(x, depth) for x in loads), depth.extent.hint)
        apart = power_below(_CACHE_LINE / distance(load, depth))
        piece = Axis("piece", power_above(terms / apart))
        define_lane(scope, piece, 1, 2)
        address = load.address.substitute(
            places | {depth: starts[depth] + lane_index(piece) * apart}
        )
        address = maximum(minimum(address, load.buffer.span - 1), 0)
        scope.out.line(f"gpu.prefetch({scope.known[load.buffer]} + {scope.typed(address)})")


def _streamed(side: Side) -> list[Load]:
    """For each dot, one load of each buffer that it walks through at addresses known beforehand."""
    found: list[Load] = []
    for value in dict.fromkeys(side.values):
        own = (x for x in needed_for([value], side.body) if x in side.loads and isinstance(x, Load))
        known = (x for x in own if not any(isinstance(s, Indirect) for s in x.address.symbols))
        found += {x.buffer: x for x in known if distance(x, side.depth[0])}.values()
    return found
