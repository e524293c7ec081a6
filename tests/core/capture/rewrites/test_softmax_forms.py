"""Programs that only look like attention's softmax. `test_attention_training` has the real ones."""

import pytest
import torch
from support import check


def changed_after_its_maximum(x, v):
    top = (x := x * 1).amax(-1, keepdim=True)
    shifted = x - top
    x.mul_(3)
    return shifted.softmax(-1) @ v


def shifted_without_gradients(x, v):
    with torch.no_grad():
        shifted = x - x.amax(-1, keepdim=True)
    return shifted.softmax(-1) @ v + x.sum()


def shifted_down_the_columns(x, v):
    return (x - x.amax(-2, keepdim=True)).softmax(-1) @ v


def shifted_by_a_row(x, v):
    return (x[0] - x[0].amax(-1))[None].softmax(-1) @ v


def with_a_constant_total(x, v):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    with torch.no_grad():
        total = powers.sum(-1, keepdim=True)
    return powers / total @ v


def with_the_first_score_dropped(x, v):
    return torch.cat([x, x[..., :1] * 2], -1).softmax(-1)[..., 1:] @ v


def with_weights_that_are_returned(x, v):
    weights = torch.cat([x, x[..., :1] * 2], -1).softmax(-1)[..., :-1]
    return weights @ v, weights * 1


@pytest.mark.parametrize(
    "function",
    [
        shifted_without_gradients,
        shifted_down_the_columns,
        shifted_by_a_row,
        with_a_constant_total,
        with_the_first_score_dropped,
        with_weights_that_are_returned,
    ],
)
def test_it_keeps_its_meaning(function):
    check(function, *(torch.randn(2, 6, 6, requires_grad=True) for _ in range(2)), grad=True)


def test_scores_that_change_afterwards_keep_their_old_values():
    check(changed_after_its_maximum, torch.randn(2, 6, 6), torch.randn(2, 6, 6))


@pytest.mark.parametrize("sink", [torch.inf, -torch.inf, torch.nan, 1e4])
def test_a_sink_that_is_not_finite(sink):
    def function(x, v, sinks):
        return torch.cat([x, sinks], -1).softmax(-1)[..., :-2] @ v

    x, sinks = torch.randn(2, 6, 6), torch.randn(2, 6, 2)
    x[0, 1], sinks[0] = -torch.inf, sink
    check(function, x, torch.randn(2, 6, 6), sinks)
