"""The targets that make one kernel of attention, and looking into what they compiled."""

import importlib.util

import pytest
import torch
from support import kernels_of

from polyfuse.core.ir.buffer import Role
from polyfuse.core.target.attention import BlockAttention
from polyfuse.targets.cpu.toolchain import PORTABLE, native_isa

INF = float("inf")
OWN_CPU = pytest.mark.skipif(native_isa() is PORTABLE, reason="the library multiplies here")
TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
SYCL = pytest.mark.skipif(not importlib.util.find_spec("dpctl"), reason="no dpctl")
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
WARNINGS = pytest.mark.filterwarnings(
    "error::polyfuse.PolyfuseWarning",
    "ignore:.*is emulated",
    "ignore:flex_attention called without",
)
PLACES = [
    pytest.param(("cpu", "cpu", torch.float32), id="cpu", marks=OWN_CPU),
    pytest.param(("cpu", "cpu", torch.bfloat16), id="cpu-bf16", marks=[OWN_CPU, pytest.mark.slow]),
    pytest.param(("reference", "cpu", torch.float32), id="reference", marks=pytest.mark.slow),
    pytest.param(("cuda", "cpu", torch.bfloat16), id="triton", marks=[TRITON, pytest.mark.slow]),
    pytest.param(("xpu", "cpu", torch.bfloat16), id="xpu", marks=[SYCL, pytest.mark.slow]),
    pytest.param(("cuda", "cuda", torch.bfloat16), id="gpu-bf16", marks=GPU),
    pytest.param(("cuda", "cuda", torch.float16), id="gpu-f16", marks=GPU),
    pytest.param(("cuda", "cuda", torch.float32), id="gpu-f32", marks=GPU),
]


def operands(place, queries, keys, depth, width=None, heads=2):
    shapes = (queries, depth), (keys, depth), (keys, width or depth)
    return [(torch.randn(1, heads, *shape) / 2).to(*place[1:]) for shape in shapes]


def attentions(program):
    found = (BlockAttention.of(kernel.nests[0]) for kernel in kernels_of(program))
    return [attention for attention in found if attention is not None]


def later(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None] < keys


def capped_causal(q, k, v):
    scores = 3 * torch.tanh(q @ k.mT / 5)
    return scores.masked_fill(later(q, k), -INF).softmax(-1) @ v


def largest(*programs):
    """The most elements of any buffer that the programs make, scratch included."""
    made = [root for p in programs for step in p.program.steps for root in step.writes]
    launches = [x for p in programs for step in p.kernels for x in step.built.schedule]
    made += [root for launch in launches for root in launch.kernel.writes]
    return max((root.numel.hint for root in made if root.role is not Role.INPUT), default=0)
