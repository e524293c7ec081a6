"""A change to a compiled model takes effect, however it was compiled."""

import abc

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize

import polyfuse

WAYS = {
    "polyfuse": lambda model: polyfuse.compile(model, target="reference"),
    "torch": lambda model: torch.compile(
        model, backend="polyfuse", options={"target": "reference"}
    ),
}


def make():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self, x):
            return self.inner(x).sin()

    return Net()


def only_linear(change):
    return lambda module, *rest: change(*rest) if isinstance(module, nn.Linear) else None


CHANGES = {
    "forward": lambda m: setattr(m, "forward", lambda x: x * 5),
    "wrapped forward": lambda m: setattr(m, "forward", lambda x, old=m.forward: old(x) + 1),
    "forward of the class": lambda m: setattr(type(m), "forward", lambda self, x: x * 5),
    "inner forward": lambda m: setattr(m.inner, "forward", lambda x: x * 5),
    "inner hook": lambda m: m.inner.register_forward_hook(lambda _, x, y: y + 1),
    "inner pre-hook": lambda m: m.inner.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "global hook": lambda m: modules.register_module_forward_hook(only_linear(lambda x, y: y + 1)),
    "global pre-hook": lambda m: modules.register_module_forward_pre_hook(
        only_linear(lambda x: x[0] * 2)
    ),
    "parametrization": lambda m: parametrize.register_parametrization(m.inner, "bias", nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_and_can_be_undone(way, change):
    model, x = make(), torch.randn(3) * 2
    fast = WAYS[way](model)
    before = fast(x)
    handle = CHANGES[change](model)
    try:
        torch.testing.assert_close(fast(x), model(x))
        assert not torch.equal(fast(x), before)
    finally:
        getattr(handle, "remove", list)()
    vars(model).pop("forward", None)
    torch.testing.assert_close(fast(x), model(x))


def test_compiling_tells_no_registry_of_a_new_class():
    heard = []

    class Recording(abc.ABCMeta):
        def __init__(cls, name, *rest, **keywords):
            super().__init__(name, *rest)
            heard.append(name)

    class Base(nn.Module, metaclass=Recording):
        def __init_subclass__(cls, *, label):
            heard.append(label)

    class Net(Base, label="net"):
        def forward(self, x):
            return x + 1

    fast = WAYS["polyfuse"](Net())
    assert fast(torch.ones(1)).item() == 2
    assert heard == ["Base", "net", "Net"]
    assert isinstance(fast, Net) and not issubclass(Net, type(fast))


@pytest.mark.filterwarnings("ignore::polyfuse.PolyfuseWarning")
@pytest.mark.parametrize("way", WAYS)
def test_tangents_survive_before_and_after_an_ordinary_call(way):
    fast, x = WAYS[way](lambda x: x * x + x), torch.full((2,), 2.0)
    for _ in range(2):
        with forward_ad.dual_level():
            y = fast(forward_ad.make_dual(x, torch.ones(2)))
            assert forward_ad.unpack_dual(y).tangent.tolist() == [5, 5]
        assert fast(x).tolist() == [6, 6]


@pytest.mark.parametrize("way", WAYS)
def test_a_model_on_the_meta_device_gives_shapes(way):
    y = WAYS[way](make().to("meta"))(torch.empty(7, 3, device="meta"))
    assert y.is_meta and y.shape == (7, 3)
    y.sum().backward()
