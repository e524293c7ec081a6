"""`memory_budget`, the peak that `explain` shows, and gradients that overwrite activations."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import capped_causal
from support import check, compiled

import polyfuse
from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.lifetimes import bytes_of
from polyfuse.core.options import Options
from polyfuse.core.passes import reuse_in_place
from polyfuse.core.runtime import linking


def layers(x, w):
    for _ in range(8):
        x = (x @ w).sin()
    return x.sum()


def inputs():
    return torch.randn(256, 32, requires_grad=True), torch.randn(32, 32).div(6).requires_grad_()


def saved(backward):
    return sum(bytes_of(backward.program.inputs[at]) for at in backward.use.activations)


@pytest.mark.parametrize(("budget", "most"), [(0.5, 8), ("100 KiB", 3.125), (0, 0)])
def test_a_budget_trades_recomputation_for_memory(budget, most):
    layer = 256 * 32 * 4
    assert saved(check(layers, *inputs(), grad=True)[1]) > 8 * layer
    assert saved(check(layers, *inputs(), grad=True, memory_budget=budget)[1]) <= most * layer


@pytest.mark.parametrize(
    ("given", "meant"),
    [(1, 1.0), ("0.25", 0.25), (4096, 4096), (2e9, 2 * 10**9), ("1.5GiB", 3 << 29), ("1 b", 1)],
)
def test_a_budget_is_a_share_or_bytes(given, meant):
    found = Options.resolve({"memory_budget": given}).memory_budget
    assert (found, type(found)) == (meant, type(meant))


@pytest.mark.parametrize("given", [-1, "a lot", True, "1.2.3", float("inf"), "1e999"])
def test_any_other_budget_is_refused(given):
    with pytest.raises(ValueError, match="memory_budget must be a share"):
        polyfuse.compile(layers, memory_budget=given)


def test_explain_shows_what_is_alive_at_the_peak():
    def widened(x, w):
        return (x @ w).relu() @ w.T

    report = polyfuse.explain(widened, torch.ones(1024, 4), torch.ones(4, 512), target="reference")
    memory = report.graphs[0].memory
    assert memory.peak == 1024 * 512 * 4 + 1024 * 4 * 4 == sum(x.bytes for x in memory.alive)
    assert (
        memory.alive[0].layout == "f32[1024, 512]"
        and "test_training" in memory.alive[0].origin.line
    )
    assert "Memory of graph 0 peaks at 2.02 MiB, during aten.mm.out" in str(report)


@pytest.fixture
def sole_uses(monkeypatch):
    """For each activation that a backward pass overwrites, whether it had that to itself."""
    monkeypatch.setattr(reuse_in_place, "_SMALLEST_ACTIVATION", 0)
    answers, ask = [], linking.has_sole_use
    monkeypatch.setattr(linking, "has_sole_use", lambda *x: answers.append(ask(*x)) or answers[-1])
    return answers


def one_layer(x, w):
    return (x @ w).sin().sum()


def test_a_gradient_overwrites_an_activation_unless_the_graph_is_kept(sole_uses):
    given = inputs()
    want, loss = torch.autograd.grad(one_layer(*given), given), compiled(one_layer)[0](*given)
    for keeps in True, True, False:
        torch.testing.assert_close(torch.autograd.grad(loss, given, retain_graph=keeps), want)
    assert sole_uses == [False, False, True]


def test_nor_one_that_a_hook_has_kept(sole_uses):
    given, kept, function = inputs(), [], compiled(one_layer)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        function(*given)  # Tracing, too, saves tensors.
        kept.clear()
        loss = function(*given)
    before = [x.clone() for x in kept]
    loss.backward()
    assert all(map(torch.equal, kept, before)) and sole_uses == [False]


def _long_attention(length):
    inputs = [torch.randn(1, 4, length, 128, device="cuda").bfloat16() for _ in range(3)]
    return capped_causal, [x.requires_grad_() for x in inputs]


def _many_rows(rows):
    x, w = (torch.randn(n, 2048, device="cuda").bfloat16() / 8 for n in (rows, 128256))
    inputs = x.requires_grad_(), w.requires_grad_(), torch.randint(128256, (rows,), device="cuda")
    return lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y), inputs


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("make", [_long_attention, _many_rows])
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(make):
    def peak(tokens):
        function, inputs = make(tokens)
        fast = polyfuse.compile(function, strict=True, dynamic=False)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fast(*inputs).sum().backward()
        taken = torch.cuda.max_memory_allocated() - before
        assert all(x.grad.isfinite().all() and x.grad.any() for x in inputs if x.requires_grad)
        return taken

    peaks = peak(8_000), peak(80_000)
    print(make.__name__, [taken >> 20 for taken in peaks], "MiB")
    assert peaks[1] <= 10.5 * peaks[0]


@pytest.mark.parametrize("calls", [1, 2])
def test_what_is_computed_again_sees_the_buffers_as_they_were(calls):
    def gradients(wrap):
        torch.manual_seed(0)
        normed = torch.nn.utils.spectral_norm(torch.nn.Linear(16, 16))
        model = torch.nn.Sequential(normed, torch.nn.Tanh(), torch.nn.BatchNorm1d(16))
        run = wrap(model)
        sum(run(torch.randn(30, 16)).sin().mean() for _ in range(calls)).backward()
        return [parameter.grad for parameter in model.parameters()]

    got = gradients(lambda model: polyfuse.compile(model, memory_budget=0))
    torch.testing.assert_close(got, gradients(lambda model: model))


def _saved_bytes(function, *inputs):
    """Of what the forward pass makes only for the backward pass."""
    forward, _ = check(function, *inputs, target="cpu", grad=True)
    made = [x for x in forward.program.outputs[1:] if x.root.role is not Role.INPUT]
    return sum(x.numel.hint * x.dtype.itemsize for x in made)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("is_affine", [False, True])
def test_a_batch_norms_result_is_not_saved(layout, is_affine):
    def function(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True).sin()

    x = torch.randn(3, 5, 4, 6).contiguous(memory_format=layout).requires_grad_()
    affine = [torch.randn(5, requires_grad=True) if is_affine else None for _ in range(2)]
    assert _saved_bytes(function, x, *affine) < x.nbytes / 4


@pytest.mark.parametrize("shape", [(48,), (6, 48)])
def test_a_layer_norm_that_is_scaled_afterwards_saves_no_result(shape):
    def function(x, scale):
        return F.layer_norm(x, shape) * (1 + scale)

    x, scale = torch.randn(3, 6, 48, requires_grad=True), torch.randn(3, 1, 48, requires_grad=True)
    assert _saved_bytes(function, x, scale) < x.nbytes / 4


@pytest.mark.parametrize("settings", [(3, 2, 1), (2,), ((3, 2), (1, 3), 1, (2, 1), True)])
def test_a_large_images_pooling_saves_two_bytes_for_each_position(settings):
    x = torch.randn(1, 1, 190, 181, requires_grad=True)
    pooled = F.max_pool2d(x, *settings)
    saved = _saved_bytes(lambda x: F.max_pool2d(x, *settings), x)
    assert saved <= 2 * pooled.numel() + 8 * pooled.shape[-2]
