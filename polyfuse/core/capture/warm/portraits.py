"""Text that is equal in two processes only if two objects are alike in all that a trace can use.

Dynamo guards a class or a function by its address, which says nothing to another process. A
portrait has the code instead, and the constants that sit beside it.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import hashlib
import logging
import os
import re
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_ATOMS = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis), torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
# Python and Dynamo write these to a class as they go.
_CLASS_NOTES = {"__doc__", "__slotnames__", "___needs_mutation_patch"}
_HEAP_TYPE = 1 << 9
_DEPTH = 8


class Unportable(Exception):
    """Something cannot be told apart from what another process may have in its place."""


def is_stock(code: types.CodeType) -> bool:
    """Whether the code comes with torch or Python, so that their versions vouch for it."""
    path = code.co_filename
    in_python = path.startswith(_PYTHON) and "-packages" not in path[len(_PYTHON) :]
    return in_python or path.startswith((_TORCH, "<frozen "))


def literal(value: Any) -> str:
    """The text of plain data."""
    return _data(value, _refuse)


def _refuse(value: Any) -> str:
    raise Unportable(f"it depends on a particular {type(value).__qualname__} object")


def _data(value: Any, other: Any) -> str:
    kind = type(value)
    if kind in _ATOMS:
        return repr(value)
    if kind is slice:
        return f"slice{_data((value.start, value.stop, value.step), other)}"
    if kind in (tuple, list):
        return f"{kind.__name__}({', '.join([_data(item, other) for item in value])})"
    if kind in (set, frozenset):
        return f"{kind.__name__}({', '.join(sorted([_data(item, other) for item in value]))})"
    if kind is dict:
        return f"dict({_data(list(value.items()), other)})"
    return str(other(value))


def _name(item: Any) -> str:
    return f"{getattr(item, '__module__', None)}.{getattr(item, '__qualname__', None)}"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:32]


class Portraits:
    """It remembers what it has drawn, so it is good for one moment. `codes` are those it saw."""

    def __init__(self) -> None:
        self.codes: set[types.CodeType] = set()
        self._open: set[int] = set()
        self._drawn: dict[int, tuple[Any, str]] = {}

    def exact(self, value: Any) -> str:
        """Of data, code, classes, modules and plain objects. Anything else is `Unportable`."""
        return _data(value, self._exact)

    def loose(self, value: Any, depth: int = _DEPTH) -> str:
        """Of anything. Other objects are shown by the names of their classes."""
        if type(value) in (tuple, list, set, frozenset, dict):
            if depth == 0:  # It may hold itself.
                return type(value).__name__
            items = map(list, value.items()) if isinstance(value, dict) else value
            parts = [self.loose(item, depth - 1) for item in items]
            unordered = isinstance(value, (set, frozenset))
            return _digest([type(value).__name__, *(sorted(parts) if unordered else parts)])
        if type(value) in _ATOMS:
            return repr(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, (staticmethod, classmethod, types.MethodType)):
            return f"{type(value).__name__} {self.loose(value.__func__, depth)}"
        if isinstance(value, property):
            return self.loose(("property", value.fget, value.fset, value.fdel), depth)
        if isinstance(value, (functools.partial, functools.partialmethod)):
            return self.loose((value.func, value.args, value.keywords), depth)
        if isinstance(value, functools.cached_property):
            return f"cached {self.loose(value.func, depth)}"
        if isinstance(value, functools._lru_cache_wrapper):
            return f"cached {self.loose(value.__wrapped__, depth)}"
        if isinstance(value, enum.Enum):
            return f"{_name(type(value))}.{value._name_} {self.loose(value._value_, depth)}"
        if isinstance(value, types.ModuleType):
            return f"module {value.__name__}"
        return _name(value if isinstance(value, (type, *NATIVE)) else type(value))

    def _exact(self, value: Any) -> str:
        if isinstance(value, type):
            return self.of_class(value)
        if isinstance(value, types.CodeType):
            return self.code(value)
        if isinstance(value, enum.Enum):
            return f"{self.of_class(type(value))} {self.loose(value)}"
        if isinstance(value, types.MethodType):
            return f"{self.loose(value)} of {self._exact(value.__self__)}"
        if isinstance(value, types.BuiltinFunctionType) and value.__module__ is None:
            return f"{_name(value)} of {self.exact(value.__self__)}"  # a bound method
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            return f"operator {value}"
        if isinstance(value, torch._ops.HigherOrderOperator):
            return f"operator {value.name()}"
        if isinstance(value, (types.FunctionType, types.ModuleType, *NATIVE)):
            return self.loose(value)
        if isinstance(value, (property, staticmethod, classmethod, functools._lru_cache_wrapper)):
            return self.loose(value)
        if isinstance(value, re.Pattern):
            return f"pattern {value.pattern!r} {value.flags}"
        if isinstance(value, logging.Logger):
            return f"logger {value.name}"
        return self._instance(value)

    def _instance(self, value: Any) -> str:
        """An object whose attributes are all there is to it, and are exact in their turn."""
        if type(value) is collections.OrderedDict:
            return self.exact(list(value.items()))
        *classes, _ = type(value).__mro__
        plain = all(c.__flags__ & _HEAP_TYPE and not vars(c).get("__slots__") for c in classes)
        is_made_plainly = not any("__new__" in vars(c) for c in classes)
        if not (plain and is_made_plainly and hasattr(value, "__dict__")):
            _refuse(value)
        if id(value) in self._open or len(self._open) == _DEPTH:
            _refuse(value)
        self._open.add(id(value))
        try:
            return _digest([self.of_class(type(value)), self.exact(vars(value))])
        finally:
            self._open.remove(id(value))

    def of_class(self, cls: type) -> str:
        if id(cls) not in self._drawn:
            parts = [_name(cls), _name(type(cls)), *map(self.of_class, cls.__bases__)]
            if cls.__flags__ & _HEAP_TYPE:
                members = sorted(item for item in vars(cls).items() if item[0] not in _CLASS_NOTES)
                parts += [f"{name} {self.loose(x)}" for name, x in members if not _is_empty(x)]
            self._drawn[id(cls)] = cls, f"{cls.__name__} {_digest(parts)}"
        return self._drawn[id(cls)][1]

    def _function(self, function: types.FunctionType) -> str:
        if id(function) not in self._drawn:
            name = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
            self._drawn[id(function)] = function, name  # in case it reaches itself
            stock = is_stock(function.__code__)
            if not stock and getattr(function, "_dynamo_marked_constant", False):
                raise Unportable(f"the result of {name} is assumed to be constant")
            # A stock function may be a decorator's wrapper around the user's.
            cells = [cell_contents(cell) for cell in function.__closure__ or ()]
            cells = [x for x in cells if not stock or callable(x) or type(x) in _ATOMS]
            parts = [str(function.__code__.co_firstlineno), self.loose(cells)]
            if not stock:
                defaults = function.__defaults__, function.__kwdefaults__, function.__annotations__
                parts += [self.body(function.__code__, function.__globals__), self.loose(defaults)]
                parts += sorted(vars(function))
            self._drawn[id(function)] = function, f"{name} {_digest(parts)}"
        return self._drawn[id(function)][1]

    def body(self, code: types.CodeType, scope: Mapping[str, Any]) -> str:
        """Code in its globals. Dynamo takes it for granted that no new global hides a builtin."""
        hidden = {name for name in names_in(code) if name in scope and name in vars(builtins)}
        return f"{scope.get('__name__')} {self.code(code)} {sorted(hidden)}"

    def code(self, code: types.CodeType) -> str:
        """Its place is part of it, because errors name the user's lines."""
        if id(code) not in self._drawn:
            names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
            counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
            place = os.path.basename(code.co_filename), code.co_firstlineno, code.co_linetable
            body = code.co_code, code.co_exceptiontable, code.co_flags, code.co_qualname
            text = _digest([repr((names, counts, place, body)), self.exact(code.co_consts)])
            self._drawn[id(code)] = code, text
            self.codes.add(code)
        return self._drawn[id(code)][1]


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _is_empty(member: Any) -> bool:
    """Asking a class for its annotations leaves an empty dict in it."""
    return type(member) is dict and not member


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
