"""Pointwise operators give eager's very bits, on every dtype and at the edges of each."""

import math

import pytest
import support
import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def edges(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        sizes = [0.0, 0.2, 0.5, 1.0, 1.5, 2.5, 7.0, 100.25, math.inf]
        return torch.tensor([*sizes, *[-n for n in sizes], math.nan], dtype=dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 3, 7, 64, -1, -2, -7, limits.max, limits.min + 1]).to(dtype)


def pairs(dtype):
    return [x.contiguous() for x in torch.meshgrid(edges(dtype), edges(dtype), indexing="ij")]


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_sums_products_and_comparisons(dtype):
    def program(a, b):
        compared = a < b, a <= b, a > b, a >= b, a == b, a != b, a > 0.2, a == 1
        logic = a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()
        kinds = a.isnan(), a.isinf(), a.isfinite(), a.isposinf(), a.isneginf(), a.signbit()
        return (
            a + b,
            a * b,
            a / b,
            a + True,
            a * 3,
            torch.where(a < b, a, b),
            compared,
            logic,
            kinds,
        )

    support.check(program, *pairs(dtype), exact=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_floor_and_shift_as_in_eager(dtype):
    def program(a, b):
        divisor = torch.where(b == 0, 5, b)
        truncated = a.div(divisor, rounding_mode="trunc"), a.fmod(divisor)
        floored = a // divisor, a % divisor, a // 4, a % 8, a // 3
        bits = a & b, a | b, a ^ b, ~a, a << b, a >> b
        others = a - b, -a, a.abs(), a.sign(), a**3, a**b, a.add(b, alpha=3), a.clamp(2, 9)
        return truncated, floored, bits, others, a.maximum(b), a.minimum(b)

    support.check(program, *pairs(dtype), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_floats_keep_nan_infinity_and_signed_zero(dtype):
    def program(a, b):
        rounded = a.floor(), a.ceil(), a.trunc(), a.round(), a.round(decimals=1)
        divided = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / 3, 1 / a
        signs = -a, a.abs(), a.sign(), a.copysign(b.nan_to_num()), a.relu(), a.clamp(-0.0, 1.0)
        return rounded, divided, signs, a - b, 1 - a, a.nan_to_num(), a.nextafter(b)

    support.check(program, *pairs(dtype), exact=True)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="eager has no fused multiply-add"
)
def test_optimizer_arithmetic_rounds_where_eager_does():
    def program(x, a, b):
        mixed = x.lerp(a, 0.1), x.lerp(a, 0.9), x.lerp(a, b)
        return mixed, x.add(a, alpha=0.3), x.addcmul(a, b, value=0.3), x.addcdiv(a, b, value=0.3)

    support.check(program, *torch.randn(3, 256).unbind(), exact=True)


def test_updates_that_dynamo_rewrites_to_a_fused_multiply_add_compile():
    def program(x, a, b, rate):
        return x.addcmul_(a, b, value=0.3).addcdiv_(a, b, value=-0.1).addcmul_(a, b, value=rate)

    support.check(program, torch.randn(9), torch.randn(9), torch.rand(9) + 1, torch.tensor(0.5))


def test_numbers_and_0d_tensors_promote_only_to_a_higher_kind():
    def program(half, byte, wide):
        compared = half > wide, half == 0.1, byte < wide, byte > 2.5
        return compared, half * wide, half * 0.1, byte + wide, byte * half, byte / 2, byte + 200

    half, byte = torch.tensor([0.1, 3.0, 1e4]).half(), torch.tensor([0, 3, 250], dtype=torch.uint8)
    support.check(program, half, byte, torch.tensor(0.1, dtype=torch.float64), exact=True)


def test_each_half_precision_operator_rounds_its_result():
    def program(a, b):
        return (a + b) * b - a, (a * 0.3).float(), (a / b).double().bfloat16()

    support.check(program, torch.randn(64).bfloat16(), torch.randn(64).bfloat16(), exact=True)


def test_foreach_operators_match_their_single_forms():
    def program(xs, ys, factor):
        return (
            torch._foreach_add(xs, ys, alpha=2),
            torch._foreach_mul(xs, [2.0, 3.0, 4.0]),
            torch._foreach_mul(xs, factor),
            torch._foreach_addcdiv(xs, xs, ys, 0.5),
            torch._foreach_lerp(xs, ys, 0.25),
            torch._foreach_pow(2.0, xs),
            torch._foreach_sqrt(ys),
            torch._foreach_maximum(xs, ys),
            torch._foreach_norm(xs),
            torch._foreach_copy_(xs, ys),
            torch._foreach_zero_(ys),
        )

    shapes = (3, 5), (), (17,)
    xs, ys = [torch.randn(s) for s in shapes], [torch.rand(s) + 1 for s in shapes]
    support.check(program, xs, ys, torch.tensor(1.5))
