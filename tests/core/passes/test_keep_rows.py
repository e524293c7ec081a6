"""A later stage takes a row from a local array."""

from support import after, ir

from polyfuse.core.passes.keep_rows import keep_rows

SOFTMAX = """
    program main(x: f32[4, 32]):
      temporary t: f32[4, 32]
      temporary y: f32[4, 32]
      kernel softmax:
        parallel i0 < 4:
          for j0 < 32:
            weight = exp(x[i0, j0])
            t[i0, j0] = weight
            total = reduce add(weight)
          for j0 < 32:
            y[i0, j0] = t[i0, j0] / total
      return y
"""


def test_a_row_that_fits_is_kept():
    expected = """
        program main(x: f32[4, 32]):
          temporary t: f32[4, 32]
          temporary y: f32[4, 32]
          local t__row: f32[32]
          kernel softmax:
            parallel i0 < 4:
              for j0 < 32:
                weight = exp(x[i0, j0])
                t[i0, j0] = weight
                t__row[j0] = weight
                total = reduce add(weight)
              for j0 < 32:
                y[i0, j0] = t__row[j0] / total
          return y
    """
    assert after(keep_rows, SOFTMAX, local_bytes=128) == ir(expected)


def test_a_row_that_does_not_fit_goes_through_memory():
    assert after(keep_rows, SOFTMAX, local_bytes=127) == ir(SOFTMAX)


def test_a_row_that_is_read_in_another_order_goes_through_memory():
    before = SOFTMAX.replace("= t[i0, j0]", "= t[i0, 31 - j0]")
    assert after(keep_rows, before, local_bytes=128) == ir(before)
