"""A strided attention mask is made dense, and the result stays eager's."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import check

from polyfuse.core.ir.program import Call
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.core.runtime import registry


class Choosy(ReferenceTarget):
    def capabilities(self):
        return dataclasses.replace(super().capabilities(), dense_attention_masks=True)


def masks(device, dtype):
    rows = torch.arange(16, device=device) % 5 != 0  # Every fifth row sees nothing.
    bias = torch.randn(16, 16, 4, device=device, dtype=dtype)
    bias[3] = -torch.inf
    return [rows[None, None, :, None].expand(2, 1, 16, 16), bias.permute(2, 0, 1)[None]]


def attention_calls(program):
    steps = program.program.steps
    return [step for step in steps if isinstance(step, Call) and "attention" in step.op]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


@pytest.mark.parametrize("which", [0, 1])
def test_the_library_gets_a_dense_mask(which):
    q, k, v = (torch.randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
    mask = masks("cpu", torch.float32)[which]
    with registry.supplied("choosy", Choosy):
        forward, _ = check(attend, q, k, v, mask, target="choosy", grad=True)
    (call,) = attention_calls(forward)
    given = dict(call.kwargs)["attn_mask"]
    assert given.strides[-1] == 1 and given.shape[0] == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("which", [0, 1])
def test_a_gpu_keeps_its_fused_attention(which):
    q, k, v = (torch.randn(2, 4, 16, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    (program,) = check(attend, q, k, v, masks("cuda", torch.bfloat16)[which], target="cuda")
    assert len(attention_calls(program)) == 1
