"""This process's limits on memory and on OpenMP's stacks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_bytes(process: Path = Path("/proc/self")) -> int:
    """The machine's memory, or the lowest limit of the process's cgroups if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        for file in _limit_files(process):
            with contextlib.suppress(OSError, ValueError):  # No limit is no file, or "max".
                limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(process: Path) -> Iterator[Path]:
    """Those of cgroups v1 and v2, from the process's own group up to the highest one in sight."""
    lines = (process / "cgroup").read_text().splitlines()
    fields = [line.split(":", 2) for line in lines]
    groups = {name: PurePosixPath(path) for _, names, path in fields for name in names.split(",")}
    for line in (process / "mountinfo").read_text().splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            group, names = groups.get(""), ["memory.max", "memory.high"]
        elif kind == "cgroup" and "memory" in options.split(","):
            group, names = groups.get("memory"), ["memory.limit_in_bytes"]
        else:
            continue
        # A container's mount starts at its own group.
        inner = group.relative_to(root) if group and group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount, level, name) for level in (inner, *inner.parents) for name in names)


def openmp_stack_bytes() -> int:
    """The stack that OpenMP has been told to give its threads, or else 0."""
    sizes = [0]
    for name in "OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE":
        if found := re.fullmatch(r"\s*(\d{1,10})\s*([bkmg]?)\s*", os.environ.get(name, "").lower()):
            sizes.append(int(found[1]) << 10 * "bkmg".index(found[2] or "k"))
    return max(sizes)
