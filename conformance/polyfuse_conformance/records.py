"""The data that a run's processes exchange. Nothing here needs torch."""

from __future__ import annotations

import enum
import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources

LEVELS = ("ir", "operators", "programs")
SUITE_VERSION = 2


class Status(enum.StrEnum):
    PASSED = "passed"
    GENERATED = "generated"
    VIEW_ONLY = "view only"
    LIBRARY_CALL = "library call"
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"  # the target's Capabilities disclaim it
    SKIPPED = "skipped"  # torch itself cannot run the case, or gets it wrong
    WAIVED = "waived"
    FAILED = "failed"


PASSES = (Status.PASSED, Status.GENERATED, Status.VIEW_ONLY, Status.LIBRARY_CALL)


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Speed:
    """The bytes a second of a family of kernels and of a copy, or the `problem` in timing them."""

    rate: float = 0.0
    copy_rate: float = 0.0
    problem: str = ""

    def __str__(self) -> str:
        if self.problem or not self.copy_rate:
            return f"not measured: {self.problem}"
        share, rates = self.rate / self.copy_rate, (self.rate / 1e9, self.copy_rate / 1e9)
        return f"{share:.0%} of a copy's speed ({rates[0]:,.1f} of {rates[1]:,.1f} GB/s)"


@dataclass(frozen=True)
class Settings:
    """The settings of one run. `cases` are patterns of names, and `shard` counts from 1."""

    target: str
    device: str | None = None
    quick: bool = False
    cases: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)
    kernels: int = 200
    graphs: int = 30
    all_samples: bool = False
    timeout: float = 300.0
    waivers: str | None = None
    report: str | None = None
    resume: bool = False
    speed: bool = False

    def wants(self, name: str) -> bool:
        return not self.cases or any(fnmatchcase(name, pattern) for pattern in self.cases)

    def wants_level(self, level: str) -> bool:
        starts = [pattern.split("/")[0] for pattern in self.cases]
        return not starts or any("*" in s or fnmatchcase(level, s) for s in starts)

    def seeds(self, prefix: str, count: int) -> list[int]:
        """The seeds of random cases: the first `count`, and any that is asked for by name."""
        named = [pattern.removeprefix(prefix) for pattern in self.cases]
        return sorted({*range(count), *(int(seed) for seed in named if seed.isdecimal())})

    def rerun(self, name: str) -> str:
        words = ["polyfuse", "conform", "--target", self.target, "--case", name]
        words += ["--device", self.device] if self.device else []
        return shlex.join(words + ["--all-samples"] * self.all_samples)


def must_pass(version: int = SUITE_VERSION) -> frozenset[str]:
    """The cases that a target must pass to conform. Each version of the suite adds a list."""
    lists = (resources.files(__package__) / f"must_pass_{n + 1}.txt" for n in range(version))
    return frozenset(name for listed in lists for name in listed.read_text().split())
