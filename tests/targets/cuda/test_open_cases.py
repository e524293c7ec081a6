"""The regression cases on a GPU: as they are, on misaligned views, and under compute-sanitizer."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from polyfuse_conformance.bench import Bench
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.programs import matmuls
from polyfuse_conformance.records import Settings

import polyfuse
from polyfuse.core.ir.program import Call

FOLDER = Path(__file__).parents[2] / "cases"
CASES = runpy.run_path(str(FOLDER / "open_cases.py"))["CASES"]
check = runpy.run_path(str(FOLDER / "replay.py"))["check"]
# Experts may be left to the library, whose matmuls crash under racecheck.
MATMULS = {case.name: case for case in matmuls.cases() if "expert" not in case.name}


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("POLYFUSE_STRICT", "1")
    monkeypatch.setenv("POLYFUSE_CHECKED", "0")  # So that a case's own setting is undone.


def misaligned(build):
    """The case with each input one element further into its storage, and aliases kept."""

    def shifted(tensor, moved):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in moved:
            whole = tensor.new_empty(0).set_(storage).detach()
            moved[storage.data_ptr()] = torch.cat([whole.new_zeros(1), whole])
        layout = tensor.shape, tensor.stride(), tensor.storage_offset() + 1
        return moved[storage.data_ptr()].as_strided(*layout).requires_grad_(tensor.requires_grad)

    def build_shifted(device):
        program, calls = build(device)
        moved = {}
        return program, [tuple(shifted(tensor, moved) for tensor in call) for call in calls]

    return build_shifted


@pytest.mark.parametrize("name", CASES)
def test_case(gpu, name):
    check(*CASES[name], "polyfuse", "cuda")


@pytest.mark.parametrize("name", CASES)
def test_misaligned(gpu, name, never_realigned):
    build, options = CASES[name]
    check(misaligned(build), options, "polyfuse", "cuda")


@pytest.mark.parametrize("name", MATMULS)
def test_matmul_alone(gpu, name, monkeypatch):
    """For racecheck, under which cuBLAS crashes. Conformance compares these values with eager's."""

    def run_alone(trial, *inputs):
        trial.attempt(*inputs)
        polyfuse.synchronize()
        (program,) = trial.programs
        assert any(step.kernel.nodes for step in program.kernels)
        assert not [x.op for x in program.program.steps if isinstance(x, Call)]

    monkeypatch.setattr(Trial, "check", run_alone)
    MATMULS[name].run(Bench(Settings("cuda")))


@pytest.mark.parametrize(
    ("tool", "tests"),
    [
        ("memcheck", "test_open_cases.py::test_case"),
        ("racecheck", "test_open_cases.py::test_case"),
        ("racecheck", "test_open_cases.py::test_matmul_alone"),
        ("memcheck", "test_matmuls.py"),
        ("memcheck", "test_fused_matmuls.py"),
        ("memcheck", "test_short_sorts.py"),
    ],
)
def test_compute_sanitizer_finds_nothing(gpu, tool, tests):
    command = ["pytest", "-q", "-m", "gpu", f"{Path(__file__).parent}/{tests}"]
    assert "skipped" not in sanitized(tool, "application-only", *command)


@pytest.mark.parametrize("cases", ["programs/matmul/*", "programs/attention/*"])
def test_memcheck_finds_nothing_in_conformance(gpu, cases):
    command = ["polyfuse", "conform", "--target", "cuda", "--case", cases]
    assert "no failures" in sanitized("memcheck", "all", *command)


def sanitized(tool, processes, *module):
    """What a Python module prints, once compute-sanitizer has found no fault in its kernels."""
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    # By default it gives up on a process that has not used the GPU after ten seconds.
    sanitizer += ["--launch-timeout", "600", "--target-processes", processes]
    sanitizer += ["--max-connections", "256"]  # By default it follows ten processes.
    # NVIDIA's Python bindings, which torch's tests may import, probe for functions by failing.
    sanitizer += ["--report-api-errors", "no"]
    # Eager's own kernels have mangled names, or cuBLAS's.
    sanitizer += ["--kernel-name-exclude", "kns=_Z", "--kernel-name-exclude", "kns=nvjet"]
    # With no caching, each tensor has its own bounds.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*sanitizer, sys.executable, "-m", *module]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "SUMMARY: 0 " in result.stdout
    return result.stdout
