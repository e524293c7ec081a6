import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import compiled
from torch import nn
from torch.utils.checkpoint import checkpoint

import polyfuse

slow = pytest.mark.slow


def derivatives(function, inputs, order=2):
    """The result, and the gradients of a norm of it, of a norm of those, and so on."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    sources = [x for x in leaves if x.requires_grad]
    found = [[function(*leaves)]]
    for left in reversed(range(order)):
        norm = sum(x.sin().sum() for x in found[-1])
        settings = {"create_graph": left > 0, "materialize_grads": True}
        found.append(torch.autograd.grad(norm, sources, **settings))
    return found, leaves


def agree(function, *inputs, order=2, **options):
    fast, programs = compiled(function, higher_order=True, **options)
    torch.testing.assert_close(*(derivatives(f, inputs, order) for f in (fast, function)))
    return programs


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def partly_constant(x, w):
    with torch.no_grad():
        scale, column = (x @ w).exp(), w[:, 0]
    return (x @ w).tanh() * scale * x.detach().sum() * (x * column).sum()


def with_writes(x, w):
    y = torch.zeros(3, 4, dtype=x.dtype)
    y[:, 1:3] = (x @ w).sigmoid()
    y[0] *= x[1]
    return y.mul_(x)


@torch.library.custom_op("tests::cube_of_any_order", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
polyfuse.decomposition(cube)(lambda x: x * x * x)

FUNCTIONS = {
    "layers": lambda x, w: F.silu((x @ w).tanh() @ w.t()) * x,
    "partly constant": partly_constant,
    "writes": with_writes,
    "norm": lambda x, w: F.layer_norm(x, (4,), w[:, 0], w[:, 1]).softmax(-1) @ w,
}
MORE = {
    "kinks": lambda x, w: F.leaky_relu(x @ w).abs() * x.amax(-1, keepdim=True) * x.norm(),
    "custom operator": lambda x, w: cube(x @ w) * cube(x.detach()).sum(),
    "inverse": lambda x, w: torch.linalg.inv(x.t() @ x + torch.eye(4)) @ w,
    "spectrum": lambda x, w: torch.fft.irfft(torch.fft.rfft(x) ** 2) @ w,
    "cosine": lambda x, w: F.cosine_similarity(x, x * w[:, 0], eps=1.5),
    "gathers": lambda x, w: F.gelu(x[torch.tensor([0, 0, 2])] @ w).cumsum(0).log_softmax(1),
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False) ** 2,
    "convolution": lambda x, w: F.max_pool2d(F.conv2d(x[None], w[None, None, :2]).tanh(), 2, 1),
    "complex": lambda x, w: (torch.polar(x, x * 2) * torch.view_as_complex(w)).abs() ** 3,
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *(pytest.param(x, marks=slow) for x in MORE)])
def test_second_derivatives_are_eagers(name):
    agree((FUNCTIONS | MORE)[name], *leaves((3, 4), (4, 2)))


def test_a_third_pass_is_compiled_too():
    agree(lambda x, w: (x @ w).tanh(), *leaves((3, 4), (4, 2)), order=3)


def test_saved_tensors_may_come_back_with_other_strides():
    def function(x):
        return x.sin().cumsum(0).exp()

    fast, inputs = compiled(function, higher_order=True)[0], [leaves((3, 4))[0].t()]
    packing = torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x)
    for hooks in contextlib.nullcontext(), packing:
        with hooks:
            torch.testing.assert_close(*(derivatives(f, inputs) for f in (fast, function)))


def test_an_input_that_is_written_may_have_gaps():
    def function(x, total):
        return total.add_(x.detach()).cos() * x**3

    def with_gaps(f):
        return lambda x: f(x, torch.arange(24.0).double().view(3, 8)[:, :4])

    fast, inputs = compiled(function, higher_order=True)[0], leaves((3, 4))
    torch.testing.assert_close(*(derivatives(with_gaps(f), inputs) for f in (fast, function)))


def two_views(x):
    y = x.sin()
    return y[1:], y.t()[:2]


@pytest.mark.parametrize("function", [two_views, lambda x: (x[1:], x.t(), x.exp())])
def test_a_write_to_one_result_reaches_the_gradients_of_its_aliases(function):
    def writing(f):
        def run(leaf):
            first, second, *_ = f((leaf * 1)[1:])
            return first.mul_(3).sum() + second.sum() ** 2

        return run

    fast, inputs = compiled(function, higher_order=True)[0], leaves((4, 3))
    torch.testing.assert_close(*(derivatives(writing(f), inputs) for f in (fast, function)))


def test_as_strided_counts_from_the_start_of_an_inputs_storage():
    def function(x):
        return x.as_strided((2, 2), (1, 1), 4).sin()

    fast, inputs = compiled(function, higher_order=True)[0], leaves(12)
    ours, eagers = (lambda x, f=f: f(x[3:9]) for f in (fast, function))
    torch.testing.assert_close(derivatives(ours, inputs, 1), derivatives(eagers, inputs, 1))
    with pytest.raises(RuntimeError, match="as_strided on an input"):
        derivatives(ours, inputs)


torch.library.define("tests::doubled", "(Tensor x, Tensor(a!)? log=None) -> Tensor")
torch.library.impl("tests::doubled", "CompositeExplicitAutograd", lambda x, log=None: x * 2)


def test_an_operator_may_be_called_without_what_it_would_write():
    agree(lambda x: x.sin() * torch.ops.tests.doubled(x.detach()), *leaves(3), strict=False)


def test_a_penalty_does_only_the_matmuls_that_eager_does():
    def step(function):
        x, v, w = leaves((3, 4), (4, 5), (5, 1))
        (slope,) = torch.autograd.grad(function(x, v, w).sum(), x, create_graph=True)
        with torch.profiler.profile() as profile:
            slope.square().sum().backward(inputs=[v, w])
        return sum(event.name == "aten::mm" for event in profile.events())

    def function(x, v, w):
        return (x @ v).tanh() @ w

    fast, _ = compiled(function, higher_order=True)
    step(fast)
    assert 0 < step(fast) <= step(function)


def test_random_numbers_are_drawn_once():
    (x,) = leaves(64)
    y = compiled(lambda x: F.dropout(x**3, 0.5) * torch.rand_like(x), higher_order=True)[0](x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close((first, second), (3 * y / x, 6 * y / x**2))


@slow
def test_buffers_are_updated_once_and_results_may_be_written():
    layers = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)), nn.BatchNorm1d(3)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 2)).double()
    ours, inputs = copy.deepcopy(model), leaves((2, 3, 4))
    fast = polyfuse.compile(ours, target="reference", higher_order=True, strict=True)
    torch.testing.assert_close(
        *(derivatives(lambda x, f=f: f(x).mul_(f(x * 2)), inputs) for f in (fast, model))
    )
    torch.testing.assert_close(ours.state_dict(), model.state_dict())


@slow
def test_sizes_and_numbers_may_change():
    def function(x, scale):
        return (x * scale).sin().view(x.shape[0] * 2, -1).exp()

    fast = polyfuse.compile(function, target="reference", higher_order=True, strict=True)
    for rows, scale in (3, 0.5), (4, 1.5), (5, 2.5), (5, 3.5):
        inputs = leaves((rows, 4))
        torch.testing.assert_close(
            *(derivatives(lambda x, f=f, s=scale: f(x, s), inputs) for f in (fast, function))
        )


@slow
def test_under_autocast_and_inside_a_checkpoint():
    def function(x, w):
        return (x @ w).tanh()

    def around(f):
        def run(x, w):
            with torch.autocast("cpu"):
                return checkpoint(f, x, w, use_reentrant=False)

        return run

    fast, inputs = compiled(function, higher_order=True)[0], leaves((3, 4), (4, 2))
    outcomes = (derivatives(around(f), [x.float() for x in inputs]) for f in (fast, function))
    torch.testing.assert_close(*outcomes, rtol=0.03, atol=0.03)


def test_without_the_option_the_error_names_it():
    # The backward pass reads neither input, so AOTAutograd would not tie the gradient to them.
    x, w = leaves((3, 4), (4, 2))
    y = compiled(lambda x, w: (x + w[:, 0]).softmax(0).sum(1))[0](x, w)
    (slope,) = torch.autograd.grad(y[0], x, create_graph=True)
    with pytest.raises(RuntimeError, match="higher_order=True"):
        torch.autograd.grad(slope.sum() + w.sum(), w)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def unrecorded_write(x):
    y = x * 2
    y.detach().mul_(3)
    return y * y


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: Cube.apply(x), "custom autograd function"),
        (unrecorded_write, "does not record"),
        pytest.param(
            lambda x: F.scaled_dot_product_attention(x, x, x), "no second derivative", marks=slow
        ),
    ],
)
def test_what_has_no_second_derivative_has_a_first_and_says_so(function, cause):
    fast, inputs = (
        compiled(function, higher_order=True)[0],
        [torch.randn(1, 1, 3, 4, requires_grad=True)],
    )
    torch.testing.assert_close(*(derivatives(f, inputs, 1) for f in (fast, function)))
    with pytest.raises(RuntimeError, match=cause):
        derivatives(fast, inputs)
