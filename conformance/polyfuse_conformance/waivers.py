"""Known failures, each with its reason."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from polyfuse.core.errors import PolyfuseError
from polyfuse_conformance.records import PASSES, Outcome, Status

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Waiver:
    case: str
    reason: str

    def covers(self, name: str) -> bool:
        return fnmatchcase(name, self.case)


def load(path: str | None) -> list[Waiver]:
    if path is None:
        return []
    try:
        content = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise PolyfuseError(f"cannot read the waivers in {path}: {error}") from None
    if content.pop("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise PolyfuseError(f"{path}: this suite reads waivers of version {FORMAT_VERSION}")
    entries = content.pop("waiver", [])
    if content or not isinstance(entries, list):
        raise PolyfuseError(f"{path} may hold only `version` and [[waiver]] tables")
    waivers = []
    for number, entry in enumerate(entries, 1):
        match entry:
            case {"case": str(case), "reason": str(reason)} if reason.strip() and len(entry) == 2:
                waivers.append(Waiver(case, reason))
            case _:
                raise PolyfuseError(f"{path}: waiver {number} needs just a `case` and a `reason`")
    return waivers


def apply(waivers: Sequence[Waiver], name: str, outcome: Outcome) -> Outcome:
    for waiver in (waiver for waiver in waivers if waiver.covers(name)):
        if outcome.status is Status.FAILED:
            return Outcome(Status.WAIVED, f"{waiver.reason}\n\n{outcome.detail}")
        if outcome.status in PASSES:
            problem = f"the case passes, so the waiver of {waiver.case} is no longer needed for it"
            return Outcome(Status.FAILED, problem)
    return outcome
