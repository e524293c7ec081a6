"""Fallbacks, host arithmetic, data-dependent sizes and control flow."""

import dataclasses

import pytest
import torch
from support import check, compiled

from polyfuse.core.errors import FallbackError, PolyfuseError, PolyfuseWarning
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Call, CallKind
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget


@torch.library.custom_op("polyfuse_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()  # Not the strides that its fake promises.


@torch.library.custom_op("polyfuse_tests::short", mutates_args=())
def short(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


@torch.library.custom_op("polyfuse_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x += by


twice.register_fake(lambda x: x.new_empty(x.shape))
short.register_fake(lambda x: x.new_empty(x.shape))


def fallbacks(programs):
    steps = [step for p in programs for step in p.program.steps if isinstance(step, Call)]
    return [step.op for step in steps if step.kind is CallKind.FALLBACK]


def test_a_custom_operator_is_a_counted_fallback_whose_strides_are_checked():
    programs = check(lambda x: twice(x + 1).cumsum(1).contiguous(), torch.randn(3, 5), strict=False)
    assert fallbacks(programs) == ["polyfuse_tests.twice.default"]


def test_strict_names_the_fallback():
    with pytest.raises(Exception, match=r"polyfuse_tests\.twice.*no lowering") as caught:
        compiled(twice)[0](torch.randn(3, 5))
    assert isinstance(caught.value.inner_exception, FallbackError)


def test_a_result_smaller_than_promised_is_an_error_and_no_wild_read():
    with pytest.raises(PolyfuseError, match=r"returned torch.float32\[1\]"):
        compiled(lambda x: short(x) + 1, strict=False)[0](torch.randn(9))


def test_a_dtype_that_the_device_lacks_falls_back_with_a_warning():
    class Single(ReferenceTarget):
        def capabilities(self):
            return dataclasses.replace(
                super().capabilities(), dtypes=frozenset(DType) - {DType.F64}
            )

    x = torch.randn(4, dtype=torch.float64)
    with registry.supplied("single", Single), pytest.warns(PolyfuseWarning, match="float64"):
        assert fallbacks(check(torch.sin, x, target="single", strict=False)) == ["aten.sin.default"]


def test_a_mutating_custom_operator():
    def program(x):
        before = x * 2
        bump(x[1:], 3.0)
        return before + x

    check(program, torch.randn(6), strict=False)


def test_complex_tensors_pass_through_fallbacks():
    def program(x):
        z = torch.view_as_complex(x + 1)
        x.mul_(2)
        return torch.view_as_real(z.atan()) + x, z

    assert fallbacks(check(program, torch.randn(5, 2), strict=False))


def test_a_foreign_view_of_an_input_is_read_before_the_input_changes():
    def program(x):
        size = torch.view_as_complex(x).abs()
        x.zero_()
        return size

    check(program, torch.randn(5, 2), strict=False)


def test_one_program_serves_every_size():
    def program(x):
        n = x.shape[1]
        halves = torch.cat([x[:, : n // 2], x * n**-0.5], 1)
        return halves.softmax(1).reshape(-1)[1::3], n * 2

    fast, programs = compiled(program, dynamic=True)
    for shape in [(3, 8), (5, 13), (9, 40)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), program(x))
    assert len(programs) == 1


def test_symbolic_backward():
    def program(x, w):
        return torch.nn.functional.layer_norm(x.flatten(0, 1), w.shape, w).tanh().mean(0)

    inputs = torch.randn(3, 5, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    assert len(check(program, *inputs, dynamic=True, grad=True)) == 2


def test_a_float_that_changes_between_calls():
    fast, _ = compiled(lambda x, scale: x * scale + 1, dynamic=None)
    x = torch.randn(4)
    for scale in (0.5, 1.5, 2.5):
        torch.testing.assert_close(fast(x, scale), x * scale + 1)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_the_data():
    def program(x):
        kept = x[x > 0]
        count = (x > 1).sum().item()
        return kept.exp().sum(), kept * 2, torch.ones(count) * x.max().item()

    fast, programs = compiled(program)
    for x in (torch.randn(20), -torch.ones(20), torch.arange(20.0) / 9):
        torch.testing.assert_close(fast(x), program(x))
    assert len(programs) == 1


def test_cond_compiles_both_branches():
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, [x]) - x

    for sign in (1, -1):
        (outer,) = check(program, sign * torch.rand(3, 4))
        assert [len(inner.kernels) for inner in outer.subprograms.values()] == [1, 1]


def test_while_loop():
    def program(i, x):
        return torch.while_loop(lambda i, x: i < 4, lambda i, x: (i + 1, x * 2 + 1), (i, x))

    for start in (0, 9):
        check(program, torch.tensor(start), torch.randn(5))


def test_a_nested_region_is_inlined():
    block = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    (program,) = check(lambda x: block(block(x)) + 1, torch.randn(5))
    assert len(program.kernels) == 1


def test_a_tensor_constant():
    check(lambda x: x + torch.tensor([1.0, 2.0, 3.0]), torch.randn(3))


def test_backward_recomputes_what_is_cheaper_than_saving():
    forward, _ = check(
        lambda x: x.cos().cos().cos(), torch.randn(99, requires_grad=True), grad=True
    )
    assert len(forward.program.outputs) == 2


def test_kernels_appear_by_name_in_the_profiler():
    fast, programs = compiled(lambda x: (x + 1).softmax(-1))
    x = torch.randn(3, 20)
    fast(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(fast(x), (x + 1).softmax(-1))
    name = f"polyfuse::{programs[0].kernels[0].kernel.name}"
    assert name in {event.name for event in profile.events()}


def test_inference_with_weights_that_need_gradients():
    def frozen(x, w):
        with torch.no_grad():
            return x @ w

    x, w = torch.randn(4, 5), torch.randn(5, 6, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not compiled(frozen)[0](x, w).requires_grad


def test_autocast_is_applied_once():
    def mixed(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return exact, x @ w

    with torch.autocast("cpu", torch.bfloat16):
        check(mixed, torch.randn(4, 5), torch.randn(5, 6))


def test_a_backward_graph_may_have_effects():
    """That of `eigvals` checks a solver's status."""
    x = torch.randn(5, 5, requires_grad=True)
    fast, _ = compiled(lambda x: torch.linalg.eigvals(x).abs().sum(), strict=False)
    got, want = (torch.autograd.grad(y, x) for y in (fast(x), torch.linalg.eigvals(x).abs().sum()))
    torch.testing.assert_close(got, want)
