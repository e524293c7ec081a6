"""The GPU's modules, as Khronos' assembler, Intel's GPU compiler and Oclgrind see them."""

import re
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch
from targets.xpu import harness, samples

from polyfuse.core.plugins import registry
from polyfuse.sdk import Availability, Kernel, Status, Store
from polyfuse.targets.xpu import emitter, formulas, schedules, sycl
from polyfuse.targets.xpu.target import XpuTarget

PVC = harness.GPUS["pvc"]
YARDSTICK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/yardstick/workloads.py"))
ANY_NAN = """
kernel k(x: f16[1, 1024, 1024]) -> (y: bool[]):
  parallel:
    for a < 1024, b < 1024:
      v = f32(x[0, a, b])
      found = reduce or(v != v)
    y[] = found
"""


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def launches(text, limits):
    kernels = harness.flat_kernels(text, limits)
    return [launch for kernel in kernels for launch in harness.launches(kernel, limits)]


def canonical(folder, name):
    """A module's disassembly, with ids numbered in the order of their first use."""
    text = run(folder, "spirv-dis", "--raw-id", "--no-header", "--no-indent", name)
    numbers = {}
    return re.sub(r"%\d+", lambda id: f"%{numbers.setdefault(id[0], len(numbers))}", text)


@harness.needs("spirv-as", "spirv-tools")
@pytest.mark.parametrize("name", samples.ALL)
def test_the_listing_assembles_to_the_same_valid_module(name, tmp_path):
    for _, source in launches(samples.ALL[name][1], PVC):
        (tmp_path / "ours.spv").write_bytes(source.binary)
        (tmp_path / "listing").write_text(source.text)
        run(tmp_path, "spirv-val", "--target-env", "spv1.2", "ours.spv")
        run(tmp_path, "spirv-as", "--target-env", "spv1.2", "listing", "-o", "theirs.spv")
        assert canonical(tmp_path, "ours.spv") == canonical(tmp_path, "theirs.spv")


def ocloc(folder, source, gpu):
    (folder / "module.spv").write_bytes(source.binary)
    options = "-options", sycl.BUILD_OPTIONS["level_zero"]
    printed = run(
        folder, "ocloc", "compile", "-file", "module.spv", "-spirv_input", "-device", gpu, *options
    )
    assert "Build succeeded" in printed
    return printed


def assert_compiles_without_spills(folder, source, gpu):
    printed = ocloc(folder, source, gpu)
    assert "spill" not in printed.lower(), f"{source.name}: {printed}"
    assert "retry" not in printed.lower(), f"{source.name}: {printed}"


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.parametrize("gpu", harness.GPUS)
def test_any_nan_of_a_large_half_tensor_compiles(gpu, tmp_path):
    for _, source in launches(ANY_NAN, harness.GPUS[gpu]):
        assert_compiles_without_spills(tmp_path, source, gpu)


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.slow
@pytest.mark.parametrize("gpu", harness.GPUS)
@pytest.mark.parametrize("name", samples.ALL)
def test_samples_compile_without_spills(name, gpu, tmp_path):
    for _, source in launches(samples.ALL[name][1], harness.GPUS[gpu]):
        assert_compiles_without_spills(tmp_path, source, gpu)


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.slow
@pytest.mark.parametrize("gpu", harness.GPUS)
def test_every_operation_and_cast_compiles(gpu, tmp_path):
    limits = harness.GPUS[gpu]
    supported = limits.capabilities().dtypes
    for dtype in supported:
        results = {} if dtype.is_storage_only else samples.operations(dtype, supported)
        text = samples.elementwise(dtype, results | samples.casts(dtype, supported))
        for _, source in launches(text, limits):
            ocloc(tmp_path, source, gpu)


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.slow
@pytest.mark.parametrize("gpu", harness.GPUS)
@pytest.mark.parametrize("name", YARDSTICK["KERNELS"])
def test_the_yardsticks_kernels_compile_without_spills(name, gpu, tmp_path):
    sources = sources_for(YARDSTICK["KERNELS"][name], harness.GPUS[gpu])
    assert sources
    for source in sources:
        (tmp_path / "valid.spv").write_bytes(source.binary)
        run(tmp_path, "spirv-val", "--target-env", "spv1.2", "valid.spv")
        assert_compiles_without_spills(tmp_path, source, gpu)


def sources_for(builder, limits):
    """The modules of a workload at its GPU sizes and dtypes, on memory that is never touched."""
    sources = []

    class Recorder(XpuTarget):
        device_type = "cpu"
        is_emulated = True

        @classmethod
        def status(cls):
            return Status(Availability.NATIVE, "records kernels, and runs none")

        def toolchain(self):
            return "none"

        def build(self, sources, workshop):
            return [source.binary for source in sources]

        def load(self, source, artifact):
            sources.append(source)
            return lambda *arguments: None

        def library(self, op, buffers):
            return (lambda *arguments, out: out) if op.endswith(".out") else None

    def untouched(x):
        return torch.empty_like(x, device="cpu").requires_grad_(x.requires_grad)

    Recorder.limits = limits
    work = builder("meta")
    inputs = [untouched(x) for x in work.inputs]
    with registry.supplied("recorder", Recorder), torch.set_grad_enabled(work.train):
        output = support.compiled(work.program, "recorder")[0](*inputs)
        if work.train:
            leaves = [x for x in inputs if x.requires_grad]
            torch.autograd.grad(output, leaves, torch.empty_like(output))
    return sources


def oclgrind(folder, kernel: Kernel, source, sizes):
    """What Oclgrind reports of one launch on buffers that are not a byte too long."""
    (folder / "module.spv").write_bytes(source.binary)
    run(folder, "llvm-spirv-14", "-r", "--spirv-target-env=CL1.2", "module.spv", "-o", "module.bc")
    numbers, group = [sizes[size.name] for size in kernel.sizes], source.facts["group_size"]
    items = formulas.evaluate(source.facts["groups"], numbers) * group
    lines = ["module.bc", source.facts["entry"], f"{items} 1 1", f"{group} 1 1"]
    for buffer in kernel.buffers:
        lines.append(f"<size={buffer.numel.evaluate(sizes) * buffer.dtype.itemsize} uchar fill=1>")
    lines += [f"<size=8 long> {number}" for number in numbers]
    (folder / "launch.sim").write_text("\n".join(lines) + "\n")
    checks = "--data-races", "--uniform-writes", "--max-errors", "3", "--num-threads", "1"
    return run(
        folder, "oclgrind-kernel", *checks, "--local-mem-size", "131072", "launch.sim"
    ).strip()


NO_SUBGROUPS = replace(PVC, subgroup_sizes=(), max_group_size=32)
needs_oclgrind = harness.needs("oclgrind-kernel", "oclgrind")
needs_translator = harness.needs("llvm-spirv-14", "llvm-spirv-14")


@needs_oclgrind
@needs_translator
@pytest.mark.parametrize("name", samples.REDUCTIONS | samples.SCANS | samples.TRANSPOSES)
def test_oclgrind_finds_no_data_race_and_no_stray_access(name, tmp_path):
    all_sizes, text = samples.ALL[name]
    for kernel, source in launches(text, NO_SUBGROUPS):
        for sizes in all_sizes[:2]:
            assert oclgrind(tmp_path, kernel, source, sizes) == ""


@needs_oclgrind
@needs_translator
def test_oclgrind_would_notice_a_missing_barrier_or_a_short_buffer(tmp_path, monkeypatch):
    sizes, text = samples.ALL["transpose"]
    ((kernel, source),) = launches(text, NO_SUBGROUPS)
    with monkeypatch.context() as patch:
        patch.setattr(emitter.Function, "barrier", lambda *_: None)
        broken = emitter.emit(kernel, schedules.candidates(NO_SUBGROUPS)[0])
    assert "data race" in oclgrind(tmp_path, kernel, broken, sizes[0])
    output = next(access.buffer for access in kernel.accesses if isinstance(access, Store))
    monkeypatch.setitem(vars(output), "numel", output.numel - 1)
    assert "Invalid write" in oclgrind(tmp_path, kernel, source, sizes[0])
