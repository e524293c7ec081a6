"""Which blocks of keys a mask hides, shows in part, or shows wholly."""

import pytest
import torch

from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.parser import parse
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.key_blocks import BlockStates
from polyfuse.core.target.writer import Names

QUERIES, KEYS, ROWS, BLOCK = 45, 70, 8, 16
ATTENTION = """
kernel masked(q: f32[45, 4], k: f32[70, 4], v: f32[70, 4]) -> (y: f32[45, 4]):
  parallel i < 45, column < 4:
    attention j < 70:
      a = index(i, i32)
      b = index(j, i32)
      seen = {}
      contract d < 4:
        score = dot(q[i, d], k[j, d])
      mean = attend(select(seen, score, -inf), v[j, column]) needs(seen)
    y[i, column] = mean
"""


@pytest.mark.parametrize(
    ("mask", "has_straight_edges"),
    [
        ("b <= a", True),
        ("~(a + 25 < b)", True),
        ("(b <= a) & (a - b < 30)", True),
        ("b < 37", True),
        ("a + b < 63", True),
        ("(b <= a) & (b % 16 != 5)", False),
        ("abs(a - b) < 3", False),
        ("0 < b + 2147483640", False),
    ],
)
def test_each_blocks_state_is_that_of_its_terms(mask, has_straight_edges):
    (kernel,) = parse(ATTENTION.format(mask)).steps
    states = BlockStates(BlockAttention.of(kernel.nests[0]), ROWS, BLOCK)
    assert states.is_tabled == has_straight_edges
    nest, table = states.table(Names())
    found = torch.empty(table.numel.static, dtype=torch.uint8)
    run_kernel(Kernel("states", (nest,)), {table: found}, {})

    a, b = torch.arange(QUERIES).int()[:, None], torch.arange(KEYS).int()
    seen = eval(mask, {"a": a, "b": b}).expand(QUERIES, KEYS)
    blocks = [rows.split(BLOCK, 1) for rows in seen.split(ROWS)]
    want = [[int(x.any()) + int(x.all() and x.shape[1] == BLOCK) for x in row] for row in blocks]
    assert found.view(-1, len(want[0])).expand(len(want), -1).tolist() == want
