"""Kernels with `wgmma` avoid two faults of ptxas. On a GPU, conformance has the values."""

import os
import re

import pytest
import triton

from polyfuse.targets.cuda import builder

# With a cast in the loop, Triton takes the left operand from registers.
TEXT = """
import triton
import triton.language as tl

@triton.jit
def k(a, b, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros([64, 64], tl.float32)
    for step in range(8):
        left, right = tl.load(a + at + 4096 * step), tl.load(b + at + 4096 * step)
        total = tl.dot(left.to(tl.bfloat16), right, total)
    tl.store(out + at, total)
"""
FACTS = {"alignments": [16] * 3, "round_sizes": [], "warps": 4, "stages": 3}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives the PTX that was assembled, and the assembler's version."""
    monkeypatch.chdir(tmp_path)
    backend, seen = triton.backends.backends["nvidia"].compiler, []
    assemble = backend.make_cubin

    def make_cubin(self, ptx, *rest):
        seen.append((ptx, triton.knobs.nvidia.ptxas.version))
        return assemble(self, ptx, *rest)

    monkeypatch.setattr(backend, "make_cubin", make_cubin)

    def run(left, **facts):
        facts = {**FACTS, "types": [left, "*bf16", "*fp32"], **facts}
        builder.compile_kernel("k", TEXT, facts, 90)
        return seen[-1]

    return run


def in_flight(ptx):
    return max(map(int, re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", ptx)))


def test_ptxas_12_8_never_assembles_wgmma(build):
    ptx, version = build("*bf16")
    assert "wgmma" in ptx and tuple(map(int, version.split("."))) > (12, 8)


def test_a_newer_default_is_kept(build, monkeypatch, tmp_path):
    """Inductor names torch's own in the environment, and Triton then writes PTX for that one."""
    newer = triton.knobs.nvidia.ptxas_blackwell
    older = tmp_path / "ptxas"
    older.write_text("#!/bin/sh\necho release 12.9; exit $(($# > 1))\n")
    older.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", newer.path)
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(older))
    ptx, version = build("*bf16")
    assert "wgmma" in ptx and version == newer.version


@pytest.mark.parametrize(("left", "most"), [("*bf16", 1), ("*i8", 0)])
def test_only_operands_in_shared_memory_stay_in_flight(build, left, most):
    assert in_flight(build(left)[0]) == most


def test_a_driver_that_is_too_old_for_the_newer_assembler_gets_mma(build):
    ptx, _ = build("*bf16", cuda=11)
    assert "wgmma" not in ptx and "mma.sync" in ptx and "DISABLE_MMA_V3" not in os.environ
