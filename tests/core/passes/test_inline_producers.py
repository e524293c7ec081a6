"""A pointwise result is computed where it is used, if that is no dearer."""

from support import after, ir

from polyfuse.core.passes.inline_producers import inline_producers

BROADCAST = """
    program main(x: f32[8], w: f32[4, 8]):
      temporary t: f32[8]
      temporary y: f32[4, 8]
      kernel producer:
        parallel i0 < 8:
          t[i0] = {}
      kernel consumer:
        parallel i0 < 4, i1 < 8:
          y[i0, i1] = t[i1] * w[i0, i1]
      return y
"""


def test_a_value_that_is_used_once_is_inlined_however_dear():
    before = """
        program main(x: f32[4, 8]):
          temporary t: f32[4, 8]
          temporary y: f32[8]
          kernel producer:
            parallel i0 < 4, i1 < 8:
              t[i0, i1] = exp(x[i0, i1])
          kernel consumer:
            parallel i0 < 8:
              for j0 < 4:
                total = reduce add(t[j0, i0])
              y[i0] = total
          return y
    """
    expected = """
        program main(x: f32[4, 8]):
          temporary y: f32[8]
          kernel consumer:
            parallel i0 < 8:
              for j0 < 4:
                total = reduce add(exp(x[j0, i0]))
              y[i0] = total
          return y
    """
    assert after(inline_producers, before) == ir(expected)


def test_a_cheap_value_is_computed_for_each_use():
    expected = """
        program main(x: f32[8], w: f32[4, 8]):
          temporary y: f32[4, 8]
          kernel consumer:
            parallel i0 < 4, i1 < 8:
              y[i0, i1] = -x[i1] * w[i0, i1]
          return y
    """
    assert after(inline_producers, BROADCAST.format("-x[i0]")) == ir(expected)


def test_a_masked_load_still_gives_zero_and_touches_no_memory():
    before = """
        program main(x: f32[8]):
          temporary t: f32[8]
          temporary y: f32[9]
          kernel producer:
            parallel i0 < 8:
              t[i0] = exp(x[i0])
          kernel pad:
            parallel i0 < 9:
              y[i0] = t[i0 - 1 if i0 >= 1]
          return y
    """
    expected = """
        program main(x: f32[8]):
          temporary y: f32[9]
          kernel pad:
            parallel i0 < 9:
              inside = i0 >= 1
              y[i0] = select(inside, exp(x[i0 - 1 if inside]), 0)
          return y
    """
    assert after(inline_producers, before) == ir(expected)


def test_a_dear_value_with_many_uses_stays_stored():
    before = BROADCAST.format("exp(x[i0])")
    assert after(inline_producers, before) == ir(before)


def test_a_value_stays_stored_if_its_operand_is_overwritten_before_its_use():
    before = """
        program main(x: f32[8]):
          temporary t: f32[8]
          temporary y: f32[8]
          kernel producer:
            parallel i0 < 8:
              t[i0] = -x[i0]
          kernel clear:
            parallel i0 < 8:
              x[i0] = 0
          kernel consumer:
            parallel i0 < 8:
              y[i0] = t[i0] + 1
          return y
    """
    assert after(inline_producers, before) == ir(before)
