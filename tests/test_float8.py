"""8-bit floats in whole programs, against eager, on every target."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from polyfuse_conformance.ir import data
from support import check, compiled, kernels_of

import polyfuse
from polyfuse import sdk
from polyfuse.core.bundles import bundle
from polyfuse.core.diagnose.replay.runner import KernelReplay
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, CallKind
from polyfuse.core.lowering import float8
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
both_types = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


class Unaware(ReferenceTarget):
    """Claims its types as a target did before there were 8-bit floats, and cannot take those."""

    def capabilities(self):
        dtypes = frozenset(dtype for dtype in DType if not dtype.is_half)
        return replace(super().capabilities(), dtypes=dtypes, native_float8=False)

    def emit(self, launch):
        assert "f8e" not in to_text(launch.kernel, origins=False)
        return super().emit(launch)


@pytest.fixture(autouse=True)
def unaware():
    with registry.supplied("unaware", Unaware):
        yield


@pytest.fixture(
    params=[
        *[(target, "cpu") for target in ("reference", "cpu", "cuda", "xpu")],
        pytest.param(("cuda", "cuda"), marks=NEEDS_GPU),
    ],
    ids="-".join,
)
def place(request):
    """A target, and the device of its tensors."""
    if registry.plugin(request.param[0]).status().availability is sdk.Availability.UNAVAILABLE:
        pytest.skip(f"{request.param[0]} is unavailable")
    return request.param


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def quantise(x, dtype=E4M3):
    scale = x.abs().amax(-1, keepdim=True).float() / 256
    return (x.float() / scale).to(dtype), scale


def calls_of(programs):
    return [(s.kind, s.op) for p in programs for s in p.program.steps if isinstance(s, Call)]


@both_types
def test_all_256_values_widen_as_in_eager(place, dtype):
    def widen(x):
        others = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, E4M3, E5M2
        return [x.to(other, copy=True) for other in others], x.view(torch.int8) + 1

    check(widen, every_value(dtype).to(place[1]), target=place[0], exact=True)


@both_types
def test_every_boundary_rounds_as_in_eager_from_every_type(place, dtype):
    single = torch.tensor(data.rounding_boundaries(DType.of(dtype)) + data.edge_values(DType.F32))
    # Eager rounds these to f32 first, which puts some of them on a tie.
    double = torch.cat([single.double() * (1 + nudge) for nudge in (-(2**-40), 2**-40)])
    halves = [
        torch.arange(-(2**15), 2**15, 8).short().view(x) for x in (torch.half, torch.bfloat16)
    ]
    whole = torch.cat([torch.arange(-500, 500), torch.tensor([61439, 61440, 2**40, -(2**62)])])
    integers = [whole.to(x) for x in (torch.int64, torch.int32, torch.int8, torch.bool)]
    inputs = [x.to(place[1]) for x in (single, double, *halves, *integers)]
    check(lambda *given: [x.to(dtype) for x in given], *inputs, target=place[0], exact=True)


@pytest.mark.parametrize("gives_nan", [False, True])
def test_overflow_follows_either_rule_of_eagers(monkeypatch, gives_nan):
    monkeypatch.setattr(float8, "_overflows_to_nan", lambda *_: gives_nan)

    def program(x, out):
        out.copy_(x)
        return x.to(E4M3), torch.where(x < 0, x.to(E4M3), 1000.0)

    x, out = torch.tensor([464, 464.1, math.inf, -464, -1e9]), torch.zeros(5, dtype=E4M3)
    with torch.compiler.config.patch(force_disable_caches=True):
        cast, chosen = compiled(program)[0](x, out)
    over = 0x7E + gives_nan
    assert cast.view(torch.uint8).tolist() == [0x7E, over, over, 0xFE, 0x80 + over]
    assert out.view(torch.uint8).tolist() == cast.view(torch.uint8).tolist()
    assert chosen.view(torch.uint8).tolist() == [over, over, over, 0xFE, 0x80 + over]


@both_types
def test_quantising_rows_is_one_kernel(place, dtype):
    x = torch.randn(6, 320).bfloat16().to(place[1])
    (program,) = check(lambda x: quantise(x, dtype), x, target=place[0], exact=True)
    assert len(program.program.steps) == len(kernels_of(program)) == 1


MOVES = {
    "views": lambda x, at: (x.t().contiguous(), x[1:, ::2].reshape(-1), x.unfold(1, 2, 3).clone()),
    "joins": lambda x, at: (torch.cat([x, x[:2]]), torch.stack([x] * 9), x.roll(1), x.repeat(2, 1)),
    "where": lambda x, at: (torch.where(x == x[0], x, -0.0), F.pad(x, (1, 2), value=0.3)),
    "reads": lambda x, at: (x[at], x.index_select(1, at), F.embedding(at, x)),
    "writes": lambda x, at: x.index_put((at,), x[:3]),
    "in_place": lambda x, at: (x[0].fill_(1.7), x[1].zero_(), x[2, :3].copy_(at * 30000)),
    "fills": lambda x, at: (torch.full_like(x, -2.6), x.new_ones(3), torch.eye(3, dtype=x.dtype)),
    "bits": lambda x, at: (x.view(torch.int32) + 1, (x.view(torch.uint8) ^ 128).view(x.dtype)),
    "arithmetic": lambda x, at: (x * x[3], x.abs() == x, x != 1000, x.isnan(), x.any(1)),
}


@both_types
@pytest.mark.parametrize("target", ["reference", "unaware"])
@pytest.mark.parametrize("name", MOVES)
def test_what_eager_can_do_is_compiled(name, target, dtype):
    x, at = every_value(dtype).view(16, 16), torch.tensor([7, 15, 2])
    check(MOVES[name], x, at, target=target, exact=True)


@both_types
def test_moving_keeps_the_bits_of_a_nan(place, dtype):
    x = every_value(dtype).to(place[1])
    moved = compiled(lambda x: torch.cat([x[100:], x[:100]]), place[0])[0](x)
    assert moved.view(torch.uint8).tolist() == [*range(100, 256), *range(100)]


REFUSED = {
    "add": lambda x: x + x,
    "sum": lambda x: x.sum(),
    "tril": lambda x: x.tril(),
    "nonzero": lambda x: x.nonzero(),
    "gather": lambda x: x.gather(0, torch.zeros(x.shape, dtype=torch.int64)),
    "masked_put": lambda x: x.index_put((x == x,), x[0, 0]),
    "overflowing_fill": lambda x: torch.full_like(x, math.inf),
}


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_stays_refused(name, rows):
    x = torch.ones(rows, 300, dtype=E4M3)
    with pytest.raises(RuntimeError) as eagers:
        REFUSED[name](x)
    with pytest.raises(eagers.type) as ours:
        compiled(REFUSED[name], strict=False)[0](x)
    assert str(eagers.value) in str(ours.value)


def test_a_fill_value_that_changes_is_checked_when_it_comes():
    fast, _ = compiled(lambda x, value: x.clone().fill_(value), dynamic=True)
    x = torch.zeros(4, dtype=E4M3)
    assert fast(x, 100).tolist() == [96] * 4
    with pytest.raises(RuntimeError, match="without overflow"):
        fast(x, 449)


def test_gradients_pass_through_casts():
    def program(x, w):
        return (x * 3).to(E4M3).float() * w.to(E5M2).float()

    check(program, *(torch.randn(40, requires_grad=True) for _ in "xw"), grad=True, exact=True)


def test_scaled_matmuls_stay_with_the_library():
    def linear(x, w, scale):
        rounded = (x / scale).to(E4M3)
        return torch._scaled_mm(rounded, w.t(), scale, scale, out_dtype=torch.float32)

    programs = check(linear, torch.randn(16, 32), torch.randn(16, 32).to(E4M3), torch.tensor(0.5))
    assert [kind for kind, _ in calls_of(programs)] == [CallKind.LIBRARY]


def test_a_mask_that_saturates_hides_no_key():
    def attention(q, k, v, keep):
        scores = torch.where(keep, q @ k.mT, -math.inf).to(E4M3).float()
        return scores.softmax(-1) @ v

    q, k, v = torch.zeros(1, 32, 16), torch.zeros(1, 1024, 16), torch.randn(1, 1024, 16)
    check(attention, q, k, v, torch.zeros(32, 1024, dtype=torch.bool))


def test_the_types_go_with_u8_whatever_a_target_lists():
    eights = {DType.F8E4M3, DType.F8E5M2}
    assert eights <= sdk.Capabilities(dtypes=frozenset({DType.F32, DType.U8})).dtypes
    assert not eights & sdk.Capabilities(dtypes=frozenset(DType) - {DType.U8}).dtypes


def smooth(x, w):
    rounded, scale = quantise(F.gelu(x * w.float()))
    return rounded, scale, x.softmax(-1).to(E5M2).float()


def smooth_inputs():
    return torch.randn(8, 200), torch.randn(200).to(E4M3)


@pytest.mark.parametrize("target", ["cpu", "unaware"])
def test_verify_raises_no_false_alarm(target):
    result = polyfuse.verify(smooth, *smooth_inputs(), target=target)
    assert result.ok and result.kernels and result.first_nan is None, str(result)
    assert not result.notes


@pytest.mark.parametrize("target", ["cpu", "unaware"])
@both_types
def test_verify_finds_where_a_nan_is_made(target, dtype):
    def program(x, sign):
        return (x.float() / x.float()).copysign(sign).to(dtype)

    x = torch.tensor([1.0, 0.0, 2.0]).to(dtype)
    for sign in torch.tensor([1.0, -1.0]):  # One of the two NaNs has the bits of poison.
        result = polyfuse.verify(program, x, sign, target=target)
        assert result.ok and "is made by aten.div" in result.first_nan


def miscompiling(base, old, new):
    class Miscompiling(base):
        def emit(self, launch):
            (kernel,) = parse(to_text(launch.kernel).replace(old, new)).steps
            return super().emit(replace(launch, kernel=kernel))

    return registry.supplied("miscompiling", Miscompiling)


@pytest.mark.parametrize("base", [ReferenceTarget, Unaware])
def test_a_wrong_kernel_is_named_and_its_bundle_replays_on_any_target(tmp_path, base):
    def program(x):
        return (x.float() * 3.25).to(E5M2)

    with miscompiling(base, "3.25", "3.5"):
        found = polyfuse.verify(program, every_value(E4M3), target="miscompiling")
        assert found.culprit.stage == "target" and "f8e5m2" in found.culprit.ir
        saved = bundle.load(found.save(tmp_path / "bundle"))
        for name in ("miscompiling", "unaware", "cpu"):
            replay = KernelReplay(saved, registry.select(name, registry.HOST))
            outcome = replay.run(replay.case)
            assert (outcome.failure is not None) == (name == "miscompiling")
            if outcome.failure is not None:
                assert "f8e4m3" in to_text(replay.shrunk(outcome).code)


def test_a_rounded_output_does_not_excuse_a_wrong_scale():
    def program(x):
        y = x.exp()
        return y.to(E4M3), y * 3.25

    with miscompiling(ReferenceTarget, "3.25", "3.3"):
        assert polyfuse.verify(program, torch.randn(99), target="miscompiling").culprit.kernel


@pytest.mark.parametrize("target", ["cpu", "unaware"])
def test_checked_mode_and_explain_run_them(target):
    x = torch.randn(4, 70)
    check(quantise, x, target=target, exact=True, checked=True)
    (kernel,) = polyfuse.explain(quantise, x, target=target).kernels
    assert "f8e4m3" in kernel.ir


@pytest.mark.filterwarnings("error::polyfuse.PolyfuseWarning")
@pytest.mark.parametrize("base", [ReferenceTarget, Unaware])
def test_the_tuner_lets_schedules_round_a_step_apart(tmp_path, base):
    seen, clock = [], itertools.count()

    class Tuned(base):
        def schedules(self, kernel):
            return [[sdk.Launch(kernel, {"factor": factor})] for factor in ("3.25", "3.3")]

        def emit(self, launch):
            source = super().emit(launch)
            return replace(source, text=source.text.replace("3.25", launch.settings["factor"]))

        def seconds(self, work):
            seen.append(work())
            return 1 + next(clock) % 2

    x = torch.randn(500).to(E4M3)
    with registry.supplied("tuned", Tuned):
        options = {"mode": "max-autotune", "cache_dir": str(tmp_path)}
        check(lambda x: (x.float() * 3.25).to(E4M3), x, target="tuned", exact=True, **options)
    assert seen


def test_an_export_holds_such_weights_and_loads_on_another_target(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(40).to(E5M2))

        def forward(self, x):
            return quantise(x.float() * self.weight.float())

    model, x = Scaled(), torch.randn(3, 40).to(E4M3)
    polyfuse.export(model, (x,), tmp_path / "model.pf", target="cpu")
    for target in ("cpu", "unaware"):
        got = polyfuse.load(tmp_path / "model.pf", target=target)(x)
        assert [y.tolist() for y in got] == [y.tolist() for y in model(x)]
