"""The state that torch keeps in and about an `nn.Module`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed._composable_state import _module_state_mapping


def attributes_and_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's attributes and buffers, without submodules or an RNN's cached list of weights."""
    return {
        name: value
        for name, value in {**vars(module), **module._buffers}.items()
        if name not in ("_buffers", "_modules") and not name.startswith("_flat_weight")
    }


def share_sharding_state(module: nn.Module, handle: nn.Module) -> None:
    """Give a compiled module the original's FSDP2 state, which is kept in a table by module."""
    if type(module).__hash__ is not None and module in _module_state_mapping:
        _module_state_mapping[handle] = _module_state_mapping[module]


@contextlib.contextmanager
def removing_exports_hooks() -> Iterator[None]:
    """If an export fails, torch 2.11 leaves a global hook on buffers, which Dynamo cannot trace."""
    hooks = nn.modules.module._global_buffer_registration_hooks
    earlier = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - earlier:
            if str(getattr(hooks[key], "__module__", "")).startswith("torch."):
                del hooks[key]
