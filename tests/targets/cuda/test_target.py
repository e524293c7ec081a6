import subprocess
import sys
import threading
import time
import warnings
from types import SimpleNamespace

import pytest
import support
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import polyfuse
from polyfuse.core.build.workshop import Workshop
from polyfuse.core.plugins import registry
from polyfuse.sdk import PolyfuseWarning
from polyfuse.targets.cuda import builder, driver

SCALE = """
size n hint 4096
kernel k(x: bf16[3, n], w: bf16[n]) -> (y: bf16[3, n]):
  parallel i < 3, j < n:
    y[i, j] = bf16(f32(x[i, j]) * f32(w[j]) + 1.0)
"""


@pytest.fixture
def source(agrees, insist):
    insist(lambda x: x[0].settings["nests"][0]["rows"][-1] >= 8 * 32 * x[0].settings["warps"])
    inputs = torch.randn(3, 40).bfloat16(), torch.randn(40).bfloat16()
    return agrees(SCALE, torch.device("cpu"), inputs).kernels[0].sources[0]


def test_without_a_gpu_kernels_are_still_built_for_sm_80_and_sm_90(source):
    with Workshop(300) as workshop:
        (artifact,) = registry.select("cuda", torch.device("cpu")).target.build([source], workshop)
    cubins = driver.unpack(artifact)
    assert {entry["capability"] for entry, _ in cubins} == {80, 90}
    assert all(cubin.startswith(b"\x7fELF") for _, cubin in cubins)


def test_round_sizes_get_16_byte_accesses_and_nothing_is_contracted(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    general, special = builder.compile_kernel(source.name, source.text, source.facts, 90)
    assert "ld.global.v4.b32" in special.asm["ptx"] and "st.global.v4.b32" in special.asm["ptx"]
    assert ".v4." not in general.asm["ptx"]
    assert "fma" not in special.asm["ptx"] and ".ftz" not in special.asm["ptx"]


def test_a_plain_source_is_built_without_the_optimiser(source, tmp_path, monkeypatch):
    sizes = []
    for plain in (False, True):
        (folder := tmp_path / str(plain)).mkdir()
        monkeypatch.chdir(folder)
        facts = {**source.facts, "plain": plain}
        sizes.append(
            len(builder.compile_kernel(source.name, source.text, facts, 90)[0].asm["cubin"])
        )
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(("majors", "expected"), [((7,), "unavailable"), ((7, 8), "native")])
def test_the_target_is_unavailable_if_every_gpu_is_too_old(monkeypatch, majors, expected):
    gpus = [SimpleNamespace(name="A GPU", major=major, minor=5) for major in majors]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    assert registry.plugin("cuda").target_class.status().availability.value == expected


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(registry, "select", registry.Registry().select)


def test_asking_a_rocm_build_for_cuda_is_refused(rocm):
    with pytest.raises(polyfuse.TargetError, match=r"ROCm \(HIP 7.1.0\).*only NVIDIA"):
        polyfuse.compile(torch.relu, device="cuda")


@pytest.mark.parametrize("select", ["select", "select_to_load"])
def test_so_are_tensors_on_its_gpu(rocm, select):
    with pytest.raises(polyfuse.TargetError, match="ROCm"):
        getattr(registry, select)(None, torch.device("cuda", 0))


def test_and_calling_a_compiled_function_on_them(device, request):
    x, target = torch.ones(4, device=device), "cuda" if device.type == "cpu" else None
    # At its first compile Dynamo asks the GPU about itself, in other ways if it believes in ROCm.
    polyfuse.compile(lambda x: x - 1, target=target)(x)
    request.getfixturevalue("rocm")
    with pytest.raises(polyfuse.TargetError, match="ROCm"):
        polyfuse.compile(lambda x: x + 1, target=target)(x)


def test_build_workers_do_not_import_torch():
    modules = ", ".join(f"polyfuse.targets.cuda.{name}" for name in ("builder", "library"))
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_norm_and_its_gradient(device):
    x, w, b = (torch.randn(s, device=device, requires_grad=True) for s in ((37, 96), 96, 96))
    support.check(lambda x, w, b: F.layer_norm(x, (96,), w, b), x, w, b, target="cuda", grad=True)


def test_every_tuning_candidate_agrees_and_tuning_leaves_no_trace(slow_device):
    def step(x, y, counts):
        counts += 1
        return x.softmax(-1), (x + y.t()).relu(), x.sum(0), x.cumsum(1), x.amax()

    side = 1536 if slow_device.type == "cuda" else 96
    x, y = torch.rand(2, side, side, device=slow_device)
    counts = torch.zeros(5, dtype=torch.int64, device=slow_device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tuning", PolyfuseWarning)
        support.check(step, x, y, counts, target="cuda", mode="max-autotune-no-cudagraphs")


def test_a_measurement_leaves_out_the_time_of_a_slow_host(gpu):
    x = torch.zeros(8, device=gpu)

    def work():
        x.add_(1)
        time.sleep(0.002)
        x.add_(1)

    target = registry.select("cuda", gpu).target
    assert min(target.seconds(work) for _ in range(20)) < 0.002


def test_launches_go_to_the_current_stream_from_any_thread(gpu):
    fast, _ = support.compiled(lambda x: x * 2 + 1, "cuda")
    x, stream, results = torch.zeros(1 << 20, device=gpu), torch.cuda.Stream(), []
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        results.append(fast(x.fill_(3)))
    stream.synchronize()
    thread = threading.Thread(target=lambda: results.append(fast(x)))
    thread.start()
    thread.join()
    assert [result.unique().tolist() for result in results] == [[7.0], [7.0]]


def test_a_0_d_cpu_tensor_is_a_scalar_argument(gpu):
    fast, _ = support.compiled(lambda x, s: x * s, "cuda")
    x = torch.randn(77, device=gpu)
    for scale in (torch.tensor(2.0), torch.tensor(0.3)):
        support.assert_same(fast(x, scale), x * scale)


@triton.jit
def add_scaled(x, y, out, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + scale * tl.load(y + at, inside), inside)


tuned_add_scaled = triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 256)], key=["count"])


@pytest.mark.parametrize("form", ["plain", "autotuned", "dynamic", "replayed"])
def test_a_users_own_triton_kernel_runs(gpu, form):
    kernel = tuned_add_scaled(add_scaled) if form == "autotuned" else add_scaled
    settings = {} if form == "autotuned" else {"BLOCK": 128}

    def program(x, y):
        out, count = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](
            x.sin(), y, out, count, 0.5, **settings
        )
        return out * 2

    mode = "reduce-overhead" if form == "replayed" else "default"
    fast, _ = support.compiled(program, "cuda", dynamic=form == "dynamic", mode=mode)
    for count in (1000, 1000, 1000, 333):
        x, y = torch.randn(count, device=gpu), torch.randn(count, device=gpu)
        support.assert_same(fast(x, y), (x.sin() + 0.5 * y) * 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_evenly_spaced_integers_are_truncated_as_on_their_device(device, dtype):
    def program(x):
        ends = (4.3, -3), (0, 7), (-20, 100)
        return [torch.linspace(a, b, 50, dtype=dtype, device=x.device) + x for a, b in ends]

    support.check(program, torch.zeros(50, dtype=dtype, device=device), target="cuda", exact=True)
