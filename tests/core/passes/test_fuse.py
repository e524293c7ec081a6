"""Kernels that share data become one, unless that makes a data race or underfills the device."""

import textwrap

import pytest
from support import Described, after, ir

from polyfuse.core.ir.parser import parse
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fuse import fuse
from polyfuse.core.target.interface import Capabilities

NORMALISE = """
    program main(x: f32[4, 32]):
      temporary top: f32[4]
      temporary y: f32[4, 32]
      kernel amax:
        parallel i0 < 4:
          for j0 < 32:
            largest = reduce max(x[i0, j0])
          top[i0] = largest
      kernel subtract:
        parallel i0 < 4, i1 < 32:
          y[i0, i1] = x[i0, i1] - top[i0]
      return y
"""


def test_pointwise_work_becomes_a_stage_after_a_reduction():
    expected = """
        program main(x: f32[4, 32]):
          temporary top: f32[4]
          temporary y: f32[4, 32]
          kernel amax:
            parallel i0 < 4:
              for j0 < 32:
                largest = reduce max(x[i0, j0])
              top[i0] = largest
              for j0 < 32:
                y[i0, j0] = x[i0, j0] - largest
          return y
    """
    assert after(fuse, NORMALISE) == ir(expected)


def test_sibling_reductions_share_a_stage_and_their_loads():
    before = """
        program main(x: f32[4, 32]):
          temporary top: f32[4]
          temporary sums: f32[4]
          kernel amax:
            parallel i0 < 4:
              for j0 < 32:
                largest = reduce max(x[i0, j0])
              top[i0] = largest
          kernel sum:
            parallel i0 < 4:
              for j0 < 32:
                total = reduce add(x[i0, j0])
              sums[i0] = total
          return top, sums
    """
    expected = """
        program main(x: f32[4, 32]):
          temporary top: f32[4]
          temporary sums: f32[4]
          kernel amax:
            parallel i0 < 4:
              for j0 < 32:
                element = x[i0, j0]
                largest = reduce max(element)
                total = reduce add(element)
              top[i0] = largest
              sums[i0] = total
          return top, sums
    """
    assert after(fuse, before) == ir(expected)


def test_a_result_that_other_rows_need_is_not_fused():
    before = """
        program main(x: f32[8, 8]):
          temporary t: f32[8, 8]
          temporary y: f32[8, 8]
          kernel exp:
            parallel i0 < 8, i1 < 8:
              t[i0, i1] = exp(x[i0, i1])
          kernel symmetrise:
            parallel i0 < 8, i1 < 8:
              y[i0, i1] = t[i0, i1] + t[i1, i0]
          return y
    """
    got = after(fuse, before)
    assert got == ir(before)
    assert "may touch the same element" in got.result.refusals[0].reason


@pytest.mark.parametrize(
    ("capabilities", "reason"),
    [({"max_buffers": 2}, "more buffers"), ({"busy_rows": 5, "long_stage": 31}, "so few rows")],
)
def test_the_targets_limits_keep_kernels_apart(capabilities, reason):
    got = after(fuse, NORMALISE, **capabilities)
    assert got == ir(NORMALISE)
    assert reason in got.result.refusals[0].reason


def test_a_call_that_must_run_between_two_kernels_keeps_them_apart():
    before = """
        program main(x: f32[8, 8]):
          temporary t: f32[8, 8]
          result h: f32[8, 8]
          temporary y: f32[8, 8]
          kernel negate:
            parallel i0 < 8, i1 < 8:
              t[i0, i1] = -x[i0, i1]
          call library "aten.mm.default"(t, x) -> (h)
          kernel residual:
            parallel i0 < 8, i1 < 8:
              y[i0, i1] = t[i0, i1] + h[i0, i1]
          return y
    """
    assert after(fuse, before) == ir(before)


LONG_ROWS = """
    program main(x: f32[8, 300000]):
      temporary top: f32[8]
      kernel first:
        parallel i0 < 8:
          for j0 < 300000:
            v0 = reduce max(x[i0, j0])
          top[i0] = v0
      temporary y: f32[8, 300000]
      kernel second:
        parallel i0 < 8, i1 < 300000:
          y[i0, i1] = x[i0, i1] - top[i0]
      return y
"""


@pytest.mark.parametrize(("each_stage", "kernels"), [(0.0, 1), (2.0, 2), (None, 1)])
def test_long_rows_are_merged_unless_the_target_expects_that_to_be_slower(each_stage, kernels):
    target = Described(Capabilities())
    target.estimate = lambda kernel: (
        each_stage and 1 + each_stage * len(kernel.nests[0].stages) ** 2
    )
    assert len(fuse(parse(textwrap.dedent(LONG_ROWS)), Context(target)).steps) == kernels
