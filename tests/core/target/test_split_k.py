from dataclasses import replace

import pytest
from core.target.interpreting import kernel_of, outputs

from polyfuse.core.ir.verifier import verify_kernel
from polyfuse.sdk import Names, split_contraction

TEXT = """
kernel k(x: f32[3, {depth}], gate: f32[5, {depth}], up: f32[5, {depth}], s: f32[5], y: f32[3, 5]):
  parallel i < 3, n < 5:
    scale = s[n]
    contract j < {depth}:
      first = dot(x[i, j], gate[n, j] * scale)
      second = dot(x[i, j], up[n, j])
    y[i, n] = y[i, n] + max(first, scale) - second
"""


@pytest.mark.parametrize(("depth", "parts"), [(64, 4), (77, 3), (9, 4)])
def test_the_parts_add_up_to_the_whole(depth, parts):
    kernel = kernel_of(TEXT.format(depth=depth))
    nests = split_contraction(kernel.nests[0], parts, 8, Names())
    halves = [replace(kernel, nests=(nest,)) for nest in nests]
    for half in halves:
        verify_kernel(half)
    assert [nest.extent for nest in nests] == [15 * parts, 15]
    assert outputs(halves, kernel) == outputs([kernel], kernel)
