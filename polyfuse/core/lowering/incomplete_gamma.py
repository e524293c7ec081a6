"""The regularised incomplete gamma functions, `P(a, x)` and `Q(a, x) = 1 - P(a, x)`."""

from __future__ import annotations

import math
from functools import partial

from polyfuse.core.ir.scalar import Value, select
from polyfuse.core.lowering.arithmetic import copysign, is_finite, is_infinite
from polyfuse.core.lowering.common import aten, like, result, widened
from polyfuse.core.lowering.elementwise import read
from polyfuse.core.lowering.functions import erfc, exp, expm1, log, log1p, sqrt
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.iteration import iterate
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.special import (
    by_precision,
    log_gamma,
    log_gamma_near_two,
    polynomial,
    stirling_tail,
)
from polyfuse.core.lowering.tensor import Point, Tensor

# The first terms of Temme's expansion, each as a series in eta (DLMF 8.12.12 and 8.12.13).
_TEMME = (
    [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515],
    [-1 / 540, -1 / 288, 1 / 378, -77 / 77760],
    [25 / 6048, -139 / 51840],
)


def _is_large(a: Value) -> Value:
    """From here on, wherever the result does not underflow, those terms are enough."""
    return a > by_precision(a, 1000, 100_000)


def _is_lower(a: Value, x: Value) -> Value:
    """Whether the series for `P` is used, and not the continued fraction for `Q`."""
    return x < a + 1


def _distance(a: Value, x: Value) -> Value:
    """`x / a - 1 - log(x / a)`, which does not cancel where `x` is near `a`."""
    t = (x - a) / a
    s = t / (2 + t)
    odd_terms = polynomial(s * s, [2 / (2 * k + 3) for k in range(by_precision(a, 8, 17))])
    return select(abs(t) < 0.5, s * (t - s * s * odd_terms), t - log(x / a))


def _density(a: Value, x: Value) -> Value:
    """`x**a * exp(-x) / gamma(a + 1)`."""
    tail = stirling_tail(a, lambda n: 1 / (n * (n - 1))) / a
    by_stirling = exp(-a * _distance(a, x) - tail) / sqrt(a * (2 * math.pi))
    return select(a > 10, by_stirling, exp(a * log(x) - x - log_gamma(a + 1)))


def _by_temme(is_upper: bool, a: Value, x: Value) -> Value:
    distance = select(is_infinite(x / a), math.inf, _distance(a, x))
    eta = copysign(sqrt(2 * distance), x - a)
    near = select(abs(eta) < 1, eta, 0)  # Further out, the factor underflows.
    first, second, third = (polynomial(near, series) for series in _TEMME)
    rest = exp(-a * distance) / sqrt(a * (2 * math.pi)) * (first + (second + third / a) / a)
    sign = 1 if is_upper else -1
    return 0.5 * erfc(eta * sqrt(a * 0.5) * sign) + rest * sign


def _upper_for_small_a(a: Value, x: Value) -> Value:
    """`Q` for `a <= 1/2` and `x < 3/2`, where `1 - P` would cancel (DLMF 8.7.3)."""
    logarithm = a * log(x) - (log_gamma_near_two(a) - log1p(a))
    total: Value = like(x, 0)
    for n in range(by_precision(x, 12, 22), 0, -1):
        total = (total + 1 / (a + n)) * (x * (-1 / n))
    return -expm1(logarithm) - exp(logarithm) * a * total


def _start(a: Value, x: Value) -> list[Value]:
    """Both forms are sums. `ratio` is the continued fraction's, between successive denominators."""
    is_needed = (a > 0) & (x > 0) & is_finite(x) & ~_is_large(a)
    ratio = 1 / (x - a + 1)
    term = select(is_needed, select(_is_lower(a, x), 1, ratio), 0)
    return [a, x, like(a, 1), ratio, term, term]


def _goes_on(a: Value, x: Value, n: Value, ratio: Value, term: Value, total: Value) -> Value:
    return abs(term) > total * 2.0 ** -by_precision(a, 27, 56)


def _step(a: Value, x: Value, n: Value, ratio: Value, term: Value, total: Value) -> list[Value]:
    """A term of DLMF 8.7.1, or by Steed's method, one more level of Legendre's fraction."""
    numerator = n * (a - n) * ratio
    ratio = 1 / (x - a + (2 * n + 1) + numerator)
    term = term * select(_is_lower(a, x), x / (a + n), -numerator * ratio)
    return [a, x, n + 1, ratio, term, total + term]


def _incomplete_gamma(is_upper: bool, graph: Graph, shape: Tensor, point: Tensor) -> Tensor:
    def operands(at: Point) -> list[Value]:
        return [widened(read(graph, x, at, graph.result.dtype)) for x in (shape, point)]

    *_, totals = iterate(
        graph, graph.result.shape, lambda at: _start(*operands(at)), _goes_on, _step
    )

    def element(at: Point) -> Value:
        a, x = operands(at)
        lower = _density(a, x) * totals[at]
        upper = lower * a
        if is_upper:
            complement = select(a <= 0.5, _upper_for_small_a(a, x), 1 - lower)
            value = select(_is_lower(a, x), complement, upper)
        else:
            value = select(_is_lower(a, x), lower, 1 - upper)
        value = select(_is_large(a), _by_temme(is_upper, a, x), value)
        value = select(is_infinite(x), float(not is_upper), value)
        value = select(x.eq(0) | is_infinite(a), float(is_upper), value)
        value = select(a.eq(0), select(x > 0, like(x, not is_upper), math.nan), value)
        is_undefined = (a < 0) | (x < 0) | (is_infinite(a) & is_infinite(x))
        return select(is_undefined, math.nan, value)

    return result(graph, element)


lowers(aten.igamma.default)(partial(_incomplete_gamma, False))
lowers(aten.igammac.default)(partial(_incomplete_gamma, True))
