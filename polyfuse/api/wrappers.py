"""Compiling a module, such as peft's, that has nearly all its parameters in one child.

Its methods get a `self` of their own, on which that child is compiled too. Seen from outside, the
child is the original. The outer module links to that `self`, and that links to the child.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]

_WRAPPED_SHARE = 0.9


def _methods(base: type[nn.Module]) -> dict[str, Function]:
    """The public ones that are not torch's."""
    names = (x for x in dir(base) if not x.startswith("_") and not hasattr(nn.Module, x))
    found = ((name, inspect.getattr_static(base, name)) for name in names)
    return {k: v for k, v in found if inspect.isfunction(v) and not _is_torchs(v)}


def _is_torchs(function: Function) -> bool:
    return str(function.__module__).startswith("torch.")


def wrapped_child(module: nn.Module) -> str | None:
    if not _methods(type(module)) and _is_torchs(type(module).__getattr__):
        return None
    sizes = {
        name: sum(x.numel() for x in child.parameters() if not nn.parameter.is_lazy(x))
        for name, child in module.named_children()
    }
    own = sum(x.numel() for x in module.parameters(False) if not nn.parameter.is_lazy(x))
    name = max(sizes, key=sizes.__getitem__, default=None)
    return name if name and sizes[name] > _WRAPPED_SHARE * (own + sum(sizes.values())) else None


class Child:
    """The compiled form of whichever module a wrapper has by this name."""

    def __init__(self, name: str, compile_module: Callable[[nn.Module], nn.Module]) -> None:
        self.name, self._compile = name, compile_module
        self._known: tuple[Any, Any] = None, None

    def of(self, child: Any) -> Any:
        is_plain = isinstance(child, nn.Module) and not isinstance(child, torch.jit.ScriptModule)
        if not is_plain or _is_compiled(child) or torch.compiler.is_compiling():
            return child
        if child is not self._known[0]:
            self._known = child, self._compile(child)
            object.__setattr__(self._known[1], "_polyfuse_is_child", True)
        return self._known[1]


def _is_compiled(module: Any) -> bool:
    return hasattr(type(module), "_polyfuse_recipe")


def _original(value: Any) -> Any:
    """A compiled child must not outlive the method that it was made for."""
    is_child = _is_compiled(value) and value._polyfuse_is_child
    return value._polyfuse_recipe[1][0] if is_child else value


def inner_members(base: Any) -> dict[str, Any]:
    def get(self: Any, name: str) -> Any:
        value, child = base.__getattr__(self, name), self._polyfuse_link
        return child.of(value) if name == child.name else value

    def assign(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, _original(value))

    return {"__getattr__": get, "__setattr__": assign}


def outer_members(base: Any) -> dict[str, Any]:
    def method(function: Function) -> Function:
        @functools.wraps(function)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = function(self._polyfuse_link, *args, **kwargs)
            return self if result is self._polyfuse_link else _original(result)

        return call

    def get(self: Any, name: str) -> Any:
        return _original(base.__getattr__(self._polyfuse_link, name))

    return {name: method(x) for name, x in _methods(base).items()} | {"__getattr__": get}
