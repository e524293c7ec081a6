"""A concatenation of a few equal pieces loses its masks."""

import pytest
from support import after, ir

from polyfuse.core.passes.unroll_pieces import unroll_pieces

ROTATE = """
    kernel rotate(x: f32[4, 16]) -> (y: f32[4, 16]):
      parallel i0 < 4, i1 < 16:
        late = i1 >= {cut}
        y[i0, i1] = select(late, x[i0, i1 - {cut} if late], -x[i0, i1 + 16 - {cut} if ~late])
"""


def test_halves_are_computed_together():
    expected = """
        kernel rotate(x: f32[4, 16]) -> (y: f32[4, 16]):
          parallel i0 < 4, i1 < 8:
            y[i0, i1] = -x[i0, i1 + 8]
            y[i0, i1 + 8] = x[i0, i1]
    """
    assert after(unroll_pieces, ROTATE.format(cut=8)) == ir(expected)


@pytest.mark.parametrize("cut", [2, 7])
def test_a_cut_that_needs_many_pieces_keeps_its_masks(cut):
    before = ROTATE.format(cut=cut)
    assert after(unroll_pieces, before) == ir(before)
