"""A program that is rebuilt from its stored IR gets the kernels of a fresh compile."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import polyfuse
from polyfuse.core.export import manifest, relowering
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.program import Call
from polyfuse.core.options import Options
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.pipeline import optimise
from polyfuse.core.plugins import registry
from polyfuse.targets.cpu import toolchain

HOST = torch.device("cpu")
pytestmark = [
    pytest.mark.skipif(toolchain.native_isa() is toolchain.PORTABLE, reason="it has no routines"),
    pytest.mark.filterwarnings("ignore:.*is emulated"),
]


def stored(model, inputs, folder):
    polyfuse.export(model, inputs, folder / "f.pf", target="reference")
    return parse(manifest.read(folder / "f.pf").manifest["variants"][0]["ir"])


def rebuilt_steps(program, target="cpu"):
    selected = registry.select(target, HOST)
    program = relowering.for_target(program, selected, HOST, Options())
    return optimise(program, Context(selected.target)).steps


def kinds(steps):
    return [s.op if isinstance(s, Call) else [type(x).__name__ for x in s.nodes] for s in steps]


def test_convolutions_are_generated_with_their_epilogues(tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, groups=64), nn.ReLU(), nn.Conv2d(64, 32, 1)),
    ).eval()
    x = torch.randn(1, 32, 16, 16)
    found = kinds(rebuilt_steps(stored(model, x, tmp_path)))
    assert [kind for kind in found if kind] == [["Contraction"]] * 2
    loaded = polyfuse.load(tmp_path / "f.pf", target="cpu")
    torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_attention_that_was_stored_without_its_node_gets_one(tmp_path, target):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    program = stored(attend, (torch.randn(1, 2, 128, 64, dtype=torch.bfloat16),) * 3, tmp_path)
    # Torch tags attention as random, so a call that no lowering took keeps its order.
    as_from_a_gpu = [dataclasses.replace(x, definition=None, ordered=True) for x in program.steps]
    found = kinds(rebuilt_steps(program.with_steps(as_from_a_gpu), target))
    assert found == kinds(rebuilt_steps(program, target))
    assert target != "cpu" or found == [["Attention", "Contraction"]]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_whatever_a_target_lowers_in_its_own_way_gives_eagers_results(tmp_path, target):
    def function(x, image, filters):
        codes = (x[:, :32] * 9).to(torch.int8)
        halves = x.half()[:, :37] @ x.half()[:, :37].t()
        sorts = x.sort().values, x.argsort(stable=True), *x.sort(0, descending=True)
        convolved = F.conv2d(image, filters, x[0, :4]), F.conv_transpose2d(image, filters)
        return torch._int_mm(codes, codes.t()), halves, *sorts, *convolved

    inputs = torch.randn(24, 40), torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3)
    stored(function, inputs, tmp_path)
    got = polyfuse.load(tmp_path / "f.pf", target=target)(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=1e-3, atol=1e-3, check_stride=True)
