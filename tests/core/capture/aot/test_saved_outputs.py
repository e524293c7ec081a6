"""A result that is changed in place between the two passes, while the backward pass reads it."""

import pytest
import torch
from support import compiled

from polyfuse.core.capture.aot import saved_outputs

MODIFIED = "modified by an inplace operation"


def gradient(function):
    x = torch.linspace(0, 1, 16).view(4, 4).requires_grad_()
    changed, other = function(x, torch.linspace(1, 2, 16).view(4, 4))
    changed.mul_(2)
    return torch.autograd.grad(other.sum(), x)


def recomputed(x, w):
    y = x @ w
    return y.view(-1), (y * 2).sin()


def recomputed_whole(x, w):
    y = x @ w
    return y, (y * 2).sin()


def saved(x, w):
    y = x @ w
    return y.view(-1), y.sin()


@pytest.mark.parametrize("function", [recomputed, recomputed_whole])
def test_what_eager_does_not_save_may_be_changed(function):
    torch.testing.assert_close(gradient(compiled(function)[0]), gradient(function))


def test_a_view_of_what_eager_saves_may_not():
    for function in saved, compiled(saved)[0]:
        with pytest.raises(RuntimeError, match=MODIFIED):
            gradient(function)


def test_nor_may_a_result_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(saved_outputs, "_MOST_COPIED_BYTES", 0)
    with pytest.raises(RuntimeError, match=MODIFIED):
        gradient(compiled(recomputed)[0])
