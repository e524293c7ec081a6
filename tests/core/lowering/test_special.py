"""Special functions against eager's float64 results, from their edges to their far tails."""

import pytest
import torch
from support import check, compiled

special, slow = torch.special, pytest.mark.slow
TARGETS = ["reference", *(pytest.param(name, marks=slow) for name in ("cpu", "cuda", "xpu"))]
pytestmark = pytest.mark.filterwarnings("ignore::polyfuse.PolyfuseWarning")
EDGES = torch.tensor([0, 1, -1, 2, -2, 0.5, torch.inf, -torch.inf, torch.nan])
POINTS = torch.cat([EDGES, torch.logspace(-6, 1.5, 30), torch.linspace(-9.9, 9.8, 41)])
TYPES = [torch.float32, pytest.param(torch.float64, marks=slow)]


def agree(function, target, dtype, *given, floor=0.0, double=1e-11):
    """Relative to each value, or to `floor` for a function that has zeros."""
    got = compiled(function, target)[0](*(x.to(dtype) for x in given))
    want = function(*(x.double() for x in given))
    rtol = 3e-5 if dtype is torch.float32 else double
    atol = max(floor * rtol, torch.finfo(dtype).tiny * 1e6)
    for name in want:
        message = lambda text, name=name: f"{name}: {text}"  # noqa: E731
        settings = {"rtol": rtol, "atol": atol, "equal_nan": True, "msg": message}
        torch.testing.assert_close(got[name], want[name].to(dtype), **settings)


def each(names):
    return lambda *given: {name: getattr(special, name)(*given) for name in names}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_bessel_and_airy(target, dtype):
    waves = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai".split()
    agree(each(waves), target, dtype, POINTS, floor=0.1, double=1e-5)  # Eager's own error.
    decays = [f"{scaled}modified_bessel_k{n}" for scaled in ("", "scaled_") for n in (0, 1)]
    agree(each(decays), target, dtype, POINTS)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_zeta_and_polygamma(target, dtype):
    powers = torch.cat([EDGES, torch.tensor([1.01, 2.5, 3, 4, 7.5, 30])])
    points = POINTS[POINTS.frac() != -0.5]  # Eager's odd ones cancel there.
    agree(each(["zeta"]), target, dtype, powers[:, None], points)
    agree(lambda x: {n: torch.polygamma(n, x) for n in (2, 3, 10)}, target, dtype, points)


def test_log_gamma_of_negative_subnormals():
    x = -torch.tensor([1e-45, 3e-42, 1e-38, 1e-21, 1e-19])
    got = compiled(torch.lgamma, "cpu")[0](x)
    torch.testing.assert_close(got, x.double().lgamma().float(), rtol=1e-6, atol=0)


def test_zeta_survives_cancellation_and_underflow():
    halves, far = torch.tensor([-0.5, -2.5, -50.5]), torch.tensor([1e20, 1e30])
    fast, _ = compiled(lambda q, far: (special.zeta(11, q), special.zeta(2, far)))
    # The terms of an odd power cancel in pairs, up to the one at `-q`.
    want = special.zeta(11, 1 - halves.double()).float(), 1 / far
    torch.testing.assert_close(fast(halves, far), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_incomplete_gamma(target, dtype):
    shapes = torch.cat([EDGES, torch.tensor([1e-5, 0.1, 3.5, 9.9, 11, 150, 999, 1001, 2e5, 1e9])])
    spread = torch.linspace(-4, 4, 9) * shapes.abs().sqrt()[:, None] + shapes[:, None]
    points = torch.cat([spread, POINTS[:39:2].expand(len(shapes), -1)], 1)
    functions = each(["gammainc", "gammaincc"])
    agree(functions, target, dtype, shapes[:, None], points, floor=1e-6, double=1e-7)


CHEBYSHEV = [f"{shifted}chebyshev_polynomial_{k}" for shifted in ("", "shifted_") for k in "tuvw"]
OTHERS = "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"


@pytest.mark.parametrize("target", TARGETS)
def test_polynomials_of_any_degree(target):
    names = (CHEBYSHEV + OTHERS.split())[:: 1 if target == "cpu" else 3]
    points = torch.cat([EDGES[:-1], torch.tensor([-0.9, 0.1, 0.7, 1.5, 1e30])]).double()
    degrees = torch.tensor([-1, -0.5, 0, 1, 2, 3.7, 6, 9, 40, 600, torch.nan]).double()[:, None]
    check(each(names), points, degrees, target=target, dynamic=True)
    check(lambda x: [each(names)(x, n) for n in (0, 1, 5, 12)], points, target=target)
