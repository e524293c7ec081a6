"""Where tensors belong, and the check that they are there."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from polyfuse.core.capture.dynamo.frames import named_tensors
from polyfuse.core.errors import TargetError
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry


def device(name: str | torch.device, *, target: str | None = None) -> torch.device:
    """The torch device that inputs belong on for `compile(device=name)`: the CPU, if emulated."""
    return registry.place(name, Options.resolve({"target": target}).target)[0]


def check_arguments(
    function: Callable[..., Any],
    expected: torch.device | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """All tensors must be on the `expected` device, or else on the device of the first."""
    because, was_asked = f"the function was compiled for {expected}", expected is not None
    for name, tensor in _tensor_arguments(function, args, kwargs):
        if (tensor.is_meta and not was_asked) or (
            tensor.dim() == 0 and tensor.device == registry.HOST
        ):
            continue
        if expected is None:
            expected, because = tensor.device, f"{name} is on {tensor.device}"
        if tensor.device != expected:
            raise TargetError(
                f"the argument {name} is on {tensor.device}, but {because}; "
                f"move it with .to({str(expected)!r})"
            )


def _tensor_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        arguments = {"args": args, **kwargs}
    for name, value in arguments.items():
        yield from named_tensors(name, value)
