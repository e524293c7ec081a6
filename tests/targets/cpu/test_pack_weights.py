from types import SimpleNamespace

import pytest
from support import after, ir

from polyfuse.core.passes.context import Context
from polyfuse.targets.cpu.pack_weights import pack_weights
from polyfuse.targets.cpu.toolchain import AVX2

LINEAR = """
    program main(x: f32[16, 8], w: f32[20, 8]):
      temporary y: f32[16, 20]
      kernel linear:
        parallel i0 < 16, i1 < 20:
          contract j0 < 8:
            v0 = dot(x[i0, j0], w[i1, j0])
          y[i0, i1] = v0
      return y
"""


def packed(text, weights):
    avx2 = SimpleNamespace(isa=AVX2)
    return after(pack_weights, text, context=Context(avx2, frozen=frozenset(weights)))


def test_a_frozen_weight_is_copied_into_panels_once():
    expected = """
        program once(w: f32[20, 8]):
          view w__panels0__source: f32[8, 20] strides [1, 8] of w
          temporary w__panels0: f32[2, 8, 16]
          kernel w__panels0:
            parallel i0 < 2, i1 < 8, i2 < 16:
              w__panels0[i0, i1, i2] = w__panels0__source[i1, 16*i0 + i2 if 16*i0 + i2 < 20]
          return w__panels0
        program main(x: f32[16, 8], w: f32[20, 8]):
          result w__panels0__kept: f32[2, 8, 16]
          call control "once"(program(once), (w)) -> (w__panels0__kept)
          temporary y: f32[16, 20]
          kernel linear:
            parallel i0 < 16, i1 < 20:
              contract j0 < 8:
                v0 = dot(x[i0, j0], w__panels0__kept[i1 // 16, j0, i1 % 16])
              y[i0, i1] = v0
          return y
    """
    assert packed(LINEAR, [1]) == ir(expected)


def test_halves_are_widened_as_they_are_packed():
    text = packed(LINEAR.replace("x: f32", "x: f16").replace("w: f32", "w: f16"), [1])
    assert "result w__panels0__kept: f32[2, 8, 16]" in text
    assert "dot(f32(x[i0, j0]), w__panels0__kept[(i1 // 16), j0, (i1 % 16)])" in text


@pytest.mark.parametrize(("rows", "weights"), [("16", []), ("16", [0]), ("4", [1])])
def test_other_operands_and_few_rows_are_left_alone(rows, weights):
    text = LINEAR.replace("16", rows)
    assert packed(text, weights) == ir(text)


UNPACKING = """
    program main(x: f32[2, 32], w: u8[16, 24]):
      temporary y: f32[2, 24]
      kernel linear:
        parallel i0 < 2, i1 < 24:
          contract j0 < 32:
            v0 = dot(x[i0, j0], f32((i32(w[j0 // 2, i1]) >> index(4 * (j0 % 2), i32)) & 15))
          y[i0, i1] = v0
      return y
"""


def test_packed_weights_that_lie_across_the_depth_are_transposed_as_they_are():
    assert "result w__lines0__kept: u8[16, 24] strides [1, 16]" in packed(UNPACKING, [1])
    along = UNPACKING.replace("u8[16, 24]", "u8[16, 24] strides [1, 16]")
    assert packed(along, [1]) == ir(along)
