"""`polyfuse.explain` and `polyfuse.verify`."""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from polyfuse.api.compiling import Watcher, compile_with, uncompiled
from polyfuse.api.settings import KEYWORDS, Settings
from polyfuse.core.diagnose.explain.collector import Collector
from polyfuse.core.diagnose.explain.report import Report
from polyfuse.core.diagnose.verify.inspector import Found, Inspector
from polyfuse.core.diagnose.verify.verification import Verification
from polyfuse.core.options import suggestion
from polyfuse.core.runtime import faults

Function = Callable[..., Any]


def explain(model: Function, /, *inputs: Any, timed: bool = False, **keywords: Any) -> Report:
    """Compile `model` afresh, call it once, and report what it became.

    A keyword is an option if `compile` has one of that name and it is no tensor, and else an input.
    If the result needs gradients the backward pass runs too, but no `.grad` changes. `timed` also
    times each kernel.
    """
    collector = Collector(timed)
    _run_watched(model, inputs, keywords, collector)
    return collector.report()


def verify(model: Function, /, *inputs: Any, **keywords: Any) -> Verification:
    """Call `model` as `explain` does, and check each kernel on its real inputs.

    The call is abandoned at the first thing that is wrong, which is the result's `culprit`.
    """
    inspector = Inspector()
    with contextlib.suppress(Found):
        _run_watched(model, inputs, keywords, inspector)
    return inspector.result()


def _run_watched(
    model: Function, inputs: Sequence[Any], keywords: dict[str, Any], watcher: Watcher
) -> None:
    model, earlier = uncompiled(model)
    options = {k: v for k, v in keywords.items() if k in KEYWORDS and not torch.is_tensor(v)}
    named = {name: value for name, value in keywords.items() if name not in options}
    _refuse_misspelt(model, named)
    settings = Settings.resolve((earlier.keywords() if earlier else {}) | options)
    result = compile_with(model, settings, watcher)(*inputs, **named)
    _run_backward(result, [inputs, named])
    faults.synchronize()


def _refuse_misspelt(model: Function, named: dict[str, Any]) -> None:
    if not named:
        return
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # A built-in function may have none.
        return
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in named.keys() - parameters.keys():
            hint = suggestion(name, [*parameters, *KEYWORDS])
            raise TypeError(f"{name!r} is neither an option nor an argument of the model{hint}")


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in containers and attributes, but not those that a function or a module holds."""
    reached, pending = {}, [value]
    while pending:
        item = pending.pop()
        if id(item) not in reached:
            reached[id(item)] = item
            if not isinstance(item, (torch.Tensor, nn.Module, type, ModuleType, FunctionType)):
                pending += gc.get_referents(item)
    return [item for item in reached.values() if isinstance(item, torch.Tensor)]


def _run_backward(result: Any, inputs: Any) -> None:
    outputs = [tensor for tensor in _tensors_in(result) if tensor.grad_fn is not None]
    sources = [tensor for tensor in _tensors_in(inputs) if tensor.requires_grad]
    seen = {tensor.grad_fn for tensor in sources}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            sources += [node.variable] if hasattr(node, "variable") else []
    if outputs and sources:
        # Not all ones, for which many gradients, such as a softmax's, would be zero.
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
        torch.autograd.grad(outputs, sources, weights, allow_unused=True)
