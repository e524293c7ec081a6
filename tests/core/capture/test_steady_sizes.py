"""With `dynamic=True`, a second program knows the sizes that seldom change."""

import pytest
import torch
from support import compiled

import polyfuse
from polyfuse.core.capture import steady_sizes
from polyfuse.core.capture.backend import Backend


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    monkeypatch.setattr(steady_sizes, "_FEWEST_ELEMENTS", 0)


def norm(x, w, count):
    return (x.softmax(-1) * w).flatten(1).repeat(1, count)


def agrees(fast, shape, count=2):
    x, w = torch.randn(shape, requires_grad=True), torch.randn(shape[-1], requires_grad=True)
    got, want = (
        (y := f(x, w, count), *torch.autograd.grad(y.square().sum(), (x, w))) for f in (fast, norm)
    )
    torch.testing.assert_close(got, want)


CALLS = [((4, 3, 5), 2), ((7, 3, 5), 2), ((4, 5, 3), 2), ((4, 3, 6), 2), ((4, 3, 5), 3)]


def test_the_variant_serves_any_batch_and_the_general_program_all_else():
    ran = []

    def observer(program, kind):
        run, is_fixed = program.run, not any(k.kernel.sizes[1:] for k in program.kernels)
        program.run = lambda inputs: (ran.append(is_fixed), run(inputs))[1]

    options = polyfuse.core.options.Options.resolve({"target": "reference", "strict": True})
    fast = torch.compile(norm, backend=Backend(options, observer=observer), dynamic=True)
    agrees(fast, *CALLS[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for call in CALLS[1:]:
            agrees(fast, *call)
    assert ran == [True] * 4 + [False] * 6


def test_a_warm_start_has_both_and_is_only_for_the_same_inner_sizes(tmp_path, caplog):
    caplog.set_level("INFO", "polyfuse.warm")
    for first, is_warm in (0, False), (1, True), (2, False), (0, True):
        torch.compiler.reset()
        caplog.clear()
        fast = polyfuse.compile(norm, dynamic=True, target="reference", cache_dir=str(tmp_path))
        for call in CALLS[first:]:
            agrees(fast, *call)
        assert ("starts warm" in caplog.text) == is_warm


def test_sizes_that_have_changed_and_lengths_of_tokens_are_not_fixed():
    fast, programs = compiled(lambda x: x.softmax(-1), dynamic=None)
    for width in 5, 6:
        fast(torch.randn(4, width))
    masked, others = compiled(lambda x, keep: (x * keep).softmax(-1), dynamic=True)
    masked(torch.randn(4, 5), torch.ones(4, 5, dtype=torch.bool))
    assert (len(programs), len(others)) == (2, 1)


def test_the_general_program_is_listed_but_not_counted():
    settings = {"dynamic": True, "target": "reference"}
    fast, x = polyfuse.compile(lambda x: x.softmax(-1), **settings), torch.randn(4, 5)
    report = polyfuse.explain(fast, x)
    assert report.summary().startswith("1 graph, 1 kernel,")
    assert [graph.kind for graph in report.graphs] == ["general", "inference"]
    assert report.kernels == report.graphs[1].steps
    assert "1 kernel was not checked, as it never ran" in polyfuse.verify(fast, x).notes
