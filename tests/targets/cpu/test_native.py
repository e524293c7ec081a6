"""The launcher, the threads and the pool."""

import copy
import io
import multiprocessing
import pickle
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import python, script

from polyfuse.core.build.workshop import Workshop
from polyfuse.sdk import DType, Source
from polyfuse.targets.cpu.toolchain import find_compiler

DOUBLE = """kernel double(x: f32[n]) -> (y: f32[n]):
  parallel i < n:
    y[i] = x[i] * 2
"""
# `meet` returns only once another Python thread has run; `census` notes who took part.
PROBES = """#include "polyfuse.h"
using namespace pf;
static i64 wanted(const Word* a) { return a[1].integer; }
static void count(const Word* a, int rank, int size, TeamServices* services) {
  Team{rank, size, services}.wait();
  static_cast<i64*>(a[0].address)[rank] = size;
}
static void spin(const Word* a, int, int, TeamServices*) {
  volatile i64* flags = static_cast<i64*>(a[0].address);
  flags[0] = 1;
  for (i64 i = 0; i < 20000000000 && !flags[1]; ++i) {}
  flags[2] = flags[1];
}
extern "C" PF_VISIBLE const Entry census{count, wanted}, meet{spin, wanted};
"""
LARGE = (600, 1000), (1000, 1), torch.float32


@pytest.fixture(scope="module")
def double(bench):
    return bench.build([DOUBLE])["double"]


@pytest.fixture(scope="module")
def probes(bench, tmp_path_factory):
    sources = [Source(x, PROBES, facts={"symbol": x, "kinds": "ii"}) for x in ("census", "meet")]
    path = tmp_path_factory.mktemp("probes") / "library"
    with Workshop(600) as workshop:
        path.write_bytes(bench.target.build(sources[:1], workshop)[0])
    return {source.name: bench.target.load(source, path) for source in sources}


@pytest.fixture
def allocate(bench, double):
    return bench.target.allocator()


def census(probes, useful):
    sizes = torch.zeros(8, dtype=torch.int64)
    probes["census"](sizes.data_ptr(), useful)
    return sizes[sizes > 0].tolist()


def test_threads_follow_torch_and_the_amount_of_work(probes, threads):
    threads(3)
    assert census(probes, 100) == [3, 3, 3]
    assert census(probes, 2) == [2, 2]
    assert census(probes, 0) == [1]
    threads(1)
    assert census(probes, 100) == [1]


def test_no_second_openmp_runtime_is_loaded(probes, threads):
    threads(2)
    census(probes, 2)
    lines = Path("/proc/self/maps").read_text().splitlines()
    runtimes = {line.split()[-1] for line in lines if "libgomp" in line or "libomp" in line}
    assert len(runtimes) == 1


def test_python_runs_while_a_kernel_does(probes):
    flags = torch.zeros(3, dtype=torch.int64)
    kernel = threading.Thread(target=probes["meet"], args=(flags.data_ptr(), 1))
    kernel.start()
    while not flags[0]:
        pass
    flags[1] = 1
    kernel.join()
    assert flags[2] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_launch_and_allocate(probes, allocate, threads):
    threads(2)
    assert census(probes, 2) == [2, 2]

    def child():
        sys.exit(0 if census(probes, 2) == [1] and allocate(*LARGE).shape == LARGE[0] else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_launcher_rejects_wrong_arguments(double):
    with pytest.raises(TypeError, match="takes 3 arguments, not 1"):
        double.launcher(0)
    with pytest.raises(TypeError, match="integer"):
        double.launcher(0, 0, "many")


@pytest.mark.parametrize("dtype", [*(x.torch for x in DType), torch.complex64], ids=str)
def test_allocations_are_what_torch_would_make(allocate, dtype):
    layouts = [((), ()), ((0, 3), (3, 1)), ([7, 5], [1, 9]), ((300, 500), (512, 1))]
    for shape, strides in [*layouts, ((1,) * 20, (1,) * 20)]:
        got, want = (
            allocate(shape, strides, dtype),
            torch.empty_strided(shape, strides, dtype=dtype),
        )
        assert (type(got), got.dtype, got.device) == (torch.Tensor, dtype, want.device)
        assert (got.shape, got.stride()) == (want.shape, want.stride())
        assert got.untyped_storage().nbytes() == want.untyped_storage().nbytes()
        assert got.data_ptr() % 64 == 0


def test_impossible_allocations_raise_torchs_errors(allocate):
    with pytest.raises(RuntimeError, match="allocate"):
        allocate((2**60,), (1,), torch.uint8)
    with pytest.raises(RuntimeError, match="negative"):
        allocate((-1,), (1,), torch.uint8)


def test_the_steady_state_has_no_page_faults(allocate, threads):
    threads(1)

    def faults_of_a_call():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for tensor in [allocate((10 << 20,), (1,), torch.float32) for _ in range(2)]:
            tensor.fill_(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert min(faults_of_a_call() for _ in range(4)) < 5


def test_pooled_tensors_are_ordinary(allocate):
    values = torch.randn(LARGE[0])
    tensor = allocate(*LARGE).copy_(values)
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for restored in (pickle.loads(pickle.dumps(tensor)), torch.load(file), copy.deepcopy(tensor)):
        assert torch.equal(restored, values)
    assert torch.equal(tensor.resize_(2000, 1000)[:600], values)
    assert torch.equal(tensor.share_memory_()[:600], values)
    with torch.inference_mode():
        assert allocate(*LARGE).is_inference()
    leaf = allocate(*LARGE).fill_(2).requires_grad_()
    (leaf * leaf).sum().backward()
    assert (leaf.grad == 4).all()


def test_views_keep_their_memory_out_of_the_pool(allocate):
    row, array = allocate(*LARGE).fill_(1)[5], allocate(*LARGE).fill_(2).numpy()
    others = [allocate(*LARGE).fill_(3) for _ in range(4)]
    assert (row == 1).all() and (array == 2).all() and len({x.data_ptr() for x in others}) == 4


def test_threads_never_get_the_same_block(allocate):
    def churn(number):
        held = []
        for step in range(200):
            held = [*held[-2:], allocate((20_000 + step % 5 * 9_000,), (1,), torch.int32)]
            held[-1].fill_(number)
            assert (held[0] == number).all()

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(churn, range(4)))


PRELOADED = """
import ctypes, torch, polyfuse
torch.set_num_threads(2)
x = torch.ones(1 << 20)
fast, regions = polyfuse.compile(torch.sin), ctypes.c_int.in_dll(ctypes.CDLL(None), "regions")
fast(x)
before = regions.value
y = fast(x)
print(regions.value - before, torch.allclose(y, x.sin()))
"""
# It runs each region on the calling thread alone.
OPENMP = """
extern "C" {
int regions;
void GOMP_parallel(void (*body)(void*), void* data, unsigned, unsigned) { ++regions, body(data); }
int omp_get_thread_num() { return 0; }
int omp_get_num_threads() { return 1; }
}
"""


def test_kernels_run_on_a_preloaded_openmp_runtime_as_torch_does(tmp_path):
    source, library = script(tmp_path, OPENMP, "openmp.cpp"), tmp_path / "libopenmp.so"
    subprocess.run([*find_compiler(), "-shared", "-fPIC", source, "-o", library], check=True)
    assert python("-c", PRELOADED, env={"LD_PRELOAD": str(library)}).stdout == "1 True\n"
