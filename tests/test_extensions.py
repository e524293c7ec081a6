"""Custom operators with a decomposition, jagged tensors, and quantisation operators."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from support import check, compiled

import polyfuse
from polyfuse.core.capture.aot import extensions
from polyfuse.core.torch_internals.dispatcher import is_composite


@torch.library.custom_op("extension_tests::cube", mutates_args=())
def cube(x: torch.Tensor, times: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3 * times)


cube.register_fake(lambda x, times: torch.empty_like(x))
cube.register_autograd(
    lambda context, grad: (grad * 3 * context.saved_tensors[0] ** 2 * context.times, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "times", inputs[1]),
    ),
)


@torch.library.custom_op("extension_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@pytest.fixture(autouse=True)
def none_registered(monkeypatch):
    monkeypatch.setattr(extensions, "REGISTERED", {})


def test_a_decomposed_operator_fuses_and_keeps_its_gradient():
    polyfuse.decomposition(cube)(lambda x, times: x * x * x * times)
    forward, _ = check(lambda x: cube(x + 1, 2.0).sin(), torch.randn(9).requires_grad_(), grad=True)
    assert len(forward.program.steps) == 1


def test_the_cache_notices_another_decomposition(tmp_path):
    x = torch.tensor([2.0])
    for power in 3, 4:
        torch.compiler.reset()
        polyfuse.decomposition(torch.ops.extension_tests.cube)(lambda x, _, n=power: x**n)
        fast = polyfuse.compile(lambda x: cube(x, 1.0), target="reference", cache_dir=tmp_path)
        assert fast(x) == 2**power


def test_a_decomposition_may_decline():
    polyfuse.decomposition(cube)(lambda x, times: NotImplemented)
    report = polyfuse.explain(lambda x: cube(x, 1.0), torch.randn(3), target="reference")
    assert [call.name for call in report.fallbacks] == ["extension_tests.cube.default"]


def test_what_cannot_be_decomposed_is_refused():
    with pytest.raises(ValueError, match=r"bump.* writes or views"):
        polyfuse.decomposition(bump)
    with pytest.raises(TypeError, match="expected one overload"):
        polyfuse.decomposition(torch.sin)


def test_an_operator_that_cannot_be_traced_is_reported_with_the_cause():
    @torch.library.custom_op("extension_tests::without_fake", mutates_args=())
    def without_fake(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    fast = polyfuse.compile(lambda x: without_fake(x), target="reference")
    with pytest.warns(polyfuse.PolyfuseWarning, match="no fake impl.*without_fake"):
        assert fast(torch.ones(1)) == 2


def test_a_fallback_that_writes_is_named():
    report = polyfuse.explain(lambda x: bump(x), torch.randn(3), target="reference")
    assert [call.name for call in report.fallbacks] == ["extension_tests.bump"]


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged)


def test_jagged_tensors_of_any_lengths():
    def function(x, w):
        return F.layer_norm(F.linear(x * 2, w).relu(), [3])

    fast, programs = compiled(function)
    for lengths in (2, 3), (4, 1), (5, 2, 7), (3, 3, 1, 2):
        x, w = jagged(*lengths), torch.randn(3, 4, requires_grad=True)
        got, want = fast(x, w), function(x, w)
        assert got.shape == want.shape
        pairs = [(y.values(), *torch.autograd.grad(y.values().sin().sum(), w)) for y in (got, want)]
        torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4)
    assert programs


def test_a_jagged_tensor_may_be_made_inside_the_function():
    def function(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=3)
        return x.sin().softmax(1).values()

    check(function, torch.randn(5, 4, requires_grad=True), torch.tensor([0, 2, 5]), grad=True)


def test_a_subclass_may_answer_for_its_own_sizes():
    assert not is_composite(torch.ops.aten.sym_size.default)
    assert is_composite(torch.ops.aten.linear.default)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fake_quantisation_has_eagers_bits(dtype):
    def function(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
        )

    x = torch.cat([torch.randn(3, 500), torch.arange(-20, 20).expand(3, -1) / 20], 1)
    x[:, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -0.0])
    given = torch.tensor([0.1, 0.05, 0.3]), torch.tensor([1, -8, 7], dtype=torch.int32)
    check(function, x.to(dtype), *given, exact=True)
    check(function, x.to(dtype).requires_grad_(), *given, grad=True)
    with pytest.raises(RuntimeError, match="zero_point"):
        compiled(function)[0](x.to(dtype), given[0], given[1] + 1)


def test_quantized_decomposed_operators_fuse():
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def function(x, scales, zeros):
        whole = ops.dequantize_per_tensor(
            ops.quantize_per_tensor(x, 0.1, 3, *limits), 0.1, 3, *limits
        )
        by_rows = scales, zeros, 0, *limits
        return whole + ops.dequantize_per_channel(ops.quantize_per_channel(x, *by_rows), *by_rows)

    (program,) = check(function, torch.randn(5, 40), torch.rand(5) + 0.1, torch.arange(5))
    assert [root.numel for step in program.program.steps for root in step.writes] == [5, 200]
