from support import after, ir

from polyfuse.core.passes.order_steps import order_steps

HEAD = "program main(x: f32[20000]):\n"
MAKE = """  temporary wide{0}: f32[20000]
  kernel make{0}:
    parallel i0 < 20000:
      wide{0}[i0] = x[i0] * {0}
"""
SUM = """  temporary total{0}: f32[1]
  kernel sum{0}:
    parallel:
      for j0 < 20000:
        total = reduce max(wide{0}[j0])
      total{0}[0] = total
"""
TAIL = "  return total2, total3\n"
IN_TURN = HEAD + MAKE.format(2) + SUM.format(2) + MAKE.format(3) + SUM.format(3) + TAIL


def test_a_tensor_is_used_up_before_the_next_is_made():
    at_once = HEAD + MAKE.format(2) + MAKE.format(3) + SUM.format(2) + SUM.format(3) + TAIL
    assert after(order_steps, at_once) == ir(IN_TURN)


def test_an_order_that_is_as_good_is_left_alone():
    assert after(order_steps, IN_TURN) == ir(IN_TURN)


def test_nothing_moves_past_a_write_to_what_it_reads():
    clear = "  kernel clear:\n    parallel i0 < 20000:\n      x[i0] = 0\n"
    text = HEAD + MAKE.format(2) + MAKE.format(3) + clear + SUM.format(2) + SUM.format(3) + TAIL
    assert after(order_steps, text).index("kernel make3") < after(order_steps, text).index("clear")
