import gc
import json
import logging
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import python
from torch import nn
from torch._functorch._aot_autograd import autograd_cache

import polyfuse
from polyfuse.core.build import workshop
from polyfuse.core.capture import backend
from polyfuse.core.capture.warm import graphs
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.core.runtime import serialised
from polyfuse.targets.cpu.target import CpuTarget

HERE = Path(__file__).parent
_, *_PARTS = re.split(r"^# (.*): (\w+)\n", (HERE / "warm_cases.txt").read_text(), flags=re.M)
CASES = {
    re.sub(r"\W+", "_", name): (skips, text)
    for name, skips, text in zip(_PARTS[::3], _PARTS[1::3], _PARTS[2::3], strict=True)
}
PRELUDE = """import contextlib, dataclasses, enum, functools, os, torch, torch.nn.functional as F
from torch import nn
from unittest import mock
calls = [[torch.randn(3, 4)]]
"""


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """How each case started in three processes that share a cache; in the last it has changed."""
    folder, cache = tmp_path_factory.mktemp("cases"), tmp_path_factory.mktemp("cache")
    found = []
    for number, side in enumerate([r"\1", r"\1", r"\2"]):
        for name, (_, text) in CASES.items():
            (folder / f"case_{name}.py").write_text(PRELUDE + re.sub(r"«(.*?)\|(.*?)»", side, text))
        env = {"POLYFUSE_CACHE_DIR": str(cache), "PYTHONHASHSEED": str(number)}
        done = python("-B", HERE / "warm_runner.py", folder, env=env)
        found.append(json.loads(done.stdout))
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_second_process_starts_warm_and_is_never_stale(processes, name):
    first, second, changed = (process[f"case_{name}"] for process in processes)
    assert first == "cold", first
    assert second == CASES[name][0], second
    assert changed in ("warm", "cold"), changed


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, ids):
        return self.table(ids).sin() * 2


@pytest.fixture
def start(tmp_path):
    """Compile as a new process would, and say whether it started warm."""

    def start(ids=(1, 2), **options):
        torch.compiler.reset()
        model, ids = Lookup(), torch.tensor(ids)
        start.model = weakref.ref(model.table.weight)
        start.fast = polyfuse.compile(model, cache_dir=tmp_path, **options)
        compiles = mock.patch.object(backend, "compile_program", wraps=backend.compile_program)
        with torch.no_grad(), compiles as compile:
            torch.testing.assert_close(start.fast(ids), model(ids))
        return "cold" if compile.called else "warm"

    assert start(target="reference") == "cold"
    return start


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(torch, "__version__", "2.99.0"),
        mock.patch.object(serialised, "_digest", lambda home: "another release"),
        mock.patch.object(ReferenceTarget, "toolchain", lambda _: "new"),
        mock.patch.dict("os.environ", POLYFUSE_EAGER_RANDOM="1"),
        torch.compiler.config.patch(force_disable_caches=True),
        torch._functorch.config.patch(activation_memory_budget=0.5),
        torch.inference_mode(),
    ],
)
def test_nothing_is_reused_across_versions_hardware_options_and_switches(start, change):
    with change:
        assert start(target="reference") == "cold"
    assert start(target="reference") == "warm"


def test_nothing_is_reused_across_thread_counts(start):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert start(target="reference") == "cold"
    finally:
        torch.set_num_threads(threads)


def test_a_warm_start_builds_nothing_and_keeps_errors_and_kernel_names(start):
    assert start(mode="max-autotune") == "cold"
    with mock.patch.object(workshop.Workshop, "run"), mock.patch.object(CpuTarget, "emit") as emit:
        assert start(mode="max-autotune") == "warm"
        assert not emit.called and not workshop.Workshop.run.called
    with torch.no_grad():
        with pytest.raises(IndexError, match=r"index 9 (.|\n)*table \(test_warm.py"):
            start.fast(torch.tensor([1, 9]))
        with torch.profiler.profile() as profile:
            start.fast(torch.tensor([1, 2]))
    assert any(event.name.startswith("polyfuse::") for event in profile.events())


def test_the_target_prepares_only_for_a_graph_that_no_process_has_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_LARGE_GRAPH", 0)
    with mock.patch.object(ReferenceTarget, "prepare") as prepare:
        for _ in range(2):  # With no backward, the graph is not saved.
            torch.compiler.reset()
            options = {"target": "reference", "cache_dir": tmp_path, "build_jobs": 2}
            polyfuse.compile(Lookup(), **options)(torch.tensor([1]))
            assert prepare.call_count == 1


def test_damage_to_any_entry_leaves_a_right_result(start, tmp_path):
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.write_bytes(path.read_bytes()[:-1])
        start(target="reference")
    assert start(target="reference") == "warm"


def test_the_reason_for_a_cold_start_is_logged(start, caplog):
    with caplog.at_level(logging.INFO, "polyfuse"), torch.autograd.set_detect_anomaly(True):
        assert start(target="reference") == "cold"
    assert "it runs under anomaly detection" in caplog.text


@pytest.mark.parametrize("name", ["_lookup", "_filter_backed_symints", "_get_shape_env", "save"])
def test_a_missing_private_name_only_skips_the_cache(start, monkeypatch, name):
    owner = next(c for c in autograd_cache.AOTAutogradCache.__mro__ if name in vars(c))
    monkeypatch.delattr(owner, name)
    assert start(ids=(1, 2, 3), target="reference") == "cold"


def test_a_private_module_that_cannot_be_imported_only_skips_the_cache():
    text = """if 1:
        import logging, sys, torch, polyfuse
        logging.basicConfig(level="INFO")
        sys.modules["polyfuse.core.torch_internals.aot_cache"] = None
        print(polyfuse.compile(lambda x: x * 2, target="reference", strict=True)(torch.ones(())))
    """
    done = python("-c", text)
    assert done.stdout == "tensor(2.)\n" and "cannot look a graph up in the cache" in done.stderr


def test_torch_is_left_as_it_was(tmp_path):
    before = dict(vars(autograd_cache.AOTAutogradCache)), autograd_cache.autograd_cache_key
    fast = polyfuse.compile(Lookup(), target="reference", cache_dir=tmp_path)
    fast(torch.tensor([1])).sum().backward()
    assert before == (vars(autograd_cache.AOTAutogradCache), autograd_cache.autograd_cache_key)


def test_verify_checks_the_program_that_a_plain_run_would_take(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "graph_key", lambda *_: "0" * 64)  # as if two keys collided
    options, x = {"target": "reference", "cache_dir": tmp_path}, torch.randn(5)
    polyfuse.compile(lambda x: x * 2, **options)(x)
    assert polyfuse.verify(lambda x: x + x, x, **options).ok
    assert polyfuse.verify(lambda x: x * 3, x, **options).culprit.stage == "cache"


def test_a_deleted_model_is_freed_after_a_warm_start(start):
    assert start(target="reference") == "warm"
    del start.fast
    gc.collect()
    assert start.model() is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_training_starts_warm_on_a_gpu(tmp_path, mode):
    for is_cold in (True, False):
        torch.compiler.reset()
        model, ids = Lookup().cuda(), torch.tensor([1, 2, 1], device="cuda")
        fast = polyfuse.compile(model, mode=mode, cache_dir=tmp_path)
        with mock.patch.object(
            backend, "compile_program", wraps=backend.compile_program
        ) as compile:
            for _ in range(4):
                got, want = (
                    torch.autograd.grad(f(ids).sum(), model.table.weight) for f in (fast, model)
                )
                torch.testing.assert_close(got, want)
        assert compile.called == is_cold


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_attention_starts_warm_on_a_gpu(tmp_path):
    """Torch changes its order of attention kernels during the first trace, once in a process."""
    script = tmp_path / "attend.py"
    script.write_text(
        "import logging, torch, polyfuse\n"
        "logging.basicConfig(); logging.getLogger('polyfuse.warm').setLevel('INFO')\n"
        "def f(x): return torch.nn.functional.scaled_dot_product_attention(x, x, x) * 2\n"
        "polyfuse.compile(f)(torch.randn(2, 2, 64, 64, device='cuda').half())\n"
    )
    runs = [python(script, env={"POLYFUSE_CACHE_DIR": str(tmp_path / "cache")}) for _ in range(2)]
    assert ["starts warm" in run.stderr for run in runs] == [False, True]


@pytest.mark.slow
def test_one_folder_serves_inductor_too(tmp_path):
    text = """if 1:
        import sys, torch
        def f(x): return (x * 2).sin()
        x = torch.randn(8)
        for name in sys.argv[1:]:
            torch.compiler.reset()
            with torch.profiler.profile() as profile:
                torch.testing.assert_close(torch.compile(f, backend=name)(x), f(x))
            print(any(event.name.startswith("polyfuse::") for event in profile.events()))
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    env = dict.fromkeys(["POLYFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path))
    done = python("-c", text, *["polyfuse", "inductor"] * 2, env=env)
    assert done.stdout.split() == ["True", "False", "True", "False", "1"]


def test_a_size_may_be_marked_with_another_range():
    for most in 10, 1000:
        torch.compiler.reset()
        x = torch.ones(6)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
        assert polyfuse.compile(lambda x: x.neg() + 1)(x).tolist() == [0] * 6
