"""ATen operators whose kernel the user has replaced, which only eager PyTorch can then run."""

from __future__ import annotations

import os
import re
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEVICE_KEYS = ("CPU", "CUDA", "XPU", "CompositeExplicitAutograd")


def overridden_operators() -> frozenset[Any]:
    """Those given a device's kernel through `torch.library`, by code that is not torch's own."""
    found = set()
    for registration in [*torch.library._impls]:
        namespace, name, key = registration.split("/")
        if namespace == "aten" and key in _DEVICE_KEYS:
            table = torch._C._dispatch_dump(f"aten::{name}")
            place = re.search(rf"^{key}(?:\[alias\])?: registered at (.*)", table, re.MULTILINE)
            if place and not place[1].startswith(_TORCH):
                packet, _, overload = name.partition(".")
                found.add(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return frozenset(found)
