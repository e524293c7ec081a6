"""What the nodes can say. Each kernel of the suite's `nodes.ir` is held to plain PyTorch here."""

import pytest
import support
import torch
import torch.nn.functional as F
from polyfuse_conformance.ir.written import kernels_in

from polyfuse.core.errors import InvalidIR, TargetError
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.verifier import verify
from polyfuse.core.target.interface import Capabilities

TEXTS = {name: test.text for name, _, test in kernels_in("nodes.ir")}


@pytest.fixture(params=["reference", "example"])
def run(request):
    """The results of a kernel, which must be one node that reads its operands where they are."""

    def run(name, *inputs):
        program = parse(TEXTS[name])
        (kernel,) = program.steps
        ((node,),) = [nest.stages for nest in kernel.nests]
        assert node in kernel.nodes and set(kernel.reads) == set(program.inputs)
        assert to_text(parse(to_text(program))) == to_text(program)
        results = support.run_ir(program, request.param, *inputs)
        return results[0] if len(results) == 1 else tuple(results)

    return run


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_matmul_that_unpacks_int4(run):
    x, scale = torch.randn(3, 128), torch.rand(24, 4)
    packed, zero = torch.randint(256, (24, 64)).byte(), torch.randint(16, (24, 4)).byte()
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(24, 4, 32).float()
    weight = ((nibbles - zero[..., None]) * scale[..., None]).view(24, 128)
    close(run("int4_matmul", x, packed, scale, zero), x @ weight.T + 0.5)


def test_gate_and_up_with_swiglu(run):
    x, gate, up = torch.randn(5, 33), torch.randn(21, 33), torch.randn(21, 33)
    close(run("gate_and_up", x, gate, up), F.silu(x @ gate.T) * (x @ up.T))


def test_a_grouped_matmul_with_ragged_groups(run):
    x, w, ends = torch.randn(40, 20), torch.randn(4, 20, 9), [0, 5, 5, 6, 37]
    parts = [x[first:limit] @ each for first, limit, each in zip(ends, ends[1:], w, strict=False)]
    want = torch.cat([*parts, torch.zeros(3, 9)]) + 0.5
    close(run("ragged_groups", x, w, torch.tensor(ends).int()), want)


def test_the_two_gradients_of_a_convolution(run):
    x, w, grad = torch.randn(2, 9, 7, 3), torch.randn(12, 3, 3, 3), torch.randn(2, 5, 7, 12)

    def convolve(x, w):
        return F.conv2d(x.movedim(3, 1), w.movedim(3, 1), None, (2, 1), 1).movedim(1, 3)

    of_x, of_w = torch.func.vjp(convolve, x, w)[1](grad)
    close(run("convolution_input_gradient", grad, w), of_x + 0.5)
    close(run("convolution_weight_gradient", grad, x), of_w + 0.5)


def test_paged_attention_for_one_query(run):
    q, (k, v) = torch.randn(2, 2, 3, 16), torch.randn(2, 9, 16, 2, 16)
    pages, filled = torch.tensor([[7, 2, 5], [0, 3, 8]]).int(), torch.tensor([37, 5]).int()
    k[8] = v[3] = torch.nan  # What has not been filled.
    want = [
        F.scaled_dot_product_attention(
            query, *(cache[own].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
        )
        for query, own, length in zip(q, pages, filled, strict=True)
    ]
    close(run("paged_attention", q, k, v, pages, filled), torch.stack(want))


def test_the_gradients_of_attention_from_its_log_sum_exp(run):
    (q, grad), (k, v) = torch.randn(2, 13, 16), torch.randn(2, 19, 16)

    def scores(q, k):
        return (q @ k.T / 4).masked_fill(torch.ones(13, 19).triu(1).bool(), -torch.inf)

    out, backward = torch.func.vjp(lambda q, k, v: scores(q, k).softmax(-1) @ v, q, k, v)
    given = q, k, v, grad, scores(q, k).logsumexp(-1), (out * grad).sum(-1)
    of_q = run("attention_query_gradient", *given)
    close((of_q, *run("attention_key_and_value_gradients", *given)), backward(grad))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for k < 8:|  t = dot(a[i, k], a[i, k])", "dot belongs in a contraction"),
        ("contract k < 8:|  t = reduce add(a[i, k])", "does nothing else"),
        ("contract k < 8:|  y[i] any= a[i, k]|  t = dot(a[i, k], a[i, k])", "does nothing else"),
        ("contract k < 8:|  t = dot(a[i, k], h[k])", "two numbers of one type"),
        ("contract k < 8:|  t = dot(h[k], h[k]) in f16", "cannot be summed in f16"),
        ("contract k < 8:|  t, u = attend(a[i, k], a[i, k])", "does nothing else"),
        ("attention k < 8, j < 2:|  t, u = attend(a[i, k], a[i, k])", "has one axis"),
        (
            "attention k < 8:|  contract d < 4:|    s = dot(y[i], a[d, k])|  t, u = attend(s, s)",
            "cannot write what an inner contraction reads",
        ),
    ],
)
def test_a_malformed_node_is_refused(body, message):
    lines = ["parallel i < 4:", *(f"  {line}" for line in body.split("|")), "  y[i] = t"]
    text = "\n  ".join(["kernel k(a: f32[4, 8], h: f16[8], y: f32[4]):", *lines])
    with pytest.raises(InvalidIR, match=message):
        verify(parse(text))


def test_an_operand_that_is_out_of_range_is_checked():
    text = """kernel k(a: f32[4, 8], b: f32[n]) -> (y: f32[4]):
      parallel i < 4:
        contract k < 8:
          total = dot(a[i, k], b[k])
        y[i] = total"""
    assert support.run_ir(text, "cpu", torch.ones(4, 8), torch.ones(9))[0].tolist() == [8] * 4
    with pytest.raises(IndexError, match="out of range"):
        support.run_ir(text, "cpu", torch.ones(4, 8), torch.ones(7))


@pytest.mark.parametrize("field", ["products", "attention", "channels_last"])
def test_a_plugin_that_routes_by_a_capability_is_told_which(field):
    with pytest.raises(TargetError, match=f"Capabilities.{field}, which SDK 2 replaces"):
        Capabilities(**{field: True})


def test_a_plugin_that_imports_the_old_matcher_is_told_of_the_new_one():
    with pytest.raises(TargetError, match="BlockAttention"):
        from polyfuse.sdk import as_attention  # noqa: F401


def test_shared_operands_do_not_blow_up_a_repr():
    lines = ["parallel:", "  v = x[0]", *["  v = v * v"] * 40, "  y[0] = v"]
    assert len(repr(parse("\n  ".join(["kernel k(x: f32[1], y: f32[1]):", *lines])))) < 9999
