"""What an export's manifest says of its weights, in any format.

Each of a variant's inputs has a *slot*: an argument's number, or a dict that describes a weight.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from polyfuse.core.export import archive
from polyfuse.core.ir.parser import parse
from polyfuse.core.runtime import operators
from polyfuse.core.runtime.executable import Use


def read(path: str | os.PathLike[str]) -> archive.Archive:
    """The file, with the manifest of the present format."""
    stored = archive.read(path)
    if "variants" in (old := stored.manifest):
        return stored
    program = parse(old["ir"])
    written = {root for step in program.steps for root in step.writes}
    inputs = [
        slot | {"written": item in written} if isinstance(slot, dict) else slot
        for slot, item in zip(old["inputs"], program.inputs, strict=True)
    ]
    return replace(stored, manifest=old | {"variants": [old | {"inputs": inputs}], "zeros": {}})


def _weight_slots(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [s for variant in manifest["variants"] for s in variant["inputs"] if isinstance(s, dict)]


def state_of(manifest: Mapping[str, Any]) -> set[str]:
    """The names of the weights that a call may write to."""
    return {slot["name"] for slot in _weight_slots(manifest) if slot["written"]}


def use_of(slots: Sequence[Any], state: Collection[str]) -> Use:
    """`freezing` would take state for a constant where only another variant writes to it."""
    weights = [(at, slot) for at, slot in enumerate(slots) if isinstance(slot, dict)]
    return Use(stable=frozenset(at for at, x in weights if x["written"] or x["name"] not in state))


def weights_of(stored: archive.Archive, place: torch.device) -> dict[str, torch.Tensor]:
    """By name, each with the strides that the programs were compiled for."""
    tensors: dict[str, torch.Tensor] = {}
    for slot in _weight_slots(stored.manifest):
        if (name := slot["name"]) in tensors:
            continue
        device = slot["device"] or place
        if zeros := stored.manifest["zeros"].get(name):
            tensor = torch.zeros(
                zeros["shape"], dtype=getattr(torch, zeros["dtype"]), device=device
            )
        else:
            tensor = stored.weights[name].to(device)
        layout = tensor.shape, slot["strides"], tensor.dtype
        tensors[name] = operators.conform(tensor, *layout, 1, name)
    return tensors
