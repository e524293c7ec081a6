"""What cannot be proved in bounds is checked, and what can costs nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import Described, after, check, ir, kernels_of, run_ir

from polyfuse.core.options import Options
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.prove_bounds import prove_bounds
from polyfuse.core.target.interface import Capabilities

SHIFTED = """
kernel shifted(x: f32[n]) -> (y: f32[n]):
  parallel i < n:
    y[i] = x[i + 1{mask}]
"""


def test_an_access_that_may_stray_is_checked_and_masked():
    expected = """
        kernel shifted(x: f32[n]) -> (y: f32[n]):
          parallel i0 < n:
            check(index(i0 + 1, i64), 0, n, "dimension 0")
            y[i0] = x[i0 + 1 if i0 + 1 < n]
    """
    assert after(prove_bounds, SHIFTED.format(mask="")) == ir(expected)


def test_an_access_that_its_mask_confines_is_left_alone():
    before = SHIFTED.format(mask=" if i + 1 < n")
    assert after(prove_bounds, before) == ir(before)


def test_an_index_that_is_clamped_to_the_extent_is_left_alone():
    before = """
        kernel gather(x: f32[4], at: i64[2]) -> (y: f32[2]):
          parallel i0 < 2:
            k0 = position(at[i0], 4)
            y[i0] = x[k0]
    """
    assert after(prove_bounds, before) == ir(before)


def test_checked_mode_trusts_no_proof():
    before = """
        kernel copy(x: f32[4]) -> (y: f32[4]):
          parallel i0 < 4:
            y[i0] = x[3 - i0]
    """
    expected = """
        kernel copy(x: f32[4]) -> (y: f32[4]):
          parallel i0 < 4:
            check(index(3 - i0, i64), 0, 4, "dimension 0")
            element = x[3 - i0]
            check(index(i0, i64), 0, 4, "dimension 0")
            y[i0] = element
    """
    checked = Context(Described(Capabilities()), Options(checked=True))
    assert after(prove_bounds, before, context=checked) == ir(expected)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_static_access_past_the_end_raises(target):
    with pytest.raises(IndexError, match="index 5 is out of range for dimension 0 of size 5"):
        run_ir(SHIFTED.format(mask=""), target, torch.arange(5.0))


def test_a_mask_proves_it():
    (y,) = run_ir(SHIFTED.format(mask=" if n - 2 - i >= 0"), "reference", torch.arange(5.0))
    assert y.tolist() == [1, 2, 3, 4, 0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.pad(x.tanh(), (2, 1, 0, 3)) * 2,
        lambda x: F.pad(x, (2, 1, 1, 1), mode="reflect"),
        lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1),
        lambda x: torch.cat([x.flip(2), x[:, :, 1::2].sin()], 2).transpose(1, 3).reshape(-1),
        lambda x: x.roll(3, 3).repeat_interleave(2, 1).sum(2),
    ],
)
def test_ordinary_indexing_is_proved(program, dynamic):
    x = torch.randn(2, 3, 9, 10, requires_grad=True)
    programs = check(program, x, dynamic=dynamic, grad=True)
    assert not [fault for kernel in kernels_of(*programs) for fault in kernel.checks]


def test_checked_mode_checks_what_is_proved():
    programs = check(lambda x: x.flip(0) + 1, torch.randn(5), checked=True)
    assert len(kernels_of(*programs)[0].checks) == 2
