"""FSDP2 keeps its state in a table by module, where a second handle on a module must be too."""

from torch import nn
from torch.distributed._composable_state import _module_state_mapping


def share_sharding_state(module: nn.Module, handle: nn.Module) -> None:
    if type(module).__hash__ is not None and module in _module_state_mapping:
        _module_state_mapping[handle] = _module_state_mapping[module]
