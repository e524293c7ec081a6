"""Small programs on which Polyfuse has differed from eager PyTorch, for replay.py.
Each builder takes a device and returns the program and the input tuples to call it with.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

CASES: dict[str, tuple[Callable, dict]] = {}
NAN = float("nan")


def case(grad=False, dynamic=False, exact=False, raises=False):
    """Register a builder under its own name."""

    def register(fn):
        CASES[fn.__name__] = (
            fn,
            {"grad": grad, "dynamic": dynamic, "exact": exact, "raises": raises},
        )
        return fn

    return register


def whole(device, *shape):
    """Small whole numbers as floats, whose products add up exactly in any order."""
    return torch.randint(-3, 4, shape, device=device).float()


def heads(device, *shapes):
    return [torch.randn(shape, device=device) / 2 for shape in shapes]


@case()
def flex_offset_from_growing_cache(device):
    """A flex score function that computes with a length fails to compile once that changes."""

    def program(q, k, v):
        cached = k.size(2) - q.size(2)
        return flex_attention(
            q, k, v, lambda score, b, h, i, j: score.where(j <= i + cached, -1e30)
        )

    return program, [
        tuple(heads(device, (1, 2, 16, 16), (1, 2, n, 16), (1, 2, n, 16))) for n in (32, 48, 64)
    ]


@case()
def flex_positions_beyond_32_bits(device):
    """Arithmetic on flex positions wraps at 32 bits, where eager's has 64."""

    def program(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - (j - i) ** 2 * 1e-9)

    return program, [tuple(heads(device, (1, 1, 16, 16), (1, 1, 50000, 16), (1, 1, 50000, 16)))]


@case(exact=True)
def wider_view_of_offset_slice(device):
    """A bit cast to a wider type starts at the wrong byte when the input is itself a slice."""

    def program(record):
        return record[4:].view(torch.int64) + 1

    packet = torch.arange(72, device=device).to(torch.uint8)
    return program, [(packet[4:],)]


@case(exact=True)
def rounded_quotient_keeps_layout(device):
    """Operands of two layouts give a result in the second one's, where eager takes the first's."""

    def program(a, b):
        return a // b, torch.div(a, b, rounding_mode="floor")

    return program, [(whole(device, 7, 5).t(), whole(device, 5, 7).abs() + 1)]


@case(exact=True)
def foreach_rounds_like_single_operator(device):
    """A foreach operator on bfloat16 rounds its number, or its square, otherwise than eager."""

    def program(x):
        return *torch._foreach_add([x], 0.3), *torch._foreach_pow([x], 3)

    return program, [((torch.randn(200, device=device) * 3).bfloat16(),)]


@case(exact=True)
def foreach_updates_in_order(device):
    """An in-place foreach operator reads an earlier member of its list from before its update."""

    def program(a, b):
        torch._foreach_add_([a, b], [b, a])
        return b * 2

    return program, [(whole(device, 30), whole(device, 30))]


@case(exact=True)
def fill_through_expanded_view(device):
    """Filling an expanded view of an input adds up the change once for each repeat."""

    def program(row):
        row.expand(4, -1).fill_(1.5)
        return row + 1

    return program, [(whole(device, 13),)]


@case()
def attention_over_huge_values(device):
    """Fused attention sums before it normalises, and overflows where the mean is finite."""

    def program(q, k, v):
        return (q @ k.mT / 100).softmax(-1) @ v

    return program, [
        (*heads(device, (2, 64, 32), (2, 200, 32)), torch.full((2, 200, 32), 1e37, device=device))
    ]


@case()
def causal_attention_hides_late_nan(device):
    """A NaN in a late value reaches early queries that eager's causal kernel keeps it from."""

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, :256]

    q, k, v = heads(device, *[(1, 1, 700, 16)] * 3)
    v[0, 0, 650, 3] = NAN
    return program, [(q, k, v)]


@case()
def bias_cancels_half_convolution(device):
    """A bfloat16 convolution is rounded before its bias is added, losing what that leaves."""

    def program(image, taps, offset):
        return F.conv2d(image, taps, offset)

    image = (1 + torch.rand(2, 4, 12, 12, device=device) / 16).bfloat16()
    taps = torch.ones(8, 4, 3, 3, device=device, dtype=torch.bfloat16)
    return program, [(image, taps, torch.full((8,), -37.0, device=device, dtype=torch.bfloat16))]


@case(dynamic=True, exact=True)
def broadcast_derived_size_one(device):
    """A symbolic quotient that happens to equal one is not recognised as broadcastable."""

    def program(points, origin):
        return points.reshape(-1, 3) - origin.reshape(-1, 3)

    sizes = [(15, 3), (21, 3), (12, 12)]
    return program, [
        (torch.randn(a, device=device), torch.randn(b, device=device)) for a, b in sizes
    ]
