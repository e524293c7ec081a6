"""Loops walk memory in order, and hidden temporaries are laid out to match."""

from support import after, ir

from polyfuse.core.passes.order_loops import order_loops


def test_a_layout_spreads_from_an_input_through_a_temporary():
    before = """
        program main(x: f32[16, 32] strides [1, 16], y: f32[16, 32] strides [1, 16]):
          temporary t: f32[16, 32]
          kernel first:
            parallel i0 < 16, i1 < 32:
              t[i0, i1] = exp(x[i0, i1])
          kernel second:
            parallel i0 < 16, i1 < 32:
              y[i0, i1] = -t[i0, i1]
          return y
    """
    expected = """
        program main(x: f32[16, 32] strides [1, 16], y: f32[16, 32] strides [1, 16]):
          temporary t: f32[16, 32] strides [1, 16]
          kernel first:
            parallel i0 < 32, i1 < 16:
              t[i1, i0] = exp(x[i1, i0])
          kernel second:
            parallel i0 < 32, i1 < 16:
              y[i1, i0] = -t[i1, i0]
          return y
    """
    assert after(order_loops, before) == ir(expected)


def test_an_axis_is_cut_to_remove_a_division():
    before = """
        kernel repeat(x: f32[4]) -> (y: f32[64]):
          parallel i0 < 64:
            y[i0] = x[i0 // 16]
    """
    expected = """
        kernel repeat(x: f32[4]) -> (y: f32[64]):
          parallel i0 < 4, i1 < 16:
            y[16*i0 + i1] = x[i0]
    """
    assert after(order_loops, before) == ir(expected)


def test_no_cut_leaves_an_inner_loop_shorter_than_a_vector():
    before = """
        kernel repeat(x: f32[32]) -> (y: f32[64]):
          parallel i0 < 64:
            y[i0] = x[i0 // 2]
    """
    assert after(order_loops, before) == ir(before)


def test_a_returned_buffer_keeps_its_layout():
    before = """
        kernel copy(x: f32[16, 32] strides [1, 16]) -> (y: f32[16, 32]):
          parallel i0 < 16, i1 < 32:
            y[i0, i1] = x[i0, i1]
    """
    assert after(order_loops, before) == ir(before)


def test_a_scatter_whose_last_store_wins_keeps_its_order():
    before = """
        kernel scatter(x: f32[16, 32] strides [1, 16], y: f32[47]):
          parallel i0 < 16, i1 < 32:
            y[i0 + i1] last= x[i0, i1]
    """
    assert after(order_loops, before, ordered_scatter=True) == ir(before)
