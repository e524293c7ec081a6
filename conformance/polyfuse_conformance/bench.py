"""The target under test, and what a case is."""

from __future__ import annotations

import contextlib
import pkgutil
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata

import torch

from polyfuse.core.errors import TargetError
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.options import Options
from polyfuse.core.plugins import discovery, registry
from polyfuse.core.runtime import serialised
from polyfuse.core.target.interface import Availability, Source
from polyfuse_conformance.postponed import Attempt, PostponedBuilds
from polyfuse_conformance.records import Outcome, Settings

REQUIRED_DTYPES = frozenset({DType.F32, DType.I32, DType.I64, DType.BOOL})


class Wrong(Exception):
    """The target gave a wrong result."""


class Unsupported(Exception):
    """The case needs something that the target may disclaim, and does."""


class Untestable(Exception):
    """torch gives no answer to compare with."""


def one_line(error: Exception) -> str:
    """An error in brief. Dynamo wraps the one that a backend raised."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:400]}"


@dataclass(frozen=True)
class Case:
    """One conformance test. `run` raises if it fails.

    So that many cases can be built together, one may give the `sources` that it will build, or
    `attempts` that compile its programs with the bench's postponed builds.
    """

    name: str
    run: Callable[[Bench], Outcome | None]
    quick: bool = False
    sources: Callable[[Bench], list[Source]] | None = None
    attempts: Callable[[Bench], list[Attempt]] | None = None


class Bench:
    """The target under test, on its device."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = _device(settings)
        self.selected = registry.select(settings.target, self.device)
        self.target = self.selected.target
        self.capabilities = self.target.capabilities()
        # The environment chooses where and how fast to build, never what a case means.
        given = Options.resolve()
        self.options = Options(
            target=settings.target,
            strict=True,
            cache_dir=given.cache_dir,
            build_jobs=given.build_jobs,
            build_timeout=given.build_timeout,
        )
        self.postponed = PostponedBuilds(self.selected, self.options)
        # A case of many samples calls this after each, which starts its time limit afresh.
        self.report_progress: Callable[[], None] = lambda: None

    def require(self, dtypes: Iterable[DType | None]) -> None:
        missing = {dtype for dtype in dtypes if dtype} - self.capabilities.dtypes
        if required := missing & REQUIRED_DTYPES:
            raise Wrong(f"a target may not disclaim {', '.join(sorted(map(str, required)))}")
        if missing:
            raise Unsupported(f"the target has no {', '.join(sorted(map(str, missing)))}")

    def is_usable(self) -> bool:
        try:
            self.target.synchronize()
            return bool(torch.ones(1, device=self.device).item())
        except Exception:
            return False

    def environment(self) -> dict[str, str]:
        status = self.selected.status
        makers = {"polyfuse", "polyfuse-conformance", *_distributions(self.settings)}
        return {
            "target": self.settings.target,
            "device": str(self.device),
            "runs": status.availability.value,
            "hardware": status.detail,
            "toolchain": self.target.toolchain(),
            "source": serialised.code_digest(self.target),
            "samples": "all" if self.settings.all_samples else "some",
            "platform": platform.platform(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: metadata.version(name) for name in sorted(makers)},
        }


def _distributions(settings: Settings) -> list[str]:
    points = metadata.entry_points(group="polyfuse.targets", name=settings.target)
    return [point.dist.name for point in points if point.dist]


def _device(settings: Settings) -> torch.device:
    plugin = registry.plugin(settings.target)
    name = settings.device or "cpu"
    if plugin.target_class and plugin.status().availability is Availability.NATIVE:
        name = settings.device or plugin.target_class.device_type
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TargetError(f"torch cannot use the device {name!r}: {error}") from None


@contextlib.contextmanager
def opened(settings: Settings) -> Iterator[Bench]:
    """The bench for an installed target, or for a class that is named as `module:Class`."""
    with contextlib.ExitStack() as stack:
        # TF32 keeps ten bits, so two right ways to one convolution differ by more than is allowed.
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        if ":" in settings.target:
            try:
                target_class = pkgutil.resolve_name(settings.target)
            except Exception as error:
                problem = discovery.import_failure(error)
                raise TargetError(f"cannot import {settings.target}: {problem}") from None
            stack.enter_context(registry.supplied(settings.target, target_class))
        yield Bench(settings)
