"""Operands that are padded for cuBLAS. The reference runs what the CUDA target's hook lowers."""

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.ir.program import Call
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.targets.cuda import aligned_rows
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.lowerings import lowerings


@pytest.fixture(autouse=True)
def lowers_as_cuda_does(monkeypatch):
    monkeypatch.setattr(ReferenceTarget, "lowerings", lambda target: lowerings(Gpu(90, 132)))


def matrices(compiled):
    calls = [step for step in compiled.program.steps if isinstance(step, Call)]
    return [x for call in calls for x in call.buffers if len(x.shape) == 2]


def test_large_half_precision_operands_are_padded():
    shapes = (257, 259), (261, 259), (261,)
    inputs = [(torch.randn(shape) / 8).bfloat16().requires_grad_() for shape in shapes]
    for compiled in support.check(lambda *xs: F.linear(*xs), *inputs, grad=True):
        pitches = {max(stride.static for stride in x.strides) for x in matrices(compiled)}
        assert pitches == {264}


@pytest.mark.parametrize("depth", [256, 259])
@pytest.mark.parametrize("by_columns", [True, False])
def test_what_the_caller_holds_is_not_padded_whole(depth, by_columns, monkeypatch):
    monkeypatch.setattr(aligned_rows, "_HUGE_BYTES", 300_000)
    shapes = (300, depth), (601, depth) if by_columns else (depth, 601), (601,)
    inputs = [(torch.randint(-1, 2, x) / 4).bfloat16().requires_grad_() for x in shapes]

    def logits(x, weight, bias):
        return torch.addmm(bias, x, weight.T if by_columns else weight)

    forward, backward = support.check(logits, *inputs, grad=True)
    assert len(matrices(forward)) > 9
    for x in matrices(forward) + matrices(backward):
        assert max(stride.static for stride in x.strides) % 8 == 0
    whole = {(300, 608), (608, 300), (304, 608), (608, 304)}
    assert not whole & {tuple(n.static for n in x.shape) for x in matrices(forward)}
    if by_columns and depth == 256:
        assert not whole & {tuple(n.static for n in x.shape) for x in matrices(backward)}


@pytest.mark.parametrize(("dtype", "side"), [(torch.float32, 257), (torch.float16, 31)])
def test_other_operands_are_left_as_they_are(dtype, side):
    x = torch.randint(-1, 2, (side, side)).to(dtype)
    (compiled,) = support.check(lambda a, b: a @ b, x, x.clone())
    assert matrices(compiled) and not support.kernels_of(compiled)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("size", "window"), [((17,), (4,)), ((13, 9), (4, 3)), ((4, 6, 7), (2, 3, 3))]
)
def test_patches_of_few_channels_are_one_matmul(size, window, dynamic):
    def embed(x, weight, bias):
        return torch.convolution(x, weight, bias, weight.shape[2:], [0], [1], False, [0], 1)

    shapes = (2, 3, *size), (5, 3, *window), (5,)
    inputs = [(torch.randint(-4, 5, shape) / 8).bfloat16() for shape in shapes]
    inputs[1] = torch.nn.Parameter(inputs[1], requires_grad=False)
    (compiled,) = support.check(embed, *inputs, dynamic=dynamic, exact=True)
    calls = [step.op for step in compiled.program.steps if isinstance(step, Call)]
    assert calls == ["aten.addmm.out"]
