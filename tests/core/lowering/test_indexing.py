"""Gathers and scatters, and their checks of the indices."""

import pytest
import support
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_gathers_and_their_gradients(dynamic):
    def program(x, i, j):
        advanced = x[i], x[:, i - 3], x[i, :, j], x[:, i, j], x[i.int()[:, None], j]
        table = F.embedding(i.view(2, 2), x[0], padding_idx=1, scale_grad_by_freq=True)
        return advanced, table, x.index_select(2, j), x.gather(1, i.view(1, 2, 2)), x.take(-j)

    i, j = torch.tensor([0, 2, 2, 1]), torch.tensor([4, 0, 3, 3])
    x = torch.randn(3, 5, 6, requires_grad=True)
    support.check(program, x, i, j, dynamic=dynamic, grad=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float16, torch.float32], ids=str)
def test_scatters_join_repeated_indices(dtype):
    def program(x, i, source):
        spread = i[:, None].expand_as(source)
        reduced = [
            x.scatter_reduce(0, spread, source, reduce, include_self=include)
            for reduce in ("sum", "prod", "mean", "amax", "amin")
            for include in (True, False)
        ]
        put = x.index_put((i - 5,), source, accumulate=True), x.put(i, source[:, 0], True)
        return reduced, put, x.index_add(0, i, source, alpha=2), x.index_fill(0, -i, 7)

    x, source = (torch.randint(-4, 5, shape).to(dtype) for shape in [(5, 3), (4, 3)])
    support.check(program, x, torch.tensor([3, 0, 3, 3]), source)


def test_assignment_through_masks_and_indices():
    def program(x, mask, i):
        x[mask] = 2.0
        x[:, mask[0]] = torch.tensor(-1.0)
        x[i, 1:3] = x[:2, :2] * 2
        flags = mask.index_put((i,), ~mask[:2], accumulate=True)
        return flags, x.masked_scatter(mask, -x), x.index_copy(1, i, x[:, :2] + 1)

    support.check(program, torch.randn(4, 5), torch.rand(4, 5) < 0.5, torch.tensor([3, 1]))


def test_masked_scatter_sends_its_gradient_back_to_the_source():
    x, source = torch.randn(4, 5, requires_grad=True), torch.randn(3, 7, requires_grad=True)
    support.check(lambda x, m, s: x.masked_scatter(m, s), x, torch.rand(5) < 0.5, source, grad=True)


@pytest.mark.parametrize(
    ("program", "bad"),
    [
        (lambda x, i: x[i], -5),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.gather(1, i[None]), 4),
        (lambda x, i: x.scatter(1, i[None], 1.0), -1),
        (lambda x, i: x.index_put((i,), x[:2], accumulate=True), 4),
        (lambda x, i: F.cross_entropy(x[:2], i), 4),
        (lambda x, i: x[:1][i], 2**32),
    ],
)
def test_an_index_out_of_range_raises(program, bad):
    fast, _ = support.compiled(program)
    with pytest.raises(IndexError, match=str(bad)):
        fast(torch.randn(4, 4), torch.tensor([0, bad]))


def test_searches_count_ties_on_the_side_asked_for():
    def program(edges, x, repeats):
        found = [torch.bucketize(x, edges, right=right) for right in (False, True)]
        rows = torch.searchsorted(edges.expand(2, -1).contiguous(), x.view(2, -1), out_int32=True)
        return found, rows, x.histc(4, 0, 3), x.repeat_interleave(repeats, output_size=9)

    x = torch.tensor([-1, 0, 1, 1.5, 3, 2.99, torch.nan, 7])
    support.check(
        program, torch.tensor([0.0, 1, 1, 2, 3]), x, torch.tensor([2, 0, 0, 1, 3, 0, 1, 2])
    )


def test_a_gather_along_rows_walks_along_them():
    def program(x, picks):
        return x.index_select(2, picks).cumsum(0)

    (compiled,) = support.check(program, torch.randn(9, 40, 300), torch.randint(300, (50,)))
    (nest,) = [n for k in support.kernels_of(compiled) for n in k.nests if n.stages]
    assert [axis.extent for axis in nest.axes] == [40, 50]
