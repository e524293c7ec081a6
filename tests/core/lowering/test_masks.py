"""Selecting by a mask, where a size depends on the data."""

import pytest
import torch
from support import assert_same, check, compiled

import polyfuse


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


MIXED = {
    "beside indices": lambda x, rows, columns, picks: x[rows, picks],
    "apart, with a matrix": lambda x, rows, columns, picks: x[rows, :, picks.expand(4, -1)],
    "two masks": lambda x, rows, columns, picks: x[rows, columns],
    "one index": lambda x, rows, columns, picks: x[:, columns, picks[:1]],
    "put": lambda x, rows, columns, picks: x.index_put((rows, picks), x[0, :2] * 2, True),
    "put by two masks": lambda x, rows, columns, picks: x.index_put((rows, columns), x[0, :2]),
    "fill": lambda x, rows, columns, picks: x.index_put((rows, columns), x[0, 0, 0]),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_mask_mixed_with_other_indices(name):
    fast = polyfuse.compile(MIXED[name], target="reference", fullgraph=True, strict=True)
    x, picks = torch.randn(4, 3, 5), torch.tensor([2, -3])
    for rows in [1, 0, 0, 1], [0, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]:
        given = x, torch.tensor(rows).bool(), torch.tensor([True, False, True]), picks
        try:
            want = MIXED[name](*given)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                fast(*given)
        else:
            torch.testing.assert_close(fast(*given), want)


def test_repeats_may_decide_a_size():
    fast, _ = compiled(lambda x, repeats: x.repeat_interleave(repeats, 0) * 2)
    x = torch.randn(3, 2)
    for repeats in map(torch.tensor, ([2, 0, 3], [0, 0, 0], [1, 1, 7])):
        torch.testing.assert_close(fast(x, repeats), x.repeat_interleave(repeats, 0) * 2)
    with pytest.raises(RuntimeError):
        fast(x, torch.tensor([2, -1, 1]))
