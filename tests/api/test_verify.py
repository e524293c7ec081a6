import faulty_targets
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polyfuse
from polyfuse.core.diagnose import replay
from polyfuse.core.ir.builder import Copier, rewrite
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.passes import pipeline
from polyfuse.core.runtime import bundle, registry
from polyfuse.sdk import Capabilities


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


def test_a_wild_index_is_caught_where_it_is_made():
    def pooled(ids, states):
        return states.flatten(1) @ states.flatten(1).T, ids.argmax(-1)

    inputs = torch.ones(2, 77, dtype=torch.int64), torch.randn(2, 77, 3)
    result = verify(faulty_targets.WildArgmax, pooled, *inputs)
    assert "is 992, and should be 0" in result.culprit.message


def test_a_fault_in_the_backward_pass_is_found():
    class WrongCosine(faulty_targets.Wrong):
        word = "cos("

    result = verify(WrongCosine, torch.sin, torch.randn(4, requires_grad=True))
    assert (result.culprit.graph, result.kernels) == ("backward", 1)


def test_a_compilers_crash_is_a_culprit():
    with pytest.warns(polyfuse.PolyfuseWarning):
        culprit = verify(faulty_targets.Unbuildable, torch.tanh, torch.randn(4)).culprit
    assert culprit.stage == "build" and "crashed" in culprit.message


def test_a_faulty_pass_is_named_and_its_bundle_replays(monkeypatch, tmp_path):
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
        return replay.run_program(
            bundle.load(tmp_path), registry.select("reference", registry.HOST)
        )

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "PIPELINE", (drop_tanh, *pipeline.PIPELINE))
        result = polyfuse.verify(Net(), torch.randn(6, 3).T, target="reference")
        assert (result.culprit.stage, result.culprit.graph) == ("drop_tanh", "forward")
        result.save(tmp_path)
        assert "should be" in replayed().failure
    assert replayed().failure is None


def test_a_faulty_lowering_is_told_from_a_pass(monkeypatch):
    from polyfuse.core.ir import scalar

    made = scalar.Op.__init__
    monkeypatch.setattr(
        scalar.Op, "__init__", lambda self, op, *rest: made(self, op.replace("cos", "sin"), *rest)
    )
    assert (
        polyfuse.verify(torch.cos, torch.randn(4), target="reference").culprit.stage == "lowering"
    )


def test_the_operator_that_makes_the_first_nan_is_named():
    def unstable(x):
        return (torch.where(x > 0, x.log(), 0) + (x - 1).sqrt()).softmax(-1) * 2

    result = polyfuse.verify(unstable, torch.tensor([-1.0, 2.0]), target="reference")
    assert result.ok and result.first_nan.startswith("is made by aten.sqrt")


def test_random_graphs_have_their_kernels_checked_and_say_so():
    result = polyfuse.verify(lambda x: F.dropout(x, 0.5) * 2, torch.ones(64), target="reference")
    assert result.ok and result.kernels and "random" in result.notes[0]


def test_colliding_stores_may_land_in_any_order():
    class Backwards(faulty_targets.Faulty):
        word = "last="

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
