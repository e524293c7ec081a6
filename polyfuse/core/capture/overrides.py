"""ATen operators whose kernel the user has replaced, which only eager PyTorch can then run."""

from __future__ import annotations

import os
from typing import Any

import torch

from polyfuse.core.torch_internals.dispatcher import library_kernels, registered_at

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEVICE_KEYS = (
    "CPU",
    "CUDA",
    "XPU",
    "MPS",
    "HPU",
    "MTIA",
    "PrivateUse1",
    "CompositeExplicitAutograd",
)


def overridden_operators() -> frozenset[Any]:
    """The operators that code outside torch has given a device kernel, through `torch.library`."""
    found = set()
    for namespace, name, key in library_kernels():
        if namespace == "aten" and key in _DEVICE_KEYS:
            place = registered_at(f"aten::{name}", key)
            if place and not place.startswith(_TORCH):
                packet, _, overload = name.partition(".")
                found.add(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return frozenset(found)
