"""Selecting by a mask, where a size depends on the data."""

import pytest
import torch
from support import assert_same, check, compiled


@pytest.mark.parametrize(("target", "dynamic"), [("reference", False), ("cpu", True)])
def test_masks_select_what_eager_does(target, dynamic):
    def program(x):
        mask = x > 0
        static = torch.nonzero_static(mask, size=9, fill_value=7)
        picked = x[mask], x[:, mask[0]], x[mask[:, 0, 0]], x[..., mask[0, 0]], x.mT[mask.mT]
        return *picked, x.relu().nonzero(), x.masked_select(mask[0]), *torch.where(mask), static

    fast, programs = compiled(program, target, dynamic)
    one = -torch.ones(3, 4, 5).index_put_(tuple(torch.zeros(3, 1).long()), torch.tensor(-1.0))
    for x in (torch.randn(3, 4, 5), torch.ones(3, 4, 5), -torch.ones(3, 4, 5), one):
        for got, want in zip(fast(x), program(x), strict=True):
            assert_same(got, want, exact=True, strides=False)
    assert len(programs) == 1


@pytest.mark.parametrize("shape", [(), (1,), (0, 3)], ids=str)
def test_masks_with_one_element_or_none(shape):
    check(lambda x: (x.nonzero(), x.masked_select(x > 0)), torch.ones(shape))


def test_assigning_through_a_mask_and_the_gradient_of_selecting():
    def program(x):
        mask, y = x[:, 0] > 0, x.clone()
        y[mask] = x[mask].sin()
        return y, x[x < 0].exp().sum(), x.masked_select(x > 1).sum()

    check(program, torch.randn(9, 4, requires_grad=True), grad=True)


def test_assigning_the_wrong_number_of_values_is_an_error_that_changes_nothing():
    def program(x, values):
        x[x > 0] = values

    fast, _ = compiled(program)
    for x in (torch.tensor([1.0, 0, 0, 1]), torch.ones(4)):
        before = x.clone()
        with pytest.raises(RuntimeError, match="as many elements"):
            fast(x, torch.arange(3.0))
        assert torch.equal(x, before)
    x = torch.tensor([1.0, -1, 1, 1])
    fast(x, torch.arange(3.0))
    assert x.tolist() == [0, -1, 1, 2]
