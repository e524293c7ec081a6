"""`grid_sample`, and drawing categories."""

import itertools

import pytest
import support
import torch
import torch.nn.functional as F


@pytest.mark.parametrize(
    ("mode", "extents"),
    [
        ("bilinear", (5, 4)),
        pytest.param("nearest", (5, 1), marks=pytest.mark.slow),
        pytest.param("bicubic", (3, 6), marks=pytest.mark.slow),
        pytest.param("bilinear", (3, 1, 4), marks=pytest.mark.slow),
    ],
)
def test_sampling_a_grid_and_its_gradients(mode, extents):
    settings = list(itertools.product(("zeros", "border", "reflection"), (False, True)))

    def program(x, grid):
        return [F.grid_sample(x, grid, mode, *setting) for setting in settings]

    x = torch.randn(2, 3, *extents, dtype=torch.float64, requires_grad=True)
    grid = torch.randn(2, *(4, 3, 2)[: len(extents)], len(extents), dtype=torch.float64) * 2
    support.check(program, x, grid.requires_grad_(), grad=True, dynamic=mode == "nearest")


def test_halves_are_sampled_at_places_that_they_cannot_hold():
    x, grid = torch.randn(1, 2, 600, 700).bfloat16(), (torch.rand(1, 9, 9, 2) * 2 - 1).bfloat16()
    fast, _ = support.compiled(lambda x, grid: F.grid_sample(x, grid, align_corners=False))
    want = F.grid_sample(x.double(), grid.double(), align_corners=False)
    support.assert_same(fast(x, grid), want.bfloat16())


def test_categories_are_drawn_in_proportion():
    fast, _ = support.compiled(lambda w: (w.multinomial(1), w.multinomial(1), w.multinomial(3)))
    weights = torch.tensor([1.0, 0, 6, 3]).repeat(20_000, 1)
    first, second, three = fast(weights)
    for drawn in (first, second, three[:, :1]):
        shares = drawn.flatten().bincount(minlength=4) / len(weights)
        assert shares[1] == 0 and (shares - weights[0] / 10).abs().max() < 0.02
    assert not torch.equal(first, second)
    assert (three.sort().values == torch.tensor([0, 2, 3])).all()
    for bad in ([1, -1, 1, 1], [1, torch.nan, 1, 1], [1, torch.inf, 1, 1], [0, 0, 0, 0]):
        weights[7] = torch.tensor(bad)
        with pytest.raises(RuntimeError, match="multinomial needs"):
            fast(weights)
