"""What eager refuses, Polyfuse refuses, with eager's kind of exception."""

import pytest
import support
import torch
import torch.nn.functional as F

import polyfuse
from polyfuse.core.ir.printer import to_text

LARGE = 300, 400  # More elements than a kernel is ever asked about.


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


WHATEVER_THE_DATA = {
    "fill beyond a half": (lambda x: x.masked_fill(x > 0, -1e9), ones(*LARGE).half()),
    "fill in place": (lambda x: x.fill_(300), ones(3, dtype=torch.int8)),
    "full": (lambda x: x + torch.full(LARGE, 1e6, dtype=torch.half), ones(*LARGE)),
    "unused call": (lambda x: (x.masked_fill(x > 0, 1e9), x + 1)[1], ones(3).half()),
    "constant zero divisor": (lambda x: x % 0, ones(*LARGE, dtype=torch.int64)),
    "negative integer power": (lambda x: x**-1, ones(3, dtype=torch.int64)),
    "empty interval": (lambda x: x.uniform_(3, 1), ones(*LARGE)),
    "probability": (lambda x: x.bernoulli(1.5), ones(3)),
    "wide part": (lambda x: x.slice_scatter(x[:, :4], 1, 1, 2), ones(*LARGE)),
    "short layer": (lambda x: x.select_scatter(x[0, :1], 0, 1), ones(*LARGE)),
    "short diagonal": (lambda x: x.diagonal_scatter(x[0, :1]), ones(*LARGE)),
    "write to repeats": (lambda x: x.expand(2, 3).add_(1), ones(3)),
    "write to what is read": (lambda x: x[1:].add_(x[:-1]), ones(*LARGE)),
    "pooling of bools": (lambda x: F.max_pool2d(x[None], 2), ones(*LARGE, dtype=torch.bool)),
    "dimension": (lambda x: x.sum(2), ones(3, 3)),
    "shapes": (lambda x: x + x[:2], ones(3)),
}
# Each program, a value that it takes, and one that it refuses.
FOR_SOME_DATA = {
    "floor division": (lambda x: 7 // x, 2, 0),
    "truncating division": (lambda x: torch.div(x + 1, x, rounding_mode="trunc"), 2, 0),
    "remainder": (lambda x: (x + 1) % x, 2, 0),
    "fmod": (lambda x: torch.fmod(x + 1, x), 2, 0),
    "foreach": (lambda x: torch._foreach_div([x + 1], [x])[0] + x % x, 2, 0),
    "cross-entropy's input": (lambda x: F.binary_cross_entropy(x, x.clamp(0, 1)), 0.5, 1.5),
    "cross-entropy's target": (lambda x: F.binary_cross_entropy(x.sigmoid(), x), 0.5, -1.0),
    "bernoulli": (lambda x: x.bernoulli(), 1.0, float("nan")),
    "deviation": (lambda x: torch.normal(x, x), 0.0, -1.0),
    "fill from a tensor": (lambda x: x.half().masked_fill(x > 0, x[-1]), 1.0, 1e9),
    "maximum of nothing": (lambda x: x[x > 2].max(), 3.0, 1.0),
    "minimum of nothing": (lambda x: x[x > 2].amin(), 3.0, 1.0),
    "norm of nothing": (lambda x: torch.linalg.vector_norm(x[x > 2], torch.inf), 3.0, 1.0),
    "unused division": (lambda x: ((7 // x).float() * 2, x + 1)[1], 2, 0),
    "unused index": (lambda x: (x[x] * 2, x + 1)[1], 1, 99),
    "unused scatter": (lambda x: (x.clone().__setitem__(x, 1), x + 1)[1], 1, 99),
    "gather": (lambda x: x.gather(0, x), 1, 99),
    "assertion": (lambda x: (torch._assert_async(x[-1] > 0), x + 1)[1], 1.0, -1.0),
}


def raised_by(program, x):
    with pytest.raises(Exception) as caught:
        program(x)
    return caught.type


@pytest.mark.parametrize("name", WHATEVER_THE_DATA)
def test_a_call_that_eager_always_refuses(name):
    program, x = WHATEVER_THE_DATA[name]
    assert raised_by(polyfuse.compile(program, strict=True), x) is raised_by(program, x)


@pytest.mark.parametrize("name", FOR_SOME_DATA)
def test_data_that_eager_refuses(name):
    program, good, bad = FOR_SOME_DATA[name]
    fast = polyfuse.compile(program, strict=True, fullgraph=True)
    taken, refused = torch.tensor([good] * 70), torch.tensor([bad] * 70)
    for _ in range(2):
        torch.testing.assert_close(fast(taken), program(taken))
        assert issubclass(raised_by(fast, refused), raised_by(program, refused))


def test_a_check_on_data_is_part_of_the_kernel():
    report = polyfuse.explain(lambda a, b: a // b + 1, torch.arange(50), torch.arange(1, 51))
    assert [("require(" in kernel.ir) for kernel in report.kernels] == [True]


def test_symbolic_sizes_are_refused_only_where_they_do_not_fit():
    def program(x, part):
        return x.slice_scatter(part, 0, 2)

    fast = polyfuse.compile(program, dynamic=True, strict=True)
    for length, rest in [(9, 7), (9, 5), (7, 5), (8, 7)]:
        x, part = torch.randn(length), torch.randn(rest)
        if length - 2 == rest:
            assert torch.equal(fast(x, part), program(x, part))
        else:
            with pytest.raises(RuntimeError, match="size equal to the slice"):
                fast(x, part)


def test_a_symbolic_fill_value_must_fit():
    fast = polyfuse.compile(lambda x, n: torch.full_like(x, n), dynamic=True, strict=True)
    x = ones(3, dtype=torch.int8)
    assert fast(x, 100).tolist() == [100] * 3
    with pytest.raises(RuntimeError, match="without overflow"):
        fast(x, 200)


def test_asking_a_random_kernel_leaves_the_generator_alone():
    def program(x):
        return x.normal_(1, 2)

    results = []
    for run in (polyfuse.compile(program, eager_random=True), program):
        torch.manual_seed(3)
        results.append(run(ones(20)))
    assert torch.equal(*results)


def test_an_export_refuses_too(tmp_path):
    program, x = WHATEVER_THE_DATA["fill beyond a half"]
    with pytest.raises(RuntimeError, match=r"refuses the arguments of aten\.masked_fill"):
        polyfuse.export(program, x, tmp_path / "model.pf")


def test_unused_work_leaves_only_its_checks_in_training_too():
    def program(x, at):
        _ = x[at].exp(), x.detach().histogram().hist, x @ x
        return x.sin()

    x = torch.randn(4, 4, requires_grad=True)
    forward, _ = support.check(program, x, torch.tensor([3]), grad=True)
    assert support.kernels_of(forward) == list(forward.program.steps)
    assert "exp(" not in to_text(forward.program)
    with pytest.raises(IndexError, match="index 4"):
        polyfuse.compile(program, target="reference")(x, torch.tensor([4]))


class PicksAndForgets(torch.autograd.Function):
    @staticmethod
    def forward(context, x, at):
        x.index_select(0, at)
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * 2, None


def in_a_branch(function):
    return lambda x, at: torch.cond(x.sum() > 0, function, lambda x, at: x.cos(), (x, at))


HIDDEN = {
    "fill in a branch": in_a_branch(lambda x, at: x.half().masked_fill(x > 0, -1e9).float()),
    "index in a branch": in_a_branch(lambda x, at: (x.index_select(0, at), x + 1)[1]),
    "view of unused work": lambda x, at: (x.take(at).view(1, 1), x + 1)[1],
    "under vmap": lambda x, at: torch.vmap(lambda r: (r.index_select(0, at), r + 1)[1])(x[None]),
    "unused draw": lambda x, at: (torch.bernoulli(x.detach() * 2), x + 1)[1],
    "unused fallback": lambda x, at: (
        x.cfloat()[None].scatter(1, at[None], 2, reduce="add"),
        x + 1,
    )[1],
    "autograd function": lambda x, at: PicksAndForgets.apply(x, at),
    "wrong output size": lambda x, at: x[:1].repeat_interleave(at, output_size=4),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_refusal_that_tracing_would_hide(name):
    def refusal(program):
        return raised_by(lambda x: program(x, torch.tensor([99])), torch.ones(4).requires_grad_())

    assert issubclass(refusal(polyfuse.compile(HIDDEN[name])), refusal(HIDDEN[name]))


def test_an_export_of_any_size_refuses_an_overlap(tmp_path):
    with pytest.raises(RuntimeError, match="refuses"):
        polyfuse.export(lambda x: x[1:].copy_(x[:-1]), ones(9), tmp_path / "x.pf", dynamic=True)
