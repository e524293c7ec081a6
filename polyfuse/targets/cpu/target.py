"""The CPU target, as the core sees it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polyfuse.sdk import (
    Launcher,
    Source,
    TargetError,
    Workshop,
)
from polyfuse.targets.cpu import routing
from polyfuse.targets.cpu.generator import CpuGenerator
from polyfuse.targets.cpu.native import RUNTIME, Allocator
from polyfuse.targets.cpu.toolchain import (
    F32_ROUTINES,
    unit_name,
)
from polyfuse.targets.cpu.units import FMA


class CpuTarget(CpuGenerator):
    """Builds kernels into shared libraries, and runs them on PyTorch's threads."""

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        texts = {source.facts["symbol"]: source.text for source in sources}
        routines: set[Any] = {source.facts.get("routine") for source in sources} - {None}
        plain = any(source.facts.get("plain") for source in sources)
        library = self._toolchain.build(list(texts.values()), routines, workshop, plain)
        return [library] * len(sources)

    def prepare(self, workshop: Workshop) -> None:
        self._toolchain.support([F32_ROUTINES] * bool(routing.generated_types(self.isa)), workshop)

    def load(self, source: Source, artifact: Path) -> Launcher:
        needed = unit_name(source.facts.get("routine") or F32_ROUTINES)
        if needed not in (unit.name for unit in (FMA, *self.isa.units)):
            raise TargetError(f"{source.name} was built for {needed}, which this processor lacks")
        return RUNTIME.load(artifact, source.facts["symbol"], source.facts["kinds"])

    def allocator(self) -> Allocator:
        return RUNTIME.allocator()

    def release_memory(self) -> None:
        RUNTIME.release_memory()

    def library_writer(self) -> Any:
        from polyfuse.targets.cpu.c_library.writer import CpuLibraryWriter

        return CpuLibraryWriter()
