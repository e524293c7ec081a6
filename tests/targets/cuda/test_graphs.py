import pytest
import support
import torch
import torch.nn.functional as F

import polyfuse
from polyfuse.targets.cuda import graphs


def recorded(function, **options):
    return support.compiled(function, "cuda", mode="reduce-overhead", **options)


def block(x, w):
    return (x @ w).softmax(-1) + x


@pytest.mark.parametrize("rows", [8, 8192])
def test_an_output_that_is_kept_is_never_overwritten(gpu, replays, rows):
    fast, _ = recorded(block)
    w = torch.randn(64, 64, device=gpu)
    inputs = [torch.randn(rows, 64, device=gpu) for _ in range(10)]
    kept = [fast(x, w)[1:] for x in inputs]
    for x, got in zip(inputs, kept, strict=True):
        support.assert_same(got, block(x, w)[1:])
    assert len(replays) == 9


def test_a_steady_loop_settles_on_its_recordings(gpu, replays):
    fast, _ = recorded(block)
    w = torch.randn(64, 64, device=gpu) / 8
    x = want = torch.randn(32, 64, device=gpu)
    for _ in range(30):
        x, want = fast(x, w), block(want, w)
    support.assert_same(x, want)
    assert len(replays) == 29 and len(set(replays[-10:])) <= 3


def test_mutated_inputs_and_views_of_inputs(gpu, replays):
    def step(cache, x):
        cache[1:3] += x
        return cache[2], x.t(), x * 2

    fast, _ = recorded(step)
    caches = [torch.randn(5, 16, device=gpu) for _ in range(5)]
    for cache in caches * 2:
        x, model = torch.randn(16, 2, device=gpu).t(), cache.clone()
        got = fast(cache, x)
        for mine, wanted in zip((*got, cache), (*step(model, x), model), strict=True):
            support.assert_same(mine, wanted)
        assert got[0].data_ptr() == cache[2].data_ptr() and got[1].data_ptr() == x.data_ptr()
    assert len(replays) == 9


def test_training_follows_eager_with_two_forwards_in_flight(gpu, replays):
    def make():
        torch.manual_seed(0)
        layers = torch.nn.Linear(32, 64), torch.nn.LayerNorm(64), torch.nn.GELU()
        return torch.nn.Sequential(*layers, torch.nn.Linear(64, 4)).to(gpu)

    models = make(), make()
    runs = recorded(models[0])[0], models[1]
    for step in range(12):
        batches = torch.randn(1 + (step % 4 == 3), 16, 32, device=gpu)
        for model, run in zip(models, runs, strict=True):
            sum(run(batch).square().mean() for batch in batches).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.05 * weight.grad
            model.zero_grad(set_to_none=step % 3 > 0)
    for got, want in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert len(replays) >= 20


def test_only_so_many_shapes_are_recorded(gpu, replays):
    fast, programs = recorded(lambda x: x.sin().sum(0), dynamic=True)
    for rows in [*range(5, 25)] * 3:
        x = torch.randn(rows, 3, device=gpu)
        support.assert_same(fast(x), x.sin().sum(0))
    assert len(replays) == 2 * graphs.MOST_SHAPES
    assert "sets of sizes" in " ".join(programs[0].notes)


def test_each_replay_draws_new_random_numbers(gpu, replays):
    fast, _ = recorded(lambda x: F.dropout(x, 0.5))
    x = torch.ones(4096, device=gpu)
    draws = [fast(x)]
    torch.cuda._sleep(200_000_000)  # The recordings are made while earlier replays still wait.
    draws = torch.stack([*draws, *(fast(x) for _ in range(5))])
    assert len(replays) == 5
    assert len(draws.unique(dim=0)) == 6


def test_a_bad_index_in_a_replay_is_raised_and_the_next_call_works(gpu, replays):
    fast, _ = recorded(lambda ids, table: F.embedding(ids, table) * 2)
    table, ids = torch.randn(12, 8, device=gpu), torch.tensor([3, 11], device=gpu)
    for _ in range(3):
        fast(ids, table)
    with pytest.raises(IndexError, match="992"):
        fast(torch.tensor([3, 992], device=gpu), table)
        polyfuse.synchronize()
    support.assert_same(fast(ids, table), table[ids] * 2)
    polyfuse.synchronize()
    assert len(replays) == 4


def waits(x):
    """A fallback which, given no range, reads that of the data."""
    return torch.histc(x.long(), 4)


def test_a_program_that_cannot_be_captured_runs_anyway_and_says_why(gpu, replays):
    fast, programs = recorded(lambda x: waits(x + 1), strict=False)
    for _ in range(4):
        x = torch.randn(9, device=gpu)
        support.assert_same(fast(x), waits(x + 1))
    assert not replays
    assert "recording it failed" in " ".join(programs[0].notes)


def test_explain_says_why_a_program_is_not_replayed(gpu):
    x = torch.randn(9, device=gpu)
    report = polyfuse.explain(lambda x: waits(x + 1), x, mode="reduce-overhead")
    assert "not replayed" in str(report)


def test_experts_are_trained_under_cuda_graphs(gpu, replays):
    def layer(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends).relu()

    def step(function, ends):
        y = function(x, w, torch.tensor(ends, dtype=torch.int32, device=gpu))
        return [t.clone() for t in (y, *torch.autograd.grad(y, (x, w), torch.ones_like(y)))]

    shapes = (4096, 64), (4, 1024, 64)
    x, w = (torch.randint(-2, 3, s, device=gpu).bfloat16().requires_grad_() for s in shapes)
    fast = polyfuse.compile(layer, mode="reduce-overhead", strict=True)
    for first in range(0, 4000, 777):
        ends = first, first + 16, 4090, 4096
        torch.testing.assert_close(step(fast, ends), step(layer, ends))
    assert len(replays) >= 4
