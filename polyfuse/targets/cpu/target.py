"""The CPU target, as the core sees it."""

from __future__ import annotations

import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from polyfuse.sdk import (
    Availability,
    Capabilities,
    DType,
    Launch,
    Launcher,
    Source,
    Status,
    Target,
    TargetError,
    Workshop,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.native import RUNTIME, Allocator
from polyfuse.targets.cpu.products import MULTIPLIED, panel_width
from polyfuse.targets.cpu.source import kernel_source
from polyfuse.targets.cpu.toolchain import PORTABLE, Isa, Toolchain, find_compiler, native_isa


class CpuTarget(Target):
    """Generates C++ with explicit vectors, for `isa` or else for this machine."""

    sdk_version = 1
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
        multiplies = self.isa is not PORTABLE and _wants_full_precision()
        multiplied = MULTIPLIED if multiplies else frozenset()
        generated = multiplied - _halves_of_the_library()
        return Capabilities(
            products=generated,
            panel_width=panel_width(self.isa.register_bytes) if generated else 0,
            vector_products=multiplied,
            attention=generated,
            derived_operations=frozenset({"mulhi", "rsqrt", "tanh", "erf"}),
            takes_addresses=True,
            ordered_scatter=True,
            local_bytes=tuning.LOCAL_BYTES,
            online_softmax_above=tuning.ONLINE_SOFTMAX_ABOVE,
            max_nests=tuning.MOST_NESTS,
            max_buffers=tuning.MOST_BUFFERS,
            sums_across_rows=True,
            channels_last=True,
            widened_convolutions=generated - {DType.F32},
        )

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
        self._toolchain.support(bool(self.capabilities().products), workshop)

    def load(self, source: Source, artifact: Path) -> Launcher:
        return RUNTIME.load(artifact, source.facts["symbol"], source.facts["kinds"])

    def allocator(self) -> Allocator:
        return RUNTIME.allocator()

    def release_memory(self) -> None:
        RUNTIME.release_memory()


def _wants_full_precision() -> bool:
    """Otherwise the library may use bf16 units, which are several times faster."""
    return bool(torch.backends.mkldnn.matmul.fp32_precision != "bf16")  # type: ignore[attr-defined]


def _halves_of_the_library() -> set[DType]:
    """Those that oneDNN multiplies on this processor. For the others, torch has only slow loops."""
    if not torch.backends.mkldnn.is_available():
        return set()
    onednn = torch.ops.mkldnn
    asked = {
        DType.F16: onednn._is_mkldnn_fp16_supported,
        DType.BF16: onednn._is_mkldnn_bf16_supported,
    }
    return {dtype for dtype, is_supported in asked.items() if is_supported()}
