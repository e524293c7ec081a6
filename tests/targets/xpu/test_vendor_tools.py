"""The GPU's modules, as Khronos' assembler, Intel's GPU compiler and Oclgrind see them."""

import re
from dataclasses import replace

import pytest
from targets.xpu import harness, samples, workloads
from targets.xpu.vendor_tools import assert_compiles_without_spills, launches, ocloc, run

from polyfuse.sdk import Kernel, Store
from polyfuse.targets.xpu import emitter, formulas

PVC = harness.GPUS["pvc"]
BENCHMARKS = workloads.builders("workloads")
WITH_IMPORTS = {"matmul": (samples.STATIC, samples.matmul("bf16", 40, 50, 60))}
ANY_NAN = """
kernel k(x: f16[1, 1024, 1024]) -> (y: bool[]):
  parallel:
    for a < 1024, b < 1024:
      v = f32(x[0, a, b])
      found = reduce or(v != v)
    y[] = found
"""


def canonical(folder, name):
    """A module's disassembly, with ids numbered in the order of their first use."""
    text = run(folder, "spirv-dis", "--raw-id", "--no-header", "--no-indent", name)
    numbers = {}
    return re.sub(r"%\d+", lambda id: f"%{numbers.setdefault(id[0], len(numbers))}", text)


@harness.needs("spirv-as", "spirv-tools")
@pytest.mark.parametrize("name", samples.ALL | WITH_IMPORTS)
def test_the_listing_assembles_to_the_same_valid_module(name, tmp_path):
    for _, source in launches(
        (samples.ALL | WITH_IMPORTS)[name][1], replace(PVC, converts_bf16=False)
    ):
        (tmp_path / "ours.spv").write_bytes(source.binary)
        (tmp_path / "listing").write_text(source.text)
        run(tmp_path, "spirv-val", "--target-env", "spv1.2", "ours.spv")
        run(tmp_path, "spirv-as", "--target-env", "spv1.2", "listing", "-o", "theirs.spv")
        assert canonical(tmp_path, "ours.spv") == canonical(tmp_path, "theirs.spv")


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
@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_yardsticks_kernels_compile_without_spills(name, gpu, tmp_path):
    _, sources = workloads.recorded(BENCHMARKS[name], harness.GPUS[gpu])
    assert sources
    for source in sources:
        assert_compiles_without_spills(tmp_path, source, gpu)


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


NO_SUBGROUPS = replace(harness.without_units(PVC), subgroup_sizes=(), max_group_size=32)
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
@pytest.mark.parametrize(
    "text",
    [
        samples.matmul("f32", 11, 19, 70, is_gated=True),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in samples.attention("f32", 9, 20, 40).values()
        ),
    ],
    ids=["matmul", "forward", "queries", "keys"],
)
def test_oclgrind_finds_no_data_race_in_tiles(text, tmp_path):
    for kernel, source in launches(text, replace(NO_SUBGROUPS, max_group_size=64)):
        assert oclgrind(tmp_path, kernel, source, {}) == ""


@needs_oclgrind
@needs_translator
def test_oclgrind_would_notice_a_missing_barrier_or_a_short_buffer(tmp_path, monkeypatch):
    sizes, text = samples.ALL["transpose"]
    ((kernel, source),) = launches(text, NO_SUBGROUPS)
    with monkeypatch.context() as patch:
        patch.setattr(emitter.Function, "barrier", lambda *_: None)
        ((_, broken),) = launches(text, NO_SUBGROUPS)
    assert "data race" in oclgrind(tmp_path, kernel, broken, sizes[0])
    output = next(access.buffer for access in kernel.accesses if isinstance(access, Store))
    monkeypatch.setitem(vars(output), "numel", output.numel - 1)
    assert "Invalid write" in oclgrind(tmp_path, kernel, source, sizes[0])
