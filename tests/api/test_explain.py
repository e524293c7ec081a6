import pytest
import torch
from torch import nn

import polyfuse


def explain(model, *inputs, **keywords):
    return polyfuse.explain(model, *inputs, target="reference", **keywords)


def mixed(x, w):
    return torch.histogram((x @ w).relu()).hist


def test_each_kind_of_step_is_reported_with_its_origin():
    report = explain(mixed, torch.ones(3, 4), torch.ones(4, 5))
    (kernel,), (call,), (fallback,) = report.kernels, report.library_calls, report.fallbacks
    assert "parallel" in kernel.ir and "f32[15]" in kernel.source
    assert kernel.origins[0].operator == "aten.relu"
    assert report.code[kernel.origins[0].line] == "return torch.histogram((x @ w).relu()).hist"
    assert ("mm" in call.name, "histogram" in fallback.name) == (True, True)
    assert [step.inputs for step in report.graphs[0].steps] == [(), (0,), (1,)]
    assert report.graph_breaks == []
    text = str(report)
    assert text.startswith("1 graph, 1 kernel, 1 library call, 1 fallback, 0 graph breaks")
    assert fallback.reason in text and "test_explain.py:" in text


def test_a_kernel_says_why_its_neighbour_is_apart():
    report = explain(lambda x: (x - x.amax(0)).sum(1), torch.ones(64, 48))
    first, second = report.kernels
    (refusal,) = report.refusals
    assert [r.reason for r in (*first.refusals, *second.refusals)] == [refusal.reason] * 2
    assert "aten.sum" in first.refusals[0].place and "aten.amax" in second.refusals[0].place


def test_origins_name_the_module():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.Sequential(nn.Identity(), nn.Tanh())

        def forward(self, x):
            return self.parts(x)

    assert explain(Block(), torch.ones(3)).kernels[0].origins[0].module == "parts.1"
    assert explain(Block().parts, torch.ones(3)).kernels[0].origins[0].module == "1"


def test_a_graph_break_is_reported_once_with_its_line():
    def inner(x):
        x = x + 1
        print(end="")
        return x * 2

    report = explain(lambda x: inner(x), torch.ones(3))
    (found,) = report.graph_breaks
    assert "print" in found.reason
    assert found.place == f"{__file__}:{inner.__code__.co_firstlineno + 2}"
    assert len(report.graphs) == 2


def test_a_function_that_dynamo_gives_up_on_is_a_graph_break():
    def looping(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    assert explain(looping, torch.ones(3)).graph_breaks


def test_the_backward_graph_is_included_and_no_gradient_is_kept():
    model, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    earlier = x.exp()
    report = explain(model, earlier)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert model.weight.grad is None and x.grad is None
    earlier.sum().backward()
    with torch.no_grad():
        assert [graph.kind for graph in explain(model, x).graphs] == ["inference"]


def test_it_is_not_fooled_by_earlier_compiles_and_does_not_disturb_them():
    def double(x):
        return x * 2

    graphs = torch._dynamo.utils.counters["stats"]
    fast = polyfuse.compile(double, target="reference")
    fast(torch.ones(3))
    with torch._dynamo.config.patch(recompile_limit=2):
        for n in 3, 3, 5, 7:
            assert f"f32[{n}]" in polyfuse.explain(fast, torch.ones(n)).kernels[0].ir
    before = graphs["unique_graphs"]
    fast(torch.ones(3))
    assert graphs["unique_graphs"] == before


def test_keywords_are_options_or_else_inputs():
    assert len(explain(mixed, torch.ones(3, 4), w=torch.ones(4, 5), dynamic=True).kernels) == 1
    with pytest.raises(TypeError, match="did you mean 'dynamic'"):
        explain(mixed, torch.ones(3, 4), torch.ones(4, 5), dynamc=True)


def test_a_kernel_that_fails_to_build_counts_as_a_fallback(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise polyfuse.BuildError("the compiler is confused")

    monkeypatch.setattr("polyfuse.core.reference.target.ReferenceTarget.build", refuse)
    with pytest.warns(polyfuse.PolyfuseWarning):
        report = explain(torch.sin, torch.ones(3), cache_dir=tmp_path)
    assert report.kernels == []
    assert "confused" in report.fallbacks[0].reason


def test_timing_counts_bytes_and_applies_a_mutation_once():
    x, bias = torch.zeros(8, 4), torch.ones(4)
    report = explain(lambda x, bias: x.add_(bias), x, bias, timed=True)
    assert (x == 1).all()
    assert report.kernels[0].bytes == (32 + 4 + 32) * 4
    assert all(kernel.seconds is not None for kernel in report.kernels)
    assert "GB/s" in str(report)


def test_a_model_with_no_tensor_operation_says_so():
    assert "nothing was compiled" in str(explain(lambda x: x, torch.ones(3)))
