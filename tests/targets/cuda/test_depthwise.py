"""A large depthwise convolution is a loop of the target's own."""

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.ir.program import Call
from polyfuse.targets.cuda import lowerings


@pytest.mark.parametrize(
    ("width", "window", "stride", "dtype"),
    [(14, 3, 1, torch.bfloat16), (11, 5, 2, torch.float32), (13, 7, 1, torch.float16)],
)
def test_it_gives_eagers_results_with_no_library(
    slow_device, monkeypatch, width, window, stride, dtype
):
    def block(x, w, b):
        return F.conv2d(x, w, b, stride, window // 2, groups=20).relu()

    monkeypatch.setattr(lowerings, "_FEWEST_FOR_DEPTHWISE", 0)
    shapes = (2, 20, 5, width), (20, 1, window, window), (20,)
    inputs = [torch.randint(-3, 4, shape, device=slow_device).to(dtype) for shape in shapes]
    (program,) = support.check(block, *inputs, target="cuda")
    assert not any(isinstance(step, Call) for step in program.program.steps)
