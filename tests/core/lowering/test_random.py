"""Fused random operators: the generator, the seeding and the distributions."""

import math

import pytest
import support
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import polyfuse
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import load
from polyfuse.core.lowering.random import philox, with_seed

COUNT = 20_000


def test_philox_gives_the_published_answers():
    given, words = (
        Buffer.dense("given", DType.I64, [3, 3], Role.INPUT),
        Buffer.dense("words", DType.I64, [3, 2]),
    )
    builder = NestBuilder([3])
    (row,) = builder.at
    for n, word in enumerate(philox(*[load(given, [row, n]).to(DType.U32) for n in range(3)])):
        builder.store(words, [row, n], word.to(DType.I64))
    program = Program((given,), (Kernel("philox", (builder.finish(),)),), (words,))
    counters_and_keys = [[0, 0, 0], [0xFFFFFFFF] * 3, [0x243F6A88, 0x85A308D3, 0x13198A2E]]
    (got,) = support.run_ir(program, "reference", torch.tensor(counters_and_keys))
    answers = [[0xFF1DAE59, 0x6CD10DF2], [0x2C3F628B, 0xAB4FD7AD], [0xDD7CE038, 0xF62A4C12]]
    assert got.tolist() == answers


def test_draws_follow_the_seed_and_are_independent():
    fast, _ = support.compiled(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]))
    x = torch.zeros(COUNT)
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    torch.manual_seed(3)
    assert torch.equal(fast(x), first)
    correlations = torch.cat([first, second, first.roll(1, 1)]).corrcoef() - torch.eye(6)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_continuous_draws_pass_the_kolmogorov_smirnov_test(dtype):
    def program(x):
        return (
            torch.rand_like(x),
            x.clone().uniform_(-2, 5),
            torch.randn_like(x),
            torch.normal(x + 1, 3.0),
            x.clone().exponential_(2),
            x.clone().cauchy_(1, 2),
            x.clone().log_normal_(0, 0.5),
        )

    d = torch.distributions
    laws = d.Uniform(0, 1), d.Uniform(-2, 5), d.Normal(0, 1), d.Normal(1, 3), d.Exponential(2.0)
    laws += d.Cauchy(1, 2), d.LogNormal(0, 0.5)
    fast, _ = support.compiled(program)
    for law, sample in zip(laws, fast(torch.zeros(COUNT, dtype=dtype)), strict=True):
        distance = law.cdf(sample.sort().values) - torch.linspace(0, 1, COUNT)
        assert distance.abs().max() < 2 / math.sqrt(COUNT), law


def test_discrete_draws_have_the_right_range_and_mean():
    def program(x):
        integers = torch.randint(-2, 5, x.shape), torch.randint_like(x, 2**40, dtype=torch.int64)
        return *integers, x.bernoulli(), x.clone().geometric_(0.25), torch.rand_like(x.bfloat16())

    fast, _ = support.compiled(program)
    narrow, wide, coins, trials, halves = fast(torch.full((COUNT,), 0.3))
    assert (narrow + 2).bincount().tolist() == pytest.approx([COUNT / 7] * 7, rel=0.08)
    assert wide.min() >= 0 and wide.double().mean() / 2**40 == pytest.approx(0.5, abs=0.01)
    assert coins.mean() == pytest.approx(0.3, abs=0.015)
    assert trials.min() == 1 and trials.mean() == pytest.approx(4, abs=0.12)
    assert halves.max() < 1


def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask():
    fast, _ = support.compiled(lambda x: F.dropout(x, 0.2))
    x = torch.ones(100, COUNT // 100, requires_grad=True)
    y = fast(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25]
    assert (y == 0).float().mean() == pytest.approx(0.2, abs=0.012)
    assert torch.equal(x.grad, y)


def test_eager_random_gives_eagers_very_numbers():
    def program(x):
        return torch.rand_like(x) + torch.randn(5)

    fast, _ = support.compiled(program, eager_random=True, strict=False)
    draws = []
    for run in (program, fast):
        torch.manual_seed(1)
        draws.append(run(torch.zeros(5)))
    assert torch.equal(*draws)


def checkpointed_noise(x):
    def block(x):
        return F.dropout(x, 0.5) * torch.rand_like(x) * F.dropout(x.detach(), 0.5)

    return checkpoint(block, x, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_saves_only_seeds_and_draws_the_same_again(dynamic):
    fast, programs = support.compiled(checkpointed_noise, dynamic=dynamic)
    x = torch.ones(COUNT, requires_grad=True)
    first, y = fast(x), fast(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and not torch.equal(first, y)
    assert (y != 0).float().mean() == pytest.approx(0.25, abs=0.015)
    saved = [b for b in programs[0].program.outputs[1:] if getattr(b, "role", 0) is Role.TEMPORARY]
    assert [buffer.numel for buffer in saved] == [1] * 3


def test_verify_raises_no_alarm_at_a_repeated_draw():
    x = torch.ones(99, requires_grad=True)
    assert polyfuse.verify(checkpointed_noise, x, target="reference").ok


def test_eager_random_holds_inside_a_checkpoint():
    outcomes = []
    for run in (support.compiled(checkpointed_noise, eager_random=True)[0], checkpointed_noise):
        torch.manual_seed(1)
        x = torch.ones(99, requires_grad=True)
        (y := run(x)).sum().backward()
        outcomes.append((y, x.grad, torch.rand(3)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_seeded_draw_in_eager_depends_on_its_seed_alone():
    state = torch.get_rng_state()
    a, b, c = (with_seed(torch.tensor([n]), torch.rand, 9) for n in (-5, -5, 6))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.empty_like(x).uniform_()])
def test_two_equal_draws_in_training_differ(draw):
    fast, _ = support.compiled(lambda x: (x * draw(x), x * draw(x)))
    assert not torch.equal(*fast(torch.ones(9, requires_grad=True)))


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_draw_that_a_memory_budget_recomputes_is_the_same(budget, eager_random):
    def program(x, w):
        return torch.dropout(torch.dropout(x @ w, 0.5, True) @ w, 0.5, True)

    x, weight = torch.ones(16, 16, requires_grad=True), torch.eye(16, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = support.compiled(program, eager_random=eager_random)[0](x, weight)
        y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("grad", [False, True])
def test_eager_random_keeps_unused_draws(grad):
    def program(x):
        torch.dropout(x, 0.5, True)
        torch.empty(3).normal_().zero_()
        return x * torch.rand_like(x)

    results = []
    for run in (support.compiled(program, eager_random=True)[0], program):
        torch.manual_seed(0)
        results.append(run(torch.ones(8, requires_grad=grad)))
    assert torch.equal(*results)
