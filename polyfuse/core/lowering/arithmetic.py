"""Arithmetic, comparisons and logic. The formulas are eager's, so that the bits agree."""

from __future__ import annotations

import math
import operator
from functools import partial

import torch

from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.scalar import FALSE, TRUE, Value, apply, select
from polyfuse.core.lowering.common import aten, known, like, result, widened
from polyfuse.core.lowering.elementwise import (
    Formula,
    Operand,
    Operands,
    elementwise,
    map_elements,
    read,
    require_fit,
    rounding,
)
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Tensor

SIGNED_BITS = {DType.F32: DType.I32, DType.F64: DType.I64}
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def operation(op: str, dtype: DType) -> str:
    """The scalar operation that stands for "add", "mul", "min" or "max" on this type."""
    return _ON_BOOL.get(op, op) if dtype.is_bool else op


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return apply("fma", a, b, c) if a.dtype.is_float else add(c, multiply(a, b))


@elementwise(aten.add, operands=Operands.TERMS)
def add(a: Value, b: Value, alpha: Value | Number = 1) -> Value:
    if isinstance(alpha, Value) and known(alpha) != 1:
        return multiply_add(b, alpha, a)
    return apply(operation("add", a.dtype), a, b)


@elementwise(aten.sub, operands=Operands.TERMS)
def subtract(a: Value, b: Value, alpha: Value | Number = 1) -> Value:
    return a - b if known(alpha) == 1 else add(a, b, -alpha)


@elementwise(aten.rsub, operands=Operands.TERMS)
def subtract_from(a: Value, b: Value, alpha: Value | Number = 1) -> Value:
    return subtract(b, a, alpha)


@elementwise(aten.mul, operands=Operands.FACTORS)
def multiply(a: Value, b: Value) -> Value:
    return apply(operation("mul", a.dtype), a, b)


def _has_wrong_sign(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def _exponent_of_two(divisor: Value) -> int | None:
    number = known(divisor)
    if isinstance(number, int) and number > 0 and number.bit_count() == 1:
        return number.bit_length() - 1
    return None


def floor_divide(a: Value, b: Value) -> Value:
    if (shift := _exponent_of_two(b)) is not None:
        return a >> shift
    if a.dtype.is_integer:
        quotient = a / b
        return quotient - _has_wrong_sign(a - quotient * b, b).to(a.dtype)
    # The rounded quotient may be an integer that the true one falls just short of.
    rest = apply("rem", a, b)
    quotient = (a - rest) / b - _has_wrong_sign(rest, b).to(a.dtype)
    low = apply("floor", quotient)
    nearest = select(quotient - low > 0.5, low + 1, low)
    return select(b.eq(0), a / b, select(quotient.eq(0), copysign(like(a, 0), a / b), nearest))


def remainder(a: Value, b: Value) -> Value:
    if _exponent_of_two(b) is not None:
        return a & (b - 1)
    rest = apply("rem", a, b)
    return select(_has_wrong_sign(rest, b), rest + b, rest)


def truncated_remainder(a: Value, b: Value) -> Value:
    return apply("rem", a, b)


def _dividing(formula: Formula, operands: Operands, graph: Graph, a: Operand, b: Operand) -> Tensor:
    dtype, shape = graph.result.dtype, graph.result.shape
    if dtype.is_integer and graph.on_host:  # On a GPU, eager gives some number.
        graph.require(shape, lambda at: read(graph, b, at, dtype).ne(0), "ZeroDivisionError")
    return map_elements(graph, formula, (a, b), None, operands)


@lowers(aten.div, aten.true_divide)
def divide(graph: Graph, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    # The quotient of two tensors is rounded to a half before it is truncated.
    rounded = rounding(graph.result.dtype) if isinstance(b, Tensor) and b.rank else widened
    formulas: dict[str | None, Formula] = {
        None: operator.truediv,
        "floor": floor_divide,
        "trunc": lambda x, y: truncate(rounded(x / y)),
    }
    return _dividing(formulas[rounding_mode], Operands.QUOTIENT, graph, a, b)


lowers(aten.floor_divide)(partial(_dividing, floor_divide, Operands.QUOTIENT))
lowers(aten.remainder)(partial(_dividing, remainder, Operands.PROMOTED))
lowers(aten.fmod)(partial(_dividing, truncated_remainder, Operands.PROMOTED))


@elementwise(aten.addcmul)
def add_product(x: Value, a: Value, b: Value, value: Value | Number = 1) -> Value:
    return multiply_add(a * value, b, x)


@elementwise(aten.addcdiv)
def add_quotient(x: Value, a: Value, b: Value, value: Value | Number = 1) -> Value:
    return x + a * value / b


@elementwise(aten.lerp)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    near = (weight < 0.5) & (weight > -0.5)
    return multiply_add(select(near, weight, weight - 1), end - start, select(near, start, end))


@elementwise(aten.neg)
def negate(x: Value) -> Value:
    return -x


@elementwise(aten.abs)
def absolute(x: Value) -> Value:
    return x if x.dtype.is_bool or x.dtype.is_unsigned else abs(x)


@elementwise(aten.reciprocal)
def reciprocal(x: Value) -> Value:
    return 1 / x


@elementwise(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return x if x.dtype.is_bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@elementwise(aten.signbit, operands=Operands.PROMOTED)
def sign_bit(x: Value) -> Value:
    return FALSE if x.dtype.is_bool else x.bitcast(SIGNED_BITS.get(x.dtype, x.dtype)) < 0


@elementwise(aten.copysign)
def copysign(magnitude: Value, signed: Value) -> Value:
    return select(sign_bit(signed), -abs(magnitude), abs(magnitude))


def _rounded(op: str, x: Value) -> Value:
    return apply(op, x) if x.dtype.is_float else x


@elementwise(aten.floor)
def floor(x: Value) -> Value:
    return _rounded("floor", x)


@elementwise(aten.ceil)
def ceil(x: Value) -> Value:
    return _rounded("ceil", x)


@elementwise(aten.trunc)
def truncate(x: Value) -> Value:
    return _rounded("trunc", x)


@elementwise(aten.frac)
def fraction(x: Value) -> Value:
    return x - truncate(x)


@lowers(aten.round)
def round_to_even(graph: Graph, x: Tensor, decimals: Scalar = 0) -> Tensor:
    if not isinstance(decimals, int):
        raise Unsupported("the number of decimals is symbolic")
    # On a GPU, the scale and the scaled value are of the tensor's own type.
    rounded = widened if graph.on_host else rounding(x.dtype)

    def formula(value: Value) -> Value:
        if decimals == 0:
            return _rounded("round", value)
        scale = rounded(like(value, math.pow(10, abs(decimals))))
        if decimals > 0:
            return apply("round", rounded(value * scale)) / scale
        return apply("round", rounded(value / scale)) * scale

    return map_elements(graph, formula, [x])


@elementwise(aten.maximum)
def larger(a: Value, b: Value) -> Value:
    return apply(operation("max", a.dtype), a, b)


@elementwise(aten.minimum)
def smaller(a: Value, b: Value) -> Value:
    return apply(operation("min", a.dtype), a, b)


@elementwise(aten.fmax)
def larger_number(a: Value, b: Value) -> Value:
    return select(b.isnan() | less(b, a), a, b)


@elementwise(aten.fmin)
def smaller_number(a: Value, b: Value) -> Value:
    return select(b.isnan() | less(a, b), a, b)


def _is_number(bound: Value) -> bool:
    """A comparison with a bound that cannot be NaN is cheaper, and keeps the sign of a zero."""
    number = known(bound)
    return isinstance(number, float) and not math.isnan(number)


@elementwise(aten.clamp, aten.clamp_min)
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low is not None:
        x = select(x < low, low, x) if _is_number(low) else larger(x, low)
    if high is not None:
        x = select(x > high, high, x) if _is_number(high) else smaller(x, high)
    return x


@elementwise(aten.clamp_max)
def clamp_above(x: Value, high: Value) -> Value:
    return clamp(x, None, high)


@elementwise(aten.heaviside)
def heaviside(x: Value, at_zero: Value) -> Value:
    return select(x.eq(0), at_zero, less(like(x, 0), x).to(x.dtype))


@elementwise(aten.lt, operands=Operands.PROMOTED)
def less(a: Value, b: Value) -> Value:
    return ~a & b if a.dtype.is_bool else a < b


@elementwise(aten.le, operands=Operands.PROMOTED)
def less_or_equal(a: Value, b: Value) -> Value:
    return ~a | b if a.dtype.is_bool else a <= b


elementwise(aten.gt, operands=Operands.PROMOTED)(lambda a, b: less(b, a))
elementwise(aten.ge, operands=Operands.PROMOTED)(lambda a, b: less_or_equal(b, a))
elementwise(aten.eq, operands=Operands.PROMOTED)(Value.eq)
elementwise(aten.ne, operands=Operands.PROMOTED)(Value.ne)
elementwise(aten.isnan, operands=Operands.PROMOTED)(Value.isnan)

elementwise(aten.logical_and, operands=Operands.BOOL)(operator.and_)
elementwise(aten.logical_or, operands=Operands.BOOL)(operator.or_)
elementwise(aten.logical_xor, operands=Operands.BOOL)(operator.xor)
elementwise(aten.logical_not, operands=Operands.BOOL)(operator.invert)

elementwise(aten.bitwise_and)(operator.and_)
elementwise(aten.bitwise_or)(operator.or_)
elementwise(aten.bitwise_xor)(operator.xor)
elementwise(aten.bitwise_not)(operator.invert)
elementwise(aten.bitwise_left_shift, aten.__lshift__)(operator.lshift)
elementwise(aten.bitwise_right_shift, aten.__rshift__)(operator.rshift)


@elementwise(aten.isinf, operands=Operands.PROMOTED)
def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else FALSE


@elementwise(aten.isposinf, operands=Operands.PROMOTED)
def is_plus_infinity(x: Value) -> Value:
    return x.eq(math.inf) if x.dtype.is_float else FALSE


@elementwise(aten.isneginf, operands=Operands.PROMOTED)
def is_minus_infinity(x: Value) -> Value:
    return x.eq(-math.inf) if x.dtype.is_float else FALSE


@elementwise(aten.isfinite, operands=Operands.PROMOTED)
def is_finite(x: Value) -> Value:
    return abs(x) < math.inf if x.dtype.is_float else TRUE


@lowers(aten.nan_to_num)
def nan_to_number(
    graph: Graph,
    x: Tensor,
    nan: Scalar | None = None,
    plus: Scalar | None = None,
    minus: Scalar | None = None,
) -> Tensor:
    if not x.dtype.is_float:
        return x

    def formula(value: Value, nan: Value, plus: Value, minus: Value) -> Value:
        finite = select(value.eq(math.inf), plus, select(value.eq(-math.inf), minus, value))
        return select(value.isnan(), nan, finite)

    largest = torch.finfo(x.dtype.torch).max
    pairs = zip((nan, plus, minus), (0.0, largest, -largest), strict=True)
    return map_elements(graph, formula, [x, *[usual if n is None else n for n, usual in pairs]])


@lowers(aten.where.self)
def where(graph: Graph, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    dtype = graph.result.dtype
    return result(
        graph,
        lambda at: select(
            condition.load(at).to(DType.BOOL), read(graph, a, at, dtype), read(graph, b, at, dtype)
        ),
    )


@lowers(aten.masked_fill)
def masked_fill(graph: Graph, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_fit(graph, value)
    return where(graph, mask, value, x)
