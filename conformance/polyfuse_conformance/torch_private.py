"""All that the suite takes from torch's private modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import config, guards, symbolic_convert
from torch._dynamo.exc import TorchDynamoException as CompilationError
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "CompilationError",
    "lean_tracing",
    "operator_database",
    "tree_leaves",
    "tree_map",
    "unseeded_operators",
]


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


@contextlib.contextmanager
def unseeded_operators() -> Iterator[None]:
    """Stop entries from seeding the generator around each call, which Dynamo cannot trace."""
    with mock.patch("torch.testing._internal.common_methods_invocations.wrapper_set_seed", _call):
        yield


def _call(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)
