"""Both sides of a copy get one memory, where nobody could tell."""

from support import after, ir

from polyfuse.core.passes.remove_copies import remove_copies


def test_a_functional_update_of_an_input_is_made_in_place():
    before = """
        program main(cache: f32[8], x: f32[2]):
          temporary new: f32[8]
          kernel copy:
            parallel i0 < 8:
              new[i0] = cache[i0]
          kernel update:
            parallel i0 < 2:
              new[i0 + 3] = x[i0]
          kernel copy_back:
            parallel i0 < 8:
              cache[i0] = new[i0]
          return x
    """
    expected = """
        program main(cache: f32[8], x: f32[2]):
          view new: f32[8] of cache
          kernel update:
            parallel i0 < 2:
              new[i0 + 3] = x[i0]
          return x
    """
    assert after(remove_copies, before) == ir(expected)


def test_a_temporary_that_is_not_used_again_is_made_in_its_copy():
    before = """
        program main(x: f32[8]):
          temporary t: f32[8]
          temporary y: f32[8]
          kernel make:
            parallel i0 < 8:
              t[i0] = exp(x[i0])
          kernel copy:
            parallel i0 < 8:
              y[i0] = t[i0]
          return y
    """
    expected = """
        program main(x: f32[8]):
          temporary y: f32[8]
          view t: f32[8] of y
          kernel make:
            parallel i0 < 8:
              t[i0] = exp(x[i0])
          return y
    """
    assert after(remove_copies, before) == ir(expected)


def test_a_returned_copy_of_an_input_does_not_become_that_input():
    before = """
        kernel clone(x: f32[8]) -> (y: f32[8]):
          parallel i0 < 8:
            y[i0] = x[i0]
    """
    assert after(remove_copies, before) == ir(before)


def test_a_copy_stays_if_the_old_value_is_read_after_the_update():
    before = """
        program main(cache: f32[8]):
          temporary new: f32[8]
          temporary y: f32[8]
          kernel copy:
            parallel i0 < 8:
              new[i0] = cache[i0]
          kernel update:
            parallel:
              new[3] = 0
          kernel difference:
            parallel i0 < 8:
              y[i0] = new[i0] - cache[i0]
          kernel copy_back:
            parallel i0 < 8:
              cache[i0] = new[i0]
          return y
    """
    assert after(remove_copies, before) == ir(before)
