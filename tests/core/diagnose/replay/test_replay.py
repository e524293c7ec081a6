import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import faulty_targets
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import polyfuse
from polyfuse.core.bundles import bundle
from polyfuse.core.bundles.bundle import BadBundle, Bundle
from polyfuse.core.bundles.cases import Case
from polyfuse.core.diagnose.replay.runner import KernelReplay
from polyfuse.core.driver.compiler import compile_program
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.sdk import Availability

SAMPLE = Path(__file__).with_name("bundle_format_1")
ROWS = """
kernel rows(x: f32[n * 70], n) -> (y: f32[n * 70], z: f32[n]):
  parallel i < n:
    for j < 70:
      total = reduce add(x[70 * i + j])
    z[i] = total
    for j < 70:
      share = x[70 * i + j] / total
      y[70 * i + j] = tanh(share * share) + 1
"""
EQUAL_KERNELS = """
program main(a: f32[70], b: f32[70]):
  temporary y: f32[70]
  temporary z: f32[70]
  kernel first:
    parallel i < 70:
      y[i] = a[i] * 3
  call library "aten.neg.out"(y, out=b) mutates(b)
  kernel second:
    parallel i < 70:
      z[i] = b[i] * 3
  return y, z
"""


@pytest.fixture
def wrong():
    with registry.supplied("wrong", faulty_targets.Wrong):
        yield registry.select("wrong", registry.HOST)


@pytest.fixture
def reference():
    return registry.select("reference", registry.HOST)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "bundle"))


def outcome(loaded, selected, *texts):
    replay = KernelReplay(loaded, selected, texts)
    return replay.run(replay.case)


def rows_bundle(x):
    inputs = [x.flatten(), *(torch.empty(n, device="meta") for n in (len(x), x.numel())), len(x)]
    return Bundle(parse(ROWS).steps[0], inputs, "", {"target": "reference"})


def test_a_bundle_fails_on_the_faulty_target_and_passes_on_another(wrong, reference, tmp_path):
    x = torch.randn(5)
    polyfuse.verify(torch.tanh, x, target="wrong").save(tmp_path)
    loaded = bundle.load(tmp_path)
    assert_close(loaded.inputs[0], x)
    assert "should be" in outcome(loaded, wrong).failure
    assert outcome(loaded, reference).failure is None


def test_data_can_be_left_out_and_no_more_than_the_kernels_is_kept(wrong, tmp_path):
    result = polyfuse.verify(torch.tanh, torch.randn(100)[:5], target="wrong")
    result.save(tmp_path)
    assert [len(x) for x in load_file(tmp_path / "data.safetensors").values()] == [5 * 4]
    result.save(tmp_path, data=False)
    assert not (tmp_path / "data.safetensors").exists()
    assert outcome(bundle.load(tmp_path), wrong).failure


def test_strides_and_aliasing_are_kept(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    facts = {"target": "reference", "device": "cpu", "threads": 1, "options": {}}
    Bundle(parse(ROWS), [base.T, base[1], 2.5, None], "", facts).save(tmp_path)
    transposed, row, *rest = bundle.load(tmp_path).inputs
    assert_close(transposed, base.T, check_stride=True)
    assert row.data_ptr() == transposed[0, 1].data_ptr() and rest == [2.5, None]


def test_a_loaded_bundle_outlives_its_data_file(folder):
    loaded = bundle.load(folder)
    tensors = [x for x in loaded.inputs if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    (folder / bundle.DATA_FILE).write_bytes(bytes((folder / bundle.DATA_FILE).stat().st_size))
    assert any(x.any() for x in before)
    torch.testing.assert_close(tensors, before, equal_nan=True)


def test_a_folder_of_other_files_is_not_written_to(folder, tmp_path):
    with pytest.raises(BadBundle, match="not a bundle"):
        bundle.load(folder).save(tmp_path)


def test_format_1_is_still_read_whatever_its_line_endings(folder, wrong):
    for name in "bundle.json", "code.ir":
        text = (folder / name).read_bytes()
        (folder / name).write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert "is 1.01159418, and should be 0.761594" in outcome(bundle.load(folder), wrong).failure


@pytest.mark.parametrize("name", ["bundle.json", "code.ir", "data.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(BadBundle, match=name):
        bundle.load(folder)
    path.unlink()
    with pytest.raises(BadBundle, match=name):
        bundle.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2), "format 1, not 2"),
        (lambda m: m.pop("target"), "'target' is missing"),
        (lambda m: m["inputs"].pop(), "takes 2 inputs"),
        (lambda m: m["inputs"][0].update(dtype="load"), "no dtype 'load'"),
        (lambda m: m["inputs"][0].update(shape=[2]), "another type or length"),
        (lambda m: m["inputs"][0].update(offset=99), "out of bounds"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(folder, reference, change, message):
    manifest = json.loads((folder / "bundle.json").read_text())
    change(manifest)
    (folder / "bundle.json").write_text(json.dumps(manifest))
    with pytest.raises(BadBundle, match=message):
        outcome(bundle.load(folder), reference)


def test_endless_nesting_is_refused(folder):
    (folder / "bundle.json").write_text("[" * 1_000_000)
    with pytest.raises(BadBundle, match="nested too deeply"):
        bundle.load(folder)


def test_an_edited_source_runs_in_place_of_the_generated_one(folder, reference):
    source = (folder / "source-0.txt").read_bytes()
    assert outcome(bundle.load(folder), reference, source).failure is None
    assert outcome(bundle.load(folder), reference, source.replace(b"= tanh(", b"= sin(")).failure


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda", "xpu"])
def test_each_target_shows_values_and_runs_a_kept_source(target, tmp_path):
    if registry.plugin(target).status().availability is Availability.UNAVAILABLE:
        pytest.skip(f"{target} is unavailable")
    selected, x = registry.select(target, registry.HOST), torch.rand(3, 70)
    replay = KernelReplay(rows_bundle(x), selected)
    assert_close(replay.shown("v0")[0][0], x.sum(1))

    # The second of two equal kernels has the source of the first.
    steps = []
    compiled = compile_program(parse(EQUAL_KERNELS), selected, Options.resolve())
    compiled.intercepted(lambda step, _, given: steps.append((step, given)))([x[0], x[1].clone()])
    (first, _), (step, given) = steps
    assert step.built is first.built
    step.bundle(Case.of(step.kernel, given, x.device), "", selected, Options()).save(tmp_path)
    kept = max(tmp_path.glob("source-0.*"), key=lambda path: path.suffix == ".bin").read_bytes()
    assert outcome(bundle.load(tmp_path), selected, kept).failure is None
    assert outcome(bundle.load(tmp_path), selected, kept[: len(kept) // 2]).kind == "build"


def test_buffers_larger_than_memory_are_refused(folder, reference):
    (folder / "code.ir").write_text(f"kernel k() -> (y: f32[{2**50}]):\n parallel:\n  y[0] = 1.0")
    with pytest.raises(BadBundle, match="more than this machine has"):
        outcome(replace(bundle.load(folder), inputs=()), reference)


def test_any_named_value_can_be_shown(reference):
    x = torch.rand(3, 70)
    replay = KernelReplay(rows_bundle(x), reference)
    for name, expected in ("v0", x.sum(1)), ("v1", x / x.sum(1, keepdim=True)), ("z", x.sum(1)):
        ((found, _),) = replay.shown(name)
        assert_close(found, expected)
    with pytest.raises(BadBundle, match="'v9'"):
        replay.shown("v9")


def test_shrinking_leaves_only_what_the_failure_needs(wrong, tmp_path):
    replay = KernelReplay(rows_bundle(torch.rand(3, 70)), wrong)
    replay.shrunk(replay.run(replay.case)).save(tmp_path)
    small = bundle.load(tmp_path)
    assert to_text(small.code).split("\n")[-3:] == ["  parallel:", "    y[0] = tanh(x[0])", ""]
    assert outcome(small, wrong).failure


def test_saving_again_removes_shrunk_data_but_no_file_of_the_user_s(folder):
    shutil.copytree(SAMPLE, folder / "shrunk")
    (folder / "source-0-fixed.txt").write_text("mine")
    rows_bundle(torch.ones(2, 70)).save(folder, data=False)
    kept = {path.name for path in folder.rglob("*")}
    assert kept == {"bundle.json", "code.ir", "repro.py", "source-0-fixed.txt"}


def test_a_value_keeps_its_name_on_a_target_that_expands_operations():
    text = """kernel k(x: f32[5]) -> (y: f32[5]):
  parallel i < 5:
    t = tanh(x[i])
    u = t * 2
    y[i] = u * u
"""
    x, kernel = torch.linspace(-1, 1, 5), parse(text).steps[0]
    (name,) = re.findall(r"(v\d+) = .* \* 2\.0", to_text(kernel))
    stored = Bundle(kernel, [x, torch.empty(5, device="meta")], "", {"target": "reference"})
    ((got, want),) = KernelReplay(stored, registry.select("example", registry.HOST)).shown(name)
    assert_close((got, want), (x.tanh() * 2,) * 2)


def test_a_matmul_that_was_saved_as_a_marked_reduction_replays_as_a_node():
    saved = bundle.load(SAMPLE.with_name("matmul_bundle_format_1"))
    assert saved.code.nodes
    assert outcome(saved, registry.select("cpu", registry.HOST)).failure is None
