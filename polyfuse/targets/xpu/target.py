"""The `xpu` target: SPIR-V on an Intel GPU or, emulated, on Intel's OpenCL runtime for CPUs."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.sdk import (
    Availability,
    BuildError,
    Capabilities,
    Kernel,
    Launch,
    Launcher,
    Route,
    Schedule,
    Source,
    Status,
    Target,
    TargetError,
    Workshop,
    pip_command,
)
from polyfuse.targets.xpu import emitter, internals, opencl, routing, schedules, sycl
from polyfuse.targets.xpu.launcher import make_launcher
from polyfuse.targets.xpu.limits import Limits

# The `emulation` extra by its contents, which pip finds wherever the plugin itself came from.
_EMULATION = "intel-opencl-rt", "intel-sycl-rt"
_SCHEDULE_VARIABLE = "POLYFUSE_XPU_SCHEDULE"
_VALIDATE_VARIABLE = "POLYFUSE_XPU_VALIDATE"


class XpuTarget(Target):
    sdk_version = 2
    device_type = "xpu"
    is_default = True
    emulates_unasked = True

    @classmethod
    def status(cls) -> Status:
        if importlib.util.find_spec("dpctl") is None:
            return Status(Availability.UNAVAILABLE, f"dpctl is missing: {pip_command('dpctl')}")
        if torch.xpu.is_available():
            return Status(Availability.NATIVE, f"{torch.xpu.device_count()} Intel GPU(s)")
        if sycl.cpu_runtime() is None:
            detail = "torch finds no Intel GPU, and Intel's CPU runtime is missing"
            return Status(Availability.UNAVAILABLE, f"{detail}: {pip_command(*_EMULATION)}")
        runtime = f"Intel's OpenCL runtime for CPUs {sycl.version('intel-opencl-rt') or ''}"
        return Status(Availability.EMULATED, runtime.strip())

    @property
    def is_emulated(self) -> bool:
        return self.device.type != self.device_type

    @cached_property
    def _queue(self) -> Any:
        """A queue on the device, in the context that torch's memory belongs to."""
        try:
            if self.is_emulated:
                return sycl.queue("opencl:cpu")
            return sycl.borrow_queue(self._current_stream())
        except Exception as error:
            raise TargetError(
                f"SYCL could not start on {self.device} ({error}); {self._advice()}"
            ) from error

    def _advice(self) -> str:
        if not self.is_emulated:
            return "dpctl must match torch's intel-sycl-rt"
        if (library := sycl.cpu_runtime()) is None:
            return pip_command(*_EMULATION)
        return (
            "SYCL looks for drivers only once, so if dpctl or torch's XPU build started it before "
            f"Polyfuse did, run the program with {sycl.ICD_VARIABLE}={library}"
        )

    def _current_stream(self) -> int:
        return internals.current_queue(self.device)

    @cached_property
    def limits(self) -> Limits:
        device = self._queue.sycl_device
        limits = Limits(
            name=device.name,
            is_gpu=device.is_gpu,
            compute_units=device.max_compute_units,
            max_group_size=device.max_work_group_size,
            subgroup_sizes=tuple(device.sub_group_sizes),
            local_bytes=device.local_mem_size,
            has_fp64=device.has_aspect_fp64,
        )
        if limits.is_gpu:
            gpu = torch.xpu.get_device_properties(self.device)
            limits = replace(
                limits,
                has_matrix_units=gpu.has_subgroup_matrix_multiply_accumulate,
                converts_bf16=gpu.has_bfloat16_conversions,
            )
        wish = os.environ.get(_SCHEDULE_VARIABLE, "")
        if wish not in ("", "gpu"):
            raise TargetError(f"{_SCHEDULE_VARIABLE} must be 'gpu' or unset, not {wish!r}")
        if wish and not limits.is_gpu:  # Stand in for an Arc A770.
            return replace(
                limits, is_gpu=True, compute_units=512, max_group_size=1024, local_bytes=65536
            )
        return limits

    def capabilities(self) -> Capabilities:
        return replace(
            self.limits.capabilities(), asynchronous=not self.is_emulated, unloads=self.is_emulated
        )

    def rewrite_traced(self, module: GraphModule) -> None:
        from polyfuse.targets.xpu.lowerings import take_over_decoding

        take_over_decoding(module, self.device)

    def rewrite_split(self, forward: GraphModule, backward: GraphModule, visible: int) -> None:
        from polyfuse.sdk.rewrites import save_channels_last

        save_channels_last(forward, backward, visible)

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        from polyfuse.targets.xpu.lowerings import lowerings

        return lowerings()

    def toolchain(self) -> str:
        driver = self._queue.sycl_device.driver_version
        processor = f", {sycl.processor()}" if self.is_emulated else ""
        return f"{self.limits}, driver {driver}{processor}, {sycl.build_options(self._queue)}"

    def route(self, kernel: Kernel) -> Route:
        return routing.route(kernel, self.limits)

    def generates(self, kernel: Kernel) -> bool:
        return routing.generates(kernel, self.limits)

    def schedules(self, kernel: Kernel) -> Sequence[Schedule]:
        return schedules.Schedules(kernel, self.limits)

    def estimate(self, kernel: Kernel) -> float | None:
        is_modelled = self.limits.is_gpu and not kernel.nodes
        return schedules.estimate(kernel, self.limits) if is_modelled else None

    def emit(self, launch: Launch) -> Source:
        source = emitter.emit(launch, self.limits)
        if "Float64" in source.facts["capabilities"] and not self.limits.has_fp64:
            operators = ", ".join(dict.fromkeys(o.operator for o in launch.kernel.origins))
            raise TargetError(
                f"{self.limits.name} has no float64 arithmetic, which {operators or source.name} "
                "needs; convert the model and its inputs with .float()"
            )
        return source

    @property
    def _is_opencl(self) -> bool:
        """Then an artifact is a native binary. For Level Zero it is the module itself."""
        return bool(self._queue.sycl_device.backend.name == "opencl")

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        return [self._build(source, workshop) for source in sources]

    def _build(self, source: Source, workshop: Workshop) -> bytes:
        device, (entry, plain) = self._queue.sycl_device.filter_string, _entry(source)
        if os.environ.get(_VALIDATE_VARIABLE, "0") not in ("", "0"):
            (workshop.folder / "module.spv").write_bytes(source.binary)
            workshop.run(["spirv-val", "--target-env", "spv1.2", "module.spv"])
        if self._is_opencl:
            return bytes(
                workshop.call(f"{opencl.__name__}:compile_module", device, source.binary, plain)
            )
        workshop.call(f"{sycl.__name__}:trial_build", device, source.binary, entry, plain)
        return source.binary

    def load(self, source: Source, artifact: Path) -> Launcher:
        make = opencl.Kernel if self._is_opencl else sycl.build
        try:
            kernel = make(self._queue, artifact.read_bytes(), *_entry(source))
        except opencl.Refused as error:
            raise BuildError(f"cannot load {source.name}: {error}") from None
        queue = self._queue.addressof_ref if self.is_emulated else self._current_stream
        # torch's CPU operators know nothing of the queue, so an emulated launch waits.
        return make_launcher(kernel, source.facts, queue, wait=self.is_emulated)

    def fault_record(self, length: int) -> torch.Tensor:
        # Pinned memory is SYCL's host memory, which the GPU writes at the same address.
        return torch.zeros(length, dtype=torch.int64, device="cpu", pin_memory=not self.is_emulated)

    def synchronize(self) -> None:
        if not self.is_emulated:
            torch.xpu.synchronize(self.device)


def _entry(source: Source) -> tuple[str, bool]:
    """The kernel's name in its module, and whether this is a retry, to be left unoptimised."""
    return source.facts["entry"], bool(source.facts.get("plain"))
