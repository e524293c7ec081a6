"""Building the kernels of many programs together, which costs far less than one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from polyfuse.core.build.builds import build_all
from polyfuse.core.errors import BuildError
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.target.interface import Launcher, Source, Target, Workshop

Attempt = Callable[[], object]


class _NotBuilt(Exception):
    pass


@dataclass
class _Waiting:
    source: Source
    built: Launcher | BuildError | None = None


class PostponedBuilds:
    """Wraps a target, and postpones its builds until a kernel is first launched.

    All else is the target's own, so the same sources are built and run as without it.
    """

    def __init__(self, selected: registry.Selected, options: Options) -> None:
        self.name = f"{selected.name} (builds postponed)"
        self._selected, self._options = selected, options
        self._waiting: list[_Waiting] = []
        self._prebuilding = False
        self._stand_in = self._subclass(selected.target)

    @contextlib.contextmanager
    def supplied(self) -> Iterator[None]:
        """Register this wrapper as the target `name`, for the duration."""
        with registry.supplied(self.name, self._stand_in):
            yield

    def prebuild(self, attempts: Iterable[Attempt]) -> None:
        """Run each attempt up to its first unbuilt kernel, build those kernels, and repeat.

        Errors are ignored here, because they recur in the real run.
        """
        while attempts := [attempt for attempt in attempts if self._needs_a_build(attempt)]:
            kernels, self._waiting = self._waiting, []
            with contextlib.suppress(Exception):
                self._build(kernels)
            if not any(kernel.built for kernel in kernels):
                return

    def _needs_a_build(self, attempt: Attempt) -> bool:
        self._prebuilding = True
        try:
            attempt()
        except Exception as error:
            return isinstance(error, _NotBuilt)
        finally:
            self._prebuilding = False
        return False

    def _build(self, kernels: Sequence[_Waiting]) -> None:
        outcomes = build_all(self._selected, [kernel.source for kernel in kernels], self._options)
        for kernel, outcome in zip(kernels, outcomes, strict=True):
            kernel.built = outcome

    def _launcher(self, source: Source) -> Launcher:
        kernel = _Waiting(source)
        if self._prebuilding:
            self._waiting.append(kernel)

        def launch(*arguments: Any) -> object:
            if kernel.built is None:
                if self._prebuilding:
                    raise _NotBuilt
                self._build([kernel])
            if not callable(kernel.built):
                raise BuildError(f"{source.name} failed to build: {kernel.built}")
            return kernel.built(*arguments)

        return launch

    def _subclass(self, target: Target) -> type[Target]:
        def share_state(stand_in: Target, device: torch.device) -> None:
            stand_in.__dict__ = target.__dict__

        def build(_: Target, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
            return [b""] * len(sources)

        def load(_: Target, source: Source, artifact: Path) -> Launcher:
            return self._launcher(source)

        members = {"__init__": share_state, "build": build, "load": load, "is_default": False}
        return type("Postponing", (type(target),), members)
