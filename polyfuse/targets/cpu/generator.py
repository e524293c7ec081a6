"""The part of the CPU target that decides and writes code, which a C library uses too."""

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
    Point,
    Route,
    Schedule,
    Source,
    Status,
    Target,
    TargetError,
)
from polyfuse.targets.cpu import routing, tuning
from polyfuse.targets.cpu.schedules import schedule
from polyfuse.targets.cpu.source import kernel_source
from polyfuse.targets.cpu.toolchain import (
    Isa,
    Toolchain,
    find_compiler,
    native_isa,
)


class CpuGenerator(Target):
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
        types = routing.multiplied_types(self.isa), routing.generated_types(self.isa)
        return str([*(sorted(map(str, some)) for some in types), [u.name for u in self.isa.units]])

    def rewrite_split(self, forward: GraphModule, backward: GraphModule, visible: int) -> None:
        from polyfuse.sdk.rewrites import save_channels_last

        save_channels_last(forward, backward, visible)

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        from polyfuse.targets.cpu.convolutions import CpuConvolutions
        from polyfuse.targets.cpu.matmul_lowerings import matmul_lowerings

        convolutions = CpuConvolutions(routing.generated_types(self.isa))
        return {**convolutions.lowerings(), **matmul_lowerings(self.isa)}

    def passes(self, point: Point) -> Sequence[Callable[..., Any]]:
        from polyfuse.targets.cpu.pack_weights import pack_weights

        return [pack_weights] if point is Point.FUSED else []

    def route(self, kernel: Kernel) -> Route:
        return Route.GENERATE if routing.is_generated(kernel, self.isa) else Route.LIBRARY

    def generates(self, kernel: Kernel) -> bool:
        return routing.has_routine(kernel, self.isa)

    def toolchain(self) -> str:
        return self._toolchain.description

    def hardware(self) -> str:
        return f"{sys.platform} {platform.machine()} {self.isa.name}"

    def schedules(self, kernel: Kernel) -> Sequence[Schedule]:
        return [schedule(kernel)]

    def emit(self, launch: Launch) -> Source:
        return kernel_source(launch.kernel, self.isa, launch.settings)
