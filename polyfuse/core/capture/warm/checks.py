"""Dynamo's guards, restated so that another process can check them.

Each guard names a value by a Python expression. A check keeps that expression and a fact about the
value, which says at least as much as the guard. A guard of a kind not listed here is `Unportable`.
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import AttrSource, NNModuleSource
from torch._guards import ChainedSource, Guard
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from polyfuse.core.capture.overlap import source_name
from polyfuse.core.capture.warm.portraits import Portraits, Unportable, is_stock, literal
from polyfuse.core.runtime.cache import key_of

Question = tuple[str, str, Any]  # an expression, the name of a fact, and that fact's argument

_FACTS = {
    "class": "TYPE_MATCH NOT_NONE_MATCH",
    "value": """ID_MATCH FUNCTION_MATCH CLASS_MATCH MODULE_MATCH CLOSURE_MATCH BUILTIN_MATCH
        CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH""",
    "length": "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT",
    "keys": "DICT_KEYS_MATCH MAPPING_KEYS_CHECK",
    "has_attribute": "HASATTR",
    "has_own_attribute": "NOT_PRESENT_IN_GENERIC_DICT",
    "has_key": "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS",
    "tensor": "TENSOR_MATCH",
}
_FACT_OF = {kind: fact for fact, kinds in _FACTS.items() for kind in kinds.split()}
# These are about the process, which the key covers, or carry all that they compare with.
_NEED_NO_FACT = """
    GRAD_MODE DETERMINISTIC_ALGORITHMS GLOBAL_STATE TORCH_FUNCTION_STATE DEFAULT_DEVICE DUAL_LEVEL
    FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS DUPLICATE_INPUT _add_guard
""".split()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def shape_scope() -> dict[str, Any]:
    """The names that guards' expressions use."""
    return {**SYMPY_INTERP, **_get_closure_vars()}


def words_in(codes: Iterable[types.CodeType]) -> list[str]:
    """The strings in the user's code that could name an attribute."""
    constants = [constant for code in codes if not is_stock(code) for constant in code.co_consts]
    return sorted({x for x in pytree.tree_leaves(constants) if type(x) is str and x.isidentifier()})


def kind_of(guard: Guard) -> str:
    return str(getattr(guard.create_fn, "func", guard.create_fn).__name__)


def questions(
    guards: Iterable[Guard], ordered: Iterable[Any], layouts: Mapping[Any, Any]
) -> list[Question]:
    """What to ask. A value comes after those that lead to it, so it is read only if they fit."""
    found: dict[tuple[str, str, str], Question] = {}
    for question in _questions(guards, ordered, layouts):
        found.setdefault((*question[:2], repr(question[2])), question)
    return list(found.values())


def _questions(
    guards: Iterable[Guard], ordered: Iterable[Any], layouts: Mapping[Any, Any]
) -> Iterator[Question]:
    for guard in guards:
        kind, source = kind_of(guard), guard.originating_source
        if kind == "SHAPE_ENV":
            continue
        if kind not in _FACT_OF and kind not in _NEED_NO_FACT:
            raise Unportable(f"{guard.name} has a guard of the kind {kind}")
        if kind == "HASATTR" and not hasattr(guard.create_fn, "keywords"):
            # Torch 2.11 puts this guard on the attribute, which may not be there.
            attribute = source.base if isinstance(source, NNModuleSource) else source
            if not isinstance(attribute, AttrSource):
                raise Unportable(f"{guard.name} is no attribute")
            yield from ((name, "class", None) for name in _path(attribute.base))
            yield source_name(attribute.base), "has_attribute", attribute.member
            continue
        if guard.name:
            yield from ((name, "class", None) for name in _path(source))
        if (fact := _FACT_OF.get(kind)) == "tensor":
            layout = layouts[source]
            yield (
                guard.name,
                fact,
                [[type(n) is int for n in layout[x]] for x in ("size", "stride")],
            )
        elif fact is not None and fact.startswith("has_"):
            given = guard.create_fn.keywords  # type: ignore[attr-defined]
            key = given.get("attr", given.get("key"))
            if isinstance(key, type) and _class_named(key.__module__, key.__qualname__) is key:
                key = [key.__module__, key.__qualname__]
            elif type(key) not in (str, int):
                raise Unportable(f"{guard.name} is searched for a {type(key).__name__}")
            yield guard.name, fact, key
        elif fact is not None:
            yield guard.name, fact, None
    for source in ordered:
        yield _path(source)[-1], "keys", None
    for guard in guards:
        if kind_of(guard) == "SHAPE_ENV":
            yield from ((condition, "truth", None) for condition in guard.code_list or ())


def _class_named(module: str, name: str) -> Any:
    if "<locals>" in name:
        raise Unportable(f"the class {name} was made by a function")
    return operator.attrgetter(name)(sys.modules[module])


def _is_mark(name: str) -> bool:
    """Such as from `mark_dynamic`. Dynamo itself notes which tensors are a module's."""
    return name.startswith("_dynamo") and name != "_dynamo_static_input_type"


def _public(keys: Iterable[Any]) -> str:
    """Dynamo leaves no guard for a lookup that fails and is caught. Private names come and go."""
    return key_of(sorted(repr(k) for k in keys if type(k) in (str, int) and str(k)[:1] != "_"))


def _path(source: Any) -> list[str]:
    return [*(_path(source.base) if isinstance(source, ChainedSource) else ()), source_name(source)]


class Witness:
    """Answers questions about one frame, before it has run."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        global_variables: Mapping[str, Any],
        words: Sequence[str],
    ) -> None:
        """`words` are the attributes that the code might look for in a module."""
        self._words = words
        self._memories: dict[int, int] = {}
        self._objects: dict[int, int] = {}
        self.portraits = Portraits()
        scope = {**shape_scope(), "L": variables, "G": global_variables}
        self._value: Callable[[str], Any] = functools.cache(lambda text: eval(text, scope))

    def answer(self, expression: str, fact: str, argument: Any) -> Any:
        try:
            return getattr(self, f"_{fact}_of")(self._value(expression), argument)
        except Unportable as error:
            raise Unportable(f"{error} ({expression})") from None

    def _class_of(self, value: Any, _: None) -> str:
        """With what Dynamo takes for granted of a value once it has guarded its class."""
        if isinstance(value, types.ModuleType):
            return f"{value.__name__} {self._members(value)}"
        if value is importlib.util.find_spec or value is importlib.metadata.version:
            raise Unportable("it asks which packages are installed")
        if value is os.getenv:  # Dynamo guards no global of the standard library.
            raise Unportable("it calls os.getenv, where os.environ.get could be checked")
        if isinstance(value, (type, types.FunctionType)):
            return self.portraits.exact(value)
        if isinstance(value, (types.MethodType, property, staticmethod, classmethod)):
            return self.portraits.loose(value)
        text = self.portraits.of_class(type(value))
        if type(value).__dictoffset__ or isinstance(value, (list, dict, set)):
            # Dynamo guards that two objects are one, but not that they are two.
            text += f" {self._objects.setdefault(id(value), len(self._objects))}"
        if isinstance(value, dict):
            text += _public(dict.keys(value))
        if not type(value).__dictoffset__:
            return text
        state = object.__getattribute__(value, "__dict__")
        # An attribute of the object's own would hide one of its class.
        names = [name for name in state if hasattr(type(value), name)]
        text += _public(state)
        if isinstance(value, torch.nn.Module):
            return f"{text} {names} {state['training']} {[len(state[name]) for name in _HOOKS]}"
        return f"{text} {names}"

    def _members(self, module: types.ModuleType) -> list[str]:
        """Dynamo does not guard that a module lacks an attribute."""
        members, home = vars(module), module.__name__.partition(".")[0]
        names = {word for word in self._words if word in members}
        if home not in ("torch", "__main__", *sys.stdlib_module_names):
            # Its settings may be looked up by a computed name. The rest comes with imports.
            names |= {
                name
                for name, member in members.items()
                if not (name[:1] == "_" or callable(member) or isinstance(member, types.ModuleType))
            }
        return sorted(names)

    def _value_of(self, value: Any, _: None) -> str:
        return self.portraits.exact(value)

    def _truth_of(self, value: Any, _: None) -> bool:
        return bool(value)

    def _length_of(self, value: Any, _: None) -> int:
        return len(value)

    def _keys_of(self, value: Any, _: None) -> str:
        return self.portraits.exact(list(dict.keys(value) if isinstance(value, dict) else value))

    def _has_attribute_of(self, value: Any, name: str) -> bool:
        return hasattr(value, name)

    def _has_own_attribute_of(self, value: Any, name: str) -> bool:
        return name in vars(value)

    def _has_key_of(self, value: Any, key: str | int | list[str]) -> bool:
        item = _class_named(*key) if isinstance(key, list) else key
        return item in (dict.keys(value) if isinstance(value, dict) else value)

    def _tensor_of(self, tensor: torch.Tensor, fixed: list[list[bool]]) -> str:
        layout = [
            [n if is_fixed else None for n, is_fixed in zip(numbers, flags, strict=True)]
            for numbers, flags in zip((tensor.shape, tensor.stride()), fixed, strict=True)
        ]
        marks = {name: mark for name, mark in vars(tensor).items() if _is_mark(name)}
        kind = tensor.dtype, tensor.device, torch._C._dispatch_keys(tensor).raw_repr()
        # The offset is no part of Dynamo's guard, but `as_strided` has it traced in.
        flags = tensor.requires_grad, tensor.is_leaf, all(fixed[0]) and tensor.storage_offset()
        memory = self._memories.setdefault(tensor.untyped_storage()._cdata, len(self._memories))
        return f"{kind} {flags} {layout} {memory} {marks and literal(marks)}"
