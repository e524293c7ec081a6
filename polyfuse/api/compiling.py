"""`polyfuse.compile`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, overload

import torch
from torch import nn

from polyfuse.api import compiled_module, devices
from polyfuse.api.settings import Settings
from polyfuse.core.capture.backend import Backend
from polyfuse.core.capture.dynamo import frames
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.export.loading import Exported
from polyfuse.core.inductor_options import translated

Function = Callable[..., Any]
Model = TypeVar("Model", bound=Function)


class Watcher(frames.Listener, Protocol):
    """An observer that is notified of everything compiled for one model."""

    def graph(self, compiled: CompiledProgram, kind: str) -> None: ...


@overload
def compile(model: Model, **keywords: Any) -> Model: ...


@overload
def compile(model: None = None, **keywords: Any) -> Callable[[Model], Model]: ...


def compile(
    model: Function | None = None,
    *,
    device: str | torch.device | None = None,
    target: str | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    **own: Any,
) -> Function:
    """A compiled version of a module or a function, or a decorator that makes one.

    A module's compiled version shares its parameters, attributes and hooks; the original stays
    eager. `device` moves the module and picks the target, which `target` picks by name. The other
    named keywords are as for `torch.compile`. docs/usage.md lists the other options.
    """
    named = {"device": device, "target": target, "dynamic": dynamic, "fullgraph": fullgraph}
    return watched_compile(None)(model, mode=mode, options=options, disable=disable, **named, **own)


def watched_compile(watcher: Watcher | None) -> Callable[..., Function]:
    """`compile`, which tells this watcher of all that it does."""

    def compile(model: Function | None = None, **keywords: Any) -> Function:
        is_disabled = keywords.pop("disable", False)
        options = translated(keywords.pop("mode", None), keywords.pop("options", None))
        given = {k: v for k, v in keywords.items() if v is not None or k not in options}
        settings = Settings.resolve(options | given)

        def decorate(model: Function) -> Function:
            return model if is_disabled else compile_with(model, settings, watcher)

        return decorate if model is None else decorate(model)

    return compile


def compile_with(model: Function, settings: Settings, watcher: Watcher | None = None) -> Function:
    model, _ = uncompiled(model)
    model = traceable(model)
    if not isinstance(model, nn.Module):
        if isinstance(model, type) or not callable(model):
            raise TypeError(f"Polyfuse compiles a module or a function, not {model!r}")
        return _compile_function(model, settings, watcher)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("Polyfuse cannot compile TorchScript; pass the original module")
    if isinstance(model, nn.modules.lazy.LazyModuleMixin) and model.has_uninitialized_params():
        raise ValueError("this lazy module has no parameters yet; call it once, then compile it")
    if settings.device is not None:
        model.to(settings.device)

    def compile_forward(forward: Function) -> Function:
        return _compile_function(uncompiled(forward)[0], settings, watcher)

    return compiled_module.wrap(model, compile_forward, compile_with, settings, watcher)


def traceable(model: Any) -> Any:
    """The model, or its module if it is a `torch.export` program."""
    if isinstance(model, Exported):
        raise TypeError("a program from polyfuse.load is compiled already; pass the model itself")
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def uncompiled(model: Function) -> tuple[Function, Settings | None]:
    """What was passed to `compile`, and its settings, if `model` is what `compile` returned."""
    if isinstance(model, types.MethodType):
        function, settings = uncompiled(model.__func__)
        return types.MethodType(function, model.__self__), settings
    recipe = getattr(model, "_polyfuse_recipe", None)
    # functools.wraps copies the recipe onto a function that wraps a compiled one.
    if recipe is None or not (isinstance(model, nn.Module) or recipe[0] == id(model)):
        return model, None
    return recipe[1][0], recipe[1][1]


def _compile_function(function: Function, settings: Settings, watcher: Watcher | None) -> Function:
    options = settings.options
    tracing = frames.Tracing(
        dynamic=settings.dynamic,
        fullgraph=settings.fullgraph,
        strict=options.strict,
        listener=watcher,
    )
    # Dynamo reuses no compiled code across backends, so with its own a watcher sees every compile.
    backend = Backend(options, settings.device, watcher.graph) if watcher else _shared(settings)
    check = functools.partial(devices.check_arguments, function, settings.device)
    compiled = frames.traced(function, backend, tracing, check)
    compiled._polyfuse_recipe = id(compiled), (function, settings)  # type: ignore[attr-defined]
    return compiled


@functools.cache
def _shared(settings: Settings) -> Function:
    """One backend for equal settings, so that identical modules are traced once.

    Backends compare by identity, or Dynamo would reuse code made without `dynamic` or `fullgraph`.
    """
    backend = Backend(settings.options, settings.device)

    def polyfuse(*arguments: Any) -> Function:
        return backend(*arguments)

    return polyfuse
