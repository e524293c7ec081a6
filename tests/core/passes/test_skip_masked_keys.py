import pytest
from support import after, ir

from polyfuse.core.passes.skip_masked_keys import skip_masked_keys

CAUSAL = """
    program main(q: f32[4, 8], k: f32[200, 8], v: f32[200, 3]):
      temporary y: f32[4, 3]
      kernel mix:
        parallel i0 < 4, i1 < 3:
          attention j0 < 200:
            contract l0 < 8:
              score = dot(q[i0, l0], k[j0, l0])
            mean, lse = attend(select(j0 <= i0, score, -inf), v[j0, i1]) skipping
          y[i0, i1] = mean
      return y
"""


def test_each_query_gets_the_bounds_of_its_mask():
    expected = """
        program main(q: f32[4, 8], k: f32[200, 8], v: f32[200, 3]):
          temporary mix__window_0: i32[4]
          temporary mix__window_1: i32[4]
          kernel mix__window:
            parallel i0 < 4:
              for j0 < 200:
                hidden = j0 > i0
                key = index(j0, i32)
                first = reduce min(select(hidden, 2147483647, key))
                last = reduce max(select(hidden, -1, key))
              mix__window_0[i0] = first
              mix__window_1[i0] = last
          temporary y: f32[4, 3]
          kernel mix:
            parallel i0 < 4, i1 < 3:
              first = mix__window_0[i0]
              limit = mix__window_1[i0] + 1
              attention j0 < 200:
                contract l0 < 8:
                  score = dot(q[i0, l0], k[j0, l0])
                seen = select(j0 <= i0, score, -inf)
                mean, lse = attend(seen, v[j0, i1]) within(index(j0, i32), first, limit) skipping
              y[i0, i1] = mean
          return y
    """
    assert after(skip_masked_keys, CAUSAL) == ir(expected)


def test_attention_that_is_written_out_skips_only_ordinary_values():
    assert "abs(v[j1, j0]) < " in after(skip_masked_keys, CAUSAL.replace(" skipping", ""))


@pytest.mark.parametrize(
    ("old", "new"),
    [("200", "20"), ("-inf", "-1e9"), ("j0 <= i0", "score > 0")],
    ids=["few keys", "a finite mask", "a mask that needs the score"],
)
def test_anything_else_is_left_alone(old, new):
    other = CAUSAL.replace(old, new)
    assert after(skip_masked_keys, other) == ir(other)
