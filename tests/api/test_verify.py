import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import faulty_targets
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polyfuse
from polyfuse.core.bundles import bundle
from polyfuse.core.diagnose.replay import runner
from polyfuse.core.ir.builder import Copier, rewrite
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.passes import pipeline
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Capabilities, Route


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.squash = nn.LayerNorm(6), nn.Linear(6, 5), nn.Tanh()

    def forward(self, x):
        return self.squash(self.linear(self.norm(x)))


def verify(target_class, model, *inputs, **keywords):
    with registry.supplied("faulty", target_class):
        return polyfuse.verify(model, *inputs, target="faulty", **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_model_passes_forward_and_backward(dtype):
    model = nn.Sequential(Net(), nn.BatchNorm1d(5), nn.Softmax(-1)).to(dtype)
    result = polyfuse.verify(model, torch.randn(7, 6, dtype=dtype), target="reference")
    assert result.ok and result.culprit is None, result
    assert result.kernels >= 4 and result.notes == [] and result.first_nan is None
    assert model[1].num_batches_tracked == 1
    with pytest.raises(polyfuse.PolyfuseError, match="nothing was found"):
        result.save("unused")


def test_cancellation_thresholds_and_large_angles_raise_no_alarm():
    def delicate(x):
        total = (x - x.mean()).sum()
        angles = torch.arange(4096) * torch.exp(-torch.arange(8.0)[:, None] / 3)
        return total, (x * 0.1 * 10 >= x).float(), angles.sin()

    result = polyfuse.verify(delicate, torch.randn(4096) + 100, target="reference")
    assert result.ok, result


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("Wrong", "[0] is"),
        ("SlightlyWrong", "elements are wrong"),
        ("Varying", "its result varies"),
        ("Overrunning", "wrote to element 15"),
        ("Overreading", "[14]"),
        ("Scribbling", "should only read"),
    ],
)
def test_a_faulty_kernel_is_named_with_its_module_and_line(fault, message):
    with torch.no_grad():
        result = verify(getattr(faulty_targets, fault), Net(), torch.randn(3, 6))
    culprit = result.culprit
    assert not result.ok and result.kernels >= 1
    assert (culprit.stage, culprit.graph, culprit.origin.module) == (
        "target",
        "inference",
        "squash",
    )
    assert message in culprit.message and "tanh(" in culprit.ir
    assert "test_verify.py:" in str(result)


def test_a_fault_that_needs_a_misaligned_input_is_found_and_replays(tmp_path, never_realigned):
    x = torch.randn(9)
    assert verify(faulty_targets.AssumingAlignment, torch.tanh, x).ok
    result = verify(faulty_targets.AssumingAlignment, torch.tanh, x[1:])
    with registry.supplied("faulty", faulty_targets.AssumingAlignment):
        for data in True, False:
            saved = bundle.load(result.save(tmp_path, data=data))
            again = runner.KernelReplay(saved, registry.select("faulty", registry.HOST))
            assert "should be" in again.run(again.case).failure


@pytest.mark.parametrize(("units", "ok"), [(4, True), (16, False)])
def test_a_function_is_held_to_its_stated_accuracy(units, ok):
    class Sloppy(ReferenceTarget):
        def emit(self, launch):
            source, factor = super().emit(launch), 1 + units * 2.0**-23
            return replace(
                source, text=re.sub(r"exp\([^()]*\)", rf"(\g<0> * {factor})", source.text)
            )

    assert verify(Sloppy, F.silu, torch.linspace(-120, 120, 2001)).ok == ok


def test_what_the_ir_leaves_open_raises_no_alarm():
    class Other(faulty_targets.Wrong):
        words = ("i32(",)

        def harm(self, tensors):
            tensors[-1][0] = -(2**31)

    assert verify(Other, torch.Tensor.int, torch.tensor([torch.nan, 1.0])).ok
    assert not verify(Other, torch.Tensor.int, torch.tensor([0.5, 1.0])).ok


def test_a_wild_index_is_caught_where_it_is_made():
    def pooled(ids, states):
        return states.flatten(1) @ states.flatten(1).T, ids.argmax(-1)

    inputs = torch.ones(2, 77, dtype=torch.int64), torch.randn(2, 77, 3)
    result = verify(faulty_targets.WildArgmax, pooled, *inputs)
    assert "is 992, and should be 0" in result.culprit.message


def test_a_fault_in_the_backward_pass_is_found():
    class WrongCosine(faulty_targets.Wrong):
        words = ("cos(",)

    result = verify(WrongCosine, torch.sin, torch.randn(4, requires_grad=True))
    assert (result.culprit.graph, result.kernels) == ("backward", 1)


def test_a_compilers_crash_is_a_culprit():
    with pytest.warns(polyfuse.PolyfuseWarning):
        culprit = verify(faulty_targets.Unbuildable, torch.tanh, torch.randn(4)).culprit
    assert culprit.stage == "build" and "crashed" in culprit.message


@pytest.mark.parametrize(
    "after", [nn.Identity(), nn.Dropout(), lambda x: x * x.detach().histogram(1).hist]
)
def test_a_faulty_pass_is_named_and_its_bundle_replays(after, monkeypatch, tmp_path):
    class Dropper(Copier):
        def op(self, old, args):
            return args[0] if old.op == "tanh" else super().op(old, args)

    def drop_tanh(program, capabilities):
        return program.with_steps(
            [
                Kernel(s.name, tuple(rewrite(n, Dropper) for n in s.nests))
                if isinstance(s, Kernel)
                else s
                for s in program.steps
            ]
        )

    def replayed():
        return runner.run_program(
            bundle.load(tmp_path), registry.select("reference", registry.HOST)
        )

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "PIPELINE", (drop_tanh, *pipeline.PIPELINE))
        net = Net()
        result = polyfuse.verify(lambda x: after(net(x)), torch.randn(6, 3).T, target="reference")
        assert (result.culprit.stage, result.culprit.graph) == ("drop_tanh", "forward")
        result.save(tmp_path)
        assert "should be" in replayed().failure
    assert replayed().failure is None


def test_a_wrong_freeze_is_named_and_replayed(monkeypatch, tmp_path):
    def freeze(program, context):
        return parse(to_text(program).replace("tanh(", "sin(")) if context.frozen else program

    net, reference = Net(), registry.select("reference", registry.HOST)
    with monkeypatch.context() as patch, torch.no_grad():
        passes = [freeze if entry is pipeline.freeze else entry for entry in pipeline.PIPELINE]
        patch.setattr(pipeline, "PIPELINE", passes)
        result = polyfuse.verify(net, torch.randn(3, 6), target="reference", freezing=True)
        assert result.culprit.stage == "freeze"
        result.save(tmp_path)
        assert "should be" in runner.run_program(bundle.load(tmp_path), reference).failure
    assert runner.run_program(bundle.load(tmp_path), reference).failure is None


def test_a_tensor_is_an_input_even_under_an_option_s_name():
    x = torch.randn(4)
    assert polyfuse.verify(lambda x, target: x - target, x, target=x + 1).kernels == 1


def kept_by(error):
    return bundle.load(Path(str(error).rpartition("polyfuse replay ")[2]))


def test_a_pass_that_makes_a_data_race_is_named_and_leaves_a_bundle(monkeypatch):
    def collide(program, capabilities):
        return parse(to_text(program).replace("tanh[i0]", "tanh[0]"))

    reference = registry.select("reference", registry.HOST)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "PIPELINE", (*pipeline.PIPELINE, collide))
        with pytest.raises(polyfuse.InvalidIR, match="after collide") as caught:
            polyfuse.compile(torch.tanh, target="reference")(torch.ones(4))
        saved = kept_by(caught.value)
        assert "after collide" in runner.run_program(saved, reference).failure
    assert runner.run_program(saved, reference).failure is None


def test_an_exception_in_an_emitter_names_the_kernel_and_leaves_a_bundle():
    class Confused(ReferenceTarget):
        def emit(self, launch):
            raise KeyError("tanh")

    with registry.supplied("faulty", Confused):
        with pytest.raises(polyfuse.BuildError, match=r"KeyError.*\n.*aten\.tanh") as caught:
            polyfuse.compile(torch.tanh, target="faulty")(torch.ones(4))
        again = runner.KernelReplay(kept_by(caught.value), registry.select("faulty", registry.HOST))
        assert again.run(again.case).kind == "build"


def test_a_faulty_lowering_is_told_from_a_pass(monkeypatch):
    from polyfuse.core.ir import scalar

    made = scalar.Op.__init__
    monkeypatch.setattr(
        scalar.Op, "__init__", lambda self, op, *rest: made(self, op.replace("cos", "sin"), *rest)
    )
    culprit = polyfuse.verify(
        lambda x: x.exp().cos() + 1, torch.randn(4), target="reference"
    ).culprit
    assert (culprit.stage, culprit.origin.operator) == ("lowering", "aten.cos")


def test_the_operator_that_makes_the_first_nan_is_named():
    def unstable(x):
        return (torch.where(x > 0, x.log(), 0) + (x - 1).sqrt()).softmax(-1) * 2

    result = polyfuse.verify(unstable, torch.tensor([-1.0, 2.0]), target="reference")
    assert result.ok and result.first_nan.startswith("is made by aten.sqrt")


@pytest.mark.parametrize("then", [lambda x: x, torch.relu])
def test_a_nan_that_a_library_makes_is_traced_to_it(then):
    x = torch.tensor([[torch.inf, -torch.inf]], dtype=torch.float64)
    result = polyfuse.verify(lambda x: then(torch.fft.irfft(x, 2)), x, target="reference")
    assert result.ok and re.match("comes out of aten.*fft", result.first_nan)


def test_a_nan_is_followed_through_a_generated_matmul():
    class Multiplying(ReferenceTarget):
        def route(self, kernel):
            return Route.GENERATE

    x, weight = torch.randn(64, 64), torch.randn(64, 64)
    x[3, :2] = torch.inf
    weight[:2, 5] = torch.tensor([1.0, -1.0])
    assert verify(Multiplying, torch.mm, x, weight).first_nan.startswith("is made by aten.mm")
    weight[0, 0] = torch.nan
    assert verify(Multiplying, torch.mm, x, weight).first_nan.startswith("is already in")


def test_random_graphs_get_their_own_numbers_and_say_what_was_not_checked():
    polyfuse.compile(lambda x: F.dropout(x, 0.5) * 2, target="reference")(torch.ones(64))
    following = torch.rand(3)
    torch.manual_seed(0)
    result = polyfuse.verify(lambda x: F.dropout(x, 0.5) * 2, torch.ones(64), target="reference")
    assert result.ok and result.kernels and "random" in result.notes[0]
    assert torch.equal(torch.rand(3), following)


def test_colliding_stores_may_land_in_any_order():
    class Backwards(faulty_targets.Wrong):
        words = ("last=",)

        def capabilities(self):
            return Capabilities()

        def harm(self, tensors):
            tensors[-1][0] = 1.0

    def put(x, at, values):
        return x.index_put_((at,), values)

    values = torch.tensor([1.0, 2.0, 3.0])
    repeated = verify(Backwards, put, torch.zeros(4), torch.tensor([0, 0, 2]), values).culprit
    assert repeated is None or repeated.stage != "target"
    assert verify(Backwards, put, torch.zeros(4), torch.tensor([1, 0, 2]), values).culprit.kernel


def test_a_bad_index_of_the_users_is_raised_as_usual():
    with pytest.raises(IndexError, match="index 9 is out of range"):
        polyfuse.verify(lambda x, i: x[i] + 1, torch.ones(3), torch.tensor([9]), target="reference")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*emulated")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_may_round_its_weights(dtype):
    pytest.importorskip("triton")

    def capped(q, k, v):
        scores = 30 * torch.tanh(q @ k.transpose(-1, -2) / 240)
        position = torch.arange(q.shape[-2])
        return scores.masked_fill(position[:, None] < position, -torch.inf).softmax(-1) @ v

    inputs = (torch.randn(3, 1, 2, 128, 32) * 2).to(dtype)
    assert "attend(" in polyfuse.explain(capped, *inputs, target="cuda").graphs[0].ir
    result = polyfuse.verify(capped, *inputs, target="cuda")
    assert result.ok, result


def test_the_backward_pass_starts_from_tensors_in_any_object():
    wrong = type("WrongCosine", (faulty_targets.Wrong,), {"words": ("cos(",)})
    x = torch.randn(4, requires_grad=True)
    assert verify(wrong, lambda x: SimpleNamespace(loss=x.sin()), x).culprit.graph == "backward"


def test_eager_s_own_loss_of_precision_raises_no_alarm():
    """Its bf16 gradient of an embedding stops growing at 512."""
    table = torch.ones(2, 4, dtype=torch.bfloat16, requires_grad=True)
    rows = torch.zeros(700, dtype=torch.int64)
    result = polyfuse.verify(
        lambda w: F.embedding(rows, w).float().sum(), table, target="reference"
    )
    assert result.ok, result


def test_a_solver_s_check_of_its_status_does_not_stop_the_comparison():
    result = polyfuse.verify(lambda x: x.inverse() * 2, torch.eye(3), target="reference")
    assert result.ok and not result.notes
