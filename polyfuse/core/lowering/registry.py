"""The table from ATen operators to their lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
_L = TypeVar("_L", bound=Lowering)

# Filled as this package is imported, and constant afterwards.
_LOWERINGS: dict[Any, Lowering] = {}


class Unsupported(Exception):
    """Raised by a lowering that declines these arguments; the operator becomes a fallback."""


def lowers(*operators: Any) -> Callable[[_L], _L]:
    """Register a lowering for these overloads, or for every overload of these packets.

    It is called with the `Graph` and then the operator's arguments as the graph has them, where a
    tensor is a `Tensor`, a symbolic int an `Index`, and a symbolic float or bool a `Host`. It gives
    a `Tensor` of the right dtype and shape, or a sequence of them (None for one that is not
    wanted). That may be a view of an argument even if the operator's result is fresh: strides,
    aliasing and freshness are restored wherever they can be seen.
    """

    def register(lowering: _L) -> _L:
        for operator in operators:
            if _LOWERINGS.setdefault(operator, lowering) is not lowering:
                raise ValueError(f"{operator} already has a lowering")
        return lowering

    return register


def lowering_of(operator: Any) -> Lowering | None:
    return _LOWERINGS.get(operator) or _LOWERINGS.get(getattr(operator, "overloadpacket", None))
