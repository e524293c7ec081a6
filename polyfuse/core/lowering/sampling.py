"""`grid_sample` and its gradients: reading an image or a volume between its elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polyfuse.core.ir.index import Index, as_indices
from polyfuse.core.ir.scalar import Value, apply, as_position, at_least, const, index_value, select
from polyfuse.core.lowering.common import all_of, aten, is_wanted, like, position_type, result
from polyfuse.core.lowering.gathers import occupied
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.interpolation import CUBIC_SHARPNESS, cubic_far, cubic_near
from polyfuse.core.lowering.reduction_loops import reduce_rows, simple
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.scatters import summed_into
from polyfuse.core.lowering.tensor import Point, Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


class _Axis:
    """Where each point of the grid lies along one dimension, and which elements are around it."""

    def __init__(
        self, graph: Graph, points: Tensor, extent: Index, mode: int, padding: int, corners: bool
    ) -> None:
        self._extent, self._mode, self._padding, self._corners = extent, mode, padding, corners
        self._last = index_value(extent - 1, points.dtype.arithmetic)
        scale = (self._last if corners else self._last + 1) * 0.5

        def located(at: Point) -> tuple[Value, Value]:
            place = (points[at] + 1) * scale - (0.0 if corners else 0.5)
            # A cubic pads each of its taps, and the others pad the point itself.
            return (place, like(place, 1)) if mode == _CUBIC else self._padded(place)

        self._place = graph.pointwise(points.shape, lambda at: located(at)[0])
        self._speed = graph.pointwise(points.shape, lambda at: located(at)[1] * scale)

    def _padded(self, place: Value) -> tuple[Value, Value]:
        """A place that is brought inside, and its derivative."""
        slope = like(place, 1)
        if self._padding == _ZEROS:
            return place, slope
        if self._padding == _REFLECTION:
            margin = 0.0 if self._corners else 0.5
            period = (self._last + 2 * margin) * 2
            distance = abs(place + margin)
            rest = distance - apply("trunc", distance / period) * period
            returning = rest > period - rest
            slope = select(returning ^ (place + margin < 0), -slope, slope)
            place = select(returning, period - rest, rest) - margin
        slope = select((place > 0) & (place < self._last), slope, 0)
        return select(place > 0, select(place < self._last, place, self._last), 0), slope

    def _offset(self, k: Index) -> Index:
        return k - int(self._mode == _CUBIC)

    def tap(self, at: Point, k: Index) -> tuple[Index, Value]:
        """The position of tap `k`, and whether it is inside."""
        place = apply("round" if self._mode == _NEAREST else "floor", self._place[at])
        place = place + index_value(self._offset(k), place.dtype)
        if self._mode == _CUBIC:
            place = self._padded(place)[0]
        inside = (place >= 0) & (place <= self._last)
        position = select(inside, place, 0).to(position_type(self._extent))
        return as_position(position, self._extent), inside

    def weight(self, at: Point, k: Index) -> tuple[Value, Value]:
        """The weight of tap `k`, and its derivative by the grid's value."""
        place, offset = self._place[at], self._offset(k)
        if self._mode == _NEAREST:
            return like(place, 1), like(place, 0)
        ahead = place - apply("floor", place) - index_value(offset, place.dtype)
        behind = at_least(0, offset)
        x, speed = select(behind, ahead, -ahead), select(behind, self._speed[at], -self._speed[at])
        if self._mode == _LINEAR:
            return 1 - x, -speed
        near, a = at_least(offset, 0) & at_least(1, offset), CUBIC_SHARPNESS
        weight = select(near, cubic_near(x), cubic_far(x))
        slope = select(near, (3 * (a + 2) * x - 2 * (a + 3)) * x, ((3 * x - 10) * x + 8) * a)
        return weight, slope * speed


class _Grid:
    """`at` is an element of the sampled tensor throughout, and `k` has a tap for each axis."""

    def __init__(
        self, graph: Graph, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
    ) -> None:
        def points(column: int) -> Tensor:
            return grid.reindex(grid.shape[:-1], lambda at: (*at, column))

        # The grid has the fastest dimension's coordinate first.
        self._axes = [
            _Axis(graph, points(x.rank - 1 - dim), x.shape[dim], mode, padding, corners)
            for dim in range(2, x.rank)
        ]
        self._x, self.window = x, as_indices([_TAPS[mode]] * len(self._axes))

    def tap(self, at: Point, k: Point) -> tuple[Point, Value]:
        taps = [axis.tap((at[0], *at[2:]), step) for axis, step in zip(self._axes, k, strict=True)]
        return (*at[:2], *[position for position, _ in taps]), all_of(inside for _, inside in taps)

    def weight(self, at: Point, k: Point, by: int | None = None) -> Value:
        """A tap's weight, or its derivative along the axis `by`."""
        pairs = enumerate(zip(self._axes, k, strict=True))
        first, *others = [axis.weight((at[0], *at[2:]), step)[n == by] for n, (axis, step) in pairs]
        for factor in others:
            first = first * factor
        return first

    def blend(self, at: Point, by: int | None = None) -> Value:
        total: Value = const(0, self._x.dtype.arithmetic)
        for steps in itertools.product(*[range(n.constant) for n in self.window]):
            source, inside = self.tap(at, as_indices(steps))
            value = self._x.load(source, occupied(self._x)).to(total.dtype)
            total = total + select(inside, value * self.weight(at, as_indices(steps), by), 0)
        return total


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def sample(graph: Graph, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    return result(graph, _Grid(graph, x, grid, mode, padding, corners).blend)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def sample_gradient(
    graph: Graph,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    corners: bool,
    mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    taps, rank = _Grid(graph, x, grid, mode, padding, corners), x.rank
    of_x = None
    if mask[0] and is_wanted(graph, 0):

        def split(at: Point) -> tuple[Point, Point]:
            return (*at[:2], *at[rank:]), at[2:rank]

        # With the taps outside, the innermost loop runs along a row of the grid.
        of_x = summed_into(
            graph,
            (*grad.shape[:2], *taps.window, *grad.shape[2:]),
            lambda at: taps.tap(*split(at)),
            lambda at: grad[split(at)[0]] * taps.weight(*split(at)),
        )
    if not is_wanted(graph, 1):
        return of_x, None

    def along(axis: int) -> Tensor:
        def term(point: Point, channel: Point) -> list[Value]:
            at = (point[0], *channel, *point[1:])
            return [grad[at] * taps.blend(at, axis)]

        return reduce_rows(
            graph, grid.shape[:-1], x.shape[1:2], simple("add", x.dtype), term, unroll=1
        )[0]

    columns = [along(axis) for axis in reversed(range(rank - 2))]

    def element(at: Point) -> Value:
        value = columns[0][at[:-1]]
        for number, column in enumerate(columns[1:], 1):
            value = select(at_least(at[-1], number), column[at[:-1]], value)
        return value

    return of_x, result(graph, element, 1)
