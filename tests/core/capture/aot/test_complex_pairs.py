import pytest
import torch
from support import check, compiled, kernels_of


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.view(1, -1, 1, pairs.shape[-1])).flatten(3).type_as(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel_each_way(dynamic):
    x = torch.randn(2, 5, 3, 8, requires_grad=True)
    turns = torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    programs = check(rotary, x, turns, grad=True, dynamic=dynamic)
    assert [len(kernels_of(program)) for program in programs] == [1, 1]


FUNCTIONS = {
    "arithmetic": lambda z, w, x: (z * w - 2j) * x + w.conj() * 0.5,
    "magnitude": lambda z, w, x: (z * w).abs() + z.abs().sum(0),
    "parts": lambda z, w, x: (z * w).real * (z + x).imag,
    "polar": lambda z, w, x: (torch.polar(x.abs(), x) * z).sum(-1),
    "views": lambda z, w, x: (z.t().flip(0)[1:] * w[1:, None]).reshape(-1) * 2,
    "aliases": lambda z, w, x: (y := z * w, torch.view_as_real(y), y[1:]),
    "view of an input": lambda z, w, x: (torch.view_as_real(z), z.real * 2),
    "transposed result": lambda z, w, x: torch.view_as_real(z.t() * 2),
}


@pytest.mark.parametrize("conjugated", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_eagers(name, conjugated):
    z, w = torch.randn(3, 4, dtype=torch.complex64), torch.randn(4, dtype=torch.complex128)
    leaves = [t.requires_grad_() for t in (z, w.to(z.dtype) if conjugated else w, torch.randn(4))]
    given = leaves[0], leaves[1].conj() if conjugated else leaves[1], leaves[2]
    outcomes = []
    for function in compiled(FUNCTIONS[name], strict=False)[0], FUNCTIONS[name]:
        results = function(*given)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum((y.abs() ** 2).sum() + y.sum().real for y in results)
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True, retain_graph=True)
        memories = [t.untyped_storage().data_ptr() for t in (*results, *given)]
        layouts = [y.stride() for y in results], [*map(memories.index, memories)]
        outcomes.append((results, gradients, layouts))
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["arithmetic", "magnitude", "parts", "polar", "views"])
def test_nothing_falls_back(name):
    z = torch.randn(3, 4, dtype=torch.complex64)
    given = z, torch.randn(4, dtype=torch.complex64), torch.randn(4)
    torch.testing.assert_close(compiled(FUNCTIONS[name])[0](*given), FUNCTIONS[name](*given))


def test_numbers_that_are_not_finite():
    edges = torch.tensor([0, -0.0, 1, -2, 1e30, 1e-30, torch.inf, -torch.inf, torch.nan])
    z = torch.view_as_complex(torch.cartesian_prod(edges, edges))

    def function(z):
        return z.abs(), z.angle(), torch.view_as_real(z * 2), torch.view_as_real(z[:, None] + z)

    torch.testing.assert_close(compiled(function)[0](z), function(z), equal_nan=True)


def test_a_gradient_may_be_lazily_negated_or_zero():
    x = torch.tensor(3.0, requires_grad=True)
    fast, _ = compiled(lambda x: x * 2)
    negated, zero = torch.tensor(1 + 1j).conj().imag, torch._efficientzerotensor(())
    assert [torch.autograd.grad(fast(x), x, seed)[0] for seed in (negated, zero)] == [-2, 0]


def test_a_gradient_may_come_lazily_conjugated():
    z = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    upstream = torch.randn_like(z).conj()
    for function, seed in (lambda z: z * 2j, upstream), (lambda z: z.abs() * 2, upstream.imag):
        results = (f(z) for f in (compiled(function, strict=False)[0], function))
        torch.testing.assert_close(*(torch.autograd.grad(y, z, seed) for y in results))


EDGES = torch.tensor([0, -0.0, 1, -2, 0.3, 80, 1e15, 1e-15, torch.inf, -torch.inf, torch.nan])


@pytest.mark.parametrize("name", "exp log sqrt rsqrt reciprocal sigmoid sin cos sinh cosh".split())
def test_functions_at_the_edges(name):
    def function(z):
        return getattr(torch, name)(z)

    z = torch.view_as_complex(torch.cartesian_prod(EDGES, EDGES))
    spread = torch.stack([z, z], 1)[:, 0]  # Eager's vector kernels have other edges than C's.
    got, want = (torch.view_as_real(f(spread)) for f in (compiled(function)[0], function))
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-7)


def test_no_step_overflows_where_the_result_does_not():
    def function(huge, far):
        return huge.log(), huge.sqrt(), far.cosh(), far.sinh(), (far * 1j).sin()

    given = torch.tensor([3e38 - 3e38j]), torch.tensor([89.6 + 0.8j, -89.6 + 0.8j, 41 + 2j])
    want = [y.cfloat() for y in function(*(z.cdouble() for z in given))]
    torch.testing.assert_close([*compiled(function)[0](*given)], want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_spectral_layer_has_no_fallback(dynamic):
    def function(x, gains):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros_like(spectrum)
        kept[:, :3] = spectrum[:, :3] / (torch.complex(*gains) ** 2 + 1)
        mixed = torch.cat([kept, kept.exp().mean(0, keepdim=True)]).t()
        return torch.fft.irfft(mixed, dim=0), mixed * x.shape[0], kept.conj().imag * 2

    given = torch.randn(4, 8, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    check(function, *given, grad=True, dynamic=dynamic)


def test_a_rotary_embedding_may_be_written_to_a_cache():
    def function(cache, x, turns):
        cache[:, 2:7] = rotary(x, turns)

    turns = torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    check(function, torch.zeros(2, 9, 3, 8), torch.randn(2, 5, 3, 8), turns)


def test_equal_results_have_their_own_memory():
    x = torch.randn(3, 2)
    fast, _ = compiled(lambda x: [torch.view_as_complex(y) for y in (x.clone(), x * 2, x * 2)])
    assert len({y.data_ptr() for y in (x, *fast(x))}) == 4
