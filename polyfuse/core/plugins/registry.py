"""Choosing the target for a device."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

import torch

from polyfuse.core.errors import BuildError, PolyfuseWarning, TargetError
from polyfuse.core.options import suggestion
from polyfuse.core.plugins import discovery, resets
from polyfuse.core.plugins.discovery import Plugin
from polyfuse.core.target.interface import Availability, Launcher, Status, Target

REFERENCE = "reference"
HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Selected:
    """A target made for one device, with the kernels that it has loaded in this process.

    `hangs` are the builds that have run out of time here, by key and time limit.
    """

    name: str
    target: Target
    status: Status
    hangs: dict[tuple[str, float], BuildError] = field(default_factory=dict, repr=False)

    @cached_property
    def launchers(self) -> MutableMapping[tuple[str | None, str], Launcher]:
        return WeakValueDictionary() if self.target.capabilities().unloads else {}


class Registry:
    """The targets of one process. A plugin is imported when it is first needed."""

    def __init__(self) -> None:
        self._plugins: dict[str, Plugin] = {}
        self._selected: dict[tuple[Plugin, torch.device], Selected] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def names(self) -> list[str]:
        return sorted({*discovery.installed(), *self._plugins, REFERENCE})

    def plugin(self, name: str) -> Plugin:
        """The plugin of that name, usable or not. It is an error if there is none."""
        with self._lock:
            if name not in self._plugins:
                self._plugins[name] = self._load(name)
            return self._plugins[name]

    @contextlib.contextmanager
    def supplied(self, name: str, target_class: type[Target]) -> Iterator[None]:
        """Act, for the duration, as if a plugin had registered this class under this name."""
        hidden = self._plugins.get(name)
        plugin = self._plugins[name] = Plugin.of(name, target_class)
        try:
            yield
        finally:
            with self._lock:
                del self._plugins[name]
                if hidden is not None:
                    self._plugins[name] = hidden
                self._selected = {k: v for k, v in self._selected.items() if k[0] is not plugin}

    def select(self, name: str | None, device: torch.device) -> Selected:
        """The target of that name, or else the default one, for tensors on `device`."""
        with self._lock:
            plugin = self.plugin(name) if name else self._default(device.type)
            if plugin is None:
                self._warn_once(
                    f"no plugin serves {device.type} tensors, so the slow 'reference' target "
                    f"runs them.{self._advice(device.type)}"
                )
                plugin = self.plugin(REFERENCE)
            if (plugin, device) not in self._selected:
                self._selected[plugin, device] = self._instantiate(plugin, device)
            selected = self._selected[plugin, device]
        resets.release_at_next_reset(selected.target)
        return selected

    def select_to_load(self, name: str | None, device: torch.device) -> Selected:
        """Like `select`, for kernels that are built already: the target may lack its compiler."""
        plugin = self.plugin(name) if name else self._default(device.type)
        if plugin and (cls := plugin.target_class) and cls.device_type == device.type:
            if (status := plugin.status()).availability is Availability.UNAVAILABLE:
                return Selected(plugin.name, cls(device), status)
        return self.select(name, device)

    def place(self, asked: str | torch.device, name: str | None) -> tuple[torch.device, str | None]:
        """Where the tensors go, and which target runs, when the user asks for a device.

        The device has the index that its tensors report.
        """
        try:
            device = torch.device(asked)
        except RuntimeError as error:
            hint = "; to pick a plugin by name, use target=" if asked in self.names() else ""
            raise TargetError(f"{asked!r} is not a torch device{hint} ({error})") from None
        if _is_present(device):
            return torch.empty(0, device=device).device, name
        plugin = self.plugin(name) if name else self._default(device.type)
        absent = f"torch finds no {device} device on this machine"
        if plugin is None:
            raise TargetError(f"{absent}, and no plugin emulates one.{self._advice(device.type)}")
        target_class, status = _usable(plugin)
        if target_class.device_type == device.type and status.availability is Availability.EMULATED:
            if target_class.emulates_unasked:
                return HOST, plugin.name
            absent += f"; to emulate one on CPU tensors, pass target={plugin.name!r} and no device"
        raise TargetError(absent)

    def renew_lock(self) -> None:
        """Make a new lock in a forked child, since another thread may have held the old one."""
        self._lock = threading.RLock()

    def _load(self, name: str) -> Plugin:
        if name == REFERENCE:
            from polyfuse.core.reference.target import ReferenceTarget

            return Plugin.of(name, ReferenceTarget)
        if name not in discovery.installed():
            raise discovery.not_installed(name, suggestion(name, self.names()))
        return discovery.load(name)

    def _default(self, device_type: str) -> Plugin | None:
        # A plugin that is named after another kind of device is not even imported.
        names = [n for n in self.names() if n == device_type or not _is_device_type(n)]
        found = [
            plugin
            for plugin in (self.plugin(name) for name in names if name != REFERENCE)
            if (cls := plugin.target_class) and cls.is_default and cls.device_type == device_type
        ]
        if len(found) > 1:
            able = [p for p in found if p.status().availability is not Availability.UNAVAILABLE]
            found = able or found[:1]
        if len(found) > 1:
            raise TargetError(
                f"{' and '.join(repr(plugin.name) for plugin in found)} each claim to be the "
                f"default target for {device_type}; choose one with target= or POLYFUSE_TARGET"
            )
        return found[0] if found else None

    def _advice(self, device_type: str) -> str:
        if device_type in self.names():
            problem = self.plugin(device_type).problem
            return f" The {device_type!r} plugin is {problem or 'not its default'}"
        if device_type in discovery.first_party():
            return f" To install its plugin:\n  {discovery.install_command(device_type)}"
        return ""

    def _instantiate(self, plugin: Plugin, device: torch.device) -> Selected:
        target_class, status = _usable(plugin)
        if plugin.name != REFERENCE and target_class.device_type != device.type:
            if device.type != HOST.type:
                raise TargetError(
                    f"the {plugin.name!r} target runs on {target_class.device_type} tensors, "
                    f"but these are on {device}"
                )
            if status.availability is Availability.NATIVE:
                status = Status(Availability.EMULATED, "the tensors are on the CPU")
        target = target_class(device)
        if status.availability is Availability.EMULATED:
            self._warn_once(
                f"the {plugin.name!r} target is emulated on the CPU, so its speed says nothing "
                f"of the real device's: {status.detail}"
            )
        return Selected(plugin.name, target, status)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, PolyfuseWarning, stacklevel=2)


def _usable(plugin: Plugin) -> tuple[type[Target], Status]:
    status = plugin.status()
    if plugin.target_class is None or status.availability is Availability.UNAVAILABLE:
        raise TargetError(f"the {plugin.name!r} target is unavailable: {status.detail}")
    return plugin.target_class, status


def _is_device_type(name: str) -> bool:
    return hasattr(getattr(torch, name, None), "device_count")


def _is_present(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    if module is None or not _is_device_type(device.type):
        return False
    return bool(module.is_available() and (device.index or 0) < module.device_count())


_REGISTRY = Registry()
os.register_at_fork(after_in_child=_REGISTRY.renew_lock)

names = _REGISTRY.names
plugin = _REGISTRY.plugin
supplied = _REGISTRY.supplied
select = _REGISTRY.select
select_to_load = _REGISTRY.select_to_load
place = _REGISTRY.place
