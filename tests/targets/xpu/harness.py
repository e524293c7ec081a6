"""Running IR text on the xpu target, under a chosen schedule, against the reference."""

import shutil
import warnings
from dataclasses import replace

import pytest
import support
import torch

from polyfuse.core.driver.compiler import CompiledProgram, Use
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import flatten
from polyfuse.core.passes.record_faults import record_faults
from polyfuse.core.plugins import registry
from polyfuse.sdk import Availability, Buffer, Index, Kernel, PolyfuseWarning
from polyfuse.targets.xpu import emitter, schedules
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.target import XpuTarget

STATUS = XpuTarget.status()
NATIVE = STATUS.availability is Availability.NATIVE
DEVICE = torch.device("xpu", 0) if NATIVE else torch.device("cpu")
GPUS = {
    "dg2": Limits("Arc A770", True, 512, 1024, (8, 16, 32), 1 << 16, False, True, True),
    "pvc": Limits("Data Center GPU Max 1100", True, 448, 1024, (16, 32), 1 << 17, True, True, True),
}

needs_runtime = pytest.mark.skipif(
    STATUS.availability is Availability.UNAVAILABLE, reason=STATUS.detail
)

emulated = pytest.mark.skipif(
    STATUS.availability is not Availability.EMULATED, reason="the target is not emulated"
)


def needs(tool, package):
    reason = f"{tool} is not installed (Debian's package is {package})"
    return pytest.mark.skipif(not shutil.which(tool), reason=reason)


def without_units(limits):
    """A GPU's limits, for modules that the CPU runtime or Oclgrind can run."""
    return replace(limits, has_matrix_units=False, converts_bf16=False)


def selected(limits=None, candidate=0):
    """The target, with the schedule number `candidate` of a device with these limits."""

    class Chosen(XpuTarget):
        def schedules(self, kernel):
            offered = super().schedules(kernel)
            return [offered[candidate and candidate % len(offered)]]

    target = Chosen(DEVICE)
    if limits is not None:
        target.limits = target.limits if NATIVE else without_units(limits)
    return registry.Selected("xpu", target, STATUS)


def build(program, target):
    """The program as it is written, with no pass run on it."""
    return CompiledProgram(program, program, target, Options.resolve({"strict": True}), Use())


def random_inputs(program, sizes):
    """Floats are about normal; integers are small and not negative, so that they can index."""

    def make(item):
        if isinstance(item, Index):
            return item.evaluate(sizes)
        if not isinstance(item, Buffer):
            return 0.75
        shape = [extent.evaluate(sizes) for extent in item.shape]
        values = torch.randn(shape) if item.dtype.is_float else torch.randint(0, 9, shape)
        return values > 3 if item.dtype.is_bool else values.to(item.dtype.torch)

    return [make(item) for item in program.inputs]


def reference(program, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PolyfuseWarning)
        return build(program, registry.select("reference", torch.device("cpu")))(list(inputs))


def assert_matches_reference(compiled, inputs, tolerance=2e-4):
    program = compiled.program
    moved = [x.to(DEVICE, copy=True) if isinstance(x, torch.Tensor) else x for x in inputs]
    copies = [support.duplicate(x) for x in inputs]
    got = [*compiled(list(moved)), *moved]
    want = [*reference(program, copies), *copies]
    names = [getattr(x, "name", "size") for x in (*program.outputs, *program.inputs)]
    for name, mine, theirs in zip(names, got, want, strict=True):
        if isinstance(mine, torch.Tensor):
            assert_close(mine.cpu(), theirs, name, tolerance)


def assert_close(got, want, name, tolerance=2e-4):
    if not got.is_floating_point():
        tolerance = 0
    elif tolerance and got.dtype.itemsize == 2:
        tolerance = 1e-2
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


def flat_kernels(text, limits):
    program, _, _ = record_faults(parse(text))
    kernels = (step for step in program.steps if isinstance(step, Kernel))
    return [flatten(kernel, limits.capabilities(), specialise=True).kernel for kernel in kernels]


def launches(kernel, limits):
    """The flat kernel and the source of each launch of the default schedule."""
    return [(x.kernel, emitter.emit(x, limits)) for x in schedules.Schedules(kernel, limits)[0]]
