"""The decompositions that users give their own operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from polyfuse.core.torch_internals.dispatcher import is_operator, overload_of, schema_of

_F = TypeVar("_F", bound=Callable[..., Any])

# Like the operators themselves, these belong to the process.
REGISTERED: dict[Any, Callable[..., Any]] = {}


def decomposition(operator: Any) -> Callable[[_F], _F]:
    """Have Polyfuse compile the decorated function in the place of a custom operator.

    The function takes the operator's arguments, and is written in PyTorch. It may give
    `NotImplemented` to leave some arguments to the operator's own kernel.
    """
    if not is_operator(overload := overload_of(operator)):
        raise TypeError(f"expected one overload, such as torch.ops.a.b.default, not {operator!r}")
    schema = schema_of(overload)
    if schema.is_mutable or any(result.alias_info for result in schema.returns):
        raise ValueError(f"{overload} writes or views its arguments, so it cannot be decomposed")

    def register(function: _F) -> _F:
        REGISTERED[overload] = function
        return function

    return register
