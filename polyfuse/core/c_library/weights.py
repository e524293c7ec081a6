"""A C library's weights file: safetensors, with each tensor as the kernels read it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from polyfuse.core.c_library.interface import State, Weight
from polyfuse.core.export import archive

_ALIGNMENT = 64


def write_weights(
    tensors: Mapping[str, torch.Tensor], state: Collection[str], zeros: Collection[str], path: Path
) -> dict[str, Weight | State]:
    """Write all but the `zeros`, and say where each tensor is."""
    memories = {name: _memory(tensor) for name, tensor in tensors.items()}
    stored = {name: memory for name, memory in memories.items() if name not in zeros}
    parts = iter(archive.safetensors(stored, {"format": "pt"}))
    with open(path, "wb") as file:
        file.write(header := next(parts))
        file.writelines(parts)
    entries = json.loads(header[8:])
    weights = {name: Weight(len(header) + entries[name]["data_offsets"][0]) for name in stored}
    places: dict[str, Weight | State] = dict(weights)
    end = 0
    for name in (name for name in tensors if name in state):
        places[name] = State(end, length := memories[name].nbytes, weights.get(name))
        end += length + -length % _ALIGNMENT
    return places


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is contiguous; else from its first element to its last, with zero gaps."""
    if tensor.is_contiguous():
        return tensor
    layout = tensor.shape, tensor.stride()
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(*layout, strict=True))
    memory, is_gap = tensor.as_strided([span], [1]).clone(), torch.ones(span, dtype=torch.bool)
    is_gap.as_strided(*layout).fill_(False)
    memory.view(torch.uint8).view(span, -1)[is_gap] = 0
    return memory
