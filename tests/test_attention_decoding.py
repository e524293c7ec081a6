"""Attention for a few queries: the filled part of a cache is read in place, by several tasks."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import PLACES, WARNINGS, attentions, largest
from support import check, compiled

import polyfuse

pytestmark = WARNINGS


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


def normal(place, *shape):
    return torch.randn(shape).to(*place[1:])


def attended(q, k, v, lengths):
    seen = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def lengths_of(place, *lengths):
    return torch.tensor(lengths, device=place[1])


def test_only_the_filled_part_is_read_and_the_keys_are_split(place):
    q, k, v = normal(place, 2, 4, 1, 32), *(normal(place, 2, 1, 1100, 32) for _ in range(2))
    lengths = lengths_of(place, 1100, 70)
    want = attended(q, k, v, lengths)
    fast, programs = compiled(attended, place[0])
    if place[0] != "reference":
        k[1, :, 128:] = v[1, :, 128:] = torch.nan
    torch.testing.assert_close(fast(q, k, v, lengths), want, rtol=0.02, atol=0.01)
    (attention,) = attentions(*programs)
    assert attention.queries == 4
    launches = [x.kernel.name for step in programs[0].kernels for x in step.built.schedule]
    assert place[0] == "reference" or launches[-1].endswith("_final")


def paged(q, keys, values, pages, lengths):
    k, v = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    return attended(q, k, v, lengths)


def test_a_paged_cache_is_read_in_place(place):
    caches = (normal(place, 50, 16, 2, 32) for _ in range(2))
    pages = torch.randperm(50)[:40].view(2, 20).to(place[1])
    inputs = normal(place, 2, 6, 1, 32), *caches, pages, lengths_of(place, 301, 17)
    (program,) = check(paged, *inputs, target=place[0])
    assert len(attentions(program)) == 1 and largest(program) < 320 * 32
    pages[1, 19] = 50
    with pytest.raises(IndexError, match="index 50"):
        compiled(paged, place[0])[0](*inputs)
        polyfuse.synchronize()


@pytest.mark.parametrize(
    "stored", [torch.int8, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.slow)]
)
def test_a_quantised_cache_is_read_in_place(place, stored):
    def step(q, k, v, scales, lengths):
        return attended(q, k.to(q.dtype) * scales[0], v.to(q.dtype) * scales[1], lengths)

    caches = (normal(place, 2, 2, 333, 48).mul(20).to(stored) for _ in range(2))
    scales = normal(place, 2, 2, 2, 333, 1).abs() / 30
    inputs = normal(place, 2, 4, 1, 48), *caches, scales, lengths_of(place, 333, 200)
    (program,) = check(step, *inputs, target=place[0])
    assert len(attentions(program)) == 1 and largest(program) < 333 * 48


def test_heads_whose_keys_are_repeated_share_their_loads(place):
    def step(q, keys, values, k, v, position):
        caches = keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in caches)
        return attended(q, k, v, position + 1)

    shapes = (1, 6, 1, 32), *[(1, 2, 300, 32)] * 2, *[(1, 2, 1, 32)] * 2
    (program,) = check(
        step, *(normal(place, *x) for x in shapes), lengths_of(place, 140), target=place[0]
    )
    (attention,) = attentions(program)
    assert attention.queries == 3 and largest(program) < 300 * 32


@pytest.mark.slow
def test_a_cache_that_grows_and_several_queries(place):
    def step(q, k, v):
        at = torch.arange(k.shape[2], device=k.device)
        return F.scaled_dot_product_attention(q, k, v, at <= at[-3:, None], enable_gqa=True)

    fast, programs = compiled(step, place[0], dynamic=None)
    for keys in 260, 300, 9, 1500:
        inputs = normal(place, 1, 4, 3, 32), *(normal(place, 1, 2, keys, 32) for _ in range(2))
        torch.testing.assert_close(fast(*inputs), step(*inputs), rtol=0.02, atol=0.02)
    assert [len(attentions(program)) for program in programs] == [1, 1]
