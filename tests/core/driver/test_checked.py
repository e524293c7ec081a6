from dataclasses import replace
from pathlib import Path

import faulty_targets
import pytest
import torch
import torch.nn.functional as F
from processes import python

import polyfuse
from polyfuse.core.bundles import bundle
from polyfuse.core.diagnose.replay.runner import KernelReplay
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Route


def replayed(message, target):
    saved = bundle.load(Path(str(message).rpartition("polyfuse replay ")[2]))
    replay = KernelReplay(saved, registry.select(target, registry.HOST))
    return replay.run(replay.case)


def test_a_bad_index_names_its_kernel_and_leaves_a_bundle():
    fast = polyfuse.compile(lambda x, at: x[at] + 1, target="reference", checked=True)
    with pytest.raises(IndexError, match=r"(?s)index 9 .*aten\.index.*in kernel .*your data") as e:
        fast(torch.ones(3), torch.tensor([9]))
    assert replayed(e.value, "reference").kind == "index"
    assert fast(torch.ones(3), torch.tensor([2])).tolist() == [2]


def test_a_stray_write_lands_in_a_guard_band_and_leaves_a_bundle():
    with registry.supplied("faulty", faulty_targets.Overrunning):
        with pytest.raises(polyfuse.TargetError, match="wrote to element 4") as caught:
            polyfuse.compile(torch.tanh, target="faulty", checked=True)(torch.ones(4))
        assert "wrote to element 4" in replayed(caught.value, "faulty").failure


def test_an_element_that_is_never_stored_is_a_nan():
    class Lazy(ReferenceTarget):
        def emit(self, launch):
            source = super().emit(launch)
            return replace(source, text=source.text.replace("i0 < 4", "i0 < 3"))

    with registry.supplied("faulty", Lazy):
        found = polyfuse.compile(torch.neg, target="faulty", checked=True)(torch.ones(4))
    assert found.isnan().tolist() == [False, False, False, True]


def test_a_bad_index_gets_the_advice_that_fits_the_mode():
    for checked in False, True:
        fast = polyfuse.compile(torch.take, target="reference", checked=checked)
        with pytest.raises(IndexError) as caught:
            fast(torch.ones(3), torch.tensor([9]))
        assert ("POLYFUSE_CHECKED=1" in str(caught.value)) != checked


@pytest.mark.parametrize(
    ("variables", "place", "advice"),
    [
        ({"TARGET": "crashing", "CHECKED": "1"}, "kernel tanh", "polyfuse replay"),
        pytest.param(
            {"TARGET": "later", "CHECKED": "1"}, "kernel tanh", "--calls", marks=pytest.mark.slow
        ),
        pytest.param(
            {"TARGET": "candidate", "MODE": "max-autotune"},
            "schedule 1 of kernel tanh",
            "polyfuse replay",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_kernel_that_ends_the_process_is_named(variables, place, advice, tmp_path):
    env = {f"POLYFUSE_{name}": value for name, value in variables.items()}
    env |= faulty_targets.installed(tmp_path) | {"TMPDIR": str(tmp_path)}
    app = "import torch, polyfuse; list(map(polyfuse.compile(torch.tanh), torch.ones(3, 4)))"
    printed = python("-c", app, env=env, status=-9).stderr
    assert f"died in {place}" in printed and advice in printed
    (note,) = tmp_path.glob("polyfuse-*/running.txt")
    assert note.read_text().startswith(place)
    if "replay" in advice:
        assert bundle.load(note.with_name("bundle")).has_data == ("CHECKED" in variables)


def test_a_mutation_happens_once():
    x = torch.zeros(3)
    polyfuse.compile(lambda x: x.add_(1), target="reference", checked=True)(x)
    assert x.tolist() == [1, 1, 1]


def test_a_compilers_crash_leaves_a_bundle_even_without_checked_mode():
    x = torch.ones(4)
    with registry.supplied("faulty", faulty_targets.Unbuildable):
        with pytest.warns(polyfuse.PolyfuseWarning, match="crashed") as caught:
            torch.testing.assert_close(polyfuse.compile(torch.tanh, target="faulty")(x), x.tanh())
        (warning,) = (w.message for w in caught if w.category is polyfuse.PolyfuseWarning)
        assert replayed(warning, "faulty").kind == "build"
    assert replayed(warning, "reference").failure is None


class ReadsPastItsOperand(ReferenceTarget):
    """Its own matmul takes one element too many from each row of the right operand."""

    def route(self, kernel):
        return Route.GENERATE

    def load(self, source, artifact):
        if "dot(" not in source.text:
            return super().load(source, artifact)

        def launch(*buffers):
            a, b, y = (x for x in buffers if x.is_floating_point())
            longer = b.as_strided((8, 9), (8, 1))
            torch.mm(F.pad(a.view(8, 8), (0, 1), value=1), longer.T, out=y.view(8, 8))

        return launch


def test_a_generated_matmul_is_itself_checked():
    with registry.supplied("faulty", ReadsPastItsOperand):
        fast = polyfuse.compile(lambda x, w: F.linear(x, w), target="faulty", checked=True)
        with pytest.raises(polyfuse.TargetError, match="read outside its buffers") as caught:
            fast(torch.ones(8, 8), torch.ones(8, 8))
        assert replayed(caught.value, "faulty").failure
