"""Resizing by nearest, linear and cubic interpolation, with eager's rule for source positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    ZERO,
    Index,
    as_index,
    as_indices,
    ceil_divide,
    exact_quotient,
    maximum,
    minimum,
)
from polyfuse.core.ir.scalar import (
    TRUE,
    Value,
    apply,
    as_position,
    const,
    index_value,
    select,
)
from polyfuse.core.lowering.arithmetic import clamp
from polyfuse.core.lowering.common import (
    aten,
    conformed,
    filled,
    like,
    position_type,
    replaced,
    result,
)
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.pooling import reduce_windows
from polyfuse.core.lowering.reduction_loops import Reduction, reduce_rows, simple
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.resize_gradient import Readers, gathered
from polyfuse.core.lowering.scatters import scattered, summed_into
from polyfuse.core.lowering.tensor import Point, Tensor

# The inputs that an output is made of, each with its weight.
Taps = list[tuple[Index, Value]]
CUBIC_SHARPNESS = -0.75
_SMOOTH_CUBIC_SHARPNESS = -0.5


@dataclass(frozen=True)
class _Resize:
    """One dimension. `scale` is what the user multiplied the extent by, if that was given."""

    inputs: Index
    outputs: Index
    scale: float | None
    dtype: DType
    align_corners: bool = False

    @property
    def ratio(self) -> Value:
        """The distance between two outputs, in inputs."""
        if self.align_corners:
            gaps = (self.inputs - 1) * minimum(self.outputs - 1, 1), maximum(self.outputs - 1, 1)
        elif self.scale is not None and self.scale > 0:
            return const(1 / self.scale, self.dtype)
        else:
            gaps = self.inputs, self.outputs
        if gaps[0].static is not None and gaps[1].static:
            return const(gaps[0].static / gaps[1].static, self.dtype)
        return index_value(gaps[0], self.dtype) / index_value(gaps[1], self.dtype)

    @property
    def exact_ratio(self) -> Fraction | None:
        """`ratio` before rounding, if it is known now and has a small denominator."""
        inputs, outputs = self.inputs.static, self.outputs.static
        if inputs is None or outputs is None or outputs < 2:
            return None
        if self.align_corners:
            return Fraction(inputs - 1, outputs - 1)
        if self.scale is None or self.scale <= 0:
            return Fraction(inputs, outputs)
        near = Fraction(1 / self.scale).limit_denominator(1000)
        return near if math.isclose(near * self.scale, 1) else None

    def repeats(self, offset: float) -> int | None:
        """How often nearest interpolation repeats each input, if that is so despite rounding."""
        quotient = exact_quotient(self.outputs, self.inputs)
        count = None if quotient is None else quotient.static
        if not count or self.scale not in (None, count):
            return None
        if count.bit_count() == 1:
            return count
        if self.outputs.static is None:
            return None
        rounded = DType.F32.convert
        ratio = rounded(1 / count)
        places = (rounded((output + offset) * ratio) for output in range(self.outputs.static))
        return count if all(int(place) == n // count for n, place in enumerate(places)) else None

    def centre(self, output: Index) -> Value:
        place = index_value(output, self.dtype)
        if self.align_corners:
            return self.ratio * place
        return apply("fma", self.ratio, place + 0.5, -0.5)

    def input(self, whole: Value, step: int = 0) -> Index:
        """The input `step` places after a whole number, or the nearest that exists."""
        return as_position(whole.to(position_type(self.inputs + 2)) + step, self.inputs)


@dataclass(frozen=True)
class _Nearest:
    offset: float

    def __call__(self, resize: _Resize, output: Index) -> Taps:
        one = const(1, resize.dtype)
        if (repeats := resize.repeats(self.offset)) is not None:
            return [(output // repeats, one)]
        # Eager finds the position in f32 whatever the dtype.
        place = (index_value(output, DType.F32) + self.offset) * resize.ratio.to(DType.F32)
        return [(resize.input(place), one)]


def _linear(resize: _Resize, output: Index) -> Taps:
    if resize.inputs == resize.outputs:
        return [(output, const(1, resize.dtype))]
    centre = resize.centre(output)
    centre = clamp(centre, like(centre, 0))
    whole = apply("floor", centre)
    share = centre - whole
    return [(resize.input(whole), 1 - share), (resize.input(whole, 1), share)]


def cubic_near(x: Value, a: float = CUBIC_SHARPNESS) -> Value:
    return ((a + 2) * x - (a + 3)) * x * x + 1


def cubic_far(x: Value, a: float = CUBIC_SHARPNESS) -> Value:
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a


def _cubic(resize: _Resize, output: Index) -> Taps:
    centre = resize.centre(output)
    whole = apply("floor", centre)
    share = centre - whole
    weights = cubic_far(share + 1), cubic_near(share), cubic_near(1 - share), cubic_far(2 - share)
    return [(resize.input(whole, step), weight) for step, weight in enumerate(weights, -1)]


Method = Callable[[_Resize, Index], Taps]


def _resizes(
    method: Method, inputs: Point, outputs: Point, dtype: DType, settings: Sequence[Any]
) -> list[_Resize]:
    """`settings` are `align_corners`, if the operator has that, and then any scales."""
    has_flag = bool(settings) and isinstance(settings[0], bool)
    aligned = has_flag and settings[0]
    scales: list[Scalar | None] = list(settings[has_flag:])
    real = DType.F64 if dtype is DType.F64 else DType.F32
    resizes = []
    for n, m, scale in itertools.zip_longest(inputs[2:], outputs[2:], scales):
        if scale is not None and not isinstance(scale, (int, float)):
            raise Unsupported("the scale factor is symbolic")
        resizes.append(_Resize(n, m, scale, real, aligned))
    # Eager's kernels ignore the scale if the size stays or doubles, but not alike on all devices.
    plain = method == _Nearest(0.0)
    if inputs == outputs and (plain or method is _linear):
        return [replace(resize, scale=None) for resize in resizes]
    for resize, count in itertools.product(resizes, (1, 2) if plain else (1,)):
        if resize.outputs == resize.inputs * count and resize.scale not in (None, count):
            if not aligned and resize.inputs != 1:
                raise Unsupported("each device has its own rule for this scale")
    return resizes


def _resize(method: Method, graph: Graph, x: Tensor, size: Any, *settings: Any) -> Tensor:
    resizes = _resizes(method, x.shape, graph.result.shape, x.dtype, settings)
    if not x.dtype.is_float and not isinstance(method, _Nearest):
        raise Unsupported("eager resizes integers in fixed point")

    def blend(at: Point, source: Point) -> Value:
        if len(source) == x.rank:
            return x[source]
        taps = method(resizes[len(source) - 2], at[len(source)])
        if len(taps) == 1:
            return blend(at, (*source, taps[0][0]))
        terms = [blend(at, (*source, position)) * weight for position, weight in taps]
        return sum(terms[1:], terms[0])

    return result(graph, lambda at: blend(at, at[:2]))


def _resize_gradient(
    method: Method, graph: Graph, grad: Tensor, size: Any, shape: Any, *settings: Any
) -> Tensor:
    resizes = _resizes(method, graph.result.shape, grad.shape, grad.dtype, settings)
    found = [r.repeats(method.offset) for r in resizes] if isinstance(method, _Nearest) else []
    repeats = [count for count in found if count is not None]
    if len(repeats) == len(resizes):

        def term(at: Point, k: Point) -> Value:
            parts = zip(at[2:], repeats, k, strict=True)
            return grad[(*at[:2], *[i * count + step for i, count, step in parts])]

        return reduce_windows(graph, "add", as_indices(repeats), term)
    if runs := _readers(method, resizes):
        # The innermost dimension goes last, when the least data is left for its strided loads.
        for dim, resize in enumerate(resizes, 2):
            if method is not _linear or resize.inputs != resize.outputs:
                grad = gathered(
                    graph, grad, dim, runs[dim - 2], partial(method, resize), resize.dtype
                )
        return conformed(graph, grad)
    # Otherwise the outputs say where they read.
    counts = [len(method(resize, ZERO)) for resize in resizes]

    def chosen(at: Point) -> Taps:
        parts = zip(resizes, at[2 : grad.rank], at[grad.rank :], strict=True)
        return [_pick(method(resize, output), k, resize) for resize, output, k in parts]

    def value(at: Point) -> Value:
        share = grad[at[: grad.rank]]
        for _, weight in chosen(at):
            share = share * weight.to(share.dtype)
        return share

    def place(at: Point) -> tuple[Point, Value]:
        return (*at[:2], *[position for position, _ in chosen(at)]), TRUE

    return summed_into(graph, (*grad.shape, *as_indices(counts)), place, value)


def _readers(method: Method, resizes: Sequence[_Resize]) -> list[Readers] | None:
    """For each dimension, the outputs that may read an input, if the sizes tell that."""
    if isinstance(method, _Nearest):
        return None
    radius, found = 1 if method is _linear else 2, []
    for resize in resizes:
        inputs, outputs, ratio = resize.inputs.static, resize.outputs.static, resize.exact_ratio
        if not (inputs and outputs and ratio):
            return None
        origin = Fraction(0) if resize.align_corners else (ratio - 1) / 2
        if origin + (outputs - 1) * ratio > inputs:
            return None  # Any number of outputs may read the last input.
        # The linear rule moves a centre that is before the first input onto it.
        below = radius - min(origin, Fraction(0)) * (method is _linear)
        found.append(Readers.of(inputs, ratio, origin, below, radius))
    return found


def _pick(taps: Taps, k: Index, resize: _Resize) -> tuple[Index, Value]:
    if len(taps) == 1:
        return taps[0]
    dtype = position_type(resize.inputs)
    position, weight = index_value(taps[0][0], dtype), taps[0][1]
    for number, tap in enumerate(taps[1:], 1):
        this = index_value(k, DType.I32).eq(number)
        position = select(this, index_value(tap[0], dtype), position)
        weight = select(this, tap[1], weight)
    return as_position(position, resize.inputs), weight


class _Filter:
    """Antialiasing in one dimension: a filter of `radius` 1 or 2, stretched when shrinking."""

    def __init__(self, graph: Graph, resize: _Resize, radius: int) -> None:
        self._resize, self._radius = resize, radius
        self._stretch = apply("max", resize.ratio, like(resize.ratio, 1))
        if resize.scale and not resize.align_corners:
            reach = as_index(math.ceil(radius / resize.scale))
        else:
            gaps = maximum(resize.outputs - int(resize.align_corners), 1)
            reach = ceil_divide(resize.inputs * radius, gaps)
        self.taps = maximum(reach, radius) * 2 + 1
        raw = graph.pointwise((self.taps, resize.outputs), lambda at: self._weight(at[1], at[0]))
        total = Reduction(graph, raw.shape, [0]).of("add", raw.dtype, raw.load)
        self.weights = graph.pointwise(
            raw.shape, lambda at: select(total[at].eq(0), 0, raw[at] / total[at])
        )

    def _locate(self, output: Index, tap: Index) -> tuple[Value, Value]:
        """The output's centre, and the input that the tap reads, which may be past the end."""
        dtype = self._resize.dtype
        centre = self._resize.ratio * (index_value(output, dtype) + 0.5)
        first = apply("floor", centre - self._stretch * self._radius + 0.5)
        return centre, clamp(first, like(first, 0)) + index_value(tap, dtype)

    def source(self, output: Index, tap: Index) -> tuple[Index, Value]:
        """The input that a tap reads, and whether the tap is inside the output's window."""
        centre, place = self._locate(output, tap)
        end = apply("floor", centre + self._stretch * self._radius + 0.5)
        inside = (place < end) & (place < index_value(self._resize.inputs, place.dtype))
        return self._resize.input(place), inside

    def _weight(self, output: Index, tap: Index) -> Value:
        centre, place = self._locate(output, tap)
        x, a = abs((place - centre + 0.5) / self._stretch), _SMOOTH_CUBIC_SHARPNESS
        curve = 1 - x if self._radius == 1 else select(x < 1, cubic_near(x, a), cubic_far(x, a))
        return select(self.source(output, tap)[1] & (x < self._radius), curve, 0)


def _filtered(graph: Graph, x: Tensor, dim: int, resize: _Resize, radius: int) -> Tensor:
    window = _Filter(graph, resize, radius)

    def terms(at: Point, k: Point) -> list[Value]:
        source, inside = window.source(at[dim], *k)
        return [select(inside, x[replaced(at, dim, source)] * window.weights[*k, at[dim]], 0)]

    shape = replaced(x.shape, dim, resize.outputs)
    return reduce_rows(graph, shape, [window.taps], simple("add", resize.dtype), terms)[0]


def _spread(graph: Graph, grad: Tensor, dim: int, resize: _Resize, radius: int) -> Tensor:
    window = _Filter(graph, resize, radius)

    def place(at: Point) -> tuple[Point, Value]:
        source, inside = window.source(at[dim], at[-1])
        return replaced(at[:-1], dim, source), inside

    def share(at: Point) -> Value:
        return grad[at[:-1]] * window.weights[at[-1], at[dim]]

    zeros = filled(graph, replaced(grad.shape, dim, resize.inputs), const(0, resize.dtype))
    return scattered(graph, zeros, (*grad.shape, window.taps), place, share, "add")


def _antialiased(radius: int, backward: bool, graph: Graph, x: Tensor, *rest: Any) -> Tensor:
    if not x.dtype.is_float:
        raise Unsupported("eager resizes integers in fixed point")
    shapes = (graph.result.shape, x.shape) if backward else (x.shape, graph.result.shape)
    resizes = _resizes(_cubic, *shapes, x.dtype, rest[1 + backward :])
    # Along a row the taps are gathered, which is best done where there are fewest rows.
    for dim in (2, 3) if graph.result.shape[2].hint < x.shape[2].hint else (3, 2):
        if resizes[dim - 2].inputs != resizes[dim - 2].outputs:
            x = (_spread if backward else _filtered)(graph, x, dim, resizes[dim - 2], radius)
    return conformed(graph, x)


_METHODS: dict[str, Method] = {
    **{f"upsample_nearest{rank}d": _Nearest(0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Nearest(0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
}
_RADII = {"_upsample_bilinear2d_aa": 1, "_upsample_bicubic2d_aa": 2}
RESIZE_OPERATORS = (*_METHODS, *_RADII)

for _name, _method in _METHODS.items():
    lowers(getattr(aten, _name).default)(partial(_resize, _method))
    lowers(getattr(aten, f"{_name}_backward").default)(partial(_resize_gradient, _method))
for _name, _radius in _RADII.items():
    lowers(getattr(aten, _name).default)(partial(_antialiased, _radius, False))
    lowers(getattr(aten, f"{_name}_backward").default)(partial(_antialiased, _radius, True))
