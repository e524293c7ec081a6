"""A concatenation of a few equal pieces loses its masks."""

import pytest
from support import after, ir

from polyfuse.core.passes import unroll_pieces as module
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


JOIN = """
    kernel join(x: f32[4, 7], z: f32[4, {other}]) -> (y: f32[4, 10]):
      parallel i0 < 4, i1 < 10:
        late = i1 >= 7
        y[i0, i1] = select(late, exp({late}[i0, i1 - 7 if late]), x[i0, i1 if ~late])
"""


@pytest.fixture
def small_nests_count(monkeypatch):
    monkeypatch.setattr(module, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(module, "_FEWEST_ROWS", 0)


def test_unequal_pieces_each_get_a_stage(small_nests_count):
    expected = """
        kernel join(x: f32[4, 7], z: f32[4, 3]) -> (y: f32[4, 10]):
          parallel i0 < 4:
            for j0 < 7:
              y[i0, j0] = x[i0, j0]
            for j0 < 3:
              y[i0, j0 + 7] = exp(z[i0, j0])
    """
    assert after(unroll_pieces, JOIN.format(other=3, late="z")) == ir(expected)


def test_pieces_of_one_buffer_stay_together(small_nests_count):
    before = JOIN.format(other=3, late="x")
    assert after(unroll_pieces, before) == ir(before)


SCATTER = """
    kernel rotate(x: f32[4, 16], at: i64[4], y: f32[3, 16]):
      parallel i0 < 4, i1 < 16:
        late = i1 >= 8
        k0 = position(at[i0], 3)
        y[k0, {place}] last= select(late, x[i0, i1 - 8 if late], -x[i0, i1 + 8 if ~late])
"""


def test_a_scatter_is_unrolled_only_if_its_pieces_cannot_collide():
    assert "i1 < 8" in after(unroll_pieces, SCATTER.format(place="i1"))
    colliding = SCATTER.format(place="i1 // 3")
    assert after(unroll_pieces, colliding) == ir(colliding)


def test_the_halves_of_a_stage_are_computed_together():
    text = """
        kernel rotate(x: f32[4, 16]) -> (y: f32[4, 16]):
          parallel i0 < 4:
            for j0 < 16:
              top = reduce max(x[i0, j0])
            {stage}
    """
    masked = """for j0 < 16:
              late = j0 >= 8
              y[i0, j0] = select(late, x[i0, j0 - 8 if late], -x[i0, j0 + 8 if ~late]) * top"""
    unrolled = """for j0 < 8:
              y[i0, j0] = -x[i0, j0 + 8] * top
              y[i0, j0 + 8] = x[i0, j0] * top"""
    assert after(unroll_pieces, text.format(stage=masked)) == ir(text.format(stage=unrolled))
