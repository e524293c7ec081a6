"""The gradient of a result that its own graph uses is whole, or an error."""

import gc
import io
import warnings
import weakref

import pytest
import torch

import polyfuse
from polyfuse.core.errors import PolyfuseError


def compiled(function, **options):
    return polyfuse.compile(function, target="reference", **options)


def layers(x, w):
    hidden = (x @ w).tanh()
    return hidden, (hidden @ w).sin()


def viewed(x, w):
    hidden = (x @ w).view(2, 8)
    return hidden, hidden.sin()


def written(x, w):
    return x.mul_(2), (x @ w).sin()


def broken(x, w):
    hidden = (x @ w).tanh()
    torch._dynamo.graph_break()
    return hidden, (hidden @ w).sin()


def siblings(x, w):
    product = x @ w
    return product.tanh(), product.sin()


def detached(x, w):
    hidden = (x @ w).tanh()
    return hidden, hidden.detach() @ w


def only_a_view(x, w):
    hidden = (x @ w).tanh()
    return hidden, hidden[1:]


def inputs():
    x, w = (torch.linspace(n, 1, 16).view(4, 4).requires_grad_() for n in (0, -1))
    return x * 1, w


def retained(hidden, loss, w):
    hidden.retain_grad()
    loss.backward()
    return hidden.grad


def hooked(hidden, loss, w):
    seen = []
    hidden.register_hook(seen.append)
    loss.backward()
    return seen


def asked_alone(hidden, loss, w):
    return torch.autograd.grad(loss, hidden)


def asked_with_a_weight(hidden, loss, w):
    return torch.autograd.grad(loss, [w, hidden])


def accumulated(hidden, loss, w):
    loss.backward(inputs=[hidden])
    return hidden.grad


READERS = pytest.mark.parametrize(
    "read", [retained, hooked, asked_alone, asked_with_a_weight, accumulated]
)


def gradient(function, read, loss=lambda hidden, last: hidden.sum() + last.sum()):
    x, w = inputs()
    hidden, last = function(x, w)
    return read(hidden, loss(hidden, last), w)


@READERS
@pytest.mark.parametrize("function", [layers, viewed, written])
def test_a_part_of_the_gradient_is_never_given(function, read):
    fast = compiled(function)
    for _ in range(2):  # The second call bypasses AOTAutograd's wrappers.
        with pytest.raises(PolyfuseError, match="both returns and uses"):
            gradient(fast, read)


def test_the_same_holds_for_any_order():
    with pytest.raises(PolyfuseError, match="retain_grad wants"):
        gradient(compiled(layers, higher_order=True), retained)


def test_a_hook_counts_after_its_tensor_is_gone():
    hidden, last = compiled(layers)(*inputs())
    hidden.register_hook(lambda grad: grad * 0)
    del hidden
    with pytest.raises(PolyfuseError, match="a hook wants"):
        last.sum().backward()


@READERS
@pytest.mark.parametrize("function", [broken, siblings, detached, only_a_view])
def test_a_whole_gradient_is_given(function, read):
    torch.testing.assert_close(gradient(compiled(function), read), gradient(function, read))


@READERS
def test_so_is_one_that_no_inner_use_adds_to(read):
    def loss(hidden, last):
        return hidden.square().sum()

    torch.testing.assert_close(gradient(compiled(layers), read, loss), gradient(layers, read, loss))


@READERS
def test_so_is_the_last_results(read):
    def flipped(function):
        return lambda x, w: function(x, w)[::-1]

    got, want = (gradient(flipped(function), read) for function in (compiled(layers), layers))
    torch.testing.assert_close(got, want)


def test_watched_results_are_saved_quietly_and_freed_at_once():
    fast = compiled(layers)
    fast(*inputs())
    gc.disable()
    try:
        results = fast(*inputs())
        with warnings.catch_warnings(action="error"):
            torch.save(results, io.BytesIO())
        references = [weakref.ref(x) for x in (*results, results[0].grad_fn)]
        del results
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
