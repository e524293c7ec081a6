"""`freezing` computes once what depends on the weights alone."""

import copy
import gc
import weakref

import pytest
import torch
from support import after, compiled, ir, kernels_of
from torch import nn

import polyfuse
from polyfuse.core.passes.freeze import freeze

SCALE = """
    program main(x: f32[4, 8], w: f32[8]):
      temporary t: f32[8]
      temporary y: f32[4, 8]
      kernel prepare:
        parallel i0 < 8:
          t[i0] = exp(w[i0])
      kernel scale:
        parallel i0 < 4, i1 < 8:
          y[i0, i1] = x[i0, i1] * t[i1]
      return y
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.norm = nn.Conv2d(16, 24, 3), nn.BatchNorm2d(24)
        self.norm.running_var.uniform_(1, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.filter(x)) * self.calls.exp().log(), self.norm.weight.exp()


def test_work_on_weights_moves_into_a_call_that_is_made_once():
    expected = """
        program once(w: f32[8]):
          temporary t: f32[8]
          kernel prepare:
            parallel i0 < 8:
              t[i0] = exp(w[i0])
          return t
        program main(x: f32[4, 8], w: f32[8]):
          result t__kept: f32[8]
          temporary y: f32[4, 8]
          call control "once"(program(once), (w)) -> (t__kept)
          view t: f32[8] of t__kept
          kernel scale:
            parallel i0 < 4, i1 < 8:
              y[i0, i1] = x[i0, i1] * t[i1]
          return y
    """
    assert after(freeze, SCALE, weights=[1]) == ir(expected)


def test_work_on_other_inputs_stays():
    assert after(freeze, SCALE, weights=[0]) == ir(SCALE)


def test_what_the_caller_gets_is_not_kept():
    before = SCALE.replace("return y", "return y, t")
    assert after(freeze, before, weights=[1]) == ir(before)


def test_a_weight_that_the_program_writes_is_no_constant():
    before = """
        program main(x: f32[4, 8], w: f32[8]):
          temporary t: f32[8]
          kernel prepare:
            parallel i0 < 8:
              t[i0] = exp(w[i0])
          kernel scale:
            parallel i0 < 4, i1 < 8:
              x[i0, i1] = x[i0, i1] * t[i1]
          kernel reset:
            parallel:
              w[0] = 0
          return x
    """
    assert after(freeze, before, weights=[1]) == ir(before)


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
    references = copy.deepcopy(models)
    fast = [polyfuse.compile(model, freezing=True, strict=True) for model in models]
    for step in range(3):
        for ours, model, reference in zip(fast, models, references, strict=True):
            got = ours(x)
            torch.testing.assert_close(got, reference(x))
            got[1].zero_()
            for each in (model, reference):
                each.norm.running_var.add_(1)
                each.filter.weight = nn.Parameter(each.filter.weight * (step + 0.5))
    weight = weakref.ref(models[1].filter.weight)
    fast[1](x)
    del models, fast, ours, model, each
    torch.compiler.reset()
    gc.collect()
    assert weight() is None
