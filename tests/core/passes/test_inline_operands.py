"""Weights are computed inside their matmul, for a target that takes an operand with a body."""

import pytest
from support import Described, after, ir

from polyfuse.core.passes.context import Context
from polyfuse.core.passes.inline_operands import inline_operands
from polyfuse.sdk import Capabilities, Route

PROGRAM = """
    program main(x: f32[2, 16], bytes: i8[8, 16], scale: f32[8]):
      temporary wide: f32[8, 16]
      temporary w: f32[8, 16]
      temporary y: f32[2, 8]
      kernel widen:
        parallel i0 < 8, i1 < 16:
          wide[i0, i1] = f32(bytes[i0, i1])
      kernel scaled:
        parallel i0 < 8, i1 < 16:
          w[i0, i1] = wide[i0, i1] * scale[i0]
      {between}
      kernel matmul:
        parallel i0 < 2, i1 < 8:
          contract j0 < 16:
            total = dot(x[i0, j0], {operand})
          y[i0, i1] = total
      return {results}
"""
OVERWRITE = """kernel overwrite:
        parallel i0 < 8:
          scale[i0] = 1.0"""


def program(operand="w[i1, j0]", between="", results="y"):
    return PROGRAM.format(operand=operand, between=between, results=results)


def inlined(text, route=Route.GENERATE, generates=True):
    return after(
        inline_operands, text, context=Context(Described(Capabilities(), route, generates))
    )


def test_a_chain_from_the_inputs_becomes_the_body():
    expected = program("f32(bytes[i1, j0]) * factor")
    assert inlined(program()) == ir(
        expected.replace("contract", "factor = scale[i1]\n          contract")
    )


@pytest.mark.parametrize("answers", [(Route.LIBRARY, True), (Route.GENERATE, False)])
def test_the_target_may_decline(answers):
    assert inlined(program(), *answers) == ir(program())


@pytest.mark.parametrize("change", [{"between": OVERWRITE}, {"results": "y, w"}])
def test_weights_stay_if_their_sources_change_or_they_are_stored_anyway(change):
    assert inlined(program(**change)) == ir(program(**change))


EXPERTS = """
    program main(x: f32[5, 16], order: i64[6], group: i64[6], w: f32[2, 8, 16]):
      temporary rows: f32[6, 16]
      temporary y: f32[6, 8]
      kernel gather:
        parallel i0 < 6, i1 < 16:
          k0 = position(order[i0], 5)
          rows[i0, i1] = select(order[i0] < 1000, x[k0, i1], nan)
      kernel matmul:
        parallel i0 < 6, i1 < 8:
          k0 = position(group[i0], 2)
          contract j0 < 16:
            total = dot(rows[i0, j0], w[k0, i1, j0])
          y[i0, i1] = total
      return y
"""


def test_gathered_rows_are_read_in_place_and_their_nan_moves_to_the_sum():
    context = Context(Described(Capabilities(), Route.GENERATE))
    *_, matmul = after(inline_operands, EXPERTS, context=context).split("kernel")
    assert "rows[" not in matmul and matmul.index("dot(x[") < matmul.index("nan")


def test_rows_that_take_arithmetic_are_computed_once():
    text = EXPERTS.replace("x[k0, i1]", "exp(x[k0, i1])")
    assert inlined(text) == ir(text)
