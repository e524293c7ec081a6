"""Writes and views that functionalisation alone gets wrong."""

import numpy as np
import pytest
import torch
from support import check
from torch import nn

import polyfuse

WRITES = {
    "fill": lambda x: x.expand(4, *x.shape).fill_(1.5),
    "one repeat": lambda x: x.expand(4, *x.shape)[2].mul_(1e30).add_(0.1),
    "masked fill": lambda x: x.expand(4, *x.shape).masked_fill_(x > 0, torch.inf),
    "windows": lambda x: x.unfold(1, 3, 1)[:, 1].zero_(),
    "no repeats": lambda x: x.expand_as(x).div_(3),
    "lists": lambda x: torch._foreach_add_([x[0], x[1], x[0]], [x[1], x[0], x[2]]),
    "lists and numbers": lambda x: torch._foreach_mul_([x, x], [2.0, 3.0]),
    "scan": lambda x: x.t().cumsum_(0),
}
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "slice": lambda x: torch.cat([x, x], 1)[:, 1:6],
}


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_and_the_views_after_it(write, layout):
    def program(x):
        y = x * 2
        WRITES[write](x), WRITES[write](y)
        return x[1:].t(), x.contiguous(), y

    check(program, LAYOUTS[layout](torch.randint(-9, 9, (3, 5)).float()), exact=True)


def test_a_write_through_one_row_of_an_expanded_input():
    x = torch.zeros(5).expand(3, 5)
    with pytest.warns(polyfuse.PolyfuseWarning, match="writes to an expanded input"):
        polyfuse.compile(lambda x: x[1].add_(1))(x)
    assert (x == 1).all()


def test_the_gradient_of_a_write_through_an_expanded_view():
    def program(x):
        y = x * 2
        y.expand(3, -1)[1].mul_(x)
        return y

    check(program, torch.randn(5, requires_grad=True), grad=True)


def test_a_bit_cast_follows_each_inputs_offset():
    def program(x):
        return x[4:12].view(torch.int64) + 1

    fast, packet = polyfuse.compile(program, strict=True), torch.arange(64, dtype=torch.uint8)
    for start in (4, 12, 20):
        assert torch.equal(fast(packet[start:][:16]), program(packet[start:][:16]))
    with pytest.raises(RuntimeError, match="divisible"):
        fast(packet[1:17])


def test_an_offset_that_the_program_asks_for_is_guarded():
    fast, x = polyfuse.compile(lambda x: x + x.storage_offset()), torch.zeros(9)
    assert [fast(x[n : n + 2])[0].item() for n in (1, 5)] == [1, 5]


def test_two_of_many_parameters_that_come_to_overlap():
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            for n in range(50):
                self.register_buffer(f"b{n}", torch.ones(3))

        def forward(self):
            self.b0.add_(1)
            return self.b49 * 1 + sum(self.buffers())

    results = []
    for wrap in (polyfuse.compile, lambda model: model):
        run = wrap(model := Many())
        run()
        model.b49 = model.b0[:]
        results.append(run())
    assert torch.equal(*results)


def test_tensors_that_share_memory_without_being_views():
    def program(a, b):
        a.add_(1)
        return b * 2

    fast, array = polyfuse.compile(program), np.ones(4, np.float32)
    assert fast(torch.ones(4), torch.ones(4)).tolist() == [2] * 4
    with pytest.warns(polyfuse.PolyfuseWarning, match="share without being views"):
        assert fast(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [4] * 4


def filled_through_repeats(x):
    y = x.clone()
    y.expand(3, -1).fill_(2)
    return y


def test_writes_inside_branches_and_loops():
    def program(x):
        chosen = torch.cond(x.sum() > 0, filled_through_repeats, torch.cos, (x,))
        start = torch.tensor(0), x
        looped = torch.while_loop(
            lambda n, y: n < 1, lambda n, y: (n + 1, filled_through_repeats(y)), start
        )
        return chosen, looped[1]

    found = polyfuse.compile(program, strict=True, fullgraph=True)(torch.ones(4))
    assert [x.tolist() for x in found] == [[2] * 4] * 2


def test_an_update_through_overlapping_windows_runs_eagerly():
    def program(x):
        x.unfold(0, 3, 2).mul_(2)
        return x + 0

    with pytest.warns(polyfuse.PolyfuseWarning, match="windows that overlap"):
        assert polyfuse.compile(program)(torch.ones(7)).tolist() == program(torch.ones(7)).tolist()


def test_foreach_operators_may_write_inside_a_branch():
    def update(x, y):
        parts = [x * 2, y * 2]
        torch._foreach_add_(parts, [y, x], alpha=3)
        torch._foreach_mul_([parts[0], parts[0]], [y, parts[0]])
        return parts[0] + parts[1]

    def function(x, y):
        return torch.cond(x.sum() > 0, update, lambda x, y: x - y, (x, y))

    check(function, torch.rand(3, 4), torch.randn(3, 4))


def test_set_with_varying_sizes():
    def emptied(x):
        y = x * 2
        y.set_()
        return y + 1

    def joined(x, y):
        x.set_(y)
        y.add_(1)
        return x * 2

    check(emptied, torch.randn(3, 4), dynamic=True)
    fast = polyfuse.compile(joined, target="reference", dynamic=True, strict=True)
    for length in 5, 7:
        x, y = torch.zeros(3, 4), torch.ones(length)
        assert fast(x, y).tolist() == [4] * length and x.tolist() == y.tolist() == [2] * length
