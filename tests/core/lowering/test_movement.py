"""Views, copies, padding and factories put each element where eager does."""

import pytest
import support
import torch
import torch.nn.functional as F

either_sizes = pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "symbolic"]
)


@either_sizes
def test_views_and_their_gradients(dynamic):
    def program(x):
        views = (
            *(x[1:, -3:, ::2], x[-1], x[:, :-1], x[:, -100:100], x[5:], x.diagonal(1, 2, 1)),
            *(x.transpose(0, 2).reshape(-1, 2), x.unfold(2, 3, 2), x.flip(0, 2), x.roll(3)),
            *(x.roll((1, -2), (0, 2)), x[:, None].expand(-1, 2, -1, -1), x.repeat(2, 1, 1, 2)),
            *(*x.split([2, x.shape[2] - 2], 2), x.tril(1), x.triu(-1), x[0].diag_embed(-1)),
        )
        return [view * 2 for view in views]

    support.check(program, torch.randn(4, 5, 7, requires_grad=True), dynamic=dynamic, grad=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_concatenation_promotes_and_skips_empty_inputs(dynamic):
    def program(a, b):
        many = torch.cat([a + n for n in range(11)], 1)
        return many, torch.cat([a, a.new_empty(0), b, a[:0]]), torch.stack([a, -a, a], -1)

    support.check(program, torch.randn(3, 4), torch.arange(20).view(5, 4), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_replacing_a_region_leaves_the_rest(dynamic):
    def program(x, cache):
        cache[:, 2] = x[:, 0]
        cache[1:3, ::2] += 1
        return (
            x.slice_scatter(-x[:, 1::3], 1, 1, None, 3),
            x.select_scatter(x[0] * 0, 0, -2),
            x.diagonal_scatter(-x.diagonal(-1), -1),
        )

    support.check(program, torch.randn(5, 8), torch.randn(5, 6), dynamic=dynamic, exact=True)


@either_sizes
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_and_cropping_and_their_gradients(mode, dynamic):
    def program(x):
        return [F.pad(x, pad, mode) for pad in [(1, 1, 1, 1), (3, 0, 2, 4), (-1, 2, 1, -2), (2, 1)]]

    support.check(program, torch.randn(2, 5, 6, requires_grad=True), dynamic=dynamic, grad=True)


def test_replacing_a_region_of_an_expanded_tensor_changes_only_that_region():
    def program(row, part):
        x = row.expand(4, 4)
        return (
            x.diagonal_scatter(part),
            x.select_scatter(part, 0, 1),
            x.slice_scatter(part[None], 0, 3),
        )

    support.check(program, torch.randn(4), torch.randn(4), exact=True)


def test_pixel_and_channel_shuffles():
    def program(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 4)

    support.check(program, torch.randn(2, 8, 3, 6), exact=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_factories(dynamic):
    def program(x):
        n = x.shape[0]
        ranges = torch.arange(n), torch.arange(n, -3, -2), torch.arange(2**40, 2**40 + n)
        spaced = torch.arange(-3, 3, 0.1), torch.linspace(-1, 2, n), torch.linspace(3, 4, 1)
        filled = torch.full((n, 2), n), torch.ones_like(x, dtype=torch.bool), x.new_zeros(0, n)
        return ranges, spaced, filled, torch.eye(n, 3), torch.logspace(0, 2, 5), x * 2

    support.check(program, torch.randn(7), dynamic=dynamic)


def test_positions_of_triangles():
    def program(x):
        shapes = [(4, 6, 1), (6, 3, -2), (3, 3, 7), (3, 4, -5)]
        return [f(*s) + x for s in shapes for f in (torch.tril_indices, torch.triu_indices)]

    support.check(program, torch.tensor(0))
