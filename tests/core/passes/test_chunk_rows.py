import pytest
from support import after, ir

from polyfuse.core.passes import chunk_rows as module
from polyfuse.core.passes.chunk_rows import chunk_rows

WHOLE = """
    program main(x: f32[8, 2], w: f32[2, 12]):
      temporary logits: f32[8, 12]
      kernel multiply:
        parallel i0 < 8, i1 < 12:
          contract j0 < 2:
            total = dot(x[i0, j0], w[j0, i1])
          logits[i0, i1] = total
      temporary tops: f32[8]
      kernel top:
        parallel i0 < 8:
          for j0 < 12:
            most = reduce max(logits[i0, j0])
          tops[i0] = most
      return tops
"""
CHUNK = """
      kernel multiply__{number}:
        parallel i0 < 4, i1 < 12:
          contract j0 < 2:
            total = dot(x[{row}, j0], w[j0, i1])
          logits[i0, i1] = total
      kernel top__{number}:
        parallel i0 < 4:
          for j0 < 12:
            most = reduce max(logits[i0, j0])
          tops[{row}] = most"""


@pytest.fixture(autouse=True)
def small_logits_count(monkeypatch):
    monkeypatch.setattr(module, "_SMALLEST_BYTES", 0)


def test_the_chunks_share_one_buffer():
    expected = f"""
    program main(x: f32[8, 2], w: f32[2, 12]):
      temporary logits: f32[4, 12]
      temporary tops: f32[8]{CHUNK.format(number=0, row="i0")}{CHUNK.format(number=1, row="i0 + 4")}
      return tops
    """
    assert after(chunk_rows, WHOLE) == ir(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return tops", "return tops, logits"),
        ("max(logits[i0, j0])", "max(logits[7 - i0, j0] - logits[0, j0])"),
    ],
    ids=["the logits are needed", "rows are mixed"],
)
def test_anything_else_is_left_alone(old, new):
    other = WHOLE.replace(old, new)
    assert after(chunk_rows, other) == ir(other)
