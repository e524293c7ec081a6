"""The tensors and other values that a model holds, in its modules and in their plain objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyfuse.core.export.structure import is_cache
from polyfuse.core.torch_internals.modules import attributes_and_buffers
from polyfuse.core.torch_internals.tensors import tree_leaves, tree_map_only, version_of

_DEEPEST_OBJECT = 3
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Holdings:
    """`modules` and `objects` are by their paths. The objects are caches, or have tensors."""

    def __init__(self, model: Any) -> None:
        self.modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
        self.objects: dict[str, Any] = {}
        seen: set[int] = set()
        for path, module in self.modules.items():
            self.objects.update(_objects(path, attributes_and_buffers(module), seen))
        self._names: dict[int, str] = {}
        for name, leaves in self.attributes().items():
            for leaf in leaves:
                self._names.setdefault(id(leaf), name)

    def attributes(self) -> dict[str, list[Any]]:
        """What each attribute and buffer holds now."""
        owners = {path: attributes_and_buffers(x) for path, x in self.modules.items()}
        owners |= {path: vars(x) for path, x in self.objects.items()}
        return {
            f"{path}.{name}".lstrip("."): tree_leaves(value)
            for path, values in owners.items()
            for name, value in values.items()
        }

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def cached_tensors(self) -> list[Tensor]:
        """Those of the model's KV caches."""
        caches = filter(is_cache, self.objects.values())
        return [x for cache in caches for x in tree_leaves(vars(cache)) if isinstance(x, Tensor)]


def _objects(
    path: str, values: Mapping[str, Any], seen: set[int], depth: int = 1
) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        leaves = tree_leaves(value)
        for number, leaf in enumerate(leaves):
            is_plain = hasattr(leaf, "__dict__") and not (callable(leaf) or torch.is_tensor(leaf))
            if not is_plain or isinstance(leaf, type(torch)) or id(leaf) in seen:
                continue
            seen.add(id(leaf))
            own = f"{path}.{name}".lstrip(".") + ("" if leaf is value else f"[{number}]")
            if is_cache(leaf) or any(map(torch.is_tensor, vars(leaf).values())):
                yield own, leaf
            if depth < _DEEPEST_OBJECT:
                yield from _objects(own, vars(leaf), seen, depth + 1)


class TracedHoldings(TorchFunctionMode):
    """Gives each call the traced form of a parameter or a buffer, however the model reached it.

    Tracing replaces them only in their modules. One that a cache object holds too would become a
    second input, in the same memory.
    """

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__()
        self._homes = {
            id(tensor): (tensor, module, name)
            for module in root.modules()
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(recurse=False)
        }
        # Every other real tensor, with its first version unless the model has made it.
        self._others: dict[int, tuple[Tensor, int | None]] = {}
        self.assigns_data = False  # as in `x.data = y`, which tracing does not record

    def traced(self, tensor: Tensor) -> Any:
        home = self._homes.get(id(tensor))
        return tensor if home is None else getattr(*home[1:])

    def written(self) -> list[Tensor]:
        """The other tensors that tracing has really written to."""
        return [x for x, first in self._others.values() if first not in (None, version_of(x))]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as in a branch of torch.cond
            return function(*args, **kwargs or {})
        self.assigns_data |= function == _SET_DATA
        given = tree_leaves((args, kwargs))
        for tensor in filter(self._is_other, given):
            self._others.setdefault(id(tensor), (tensor, version_of(tensor)))
        if any(id(x) in self._homes for x in given):
            args, kwargs = tree_map_only(Tensor, self.traced, (args, kwargs))
        result = function(*args, **kwargs or {})
        if self._is_other(result):
            self._others.setdefault(id(result), (result, None))
        return result

    def _is_other(self, value: Any) -> bool:
        return type(value) is Tensor and id(value) not in self._homes and not value.is_inference()
