"""Monkeypatches of torch's operators.

Dynamo puts a function such as `F.relu` in its graph unread, so no guard covers what that calls.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch

from polyfuse.core.capture.warm.portraits import NATIVE, cell_contents, is_stock, names_in

_HOMES = (torch, torch.nn.functional, torch.functional, torch._C._nn, torch.Tensor)
_FOREIGN = "foreign"


def in_torch() -> list[tuple[str, str, str]]:
    """The home and the name of each function that may have been replaced, and what is there now."""
    return sorted(
        (home.__name__, name, found)
        for home in _HOMES
        for name, value in list(vars(home).items())
        if callable(value) and not isinstance(value, (type, types.ModuleType))
        if (found := _identity(value)) != name
    )


def under(function: types.FunctionType, patches: list[tuple[str, str, str]]) -> set[str]:
    """The names of the user's replacements that one of torch's functions might call."""
    foreign = {name for _, name, found in patches if found == _FOREIGN}
    return foreign.intersection(_names_reached(function, set()))


def _identity(value: Any) -> str:
    if isinstance(value, types.FunctionType):
        return value.__name__ if is_stock(value.__code__) else _FOREIGN
    return value.__name__ if isinstance(value, NATIVE) else _FOREIGN


def _names_reached(function: types.FunctionType, seen: set[Any]) -> Iterator[str]:
    seen.add(function)
    names = list(names_in(function.__code__))
    yield from names
    cells = map(cell_contents, function.__closure__ or ())
    for inner in (*map(function.__globals__.get, names), *cells):
        if isinstance(inner, types.FunctionType) and inner not in seen:
            if inner.__globals__ is function.__globals__ or function.__closure__:
                yield from _names_reached(inner, seen)
