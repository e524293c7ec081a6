"""Independent pointwise kernels share a launch."""

import pytest
from support import after, ir

from polyfuse.core.passes.batch_kernels import batch_kernels

UPDATES = """
    program main(a: f32[3], b: f32[40]):
      kernel first:
        parallel i0 < 3:
          a[i0] = a[i0] * 2
      kernel second:
        parallel i0 < 40:
          b[i0] = b[i0] + 1
      return a
"""


def test_kernels_of_any_shapes_become_nests_of_one():
    expected = """
        program main(a: f32[3], b: f32[40]):
          kernel first:
            parallel i0 < 3:
              a[i0] = a[i0] * 2
            parallel i0 < 40:
              b[i0] = b[i0] + 1
          return a
    """
    assert after(batch_kernels, UPDATES, max_nests=2) == ir(expected)


@pytest.mark.parametrize("limits", [{"max_nests": 1}, {"max_nests": 2, "max_buffers": 1}])
def test_the_targets_limits_are_kept(limits):
    assert after(batch_kernels, UPDATES, **limits) == ir(UPDATES)


def test_a_kernel_that_needs_the_other_runs_after_it():
    before = UPDATES.replace("+ 1", "+ a[0]")
    assert after(batch_kernels, before, max_nests=2) == ir(before)


SCATTER = UPDATES.replace(
    "b[i0] = b[i0] + 1", "k0 = position(i32(b[i0]), 40)\n          c[k0] last= b[i0]"
).replace("b: f32[40]", "b: f32[40], c: f32[40]")


@pytest.mark.parametrize(("ordered", "kernels"), [(False, 1), (True, 2)])
def test_a_scatter_joins_a_batch_unless_its_target_keeps_it_in_order(ordered, kernels):
    result = after(batch_kernels, SCATTER, max_nests=2, ordered_scatter=ordered)
    assert result.count("kernel ") == kernels
