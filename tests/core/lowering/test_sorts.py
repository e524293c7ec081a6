import pytest
import support
import torch

from polyfuse.core.ir.program import Call


def sorts(program):
    return sum(isinstance(step, Call) for step in program.program.steps)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
def test_ranks_take_one_sort(dim, descending):
    def ranks(x):
        return x.argsort(dim).sort(dim, descending)

    assert sorts(*support.check(ranks, torch.randn(5, 7).t())) == 1


@pytest.mark.parametrize(
    "again",
    [
        lambda x: x.argsort(dim=0, stable=True),
        lambda x: x[:, 1:].argsort(),
        lambda x: x.t().sort(stable=True),
    ],
)
def test_what_is_no_permutation_is_sorted(again):
    assert sorts(*support.check(lambda x: again(x.argsort(1)), torch.randn(6, 6))) == 2
