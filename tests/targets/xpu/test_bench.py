"""The bench that runs the target's modules on an NVIDIA GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from targets.cuda.test_open_cases import sanitized
from targets.xpu import harness, samples
from xpu_bench import target, translation

from polyfuse.sdk import Availability

H100 = target.limits_of(132, (16, 32))
STATUS = target.BenchTarget.status()
ON_A_GPU = pytest.mark.skipif(STATUS.availability is not Availability.NATIVE, reason=STATUS.detail)
NAMES = "xpu_bench.target:BenchTarget", "xpu_bench.target:ArcBenchTarget"
PROCESSES = str(min(8, os.cpu_count()))


@harness.needs("llvm-spirv-14", "llvm-spirv-14")
@harness.needs("llc-14", "llvm-14")
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton brings ptxas")
@pytest.mark.parametrize(
    ("text", "sign"),
    [
        (samples.ALL["broadcast"][1], "cvt.rn.bf16x2.f32"),
        (samples.ALL["atomics"][1], "atom.add.f32"),
        (samples.ALL["row_scan"][1], "shfl.sync.idx"),
        (samples.matmul("bf16", 9, 16, 64), "ld.global.nc.v4.u32"),
    ],
    ids=["bf16", "atomics", "shuffles", "matrix_units"],
)
def test_modules_become_cubins(text, sign, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, source = harness.launches(*harness.flat_kernels(text, H100), H100)[0]
    shared, _, cubin = translation.build(source.binary, source.facts["entry"], 90).partition(b"\n")
    assert cubin.startswith(b"\x7fELF") and int(shared) == source.facts["local_bytes"]
    assert sign in Path("kernel.ptx").read_text()


@pytest.mark.gpu
@ON_A_GPU
@pytest.mark.parametrize("name", NAMES)
def test_the_quick_suite_passes_on_real_warps(name):
    command = [sys.executable, "-m", "polyfuse", "conform", "--quick", "--target", name]
    command += ["-n", PROCESSES]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.gpu
@ON_A_GPU
@pytest.mark.parametrize(
    ("tool", "name"), [("memcheck", NAMES[0]), ("racecheck", "xpu_bench.racecheck:BenchTarget")]
)
def test_compute_sanitizer_finds_nothing_in_the_quick_suite(tool, name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    command = ["polyfuse", "conform", "--quick", "--target", name, "-n", PROCESSES]
    assert "no failures" in sanitized(tool, "all", *command)
