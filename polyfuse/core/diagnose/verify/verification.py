"""What `polyfuse.verify` found."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from polyfuse.core.bundles.bundle import Bundle
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.scalar import Origin


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The first thing that is wrong.

    `stage` is "target" for a kernel that runs wrongly, "build" for one that cannot be built,
    "lowering", the name of a pass, "runtime" for what lies between the kernels, or "cache" for a
    stored program. `graph` is "inference", "forward" or "backward". `operators` are all those that
    the kernel holds.
    """

    stage: str
    graph: str
    message: str
    kernel: str | None = None
    origin: Origin | None = None
    operators: tuple[str, ...] = ()
    ir: str = field(default="", repr=False)
    source: str = field(default="", repr=False)

    def __str__(self) -> str:
        subject = f"kernel {self.kernel} of the" if self.kernel else "the"
        lines = [f"{subject} {self.graph} graph is wrong (stage: {self.stage})", self.message]
        lines += [f"in {self.origin}"] if self.origin else []
        lines += [f"the kernel fuses {', '.join(self.operators)}"] * (len(self.operators) > 1)
        return "\n  ".join(lines)


@dataclass
class Verification:
    """`kernels` counts the launches that were right. `notes` say what could not be checked."""

    culprit: Culprit | None = None
    kernels: int = 0
    first_nan: str | None = None
    notes: list[str] = field(default_factory=list)
    bundle: Bundle | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.culprit is None

    def save(self, folder: str | os.PathLike[str], *, data: bool = True) -> Path:
        """Write a bundle for `polyfuse replay`. It holds real tensors unless `data` is false."""
        if self.bundle is None:
            cause = "nothing was found wrong" if self.ok else "only the cache is wrong"
            raise PolyfuseError(f"there is no bundle to save, because {cause}")
        return self.bundle.save(folder, data)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        agreed = f"{self.kernels} kernel{' agrees' if self.kernels == 1 else 's agree'}"
        lines = [f"ok: {agreed} with the reference" if self.ok else str(self.culprit)]
        lines += [f"the first NaN {self.first_nan}"] if self.first_nan else []
        return "\n".join([*lines, *(f"note: {note}" for note in dict.fromkeys(self.notes))])
