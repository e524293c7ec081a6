from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.route_nodes import route_nodes
from polyfuse.core.target.interface import Capabilities, Route

HEADER = """
    program main(a: f32[4, 8], b: f32[8, 6]):
      temporary y: f32[4, 6]"""
CALL = """
      call library "aten.mm.out"(a, b, out=y) mutates(y)"""
KERNEL = """
      kernel matmul:
        parallel i0 < 4, i1 < 6:
          contract j0 < 8:
            v0 = dot(a[i0, j0], b[j0, i1])
          y[i0, i1] = v0"""
BOTH = CALL + KERNEL.replace("kernel", "or kernel")


def program(steps):
    return f"{HEADER}{steps}\n      return y"


def routed(steps, route, generates=True, is_faster=None):
    context = Context(Described(Capabilities(), route, generates), is_faster=is_faster)
    return after(route_nodes, program(steps), context=context)


def test_a_node_that_is_generated_takes_the_place_of_its_call():
    assert routed(BOTH, Route.GENERATE) == ir(program(KERNEL))


def test_a_call_that_stays_loses_its_definition():
    assert routed(BOTH, Route.LIBRARY) == ir(program(CALL))


def test_a_call_that_may_yet_be_raced_is_left_alone():
    assert routed(BOTH, Route.RACE) == ir(program(BOTH))
    assert routed(BOTH, Route.LIBRARY, is_faster=lambda offer: True) == ir(program(BOTH))


def test_a_target_with_no_code_for_a_node_gets_plain_loops():
    plain = (
        KERNEL.replace("contract", "for").replace("dot(", "reduce add(").replace("], b", "] * b")
    )
    assert routed(BOTH, Route.GENERATE, generates=False) == ir(program(plain))
