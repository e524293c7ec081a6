"""The built-in target, which interprets each kernel with torch operators."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import FORMAT_VERSION, to_text
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.interface import (
    SDK_VERSION,
    Availability,
    Capabilities,
    Launch,
    Launcher,
    Route,
    Source,
    Status,
    Target,
    Workshop,
)


class ReferenceTarget(Target):
    """Runs on any torch device. It claims every ability, so that every pass has work to do."""

    sdk_version = SDK_VERSION
    device_type = "cpu"
    batch_size = 1 << 16

    @classmethod
    def status(cls) -> Status:
        return Status(Availability.NATIVE, "the built-in interpreter, on any torch device")

    def capabilities(self) -> Capabilities:
        return Capabilities(
            native_float8=True,
            derived_operations=frozenset(name for name, op in OPERATIONS.items() if op.derived),
            ordered_scatter=True,
            local_bytes=1 << 16,
            max_nests=16,
            sums_across_rows=True,
        )

    def route(self, kernel: Kernel) -> Route:
        """Generate attention, since no library takes every score. Leave matmuls to the library."""
        return Route.GENERATE if BlockAttention.of(kernel.nests[0]) else Route.LIBRARY

    def generates(self, kernel: Kernel) -> bool:
        return True

    def toolchain(self) -> str:
        return f"IR text, version {FORMAT_VERSION}"

    def emit(self, launch: Launch) -> Source:
        return Source(launch.kernel.name, to_text(launch.kernel))

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        return [b"The source is interpreted.\n"] * len(sources)

    def load(self, source: Source, artifact: Path) -> Launcher:
        (kernel,) = parse(source.text).steps
        assert isinstance(kernel, Kernel)
        return launcher(kernel)


def launcher(kernel: Kernel) -> Launcher:
    """Interprets a flat kernel, given tensors for its buffers, its sizes and its arguments."""
    names = [size.name for size in kernel.sizes] + [x.name for x in kernel.arguments]
    count = len(kernel.buffers)

    def launch(*parameters: Any) -> None:
        tensors = {b.root: x for b, x in zip(kernel.buffers, parameters[:count], strict=True)}
        run_kernel(kernel, tensors, dict(zip(names, parameters[count:], strict=True)))

    return launch
