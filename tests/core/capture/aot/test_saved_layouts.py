"""What a training graph saves, and how it is laid out."""

import pytest
import torch
import torch.nn.functional as F
from support import check


def images(*shape):
    return torch.randn(shape, requires_grad=True)


def saved_images(programs):
    return [x for x in programs[0].program.outputs[1:] if len(getattr(x, "shape", ())) == 4]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_activations_between_convolutions_are_saved_channels_last(dynamic):
    def network(x, w):
        return F.conv2d(F.conv2d(x, w).relu(), w).relu().mean((2, 3))

    inputs = images(2, 4, 9, 9), images(4, 4, 3, 3)
    programs = check(network, *inputs, target="cpu", grad=True, dynamic=dynamic)
    own = [x for x in saved_images(programs) if x.root not in programs[0].program.inputs]
    assert [x.strides[1] for x in own] == [1, 1]
    assert {x.dtype.torch for x in own} == {torch.float32, torch.bool}


def test_a_saved_activation_that_is_returned_or_viewed_keeps_eagers_strides():
    def network(x, w):
        returned = F.conv2d(x, w, padding=1).tanh()
        viewed = F.conv2d(returned, w, padding=1).tanh()
        return returned, F.conv2d(viewed, w, padding=1).sum(), viewed.flatten(1)[:, 3:]

    check(network, images(2, 4, 5, 5), (images(4, 4, 3, 3) / 9).detach(), target="cpu", grad=True)
