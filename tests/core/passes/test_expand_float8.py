import pytest
import torch

from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.verifier import verify_kernel
from polyfuse.core.passes.expand_float8 import expand_float8
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.target.interface import Capabilities

CHOICE = """\
kernel k(x: {0}[8]) -> (y: {0}[8]):
  parallel i < 8:
    y[i] = select(i < 3, x[i], {1})
"""


def kernel_of(text):
    return parse(text).steps[0]


def test_values_that_are_only_moved_become_bytes():
    expanded = expand_float8(kernel_of(CHOICE.format("f8e4m3", -1.0)), Capabilities())
    assert "x: u8[8]" in to_text(expanded) and f", {0xB8})" in to_text(expanded)


def test_other_kernels_and_native_targets_are_left_alone():
    halves, eights = (kernel_of(CHOICE.format(dtype, 1.0)) for dtype in ("f16", "f8e5m2"))
    assert expand_float8(halves, Capabilities()) is halves
    assert expand_float8(eights, Capabilities(native_float8=True)) is eights


@pytest.mark.parametrize("dtype", ["f8e4m3", "f8e5m2"])
def test_expanded_casts_give_the_references_bits(dtype):
    typed = kernel_of(f"""\
kernel k(x: f32[n], q: {dtype}[n]) -> (y: {dtype}[n], z: f32[n]):
  parallel i < n:
    y[i] = {dtype}(x[i])
    z[i] = f32(q[i])
""")
    expanded = expand_float8(typed, Capabilities())
    verify_kernel(expanded)
    # Every sign, exponent and leading fraction, with the f32s on both sides.
    words = (torch.arange(2**16)[:, None] << 16) + torch.tensor([-1, 0, 1])
    x, q = words.flatten().int().view(torch.float32), torch.arange(words.numel()).byte()
    results = []
    for kernel in (typed, expanded):
        named = {"x": x, "q": q, "y": torch.empty_like(q), "z": torch.empty_like(x)}
        run_kernel(kernel, {b: named[b.name] for b in kernel.buffers}, {"n": len(x)})
        results.append((named["y"], named["z"].nan_to_num(7.25).view(torch.int32)))
    assert all(map(torch.equal, *results))
