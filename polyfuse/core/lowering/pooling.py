"""Pooling and other operators on windows. Each gradient gathers from the windows over an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    ONE,
    ZERO,
    Index,
    as_index,
    dot,
    maximum,
    product,
    row_major,
    unravel,
)
from polyfuse.core.ir.scalar import Value, as_position, at_least, const, index_value, select
from polyfuse.core.lowering.common import (
    Int,
    aten,
    dimension,
    or_else,
    position_type,
    replaced,
    result,
    widened,
)
from polyfuse.core.lowering.gathers import Positions
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import (
    pointwise_results,
    reduce_rows,
    short_window,
    simple,
)
from polyfuse.core.lowering.registry import Lowering, Unsupported, lowers
from polyfuse.core.lowering.scatters import Place, scattered, summed_into
from polyfuse.core.lowering.tensor import Point, Tensor
from polyfuse.core.lowering.windows import Adaptive, Sliding, Window, covering, sliding, tapped

Ints = Sequence[Int]
_SMALL_WINDOW, _LARGEST_FRACTIONAL_WINDOW = 9, 125


def reduce_windows(
    graph: Graph,
    op: str,
    window: Point,
    term: Callable[[Point, Point], Value],
    finish: Callable[[Point, Value], Value] = lambda at, total: total,
    dtype: DType | None = None,
) -> Tensor:
    """The operator's result: for each element, `term(at, tap)` joined over a window."""
    spec = graph.result
    combiner = simple(op, dtype or spec.dtype)
    (joined,) = reduce_rows(
        graph,
        spec.shape,
        window,
        combiner,
        lambda at, k: [term(at, k).to(combiner.dtypes[0])],
        lambda at, state: [finish(at, state[0]).to(spec.dtype)],
        _SMALL_WINDOW,
    )
    return joined


def _taps(windows: Sequence[Window]) -> Point:
    return tuple([window.taps for window in windows])


def sum_over_covers(
    graph: Graph, windows: Sequence[Window], term: Callable[[Point, Point, Value], Value]
) -> Tensor:
    """The operator's result: the sum of `term(at, output, mask)` over the windows that cover it."""
    covers = tuple([window.covers for window in windows])
    return reduce_windows(graph, "add", covers, lambda at, k: term(at, *covering(windows, at, k)))


def _adaptive(rank: int, inputs: Point, outputs: Point) -> list[Window]:
    return [Adaptive(n, m) for n, m in zip(inputs[-rank:], outputs[-rank:], strict=True)]


def _maximum(graph: Graph, x: Tensor, windows: Sequence[Window]) -> Sequence[Tensor | None]:
    dtype, plane = x.dtype.arithmetic, x.shape[-len(windows) :]
    position = position_type(product(plane))

    def value(at: Point, k: Point) -> Value:
        source, inside = tapped(windows, at, k)
        return or_else(inside, widened(x.load(source, inside)), const(dtype.lowest, dtype))

    if not graph.operator.wanted[1]:
        return reduce_windows(graph, "max", _taps(windows), value), None

    def place(source: Sequence[Index]) -> Value:
        return index_value(dot(source[-len(plane) :], row_major(plane)), position)

    # Eager takes the first of equal numbers, but the last NaN.
    def in_order(at: Point, taps: Sequence[Point]) -> list[Value]:
        firsts = [w.first(output) for w, output in zip(windows, at[-len(plane) :], strict=True)]
        largest: Value = const(dtype.lowest, dtype)
        found = place(firsts)
        for k in taps:
            new = value(at, k)
            wins = (largest < new) | new.isnan()
            largest = select(wins, new, largest)
            found = select(wins, place(tapped(windows, at, k)[0]), found)
        return [largest.to(x.dtype), found.to(DType.I64)]

    if (taps := short_window(_taps(windows), _SMALL_WINDOW)) is not None:
        return pointwise_results(graph, graph.result.shape, lambda at: in_order(at, taps))

    def terms(at: Point, k: Point) -> list[Value]:
        source, inside = tapped(windows, at, k)
        rank = select(value(at, k).isnan(), ~place(source), place(source))  # NaNs count backwards.
        return [value(at, k), select(inside, rank, position.highest)]

    def finish(at: Point, state: Sequence[Value]) -> list[Value]:
        largest, rank = state
        return [largest.to(x.dtype), select(rank < 0, ~rank, rank).to(DType.I64)]

    combiner = combiners.extreme("max", dtype, position)
    return reduce_rows(graph, graph.result.shape, _taps(windows), combiner, terms, finish)


def _maximum_gradient(
    graph: Graph, grad: Tensor, indices: Tensor, windows: Sequence[Window]
) -> Tensor:
    plane = graph.result.shape[-len(windows) :]
    position = position_type(product(plane))

    def term(at: Point, output: Point, mask: Value) -> Value:
        place = index_value(dot(at[-len(plane) :], row_major(plane)), position)
        return select(indices.load(output, mask).to(position).eq(place), grad.load(output, mask), 0)

    return sum_over_covers(graph, windows, term)


def _max_pool(
    rank: int,
    graph: Graph,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Sequence[Tensor | None]:
    extents = x.shape[-rank:], graph.result.shape[-rank:]
    return _maximum(graph, x, sliding(*extents, size, stride, padding, dilation))


def _max_pool_gradient(rank: int, graph: Graph, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    size, stride, padding, dilation, _, indices = rest
    windows = sliding(x.shape[-rank:], grad.shape[-rank:], size, stride, padding, dilation)
    return _maximum_gradient(graph, grad, indices, windows)


def _adaptive_max_pool(rank: int, graph: Graph, x: Tensor, size: Any) -> Sequence[Tensor | None]:
    return _maximum(graph, x, _adaptive(rank, x.shape, graph.result.shape))


def _adaptive_max_pool_gradient(
    rank: int, graph: Graph, grad: Tensor, x: Tensor, indices: Tensor
) -> Tensor:
    return _maximum_gradient(graph, grad, indices, _adaptive(rank, x.shape, grad.shape))


def _fractional_max_pool(
    rank: int, graph: Graph, x: Tensor, size: Ints, outputs: Any, samples: Tensor
) -> Sequence[Tensor]:
    """Each plane has a random shift for each dimension, which spaces its windows."""
    plane, counts = x.shape[-rank:], graph.result.shape[-rank:]
    taps = short_window([size[0]] * rank if len(size) == 1 else size, _LARGEST_FRACTIONAL_WINDOW)
    if not taps or samples.dtype is not x.dtype or x.dtype.is_half:
        raise Unsupported("it has a large window, or half types, whose steps eager rounds")

    def first(at: Point, dim: int) -> Index:
        # In two dimensions the samples come in the order of width and height.
        which = 1 - dim if rank == 2 else dim
        shift = samples[(*(at[:-rank] if x.rank == rank + 2 else (ZERO, at[0])), as_index(which))]
        room, output = plane[dim] - taps[-1][dim] - 1, at[dim - rank]
        step = index_value(room, x.dtype) / index_value(maximum(counts[dim] - 1, 1), x.dtype)
        start, end = (((index_value(n, x.dtype) + shift) * step).to(DType.I64) for n in (0, output))
        is_last = at_least(output, counts[dim] - 1)
        return as_position(select(is_last, index_value(room), end - start), room + 1)

    def in_order(at: Point) -> list[Value]:
        firsts = [first(at, dim) for dim in range(rank)]
        largest: Value = const(x.dtype.lowest, x.dtype)
        found = index_value(dot(firsts, row_major(plane)))
        for k in taps:
            source = [start + step for start, step in zip(firsts, k, strict=True)]
            new = x[(*at[:-rank], *source)]
            wins = (largest < new) | new.isnan()
            largest = select(wins, new, largest)
            found = select(wins, index_value(dot(source, row_major(plane))), found)
        return [largest, found]

    return pointwise_results(graph, graph.result.shape, in_order)


def _fractional_max_pool_gradient(rank: int, graph: Graph, grad: Tensor, *rest: Any) -> Tensor:
    return summed_into(graph, grad.shape, _in_plane(rank, graph, rest[-1]), grad.load)


def _divisor(
    windows: Sequence[Window], at: Point, dtype: DType, with_padding: bool, override: Int | None
) -> Value:
    parts = zip(windows, at[-len(windows) :], strict=True)
    count = product(window.count(output, with_padding) for window, output in parts)
    return index_value(count if override is None else override, dtype)


def _average(
    graph: Graph,
    x: Tensor,
    windows: Sequence[Window],
    with_padding: bool = False,
    override: Int | None = None,
) -> Tensor:
    return reduce_windows(
        graph,
        "add",
        _taps(windows),
        lambda at, k: x.load(*tapped(windows, at, k)),
        lambda at, total: total / _divisor(windows, at, total.dtype, with_padding, override),
        x.dtype if x.dtype.is_float else DType.I64,
    )


def _average_gradient(
    graph: Graph,
    grad: Tensor,
    windows: Sequence[Window],
    with_padding: bool = False,
    override: Int | None = None,
) -> Tensor:
    dtype = grad.dtype.arithmetic
    shares = graph.pointwise(
        grad.shape, lambda at: grad[at] / _divisor(windows, at, dtype, with_padding, override)
    )
    return sum_over_covers(graph, windows, lambda at, output, mask: shares.load(output, mask))


def _average_pool(
    rank: int,
    graph: Graph,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    with_padding: bool = True,
    override: Int | None = None,
) -> Tensor:
    windows = sliding(x.shape[-rank:], graph.result.shape[-rank:], size, stride, padding)
    return _average(graph, x, windows, with_padding, override)


def _average_pool_gradient(rank: int, graph: Graph, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    size, stride, padding, _, with_padding, override = rest
    windows = sliding(x.shape[-rank:], grad.shape[-rank:], size, stride, padding)
    return _average_gradient(graph, grad, windows, with_padding, override)


def _adaptive_average_pool(rank: int, graph: Graph, x: Tensor, size: Any) -> Tensor:
    return _average(graph, x, _adaptive(rank, x.shape, graph.result.shape))


def _adaptive_average_pool_gradient(rank: int, graph: Graph, grad: Tensor, x: Tensor) -> Tensor:
    return _average_gradient(graph, grad, _adaptive(rank, x.shape, grad.shape))


def _in_plane(rank: int, graph: Graph, indices: Tensor) -> Place:
    plane = graph.result.shape[-rank:]
    positions = Positions(indices, product(plane)).checked(graph, "the output plane")

    def place(at: Point) -> tuple[Point, Value]:
        position, valid = positions.at(at)
        return (*at[:-rank], *unravel(position, plane)), valid

    return place


def _max_unpool(rank: int, graph: Graph, x: Tensor, indices: Tensor, *_: Any) -> Tensor:
    place = _in_plane(rank, graph, indices)
    return scattered(graph, result(graph, lambda at: const(0, x.dtype)), x.shape, place, x.load)


_BY_RANK: dict[str, Lowering] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_gradient,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_gradient,
    "fractional_max_pool{}d": _fractional_max_pool,
    "fractional_max_pool{}d_backward": _fractional_max_pool_gradient,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_gradient,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_gradient,
    "max_unpool{}d": _max_unpool,
}
for _name, _lowering in _BY_RANK.items():
    for _rank in (2, 3):
        lowers(getattr(aten, _name.format(_rank)))(partial(_lowering, _rank))


@lowers(aten.unfold_backward)
def unfold_gradient(
    graph: Graph, grad: Tensor, shape: Any, dim: int, size: Int, step: Int
) -> Tensor:
    if not graph.result.shape:
        return reduce_windows(graph, "add", grad.shape, lambda at, k: grad[k])
    dim = dimension(dim, grad.rank - 1)
    extents = graph.result.shape[dim], grad.shape[dim]
    window = Sliding(*extents, as_index(size), as_index(step), ZERO, ONE)

    def term(at: Point, k: Point) -> Value:
        output, mask = window.cover(at[dim], k[0])
        return grad.load((*replaced(at, dim, output), window.offset(at[dim], output)), mask)

    return reduce_windows(graph, "add", (window.covers,), term)


def _patches(
    image: Point, size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> list[Sliding]:
    sketch = sliding(image[-2:], image[-2:], size, stride, padding, dilation)
    counts = [
        (w.inputs + w.padding * 2 - (w.size - 1) * w.dilation - 1) // w.stride + 1 for w in sketch
    ]
    return sliding(image[-2:], tuple(counts), size, stride, padding, dilation)


@lowers(aten.im2col)
def image_to_columns(graph: Graph, x: Tensor, *settings: Ints) -> Tensor:
    windows = _patches(x.shape, *settings)

    def element(at: Point) -> Value:
        channel, *tap = unravel(at[-2], (x.shape[-3], *_taps(windows)))
        patch = unravel(at[-1], [window.outputs for window in windows])
        return x.load(*tapped(windows, (*at[:-2], channel, *patch), tuple(tap)))

    return result(graph, element)


@lowers(aten.col2im)
def columns_to_image(graph: Graph, x: Tensor, size: Any, *settings: Ints) -> Tensor:
    down, across = windows = _patches(graph.result.shape, *settings)

    def term(at: Point, output: Point, mask: Value) -> Value:
        row, column = down.offset(at[-2], output[-2]), across.offset(at[-1], output[-1])
        plane = (at[-3] * down.size + row) * across.size + column
        return x.load((*at[:-3], plane, output[-2] * across.outputs + output[-1]), mask)

    return sum_over_covers(graph, windows, term)
