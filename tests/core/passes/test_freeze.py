"""`freezing` computes once what depends on the weights alone."""

import copy
import gc
import weakref

import pytest
import torch
from support import compiled, kernels_of
from torch import nn

import polyfuse


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.norm = nn.Conv2d(16, 24, 3), nn.BatchNorm2d(24)
        self.norm.running_var.uniform_(1, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.filter(x)) * self.calls.exp().log(), self.norm.weight.exp()


@torch.no_grad()
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])  # The CPU replays nothing.
def test_statistics_and_layouts_leave_the_call(mode):
    model, x = Block().eval(), torch.randn(2, 16, 20, 20)
    fast, programs = compiled(copy.deepcopy(model), "cpu", freezing=True, mode=mode)
    torch.testing.assert_close(fast(x), model(x))
    read = {root.name for kernel in kernels_of(*programs) for root in kernel.reads}
    assert {"x", "calls"} <= read and read.isdisjoint({"filter_weight", "norm_running_var"})


@torch.no_grad()
def test_changed_weights_and_other_models_are_noticed_and_nothing_is_held():
    models, x = [Block().eval() for _ in range(2)], torch.randn(2, 16, 20, 20)
    twins = copy.deepcopy(models)
    fast = [polyfuse.compile(model, freezing=True, strict=True) for model in models]
    for step in range(3):
        for ours, model, twin in zip(fast, models, twins, strict=True):
            got = ours(x)
            torch.testing.assert_close(got, twin(x))
            got[1].zero_()
            for each in (model, twin):
                each.norm.running_var.add_(1)
                each.filter.weight = nn.Parameter(each.filter.weight * (step + 0.5))
    weight = weakref.ref(models[1].filter.weight)
    fast[1](x)
    del models, fast, ours, model, each
    torch.compiler.reset()
    gc.collect()
    assert weight() is None
