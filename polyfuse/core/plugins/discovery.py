"""Finding the installed targets, and saying how to install the others."""

from __future__ import annotations

import difflib
import inspect
import json
import shlex
import traceback
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from stevedore.named import NamedExtensionManager

from polyfuse.core.errors import TargetError
from polyfuse.core.target.interface import (
    OLDEST_SDK_VERSION,
    SDK_VERSION,
    Availability,
    Status,
    Target,
)

GROUP = "polyfuse.targets"


@dataclass(frozen=True)
class Plugin:
    """A target's class, or else the `problem` that keeps it from being used."""

    name: str
    target_class: type[Target] | None
    problem: str = ""

    @staticmethod
    def of(name: str, candidate: object) -> Plugin:
        if not (isinstance(candidate, type) and issubclass(candidate, Target)):
            return Plugin(name, None, f"broken: {candidate!r} is not a polyfuse.sdk.Target class")
        problem = _problem(candidate)
        return Plugin(name, None if problem else candidate, problem)

    def status(self) -> Status:
        if self.target_class is None:
            return Status(Availability.UNAVAILABLE, self.problem)
        try:
            status: object = self.target_class.status()
        except (Exception, SystemExit) as error:
            return Status(Availability.UNAVAILABLE, f"broken: status() raised {error!r}")
        if not isinstance(status, Status):
            return Status(Availability.UNAVAILABLE, f"broken: status() gave {status!r}")
        return status


def installed() -> list[str]:
    """The names of the installed plugins. None of them is imported."""
    return sorted({point.name for point in _entry_points()})


def load(name: str) -> Plugin:
    """Import one installed plugin. Whatever goes wrong in it becomes its `problem`."""
    claims = sorted({point.value for point in _entry_points() if point.name == name})
    if len(claims) > 1:
        return Plugin(name, None, f"ambiguous: {' and '.join(claims)} both have this name")
    try:
        manager: NamedExtensionManager[object] = NamedExtensionManager(
            GROUP, [name], on_load_failure_callback=_raise_again
        )
        return Plugin.of(name, manager[name].plugin)
    except (Exception, SystemExit) as error:
        return Plugin(name, None, f"broken: importing it raised {import_failure(error)}")


def import_failure(error: BaseException) -> str:
    """The error, and the innermost line of the imported modules that led to it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def first_party() -> list[str]:
    """The plugins that are kept in Polyfuse's own repository."""
    return resources.files("polyfuse").joinpath("plugins.txt").read_text().split()


def pip_command(*requirements: str) -> str:
    """A command that installs these and keeps this very torch, which pip might otherwise replace.

    The version is pip's own, since `torch.__version__` may have a local part that pip's lacks.
    """
    try:
        pins = [f"torch=={metadata.version('torch')}"]
    except metadata.PackageNotFoundError:  # as in a source tree
        pins = []
    return shlex.join(["pip", "install", *requirements, *pins])


def install_command(name: str) -> str:
    """How to get a first-party plugin from wherever the core itself came from."""
    try:
        origin = json.loads(metadata.distribution("polyfuse").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}#subdirectory=plugins/{name}"
        return pip_command(url)
    if "dir_info" in origin:
        folder = Path(url2pathname(urlparse(origin["url"]).path), "plugins", name)
        if folder.is_dir():
            return pip_command(str(folder))
    return pip_command(f"./plugins/{name}") + "  # in a clone of Polyfuse"


def not_installed(name: str, hint: str) -> TargetError:
    """The error for a target that was asked for. `hint` ends the message for an unknown name."""
    if name in first_party():
        command = install_command(name)
        return TargetError(f"the {name!r} target is not installed. To install it:\n  {command}")
    groups = [point.group for point in metadata.entry_points(name=name)]
    if misspelt := difflib.get_close_matches(GROUP, groups, n=1):
        hint = f"; its entry point is in the group {misspelt[0]!r}, and belongs in {GROUP!r}"
    return TargetError(f"no target named {name!r} is installed{hint}")


def _entry_points() -> list[metadata.EntryPoint]:
    return list(NamedExtensionManager(GROUP, []).list_entry_points())


def _raise_again(manager: object, point: object, error: BaseException) -> None:
    raise error


def _problem(target: type[Target]) -> str:
    version = getattr(target, "sdk_version", None)
    if not isinstance(version, int):
        return "broken: it does not set sdk_version"
    if version < OLDEST_SDK_VERSION:
        return (
            f"too old: written for SDK {version}, and this Polyfuse needs at least "
            f"{OLDEST_SDK_VERSION}; upgrade the plugin"
        )
    if version > SDK_VERSION:
        return (
            f"too new: written for SDK {version}, and this Polyfuse has {SDK_VERSION}; "
            "upgrade Polyfuse"
        )
    if not isinstance(getattr(target, "device_type", None), str):
        return "broken: it does not set device_type"
    if inspect.isabstract(target):
        return f"broken: it does not define {', '.join(sorted(target.__abstractmethods__))}"
    return ""
