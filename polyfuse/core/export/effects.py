"""Detecting a model's side effects on Python objects, which an exported program does not repeat."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from polyfuse.core.errors import PolyfuseError, PolyfuseWarning
from polyfuse.core.export import structure
from polyfuse.core.export.holdings import Holdings, TracedHoldings


class LostEffect(PolyfuseError):
    """The model keeps state where an exported program cannot."""


@contextlib.contextmanager
def watched(holdings: Holdings, traced: TracedHoldings, arguments: Any) -> Iterator[None]:
    """A changed attribute is only warned of, because it is often a cache and not state."""
    (form, tensors), before = _described(arguments), holdings.attributes()
    with _restoring(holdings.objects.values()):
        with traced:
            yield
        after = holdings.attributes()
    changed = [name for name in after if not _same(before.get(name), after[name])]
    for path, held in holdings.objects.items():
        if structure.is_cache(held) and any(name.startswith(f"{path}.") for name in changed):
            raise LostEffect(
                f"cannot export {path}, a {type(held).__name__} that replaces its tensors as it "
                f"fills. {structure.KEEPING_A_CACHE}"
            )
    if traced.assigns_data:
        raise LostEffect("cannot export an assignment to .data; write with copy_ instead")
    for tensor in traced.written():
        name = holdings.name_of(tensor) or f"a global tensor of shape {list(tensor.shape)}"
        raise LostEffect(f"cannot export a write to {name}; register it as a buffer")
    new_form, new_tensors = _described(arguments)
    if repr(form) != repr(new_form) or not _same(tensors, new_tensors):
        raise LostEffect(
            "cannot export a model that adds, removes or replaces items of its arguments; "
            "return them, or write into their tensors with copy_"
        )
    if changed:
        warnings.warn(
            f"the model changes {', '.join(changed[:5])}, but each call of the exported program "
            "starts from the present values; to keep state, write into a buffer in place",
            PolyfuseWarning,
            stacklevel=1,
        )


@contextlib.contextmanager
def _restoring(objects: Iterable[Any]) -> Iterator[None]:
    """Tracing restores the attributes of modules, but would leave fake tensors in other objects."""
    saved = [(vars(x), dict(vars(x))) for x in objects]
    try:
        yield
    finally:
        for attributes, values in saved:
            attributes.clear()
            attributes.update(values)


def _described(arguments: Any) -> tuple[structure.Node, list[Any]]:
    tensors: dict[str, Any] = {}
    return structure.describe("an argument", arguments, tensors), list(tensors.values())


def _same(old: list[Any] | None, new: list[Any]) -> bool:
    if old is None or len(old) != len(new):
        return False
    return all(
        a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
        for a, b in zip(old, new, strict=True)
    )
