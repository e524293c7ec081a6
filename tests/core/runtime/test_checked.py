from pathlib import Path

import faulty_targets
import pytest
import torch

import polyfuse
from polyfuse.core.diagnose.replay import KernelReplay
from polyfuse.core.runtime import bundle, registry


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


def test_a_stray_write_lands_on_a_fence_and_leaves_a_bundle():
    with registry.supplied("faulty", faulty_targets.Overrunning):
        with pytest.raises(polyfuse.TargetError, match="wrote to element 4") as caught:
            polyfuse.compile(torch.tanh, target="faulty", checked=True)(torch.ones(4))
        assert "wrote to element 4" in replayed(caught.value, "faulty").failure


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
