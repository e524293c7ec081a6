"""Matmuls and attention: their routes, and their tiles on a model of the matrix units."""

import subprocess
from dataclasses import replace

import pytest
import support
import torch
import torch.nn.functional as F
from attention_support import WARNINGS, attentions, largest
from targets.xpu import harness, samples
from targets.xpu.vendor_tools import assert_compiles_without_spills, launches
from xpu_bench import matrix_units, translation

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import Route
from polyfuse.targets.xpu import routing

pytestmark = WARNINGS
ARC, PVC = harness.GPUS.values()
SLOW = pytest.mark.slow
CASES = {
    "bf16": samples.matmul("bf16", 37, 70, 83, is_gated=True),
    "f16_transposed": samples.matmul("f16", 130, 33, 40, is_transposed=True),
    "i8": samples.matmul("i8", 19, 40, 100),
    "split_depth": samples.matmul("bf16", 9, 24, 1100),
    **samples.attention("bf16", 24, 70, 90),
}
LARGE = {
    **{
        dtype: samples.matmul(dtype, 1000, 1001, 1003, is_gated=True)
        for dtype in ("bf16", "f16", "i8")
    },
    **samples.attention("bf16", 128, 2048, 2048),
    "changing_rows": "size m >= 2 hint 8\n" + samples.matmul("bf16", "m", 1024, 4096),
}

CHECKED = {
    "matmul": """
kernel k(x: f32[17, 70], table: f32[9, 40], ids: i64[70]) -> (y: f32[17, 40]):
  parallel i < 17, j < 40:
    contract d < 70:
      check(ids[d], 0, 9, "dimension 0")
      at = position(ids[d], 9)
      total = dot(x[i, d], table[at, j])
    y[i, j] = total
""",
    "attention": """
kernel k(q: f32[17, 16], k: f32[70, 9], v: f32[70, 16], ids: i64[16]) -> (y: f32[17, 16]):
  parallel i < 17, c < 16:
    attention key < 70:
      contract d < 16:
        check(ids[d], 0, 9, "dimension 1")
        at = position(ids[d], 9)
        score = dot(q[i, d], k[key, at])
      mean = attend(score / 4, v[key, c])
    y[i, c] = mean
""",
}


def with_modelled_units(gpu):
    """The target with a GPU's own modules, into which the model is linked before they are built."""
    selected = harness.selected(gpu)
    target, emit = selected.target, selected.target.emit
    target.limits = replace(gpu, converts_bf16=False)

    def linked(launch):
        source = emit(launch)
        if "matrix_mad" not in source.text:
            return source
        called.append(source)
        text = matrix_units.modelled(translation.to_llvm(source.binary))
        bitcode = subprocess.check_output(["llvm-as-14"], input=text.encode())
        back = [
            "llvm-spirv-14",
            "--spirv-max-version=1.2",
            "--spirv-ext=+SPV_INTEL_subgroups",
            "-o",
            "-",
        ]
        return replace(source, binary=subprocess.check_output(back, input=bitcode))

    target.emit, called = linked, []
    return selected, called


@harness.emulated
@harness.needs("llvm-spirv-14", "llvm-spirv-14")
@harness.needs("llvm-as-14", "llvm-14")
@pytest.mark.parametrize("gpu", harness.GPUS)
@pytest.mark.parametrize("name", [x if x == "bf16" else pytest.param(x, marks=SLOW) for x in CASES])
def test_tiles_are_laid_out_as_the_matrix_units_take_them(name, gpu):
    selected, called = with_modelled_units(harness.GPUS[gpu])
    compiled = harness.build(parse(CASES[name]), selected)
    harness.assert_matches_reference(compiled, harness.random_inputs(compiled.program, {}))
    assert called


@harness.needs("ocloc", "intel-opencl-icd")
@pytest.mark.parametrize("gpu", harness.GPUS)
@pytest.mark.parametrize("name", [x if x == "bf16" else pytest.param(x, marks=SLOW) for x in LARGE])
def test_tiles_are_multiplied_on_the_matrix_units(name, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCustomDir", str(tmp_path))
    (source,) = (x for _, x in launches(LARGE[name], harness.GPUS[gpu]) if "matrix_mad" in x.text)
    assert_compiles_without_spills(tmp_path, source, gpu)
    assert any("dpas.8x8" in file.read_text() for file in tmp_path.glob("*.asm"))
    # A function that the compiler does not know would be left for the driver to link.
    assert not any("ifcall" in file.read_text() for file in tmp_path.glob("*.visaasm"))


@harness.needs_runtime
@pytest.mark.parametrize(
    "candidate", [0, pytest.param(1, marks=SLOW), pytest.param(-1, marks=SLOW)]
)
@pytest.mark.parametrize(
    "text",
    [
        samples.matmul("f32", 3, 52, 300, is_gated=True),
        samples.matmul("f32", 37, 70, 83, is_transposed=True),
        samples.attention("f32", 20, 3, 700)["forward"],
        samples.attention("f32", 20, 20, 700)["forward"],
        samples.attention("f32", 20, 70, 90)["keys"],
    ],
    ids=["few_rows", "tiles", "decoding", "split_keys", "gradient"],
)
def test_without_matrix_units_nodes_match_the_reference(text, candidate):
    compiled = harness.build(parse(text), harness.selected(PVC, candidate))
    harness.assert_matches_reference(compiled, harness.random_inputs(compiled.program, {}))


@pytest.mark.parametrize(
    ("dtype", "rows", "limits", "route"),
    [
        ("bf16", 4096, PVC, Route.RACE),
        ("bf16", 4096, harness.without_units(PVC), Route.LIBRARY),
        ("f32", 4096, PVC, Route.LIBRARY),
        ("f32", 1, ARC, Route.GENERATE),
    ],
)
def test_the_library_keeps_large_dense_matmuls_unless_they_are_raced(dtype, rows, limits, route):
    (kernel,) = harness.flat_kernels(samples.matmul(dtype, rows, 4096, 4096), limits)
    assert routing.route(kernel, limits) is route


@harness.needs_runtime
@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=SLOW), 20])
def test_float8_weights_are_never_written_out(rows):
    def linear(x, weight, scale):
        return F.linear(x, weight.to(x.dtype) * scale).relu()

    x, weight, scale = (
        torch.randn(n, k, device=harness.DEVICE) for n, k in ((rows, 256), (96, 256), (96, 1))
    )
    programs = support.check(linear, x / 16, weight.to(torch.float8_e4m3fn), scale, target="xpu")
    assert largest(*programs) < weight.numel()


@harness.needs_runtime
def test_a_matmul_with_one_result_is_followed_by_pointwise_work():
    x, y = (torch.randn(*shape, device=harness.DEVICE) for shape in ((1, 40), (40, 1)))
    support.check(lambda x, y: -(x @ y), x, y, target="xpu")
    support.check(lambda x, y: (x @ y) * x, x, y, target="xpu")


@harness.needs_runtime
@pytest.mark.parametrize(("queries", "is_ours"), [(1, True), (40, False)])
def test_only_decoding_is_taken_from_the_librarys_attention(queries, is_ours):
    q, k = (torch.randn(1, *shape, 16, device=harness.DEVICE) for shape in ((4, queries), (2, 300)))
    (program,) = support.check(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), q, k, target="xpu"
    )
    assert bool(attentions(program)) == is_ours


@harness.needs_runtime
def test_the_depth_is_split_only_while_the_rows_are_few():
    program = parse("size m >= 0 hint 5\n" + samples.matmul("f32", "m", 24, 1100))
    compiled = harness.build(program, harness.selected(PVC))
    built = compiled.kernels[0].built
    (scratch,) = {*built.schedule[0].kernel.buffers} - {*built.kernel.buffers}
    assert scratch.span.evaluate({"m": 5}) > 0 == scratch.span.evaluate({"m": 33})
    for rows in 0, 5, 32, 33:
        harness.assert_matches_reference(compiled, harness.random_inputs(program, {"m": rows}))


@harness.emulated
@pytest.mark.parametrize("name", CHECKED)
def test_a_bad_index_inside_a_contraction_is_reported(name):
    compiled = harness.build(parse(CHECKED[name]), harness.selected(PVC))
    inputs = harness.random_inputs(compiled.program, {})
    harness.assert_matches_reference(compiled, inputs)
    inputs[-1][5] = 992
    with pytest.raises(IndexError, match="992"):
        compiled(inputs)
