"""`polyfuse.export`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from polyfuse.api import devices
from polyfuse.api.compiling import traceable, uncompiled
from polyfuse.api.settings import Settings
from polyfuse.core.build import progress
from polyfuse.core.export import saving


def export(
    model: Callable[..., Any],
    inputs: torch.Tensor | tuple[Any, ...] | Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    dynamic: saving.Dynamic = False,
    **options: Any,
) -> None:
    """Compile a module or a function for inference, and write it with its weights to one file.

    `inputs` are an example: a tensor, a tuple of arguments, or a dict of keywords. `dynamic` is
    True, for every size that the model lets vary, or such as `{"x": [0]}` for those that must.
    `device`, `target` and the other options are those of `compile`.
    """
    model, earlier = uncompiled(traceable(model))
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"Polyfuse exports a module or a function, not {model!r}")
    if not isinstance(inputs, (torch.Tensor, tuple, Mapping)):
        kinds = "a tensor, a tuple of arguments or a dict of keywords"
        raise TypeError(f"inputs must be {kinds}, not {type(inputs).__name__}")
    if not isinstance(dynamic, (bool, Mapping)):
        raise TypeError(f"dynamic must be True, False or such as {{'x': [0]}}, not {dynamic!r}")
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise ValueError(f"{path} must name a file in a folder that exists")
    settings = Settings.resolve({**(earlier.keywords() if earlier else {}), **options})
    args = inputs if isinstance(inputs, tuple) else () if isinstance(inputs, Mapping) else (inputs,)
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    if settings.device is not None and isinstance(model, torch.nn.Module):
        model.to(settings.device)
    devices.check_arguments(getattr(model, "forward", model), settings.device, args, kwargs)
    with progress.doing("exporting"):
        saving.save(model, args, kwargs, path, dynamic, settings.device, settings.options)
