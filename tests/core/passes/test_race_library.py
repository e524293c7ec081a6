from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.race_library import race_library
from polyfuse.core.target.interface import Capabilities, Route

BEFORE = """
    program main(a: f32[4, 8], b: f32[8, 6]):
      temporary h: f32[4, 6]
      call library "aten.mm.out"(a, b, out=h) mutates(h)
      or kernel matmul:
        parallel i0 < 4, i1 < 6:
          contract j0 < 8:
            v0 = dot(a[i0, j0], b[j0, i1])
          h[i0, i1] = v0
      temporary y: f32[4, 6]
      kernel relu:
        parallel i0 < 4, i1 < 6:
          y[i0, i1] = max(h[i0, i1], 0)
      return y
"""
WITH_THE_LIBRARY = BEFORE[: BEFORE.index("      or kernel")] + BEFORE[BEFORE.rindex("      temp") :]


def raced(route, is_faster):
    context = Context(Described(Capabilities(), route), is_faster=is_faster)
    return after(race_library, BEFORE, context=context)


def test_a_kernel_that_wins_does_the_work_that_follows_too():
    expected = """
        program main(a: f32[4, 8], b: f32[8, 6]):
          temporary y: f32[4, 6]
          kernel matmul:
            parallel i0 < 4, i1 < 6:
              contract j0 < 8:
                v0 = dot(a[i0, j0], b[j0, i1])
              y[i0, i1] = max(v0, 0)
          return y
    """
    assert raced(Route.RACE, lambda offer: len(offer.steps) == 2) == ir(expected)


def test_the_library_stays_where_it_wins_or_is_not_to_be_raced():
    assert raced(Route.RACE, lambda offer: False) == ir(WITH_THE_LIBRARY)
    assert raced(Route.LIBRARY, lambda offer: True) == ir(WITH_THE_LIBRARY)


def test_without_tuning_only_the_definition_goes():
    assert raced(Route.RACE, None) == ir(WITH_THE_LIBRARY)
