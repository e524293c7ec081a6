"""Activation functions and their gradients."""

from __future__ import annotations

import math

from polyfuse.core.ir.scalar import Operand, Value, at_least, select
from polyfuse.core.lowering.arithmetic import clamp
from polyfuse.core.lowering.common import aten, dimension, known, like, replaced, result
from polyfuse.core.lowering.elementwise import elementwise
from polyfuse.core.lowering.functions import erf, exp, expm1, log1p, tanh
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Value) -> Value:
    return clamp(x, like(x, 0))


@elementwise(aten.threshold)
def threshold(x: Value, limit: Value, value: Value) -> Value:
    return select(x <= limit, value, x)


@elementwise(aten.threshold_backward)
def threshold_gradient(grad: Value, x: Value, limit: Value) -> Value:
    return select(x <= limit, 0, grad)


@elementwise(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@elementwise(aten.sigmoid_backward)
def sigmoid_gradient(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward)
def tanh_gradient(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@elementwise(aten.silu)
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@elementwise(aten.silu_backward)
def silu_gradient(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return tanh(_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return erf(x * math.sqrt(0.5))


@elementwise(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@elementwise(aten.gelu_backward)
def gelu_gradient(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = (1 - gate * gate) * (0.5 * _GELU_SLOPE) * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        density = exp(x * x * -0.5) * (0.5 * _GELU_SLOPE)
    return grad * (0.5 * (1 + gate) + x * density)


@elementwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return select(x > 0, x, x * slope)


@elementwise(aten.leaky_relu_backward)
def leaky_relu_gradient(grad: Value, x: Value, slope: Value, is_result: Value) -> Value:
    return select(x > 0, grad, grad * slope)


@elementwise(aten.elu)
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return select(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@elementwise(aten.celu)
def celu(x: Value, alpha: Operand = 1) -> Value:
    return select(x > 0, x, expm1(x / alpha) * alpha)


@elementwise(aten.elu_backward)
def elu_gradient(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value
) -> Value:
    slope = x + alpha * scale if known(is_result) else alpha * scale * exp(x * input_scale)
    return select(x <= 0, grad * input_scale * slope, grad * scale)


@elementwise(aten.hardtanh)
def hardtanh(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    lowest = like(x, 0 if x.dtype.is_unsigned else -1)
    return clamp(x, lowest if low is None else low, like(x, 1) if high is None else high)


@elementwise(aten.hardtanh_backward)
def hardtanh_gradient(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return select((x <= low) | (x >= high), 0, grad)


def _ramp(x: Value) -> Value:
    return clamp(x + 3, like(x, 0), like(x, 6))


@elementwise(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return _ramp(x) / 6


@elementwise(aten.hardsigmoid_backward)
def hardsigmoid_gradient(grad: Value, x: Value) -> Value:
    return select(abs(x) < 3, grad * (1 / 6), 0)


@elementwise(aten.hardswish)
def hardswish(x: Value) -> Value:
    return x * _ramp(x) / 6


@elementwise(aten.hardswish_backward)
def hardswish_gradient(grad: Value, x: Value) -> Value:
    return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad))


@elementwise(aten.softplus)
def softplus(x: Value, beta: Operand = 1, limit: Operand = 20) -> Value:
    return select(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@elementwise(aten.softplus_backward)
def softplus_gradient(grad: Value, x: Value, beta: Value, limit: Value) -> Value:
    grown = exp(x * beta)
    return select(x * beta > limit, grad, grad * grown / (grown + 1))


def _mish_gate(x: Value) -> Value:
    """tanh(log(1 + exp(x))), with one exponential. It is 1 long before that would overflow."""
    grown = exp(select(x > 40, 40, x))
    square_less_one = grown * (grown + 2)
    return square_less_one / (square_less_one + 2)


@elementwise(aten.mish)
def mish(x: Value) -> Value:
    return x * _mish_gate(x)


@elementwise(aten.mish_backward)
def mish_gradient(grad: Value, x: Value) -> Value:
    gate = _mish_gate(x)
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@elementwise(aten.hardshrink)
def hardshrink(x: Value, width: Operand = 0.5) -> Value:
    return select(abs(x) <= width, 0, x)


@elementwise(aten.softshrink)
def softshrink(x: Value, width: Operand = 0.5) -> Value:
    return select(x > width, x - width, select(x < -width, x + width, x * 0))


@elementwise(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_gradient(grad: Value, x: Value, width: Value) -> Value:
    return select(abs(x) <= width, 0, grad)


def log_sigmoid(x: Value) -> Value:
    return clamp(x, None, like(x, 0)) - log1p(exp(-abs(x)))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid_with_buffer(graph: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
    # The second result is eager's scratch, which is empty on some devices.
    scratch = graph.operator.results[1]
    assert scratch is not None
    source = x if scratch.shape == x.shape else x.reindex(scratch.shape, lambda at: at)
    y = result(graph, lambda at: log_sigmoid(x[at]))
    return y, result(graph, lambda at: exp(-abs(source[at])), 1)


@lowers(aten.log_sigmoid_backward)
def log_sigmoid_gradient(graph: Graph, grad: Tensor, x: Tensor, scratch: Tensor) -> Tensor:
    return result(graph, lambda at: grad[at] * sigmoid(-x[at]))


@lowers(aten.glu)
def glu(graph: Graph, x: Tensor, dim: int = -1) -> Tensor:
    dim = dimension(dim, x.rank)
    half = graph.result.shape[dim]
    return result(graph, lambda at: x[at] * sigmoid(x[replaced(at, dim, at[dim] + half)]))


@lowers(aten.glu_backward)
def glu_gradient(graph: Graph, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dim = dimension(dim, x.rank)
    half = grad.shape[dim]

    def element(at: Point) -> Value:
        first = replaced(at, dim, at[dim] % half)
        gate = sigmoid(x[replaced(at, dim, first[dim] + half)])
        return grad[first] * select(at_least(at[dim], half), (1 - gate) * gate * x[first], gate)

    return result(graph, element)
