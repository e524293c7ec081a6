"""What no output needs is dropped, unless it has an effect."""

from support import after, ir

from polyfuse.core.passes.remove_dead import remove_dead


def test_an_unused_store_goes_with_all_that_only_it_needs():
    before = """
        program main(x: f32[4, 4]):
          result h: f32[4, 4]
          temporary unused: f32[4]
          temporary y: f32[4]
          call library "aten.mm.default"(x, x) -> (h)
          kernel both:
            parallel i0 < 4:
              unused[i0] = exp(h[i0, i0])
              y[i0] = -x[i0, 0]
          return y
    """
    expected = """
        program main(x: f32[4, 4]):
          temporary y: f32[4]
          kernel both:
            parallel i0 < 4:
              y[i0] = -x[i0, 0]
          return y
    """
    assert after(remove_dead, before) == ir(expected)


def test_a_check_outlives_the_access_that_it_guards():
    before = """
        program main(x: f32[4], at: i64[2]):
          temporary unused: f32[2]
          kernel gather:
            parallel i0 < 2:
              wanted = at[i0]
              check(wanted, 0, 4, "dimension 0")
              k0 = position(wanted, 4)
              unused[i0] = x[k0]
          return x
    """
    expected = """
        program main(x: f32[4], at: i64[2]):
          kernel gather:
            parallel i0 < 2:
              check(at[i0], 0, 4, "dimension 0")
          return x
    """
    assert after(remove_dead, before, given={"at": [1, 7]}) == ir(expected)


def test_writes_to_inputs_and_ordered_calls_stay():
    before = """
        program main(x: f32[4], y: f32[4]):
          result unused: f32[4]
          kernel update:
            parallel i0 < 4:
              x[i0] = x[i0] + 1
          call fallback "aten.sin.default"(y) -> (unused) ordered
          return y
    """
    assert after(remove_dead, before) == ir(before)
