"""Every layout gives the reference's results, under the CPU's schedule and under the GPU's."""

import pytest
import torch
from targets.xpu import harness, samples

from polyfuse.core.ir.parser import parse
from polyfuse.targets.xpu import schedules
from polyfuse.targets.xpu.schedules import Limits

PVC = harness.GPUS["pvc"]


def check(name, target):
    all_sizes, text = samples.ALL[name]
    compiled = harness.build(parse(text), target)
    for sizes in all_sizes:
        harness.assert_matches_reference(compiled, harness.random_inputs(compiled.program, sizes))


@harness.needs_runtime
@pytest.mark.parametrize("limits", [None, PVC], ids=["own", "gpu"])
@pytest.mark.parametrize("name", samples.ALL)
def test_default_schedule_matches_the_reference(name, limits):
    check(name, harness.selected(limits))


@harness.needs_runtime
@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "candidate"),
    [(None, 1), (None, -1), *((PVC, n) for n in range(1, len(schedules.candidates(PVC))))],
)
@pytest.mark.parametrize("name", samples.ALL)
def test_every_candidate_matches_the_reference(name, limits, candidate):
    check(name, harness.selected(limits, candidate))


@harness.needs_runtime
@pytest.mark.parametrize("limits", [None, PVC], ids=["own", "gpu"])
def test_a_sum_far_longer_than_its_hint_stays_accurate(limits):
    program = parse("""
size n >= 2 hint 8
kernel k(x: f32[n]) -> (y: f32[]):
  parallel:
    for j < n:
      total = reduce add(x[j])
    y[] = total
""")
    x = torch.full((1 << 18,), 0.1, device=harness.DEVICE)
    (total,) = harness.build(program, harness.selected(limits))([x])
    assert total.item() == pytest.approx(0.1 * len(x), rel=5e-6)


def test_work_groups_stay_within_the_limits_of_the_device():
    small = Limits("small", True, 24, 192, (8,), 1 << 15, has_fp64=False)
    assert {(s.group_size, s.subgroup_size) for s in schedules.candidates(small)} == {(128, 1)}
    assert {s.group_size for s in schedules.candidates(PVC)} == {128, 256, 512, 1024}


@pytest.mark.parametrize(
    ("name", "launches", "sign"),
    [
        ("split_whole", 2, "OpSubgroupShuffleINTEL"),
        ("split_columns", 2, "OpControlBarrier"),
        ("transposed_store", 1, "tiles of 32"),
        ("row_scan", 1, "OpSubgroupShuffleINTEL"),
        ("atomics", 1, "OpAtomicFAddEXT"),
    ],
)
def test_gpu_kernels_have_the_shape_of_their_kind(name, launches, sign):
    (kernel,) = harness.flat_kernels(samples.ALL[name][1], PVC)
    sources = [source for _, source in harness.launches(kernel, PVC)]
    assert len(sources) == launches
    assert sign in sources[0].text
