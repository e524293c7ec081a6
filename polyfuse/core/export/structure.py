"""Nested containers of tensors (pytrees), as JSON data that needs none of the user's classes.

A node is ["tensor", number], ["value", literal], or a kind of container and its (key, node) pairs.
Then may come the names of a tuple's fields, or those of a dataclass that it has no item for.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

Node = list[Any]
_LITERALS = (type(None), bool, int, float, str)
_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
KEEPING_A_CACHE = (
    "To keep one inside the program, use the static cache: wrap the model in "
    "transformers.integrations.executorch.TorchExportableModuleWithStaticCache"
)


class Fields(dict[str, Any]):
    """Stands for a dataclass or the like: read by key, attribute or position.

    As in a `transformers` output, the `absent` fields are no keys, and None as attributes.
    """

    def __init__(self, fields: Mapping[str, Any], absent: Sequence[str] = ()) -> None:
        super().__init__(fields)
        vars(self).update(dict.fromkeys(absent))

    def __getattribute__(self, name: str) -> Any:
        """A field comes before a dict's method of its name, such as `values`."""
        return self[name] if name in self else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no field {name!r}, only {', '.join(self)}")

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else Fields.to_tuple(self)[key]

    def __reduce__(self) -> Any:
        return Fields, (dict(dict.items(self)), list(vars(self)))

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(super().values())


def is_cache(value: Any) -> bool:
    """Whether it is one of the KV caches of `transformers`, or a layer of one."""
    return any(cls.__module__ == "transformers.cache_utils" for cls in type(value).__mro__)


def _parts(value: Any) -> tuple[str, dict[Any, Any]] | None:
    if isinstance(value, Mapping):
        return ("fields" if dataclasses.is_dataclass(value) else "dict"), dict(value)
    if dataclasses.is_dataclass(value):
        return "fields", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple"), dict(enumerate(value))
    return None


def describe(name: str, value: Any, leaves: dict[str, Any]) -> Node:
    """The node for `value`. Its tensors are added to `leaves`, under the paths that reach them."""
    if isinstance(value, _COMPUTED):
        leaves[name] = value
        return ["tensor", len(leaves) - 1]
    if type(value) in _LITERALS:
        return ["value", value]
    if is_cache(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but an exported program takes and gives only "
            f"tensors. To do without a cache, pass use_cache=False. {KEEPING_A_CACHE}"
        )
    found = _parts(value)
    if found is None or not all(type(key) in _LITERALS for key in found[1]):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but an exported program takes and gives only "
            "tensors, numbers, strings and None, and tuples, lists, dicts and dataclasses of them"
        )
    kind, parts = found
    pairs = [[key, describe(_path(name, kind, key), part, leaves)] for key, part in parts.items()]
    if kind == "fields":
        return [kind, pairs, [f.name for f in dataclasses.fields(value) if f.name not in parts]]
    fields = getattr(value, "_fields", None) or getattr(type(value), "__match_args__", None)
    return [kind, pairs, list(fields)] if kind == "tuple" and fields else [kind, pairs]


def _path(name: str, kind: str, key: Any) -> str:
    return f"{name}.{key}" if kind == "fields" else f"{name}[{key!r}]"


def paths(name: str, node: Node) -> list[str]:
    """The paths that reach a node's tensors, in their order."""
    kind, content, *_ = node
    if kind in ("tensor", "value"):
        return [name] if kind == "tensor" else []
    return [path for key, part in content for path in paths(_path(name, kind, key), part)]


def refill(value: Any, leaves: Any) -> Any:
    """A copy of a pytree in its own classes, with the next of `leaves` for each tensor."""
    if isinstance(value, torch.Tensor):
        return next(leaves)
    if (found := _parts(value)) is None:
        return value
    parts = {key: refill(part, leaves) for key, part in found[1].items()}
    if found[0] == "fields":
        return dataclasses.replace(value, **parts)
    if found[0] == "dict":
        return type(value)(parts) if type(value).__init__ is dict.__init__ else parts
    return getattr(value, "_make", type(value))(parts.values())


def build(node: Node, leaves: Sequence[Any]) -> Any:
    kind, content, *fields = node
    if kind in ("tensor", "value"):
        return leaves[content] if kind == "tensor" else content
    parts = {key: build(part, leaves) for key, part in content}
    if kind == "fields":
        return Fields(parts, *fields)
    if fields:
        return _named_tuple(tuple(fields[0]))(*parts.values())
    if kind in ("tuple", "list"):
        return tuple(parts.values()) if kind == "tuple" else list(parts.values())
    return parts


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def match(name: str, node: Node, value: Any, leaves: list[Any]) -> None:
    """Put the tensors of `value` in their places among `leaves`, if it has the node's form."""
    kind, content, *_ = node
    if kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"the argument {name} must be a tensor, not {type(value).__name__}")
        leaves[content] = value
    elif kind == "value":
        if type(value) is not type(content) or repr(value) != repr(content):
            given = repr(value) if type(value) in _LITERALS else f"a {type(value).__name__}"
            raise ValueError(
                f"the argument {name} was fixed at {content!r} by the export, but is {given}"
            )
    else:
        keys, (_, parts) = [key for key, _ in content], _parts(value) or ("", None)
        # A model may walk a dict, so the order of its keys counts.
        if parts is None or list(parts) != keys:
            is_sequence = kind in ("tuple", "list")
            wanted = (
                f"a {kind} of {len(keys)} items" if is_sequence else f"a dict of {keys}, in order"
            )
            raise TypeError(f"the argument {name} must be {wanted}")
        for key, part in content:
            match(_path(name, kind, key), part, parts[key], leaves)
