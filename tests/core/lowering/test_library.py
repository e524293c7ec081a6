"""What is left to the device's libraries, and what is not."""

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.ir.program import Call, CallKind


def library_calls(program):
    steps = program.program.steps
    return [s.op for s in steps if isinstance(s, Call) and s.kind is CallKind.LIBRARY]


def test_transposed_and_sliced_matrices_are_multiplied_without_a_copy():
    def program(a, b, bias):
        return torch.addmm(bias, a.t(), b[:, :5], beta=2, alpha=3), a[None].mT @ b[None]

    (compiled,) = support.check(program, torch.randn(6, 4), torch.randn(6, 7), torch.randn(5))
    assert len(library_calls(compiled)) == 2
    assert not support.kernels_of(compiled)


def test_matmuls_that_are_bound_by_memory_are_loops():
    def program(a, v, nan):
        outer = a[:, :1] @ a[:1], torch.addmm(nan, a[:, :1], a[:1], beta=0), a.addr(v, v)
        return outer, a[:, :0] @ a[:0], a @ v, v @ v, v.addmv(a, v, alpha=2)

    (compiled,) = support.check(
        program, torch.randn(12, 12), torch.randn(12), torch.tensor(torch.nan)
    )
    assert not library_calls(compiled)


@pytest.mark.parametrize("shapes", [((1, 8), (8, 8)), ((4, 1), (1, 8)), ((4, 8), (8,))])
def test_a_thin_matmul_of_mixed_types_is_an_error_as_in_eager(shapes):
    fast, _ = support.compiled(lambda a, b: a @ b, "cpu")
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        fast(torch.randn(shapes[0]), torch.randn(shapes[1]).half())


def test_an_alpha_of_zero_leaves_the_factors_unread():
    def program(a, v):
        return v.addmm(a[:1], a, alpha=0), v.addmm(a, a, alpha=0), v.addmv(a, v, alpha=0)

    support.check(program, torch.full((128, 128), torch.nan), torch.randn(128), target="cpu")


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_convolutions_and_their_gradients(dynamic):
    def program(x, weight, bias):
        transposed = F.conv_transpose2d(x, weight, bias, stride=2, output_padding=1, groups=2)
        grouped = F.conv2d(x, weight, bias, padding=1, groups=2)
        return transposed, grouped, F.conv1d(x[:, :2, 0], weight[:, :, 0], stride=2)

    shapes = (2, 4, 6, 7), (4, 2, 3, 3), (4,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    support.check(program, *inputs, dynamic=dynamic, grad=True)


def test_weight_norm_and_its_gradient():
    def program(v, rows, columns):
        return torch._weight_norm(v, rows, 0), torch._weight_norm(v, columns, 2)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(4, 3, 5), (4, 1, 1), (1, 1, 5)]]
    support.check(program, *inputs, grad=True)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_transformer_layers_compile(norm_first):
    layer = torch.nn.TransformerEncoderLayer(
        8,
        2,
        16,
        activation="gelu" if norm_first else "relu",
        batch_first=True,
        norm_first=norm_first,
    ).eval()

    # Dynamo then gives every backend a graph whose results are transposed views.
    traces_slow_path = torch.__version__ < "2.13"

    def program(x, padding, causal):
        masked = layer(x, src_key_padding_mask=padding), layer(x, causal), layer(x, causal, padding)
        alone = layer.self_attn(x, x, x, need_weights=False)[0]
        padded, weights = layer.self_attn(x, x, x, key_padding_mask=padding)
        if traces_slow_path:
            alone, padded = alone.contiguous(), padded.contiguous()
        return layer(x), masked, alone, padded, weights

    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    with torch.no_grad():
        support.check(program, torch.randn(3, 5, 8), padding, torch.ones(5, 5).triu(1).bool())


def test_attention_stays_whole():
    def program(q, k, v):
        return F.scaled_dot_product_attention(*[(t * 2).transpose(1, 2) for t in (q, k, v)])

    inputs = [torch.randn(2, 5, 3, 8, requires_grad=True) for _ in range(3)]
    for compiled in support.check(program, *inputs, grad=True):
        (call,) = library_calls(compiled)
        assert "attention" in call
