"""Autograd's graph and its engine, and tracing through them."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental import proxy_tensor

Function = Callable[..., Any]

# Traces the ATen calls of a function, those of any backward pass in it included.
# With no table, torch 2.14 turns `detach` into `alias`, which lets gradients through.
make_fx = functools.partial(proxy_tensor.make_fx, decomposition_table={})


def is_wanted(node: Any) -> bool:
    """Whether the backward pass that is under way needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It does not answer for a leaf that `autograd.grad` was asked for.
        return True


def asked_of_grad() -> list[torch.Tensor]:
    """The `inputs` of each `autograd.grad` under way. Only its frame says, on whichever thread."""
    frames = (x for top in sys._current_frames().values() for x, _ in traceback.walk_stack(top))
    calls = (frame for frame in frames if frame.f_code is torch.autograd.grad.__code__)
    return [x for call in calls for x in call.f_locals.get("t_inputs", ())]


def reachable(starts: Iterable[Any]) -> set[Any]:
    """These nodes of autograd's graph, and all that their gradients go on to."""
    found = {node for node in starts if node is not None}
    waiting = list(found)
    while waiting:
        following = {node for node, _ in waiting.pop().next_functions if node is not None} - found
        found |= following
        waiting += following
    return found


def is_custom_function(node: Any) -> bool:
    """Whether the node is a Python function's and no operator's, or `once_differentiable`'s."""
    is_operators = node.name().startswith("GeneratedBackwardFor")
    is_python = isinstance(node, BackwardCFunction) and not is_operators
    return is_python or node.name() == "torch::autograd::Error"


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Keep fake tensors from the hooks of a checkpoint that is around the compiled function."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


@contextlib.contextmanager
def changing_new_backwards(change: Callable[[Function], Function]) -> Iterator[None]:
    """Change the `backward` of each autograd function that AOTAutograd defines meanwhile."""
    before = set(torch.autograd.Function.__subclasses__())
    yield
    for new in set(torch.autograd.Function.__subclasses__()) - before:
        if new.__name__ == "CompiledFunction":
            new.backward = staticmethod(change(new.backward))  # type: ignore[method-assign]
