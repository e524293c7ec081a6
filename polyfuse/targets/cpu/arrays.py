"""A nest's arrays: a few small ones on the stack, and the others in the thread's scratch."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.sdk import SourceWriter
from polyfuse.targets.cpu import tuning


@dataclass(frozen=True)
class ScratchArray:
    """It reaches the nest as a parameter, since only there do compilers honour `__restrict`."""

    name: str
    element: str
    count: str


class Arrays:
    """Declares the arrays of one nest. A caller's thread may have a very small stack."""

    def __init__(self, out: SourceWriter) -> None:
        self._out, self._stack_left = out, tuning.STACK_BYTES
        self.in_scratch: list[ScratchArray] = []

    def declare(self, name: str, element: str, count: int, itemsize: int, live: str = "") -> None:
        """`itemsize` may be an estimate. `live` counts the elements that must be constructed."""
        if count * itemsize <= self._stack_left:
            self._stack_left -= count * itemsize
            self._out.line(f"{element} {name}[{count}] PF_ALIGNED;")
            return
        self.reserve(name, element, str(count))
        if live:
            self._out.line(f"construct({name}, {live});")

    def reserve(self, name: str, element: str, count: str) -> None:
        """An array in the scratch, whose length may depend on the kernel's sizes."""
        self.in_scratch.append(ScratchArray(name, element, count))
