"""Powers, logarithms, and trigonometric and hyperbolic functions, from the IR's few primitives."""

from __future__ import annotations

import math
from functools import partial

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Value, apply, const, select
from polyfuse.core.lowering.arithmetic import (
    SIGNED_BITS,
    clamp,
    copysign,
    is_finite,
    is_infinite,
    multiply,
)
from polyfuse.core.lowering.common import aten, known, like, result
from polyfuse.core.lowering.elementwise import (
    Operand,
    Operands,
    Rounding,
    elementwise,
    in_steps,
    map_elements,
    rounding,
)
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Tensor

LN2 = math.log(2)
_FRACTION_BITS = {DType.F32: 23, DType.F64: 52}
_BIAS = {DType.F32: 127, DType.F64: 1023}
# Past this, x * x + 1 is x * x, and the square may overflow.
_LARGE = 2.0**28


def _primitive(name: str) -> partial[Value]:
    return elementwise(getattr(aten, name))(partial(apply, name))


exp, expm1, log, log1p = map(_primitive, ("exp", "expm1", "log", "log1p"))
sin, cos, tanh, atan2 = map(_primitive, ("sin", "cos", "tanh", "atan2"))
sqrt, rsqrt, erf, erfc = map(_primitive, ("sqrt", "rsqrt", "erf", "erfc"))


def split_exponent(x: Value) -> tuple[Value, Value]:
    """`(m, e)` with `x == m * 2**e` and `0.5 <= |m| < 1`; `(x, 0)` for zero, infinity and NaN."""
    width, bias, integer = _FRACTION_BITS[x.dtype], _BIAS[x.dtype], SIGNED_BITS[x.dtype]
    subnormal = abs(x) < 2.0 ** (1 - bias)
    bits = select(subnormal, x * 2.0**width, x).bitcast(integer)
    field = 2 * bias + 1
    exponent = ((bits >> width) & field) - (bias - 1) - subnormal.to(integer) * width
    mantissa = ((bits & ~(field << width)) | ((bias - 1) << width)).bitcast(x.dtype)
    ordinary = is_finite(x) & x.ne(0)
    return select(ordinary, mantissa, x), select(ordinary, exponent, 0)


@lowers(aten.frexp.Tensor)
def frexp(graph: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
    mantissa = result(graph, lambda at: split_exponent(x[at])[0])
    return mantissa, result(graph, lambda at: split_exponent(x[at])[1], 1)


@elementwise(aten.exp2)
def exp2(x: Value) -> Value:
    """Exact for whole numbers. The scale comes in two halves, to reach subnormals and infinity."""
    width, bias = _FRACTION_BITS[x.dtype], _BIAS[x.dtype]
    bounded = clamp(x, like(x, 4 - 2 * bias), like(x, 2 * bias - 4))
    whole = apply("round", select(x.isnan(), 0, bounded))
    exponent = whole.to(DType.I32).to(SIGNED_BITS[x.dtype])
    value = exp((bounded - whole) * LN2)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        value = value * ((part + bias) << width).bitcast(x.dtype)
    return value


@elementwise(aten.log2)
def log2(x: Value) -> Value:
    """Exact for powers of two, which programs round down to count bits."""
    mantissa, exponent = split_exponent(x)
    low = mantissa < math.sqrt(0.5)
    whole = exponent.to(DType.I32).to(x.dtype) - low.to(x.dtype)
    return log(select(low, mantissa * 2, mantissa)) * (1 / LN2) + whole


@elementwise(aten.log10)
def log10(x: Value) -> Value:
    """Exact for the powers of ten that the type holds, which programs round to count digits."""
    estimate = log(x) * (1 / math.log(10))
    whole = apply("round", estimate)
    count = clamp(select(x.isnan(), 0, whole), like(x, 0), like(x, 31)).to(DType.I32)
    exact = like(x, 1)
    for bit in range(5):
        exact = exact * select((count & (1 << bit)).ne(0), like(x, 10.0 ** (1 << bit)), 1)
    return select(exact.eq(x), whole, estimate)


def _repeated_product(x: Value, count: int) -> Value:
    if count <= 1:
        return x if count else like(x, 1)
    root = _repeated_product(x, count // 2)
    square = multiply(root, root)
    return multiply(square, x) if count % 2 else square


def _integer_power(base: Value, exponent: Value) -> Value:
    value, square = like(base, 1), base
    for bit in range(base.dtype.bits):
        value = select((exponent & (1 << bit)).ne(0), value * square, value)
        square = square * square
    # Only 1 and -1 have whole reciprocals, and for them the bits of the exponent gave the answer.
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, value)


def power(base: Value, exponent: Value) -> Value:
    number = known(exponent)
    if not base.dtype.is_float:
        if number is not None and number >= 0:
            return _repeated_product(base, int(number))
        return base | ~exponent if base.dtype.is_bool else _integer_power(base, exponent)
    if number in (0.5, -0.5):
        return sqrt(base) if number == 0.5 else rsqrt(base)
    if number is not None and number in range(-2, 9):
        product = _repeated_product(base, abs(int(number)))
        return 1 / product if number < 0 else product
    return exp2(exponent) if known(base) == 2 else apply("pow", base, exponent)


@lowers(aten.pow)
def raise_to_power(graph: Graph, base: Operand, exponent: Operand) -> Tensor:
    dtype = graph.result.dtype
    if dtype is DType.BF16 and isinstance(exponent, (int, float)) and exponent == 3:
        return map_elements(graph, lambda x: rounding(dtype)(x * x) * x, [base])
    return map_elements(graph, power, (base, exponent), None, Operands.ROUNDED)


@elementwise(aten.tan)
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@elementwise(aten.asin)
def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@elementwise(aten.acos)
def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@elementwise(aten.atan)
def atan(x: Value) -> Value:
    return atan2(x, like(x, 1))


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, which is finite a little further than `exp(x)`."""
    root = exp(x * 0.5)
    return root * 0.5 * root


@elementwise(aten.sinh)
def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return copysign(select(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x)


@elementwise(aten.cosh)
def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@elementwise(aten.asinh)
def asinh(x: Value) -> Value:
    size = abs(x)
    large = size > _LARGE
    excess = select(large, size - 1, size + size * size / (1 + sqrt(size * size + 1)))
    return copysign(log1p(excess) + select(large, like(x, LN2), 0), x)


@elementwise(aten.acosh)
def acosh(x: Value) -> Value:
    large = x > _LARGE
    excess = x - 1 + select(large, 0, sqrt((x - 1) * (x + 1)))
    return select(x < 1, math.nan, log1p(excess) + select(large, like(x, LN2), 0))


@elementwise(aten.atanh)
def atanh(x: Value) -> Value:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


@elementwise(aten.sinc)
def sinc(x: Value) -> Value:
    return select(x.eq(0), 1, sin(x * math.pi) / (x * math.pi))


@elementwise(aten.hypot)
def hypot(a: Value, b: Value) -> Value:
    # Scaling by a power of two is exact, and keeps the squares in range.
    step = 2.0 ** (_BIAS[a.dtype] * 3 // 4)
    size, edge = apply("max", abs(a), abs(b)), 2.0 ** (_BIAS[a.dtype] * 3 // 8)
    scale = select(size > edge, 1 / step, select(size < 1 / edge, like(a, step), 1))
    x, y = a * scale, b * scale
    return select(is_infinite(a) | is_infinite(b), math.inf, sqrt(x * x + y * y) / scale)


def _gap(a: Value, b: Value) -> Value:
    """`-|a - b|`, and 0 for equal infinities."""
    return select(a.eq(b), 0, -abs(a - b))


@elementwise(aten.logaddexp)
def log_add_exp(a: Value, b: Value) -> Value:
    return apply("max", a, b) + log1p(exp(_gap(a, b)))


@elementwise(aten.logaddexp2)
def log_add_exp2(a: Value, b: Value) -> Value:
    return apply("max", a, b) + log1p(exp(_gap(a, b) * LN2)) * (1 / LN2)


@in_steps(aten.xlogy, operands=Operands.ROUNDED)
def x_log_y(rounded: Rounding, x: Value, y: Value) -> Value:
    return select(x.eq(0) & ~y.isnan(), 0, x * rounded(log(y)))


@in_steps(aten.special_xlog1py, operands=Operands.ROUNDED)
def x_log1p_y(rounded: Rounding, x: Value, y: Value) -> Value:
    return select(x.eq(0) & ~y.isnan(), 0, x * rounded(log1p(y)))


@in_steps(aten.special_entr)
def entropy(rounded: Rounding, x: Value) -> Value:
    return select(x < 0, -math.inf, select(x.eq(0), 0, -x * rounded(log(x))))


@in_steps(aten.logit, operands=Operands.TERMS)
def logit(rounded: Rounding, x: Value, eps: Value | None = None) -> Value:
    if eps is not None:
        high = rounded(1 - eps)
        x = select(eps < 0, x, select(x < eps, eps, select(x > high, high, x)))
    return log(rounded(x / rounded(1 - x)))


@elementwise(aten.logit_backward)
def logit_gradient(grad: Value, x: Value, eps: Value | None = None) -> Value:
    edge = const(-1, x.dtype) if eps is None else eps
    outside = select(edge < 0, like(x, math.nan), 0)
    edge = select(edge < 0, 0, edge)
    return select((x < edge) | (x > 1 - edge), outside, grad / (x * (1 - x)))


elementwise(aten.deg2rad)(lambda x: x * (math.pi / 180))
elementwise(aten.rad2deg)(lambda x: x * (180 / math.pi))
elementwise(aten.angle)(lambda x: select(x.isnan(), x, select(x < 0, like(x, math.pi), 0)))


@elementwise(aten.ldexp)
def times_power_of_two(x: Value, exponent: Value) -> Value:
    # In two steps, since the power alone may be out of range when the product is not.
    half = select(is_finite(exponent), apply("trunc", exponent * 0.5), 0)
    return x * exp2(half) * exp2(exponent - half)
