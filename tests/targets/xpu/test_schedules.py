"""Every layout gives the reference's results, under the CPU's schedule and under the GPU's."""

import random
from dataclasses import asdict, replace

import pytest
import torch
from targets.xpu import harness, samples

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import Launch, Reduce
from polyfuse.targets.xpu import emitter, gpu_layouts, schedules
from polyfuse.targets.xpu.limits import Limits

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
    ("limits", "candidate"), [(None, 1), (None, -1), *((PVC, n) for n in (1, 2, 3, -1))]
)
@pytest.mark.parametrize("name", samples.ALL)
def test_every_candidate_matches_the_reference(name, limits, candidate):
    check(name, harness.selected(limits, candidate))


@harness.needs_runtime
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_any_layout_of_the_space_matches_the_reference(seed):
    """The cost model picks few of them for tensors that are this small."""
    rng, target = random.Random(seed), harness.selected(PVC)
    limits = target.target.limits

    def fitting(kernel, nest):
        candidates = [(x, y) for x in gpu_layouts.forms(nest) for y in gpu_layouts.layouts(x, [64])]
        candidates += 20 * [*gpu_layouts.tiles(nest, limits, 64)]
        rng.shuffle(candidates)
        for form, layout in candidates:
            settings = {"subgroup_size": 16, "nests": [["Layout", asdict(layout)]]}
            launch = Launch(replace(kernel, nests=(form,)), settings)
            source = emitter.emit(launch, limits)
            if source.facts["local_bytes"] <= 1 << 15 and len(source.binary) < 100_000:
                return launch

    target.target.schedules = lambda kernel: [[fitting(kernel, nest) for nest in kernel.nests]]
    names = sorted(samples.ALL.keys() - samples.LONG.keys())
    for name in names if seed else rng.sample(names, 8):
        check(name, target)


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


@pytest.mark.parametrize("name", ["columns_with_a_local_array", "row_scan", "sums_across_rows"])
def test_every_schedule_stays_within_the_limits_of_a_small_device(name):
    small = Limits("small", True, 24, 192, (8,), 1 << 15, has_fp64=False)
    (kernel,) = harness.flat_kernels(samples.ALL[name][1], small)
    for launch in (x for schedule in schedules.Schedules(kernel, small) for x in schedule):
        source = emitter.emit(launch, small)
        assert source.facts["group_size"] <= 128 and source.facts["local_bytes"] <= 1 << 15
        assert "Subgroup" not in source.text


@pytest.mark.parametrize(
    ("name", "launches", "sign"),
    [
        ("split_whole", 2, "OpSubgroupShuffleINTEL"),
        ("long_scan", 2, "OpSubgroupShuffleINTEL"),
        ("transpose", 1, "OpControlBarrier"),
        ("row_scan", 1, "OpSubgroupShuffleINTEL"),
        ("atomics", 1, "OpAtomicFAddEXT"),
    ],
)
def test_gpu_kernels_have_the_shape_of_their_kind(name, launches, sign):
    sources = default_sources(samples.ALL[name][1])
    assert len(sources) == launches
    assert sign in sources[0].text


def default_sources(text):
    (kernel,) = harness.flat_kernels(text, PVC)
    return [source for _, source in harness.launches(kernel, PVC)]


def test_sums_across_rows_stay_in_registers_with_no_atomics():
    partial, _ = default_sources(samples.ALL["sums_across_rows"][1])
    assert "OpAtomic" not in partial.text and "workers=0" not in partial.text


def test_the_reductions_of_a_stage_share_their_barrier_and_a_rows_stores_need_none():
    (source,) = default_sources("""
kernel k(x: f32[500, 8192]) -> (y: f32[500, 2]):
  parallel i < 500:
    for j < 8192:
      total = reduce add(x[i, j])
      top = reduce max(x[i, j])
    y[i, 0] = total
    y[i, 1] = top
""")
    assert source.text.count("OpControlBarrier") == 1


@pytest.mark.parametrize(("columns", "is_wide"), [(4096, True), (4099, False)])
def test_lanes_are_neighbours_only_where_rows_are_aligned(columns, is_wide):
    """Otherwise the work-items are, so that narrow accesses coalesce."""
    (source,) = default_sources(f"""
kernel k(x: bf16[9000, {columns}], s: f32[9000]) -> (y: bf16[9000, {columns}]):
  parallel i < 9000:
    for j < {columns}:
      top = reduce max(f32(x[i, j]))
    for j < {columns}:
      y[i, j] = bf16(f32(x[i, j]) - top)
""")
    assert ("OpLoad %i16x" in source.text) == is_wide


@pytest.mark.parametrize(("store", "is_jammed"), [("=", True), ("add=", False)])
def test_pairs_of_rows_share_their_loads_only_if_a_row_may_be_repeated(store, is_jammed):
    text = samples.ALL["distances"][1].replace(") -> (", ", ").replace("] = ", f"] {store} ")
    ((kernel, _),) = harness.launches(*harness.flat_kernels(text, PVC), PVC)
    assert (sum(isinstance(x, Reduce) for x in kernel.statements()) > 1) == is_jammed


@harness.needs_runtime
def test_indices_stay_narrow_only_while_the_scratch_of_a_split_is():
    program = parse("""
size n >= 0 hint 2
size m >= 0 hint 4000000
kernel k(x: f32[n, m]) -> (y: f32[n]):
  parallel i < n:
    for j < m:
      total = reduce add(x[i, j])
    y[i] = total
""")
    (step,) = harness.build(program, harness.selected(PVC)).kernels
    for sizes, holds in ({"n": 2, "m": 1 << 22}, True), ({"n": 1 << 28, "m": 2}, False):
        assert all(x.evaluate(sizes) >= 0 for x in step.flat.assumptions)
        assert all(x.evaluate(sizes) >= 0 for x in step.assumptions) == holds


@harness.needs_runtime
def test_the_scratch_of_a_split_cannot_outgrow_a_kernel_whose_buffers_are_bounded():
    program = parse("""
size n >= 0 hint 2
kernel k(n, x: f32[4000000]) -> (y: f32[min(n, 1000000000)]):
  parallel i < min(n, 1000000000):
    for j < 4000000:
      total = reduce add(x[j] * index(i, f32))
    y[i] = total
""")
    compiled = harness.build(program, harness.selected(PVC))
    (usual,), (general,) = compiled.kernels, compiled._general_build.kernels
    assert usual.built.kernel.narrow and len(usual.built.schedule) == 2
    assert any(x.evaluate({"n": 1 << 28}) < 0 for x in usual.assumptions)
    assert not general.built.kernel.narrow and not general.assumptions
