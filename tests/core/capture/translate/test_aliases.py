"""Strides, aliases and mutations are eager's."""

import pytest
import torch
from support import check, compiled, kernels_of

from polyfuse.core.ir.kernel import Store


def shared(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def test_equal_results_are_separate_tensors():
    fast, _ = compiled(lambda x: (x.sin(), x.sin(), x.clone(), x.flip(0).flip(0)))
    x = torch.randn(5)
    outputs = [x, *fast(x)]
    assert not any(shared(a, b) for i, a in enumerate(outputs) for b in outputs[:i])


def test_views_of_one_result_share_its_memory():
    def views(x):
        y = x + 1
        return y[1:], y.t(), y.view(-1)[::2], y[0].expand(3, 6)

    check(views, torch.randn(4, 6))
    first, *others = compiled(views)[0](torch.randn(4, 6))
    assert all(shared(first, other) for other in others)


def test_a_view_of_an_input_follows_its_storage_offset():
    fast, programs = compiled(lambda x: (x[1:].t(), x * 2))
    line = torch.randn(40)
    for start in (0, 3):
        x = line[start : start + 24].view(4, 6)
        view, doubled = fast(x)
        assert shared(view, line) and torch.equal(view, x[1:].t()) and torch.equal(doubled, x * 2)
    assert len(programs) == 1


def test_as_strided_counts_from_the_start_of_the_real_storage():
    def windows(x):
        return x.as_strided((3, 2), (2, 1), 1) + 1, x.as_strided((4,), (1,)) * 2

    fast, _ = compiled(windows)
    line = torch.randn(30)
    for start in (0, 5):
        x = line[start : start + 12]
        torch.testing.assert_close(fast(x), windows(x))


def test_as_strided_past_the_storage_is_refused():
    fast, _ = compiled(lambda x: x.as_strided((8,), (1,)) + 1)
    assert fast(torch.zeros(10)[:4]).tolist() == [1.0] * 8
    with pytest.raises(RuntimeError, match="outside the storage"):
        fast(torch.zeros(4))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def transpose_in_place(a, b):
    a.copy_(a.t().clone())
    return a + b


def normalise_in_place(a, b):
    a.div_(a.sum(0))
    b.sub_(b.mean(1, keepdim=True))
    return a * b


def read_before_and_after(a, b):
    before = a.flip(0)
    a.add_(b)
    return before, a.flip(0)


def update_through_views(a, b):
    a[1:3].mul_(2)
    a[:, 0] = b[2]
    a.diagonal().zero_()
    return a.sum()


def shift_rows(a, b):
    a[1:] = a[:-1].clone()
    return b


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        swap,
        transpose_in_place,
        normalise_in_place,
        read_before_and_after,
        update_through_views,
        shift_rows,
    ],
)
def test_mutation(program, dynamic):
    check(program, torch.rand(7, 7) + 1, torch.randn(7, 14)[:, ::2], dynamic=dynamic)


def elements_stored(program):
    return sum(
        nest.extent.hint
        for kernel in kernels_of(program)
        for nest in kernel.nests
        for access in nest.accesses
        if isinstance(access, Store)
    )


def test_a_cache_update_writes_only_its_slice():
    def by_slice(cache, new):
        cache[:, 5:6] = new
        return cache.sum(1)

    def by_index(cache, new, at):
        cache.index_copy_(1, at, new)
        return cache.sum(1)

    cache, new = torch.randn(4, 100, 8), torch.randn(4, 1, 8)
    (sliced,) = check(by_slice, cache, new)
    (indexed,) = check(by_index, cache, new, torch.tensor([7]))
    assert elements_stored(sliced) == elements_stored(indexed) == 2 * new.numel()


def test_a_result_can_be_changed_in_place_under_autograd():
    fast, _ = compiled(lambda x, w: (x @ w).t().relu().t() * 2)
    x, w = torch.randn(80, 80, requires_grad=True), torch.randn(80, 80)
    fast(x, w).add_(1).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x @ w > 0).float() @ w.t())


def test_bits_seen_as_another_width():
    check(lambda x: (x * 2).view(torch.int16) + 1, torch.randn(3, 8), exact=True)
    check(lambda x: x.view(torch.int64) >> 3, torch.randn(3, 8), exact=True)


def test_running_statistics_are_updated_in_training():
    def norm(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    check(norm, torch.randn(4, 3, 5, requires_grad=True), torch.zeros(3), torch.ones(3), grad=True)


def test_inputs_that_come_to_overlap_later_are_traced_again():
    def program(front, back):
        front.neg_()
        return back * 4

    def pairs():
        line = torch.arange(20.0)
        yield torch.ones(8), torch.ones(8)
        yield line[:8], line[10:18]
        yield line[:8], line[3:11]
        yield line[:8], line[5:13]
        yield torch.ones(8), torch.ones(8)

    fast, programs = compiled(program)
    for ours, theirs in zip(pairs(), pairs(), strict=True):
        torch.testing.assert_close((fast(*ours), ours), (program(*theirs), theirs))
    assert len(programs) == 3


@pytest.mark.parametrize("grad", [False, True])
def test_a_returned_view_may_start_where_the_data_says(grad):
    def program(x, start):
        y = x * 2
        rows = y.narrow(0, start, 1).t().chunk(2)[1]
        return x.narrow(1, start, 2), y, rows, x.narrow(0, start, 2) + 1

    for start in (1, -3):
        x = torch.randn(4, 5, requires_grad=grad)
        check(program, x, torch.tensor(start), grad=grad, strict=False)
    of_x, y, of_y, _ = compiled(program, strict=False)[0](x, torch.tensor(2))
    assert shared(of_x, x) and shared(of_y, y)
