"""Random operators as pointwise kernels: each element hashes its position with Philox."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import as_index, dot, row_major
from polyfuse.core.ir.scalar import TRUE, Value, apply, const, index_value, select
from polyfuse.core.lowering.activations import leaky_relu
from polyfuse.core.lowering.arithmetic import multiply_add
from polyfuse.core.lowering.common import Int, aten, position_type, require_types, result
from polyfuse.core.lowering.elementwise import Operand, read
from polyfuse.core.lowering.functions import cos, exp, log, log1p, sqrt, tan
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Unsupported, lowering_of, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

SEED_RANGE = -(2**63), 2**63 - 1
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10
# Draws lie this far apart in the counter's upper word, which leaves each 2**44 elements.
_DRAW_SPACING = 1 << 12
_DIGITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}
# Below this range, scaling one word is uniform to within a part in 2**16.
_NARROW_RANGE = 1 << 16


def philox(low: Value, high: Value, key: Value) -> tuple[Value, Value]:
    """Philox-2x32-10 (Salmon et al., 2011): two random u32 words for each 64-bit counter."""
    for _ in range(_ROUNDS):
        low, high = apply("mulhi", low, _MULTIPLIER) ^ key ^ high, low * _MULTIPLIER
        key = key + _KEY_STEP
    return low, high


class _Draw:
    """Random numbers for each element of the operator's result, independent of any other draw's."""

    def __init__(self, graph: Graph, generator: Any = None) -> None:
        if graph.options.eager_random:
            raise Unsupported("eager's random numbers were asked for")
        if generator is not None:
            raise Unsupported("it draws from a generator of its own")
        require_types(graph, DType.U32, DType.U64)
        if "seed" not in graph.shared:
            seed = graph.empty([1], DType.I64)
            graph.library("aten.randint.low_out", [*SEED_RANGE, [1]], out=seed, ordered=True)
            graph.shared["seed"] = Tensor.of(seed), count(0, _DRAW_SPACING)
        self._seed, offsets = graph.shared["seed"]
        self._offset, spec = next(offsets), graph.result
        # Counting in the order of memory lets the kernel's loops merge into one.
        layout = Buffer("", spec.dtype, spec.shape, spec.strides)
        self._strides = spec.strides if layout.is_dense else row_major(spec.shape)
        self._position = position_type(layout.numel)

    def words(self, at: Point) -> tuple[Value, Value]:
        seed, position = self._seed.load([0]), index_value(dot(at, self._strides), self._position)
        high = (seed >> 32).to(DType.U32) + self._offset
        if position.dtype is DType.I64:
            high = high + (position >> 32).to(DType.U32)
        return philox(position.to(DType.U32), high, seed.to(DType.U32))

    def wide(self, at: Point) -> Value:
        low, high = self.words(at)
        return high.to(DType.U64) << 32 | low.to(DType.U64)

    def uniform(self, at: Point, dtype: DType) -> Value:
        """Uniform in `[0, 1)`, with no more digits than `dtype` has, so none rounds up to 1."""
        digits = _DIGITS[dtype]
        if dtype is DType.F64:
            return (self.wide(at) >> 64 - digits).to(DType.I64).to(dtype) * 2.0**-digits
        return _fraction(self.words(at)[0], digits, DType.F32)

    def inside(self, at: Point, dtype: DType) -> Value:
        """Uniform in `(0, 1)`, for taking logarithms."""
        value = self.uniform(at, dtype)
        return select(value.eq(0), 2.0 ** (-1 - _DIGITS[dtype]), value)

    def normal(self, at: Point, dtype: DType) -> Value:
        """Standard normal, by the Box-Muller transform."""
        first, second = self.words(at)
        radius = sqrt(-2 * log(_fraction(first, 31, dtype) + 2.0**-32))
        return radius * cos(_fraction(second, 31, dtype) * (2 * math.pi))


def with_seed(seed: torch.Tensor, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """A random operator that draws by `seed` alone. This body runs only where it is not lowered."""
    device, on_host = seed.device, seed.device.type == "cpu"
    with torch.random.fork_rng([] if on_host else [device], device_type=device.type):
        state = torch.Generator(device).manual_seed(int(seed)).get_state()
        if on_host:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        return operator(*args, **kwargs)


@lowers(with_seed)
def _with_seed(graph: Graph, seed: Tensor, operator: Any, *args: Any, **kwargs: Any) -> Any:
    lowering, usual = lowering_of(operator), graph.shared
    assert lowering is not None
    graph.shared = {"seed": (seed, count(0, _DRAW_SPACING))}
    try:
        return lowering(graph, *args, **kwargs)
    finally:
        graph.shared = usual


def _fraction(word: Value, digits: int, dtype: DType) -> Value:
    return (word >> 32 - digits).to(DType.I32).to(dtype) * 2.0**-digits


@lowers(aten.rand, aten.rand_like)
def rand(graph: Graph, like: Any, generator: Any = None, **_: Any) -> Tensor:
    draw = _Draw(graph, generator)
    return result(graph, lambda at: draw.uniform(at, graph.result.dtype))


@lowers(aten.uniform)
def uniform(
    graph: Graph, like: Tensor, low: Scalar = 0, high: Scalar = 1, generator: Any = None
) -> Tensor:
    draw, dtype = _Draw(graph, generator), graph.result.dtype
    start, end = (graph.scalar(n, dtype).to(dtype.arithmetic) for n in (low, high))

    def element(at: Point) -> Value:
        value = multiply_add(draw.uniform(at, dtype.arithmetic), end - start, start)
        return select(value.to(dtype).to(value.dtype).eq(end), start, value)

    return result(graph, element)


@lowers(aten.normal)
def normal(
    graph: Graph, mean: Operand = 0, std: Operand = 1, *_: Any, generator: Any = None, **__: Any
) -> Tensor:
    draw, dtype = _Draw(graph, generator), graph.result.dtype.arithmetic
    shape = std.shape if isinstance(std, Tensor) else ()
    graph.require(shape, lambda at: read(graph, std, at, dtype) >= 0, "normal expects std >= 0")
    return result(
        graph,
        lambda at: (
            draw.normal(at, dtype) * read(graph, std, at, dtype) + read(graph, mean, at, dtype)
        ),
    )


@lowers(aten.randn, aten.randn_like, aten.normal_functional)
def normal_like(graph: Graph, like: Any, *moments: Scalar, **options: Any) -> Tensor:
    return normal(graph, *moments, **options)


def _integers(graph: Graph, low: Int, high: Int, generator: Any) -> Tensor:
    if isinstance(high, Tensor):
        raise Unsupported("the bound is a tensor")
    draw, span = _Draw(graph, generator), as_index(high) - low

    def element(at: Point) -> Value:
        if span.interval[1] <= _NARROW_RANGE:
            offset = apply("mulhi", draw.words(at)[0], index_value(span, DType.U32))
        else:
            offset = apply("rem", draw.wide(at), index_value(span, DType.U64))
        return offset.to(DType.I64) + index_value(low)

    return result(graph, element)


@lowers(aten.randint)
def randint(graph: Graph, *bounds_and_shape: Any, generator: Any = None, **_: Any) -> Tensor:
    low, high = (0, *bounds_and_shape[:-1])[-2:]
    return _integers(graph, low, high, generator)


@lowers(aten.randint_like)
def randint_like(
    graph: Graph, like: Tensor, *bounds: Int, generator: Any = None, **_: Any
) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return _integers(graph, low, high, generator)


def require_probabilities(graph: Graph, p: Operand, name: str) -> None:
    dtype = p.dtype.arithmetic if isinstance(p, Tensor) else DType.F32

    def holds(at: Point) -> Value:
        value = read(graph, p, at, dtype)
        return (value >= 0) & (value <= 1)

    shape = p.shape if isinstance(p, Tensor) else ()
    graph.require(shape, holds, f"all elements of {name} should be between 0 and 1")


def _chance(graph: Graph, draw: _Draw, p: Operand, at: Point) -> Value:
    dtype = DType.F64 if graph.result.dtype is DType.F64 else DType.F32
    return draw.uniform(at, dtype) < read(graph, p, at, dtype)


@lowers(aten.bernoulli)
def bernoulli(graph: Graph, x: Tensor, p: Operand | None = None, generator: Any = None) -> Tensor:
    draw = _Draw(graph, generator)
    chance = x if p is None else p
    require_probabilities(graph, chance, "p")
    return result(graph, lambda at: _chance(graph, draw, chance, at))


@lowers(aten.native_dropout)
def dropout(graph: Graph, x: Tensor, p: Scalar, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, result(graph, lambda at: TRUE, 1)
    draw, dtype = _Draw(graph), x.dtype.arithmetic
    require_probabilities(graph, p, "p")
    kept = result(graph, lambda at: ~_chance(graph, draw, p, at), 1)
    if isinstance(p, (int, float)):
        scale: Value = const(0 if p == 1 else 1 / (1 - p), dtype)
    else:
        rest = 1 - graph.scalar(p, dtype)
        scale = select(rest.eq(0), 0, 1 / rest)
    return result(graph, lambda at: x[at] * kept[at].to(dtype) * scale), kept


@lowers(aten.rrelu_with_noise_functional)
def random_leaky_relu(
    graph: Graph,
    x: Tensor,
    slopes: Tensor,
    low: Scalar = 1 / 8,
    high: Scalar = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        middle = (
            graph.scalar(low, x.dtype.arithmetic) + graph.scalar(high, x.dtype.arithmetic)
        ) / 2
        return result(graph, lambda at: leaky_relu(x[at], middle)), slopes
    drawn = uniform(graph, x, low, high, generator)
    used = result(graph, lambda at: select(x[at] <= 0, drawn[at], 1), 1)
    return result(graph, lambda at: x[at] * used[at]), used


def _transformed(
    formula: Callable[..., Value],
    graph: Graph,
    like: Tensor,
    *settings: Scalar,
    generator: Any = None,
) -> Tensor:
    draw = _Draw(graph, generator)
    dtype = DType.F64 if like.dtype is DType.F64 else DType.F32
    values = [graph.scalar(setting, dtype) for setting in settings]
    return result(graph, lambda at: formula(draw.inside(at, dtype), *values))


lowers(aten.exponential)(partial(_transformed, lambda u, rate=1: -log(u) / rate))
lowers(aten.geometric)(partial(_transformed, lambda u, p: apply("ceil", log(u) / log1p(-p))))
lowers(aten.cauchy)(
    partial(_transformed, lambda u, median=0, width=1: tan((u - 0.5) * math.pi) * width + median)
)


@lowers(aten.log_normal)
def log_normal(
    graph: Graph, like: Tensor, mean: Scalar = 1, std: Scalar = 2, generator: Any = None
) -> Tensor:
    draw, dtype = _Draw(graph, generator), like.dtype.arithmetic
    centre, spread = graph.scalar(mean, dtype), graph.scalar(std, dtype)
    return result(graph, lambda at: exp(draw.normal(at, dtype) * spread + centre))
