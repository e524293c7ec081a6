"""Attention, however it is written, on each target that makes one kernel of it."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import (
    INF,
    OWN_CPU,
    PLACES,
    WARNINGS,
    attentions,
    capped_causal,
    later,
    operands,
)
from support import assert_same, check, compiled, kernels_of

from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text

REFERENCE = "reference", "cpu", torch.float32

pytestmark = WARNINGS


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


def test_any_score_with_a_mask_is_one_kernel_that_skips_keys(place):
    (program,) = check(capped_causal, *operands(place, 211, 301, 24, 40), target=place[0])
    (attention,) = attentions(program)
    assert attention.needed is not None
    assert max(b.numel.hint for k in kernels_of(program) for b in k.buffers) < 2 * 211 * 301
    text = to_text(program.program)
    assert to_text(parse(text)) == text


def test_a_bias_in_memory_and_heads_merged_afterwards(place):
    def biased(q, k, v, bias):
        weights = F.softmax((q @ k.mT * 0.25 + bias).float(), -1).to(v.dtype)
        return (weights @ v).transpose(1, 2).flatten(2)

    bias = torch.randn(3, 77, 67).to(*place[1:])
    (program,) = check(biased, *operands(place, 77, 67, 32, heads=3), bias, target=place[0])
    assert len(attentions(program)) == len(kernels_of(program)) == 1


@pytest.mark.parametrize("safe", [False, True])
def test_rows_that_see_nothing_and_nans_behind_the_mask_give_what_eager_gives(place, safe):
    def masked(q, k, v, mask):
        scores = q @ k.mT + mask
        return (torch.ops.aten._safe_softmax(scores, -1) if safe else scores.softmax(-1)) @ v

    q, k, v = operands(place, 150, 270, 16, heads=3)
    mask = torch.zeros_like(q[0, 0] @ k[0, 0].T).masked_fill(later(q, k), -INF)
    mask[5] = mask[120:] = mask[100:, :70] = -INF
    v[0, 1, -1, 3] = k[0, 2, -1, 0] = torch.nan
    fast, programs = compiled(masked, place[0])
    # In f32, since oneDNN's bf16 matmuls spread a NaN to the next row.
    want = masked(q.float(), k.float(), v.float(), mask.float())
    assert_same(fast(q, k, v, mask), want.to(q.dtype))
    assert len(attentions(*programs)) == 1


@pytest.mark.parametrize("queries", [3, 33])
def test_a_factor_of_the_weights_counts_only_at_real_keys(place, queries):
    def scaled(q, k, v):
        left = k.shape[-2] - torch.arange(k.shape[-2], device=k.device)
        return ((q @ k.mT).softmax(-1) * (left % 3 < 2) * (1 / left).to(q.dtype)) @ v

    check(scaled, *operands(place, queries, 70, 24), target=place[0])


def test_lengths_may_change(place):
    fast, programs = compiled(capped_causal, place[0], dynamic=None)
    for queries, keys in [(200, 260), (131, 257), (9, 17), (2, 3), (260, 130)]:
        inputs = operands(place, queries, keys, 64)
        limit = 2e-5 if place[2] is torch.float32 else 2e-2
        torch.testing.assert_close(fast(*inputs), capped_causal(*inputs), rtol=limit, atol=limit)
    assert [len(attentions(program)) for program in programs] == [1, 1]


def test_what_is_not_attention_is_left_alone():
    def programs(q, k, v):
        kept = (q @ k.mT).softmax(-1)
        down_columns = (q @ k.mT * 2).softmax(-2) @ v
        scores = q @ k.mT * 3
        other_total = (scores - scores.amax(-1, True)).exp() / scores.exp().sum(-1, True) @ v
        return kept, kept @ v, down_columns, other_total

    (program,) = check(programs, *operands(REFERENCE, 20, 20, 8))
    assert not attentions(program)


def test_a_softmax_that_is_written_out():
    def by_hand(q, k, v):
        scores = q @ k.mT
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True) @ v

    (program,) = check(by_hand, *operands(REFERENCE, 20, 30, 8))
    assert len(attentions(program)) == 1


@OWN_CPU
def test_scaled_dot_product_attention_on_the_cpu():
    def forms(q, k, v, keep):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        grouped = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(q[:, :2], k, v, keep, scale=0.3)
        return grouped, masked

    keep = torch.rand(3, 1, 530, 541) > 0.3
    keep[0, :, :, 300:] = keep[1, :, 7] = False
    inputs = torch.randn(3, 530, 4, 72), torch.randn(3, 541, 2, 72), torch.randn(3, 541, 2, 72)
    fast, programs = compiled(forms, "cpu", dynamic=None)
    for start in (0, 100, 521):
        given = [*(x[:, start:] for x in inputs), keep[..., start:, start:]]
        torch.testing.assert_close(fast(*given), forms(*given), rtol=2e-5, atol=2e-5)
    assert {len(attentions(program)) for program in programs} == {2}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_the_same_route(place):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def near(batch, head, query, key):
        return (key <= query) & (query - key < 70)

    q, k, v = operands(place, 200, 200, 16, heads=4)
    q, slopes = q.transpose(1, 2).contiguous().transpose(1, 2), torch.rand(4, device=place[1]) / 9
    mask = create_block_mask(near, None, None, 200, 200, device=place[1])

    def sloped(q, k, v):
        def score(s, batch, head, query, key):
            return s * 0.7 + slopes[head] * (key - query) + (key - query) / 64

        return flex_attention(q, k, v, score, mask, enable_gqa=True)

    (program,) = check(sloped, q, k[:, :2], v[:, :2], target=place[0])
    (attention,) = attentions(program)
    assert attention.needed is not None


@OWN_CPU
@pytest.mark.parametrize("huge", [1e38, INF])
def test_a_tiny_weight_of_a_huge_value_counts(huge):
    q, k, v = torch.zeros(1, 32, 16), torch.zeros(1, 1024, 16), torch.zeros(1, 1024, 16)
    q[..., 0], k[:, 5, 0], v[:, 5] = 1, -80, huge
    (program,) = check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v, target="cpu")
    assert attentions(program)


@OWN_CPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("group", [1, 2, 5, 7])
def test_decoding_on_caches_that_are_filled_to_different_lengths(dtype, group):
    def step(q, k, v, lengths):
        seen = torch.arange(k.shape[2]) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)

    q, k, v = (
        torch.randn(3, *shape, 80, dtype=dtype) for shape in [(2 * group, 1), *[(2, 601)] * 2]
    )
    (program,) = check(step, q, k, v, torch.tensor([601, 1, 259]), target="cpu")
    (attention,) = attentions(program)
    assert attention.needed is not None


@OWN_CPU
def test_a_few_queries_with_a_ragged_depth():
    (program,) = check(capped_causal, *operands(PLACES[0].values[0], 6, 301, 21, 48), target="cpu")
    assert attentions(program)
