"""Grouped, transposed and wide depthwise convolutions, and every kind's gradients."""

import random

import pytest
import torch
from support import compiled

from polyfuse.core.ir.program import Call
from polyfuse.targets.cpu import convolution_matmuls, routing
from polyfuse.targets.cpu.toolchain import PORTABLE, native_isa

pytestmark = pytest.mark.skipif(native_isa() is PORTABLE, reason="the library convolves here")
aten, slow = torch.ops.aten, pytest.mark.slow


@pytest.fixture(autouse=True)
def any_size_counts(monkeypatch):
    monkeypatch.setattr(convolution_matmuls, "_FEWEST_CHANNELS", 17)
    monkeypatch.setattr(convolution_matmuls, "_FEWEST_COLUMNS", 17)
    monkeypatch.setattr(routing, "_FEWEST_MULTIPLICATIONS", 0)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact, so any order of adding gives the same bits."""
    return torch.randint(-3, 4, shape).to(dtype)


def check_exactly(images, weight, *geometry, transposed=False, groups=1, dtype=torch.float32):
    """Each of the `images` is a shape. They share one compile, in which none of it is a call."""
    extra = [(stride - 1) * transposed for stride in geometry[0]]
    settings = *geometry, transposed, extra, groups
    w = whole_numbers(*weight, dtype=dtype)
    bias = whole_numbers(weight[1] * groups if transposed else weight[0], dtype=dtype)

    def all_three(x, w, bias):
        y = aten.convolution(x, w, bias, *settings)
        grad = (y % 5 - 2).to(x.dtype)
        return y, *aten.convolution_backward(grad, x, w, None, *settings, [True, True, False])[:2]

    def exactly(x):
        y = aten.convolution(x.double(), w.double(), bias.double(), *settings).to(dtype)
        given = (t.double() for t in (y % 5 - 2, x, w))
        return y, *aten.convolution_backward(*given, None, *settings, [True, True, False])[:2]

    fast, programs = compiled(all_three, "cpu")
    for shape in images:
        x = whole_numbers(*shape, dtype=dtype)
        for dimension in (0, *range(2, x.dim())) if len(images) > 1 else ():
            torch._dynamo.maybe_mark_dynamic(x, dimension)
        for got, want in zip(fast(x, w, bias), exactly(x), strict=True):
            assert torch.equal(got, want.to(dtype))
    assert not any(isinstance(step, Call) for p in programs for step in p.program.steps)


def test_a_strided_and_dilated_convolution_in_groups():
    check_exactly([(2, 42, 11, 14)], (38, 21, 3, 2), [2, 1], [2, 0], [1, 3], groups=2)


def test_a_transposed_convolution_that_skips_pixels():
    check_exactly([(2, 35, 9)], (35, 70, 2), [3], [1], [1], transposed=True)


def test_a_wide_depthwise_convolution():
    check_exactly([(2, 19, 9, 13)], (19, 1, 4, 5), [1, 2], [3, 2], [2, 1], groups=19)


@slow
@pytest.mark.parametrize(("weight", "groups"), [((40, 33, 3, 3), 1), ((33, 1, 5, 5), 33)])
@pytest.mark.parametrize("stride", [1, 2])
def test_images_of_any_size(weight, groups, stride):
    images = [(3, 33, 20, 17), (2, 33, 5, 31), (5, 33, 7, 6)]
    check_exactly(images, weight, [stride] * 2, [1, 1], [1, 1], groups=groups)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("weight", "groups"), [((40, 34, 3, 3), 1), ((34, 1, 5, 5), 34)])
def test_halves_that_the_library_lacks(monkeypatch, dtype, weight, groups):
    monkeypatch.setattr(routing, "_halves_of_the_library", set)
    check_exactly([(2, 34, 9, 11)], weight, [2, 1], [1, 1], [1, 1], groups=groups, dtype=dtype)


@slow
@pytest.mark.parametrize("seed", range(24))
def test_any_geometry(seed):
    draw = random.Random(seed)
    is_depthwise = seed % 3 == 0
    rank = 2 if is_depthwise else draw.choice([1, 2, 2, 3])
    window = [draw.randint(4, 7) if is_depthwise else draw.randint(1, 4) for _ in range(rank)]
    stride = [draw.randint(1, 2 if rank == 3 else 4) for _ in window]
    dilation = [draw.randint(1, 3) for _ in window]
    padding = [draw.randint(0, k - 1) for k in window]
    sides = [(k - 1) * d + draw.randint(2, 9) for k, d in zip(window, dilation, strict=True)]
    groups = draw.randint(16, 40) if is_depthwise else draw.randint(1, 3)
    channels, filters = (1 if is_depthwise else draw.randint(17, 70) for _ in range(2))
    transposed = seed % 3 == 1
    weight = (groups * channels, filters) if transposed else (groups * filters, channels)
    image = draw.randint(2, 3), groups * channels, *sides
    geometry = stride, padding, dilation
    check_exactly([image], (*weight, *window), *geometry, transposed=transposed, groups=groups)
