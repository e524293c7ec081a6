"""Reductions, scans, softmax and norms."""

import math
from dataclasses import replace

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.ir.program import leaves
from polyfuse.core.reference.target import ReferenceTarget


def random(dtype, *shape):
    return (
        (torch.randn(shape) * 3).to(dtype) if dtype is not torch.bool else torch.rand(shape) < 0.8
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64], ids=str)
def test_reductions_over_short_and_long_dimensions(dtype):
    def program(x):
        totals = x.sum(), x.sum((0, 2)), x.sum(0, keepdim=True), x.prod(0), x.count_nonzero(1)
        extremes = x.amax(), x.amin((1, 2)), *x.max(0), *x.min(2, True), *x.aminmax(dim=1)
        scans = x.cumsum(0), *x.cummax(2), *x.cummin(1), x[:, :1].cumprod(1)
        return totals, extremes, scans, x.any(1), x.all(), x.any(()), x[0, 0, 0].sum(0)

    support.check(program, random(dtype, 3, 11, 13))


def test_a_running_extreme_without_positions_keeps_nans_and_the_later_zero():
    x = torch.tensor([[0.0, -0.0, 0.0, -0.0, 1, math.nan, 5], [-math.inf, 2, 1, 3, -0.0, 0.0, 4]])
    support.check(lambda x: (1 / x.cummax(1)[0], 1 / x.cummin(1)[0]), x, exact=True)


def test_nan_wins_every_extreme_and_the_first_one_is_reported():
    def program(x):
        return x.argmax(1), x.argmin(1), x.argmax(0), x.argmax(), *x.max(1), *x.cummax(1), x.amin(0)

    x = torch.randn(4, 20)
    x[0], x[1, 3], x[1, 9], x[2, 5:7] = -math.inf, math.nan, math.nan, math.inf
    support.check(program, x, exact=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_statistics_and_norms(dynamic):
    def program(x):
        spreads = *torch.var_mean(x, 0), x.std(1, correction=0), x.var(), x.var(1, correction=2.5)
        norms = [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, -1, math.inf, -math.inf)]
        return spreads, norms, x.mean(0), x.logsumexp(1), x.logcumsumexp(0), x.nansum(1)

    support.check(program, torch.randn(12, 19) + 5, dynamic=dynamic)


def test_a_0d_tensor_counts_as_having_one_dimension():
    def program(x, i):
        reduced = (
            x.softmax(0),
            x.log_softmax(-1),
            x.cumsum(0),
            x.cummax(0),
            x.max(0),
            x.logsumexp(0),
        )
        indexed = x.gather(0, i), x.index_select(0, i), x.scatter(0, i, -x), x.index_add(0, i, x)
        return reduced, indexed, x.flip(0), x.roll(1), x.unfold(0, 1, 1) * 2

    support.check(program, torch.randn(()), torch.tensor(0))


def test_reductions_of_nothing_give_the_identity():
    def program(x):
        return x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(0), x.logsumexp(0), x.norm(dim=0)

    support.check(lambda x: (program(x), x.cumsum(0), x.log_softmax(1)), torch.empty(0, 3))


@pytest.mark.parametrize("kept", [[True, False, True, True], [False] * 4])
def test_reductions_over_a_number_of_rows_that_depends_on_the_data(kept):
    def program(x, target, mask):
        y = x[mask]
        return y.sum(0), y.mean(0), y.softmax(1), y.cumsum(0), F.cross_entropy(y, target[mask])

    inputs = torch.randn(4, 3), torch.tensor([0, 1, 2, 0]), torch.tensor(kept)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        support.check(program, *inputs, strict=False)


@pytest.mark.parametrize("online_above", [None, 10])
def test_softmax_with_masked_and_infinite_rows(online_above, monkeypatch):
    usual = ReferenceTarget.capabilities
    monkeypatch.setattr(
        ReferenceTarget,
        "capabilities",
        lambda t: replace(usual(t), online_softmax_above=online_above),
    )

    def program(x):
        return x.softmax(1), x.log_softmax(1), x.softmax(0), torch.ops.aten._safe_softmax(x, 1)

    x = torch.randn(4, 33) * 50
    x[0], x[1, ::2], x[2, 4] = -math.inf, -math.inf, math.inf
    support.check(program, x)


@pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "symbolic"]
)
def test_norm_layers_and_their_gradients(dynamic):
    def program(x, weight, bias, mean, variance):
        rows = x.transpose(1, 3)
        return (
            F.layer_norm(rows, (6,), weight, bias),
            F.layer_norm(x, x.shape[2:]),
            F.rms_norm(rows, (6,), weight),
            F.group_norm(x, 2, weight, bias),
            F.group_norm(x.contiguous(memory_format=torch.channels_last), 3, weight, bias),
            F.instance_norm(x),
            F.batch_norm(x, mean.clone(), variance.clone(), weight, bias),
            F.batch_norm(x, mean, variance, weight, bias, training=True),
            x.softmax(1),
            x.log_softmax(-1),
        )

    learnt = [torch.randn(s, dtype=torch.float64).requires_grad_() for s in [(3, 6, 4, 5), 6, 6]]
    running = torch.randn(6).double(), torch.rand(6).double() + 0.5
    support.check(program, *learnt, *running, dynamic=dynamic, grad=True)


def test_half_precision_batch_norm_by_running_statistics():
    def program(x, *rest):
        return torch.ops.aten._native_batch_norm_legit(x, *rest, False, 0.5, 1e-5)[0]

    support.check(program, torch.randn(2, 3).half(), *[torch.rand(3).half() + 1 for _ in range(4)])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_weighs_and_ignores_classes(reduction):
    def program(x, target, weight):
        loss = lambda *args, **kwargs: F.cross_entropy(*args, **kwargs, reduction=reduction)  # noqa: E731
        image = loss(x, target, weight, ignore_index=2)
        return (
            image,
            loss(x[..., 0], target[:, 0] - 100 * (target[:, 0] == 0)),
            loss(x[0, :, 0], target[0, 0]),
        )

    target = torch.arange(18).view(6, 3) % 5
    x = torch.randn(6, 5, 3, requires_grad=True)
    support.check(program, x, target, torch.rand(5), grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_saves_nothing_as_large_as_its_input(dtype):
    x, target = torch.randn(8, 100, dtype=dtype, requires_grad=True), torch.randint(100, (8,))
    forward, _ = support.check(lambda x, y: F.cross_entropy(x.float(), y), x, target, grad=True)
    inputs = set(forward.program.inputs)
    made = [out for out in leaves(forward.program.outputs) if out.root not in inputs]
    assert max(out.numel.static for out in made) <= 8


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_running_sum_of_negative_zeros_is_positive(target):
    def program(x):
        return x[:, :1].cumsum(1), x.cumsum(0), x.cumsum(1)

    support.check(program, -torch.zeros(19, 37), target=target, exact=True)


@pytest.mark.parametrize("scale", [1e-25, 1e19, 1e30])
@pytest.mark.parametrize("dim", [0, 1])
def test_deviations_have_the_range_of_eagers(scale, dim):
    x = torch.randn(300, 40) * scale
    support.check(lambda x: x.std(dim) / scale, x)
