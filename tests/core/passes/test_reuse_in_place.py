"""A result takes the memory of an operand that dies with it, if no data race can follow."""

from support import after, ir

from polyfuse.core.passes.reuse_in_place import reuse_in_place

CHAIN = """
    program main(x: f32[4096]):
      temporary t: f32[4096]
      temporary y: f32[4096]
      kernel first:
        parallel i0 < 4096:
          t[i0] = exp(x[i0])
      kernel second:
        parallel i0 < 4096:
          y[i0] = -t[i0]
      return y
"""


def test_a_dying_temporary_is_overwritten_and_an_input_is_not():
    expected = """
        program main(x: f32[4096]):
          temporary y: f32[4096]
          view t: f32[4096] of y
          kernel first:
            parallel i0 < 4096:
              t[i0] = exp(x[i0])
          kernel second:
            parallel i0 < 4096:
              y[i0] = -t[i0]
          return y
    """
    assert after(reuse_in_place, CHAIN) == ir(expected)


def test_an_operand_that_other_iterations_read_is_not_overwritten():
    before = CHAIN.replace("-t[i0]", "-t[4095 - i0]")
    assert after(reuse_in_place, before) == ir(before)


def test_an_operand_that_is_returned_is_not_overwritten():
    before = CHAIN.replace("return y", "return y, t")
    assert after(reuse_in_place, before) == ir(before)


def test_small_buffers_are_not_shared():
    before = CHAIN.replace("4096", "64")
    assert after(reuse_in_place, before) == ir(before)
