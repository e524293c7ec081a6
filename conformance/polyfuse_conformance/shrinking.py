"""Making a failing text smaller, line by line."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator

_ASSIGNMENT = re.compile(r"(\s*\w+ = )(.*)")


def shrink(text: str, still_fails: Callable[[str], bool], seconds: float) -> str:
    """A part of `text` that fails too. `still_fails` must be false for a text that is invalid."""
    deadline, lines, changed = time.monotonic() + seconds, text.splitlines(), True
    while changed:
        changed = False
        for at in reversed(range(1, len(lines))):
            for replacement in _simpler(lines[at]):
                if time.monotonic() > deadline:
                    return "\n".join(lines)
                candidate = [*lines[:at], *replacement, *lines[at + 1 :]]
                if still_fails("\n".join(candidate)):
                    lines, changed = candidate, True
                    break
    return "\n".join(lines)


def _simpler(line: str) -> Iterator[list[str]]:
    """Simpler replacements for a line: nothing, or an assignment of one of its operands."""
    yield []
    if match := _ASSIGNMENT.fullmatch(line):
        for name in dict.fromkeys(re.findall(r"\bv\d+\b", match[2])):
            if name != match[2]:
                yield [match[1] + name]
