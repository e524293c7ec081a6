"""The CPU target, as the core sees it."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.sdk import (
    Availability,
    Capabilities,
    Kernel,
    Launch,
    Launcher,
    Matmul,
    Point,
    Route,
    Source,
    Status,
    Target,
    TargetError,
    Workshop,
)
from polyfuse.targets.cpu import routing, tuning
from polyfuse.targets.cpu.native import RUNTIME, Allocator
from polyfuse.targets.cpu.source import kernel_source, routine_form
from polyfuse.targets.cpu.toolchain import PORTABLE, Isa, Toolchain, find_compiler, native_isa


class CpuTarget(Target):
    """Generates C++ with explicit vectors, for `isa` or else for this machine."""

    sdk_version = 2
    device_type = "cpu"
    is_default = True
    batch_size = tuning.KERNELS_PER_BUILD

    def __init__(self, device: torch.device, isa: Isa | None = None) -> None:
        super().__init__(device)
        self.isa = isa or native_isa()
        self._toolchain = Toolchain(self.isa)

    @classmethod
    def status(cls) -> Status:
        try:
            compiler = find_compiler()
        except TargetError as error:
            return Status(Availability.UNAVAILABLE, str(error))
        return Status(Availability.NATIVE, f"{native_isa().name}, with {Path(compiler[0]).name}")

    def capabilities(self) -> Capabilities:
        return Capabilities(
            native_float8=True,
            derived_operations=frozenset({"mulhi", "rsqrt", "tanh", "erf"}),
            takes_addresses=True,
            ordered_scatter=True,
            local_bytes=tuning.LOCAL_BYTES,
            online_softmax_above=tuning.ONLINE_SOFTMAX_ABOVE,
            max_nests=tuning.MOST_NESTS,
            max_buffers=tuning.MOST_BUFFERS,
            sums_across_rows=True,
        )

    def configuration(self) -> str:
        return str(
            [
                sorted(map(str, types(self.isa)))
                for types in (routing.multiplied_types, routing.generated_types)
            ]
        )

    def rewrite_split(self, forward: GraphModule, backward: GraphModule, visible: int) -> None:
        from polyfuse.sdk.rewrites import save_channels_last

        save_channels_last(forward, backward, visible)

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        from polyfuse.targets.cpu.convolutions import CpuConvolutions

        return CpuConvolutions(routing.generated_types(self.isa)).lowerings()

    def passes(self, point: Point) -> Sequence[Callable[..., Any]]:
        from polyfuse.targets.cpu.pack_weights import pack_weights

        return [pack_weights] if point is Point.FUSED else []

    def route(self, kernel: Kernel) -> Route:
        return Route.GENERATE if routing.is_generated(kernel, self.isa) else Route.LIBRARY

    def generates(self, kernel: Kernel) -> bool:
        matmul = Matmul.of(kernel.nests[0])
        if self.isa is PORTABLE or (matmul is not None and matmul.has_vector):
            return False
        return routine_form(kernel, self.isa.register_bytes) is not None

    def toolchain(self) -> str:
        return self._toolchain.description

    def hardware(self) -> str:
        return f"{sys.platform} {platform.machine()} {self.isa.name}"

    def emit(self, launch: Launch) -> Source:
        return kernel_source(launch.kernel, self.isa.register_bytes)

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        texts = {source.facts["symbol"]: source.text for source in sources}
        multiplies = any(source.facts.get("multiplies") for source in sources)
        plain = any(source.facts.get("plain") for source in sources)
        library = self._toolchain.build(list(texts.values()), multiplies, workshop, plain)
        return [library] * len(sources)

    def prepare(self, workshop: Workshop) -> None:
        self._toolchain.support(bool(routing.generated_types(self.isa)), workshop)

    def load(self, source: Source, artifact: Path) -> Launcher:
        return RUNTIME.load(artifact, source.facts["symbol"], source.facts["kinds"])

    def allocator(self) -> Allocator:
        return RUNTIME.allocator()

    def release_memory(self) -> None:
        RUNTIME.release_memory()
