"""The target itself: what differs between a GPU and Triton's interpreter is decided here."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.sdk import (
    OPERATIONS,
    Availability,
    Capabilities,
    Kernel,
    Launch,
    Launcher,
    Point,
    ReplayFacts,
    Route,
    Runner,
    Schedule,
    Source,
    Status,
    Target,
    TargetError,
    Workshop,
    pip_command,
)
from polyfuse.targets.cuda import emitter, internals, launches, libraries, routing, schedules
from polyfuse.targets.cuda.attention import schedules as attention
from polyfuse.targets.cuda.driver import Driver, driver_version
from polyfuse.targets.cuda.gpus import Gpu, shared_bytes
from polyfuse.targets.cuda.graphs import Replayer
from polyfuse.targets.cuda.matmuls import schedules as matmuls
from polyfuse.targets.cuda.recorder import Recorder
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

_OLDEST_CAPABILITY = 80
_FLOAT8_FROM = 89
_EMULATED_CAPABILITIES = (80, 90)
_EMULATED_PROCESSORS = 2  # The interpreter's time goes with the number of programs.
_MOST_READS = 128  # of the filler before a measurement: about 10 ms
_BUILT_INTO_KERNELS = ("assembler.py", "builder.py", "gpus.py", "intrinsics.py", "library.py")


def _vendor_problem() -> str:
    """A ROCm build of torch calls AMD's GPUs "cuda" too."""
    if torch.version.hip is None:
        return ""
    return (
        f"this torch is built for AMD's ROCm (HIP {torch.version.hip}), "
        "and polyfuse-cuda supports only NVIDIA GPUs"
    )


def _has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def _age_problem(index: int) -> str:
    """Why that GPU cannot be used; empty if it can."""
    gpu = torch.cuda.get_device_properties(index)
    if 10 * gpu.major + gpu.minor >= _OLDEST_CAPABILITY:
        return ""
    return f"{gpu.name} is too old: polyfuse-cuda needs sm_{_OLDEST_CAPABILITY} or later"


class CudaTarget(Target):
    sdk_version = 2
    device_type = "cuda"
    is_default = True

    def __init__(self, device: torch.device) -> None:
        if problem := _vendor_problem():
            raise TargetError(problem)
        self._native = device.type == "cuda"
        if self._native and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device)
        self._recorder = Recorder(device, lambda: self._driver.new_stream())
        self._fault_records: list[torch.Tensor] = []
        self._capabilities: Sequence[int] = _EMULATED_CAPABILITIES
        self._processors = _EMULATED_PROCESSORS
        if self._native:
            gpu = torch.cuda.get_device_properties(device)
            self._capabilities = [10 * gpu.major + gpu.minor]
            self._processors = gpu.multi_processor_count
            if problem := _age_problem(device.index):
                raise TargetError(problem)

    @classmethod
    def status(cls) -> Status:
        if problem := _vendor_problem():
            return Status(Availability.UNAVAILABLE, problem)
        if importlib.util.find_spec("triton") is None:
            return Status(Availability.UNAVAILABLE, f"Triton is missing: {pip_command('triton')}")
        if _has_gpu():
            problems = [_age_problem(index) for index in range(torch.cuda.device_count())]
            if all(problems):
                return Status(Availability.UNAVAILABLE, problems[0])
            return Status(Availability.NATIVE, torch.cuda.get_device_name())
        return Status(Availability.EMULATED, "Triton's interpreter; also built for sm_80 and sm_90")

    def capabilities(self) -> Capabilities:
        return Capabilities(
            native_float8=max(self._capabilities) >= _FLOAT8_FROM,
            derived_operations=frozenset(name for name, op in OPERATIONS.items() if op.derived),
            takes_addresses=True,
            asynchronous=self._native,
            alignment=VECTOR_BYTES,
            local_bytes=32 << 10,
            busy_rows=self._processors // 2,
            long_stage=1 << 15,
            online_softmax_above=8192,
            max_nests=32,
            max_buffers=128,
            sums_across_rows=True,
        )

    def rewrite_traced(self, module: GraphModule) -> None:
        from polyfuse.targets.cuda.attention.masks import simplify_masks
        from polyfuse.targets.cuda.attention.takeover import take_over_attention

        take_over_attention(module, self.device)
        simplify_masks(module, self.device)

    def rewrite_split(self, forward: GraphModule, backward: GraphModule, visible: int) -> None:
        from polyfuse.sdk.rewrites import save_channels_last

        save_channels_last(forward, backward, visible)

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        from polyfuse.targets.cuda.lowerings import lowerings

        return lowerings(self._gpu)

    def passes(self, point: Point) -> Sequence[Callable[..., Any]]:
        """Each saves a launch in decoding. A rotary embedding's halves show only after fusion."""
        from polyfuse.sdk.passes import add_prologues, join_matmuls

        return (join_matmuls, add_prologues) if point is Point.FUSED else ()

    @property
    def _gpu(self) -> Gpu:
        return Gpu(min(self._capabilities, key=shared_bytes), self._processors)

    def route(self, kernel: Kernel) -> Route:
        return routing.route(kernel, self._gpu)

    def generates(self, kernel: Kernel) -> bool:
        return routing.generates(kernel)

    def toolchain(self) -> str:
        return self._toolchain

    def hardware(self) -> str:
        driver = f", CUDA {self._cuda}" * self._native
        return f"capabilities {list(self._capabilities)}, {self._processors} SMs{driver}"

    @cached_property
    def _cuda(self) -> int | None:
        """The driver's major version, which a cubin's assembler must not be above."""
        return driver_version() if self._native else None

    @cached_property
    def _toolchain(self) -> str:
        """Reads Triton's version from its files, since importing it is slow."""
        spec = importlib.util.find_spec("triton")
        assert spec is not None and spec.origin is not None
        files = [Path(spec.origin), *map(Path(__file__).with_name, _BUILT_INTO_KERNELS)]
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        machines = " ".join(f"sm_{capability}" for capability in self._capabilities)
        machines += f", {self._processors} SMs" + f", CUDA {self._cuda}" * self._native
        return f"triton {_triton_version()}, {machines}, {digest[:16]}"

    def schedules(self, kernel: Kernel) -> Sequence[Schedule]:
        gpu = self._gpu
        if (found := routing.flash_attention(kernel)) is not None:
            return attention.Schedules(kernel, found, gpu)
        return matmuls.Schedules(kernel, gpu) if kernel.nodes else schedules.Schedules(kernel, gpu)

    def estimate(self, kernel: Kernel) -> float | None:
        return None if kernel.nodes else schedules.estimate(kernel, self._gpu)

    def emit(self, launch: Launch) -> Source:
        return emitter.emit(launch, self._gpu.overlaps)

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        function, driver = "polyfuse.targets.cuda.builder:build", {"cuda": self._cuda}
        return [
            workshop.call(function, s.name, s.text, {**s.facts, **driver}, self._built_for(s))
            for s in sources
        ]

    def _built_for(self, source: Source) -> list[int]:
        """Emulation stands for several GPUs, of which only the newer have 8-bit floats."""
        oldest = _FLOAT8_FROM if source.facts.get("float8") else _OLDEST_CAPABILITY
        return [capability for capability in self._capabilities if capability >= oldest]

    def prepare(self, workshop: Workshop) -> None:
        workshop.call("polyfuse.targets.cuda.builder:wake")

    @cached_property
    def _driver(self) -> Driver:
        return Driver(self.device.index)

    def load(self, source: Source, artifact: Path) -> Launcher:
        if self._native:
            return launches.LoadedKernel(self._driver, source, artifact.read_bytes())
        # It imports Triton, which a GPU run need not.
        from polyfuse.targets.cuda import interpreter

        return interpreter.load(source)

    def joined(self, launchers: Sequence[Launcher]) -> Launcher | None:
        kernels = [x for x in launchers if isinstance(x, launches.LoadedKernel)]
        return launches.launcher(kernels) if len(kernels) == len(launchers) else None

    def allocator(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        if self._native and torch.cuda.device_count() == 1:
            return internals.current_device_allocator()
        return super().allocator()

    def fault_record(self, length: int) -> torch.Tensor:
        """Pinned memory has the same address on the GPU."""
        record = torch.zeros(length, dtype=torch.int64, device="cpu", pin_memory=self._native)
        if self._native:  # A launch that is queued, or in a user's graph, may outlive its program.
            self._fault_records.append(record)
        return record

    def synchronize(self) -> None:
        if self._native:
            torch.cuda.synchronize(self.device)

    def seconds(self, work: Callable[[], object]) -> float:
        if not self._native:
            return super().seconds(work)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self.device):
            length = 4 * torch.cuda.get_device_properties(self.device).L2_cache_size
            filler, reads = torch.zeros(length, dtype=torch.uint8, device=self.device), 2
            while True:
                # This empties the cache, and keeps the GPU busy until the work has been queued.
                for _ in range(reads):
                    filler.max()
                start.record()
                work()
                end.record()
                # If the clock has already started, the GPU may have had to wait for the host.
                if not start.query() or reads >= _MOST_READS:
                    break
                reads *= 4
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def replayer(self, run: Runner, facts: ReplayFacts) -> Runner | None:
        if not self._native:
            return None
        if reason := libraries.unowned_state(facts.operators):
            facts.give_up(reason)
            return None
        return Replayer(run, facts, self._recorder)


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return "of another name"  # Nightly builds of torch bring it as `pytorch-triton`.
