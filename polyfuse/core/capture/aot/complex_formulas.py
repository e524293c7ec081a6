"""Complex arithmetic in terms of real nodes. Infinities and zeros follow C's complex functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.fx import Node

from polyfuse.core.capture.aot.graph_edits import call
from polyfuse.core.capture.nodes import aten


@dataclass(frozen=True)
class Real:
    """A node, with arithmetic that adds nodes where its graph is inserting."""

    node: Node

    def __call__(self, operator: Any, *others: Any) -> Real:
        arguments = (x.node if isinstance(x, Real) else x for x in others)
        return Real(call(self.node, operator, self.node, *arguments))

    def __add__(self, other: Real | float) -> Real:
        return self(aten.add.Tensor, other)

    def __sub__(self, other: Real) -> Real:
        return self(aten.sub.Tensor, other)

    def __mul__(self, other: Real | float) -> Real:
        return self(aten.mul.Tensor, other)

    def __truediv__(self, other: Real) -> Real:
        return self(aten.div.Tensor, other)

    def __neg__(self) -> Real:
        return self(aten.neg.default)

    def __abs__(self) -> Real:
        return self(aten.abs.default)

    def __and__(self, other: Real) -> Real:
        return self(aten.logical_and.default, other)

    def __or__(self, other: Real) -> Real:
        return self(aten.logical_or.default, other)

    def equals(self, number: float) -> Real:
        return self(aten.eq.Scalar, number)

    def choose(self, yes: Real, no: Real) -> Real:
        return self(aten.where.self, yes, no)

    def but(self, mask: Real, number: float) -> Real:
        return self(aten.masked_fill.Scalar, mask, number)


class Pair(NamedTuple):
    re: Real
    im: Real


def multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def conjugate(z: Pair) -> Pair:
    return Pair(z.re, -z.im)


def is_nonzero(z: Pair) -> Real:
    return z.re | z.im


def _add(a: Pair, b: Pair, alpha: complex = 1) -> Pair:
    """Eager multiplies by a complex `alpha` first, which makes a NaN beside an infinity."""
    re, im = complex(alpha).real, complex(alpha).imag
    return Pair(a.re + (b.re * re - b.im * im), a.im + (b.im * re + b.re * im))


def _subtract(a: Pair, b: Pair, alpha: complex = 1) -> Pair:
    return _add(a, b, -alpha)


def _divide(a: Pair, b: Pair) -> Pair:
    """Smith's method, which squares nothing and so does not overflow."""
    is_wide = abs(b.re)(aten.ge.Tensor, abs(b.im))
    larger, smaller = is_wide.choose(b.re, b.im), is_wide.choose(b.im, b.re)
    ratio = smaller / larger
    scale = (larger + smaller * ratio)(aten.reciprocal.default)
    re = is_wide.choose(a.re + a.im * ratio, a.re * ratio + a.im) * scale
    im = is_wide.choose(a.im - a.re * ratio, a.im * ratio - a.re) * scale
    by_zero = b.re.equals(0) & b.im.equals(0)
    return Pair(by_zero.choose(a.re / abs(b.re), re), by_zero.choose(a.im / abs(b.re), im))


def _one(like: Pair) -> Pair:
    return Pair(like.re(aten.ones_like.default), like.re(aten.zeros_like.default))


def _reciprocal(z: Pair) -> Pair:
    return _divide(_one(z), z)


def magnitude(z: Pair) -> Real:
    return z.re(aten.hypot.default, z.im)


def _angle(z: Pair) -> Real:
    return z.im(aten.atan2.default, z.re)


def _sign(z: Pair) -> Pair:
    size = magnitude(z)
    return Pair(*((x / size).but(size.equals(0), 0) for x in z))


def _exp(z: Pair) -> Pair:
    root = (z.re * 0.5)(aten.exp.default)  # The magnitude may overflow where a part does not.
    re, im = (z.im(turn) * root * root for turn in (aten.cos.default, aten.sin.default))
    is_lost = (z.im - z.im)(aten.isnan.default)
    vanishes, explodes = (is_lost & z.re.equals(x) for x in (-math.inf, math.inf))
    im = z.im.equals(0).choose(z.im, im)
    return Pair(re.but(vanishes, 0).but(explodes, math.inf), im.but(vanishes, 0))


def _is_beyond(x: Real, limit: float) -> Real:
    return abs(x)(aten.gt.Scalar, limit)


def _shrunk(z: Pair) -> tuple[Real, Pair]:
    """Whether its magnitude may overflow, and the number, divided by 4 if so."""
    is_huge = _is_beyond(z.re, 1e30) | _is_beyond(z.im, 1e30)
    return is_huge, Pair(*(is_huge.choose(x * 0.25, x) for x in z))


def _log(z: Pair) -> Pair:
    is_huge, small = _shrunk(z)
    size = magnitude(small)(aten.log.default)
    return Pair(is_huge.choose(size + math.log(4), size), _angle(z))


def _sqrt(z: Pair) -> Pair:
    is_huge, small = _shrunk(z)
    larger = (abs(small.re) * 0.5 + magnitude(small) * 0.5)(aten.sqrt.default)
    larger = is_huge.choose(larger * 2, larger)
    is_infinite = abs(z.im).equals(math.inf)
    smaller = (abs(z.im) / larger * 0.5).but(larger.equals(0), 0).but(is_infinite, math.inf)
    larger, is_left = larger.but(is_infinite, math.inf), z.re(aten.lt.Scalar, 0)
    im = is_left.choose(larger, smaller)(aten.copysign.Tensor, z.im)
    return Pair(is_left.choose(smaller, larger), im)


def _times(a: Real, b: Real) -> Real:
    """A product in which an exact zero wins over an infinity or a NaN."""
    return (a * b).but(a.equals(0) | b.equals(0), 0)


def _hyperbolic(even: Any, odd: Any, z: Pair) -> Pair:
    """`cosh` if `even` is that and `odd` is `sinh`; `sinh` if they change places."""
    cosine, sine = z.im(aten.cos.default), z.im(aten.sin.default)
    # Far out, both are `exp(|x|) / 2` in size, which may overflow where a part does not.
    is_far = _is_beyond(z.re, 40)
    x = is_far.choose(z.re * 0.5, z.re)
    rest = abs(x)(aten.exp.default).but(is_far(aten.logical_not.default), 1)
    re, im = _times(_times(x(even), cosine), rest), _times(_times(x(odd), sine), rest)
    return Pair(re.but(abs(z.re).equals(math.inf) & sine(aten.isnan.default), math.inf), im)


_cosh = partial(_hyperbolic, aten.cosh.default, aten.sinh.default)
_sinh = partial(_hyperbolic, aten.sinh.default, aten.cosh.default)


def _sin(z: Pair) -> Pair:
    im, re = _sinh(Pair(z.im, z.re))
    return Pair(re, im)


def _sigmoid(z: Pair) -> Pair:
    decay = _exp(Pair(-z.re, -z.im))
    return _reciprocal(Pair(decay.re + 1, decay.im))


def _dot(a: Pair, b: Pair) -> Pair:
    return Pair(*(x(aten.sum.default) for x in multiply(a, b)))


def _is_equal(a: Pair, b: Pair) -> Real:
    return a.re(aten.eq.Tensor, b.re) & a.im(aten.eq.Tensor, b.im)


def _is_unequal(a: Pair, b: Pair) -> Real:
    return a.re(aten.ne.Tensor, b.re) | a.im(aten.ne.Tensor, b.im)


_BINARY: dict[Any, Callable[..., Pair | Real]] = {
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda a, b, alpha=1: _subtract(b, a, alpha),
    aten.mul: multiply,
    aten.div: _divide,
    aten.eq: _is_equal,
    aten.ne: _is_unequal,
}
# Each is given its operands as complex numbers of one precision, as eager's kernel is.
FORMULAS: dict[Any, Callable[..., Pair | Real]] = {
    **{
        overload: formula
        for packet, formula in _BINARY.items()
        for overload in (packet.Tensor, packet.Scalar)
    },
    aten._conj.default: conjugate,
    aten._conj_physical.default: conjugate,
    aten.reciprocal.default: _reciprocal,
    aten.sgn.default: _sign,
    aten.abs.default: magnitude,
    aten.angle.default: _angle,
    aten.exp.default: _exp,
    aten.log.default: _log,
    aten.sqrt.default: _sqrt,
    aten.rsqrt.default: lambda z: _reciprocal(_sqrt(z)),
    aten.cosh.default: _cosh,
    aten.sinh.default: _sinh,
    aten.cos.default: lambda z: _cosh(Pair(-z.im, z.re)),
    aten.sin.default: _sin,
    aten.sigmoid.default: _sigmoid,
    aten.dot.default: _dot,
    aten.vdot.default: lambda a, b: _dot(conjugate(a), b),
    aten.isinf.default: lambda z: z.re(aten.isinf.default) | z.im(aten.isinf.default),
    aten.isnan.default: lambda z: z.re(aten.isnan.default) | z.im(aten.isnan.default),
}
# The exponents for which eager has a formula of its own.
POWERS: dict[Any, Callable[[Pair], Pair]] = {
    0: _one,
    1: lambda z: z,
    2: lambda z: multiply(z, z),
    3: lambda z: multiply(multiply(z, z), z),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(multiply(z, z)),
    0.5: _sqrt,
}
