"""The target as the core and the user meet it: status, builds, launches and devices' limits."""

import gc
import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import support
import torch
from targets.xpu import harness, samples

from polyfuse.core.build import builds
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.sdk import Availability, BuildError, DType, Size, TargetError, pip_command
from polyfuse.targets.xpu import formulas, opencl, sycl
from polyfuse.targets.xpu.target import XpuTarget

ROOT = Path(__file__).parents[3]
ARC = harness.GPUS["dg2"]
DOUBLE = "kernel k(x: f32[n]) -> (y: f32[n]):\n  parallel i < n:\n    y[i] = x[i] * 2"
emulated = harness.emulated


def source_of(text, target):
    (kernel,) = harness.flat_kernels(text, target.limits)
    return target.emit(target.schedules(kernel)[0][0])


def arc():
    target = XpuTarget(torch.device("cpu"))
    target.limits = ARC
    return target


def python(script, **variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("OCL_", "POLYFUSE_TARGET"))}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=clean | variables
    )
    assert done.returncode == 0, done.stderr
    return done


@emulated
def test_device_xpu_is_emulated_with_one_warning_and_no_setup():
    done = python("""
import os, sys, torch, polyfuse
from polyfuse.targets.xpu.target import XpuTarget
XpuTarget.status()
assert "dpctl" not in sys.modules
x = torch.randn(1 << 17, device=polyfuse.device("xpu"))
for function in (torch.relu, torch.neg):
    fast = polyfuse.compile(lambda x: function(x), device="xpu", strict=True)
    assert torch.equal(fast(x), function(x))
assert "dpctl" in sys.modules
""")
    assert done.stderr.count("is emulated on the CPU") == 1


@emulated
@pytest.mark.slow
def test_if_sycl_started_without_the_runtime_the_error_gives_a_cure_that_works():
    script = """
import dpctl, torch, polyfuse
dpctl.get_devices()
try:
    print(polyfuse.compile(lambda x: -x, device="xpu", strict=True)(torch.ones(())).item())
except polyfuse.TargetError as error:
    print(str(error).split("run the program with ")[1])
"""
    printed = python(script).stdout.strip()
    if printed != "-1.0":  # The system may have registered a CPU runtime of its own.
        name, value = printed.split("=", 1)
        assert python(script, **{name: value}).stdout.strip() == "-1.0"


def test_status_says_how_to_install_the_missing_runtime(monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    monkeypatch.setattr(sycl, "cpu_runtime", lambda: None)
    status = XpuTarget.status()
    assert status.availability is Availability.UNAVAILABLE
    project = tomllib.loads((ROOT / "plugins/xpu/pyproject.toml").read_text())["project"]
    extra = project["optional-dependencies"]["emulation"]
    assert status.detail.endswith(pip_command(*(x.partition(">=")[0] for x in extra)))


@harness.needs_runtime
@pytest.mark.parametrize("damage", ["truncated", "scrambled"])
def test_a_malformed_module_fails_its_build_and_nothing_else(damage, monkeypatch):
    monkeypatch.setenv("POLYFUSE_XPU_VALIDATE", "0")
    selected = harness.selected()
    good = source_of(DOUBLE, selected.target)
    half = len(good.binary) // 8 * 4
    tail = b"" if damage == "truncated" else good.binary[:half:-1] + b"\0"
    bad = replace(good, binary=good.binary[:half] + tail)
    failure, launch = builds.build_all(
        selected, [bad, good], Options.resolve({"build_timeout": 60})
    )
    assert isinstance(failure, BuildError)
    x = torch.arange(5.0, device=harness.DEVICE)
    y = torch.empty_like(x)
    launch(x.data_ptr(), y.data_ptr(), 5)
    assert y.tolist() == [0, 2, 4, 6, 8]


@emulated
def test_a_failed_launch_is_an_exception():
    selected = harness.selected()
    source = source_of(DOUBLE, selected.target)
    wrong_group = replace(source, facts={**source.facts, "group_size": 1 << 20})
    (launch,) = builds.build_all(selected, [wrong_group], Options.resolve())
    x = torch.ones(4)
    with pytest.raises(TargetError, match="refused to launch polyfuse_k"):
        launch(x.data_ptr(), torch.empty(4).data_ptr(), 4)


@emulated
def test_a_launch_that_is_too_large_for_dpctl_says_so():
    selected = harness.selected(ARC)
    (launch,) = builds.build_all(selected, [source_of(DOUBLE, selected.target)], Options.resolve())
    with pytest.raises(TargetError, match="launches at most 2147483647; pass smaller"):
        launch(0, 0, 1 << 40)


@emulated
def test_on_a_gpu_each_launch_goes_to_torchs_current_stream(monkeypatch):
    """The GPU's lines, with queues of the CPU runtime standing in for torch's streams."""
    first = sycl.queue("opencl:cpu")
    second = type(first)(first.sycl_context, first.sycl_device, property="in_order")
    current, asked = [first], []

    def current_stream(device):
        asked.append(current[0])
        return SimpleNamespace(sycl_queue=current[0].addressof_ref())

    monkeypatch.setattr(torch.xpu, "current_stream", current_stream)
    selected = replace(harness.selected(), target=XpuTarget(torch.device("xpu", 0)))
    assert selected.target.capabilities().asynchronous
    (launch,) = builds.build_all(selected, [source_of(DOUBLE, selected.target)], Options.resolve())
    x, y = torch.ones(100), torch.zeros(100)
    current[0] = second
    launch(x.data_ptr(), y.data_ptr(), 100)
    second.wait()
    assert asked[-1] is second
    assert y.eq(2).all()


@emulated
def test_an_emulated_launch_has_finished_when_a_library_call_reads_it():
    x = torch.randn(512, 512) / 20
    support.check(lambda x: ((x.sin() @ x).relu() @ x).exp(), x, target="xpu")


@harness.needs_runtime
def test_a_bad_index_raises_and_the_queue_lives_on():
    fast, _ = support.compiled(lambda table, ids: table[ids] + 1, "xpu", checked=True)
    table = torch.randn(77, 8, device=harness.DEVICE)
    with pytest.raises(IndexError, match="992"):
        fast(table, torch.tensor([3, 992], device=harness.DEVICE))
    ids = torch.tensor([3, -1], device=harness.DEVICE)
    assert torch.equal(fast(table, ids), table[ids] + 1)


@harness.needs_runtime
def test_host_numbers_reach_the_kernel_and_overflow_to_infinity():
    program = parse("""
kernel k(x: f32[n], $a, $b) -> (y: f32[n]):
  parallel i < n:
    y[i] = x[i] * f32($a) + f32(i64($b))
""")
    compiled, x = harness.build(program, harness.selected()), torch.ones(3, device=harness.DEVICE)
    assert compiled([x, 0.5, -3])[0].tolist() == [-2.5] * 3
    assert compiled([x, -1e300, 0])[0].isneginf().all()


def test_without_fp64_no_f32_module_holds_an_f64():
    supported = arc().capabilities().dtypes
    assert DType.F64 not in supported
    texts = [text for _, text in samples.ALL.values()]
    texts.append(samples.elementwise(DType.F32, samples.operations(DType.F32, supported)))
    for text in texts:
        for _, source in harness.launches(*harness.flat_kernels(text, ARC), ARC):
            assert "OpTypeFloat 64" not in source.text


def test_without_fp64_an_f64_kernel_gets_a_clear_message():
    with pytest.raises(TargetError, match=r"Arc A770 has no float64.*\.float\(\)"):
        source_of(DOUBLE.replace("f32", "f64"), arc())


def test_a_users_text_stays_inside_a_comment():
    text = 'origin 1 "aten.mul" "a\\nOpCapability Shader" ""\n' + DOUBLE + "  @1"
    lines = source_of(text, arc()).text.splitlines()
    assert {line.strip()[0] for line in lines if "Shader" in line} == {";"}


def test_grid_formulas_survive_json_and_an_empty_divisor():
    m, n = Size("m"), Size("n")
    index = (m.index * n.index + 15) // 16 + m.index // n.index
    formula = json.loads(json.dumps(formulas.encode(index, [m, n])))
    for sizes in ([7, 3], [5, 0]):
        assert formulas.evaluate(formula, sizes) == index.evaluate(
            dict(zip("mn", sizes, strict=True))
        )


@emulated
def test_a_retry_turns_the_driver_s_optimiser_off(monkeypatch, tmp_path):
    """A plainer schedule alone still meets a crash in Intel's vectoriser."""
    build, options, used = XpuTarget.build, sycl.build_options, []

    def only_plain(self, sources, workshop):
        if not sources[0].facts.get("plain"):
            raise BuildError("it crashed")
        return build(self, sources, workshop)

    monkeypatch.setattr(XpuTarget, "build", only_plain)
    monkeypatch.setattr(sycl, "build_options", lambda *x: used.append(options(*x)) or used[-1])
    (y,) = support.run_ir(DOUBLE, "xpu", torch.arange(77.0), cache_dir=tmp_path)
    assert torch.equal(y, torch.arange(77.0) * 2) and "-cl-opt-disable" in used[-1]


@emulated
def test_a_cached_kernel_is_a_native_binary_that_loads_with_no_compiling(monkeypatch, tmp_path):
    options, selected = Options.resolve({"cache_dir": tmp_path}), harness.selected()
    source = source_of(DOUBLE, selected.target)
    assert builds.artifacts(selected, [source], options)[0].startswith(b"\x7fELF")
    for module, name in (XpuTarget, "build"), (sycl, "build"), (opencl, "compile_module"):
        monkeypatch.delattr(module, name)
    (launch,) = builds.build_all(selected, [source], options)
    x, y = torch.arange(5.0), torch.empty(5)
    launch(x.data_ptr(), y.data_ptr(), 5)
    assert y.tolist() == [0, 2, 4, 6, 8]


@emulated
def test_a_damaged_binary_is_a_build_error():
    selected = harness.selected()
    with pytest.raises(BuildError, match="cannot load k"):
        builds.load_all(selected.target, [source_of(DOUBLE, selected.target)], [b"junk"], Options())


@emulated
def test_a_kernels_memory_goes_with_its_last_program():
    selected, memory = harness.selected(), psutil.Process().memory_info
    program = harness.build(parse(DOUBLE), selected)
    assert len(selected.launchers) == 1
    del program
    gc.collect()
    assert not selected.launchers
    source, before = source_of(DOUBLE, selected.target), memory().rss
    for _ in range(100):  # Each holds half a megabyte.
        builds.build_all(selected, [source], Options.resolve())
    assert memory().rss - before < 10 << 20


@emulated
def test_through_dpctl_a_module_builds_as_for_level_zero(monkeypatch, tmp_path):
    monkeypatch.setattr(XpuTarget, "_is_opencl", False)
    options, selected = Options.resolve({"cache_dir": tmp_path}), harness.selected()
    (launch,) = builds.build_all(selected, [source_of(DOUBLE, selected.target)], options)
    x, y = torch.arange(5.0), torch.empty(5)
    launch(x.data_ptr(), y.data_ptr(), 5)
    assert y.tolist() == [0, 2, 4, 6, 8]
