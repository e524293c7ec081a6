"""Detecting a model's side effects on Python objects, which an exported program does not repeat."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from polyfuse.core.errors import PolyfuseError, PolyfuseWarning
from polyfuse.core.export import structure
from polyfuse.core.torch_internals.modules import attributes_and_buffers
from polyfuse.core.torch_internals.tensors import tree_leaves, version_of


@contextlib.contextmanager
def watched(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """A changed attribute is only warned of, because it is often a cache and not state."""
    (form, tensors), before = _arguments(args, kwargs), _attributes(model)
    versions = _versions(before)
    yield
    if written := [name for name, now in _versions(before).items() if now != versions[name]]:
        raise PolyfuseError(f"cannot export a write to {written[0]}; register it as a buffer")
    new_form, new_tensors = _arguments(args, kwargs)
    if repr(form) != repr(new_form) or not _same(tensors, new_tensors):
        raise PolyfuseError(
            "cannot export a model that adds, removes or replaces items of its arguments; "
            "return them, or write into their tensors with copy_"
        )
    after = _attributes(model)
    if changed := [name for name in after if not _same(before.get(name), after[name])]:
        warnings.warn(
            f"the model changes {', '.join(changed[:5])}, but each call of the exported program "
            "starts from the present values; to keep state, write into a buffer in place",
            PolyfuseWarning,
            stacklevel=1,
        )


def _arguments(*nests: Any) -> tuple[structure.Node, list[Any]]:
    tensors: dict[str, Any] = {}
    return structure.describe("an argument", nests, tensors), list(tensors.values())


def _attributes(model: Any) -> dict[str, list[Any]]:
    """What each attribute and buffer holds."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {
        f"{path}.{name}".lstrip("."): tree_leaves(value)
        for path, module in modules
        for name, value in attributes_and_buffers(module).items()
    }


def _versions(attributes: dict[str, list[Any]]) -> dict[str, list[int]]:
    """The versions of plain tensor attributes, which tracing leaves real and may write to."""
    return {
        name: [version_of(x) for x in leaves if type(x) is torch.Tensor and not x.is_inference()]
        for name, leaves in attributes.items()
    }


def _same(old: list[Any] | None, new: list[Any]) -> bool:
    if old is None or len(old) != len(new):
        return False
    return all(
        a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
        for a, b in zip(old, new, strict=True)
    )
