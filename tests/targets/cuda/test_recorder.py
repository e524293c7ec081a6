"""A recording owns all that it touches, and harms nobody else's."""

import gc
import threading
import weakref
from pathlib import Path

import support
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from processes import python

from polyfuse.core.plugins import registry

CASES = Path(__file__).parents[2] / "cases"
MATMULS = {"aten.mm.out", "aten.addmm.out"}
MIB = 1 << 20


def recorded(function):
    return support.compiled(function, "cuda", mode="reduce-overhead")[0]


def operands(gpu):
    """cuBLAS splits a long sum with a small result, through its workspace. These sums are exact."""
    shapes = (64, 65536), (64, 65536), (64,)
    return [(torch.rand(shape, device=gpu) < 0.02).bfloat16() for shape in shapes]


def matmuls(x, w, bias):
    """The second is cuBLASLt's."""
    return x @ w.t(), F.linear(w, x, bias)


def free_workspaces():
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()


def assert_writes_only_its_own(gpu, work):
    """New tensors take the place of whatever was freed."""
    sizes = *[32] * 6, 20, 20, 8, *[1] * 8
    others = [torch.full((mib * MIB,), 7, dtype=torch.uint8, device=gpu) for mib in sizes]
    work()
    assert all(bool((tensor == 7).all()) for tensor in others)


def recorder_of(gpu):
    return type(registry.select("cuda", gpu).target)(gpu)._recorder


def test_the_fault_cases_pass(gpu):
    assert " 0 failed" in python(CASES / "faults.py", CASES / "gpu_faults.py").stdout


def test_workspaces_outlive_being_freed(gpu, replays):
    first, second = recorded(lambda *x: matmuls(*x)[::-1]), recorded(matmuls)
    inputs = operands(gpu)
    for _ in range(2):
        first(*inputs), second(*inputs)
    replays.clear()
    free_workspaces()
    assert_writes_only_its_own(gpu, lambda: second(*inputs))
    torch.testing.assert_close(second(*inputs), matmuls(*inputs), rtol=0, atol=0)
    assert len(replays) == 2


def test_so_do_those_of_autograds_thread(gpu, replays):
    def function(x, w):
        return x.t() @ w

    fast, (a, b, _) = recorded(function), operands(gpu)
    x, w = a.requires_grad_(), b[:, :64].clone().requires_grad_()
    seed = b.t().contiguous()

    def gradients(run):
        return torch.autograd.grad(run(x, w), (x, w), seed)

    for _ in range(3):
        gradients(fast)
    free_workspaces()
    assert_writes_only_its_own(gpu, lambda: gradients(fast))
    torch.testing.assert_close(gradients(fast), gradients(function), rtol=0, atol=0)
    assert len(replays) == 8


def test_recordings_share_one_workspace_that_is_never_unmapped(gpu):
    recorder, inputs, kept, streams = recorder_of(gpu), operands(gpu), [], set()

    def run(inputs):
        streams.add(torch.cuda.current_stream().cuda_stream)
        return matmuls(*inputs)

    matmuls(*inputs)
    free_workspaces()
    before = torch.cuda.memory_reserved()
    for _ in range(12):
        kept.append(recorder.capture(run, inputs, MATMULS))
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    # No workspace was allocated during a capture, or its stream would have been given up.
    assert len(streams) == 1
    assert 4 * MIB < torch.cuda.memory_reserved() - before < (12 * 2 + 2 * 32 + 8) * MIB
    pool = torch.cuda.memory_snapshot(recorder._workspaces)
    assert sum(segment["total_size"] for segment in pool) >= 4 * MIB
    del kept[:-1]
    free_workspaces()
    assert_writes_only_its_own(gpu, kept[0].graph.replay)
    torch.testing.assert_close(tuple(kept[0].outputs), matmuls(*inputs), rtol=0, atol=0)


def test_a_workspace_that_is_freed_during_a_capture_reaches_no_other(gpu):
    recorder, inputs, streams = recorder_of(gpu), operands(gpu), []

    def run(inputs):
        streams.append(torch.cuda.current_stream().cuda_stream)
        if len(streams) == 1:
            torch._C._cuda_clearCublasWorkspaces()
        return matmuls(*inputs)

    matmuls(*inputs)
    first, second = (recorder.capture(run, inputs, MATMULS) for _ in range(2))
    first.graph.replay()
    del first
    free_workspaces()
    assert_writes_only_its_own(gpu, second.graph.replay)
    torch.testing.assert_close(tuple(second.outputs), matmuls(*inputs), rtol=0, atol=0)
    assert streams[0] != streams[1]


def test_the_stream_is_none_of_torchs(gpu):
    def run(inputs):
        return [torch.cuda.current_stream().cuda_stream]

    (stream,) = recorder_of(gpu).capture(run, [], ()).outputs
    pooled = {torch.cuda.Stream(priority=p).cuda_stream for p in (0, -1) for _ in range(64)}
    assert stream not in {0, *pooled}


def test_a_users_graph_keeps_its_workspace(gpu, replays):
    inputs, stream, graph = operands(gpu), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        matmuls(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = matmuls(*inputs)
    gc.collect()
    theirs = {x["address"] for x in torch.cuda.memory_snapshot() if is_used_on(x, stream)}
    fast = recorded(matmuls)
    for _ in range(3):
        fast(*inputs)
    assert theirs and len(replays) == 2
    del fast
    replays.clear()
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    assert theirs <= {x["address"] for x in torch.cuda.memory_snapshot() if is_used_on(x, stream)}
    assert_writes_only_its_own(gpu, graph.replay)
    torch.testing.assert_close(outputs, matmuls(*inputs), rtol=0, atol=0)


def is_used_on(segment, stream):
    return segment["stream"] == stream.cuda_stream and segment["allocated_size"] >= 4 * MIB


def test_replays_and_eager_code_run_side_by_side_on_any_streams(gpu, replays):
    fast, streams = recorded(matmuls), [torch.cuda.Stream() for _ in range(4)]
    inputs = [operands(gpu) for _ in streams]
    wanted, results = [matmuls(*x) for x in inputs], []
    fast(*inputs[0])
    torch.cuda.synchronize()
    for turn in range(20):
        for at, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if turn == 10:  # So that the rest are queued, and then start together.
                    torch.cuda._sleep(100_000_000)
                results.append((at, torch.stack((matmuls, fast)[at % 2](*inputs[at]))))
    torch.cuda.synchronize()
    assert all(torch.equal(got, torch.stack(wanted[at])) for at, got in results)
    assert len(replays) == 38


def test_a_thread_warms_its_libraries_up_before_it_records(gpu, replays):
    fast, results = recorded(lambda x, w: F.conv2d(x, w).relu()), []
    x, w = torch.randn(2, 16, 9, 9, device=gpu), torch.randn(8, 16, 3, 3, device=gpu)
    want = fast(x, w)
    thread = threading.Thread(target=lambda: results.extend(fast(x, w).clone() for _ in range(3)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [want] * 3)
    assert len(replays) == 2


def test_kernels_for_a_misaligned_input_are_tuned_outside_the_capture(gpu, replays):
    fast, programs = support.compiled(lambda x: x.sin() * 3, "cuda", mode="max-autotune")
    memory = torch.randn(MIB + 1, device=gpu)  # Too large to be copied in.
    for x in (memory[:-1], *[memory[1:]] * 3):
        support.assert_same(fast(x), x.sin() * 3)
    assert len(replays) == 2 and not programs[0].notes


@triton.jit
def doubled(x, out):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at) * 2)


def test_a_users_kernel_stays_loaded(gpu, replays):
    def function(x):
        doubled[(1,)](x, out := torch.empty_like(x))
        return out + 1

    fast, x = recorded(function), torch.randn(64, device=gpu)
    fast(x), fast(x)
    builds = [weakref.ref(b) for cache in doubled.device_caches.values() for b in cache[0].values()]
    doubled.device_caches.clear()
    gc.collect()
    assert builds and all(build() is not None for build in builds)
    support.assert_same(fast(x), x * 2 + 1)
    assert len(replays) == 2


def test_a_fault_record_outlives_its_program(gpu):
    record = weakref.ref(registry.select("cuda", gpu).target.fault_record(4))
    gc.collect()
    assert record().is_pinned()


PREAMBLE = """
import pytest, torch
from polyfuse.core.plugins import registry
from polyfuse.targets.cuda.recorder import Uncapturable
x = torch.ones(1 << 24, device="cuda")
recorder = registry.select("cuda", x.device).target._recorder
"""
DROPPED_IN_FLIGHT = """
captured = recorder.capture(lambda _: [x.copy_(x + 1)], [], ())
torch.cuda.synchronize()
torch.cuda.empty_cache()
torch.cuda._sleep(500_000_000)
captured.graph.replay()
del captured
torch.cuda.empty_cache()
assert bool((x == 2).all())
"""
INVALIDATED = """
with pytest.raises(Uncapturable):
    recorder.capture(lambda _: [x + 1, torch.cuda.current_stream().synchronize()], [], ())
assert torch.rand(9, device="cuda").std() > 0
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 2 * x.nbytes
captured = recorder.capture(lambda _: [x + 2], [], ())
captured.graph.replay()
assert bool((captured.outputs[0] == 3).all())
"""


def test_a_dropped_recording_is_not_unmapped_under_its_last_replay(gpu):
    python(
        "-c", PREAMBLE + DROPPED_IN_FLIGHT, env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    )


def test_a_capture_that_the_driver_invalidates_leaves_torch_usable(gpu):
    python("-c", PREAMBLE + INVALIDATED)
