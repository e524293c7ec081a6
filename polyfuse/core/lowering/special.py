"""Special functions, from their series, recurrences and Newton's method, without branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Value, apply, select
from polyfuse.core.lowering.arithmetic import copysign, floor, is_infinite
from polyfuse.core.lowering.common import aten, known, like, require_types, result
from polyfuse.core.lowering.elementwise import Rounding, elementwise, in_steps
from polyfuse.core.lowering.functions import (
    LN2,
    cos,
    erf,
    erfc,
    exp,
    log,
    log1p,
    power,
    sin,
    sqrt,
)
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

EULER = 0.5772156649015329
_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def by_precision(x: Value, single: int, double: int) -> int:
    return double if x.dtype is DType.F64 else single


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients go from the constant up."""
    value: Value = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = apply("fma", value, x, coefficient)
    return value


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = (math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -sum(earlier, Fraction(0)) / (n + 1) if n else Fraction(1)


def stirling_tail(z: Value, weight: Callable[[int], float]) -> Value:
    """The sum over even `n` from 2 of `bernoulli(n) * weight(n) / z**(n - 2)`."""
    orders = range(2, by_precision(z, 10, 20), 2)
    return polynomial(1 / (z * z), [float(_bernoulli(n)) * weight(n) for n in orders])


def _shift(x: Value) -> int:
    """The argument from which the gamma functions' asymptotic series are accurate."""
    return by_precision(x, 5, 10)


def _angle_of_fraction(x: Value) -> Value:
    """`pi * x`, less a multiple of pi."""
    return (x - apply("round", x)) * math.pi


def _is_pole(x: Value) -> Value:
    return (x <= 0) & floor(x).eq(x)


@cache
def _zeta(s: int) -> float:
    """Riemann's function less its first term, by Euler and Maclaurin."""
    tail = sum(
        float(_bernoulli(n)) * math.comb(s + n - 2, n - 1) / n * 20.0 ** (1 - s - n)
        for n in range(2, 16, 2)
    )
    head = math.fsum(k**-s for k in range(2, 20))
    return float(head + 20.0 ** (1 - s) / (s - 1) + 20.0**-s / 2 + tail)


def log_gamma_near_two(t: Value) -> Value:
    """`lgamma(2 + t)` for `|t| <= 1/2`."""
    terms = [(-1) ** k * _zeta(k) / k for k in range(2, by_precision(t, 13, 28))]
    return t * polynomial(t, [1 - EULER, *terms])


@elementwise(aten.lgamma)
def log_gamma(x: Value) -> Value:
    size, shift = abs(x), _shift(x)
    # Small arguments step to the series about 2, which keeps the zeros at 1 and 2 exact.
    t = size - apply("round", size)
    factors: Value = like(x, 1)
    for k in range(2, shift):
        factors = factors * select(size - t > k, t + k, 1)
    below = select(size - t < 1, size * (1 + t), select(size - t < 2, size, 1))
    near = log_gamma_near_two(t) + select(size - t < 2, -log(below), log(factors))
    tail = stirling_tail(size, lambda n: 1 / (n * (n - 1))) / size
    far = (size - 0.5) * (log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + tail
    positive = select(size < shift, near, far)
    sine = abs(sin(_angle_of_fraction(x)))
    mirrored = math.log(math.pi) - log(sine) - log(size) - positive
    # The function is even so near 0, where a subnormal angle would lose its digits.
    return select(is_infinite(x) | _is_pole(x), math.inf, select(x < -1e-20, mirrored, positive))


@elementwise(aten.digamma)
def digamma(x: Value) -> Value:
    y, shift = select(x < 0, 1 - x, x), _shift(x)
    z = y + shift
    value = log(z) - 0.5 / z - stirling_tail(z, lambda n: 1 / n) / (z * z)
    for k in reversed(range(shift)):
        value = value - 1 / (y + k if k else y)
    angle = _angle_of_fraction(x)
    mirrored = select(_is_pole(x), math.nan, value - math.pi * cos(angle) / sin(angle))
    return select(x < 0, mirrored, value)


def _trigamma(x: Value) -> Value:
    y, shift = select(x < 0.5, 1 - x, x), _shift(x)
    z = y + shift
    value = (1 + (0.5 + stirling_tail(z, lambda n: 1) / z) / z) / z
    for k in reversed(range(shift)):
        value = value + 1 / ((y + k) * (y + k))
    sine = sin(x * math.pi)
    return select(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def _inverse_power(x: Value, s: Value) -> Value:
    return power(1 / x, s) if known(s) is not None else apply("pow", x, -s)


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """The first terms, and for the rest the formula of Euler and Maclaurin."""
    head = by_precision(q, 6, 10)
    z = q + head
    corrections: Value = like(q, 0)
    for n in range(by_precision(q, 10, 22), 0, -2):
        growth = (s + (n - 1)) * (s + n) / (z * z)
        corrections = float(_bernoulli(n) / math.factorial(n)) + corrections * growth
    power_of_integral = _inverse_power(z, s - 1)  # `z ** -s` would underflow before the sum does.
    factor = 1 / (s - 1) + (0.5 + corrections * s / z) / z
    total = select(power_of_integral.eq(0), 0, power_of_integral * factor)
    for k in reversed(range(head)):
        total = total + _inverse_power(q + k, s)
    return total


@elementwise(aten.special_zeta)
def hurwitz_zeta(s: Value, q: Value) -> Value:
    """The terms below 0 are those of a positive series, less its tail. `s` must then be whole."""
    fraction, sign = q - floor(q), select(floor(s * 0.5).eq(s * 0.5), like(s, 1), -1)
    value = _zeta_of_positive(s, select(q < 0, fraction, q))
    # The two whole series may cancel exactly, so the tail is taken off last.
    both_sides = value + sign * _zeta_of_positive(s, floor(q) + 1 - q)
    mirrored = both_sides - sign * _zeta_of_positive(s, 1 - q)
    value = select(q < 0, select(floor(s).eq(s), mirrored, math.nan), value)
    value = select(is_infinite(q) | (is_infinite(s) & (q > 1)), math.nan, value)
    return select(s < 1, math.nan, select(s.eq(1) | _is_pole(q), math.inf, value))


@in_steps(aten.polygamma)
def polygamma(rounded: Rounding, order: Value, x: Value) -> Value:
    if (n := known(order)) is None:
        raise Unsupported("its order is not known until run time")
    if n < 2:
        return digamma(x) if n == 0 else _trigamma(x)
    factorial = math.gamma(n + 1) if n < 171 else math.inf
    return rounded(hurwitz_zeta(like(x, n + 1), x)) * (factorial if n % 2 else -factorial)


def _scaled_erfc_far(x: Value) -> Value:
    """`exp(x * x) * erfc(x)` from 4 on, by Laplace's continued fraction."""
    value = x
    for k in range(by_precision(x, 7, 26), 0, -1):
        value = x + (k / 2) / value
    return (1 / _ROOT_PI) / value


@elementwise(aten.special_erfcx)
def scaled_erfc(x: Value) -> Value:
    square = x * x
    lost = select(square > 1000, 0, apply("fma", x, x, -square))
    return select(x < 4, exp(square) * erfc(x) * (1 + lost), _scaled_erfc_far(x))


@elementwise(aten.special_log_ndtr)
def log_normal_distribution(x: Value) -> Value:
    t = x * _ROOT_HALF
    return select(x < -1, log(scaled_erfc(-t)) - LN2 - t * t, log1p(erfc(t) * -0.5))


def _inverse_erf(y: Value, rest: Value) -> Value:
    """The root of `erf(x) = y` for `y >= 0`, where `rest` is `1 - y` to full precision."""
    # Winitzki's estimate is within 0.2%, and each of Halley's steps triples the digits.
    logarithm = select(y < 0.5, log1p(-y * y), log(rest * (1 + y)))
    middle, term = logarithm * 0.5 + 2 / (math.pi * 0.147), logarithm * (-1 / 0.147)
    root = sqrt(middle * middle + term)
    x = sqrt(select(middle > 0, term / (root + middle), root - middle))
    for _ in range(by_precision(y, 2, 3)):
        # In the tail the equation is that of the logarithms, which neither underflow nor cancel.
        scaled = scaled_erfc(x) * (_ROOT_PI / 2)
        far = (log(rest) - log(scaled * (2 / _ROOT_PI)) + x * x) * scaled
        near = (erf(x) - y) * exp(x * x) * (_ROOT_PI / 2)
        x = x - select(y < 0.5, near / (1 + x * near), far / (1 - far * (0.5 / scaled - x)))
    return select(rest.eq(0), math.inf, x)


@elementwise(aten.erfinv)
def inverse_erf(y: Value) -> Value:
    return copysign(_inverse_erf(abs(y), 1 - abs(y)), y)


@elementwise(aten.special_ndtri)
def normal_quantile(p: Value) -> Value:
    rest = 2 * select(p < 0.5, p, 1 - p)
    return copysign(_inverse_erf(abs(2 * p - 1), rest) * math.sqrt(2), p - 0.5)


@lowers(aten.nextafter)
def next_after(graph: Graph, x: Tensor, target: Tensor) -> Tensor:
    dtype = graph.result.dtype
    integer = {16: DType.I16, 32: DType.I32, 64: DType.I64}[dtype.bits]
    require_types(graph, integer)

    def element(at: Point) -> Value:
        start, end = (t.load(at).to(dtype) for t in (x, target))
        a, b = start.to(dtype.arithmetic), end.to(dtype.arithmetic)
        bits = start.bitcast(integer)
        moved = select((a < b).eq(a > 0), bits + 1, bits - 1)
        moved = select(a.eq(0), (end.bitcast(integer) & integer.lowest) | 1, moved).bitcast(dtype)
        return select(a.isnan() | b.isnan(), math.nan, select(a.eq(b), end, moved))

    return result(graph, element)
