"""A short reduction is written out inside the longer one that consumes it."""

import pytest
import torch
from support import after, check, ir, kernels_of

from polyfuse.core.passes import inline_reductions as module
from polyfuse.core.passes.inline_reductions import inline_reductions

NEAREST = """
    program main(x: f32[{points}, 2], c: f32[16, 2]):
      temporary d: f32[{points}, 16]
      kernel distances:
        parallel i0 < {points}, i1 < 16:
          for j0 < 2:
            v0 = reduce add(x[i0, j0] * c[i1, j0])
          d[i0, i1] = v0
      temporary y: f32[{points}]
      kernel least:
        parallel i0 < {points}:
          for j0 < 16:
            v0 = reduce min(d[i0, j0])
          y[i0] = v0
      return {returned}
"""


@pytest.fixture(autouse=True)
def small_reductions_count(monkeypatch):
    monkeypatch.setattr(module, "_FEWEST_TERMS", 0)


def test_a_row_keeps_its_point_and_the_distances_are_not_stored():
    expected = """
        program main(x: f32[8, 2], c: f32[16, 2]):
          temporary y: f32[8]
          kernel least:
            parallel i0 < 8:
              v0 = x[i0, 0]
              v1 = x[i0, 1]
              for j0 < 16:
                v2 = v0 * c[j0, 0]
                v3 = v1 * c[j0, 1]
                v4 = reduce min((0.0 + v2) + v3)
              y[i0] = v4
          return y
    """
    assert after(inline_reductions, NEAREST.format(points=8, returned="y")) == ir(expected)


@pytest.mark.parametrize(("points", "returned"), [(8, "y, d"), (2, "y")])
def test_distances_that_are_needed_or_share_little_are_left(points, returned):
    before = NEAREST.format(points=points, returned=returned)
    assert after(inline_reductions, before) == ir(before)


@pytest.mark.parametrize(
    "nearest",
    [
        lambda x, c: (x[:, None] - c).square().sum(-1).amin(-1),
        lambda x, c: (x[:, None] - c).abs().amax(-1).argmin(-1),
        lambda x, c: (x[:, None] - c).norm(dim=-1).min(0),
    ],
)
def test_the_nearest_centre_is_one_kernel(nearest):
    x, c = torch.randn(37, 13), torch.randn(21, 13)
    x[3, 5] = torch.nan
    assert len(kernels_of(*check(nearest, x, c, target="cpu"))) == 1
