"""All that the suite takes from torch's private modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import config, guards, symbolic_convert
from torch._dynamo.exc import TorchDynamoException as CompilationError
from torch.utils._pytree import register_dataclass as register_container
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "CompilationError",
    "foreach_database",
    "lean_tracing",
    "operator_database",
    "pointwise_arity",
    "register_container",
    "tree_leaves",
    "tree_map",
    "unseeded_operators",
]

# Pointwise entries that OpInfo does not mark as such.
_ACTIVATIONS = ("gelu", "hardswish", "leaky_relu", "softplus", "logsigmoid")


@contextlib.contextmanager
def lean_tracing() -> Iterator[None]:
    """Spare Dynamo work that changes no result, and for one operator takes longer than the trace.

    It would collect garbage, flush the caches to time its guards, and read whole files for names.
    """
    with (
        config.patch(run_gc_after_compile=False),
        mock.patch.object(guards, "profile_guard_manager", lambda *_: 0.0, create=True),
        mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None, create=True),
    ):
        yield


def operator_database() -> list[Any]:
    """torch's `OpInfo` entries. Importing them takes seconds."""
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def foreach_database() -> list[Any]:
    from torch.testing._internal import common_methods_invocations as entries

    kinds = "unary", "binary", "pointwise", "other"
    return [entry for kind in kinds for entry in getattr(entries, f"foreach_{kind}_op_db")]


def pointwise_arity(entry: Any) -> int:
    """How many tensors a pointwise entry takes, or 0 for any other."""
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

    if entry.name.startswith(("jiterator", "complex", "polar", "chalf", "nn.functional.rrelu")):
        return 0
    if entry.name in ("addcmul", "addcdiv", "lerp", "clamp"):
        return 3
    is_activation = entry.name.removeprefix("nn.functional.") in _ACTIVATIONS
    is_unary = is_activation or isinstance(entry, UnaryUfuncInfo)
    return 2 if isinstance(entry, BinaryUfuncInfo) else int(is_unary)


@contextlib.contextmanager
def unseeded_operators() -> Iterator[None]:
    """Stop entries from seeding the generator around each call, which Dynamo cannot trace."""
    with mock.patch("torch.testing._internal.common_methods_invocations.wrapper_set_seed", _call):
        yield


def _call(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)
