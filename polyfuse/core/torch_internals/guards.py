"""Adding to Dynamo's guards, for which a backend has no public way."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._guards import Guard, TracingContext

# A module's name, and the attributes that lead from it to an object.
Path = tuple[str, ...]

_GLOBAL_HOOKS = (
    "_global_forward_hooks",
    "_global_forward_pre_hooks",
    "_global_backward_hooks",
    "_global_backward_pre_hooks",
)


def can_guard() -> bool:
    """Whether guards can be added: Dynamo called the backend, which other code may also do."""
    is_tracing = getattr(symbolic_convert.tls, "current_tx", None) is not None
    return is_tracing and TracingContext.try_get() is not None


def guard_hooks() -> None:
    """Recompile when a traced module, or every module, is given its first hook."""
    hooks = [
        guard.originating_source
        for guard in TracingContext.get().guards_context.dynamo_guards
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    ]
    if hooks:
        hooks += [_source((torch.nn.modules.module.__name__, name)) for name in _GLOBAL_HOOKS]
    install_guard(*(hook.make_guard(GuardBuilder.SEQUENCE_LENGTH) for hook in hooks))


def guard_tangents() -> None:
    """Recompile when forward-mode differentiation begins or ends."""
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))


def guard_identities(paths: Iterable[Path]) -> None:
    """Recompile when one of these leads to another object."""
    install_guard(*(_source(path).make_guard(GuardBuilder.ID_MATCH) for path in paths))


def guard_expression(placeholder: Any, code: str, **functions: Callable[..., bool]) -> None:
    """Recompile unless a Python expression holds, in which inputs are spelt as by `name_of`."""

    def add(builder: Any, guard: Any) -> None:
        names = {**_get_closure_vars(), **functions}
        builder.add_python_lambda_leaf_guard_to_root([code], [code], names)

    install_guard(placeholder._dynamo_source.make_guard(add))


def name_of(placeholder: Any) -> str | None:
    """The expression by which guards reach an input, if there is one.

    There is none in a graph that is not Dynamo's, nor for what one of DDP's pieces gives the next.
    """
    source = getattr(placeholder, "_dynamo_source", None)
    return None if source is None else source.name


def is_python_number(placeholder: Any) -> bool:
    """Whether an input is a changing Python float: a tensor to the graph, but not to a guard."""
    argument = placeholder.meta.get("grapharg")
    is_array = type(placeholder._dynamo_source).__name__ == "NumpyTensorSource"
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and not is_array


def _source(path: Path) -> Any:
    found: Any = symbolic_convert.InstructionTranslator.current_tx().import_source(path[0])
    for name in path[1:]:
        found = AttrSource(found, name)
    return found
