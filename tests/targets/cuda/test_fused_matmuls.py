"""Matmuls that the default mode generates: few rows, operands with a body, gates and experts."""

import dataclasses
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
from packings import PACKINGS, integers
from support import compiled

import polyfuse
from polyfuse.core.ir.program import Call
from polyfuse.core.plugins import registry
from polyfuse.sdk import Route
from polyfuse.targets.cuda import builder, lowerings, routing
from polyfuse.targets.cuda.matmuls import tiles
from polyfuse.targets.cuda.target import CudaTarget

HALF = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:.*is emulated")


@pytest.fixture
def on(device):
    """Compiles for the real GPU, or for one with this capability and number of processors."""

    class Chosen(CudaTarget):
        is_default, gpu = False, (90, 2)

        def __init__(self, device):
            super().__init__(device)
            if not self._native:
                self._capabilities = [self.gpu[0]]
            self._processors = self.gpu[1]

    def compile_for(function, capability=90, processors=2, **options):
        Chosen.gpu = capability, processors
        fast, programs = compiled(function, "chosen", **options)

        def call(*inputs):
            torch.set_default_device(None)  # Under one, Dynamo cannot trace `unflatten`.
            try:
                return fast(*inputs)
            finally:
                torch.set_default_device(device)

        return call, programs

    torch.set_default_device(device)
    with registry.supplied("chosen", Chosen):
        yield compile_for
    torch.set_default_device(None)


def small(*shape, dtype=HALF):
    return torch.randint(-4, 5, shape).to(dtype)


def linear(x, w):
    """Exact, where eager's order of adding may not be."""
    return (x.double() @ w.double().mT).float().to(x.dtype)


def launches(program):
    """The settings of each launch of matmuls, none of which may be left to the library."""
    assert not [s.op for s in program.program.steps if isinstance(s, Call) and "mm" in s.op]
    found = [launch.settings for step in program.kernels for launch in step.built.schedule]
    return [settings for settings in found if settings.get("products")]


def largest_written(program):
    return max(root.numel.hint for step in program.program.steps for root in step.writes)


def only_shape(monkeypatch, *fields, **named):
    monkeypatch.setattr(tiles, "shapes", lambda *_: [tiles.Shape(*fields, **named)])


def slow_unless(names, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in names]


FUSED = [name for name in PACKINGS if name != "words_with_shuffled_groups"]


@pytest.mark.parametrize("name", slow_unless(FUSED, "nibbles"))
def test_weights_are_unpacked_inside_the_matmul(on, name):
    columns, depth = 72, 1152
    stored, weights = PACKINGS[name](columns, depth, HALF)
    fast, programs = on(lambda x, *stored: F.linear(x, weights(*stored)))
    x = small(3, depth)
    torch._dynamo.mark_dynamic(x, 0)
    for given in x, small(21, depth):
        assert torch.equal(fast(given, *stored), linear(given, weights(*stored)))
    (program,) = programs
    assert [x["nests"][0]["rows"][-2] for x in launches(program)] == [64, 8]
    assert largest_written(program) < columns * depth / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("rows", "dtype"), [(1, HALF), (16, torch.float16), (40, HALF)])
def test_each_weight_is_rounded_as_in_eager(on, name, rows, dtype):
    """A row of the identity picks one weight, so no sum hides a difference."""
    (*stored, scale), weights = PACKINGS[name](136, 2048, dtype)
    stored.append(torch.randn(scale.shape).to(scale.dtype))
    fast, programs = on(lambda x, *stored: F.linear(x, weights(*stored)))
    picked = torch.randperm(2048)[:rows]
    x = torch.eye(2048, dtype=dtype)[picked]
    assert torch.equal(fast(x, *stored), weights(*stored).t()[picked])
    assert launches(*programs)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("rows", "columns"), [(200, 24), (9, 40)])
def test_every_tile_of_weights_with_few_columns(on, name, rows, columns, monkeypatch):
    """With more rows than columns, the weights are a dot's right operand, in another layout."""
    stored, weights = PACKINGS[name](columns, 256, HALF)
    x, offered, shapes = small(rows, 256), [], tiles.shapes

    def check():
        torch.compiler.reset()
        fast, programs = on(lambda x, *stored: F.linear(x, weights(*stored)) + 1)
        assert torch.equal(fast(x, *stored), linear(x, weights(*stored)) + 1)
        assert launches(*programs)

    monkeypatch.setattr(routing, "route", lambda *_: Route.GENERATE)
    monkeypatch.setattr(tiles, "shapes", lambda *given: offered.extend(shapes(*given)) or offered)
    check()
    for shape in list(dict.fromkeys(offered))[1:]:
        only_shape(monkeypatch, *dataclasses.astuple(shape))
        check()


def wraps(w):
    return ((w & 15) - 8).to(HALF)


def rounds_twice(w):
    return ((w >> 1).to(HALF) + 200) * 1.5 - 3


def changes_sign(w):
    return (w << 1).to(torch.int8).to(HALF) + (w.to(torch.int8) >> 5).to(HALF)


def has_gaps(w):
    return (w & 0x5A).to(HALF) * (w // 16 % 4).to(HALF) - (w // 3).to(HALF)


def rounds_to_float8(w):
    wide = (w.to(HALF) * 0.37).to(torch.float8_e4m3fn).to(HALF)
    return wide + (w & 63).to(torch.float8_e5m2).to(HALF)


def rounds_to_the_other_half(w):
    return (w.to(HALF) * 2**-27).half().to(HALF) * 2**27 + (w.to(HALF) / 3).int().to(HALF)


def chooses(w):
    return torch.where(w > 100, (w % 8).float().exp2(), -(w & 1).float()).to(HALF)


BODIES = (
    wraps,
    rounds_twice,
    changes_sign,
    has_gaps,
    rounds_to_float8,
    rounds_to_the_other_half,
    chooses,
)


@pytest.mark.parametrize("body", slow_unless(BODIES, wraps, rounds_to_float8))
def test_every_byte_gives_eagers_weight(on, body):
    w = torch.arange(256 * 64).view(256, 64).t().contiguous().view(256, 64).to(torch.uint8)
    w[:, 0] = torch.arange(256)
    fast, programs = on(lambda x, w: F.linear(x, body(w)))
    x = torch.eye(64, dtype=HALF)[:2].clone()
    assert torch.equal(fast(x, w), body(w).t()[:2])
    assert launches(*programs)


@pytest.mark.parametrize("along", slow_unless(["depth", "lines"], "lines"))
def test_a_split_depth_with_ragged_parts_takes_its_epilogue(on, along, monkeypatch):
    only_shape(monkeypatch, 4, 64, 256, 4, 3, parts=3, warps_along=along, prefetch=1 << 12)
    stored, weights = PACKINGS["nibbles"](70, 1408, HALF)
    fast, programs = on(lambda x, skip, *s: skip.add_(F.linear(x, weights(*s)).relu()))
    x, skip = small(3, 1408), small(3, 70)
    want = skip + linear(x, weights(*stored)).relu()
    assert torch.equal(fast(x, skip, *stored), want) and torch.equal(skip, want)
    assert [len(step.sources) for step in programs[0].kernels if step.kernel.nodes] == [2]


def test_nothing_past_the_depth_reaches_a_sum(on):
    def program(x, w):
        return F.linear(x[:, :-1], (1 / w[:, :-1]).to(HALF))

    x, w = small(5, 1002), torch.ones(40, 1002)
    x[:, -1] = w[:, -1] = torch.nan
    fast, programs = on(program)
    assert torch.equal(fast(x, w), linear(x[:, :-1], w[:, :-1]))
    assert launches(*programs)


@pytest.mark.slow
def test_symbolic_sizes_misaligned_operands_and_weights_on_the_left(on, never_realigned):
    def program(w, scale, x):
        return (w.to(HALF) * scale) @ x

    fast, programs = on(program, dynamic=True)
    for rows, depth, columns, shift in (200, 160, 3, 0), (131, 77, 5, 0), (200, 160, 3, 1):
        w = (integers(torch.int8, rows * depth + shift) >> 4)[shift:].view(rows, depth)
        scale, x = small(rows, 1), small(depth * columns + shift)[shift:].view(depth, columns)
        assert torch.equal(fast(w, scale, x), linear(w.to(HALF) * scale, x.t()))
    assert all(map(launches, programs))


def gated(x, gate, up, multiply=F.linear):
    return multiply(x, gate).relu() * multiply(x, up)


def test_gate_and_up_are_one_matmul_and_projections_one_launch(on):
    def program(x, gate, up, q, k, multiply=F.linear):
        return gated(x, gate, up, multiply), multiply(x, q), multiply(x, k)

    inputs = small(2, 2048), small(128, 2048), small(128, 2048), small(144, 2048), small(130, 2048)
    fast, programs = on(lambda x, *w: (program(x, *w)[0], *program(x + 1, *w)[1:]))
    got, (x, *w) = fast(*inputs), inputs
    want = program(x, *w, linear)[0], *program(x + 1, *w, linear)[1:]
    assert all(map(torch.equal, got, want))
    assert sorted(len(x["nests"]) for x in launches(*programs)) in ([1, 2], [3])


def halves_gated(x, w, multiply=F.linear):
    gate, up = multiply(x, w).chunk(2, -1)
    return gate.relu() * up


def test_a_gate_with_many_rows_is_persistent(on):
    x, w = small(2, 131, 72), small(2 * 136, 72)
    fast, programs = on(halves_gated)
    assert torch.equal(fast(x, w), halves_gated(x, w, linear))
    assert [settings["descriptors"] for settings in launches(*programs)] == [True]


@pytest.mark.slow
def test_a_gate_keeps_what_its_gradient_needs(on):
    x, w = small(3, 1024).requires_grad_(), small(2 * 136, 1024)
    fast, programs = on(halves_gated)
    got, want = fast(x, w), halves_gated(x, w, linear)
    assert torch.equal(got, want) and len(launches(programs[0])) == 1
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (got, want)]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=32)


def test_a_gate_waits_for_no_change_to_its_input(on):
    def program(x, gate, up, multiply=F.linear):
        first = multiply(x, gate)
        x.add_(1)
        return first * multiply(x, up)

    x, gate, up = small(2, 2048), small(128, 2048), small(128, 2048)
    assert torch.equal(on(program)[0](x.clone(), gate, up), program(x, gate, up, linear))


@pytest.mark.parametrize("capability", slow_unless([90, 86], 90))
def test_bytes_in_every_layout(on, capability):
    def program(x, w, scale, multiply=torch._int_mm):
        sides = x, x.t().contiguous().t()
        return [multiply(left, right) * scale for left in sides for right in (w.t(), w)]

    def exactly(a, b):
        return (a.double() @ b.double()).int()

    inputs = integers(torch.int8, 144, 240), integers(torch.int8, 240, 240), torch.randn(240)
    fast, programs = on(program, capability)
    assert all(map(torch.equal, fast(*inputs), program(*inputs, exactly)))
    assert launches(*programs)


def by_rows(x, w, ends):
    group = (torch.arange(len(x))[:, None] >= ends).sum(1)
    return linear(x[:, None], w[group])[:, 0]


@pytest.mark.parametrize("rows", slow_unless([300, 40, 8], 300))
def test_experts_with_ragged_and_empty_groups_take_their_gather_and_activation(on, rows):
    def program(x, order, w, ends, multiply=lambda x, w, ends: torch._grouped_mm(x, w.mT, ends)):
        gate, up = multiply(x[order], w, ends).chunk(2, -1)
        return gate.relu() * up

    x, w, order = small(20, 136), small(4, 2 * 136, 136), torch.randint(20, (rows,))
    fast, programs = on(program)
    for ends in (0, 1, 1, rows), (rows,) * 4, (rows // 2 + 1, rows - 3, rows - 1, rows):
        ends = torch.tensor(ends, dtype=torch.int32)
        assert torch.equal(fast(x, order, w, ends), program(x, order, w, ends, by_rows))
    assert len(launches(*programs)) == 1
    assert rows == 8 or largest_written(*programs) == rows * 136
    with pytest.raises(IndexError, match="index 20"):
        fast(x, order.fill_(20), w, ends)
        polyfuse.synchronize()


@pytest.mark.slow
def test_the_gradients_of_experts(on, monkeypatch):
    def gradients(function):
        return torch.autograd.grad(function(x, w, ends), (x, w), upstream)

    x, w = small(90, 64), small(4, 48, 64)
    x, w, upstream = x.requires_grad_(), w.requires_grad_(), small(90, 48)
    monkeypatch.setattr(lowerings, "_GROUPED_BY_CUTLASS", ())
    ends = torch.tensor([0, 37, 38, 90], dtype=torch.int32)
    fast, programs = on(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), 86)
    assert all(map(torch.equal, gradients(fast), gradients(by_rows)))
    assert [len(launches(program)) for program in programs] in ([1, 1], [1, 2])


def test_groups_of_the_depth_with_few_rows(on, monkeypatch):
    monkeypatch.setattr(lowerings, "_GROUPED_BY_CUTLASS", ())
    a, b, ends = small(8, 96), small(40, 96), torch.tensor([16, 16, 96], dtype=torch.int32)
    fast, programs = on(lambda a, b, ends: torch._grouped_mm(a, b.t(), ends))
    want = [linear(a[:, part], b[:, part]) for part in (slice(16), slice(0), slice(16, 96))]
    assert torch.equal(fast(a, b, ends), torch.stack(want)) and launches(*programs)


@pytest.mark.parametrize("rows", slow_unless([3, 50], 3))
def test_chosen_experts_are_read_in_place_in_any_order(on, rows):
    def program(x, w, scale, chosen):
        return ((w[chosen].to(HALF) * scale[chosen]) @ x[..., None]).squeeze(-1)

    x, w, scale = small(rows, 256), integers(torch.int8, 6, 72, 256) >> 4, small(6, 72, 1)
    fast, programs = on(program)
    chosen = torch.randint(-6, 6, (rows,))
    want = linear(x[:, None], w[chosen].to(HALF) * scale[chosen])[:, 0]
    assert torch.equal(fast(x, w, scale, chosen), want)
    assert launches(*programs) and largest_written(*programs) < 72 * 256
    with pytest.raises(IndexError, match="index 6"):
        fast(x, w, scale, chosen.fill_(6))
        polyfuse.synchronize()


@pytest.mark.slow
def test_experts_keep_their_groups_if_the_rows_may_grow(on):
    fast, programs = on(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends))
    w, x = small(4, 64, 64), small(4, 64)
    torch._dynamo.mark_dynamic(x, 0)
    for given in x, small(150, 64):
        ends = torch.tensor([1, 1, 3, len(given)], dtype=torch.int32)
        assert torch.equal(fast(given, w, ends), by_rows(given, w, ends))
    (settings,) = launches(*programs)
    assert settings["spans"] and settings["nests"][0]["rows"][1] == 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dynamic"), [("nibbles", True), ("words_with_shuffled_groups", False)]
)
def test_weights_that_are_slow_to_unpack_are_written_out(on, name, dynamic):
    stored, weights = PACKINGS[name](136, 256, HALF)
    fast, programs = on(lambda x, *s: F.linear(x, weights(*s)), dynamic=dynamic)
    x = small(3, 256)
    assert torch.equal(fast(x, *stored), linear(x, weights(*stored)))
    assert largest_written(*programs) == 136 * 256


def test_checked_mode_keeps_the_matmul(on):
    stored, weights = PACKINGS["nibbles"](32, 1024, HALF)
    fast, programs = on(lambda x, *s: F.linear(x, weights(*s)), checked=True)
    x = small(3, 1024)
    assert torch.equal(fast(x, *stored), linear(x, weights(*stored)))
    assert launches(*programs)


@pytest.mark.parametrize("depth", slow_unless([4096, 896], 4096))
@pytest.mark.parametrize("name", slow_unless(["nibbles", "words", "words_down_columns"], "nibbles"))
def test_unpacked_weights_stay_in_registers(on, name, depth, monkeypatch, tmp_path):
    stored, weights = PACKINGS[name](64, depth, HALF)
    fast, programs = on(lambda x, *s: F.linear(x, weights(*s)))
    fast(small(1, depth), *stored)
    source = programs[0].kernels[-1].sources[0]
    monkeypatch.chdir(tmp_path)
    ptx = builder.compile_kernel(source.name, source.text, source.facts, 90)[0].asm["ptx"]
    assert "cp.async" in ptx and "fma.rn.bf16x2" in ptx and "cvt.rn.f32.u" not in ptx
    assert ptx.count("st.shared") + ptx.count("stmatrix") < 16


SHIFTED_BY_PLACE = """
kernel tested(x: bf16[200, 128], packed: u8[24, 64]) -> (y: f32[200, 24]):
  parallel i < 200, j < 24:
    contract k < 128:
      nibble = (i32(packed[j, k // 2]) >> index(4 * (k % 2), i32)) & 15
      total = dot(x[i, k], bf16(f32(nibble)))
    y[i, j] = total
"""


def test_each_term_keeps_its_own_shift(agrees, device, monkeypatch, tmp_path):
    """Triton took all the shifts for the first, which only its machine code shows."""
    only_shape(monkeypatch, 16, 32, 128, 4, 4, warps_along="depth")
    inputs = small(200, 128), integers(torch.uint8, 24, 64)
    source = agrees(SHIFTED_BY_PLACE, device, inputs).kernels[0].sources[0]
    monkeypatch.chdir(tmp_path)
    ptx = builder.compile_kernel(source.name, source.text, source.facts, 90)[0].asm["ptx"]
    assert len(set(re.findall(r"shr\.[su]32\s+%r\d+, %r\d+, (%r\d+);", ptx))) > 1


def rms(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def centred(x, gain):
    return F.layer_norm(x, gain.shape, gain, gain)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "rows"), [(rms, 1), (centred, 2), (rms, 5)])
def test_a_norm_of_a_few_rows_is_computed_inside_the_matmuls_that_read_it(on, norm, rows):
    def layer(x, gain, first, second):
        h = norm(x, gain)
        return F.linear(h, first), F.linear(h, second).relu()

    fast, programs = on(layer)
    x = torch.randn(rows, 1152).to(HALF) * torch.arange(1, rows + 1)[:, None]
    gain, first, second = small(1152), small(232, 1152), small(240, 1152)
    want = linear(norm(x, gain), first), linear(norm(x, gain), second).relu()
    for got, wanted in zip(fast(x, gain, first, second), want, strict=True):
        assert (got - wanted).float().norm() < 2e-3 * wanted.float().norm()
    assert all(step.kernel.nodes for step in programs[0].kernels)


def test_a_norm_of_several_rows_spills_no_register(on, monkeypatch, tmp_path):
    fast, programs = on(lambda x, gain, w: F.linear(rms(x, gain), w))
    fast(small(2, 1024), small(1024), small(256, 1024))
    (step,) = programs[0].kernels
    source = step.sources[0]
    monkeypatch.chdir(tmp_path)
    kernel = builder.compile_kernel(source.name, source.text, source.facts, 90)[0]
    Path("cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "cubin"]
    assert " STACK:0 " in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_a_rotary_embedding_and_a_cache_update_end_the_matmuls_before_them(on):
    def step(x, q, k, v, cos, sin, at, keys, values):
        q, k, v = (F.linear(x, w).view(2, -1, 1, 64) for w in (q, k, v))
        q, k = (t * cos + torch.cat((-t[..., 32:], t[..., :32]), -1) * sin for t in (q, k))
        keys.index_copy_(2, at, k)
        values.index_copy_(2, at, v)
        return q

    fast, programs = on(step)
    given = (
        small(2, 1024),
        small(512, 1024),
        small(256, 1024),
        small(256, 1024),
        small(64),
        small(64),
    )
    given = *(x.sign() for x in given), torch.tensor([3])
    caches = small(2, 4, 5, 64), small(2, 4, 5, 64)
    wanted = [cache.clone() for cache in caches]
    assert torch.equal(fast(*given, *caches), step(*given, *wanted))
    assert all(map(torch.equal, caches, wanted))
    check, matmuls = programs[0].program.steps
    assert check.checks and len(matmuls.nodes) == 3
