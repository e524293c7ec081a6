"""Matmuls on each matrix unit, and operands with a body."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from packings import PACKINGS, integers
from support import compiled

import polyfuse
from polyfuse.core.ir.program import Call
from polyfuse.core.plugins import registry
from polyfuse.targets.cpu import routing, toolchain, units
from polyfuse.targets.cpu.target import CpuTarget

NATIVE, HALF = toolchain.native_isa(), torch.bfloat16
MODEL = "-include", str(Path(__file__).with_name("model_of_units.h"))
AMX = units.AMX_BF16, units.AMX_INT8
pytestmark = pytest.mark.skipif(NATIVE is toolchain.PORTABLE, reason="the library multiplies here")


def with_units(*wanted, modelled=False):
    """This processor's vectors with these units, which are modelled if it lacks them."""
    modelled = modelled or not set(wanted) <= set(NATIVE.units)
    return replace(NATIVE, units=wanted, flags=NATIVE.flags + MODEL * modelled)


ISAS = {
    "amx": with_units(*AMX),
    "avx2": toolchain.AVX2,
    "dot": with_units(units.DOT_BF16, units.DOT_INT8),
    "modelled dot": with_units(units.DOT_BF16, units.DOT_INT8, modelled=True),
    "fma": with_units(),
    "modelled amx": with_units(*AMX, modelled=True),
}


def each(*quick, slow=()):
    names = [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]
    return pytest.mark.parametrize("target", names, indirect=True)


@pytest.fixture(scope="module")
def target(request):
    class Chosen(CpuTarget):
        is_default = False

        def __init__(self, device):
            super().__init__(device, ISAS[request.param])

    with registry.supplied(request.param, Chosen):
        yield request.param


def small(*shape, dtype=HALF):
    return torch.randint(-4, 5, shape).to(dtype)


def linear(x, w):
    """Exact, where eager's order of adding may not be."""
    return (x.double() @ w.double().mT).float().to(x.dtype)


def routines(program):
    assert not any(isinstance(step, Call) for step in program.program.steps)
    sources = [source for step in program.kernels for source in step.sources]
    return [source.facts["routine"] for source in sources if source.facts["routine"]]


def largest_written(program):
    return max(root.numel.hint for step in program.program.steps for root in step.writes)


@each("amx", slow=["avx2", "dot", "fma"])
@pytest.mark.parametrize("name", PACKINGS)
def test_weights_are_unpacked_inside_the_matmul(target, name, threads):
    columns, depth = 264, 1152
    stored, weights = PACKINGS[name](columns, depth, HALF)
    fast, programs = compiled(lambda x, *stored: F.linear(x, weights(*stored)), target)
    x = small(37, depth)
    torch._dynamo.mark_dynamic(x, 0)
    threads(3)
    for given in x, small(2, depth), small(7, depth), small(300, depth):
        assert torch.equal(fast(given, *stored), linear(given, weights(*stored)))
    (program,) = programs
    assert len(routines(program)) == 1
    assert largest_written(program) < columns * depth / 4


@each("dot", slow=["amx", "avx2"])
@pytest.mark.parametrize("name", ["words_across_columns", "bytes_across_columns"])
def test_weights_whose_rows_share_a_set_of_the_cache(target, name):
    stored, weights = PACKINGS[name](1024, 384, HALF)
    fast, programs = compiled(lambda x, *stored: F.linear(x, weights(*stored)), target)
    assert torch.equal(fast(x := small(3, 384), *stored), linear(x, weights(*stored)))
    assert "few += " in programs[0].kernels[-1].sources[0].text


@each("dot", "avx2")
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_weight_keeps_its_value(target, stored):
    weights = torch.zeros(256, 1024, dtype=torch.uint8)
    weights[:, 5] = torch.arange(256)
    x, weights = torch.eye(1024, dtype=HALF)[5:7].clone(), weights.view(stored)
    fast, programs = compiled(lambda x, w: F.linear(x, w.to(HALF)), target)
    want = linear(x, weights.float())
    torch.testing.assert_close(fast(x, weights), want, rtol=0, atol=0, equal_nan=True)
    assert routines(*programs)


@each("avx2")
def test_small_weights_that_meet_one_row_are_unpacked_by_the_routine(target):
    stored, weights = PACKINGS["nibbles"](128, 256, HALF)
    fast, programs = compiled(lambda x, *stored: F.linear(x, weights(*stored)), target)
    assert torch.equal(fast(x := small(1, 256), *stored), linear(x, weights(*stored)))
    assert routines(*programs) == ["fma"]


@each("amx", "avx2", slow=["dot", "fma"])
@pytest.mark.parametrize("dtype", [HALF, torch.float16, torch.float32])
def test_each_weight_is_rounded_as_in_eager(target, dtype):
    """A row of the identity picks one weight, so no sum hides a difference."""
    cases = [
        PACKINGS[name](128, 2048, dtype) for name in ("nibbles", "table", "words_down_columns")
    ]
    stored = [(*each[:-1], torch.randn_like(each[-1])) for each, _ in cases]

    def program(x, stored):
        return [F.linear(x, weights(*own)) for own, (_, weights) in zip(stored, cases, strict=True)]

    fast, programs = compiled(program, target)
    for k in 0, 777, 2047:
        x = torch.eye(2048, dtype=dtype)[k : k + 1].clone()
        assert all(map(torch.equal, fast(x, stored), program(x, stored)))
    assert len(routines(*programs)) == 3


@each("amx", slow=["dot", "modelled amx"])
def test_ragged_edges_of_every_block_in_every_layout(target, threads, monkeypatch):
    monkeypatch.setattr(routing, "_packing_pays", lambda form, isa: True)

    def matmuls(x, w, by_columns, plain, multiply=F.linear):
        sides = x[:, 1:], by_columns.t()
        return [multiply(left, right) for left in sides for right in (w, plain.t())]

    fast, programs = compiled(matmuls, target, dynamic=True)
    sizes = [(67, 263, 131), (17, 257, 1025), (270, 600, 3001), (601, 70, 300), (3, 40, 70001)]
    for count, (rows, columns, depth) in enumerate([*sizes, (2, 3, 5), (3, 131, 2), (311, 2, 17)]):
        threads(count % 3 + 1)
        shapes = (rows, depth + 1), (columns, depth), (depth, rows), (depth, columns)
        inputs = [small(*shape) for shape in shapes]
        assert all(map(torch.equal, fast(*inputs), matmuls(*inputs, linear)))
    assert {len(routines(program)) for program in programs} == {4}


@each("amx", "avx2", slow=["dot", "fma"])
def test_nothing_past_the_depth_reaches_a_sum(target):
    def program(x, w):
        return F.linear(x[:, :-1], (1 / w[:, :-1]).to(HALF))

    x, w = small(5, 1002), torch.ones(200, 1002)
    x[:, -1] = w[:, -1] = torch.nan
    fast, programs = compiled(program, target)
    assert torch.equal(fast(x, w), linear(x[:, :-1], w[:, :-1]))
    assert routines(*programs)


@each("fma")
def test_a_few_transposed_rows_that_are_too_deep_to_keep_whole(target):
    def program(x, w):
        return x.t() @ w.float().t()

    x, w = small(65536, 6, dtype=torch.float32), small(64, 65536, dtype=torch.int8)
    fast, programs = compiled(program, target)
    assert torch.equal(fast(x, w), program(x, w))
    assert routines(*programs) == ["fma"]


@each("amx", "dot", slow=["modelled amx", "modelled dot"])
def test_bytes_in_every_layout(target):
    def program(x, w, scale):
        sides = x, x.t().contiguous().t()
        return [torch._int_mm(left, right) * scale for left in sides for right in (w.t(), w)]

    inputs = integers(torch.int8, 45, 301), integers(torch.int8, 301, 301), torch.randn(301)
    fast, programs = compiled(program, target)
    assert all(map(torch.equal, fast(*inputs), program(*inputs)))
    assert set(routines(*programs)) == {f"{target[-3:]}_int8"}


@each("amx", "avx2", slow=["dot", "fma"])
def test_groups_that_are_ragged_empty_or_out_of_order(target, threads):
    def program(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends), torch._grouped_mm(x, w, ends).relu()

    x, w = small(90, 136), small(5, 136, 136)
    fast, programs = compiled(program, target)
    threads(3)
    for ends in torch.tensor([(0, 1, 1, 50, 90), (90,) * 5, (40, 10, -20, 200, 90)]).int():
        ends = ends.clone()
        assert all(map(torch.equal, fast(x, w, ends), program(x, w, ends)))
    assert len(routines(*programs)) == 2


@each("amx", "avx2")
def test_chosen_experts_are_read_in_place(target):
    def program(x, w, chosen):
        return (w[chosen] @ x[..., None]).squeeze(-1)

    x, w = small(3, 512), small(6, 200, 512)
    fast, programs = compiled(program, target)
    chosen = torch.tensor([5, 0, -2])
    assert torch.equal(fast(x, w, chosen), linear(x[:, None], w[chosen])[:, 0])
    assert largest_written(*programs) < 200 * 512
    with pytest.raises(IndexError, match="index 6"):
        fast(x, w, torch.tensor([5, 6, 0]))


def test_checked_mode_keeps_the_routine():
    stored, weights = PACKINGS["nibbles"](256, 1024, HALF)
    fast, programs = compiled(lambda x, *s: F.linear(x, weights(*s)), "cpu", checked=True)
    x = small(3, 1024)
    assert torch.equal(fast(x, *stored), linear(x, weights(*stored)))
    assert routines(*programs)


@pytest.mark.skipif(not NATIVE.units, reason="this processor has no unit to lack")
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_an_export_is_rebuilt_only_if_it_needs_a_unit_that_is_missing(dtype, tmp_path):
    model, x = torch.nn.Linear(512, 512, bias=False, dtype=dtype), small(8, 512, dtype=dtype)
    model.weight.data = small(512, 512, dtype=dtype)
    polyfuse.export(model, x, tmp_path / "model.pf")
    with pytest.MonkeyPatch.context() as patch:
        chosen = registry.select("cpu", x.device).target
        patch.setattr(chosen, "isa", replace(NATIVE, units=()))
        loaded = polyfuse.load(tmp_path / "model.pf")
        assert loaded.rebuilt == (dtype is HALF)
        assert torch.equal(loaded(x), linear(x, model.weight))


@each(slow=["dot", "amx"])
def test_plain_weights_are_read_in_place_for_any_number_of_rows(target, threads, monkeypatch):
    monkeypatch.setattr(routing, "_packing_pays", lambda form, isa: True)
    fast, programs = compiled(lambda x, w: F.linear(x, w[:, 2:]), target)
    x, w = small(20, 1376), small(229, 1378)
    torch._dynamo.mark_dynamic(x, 0)
    for count, given in enumerate([x, *(small(rows, 1376) for rows in (3, 9, 16, 65, 530))]):
        threads(count % 3 + 1)
        assert torch.equal(fast(given, w), linear(given, w[:, 2:]))
    assert all(map(routines, programs))


@pytest.mark.parametrize(
    ("name", "is_transposed"),
    [
        ("words_down_columns", True),
        pytest.param("words_across_columns", True, marks=pytest.mark.slow),
        pytest.param("words_with_shuffled_groups", False, marks=pytest.mark.slow),
    ],
)
def test_frozen_weights_are_laid_along_the_depth_where_that_is_faster(name, is_transposed):
    stored, weights = PACKINGS[name](264, 1152, HALF)
    layer = torch.nn.ParameterList(torch.nn.Parameter(x, requires_grad=False) for x in stored)
    fast, programs = compiled(lambda x: F.linear(x, weights(*layer)), "cpu", freezing=True)
    x = small(2, 1152)
    assert torch.equal(fast(x), linear(x, weights(*stored)))
    read = [buffer.name for buffer in programs[0].program.steps[-1].reads]
    assert any("__lines" in name for name in read) == is_transposed
