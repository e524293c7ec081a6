import pytest
from support import after, ir

from polyfuse.core.passes.skip_masked_keys import skip_masked_keys

CAUSAL = """
    program main(q: f32[40, 8], k: f32[200, 8], v: f32[200, 3]):
      temporary y: f32[40, 3]
      kernel mix:
        parallel i0 < 40, i1 < 3:
          attention j0 < 200:
            seen = j0 <= i0
            contract l0 < 8:
              score = dot(q[i0, l0], k[j0, l0])
            mean, lse = attend(select(seen, score, -inf), v[j0, i1]) skipping
          y[i0, i1] = mean
      return y
"""
GRADIENT = """
    program main(q: f32[40, 8], k: f32[200, 8], top: f32[40]):
      temporary y: f32[40, 8]
      kernel mix:
        parallel i0 < 40, i1 < 8:
          attention j0 < 200:
            contract l0 < 8:
              score = dot(q[i0, l0], k[j0, l0])
            weight = exp(select(j0 <= i0, score, -inf) - top[i0])
            total = dot(weight * (1 - tanh(score)), k[j0, i1])
          y[i0, i1] = total
      return y
"""


def test_the_mask_says_which_terms_are_needed():
    expected = CAUSAL.replace(" skipping", " needs(seen) skipping")
    assert after(skip_masked_keys, CAUSAL) == ir(expected)


def test_attention_that_is_written_out_needs_every_term_if_a_value_is_not_ordinary():
    text = after(skip_masked_keys, CAUSAL.replace(" skipping", ""))
    assert "~(abs(v[i0, i1]) < 100000000.0)] any= 1" in text and "mix__odd[0] != 0" in text


def test_a_gradient_tests_each_factor_of_its_weights_once():
    text = after(skip_masked_keys, GRADIENT)
    assert " needs(" in text
    assert [text.count(f"abs({name}[") for name in ("q", "k", "top")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (CAUSAL, "200", "20"),
        (CAUSAL, "-inf", "-1e9"),
        (CAUSAL, "select(seen", "select(seen & (score > 0)"),
        (GRADIENT, "tanh(score)", "log(score)"),
        (GRADIENT, "40", "4"),
    ],
    ids=["few keys", "a finite mask", "it needs the score", "a factor may be NaN", "few queries"],
)
def test_anything_else_is_left_alone(text, old, new):
    other = text.replace(old, new).replace("log(score)", "log(abs(score))")
    assert after(skip_masked_keys, other) == ir(other)
