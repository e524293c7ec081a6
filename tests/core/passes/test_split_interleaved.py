"""Rows that interleave in memory are reduced down columns first."""

from support import after, ir

from polyfuse.core.passes.split_interleaved import split_interleaved

GROUP_SUMS = """
    kernel sums(x: f32[8, {pixels}, 4] strides {strides}) -> (y: f32[8]):
      parallel i0 < 8:
        for j0 < {pixels}, j1 < 4:
          total = reduce add(x[i0, j0, j1])
        y[i0] = total / 64
"""


def test_channels_last_groups_are_reduced_in_two_steps():
    expected = """
        program main(x: f32[8, 600, 4] strides [4, 32, 1]):
          temporary sums__part0_0: f32[8, 4]
          temporary y: f32[8]
          kernel sums__columns:
            parallel i0 < 8, i1 < 4:
              for j0 < 600:
                column = reduce add(x[i0, j0, i1])
              sums__part0_0[i0, i1] = column
          kernel sums:
            parallel i0 < 8:
              for j0 < 4:
                total = reduce add(sums__part0_0[i0, j0])
              y[i0] = total * 0.015625
          return y
    """
    assert after(split_interleaved, GROUP_SUMS.format(pixels=600, strides=[4, 32, 1])) == ir(
        expected
    )


def test_contiguous_rows_are_left_alone():
    before = GROUP_SUMS.format(pixels=600, strides=[2400, 4, 1])
    assert after(split_interleaved, before) == ir(before)


def test_little_work_is_not_worth_a_second_launch():
    before = GROUP_SUMS.format(pixels=60, strides=[4, 32, 1])
    assert after(split_interleaved, before) == ir(before)
