"""A compiled module: it shares the original module's state, and differs only in `forward`.

Its class derives from the module's and its `__dict__` is the module's own. So the two have
one set of parameters, attributes, hooks and `state_dict` keys, and a method such as `generate`
that calls `self(...)` gets the compiled `forward`.
"""

from __future__ import annotations

import abc
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from polyfuse.api import wrappers
from polyfuse.core.torch_internals.modules import share_sharding_state

Function = Callable[..., Any]
Members = Callable[[Any], dict[str, Any]]  # more of them for the class that derives from this one

_classes: weakref.WeakValueDictionary[Any, type[nn.Module]] = weakref.WeakValueDictionary()


def wrap(
    module: nn.Module, compile_forward: Function, remake: Function, *arguments: Any
) -> nn.Module:
    """`remake(module, *arguments)` must make the same compiled module, for copies and pickles."""

    def make(module: nn.Module, members: Members | None = None, **slots: Any) -> nn.Module:
        base = type(module)
        if (derived := _classes.get(key := (id(base), members))) is None:
            derived = _classes[key] = _derive(base, members(base) if members else {})
        result = object.__new__(derived)
        object.__setattr__(result, "__dict__", module.__dict__)
        object.__setattr__(result, "_polyfuse_recipe", (remake, (module, *arguments)))
        for name, value in {"is_child": False, **slots}.items():
            object.__setattr__(result, f"_polyfuse_{name}", value)
        share_sharding_state(module, result)
        return result

    def inside(module: nn.Module, forward: _CompiledForward | None = None) -> nn.Module:
        forward = forward or _CompiledForward(module, compile_forward)
        if (name := wrappers.wrapped_child(module)) is None:
            return make(module, forward=forward)
        return make(
            module, wrappers.inner_members, forward=forward, link=wrappers.Child(name, inside)
        )

    forward = _CompiledForward(module, compile_forward)
    inner = inside(module, forward)
    if wrappers.wrapped_child(module) is None:
        return inner
    return make(module, wrappers.outer_members, forward=forward, link=inner)


class _CompiledForward:
    """Calling it gives the compiled form of whatever the module's `forward` is by then."""

    def __init__(self, module: nn.Module, compile_forward: Function) -> None:
        self._module, self._compile = module, compile_forward
        self._known: tuple[Function, Function] = module.forward, compile_forward(module.forward)
        self.assigned: Function | None = None  # to the compiled module, and not to the original

    def __call__(self) -> Function:
        if self.assigned is not None:
            return self.assigned
        if torch.compiler.is_compiling():  # It is part of a larger model, which is being traced.
            return self._module.forward
        if (forward := self._module.forward) != self._known[0]:
            self._known = forward, self._compile(forward)
        return self._known[1]


class _Forward:
    """The descriptor for `forward`. Unlike a method, it overrides one in the shared `__dict__`."""

    def __init__(self, base: type[nn.Module]) -> None:
        self._base = base

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._base.forward if instance is None else instance._polyfuse_forward()

    def __set__(self, instance: Any, forward: Function) -> None:
        if instance._polyfuse_is_child:
            vars(instance)["forward"] = forward
        else:
            instance._polyfuse_forward.assigned = forward


class _SkipSubclassHooks:
    """As the first base class, it stops the other bases' `__init_subclass__` from running."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _derive(base: type[nn.Module], others: dict[str, Any]) -> type[nn.Module]:
    members = {
        **others,
        "__slots__": tuple(f"_polyfuse_{x}" for x in ("forward", "recipe", "link", "is_child")),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # `type(self)(...)`, as in slicing a Sequential, makes an ordinary module.
        "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": lambda self, protocol: self._polyfuse_recipe,
        "__deepcopy__": _deepcopy,
        "forward": _Forward(base),
    }
    if hasattr(base, "get_compiled_call"):
        # On a GPU, transformers' `generate` would hand the model to another compiler with this.
        members["get_compiled_call"] = lambda self, *_, **__: self.__call__
    # The user's metaclass may keep a registry too, so only the standard ones run.
    maker: Any = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    derived: type[nn.Module] = maker.__new__(
        type(base), base.__name__, (_SkipSubclassHooks, base), members
    )
    return derived


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    remake, (module, *arguments) = self._polyfuse_recipe
    return remake(copy.deepcopy(module, memo), *arguments)
