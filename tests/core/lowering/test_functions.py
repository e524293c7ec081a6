"""Functions that are built from the IR's primitives are about as accurate as eager's."""

import math

import pytest
import support
import torch
import torch.nn.functional as F
from torch import special

ELEMENTARY = [
    *(torch.tan, torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.asinh),
    *(torch.acosh, torch.atanh, torch.exp2, torch.log2, torch.log10, torch.sigmoid, special.entr),
]
SPECIAL = [
    *(torch.lgamma, torch.digamma, torch.erfinv, special.erfcx, special.ndtri, special.log_ndtr),
    *(special.i0, special.i0e, special.i1, special.i1e),
]


def arguments(dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0.01, 30, 500)])
    sizes = torch.cat([sizes, torch.tensor([0, 0.5, 1, 2, 3, 80, math.inf])]).to(dtype)
    return torch.cat([sizes, -sizes, torch.tensor([1 - 1e-6, math.nan], dtype=dtype)])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_functions_are_accurate_over_their_whole_range(dtype, error):
    functions, x = ELEMENTARY + SPECIAL, arguments(dtype)
    fast, _ = support.compiled(lambda x: [function(x) for function in functions])
    for function, got in zip(functions, fast(x), strict=True):
        want, eager = function(x.double()), function(x)
        # The reflected gamma functions have zeros, near which only an absolute error can be small.
        floor = 4 * error * (x < 2) if function in (torch.lgamma, torch.digamma) else 1e-37
        allowed = error * want.abs() + floor + 2 * (eager - want).abs()
        same = (got == want.to(dtype)) | (got == eager) | (got.isnan() & eager.isnan())
        good = same | ((got - want).abs() <= allowed)
        assert good.all(), f"{function.__name__} at {x[~good][:5]}: {got[~good][:5]}"


def test_exact_powers_have_exact_logarithms():
    def program(twos, tens):
        return twos.exp2(), twos.exp2().log2(), (2.0**twos).frexp(), tens.log10()

    fast, _ = support.compiled(program)
    twos = torch.arange(-149.0, 128.0)
    powers, logarithms, (mantissa, exponent), digits = fast(twos, 10.0 ** torch.arange(11.0))
    assert powers.tolist() == [2.0**n for n in range(-149, 128)]
    assert torch.equal(logarithms, twos)
    assert (mantissa == 0.5).all() and torch.equal(exponent.float(), twos + 1)
    assert digits.tolist() == list(range(11))


def test_functions_of_two_arguments_neither_overflow_nor_lose_infinities():
    def program(a, b):
        return a.hypot(b), a.logaddexp(b), a.logaddexp2(b), a.xlogy(b), a.atan2(b), a.pow(b)

    values = torch.tensor([0, 1e-30, 0.5, 2, -3, 1e30, math.inf, -math.inf, math.nan])
    support.check(program, values[:, None], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations_and_their_gradients(dtype):
    activations = [
        *(F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.leaky_relu, F.glu),
        *(F.hardtanh, F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.softplus),
        *(F.logsigmoid, torch.tanh, torch.sigmoid, lambda x: F.gelu(x, approximate="tanh")),
    ]

    def program(xs):
        return [activation(x) for activation, x in zip(activations, xs, strict=True)]

    xs = [torch.linspace(-7, 25, 66, dtype=dtype).requires_grad_() for _ in activations]
    support.check(program, xs, grad=True)
