"""Attention's backward pass: nothing quadratic, and gradients as close to float64 as eager's."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import (
    INF,
    PLACES,
    WARNINGS,
    attentions,
    capped_causal,
    largest,
    later,
    operands,
)
from support import compiled
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

pytestmark = WARNINGS
slow = pytest.mark.slow


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


def results(function, inputs, dtype=None):
    """The outputs, and then the gradients of the float inputs."""
    given = [
        x.to(dtype or x.dtype).detach().requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).to(inputs[0].dtype).to(x) for x in outputs]
    leaves = [x for x in given if x.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds)]


def assert_as_close(got, eager, exact):
    """NaNs are as in float64, since oneDNN's bf16 matmuls spread one to the next row."""
    for number, (ours, theirs, want) in enumerate(zip(got, eager, exact, strict=True)):
        assert ours.dtype == theirs.dtype and torch.equal(ours.isnan(), want.isnan()), number
        finite = theirs.isfinite() & want.isfinite()
        errors = [(x.double() - want)[finite].norm() for x in (ours, theirs)]
        luck = max(2e-6, torch.finfo(ours.dtype).eps * (ours.numel() < 10))
        assert errors[0] <= 1.6 * errors[1] + luck * want[finite].norm(), number


def assert_nodes(place, programs, nodes):
    """With dropout in half precision, the backward pass has one more, for each row's mean."""
    forward, backward = (len(attentions(program)) for program in programs)
    assert forward == nodes[0] and 0 <= backward - nodes[1] <= (place[2].itemsize < 4)


def trained(place, function, *inputs, reference=None, nodes=(1, 2), **options):
    """Check the results, and that the two passes have this many nodes. Give their programs."""
    torch.compiler.reset()
    fast, programs = compiled(function, place[0], **options)
    got, reference = results(fast, inputs), reference or function
    assert_as_close(got, results(reference, inputs), results(reference, inputs, torch.float64))
    assert_nodes(place, programs, nodes)
    assert all(
        map(
            torch.equal,
            (x.nan_to_num() for x in results(fast, inputs)),
            (x.nan_to_num() for x in got),
        )
    )
    return programs


def skips(*programs):
    return all(x.needed is not None for program in programs for x in attentions(program))


def test_a_capped_causal_score(place):
    programs = trained(place, capped_causal, *operands(place, 211, 301, 24))
    assert largest(*programs) < 211 * 301 and skips(*programs)
    assert len(attentions(programs[1])) == 2


@slow
def test_values_of_another_width_and_heads_merged_afterwards(place):
    def merged(q, k, v):
        weights = F.softmax(q @ k.mT * 0.25, -1, dtype=torch.promote_types(q.dtype, torch.float32))
        return (weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)

    programs = trained(place, merged, *operands(place, 270, 263, 40, 72), nodes=(1, 3))
    assert largest(*programs) < 270 * 263


@slow
def test_einsum_with_grouped_heads(place):
    def grouped(q, k, v):
        k, v = (x.repeat_interleave(2, 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(
            later(q[0, :, 0], k[0, :, 0]), -INF
        )
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    q, k, v = (x.transpose(1, 2).contiguous() for x in operands(place, 200, 200, 16, heads=4))
    assert largest(*trained(place, grouped, q, k[:, :, :2], v[:, :, :2])) < 200 * 200


@slow
def test_a_learned_bias_for_each_head_or_key_needs_nothing_quadratic(place):
    def sloped(q, k, v, slopes, of_keys):
        distance = (
            torch.arange(k.shape[2], device=k.device) - torch.arange(70, device=k.device)[:, None]
        )
        return (q @ k.mT / 4 + slopes * distance.to(q.dtype) + of_keys).softmax(-1) @ v

    biases = (torch.rand(shape).div(40).to(*place[1:]) for shape in ((2, 1, 1), (90,)))
    inputs = [torch.cat([x, x.flip(2)]) for x in operands(place, 70, 90, 16)]
    programs = trained(place, sloped, *inputs, *biases, nodes=(1, 4))
    assert largest(*programs) < 70 * 90


def with_sinks(q, k, v, sinks):
    hidden = later(q, k).roll(3, 0) | (torch.arange(len(q[0, 0]), device=q.device)[:, None] == 5)
    scores = q @ k.mT / 4 + torch.where(hidden, -INF, 0.0).to(q.dtype)
    joined = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    weights = F.softmax(joined - joined.max(-1, keepdim=True).values, dim=-1, dtype=q.dtype)
    return F.dropout(weights[..., :-1], 0.0).to(v.dtype) @ v


def shifted(q, k, v, scale):
    scores = q @ k.mT * scale[0].exp() / 4
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def spelt(q, k, v, scale):
    scores = q @ k.mT * scale.view(-1, 1, 1) / 4
    powers = torch.exp(scores - scores.max(-1, keepdim=True)[0])
    return powers / powers.sum(-1, keepdim=True) @ v


@pytest.mark.parametrize(
    ("function", "nodes"),
    [(with_sinks, 2), pytest.param(shifted, 3, marks=slow), pytest.param(spelt, 3, marks=slow)],
)
def test_other_forms_of_softmax_and_learned_scales(place, function, nodes):
    inputs = *operands(place, 150, 170, 16), torch.randn(2).to(*place[1:])
    assert largest(*trained(place, function, *inputs, nodes=(1, nodes))) < 150 * 170
    fast, programs = compiled(function, place[0])
    exact = function(*(x.double() for x in inputs))
    assert_as_close([fast(*inputs)], [function(*inputs)], [exact])
    assert largest(*programs) < 150 * 170


@slow
def test_a_learned_bias_for_each_score(place):
    def biased(q, k, v, bias):
        return (q @ k.mT * 0.3 + bias).softmax(-1) @ v

    inputs = [x.expand(3, -1, -1, -1).clone() for x in operands(place, 49, 49, 32)]
    _, backward = trained(place, biased, *inputs, torch.randn(2, 49, 49).to(*place[1:]))
    assert sum(x.numel == 6 * 49 * 49 for step in backward.program.steps for x in step.writes) == 1


@pytest.mark.parametrize("hidden", [-INF, pytest.param(-1e4, marks=slow)])
def test_wholly_hidden_rows(place, hidden):
    def padded(q, k, v, mask):
        return (q @ k.mT + torch.where(mask, hidden, 0.0).to(q.dtype)).softmax(-1) @ v

    q, k, v = operands(place, 200, 200, 16)
    mask = later(q, k)
    mask[7] = True
    fast, _ = compiled(padded, place[0])
    want = results(padded, [q, k, v, mask], torch.float32 if hidden == -INF else None)
    for ours, eager in zip(results(fast, [q, k, v, mask]), want, strict=True):
        torch.testing.assert_close(ours.to(eager), eager, rtol=0.03, atol=0.03, equal_nan=True)


@pytest.mark.parametrize("where", [0, pytest.param(1, marks=slow), 2])
def test_a_nan_behind_the_mask_reaches_the_gradients_that_it_does_in_eager(place, where):
    inputs = operands(place, 211, 301, 24)
    inputs[where][0, 1, 150, 3] = torch.nan
    trained(place, capped_causal, *inputs)


@slow
def test_a_huge_score_keeps_its_gradient(place):
    q, k, v = operands(place, 40, 50, 16)
    trained(place, lambda q, k, v: (q @ k.mT * 3000).softmax(-1) @ v, q, k, v / 100)


@pytest.mark.parametrize(
    "place",
    [("cpu", "cpu", torch.bfloat16), *(x for x in PLACES if x.id in ("triton", "gpu-bf16"))],
)
def test_a_key_that_takes_nearly_all_the_weight_leaves_the_others_their_gradients(place):
    q, k, v = operands(place, 70, 90, 16)
    q[..., 0], k[..., 0], k[:, :, 0], k[:, :, 0, 0] = 1, 0, 0, 14

    def function(q, k, v):
        return (q @ k.mT).softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q) @ v

    got = results(compiled(function, place[0])[0], [q, k, v])
    for ours, exact in zip(got, results(function, [q, k, v], torch.float64), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_dropout_draws_the_same_mask_in_both_passes(place):
    def dropped(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    # With the identity for values, the result shows which weights were kept.
    q, k, _ = operands(place, 70, 48, 48)
    v = torch.eye(48).repeat(1, 2, 1, 1).to(q)
    fast, programs = compiled(dropped, place[0])
    got = results(fast, [q, k, v])
    kept = got[0] != 0
    assert 0.7 < kept.float().mean() < 0.8

    def same(q, k, v):
        return ((q @ k.mT).softmax(-1) * kept / 0.75) @ v

    assert_as_close(got, results(same, [q, k, v]), results(same, [q, k, v], torch.float64))
    assert_nodes(place, programs, (1, 2))
    assert not any(
        x.dtype.is_bool for p in programs for step in p.program.steps for x in step.writes
    )


class _Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: 2 * gradient)


@slow
def test_a_gradient_that_is_not_the_usual_one_is_kept(place):
    def doubled(q, k, v):
        return _Doubled.apply((q @ k.mT).softmax(-1)) @ v

    assert largest(*trained(place, doubled, *operands(place, 70, 90, 16), nodes=(1, 3))) < 70 * 90


@slow
def test_inside_a_checkpoint(place):
    def saved(q, k, v):
        return checkpoint(lambda *x: capped_causal(*x).sin(), q, k, v, use_reentrant=False)

    assert largest(*trained(place, saved, *operands(place, 211, 301, 24), nodes=(1, 3))) < 211 * 301


def test_weights_that_are_returned_and_a_result_that_is_changed():
    place = "reference", "cpu", torch.float32

    def both(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    trained(place, both, *operands(place, 20, 30, 8), nodes=(0, 0))
    fast, _ = compiled(capped_causal)
    inputs = operands(place, 20, 30, 8)
    changed = [results(lambda *x, f=f: f(*x).mul_(2), inputs) for f in (fast, capped_causal)]
    torch.testing.assert_close(*changed)


@slow
def test_lengths_may_change(place):
    fast, programs = compiled(capped_causal, place[0], dynamic=True)
    for queries, keys in [(200, 260), (131, 257), (9, 17)]:
        inputs = operands(place, queries, keys, 32)
        wanted = (results(capped_causal, inputs, dtype) for dtype in (None, torch.float64))
        assert_as_close(results(fast, inputs), *wanted)
    general, for_first_sizes = programs[::2], programs[1::2]
    assert_nodes(place, general, (1, 2))
    assert_nodes(place, for_first_sizes, (1, 2))


def by_hand(q, k, v, seen, bias=0):
    """What `flex_attention` means, which has no gradient on the CPU."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) @ k.to(wide).mT / q.shape[-1] ** 0.5 + bias).masked_fill(~seen, -INF)
    return torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ v, scores


@pytest.fixture
def flex(monkeypatch):
    """Torch refuses CPU tensors that need gradients before any backend sees them."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    return flex_attention


@slow
def test_packed_documents_with_grouped_heads(place, flex):
    document = (torch.arange(384, device=place[1]) // 150).masked_fill_(
        torch.arange(384, device=place[1]) > 370, -1
    )

    def same(batch, head, query, key):
        return (query >= key) & (document[query] == document[key]) & (document[query] >= 0)

    mask = create_block_mask(same, None, None, 384, 384, device=place[1])
    at = torch.arange(384, device=place[1])
    q, k, v = operands(place, 384, 384, 16, heads=4)
    programs = trained(
        place,
        lambda q, k, v: flex(q, k, v, block_mask=mask, enable_gqa=True),
        *(q, k[:, :2], v[:, :2]),
        reference=lambda q, k, v: by_hand(q, k, v, same(0, 0, at[:, None], at))[0],
    )
    assert largest(*programs) < 384 * 384 and skips(*programs)


@slow
def test_a_block_masks_own_tables_its_log_sum_exp_and_a_captured_bias(place, flex):
    counts = torch.tensor([[[1, 2, 1]]], dtype=torch.int32, device=place[1])
    indices = torch.tensor(
        [[[[2, 0, 1], [0, 2, 1], [1, 0, 2]]]], dtype=torch.int32, device=place[1]
    )
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=128, seq_lengths=(300, 330))
    seen = (
        mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :330]
    )

    def function(q, k, v, bias):
        return flex(q, k, v, lambda s, b, h, i, j: s + bias[j], mask, return_lse=True)

    def reference(q, k, v, bias):
        mixed, scores = by_hand(q, k, v, seen, bias)
        return mixed, scores.logsumexp(-1)

    inputs = *operands(place, 300, 330, 16), torch.randn(330, device=place[1])
    programs = trained(place, function, *inputs, reference=reference, nodes=(1, 3))
    assert largest(*programs) < 300 * 330 and skips(*programs)
