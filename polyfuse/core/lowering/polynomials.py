"""Orthogonal polynomials, by their three-term recurrences, which round and overflow as eager's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Value, apply, const, select
from polyfuse.core.lowering.arithmetic import floor
from polyfuse.core.lowering.common import Element, aten, like, result
from polyfuse.core.lowering.elementwise import Operand, read
from polyfuse.core.lowering.functions import acos, cos, sin
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.iteration import iterate
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

I64 = DType.I64
# A recurrence up to this degree is written out.
_MOST_STEPS = 64
# Where a formula of `x` and the degree takes the recurrence's place, and its value.
Shortcut = Callable[[Value, Value], tuple[Value, Value]]


@dataclass(frozen=True)
class _Family:
    """Degree 0 is 1, degree 1 is `first(x)`, and `k + 1` is `step(x, k, previous, current)`."""

    first: Callable[[Value], Value]
    step: Callable[[Value, Value, Value, Value], Value]
    shortcut: Shortcut
    is_shifted: bool = False


def _alternating(n: Value) -> Value:
    return 1 - 2 * (n - 2 * floor(n * 0.5))


def _chebyshev_shortcut(kind: str, above: int, x: Value, n: Value) -> tuple[Value, Value]:
    """The values at -1 and 1, and between them the trigonometric form, `above` this degree."""
    angle, one, odd = acos(x), like(x, 1), 2 * n + 1
    left, right, inside = {
        "t": (one, one, cos(n * angle)),
        "u": (n + 1, n + 1, sin((n + 1) * angle) / sin(angle)),
        "v": (odd, one, cos((n + 0.5) * angle) / cos(angle * 0.5)),
        "w": (one, odd, sin((n + 0.5) * angle) / sin(angle * 0.5)),
    }[kind]
    value = select(x.eq(1), right, select(x.eq(-1), left * _alternating(n), inside))
    return abs(x).eq(1) | ((abs(x) < 1) & (n > above)), value


def _chebyshev(kind: str, above: int, is_shifted: bool = False) -> _Family:
    def first(x: Value) -> Value:
        return x if kind == "t" else x + x + {"u": -0.0, "v": -1, "w": 1}[kind]

    shortcut = partial(_chebyshev_shortcut, kind, above)
    return _Family(first, lambda x, k, p, q: (x + x) * q - p, shortcut, is_shifted)


def _hermite_shortcut(x: Value, n: Value) -> tuple[Value, Value]:
    return n > (512 if x.dtype is DType.F64 else 128), like(x, math.nan)


_FAMILIES = {
    **{f"chebyshev_polynomial_{k}": _chebyshev(k, 6 if k == "t" else 8) for k in "tuvw"},
    **{
        f"shifted_chebyshev_polynomial_{k}": _chebyshev(k, 4 if k == "w" else 6, is_shifted=True)
        for k in "tuvw"
    },
    "hermite_polynomial_h": _Family(
        lambda x: x + x, lambda x, k, p, q: (x + x) * q - (k + k) * p, _hermite_shortcut
    ),
    "hermite_polynomial_he": _Family(
        lambda x: x, lambda x, k, p, q: x * q - k * p, _hermite_shortcut
    ),
    "laguerre_polynomial_l": _Family(
        lambda x: 1 - x,
        lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1),
        lambda x, n: (x.eq(0), like(x, 1)),
    ),
    "legendre_polynomial_p": _Family(
        lambda x: x,
        lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1),
        lambda x, n: (abs(x).eq(1), select(x > 0, 1, _alternating(n))),
    ),
}


def _polynomial(family: _Family, graph: Graph, point: Operand, degree: Operand) -> Tensor:
    dtype = graph.result.dtype
    if dtype.is_half:
        raise Unsupported("eager refuses half types")

    def operands(at: Point) -> tuple[Value, Value]:
        """A degree that is not finite counts as negative, as it does on x86."""
        x, n = read(graph, point, at, dtype), read(graph, degree, at, dtype)
        n = select(abs(n) < 2.0**63, apply("trunc", n), -1)
        return x + x - 1 if family.is_shifted else x, n

    def start(at: Point) -> list[Value]:
        x, n = operands(at)
        needed = select(family.shortcut(x, n)[0], 0, n).to(I64)
        return [x, needed, const(1, I64), like(x, 1), family.first(x)]

    def goes_on(x: Value, n: Value, k: Value, previous: Value, current: Value) -> Value:
        return (k < n) & ~current.isnan()

    def step(x: Value, n: Value, k: Value, previous: Value, current: Value) -> list[Value]:
        return [x, n, k + 1, current, family.step(x, k.to(dtype), previous, current)]

    def written_out(steps: int, at: Point) -> Value:
        state = start(at)
        for _ in range(steps):
            state = step(*state)
        return state[-1]

    recurrence: Element
    if isinstance(degree, (int, float)) and abs(degree) <= _MOST_STEPS:
        recurrence = partial(written_out, int(degree) - 1)
    else:
        recurrence = iterate(graph, graph.result.shape, start, goes_on, step)[-1].load

    def element(at: Point) -> Value:
        x, n = operands(at)
        value = select(*family.shortcut(x, n), select(n.eq(0), 1, recurrence(at)))
        return select(n < 0, 0, value)

    return result(graph, element)


for _name, _family in _FAMILIES.items():
    lowers(getattr(aten, f"special_{_name}"))(partial(_polynomial, _family))
