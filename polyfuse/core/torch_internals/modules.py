"""The state that torch keeps in and about an `nn.Module`."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed._composable_state import _module_state_mapping


def attributes_and_buffers(module: nn.Module) -> dict[str, Any]:
    """Without submodules, and without an RNN's list of weights, which it renews on its own."""
    return {
        name: value
        for name, value in {**vars(module), **module._buffers}.items()
        if name not in ("_buffers", "_modules") and not name.startswith("_flat_weight")
    }


def share_sharding_state(module: nn.Module, handle: nn.Module) -> None:
    """FSDP2 keeps its state in a table by module, where a second handle on one must be too."""
    if type(module).__hash__ is not None and module in _module_state_mapping:
        _module_state_mapping[handle] = _module_state_mapping[module]
