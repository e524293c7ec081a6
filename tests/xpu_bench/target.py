"""The XPU target with another driver under it: all but `build` and `load` is the target's own."""

import hashlib
import shutil
from functools import cached_property
from pathlib import Path

import torch

from polyfuse.sdk import Availability, Status
from polyfuse.targets.cuda.target import CudaTarget
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.target import XpuTarget
from xpu_bench import driver, translation


def limits_of(processors, subgroup_sizes):
    """A multiprocessor holds as many work-items as an Xe core, which has 16 vector engines."""
    return Limits(
        "an NVIDIA GPU", True, 16 * processors, 1024, subgroup_sizes, 1 << 16, True, True, True
    )


class BenchTarget(XpuTarget):
    """With the subgroups of Data Center GPU Max and of Arc B."""

    device_type = "cuda"
    is_default = False
    subgroup_sizes = 16, 32

    @classmethod
    def status(cls):
        if missing := [tool for tool in translation.TOOLS if not shutil.which(tool)]:
            return Status(Availability.UNAVAILABLE, f"{missing[0]} is missing")
        if not torch.cuda.is_available():
            return Status(Availability.UNAVAILABLE, "torch finds no NVIDIA GPU")
        return Status(Availability.NATIVE, f"SPIR-V through LLVM on {torch.cuda.get_device_name()}")

    @cached_property
    def _cuda(self):
        return CudaTarget(self.device)

    @cached_property
    def _gpu(self):
        return torch.cuda.get_device_properties(self.device)

    @cached_property
    def limits(self):
        return limits_of(self._gpu.multi_processor_count, self.subgroup_sizes)

    def toolchain(self):
        files = sorted(Path(__file__).parent.glob("*.py"))
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
        return f"{self.limits}, sm_{self._gpu.major}{self._gpu.minor}, {digest[:16]}"

    def build(self, sources, workshop):
        function, capability = (
            f"{translation.__name__}:build",
            f"{self._gpu.major}{self._gpu.minor}",
        )
        return [workshop.call(function, x.binary, x.facts["entry"], capability) for x in sources]

    def load(self, source, artifact):
        return driver.load(source.facts, artifact.read_bytes(), self.device)

    def fault_record(self, length):
        return self._cuda.fault_record(length)

    def synchronize(self):
        self._cuda.synchronize()

    def seconds(self, work):
        return self._cuda.seconds(work)


class ArcBenchTarget(BenchTarget):
    """With the subgroups of Arc A, whose matrix units take 8 work-items."""

    subgroup_sizes = 8, 16, 32
