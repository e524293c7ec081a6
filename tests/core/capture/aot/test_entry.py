"""After its first call, a plain training graph goes past AOTAutograd's wrappers."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support import compiled
from torch.utils.checkpoint import checkpoint

from polyfuse.core.torch_internals import autograd_function


def inputs(rows=3):
    return torch.randn(rows, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)


def is_direct(result):
    return result.grad_fn._forward_cls.__module__ == autograd_function.__name__


def warmed(function, **options):
    fast, _ = compiled(function, **options)
    for _ in range(2):
        given = inputs()
        torch.autograd.grad(fast(*given)[0].sum(), given, allow_unused=True)
    return fast


def plain(x, w):
    y = F.linear(x, w)
    return y.tanh(), y.argmax(-1), y.detach() + 1, y.sin().sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_and_gradients_are_eagers_however_they_are_asked_for(dynamic):
    fast, given = warmed(plain, dynamic=dynamic), inputs(7 if dynamic else 3)
    strided = torch.randn(5, len(given[0])).t()

    def outcomes(function):
        y, *others, total = function(*given)
        found = [y, *others, total, [x.requires_grad for x in others]]
        for root, seed in (y, strided), (y, torch._neg_view(strided)), (total, None), (y, strided):
            found.append(torch.autograd.grad(root, given, seed, retain_graph=True))
        loss = checkpoint(lambda *args: function(*args)[-1], *given, use_reentrant=False)
        return [*found, torch.autograd.grad(loss, given)]

    assert is_direct(fast(*given)[0])
    torch.testing.assert_close(outcomes(fast), outcomes(plain))


def test_sizes_stay_marked_as_dynamic():
    fast, _ = compiled(plain, dynamic=True)
    first, second = (fast(*inputs())[0] for _ in range(2))
    assert is_direct(second) and vars(second) == vars(first) != {}


def test_autograds_checks_still_hold():
    fast, (x, w) = warmed(plain), inputs()
    total = fast(x, w)[-1]
    total.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()
    total = fast(x, w)[-1]
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    (slope,) = torch.autograd.grad(fast(x, w)[-1], x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"double backward|higher_order"):
        slope.sum().backward()


def test_saved_tensors_are_freed_by_the_backward_pass():
    fast, kept = warmed(plain), []

    def pack(tensor):
        kept.append(weakref.ref(tensor := tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        total = fast(*inputs())[-1]
    total.backward()
    assert kept and not any(tensor() is not None for tensor in kept)


def test_compiled_autograd_still_takes_the_graph():
    fast, given = warmed(plain), inputs()
    total = fast(*given)[-1]
    assert is_direct(total)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        got = torch.autograd.grad(total, given)
    torch.testing.assert_close(got, torch.autograd.grad(plain(*given)[-1], given))


def test_a_graph_with_aliased_results_keeps_the_wrappers():
    def aliasing(x, w):
        y = x * w[0]
        return y, y[0]

    assert not is_direct(warmed(aliasing)(*inputs())[0])


@pytest.mark.parametrize("hand_back", [torch.Tensor.float, torch.nn.Dropout(0.0), lambda x: x[:]])
def test_a_graph_that_hands_its_input_back_is_not_taken_for_the_one_before(hand_back):
    first, second = compiled(lambda x: x.sin())[0], compiled(lambda x: hand_back(x))[0]
    for _ in range(3):
        x = torch.randn(4, requires_grad=True)
        torch.testing.assert_close(second(first(x)), x.sin())


def test_hooks_that_are_traced_into_the_graph_run_once():
    pack, unpack = (torch.fx.symbolic_trace(f) for f in (lambda x: x.double(), lambda x: x.float()))

    def layers(x, w):
        return ((x @ w).sin() @ w).sin().sum()

    fast, given = compiled(layers)[0], [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    for _ in range(3):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            got = torch.autograd.grad(fast(*given), given)
        torch.testing.assert_close(got, torch.autograd.grad(layers(*given), given))
