"""Bessel's and Airy's functions: power series near 0, and further out a fitted asymptotic form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from polyfuse.core.ir.scalar import Value, apply, select
from polyfuse.core.lowering.arithmetic import copysign, is_infinite
from polyfuse.core.lowering.common import aten, like
from polyfuse.core.lowering.elementwise import elementwise
from polyfuse.core.lowering.functions import LN2, cos, exp, log, power, sin, sqrt
from polyfuse.core.lowering.special import EULER, by_precision, polynomial

# The power series are used up to here, where they do not yet cancel.
_EDGE = 2.0


@cache
def _correction(order: float, direction: complex, terms: int) -> Any:
    """Chebyshev's coefficients, in `2 * _EDGE / x - 1`, of `K(z) * exp(z) * sqrt(2 * z / pi)`.

    There `z = direction * x`. It is the mean of `(1 + t / 2z) ** (order - 1/2)` over a gamma
    distribution (DLMF 10.32.8), which the trapezoid rule gives in `log(t)`.
    """
    t = np.exp(np.arange(-90, 5, 0.125))
    weights = np.exp(-t) * t ** (order + 0.5)

    def excess(u: Any) -> Any:
        ratios = np.outer((u + 1) / (4 * _EDGE * direction), t)
        return ((1 + ratios) ** (order - 0.5) - 1) @ (weights / weights.sum())

    return np.polynomial.chebyshev.chebinterpolate(excess, terms) + np.eye(1, terms + 1)[0]


def _corrected(order: float, direction: complex, part: Callable[[Any], Any], x: Value) -> Value:
    """The real or the imaginary `part` of that correction, by Clenshaw's recurrence."""
    first, *rest = map(float, part(_correction(order, direction, by_precision(x, 11, 32))))
    u = 2 * _EDGE / x - 1
    later: Value = like(x, 0)
    latest = later
    for coefficient in reversed(rest):
        later, latest = apply("fma", u + u, later, coefficient - latest), later
    return apply("fma", u, later, first - latest)


def _waves(order: float, x: Value, phase: float) -> tuple[Value, Value]:
    """The real and imaginary parts of `exp(i * (x - phase))` times the correction."""
    p, q = (_corrected(order, -1j, part, x) for part in (np.real, np.imag))
    # Subtracting the phase from a large `x` would round it away.
    c = cos(x) * math.cos(phase) + sin(x) * math.sin(phase)
    s = sin(x) * math.cos(phase) - cos(x) * math.sin(phase)
    return p * c - q * s, p * s + q * c


def _series(order: int, sign: int, x: Value, weight: Callable[[int], float]) -> Value:
    """The sum of `weight(k) * sign**k * (x / 2)**(2k + order) / (k! (k + order)!)`."""
    terms = [
        weight(k) * sign**k / (math.factorial(k) * math.factorial(k + order))
        for k in range(by_precision(x, 8, 14))
    ]
    return polynomial(x * x * 0.25, terms) * power(x * 0.5, like(x, order))


def _logarithmic(order: int, sign: int, x: Value) -> Value:
    """What the functions of the second kind have near 0, besides a pole (DLMF 10.8.1, 10.31.1)."""

    def digammas(k: int) -> float:
        return sum(1 / j for n in (k, k + order) for j in range(1, n + 1)) / 2 - EULER

    plain, weighted = (_series(order, sign, x, weight) for weight in (lambda k: 1, digammas))
    return (log(x) - LN2) * plain - weighted


def _asymptotic(order: int, x: Value) -> Sequence[Value]:
    """The functions of the first and of the second kind, beyond `_EDGE`."""
    scale = math.sqrt(2 / math.pi) / sqrt(x)
    return [wave * scale for wave in _waves(order, x, (2 * order + 1) * math.pi / 4)]


def _bessel_j(order: int, x: Value) -> Value:
    size = abs(x)
    near, far = _series(order, -1, size, lambda k: 1), _asymptotic(order, size)[0]
    value = select(size <= _EDGE, near, far)
    return value * copysign(like(x, 1), x) if order else value


def _bessel_y(order: int, x: Value) -> Value:
    near = (_logarithmic(order, -1, x) - (1 / x if order else 0)) * (2 / math.pi)
    return select(x.eq(0), -math.inf, select(x <= _EDGE, near, _asymptotic(order, x)[1]))


def _bessel_k(order: int, scaled: bool, x: Value) -> Value:
    """The modified function of the second kind, times `exp(x)` if `scaled`."""
    near = _logarithmic(order, 1, x) + 1 / x if order else -_logarithmic(order, 1, x)
    far = _corrected(order, 1, np.real, x) * math.sqrt(math.pi / 2) / sqrt(x)
    near, far = (near * exp(x), far) if scaled else (near, far * exp(-x))
    return select(x.eq(0), math.inf, select(x <= _EDGE, near, far))


elementwise(aten.special_bessel_j0)(partial(_bessel_j, 0))
elementwise(aten.special_bessel_j1)(partial(_bessel_j, 1))
elementwise(aten.special_bessel_y0)(partial(_bessel_y, 0))
elementwise(aten.special_bessel_y1)(partial(_bessel_y, 1))
elementwise(aten.special_modified_bessel_k0)(partial(_bessel_k, 0, False))
elementwise(aten.special_modified_bessel_k1)(partial(_bessel_k, 1, False))
elementwise(aten.special_scaled_modified_bessel_k0)(partial(_bessel_k, 0, True))
elementwise(aten.special_scaled_modified_bessel_k1)(partial(_bessel_k, 1, True))


@elementwise(aten.special_airy_ai)
def airy(x: Value) -> Value:
    """Away from 0 it is a Bessel function of the order 1/3 (DLMF 9.6.1, 9.6.6)."""
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for k in range(3, by_precision(x, 24, 39), 3):
        even.append(even[-1] / (k * (k - 1)))
        odd.append(odd[-1] / (k * (k + 1)))
    near = polynomial(x * x * x, even) + x * polynomial(x * x * x, odd)
    root = sqrt(abs(x))
    z, scale = abs(x) * root * 2 / 3, 1 / math.sqrt(math.pi) / sqrt(root)
    decaying = _corrected(1 / 3, 1, np.real, z) * exp(-z) * 0.5
    far = select(x > 0, decaying, _waves(1 / 3, z, math.pi / 4)[0]) * scale
    return select(is_infinite(x), math.nan, select(z <= _EDGE, near, far))


def _bessel_i(order: int, scaled: bool, x: Value) -> Value:
    """The modified function of the first kind, times `exp(-|x|)` if `scaled`."""
    size, edge = abs(x), by_precision(x, 9, 20)
    # The power series is in (x / edge)**2, so that no coefficient underflows.
    series = [
        (edge / 2) ** (2 * k) / (math.factorial(k) * math.factorial(k + order))
        for k in range(by_precision(x, 17, 38))
    ]
    near = polynomial(size * size / edge**2, series) * power(size * 0.5, like(x, order))
    asymptotic = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, by_precision(x, 11, 24)):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = polynomial(1 / size, asymptotic) / sqrt(size)
    if scaled:
        value = select(size < edge, near * exp(-size), far)
    else:
        value = select(size < edge, near, far * exp(size))
    return copysign(value, x) if order else value


elementwise(aten.i0, aten.special_modified_bessel_i0)(partial(_bessel_i, 0, False))
elementwise(aten.special_i1, aten.special_modified_bessel_i1)(partial(_bessel_i, 1, False))
elementwise(aten.special_i0e)(partial(_bessel_i, 0, True))
elementwise(aten.special_i1e)(partial(_bessel_i, 1, True))


@elementwise(aten.special_spherical_bessel_j0)
def spherical_bessel(x: Value) -> Value:
    return select(is_infinite(x), 0, select(x.eq(0), 1, sin(x) / x))
