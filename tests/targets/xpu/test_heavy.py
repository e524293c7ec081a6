"""The large models' workloads give eager's results, and write out no weights and no scores."""

import importlib

import pytest
import support
import torch
from attention_support import WARNINGS
from targets.xpu import harness, workloads
from targets.xpu.vendor_tools import assert_compiles_without_spills

from polyfuse.core.ir.buffer import Role

HEAVY = workloads.builders("heavy")
# Those that would hold a matrix of weights or scores, and the elements of the smallest such.
MATRICES = {
    **dict.fromkeys(("int4_mlp_1_row", "int4_mlp_16_rows", "int8_mlp_8_rows"), 2048 * 8192),
    **dict.fromkeys(("decode_1_int4", "decode_8_int8"), 1024 * 256),
    "experts": 32 * 1024 * 512,
    "capped_attention_train": 4 * 1024 * 1024,
    "packed_documents_flex": 4 * 2048 * 2048,
    "decode_attention": 4 * 32 * 4096,
}

pytestmark = [WARNINGS, pytest.mark.slow]


@pytest.fixture
def race(monkeypatch):
    monkeypatch.syspath_prepend(workloads.FOLDER)
    return importlib.import_module("race")


@harness.emulated
@pytest.mark.parametrize("name", HEAVY)
def test_workload_agrees_with_eager_and_keeps_its_matrices_out_of_memory(name, race):
    torch.compiler.reset()
    ours, eager = (race.Runner("eager", HEAVY[name], "cpu") for _ in range(2))
    ours.program, programs = support.compiled(ours.program, "xpu")
    assert race.agrees(ours.outcome(), eager.outcome(), ours.error_limit, ours.work.train)
    made = [root for p in programs for step in p.program.steps for root in step.writes]
    made += [
        x for p in programs for k in p.kernels for s in k.built.schedule for x in s.kernel.writes
    ]
    largest = max(
        (root for root in made if root.role is not Role.INPUT), key=lambda x: x.numel.hint
    )
    assert largest.numel.hint < MATRICES.get(name, torch.inf), largest


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.parametrize("gpu", harness.GPUS)
@pytest.mark.parametrize("name", HEAVY)
def test_workload_compiles_without_spills(name, gpu, tmp_path):
    _, sources = workloads.recorded(HEAVY[name], harness.GPUS[gpu])
    assert sources
    for source in sources:
        assert_compiles_without_spills(tmp_path, source, gpu)
