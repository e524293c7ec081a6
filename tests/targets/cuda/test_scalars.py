import math

import pytest
import torch

from polyfuse.sdk import OPERATIONS, DType

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, -1e-30, 3e38, math.inf, -math.inf, math.nan]
EXACT = ("add", "sub", "mul", "div", "rem", "neg", "abs", "floor", "ceil", "trunc", "round", "sqrt")


def pairs(values, dtype):
    values = torch.tensor(values, dtype=dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def kernel(dtype, length, expressions):
    """One output for each (type, expression of a and b)."""
    outputs = ", ".join(f"y{at}: {kind}[{length}]" for at, (kind, _) in enumerate(expressions))
    lines = "".join(f"    y{at}[i] = {text}\n" for at, (_, text) in enumerate(expressions))
    return (
        f"kernel k(x: {dtype}[{length}], z: {dtype}[{length}]) -> ({outputs}):\n"
        f"  parallel i < {length}:\n    a = x[i]\n    b = z[i]\n{lines}"
    )


def call(op):
    return f"{op}({', '.join(('a', 'b', 'a')[: OPERATIONS[op].arity])})"


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_exact_float_operations_keep_every_bit(agrees, device, dtype):
    a, b = pairs(SPECIAL, dtype.torch)
    expressions = [(dtype, call(op)) for op in EXACT]
    expressions += [("bool", call(op)) for op in ("eq", "ne", "lt", "le")] + [("bool", "bool(a)")]
    extra = ["a * b + a", "a + 0.0", "a * -0.0", "a + 0.1", "a * 1e-40", "min(a, b) + 0.0"]
    expressions += [
        (dtype, text) for text in (*extra, "max(a, b) + 0.0", "select(a < 0.1, b, 0.3)")
    ]
    agrees(kernel(dtype, len(a), expressions), device, (a, b))


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_library_functions_are_accurate(agrees, slow_device, dtype):
    a, b = pairs([x for x in SPECIAL if x != 3e38], dtype.torch)
    names = "exp log sin cos rsqrt expm1 log1p tanh erf erfc atan2 pow fma".split()
    text = kernel(dtype, len(a), [(dtype, call(op)) for op in names])
    agrees(text, slow_device, (a, b), tolerance=1e-6 if dtype is DType.F32 else 1e-14)


def integer_operations(agrees, device, dtype):
    numbers = [0, 1, 2, 7, dtype.bits - 1, dtype.bits, 100, -1, -7, dtype.lowest, dtype.highest]
    signed = {DType.U16: DType.I16, DType.U32: DType.I32, DType.U64: DType.I64}.get(dtype, dtype)
    a, b = (x.view(dtype.torch) for x in pairs([signed.convert(n) for n in numbers], signed.torch))
    names = [op for op, about in OPERATIONS.items() if dtype in about.accepts]
    comparisons = ("eq", "ne", "lt", "le")
    skipped = ("select", "cast", "bitcast")
    expressions = [
        ("bool" if op in comparisons else dtype, call(op)) for op in names if op not in skipped
    ]
    expressions += [(dtype, text) for text in ("a / 7", "a % 7", "a >> 3", "a << 3", "a + 100")]
    expressions += [
        (to, f"{to}(a)") for to in ("f32", "f64", "i64", "u8", "bool") if to != dtype.text
    ]
    agrees(kernel(dtype, len(a), expressions), device, (a, b))


@pytest.mark.parametrize("dtype", [DType.I32, DType.U8])
def test_integer_operations_wrap_and_never_trap(agrees, device, dtype):
    integer_operations(agrees, device, dtype)


@pytest.mark.parametrize("dtype", ["I8", "I16", "I64", "U16", "U32", "U64"])
def test_the_other_integer_types(agrees, slow_device, dtype):
    integer_operations(agrees, slow_device, DType[dtype])


def test_halves_round_to_nearest_even(agrees, device):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, 65520.0, 1e-39, 6e-8]
    a = torch.cat([torch.tensor(SPECIAL + ties), torch.randn(2028)])
    expressions = [(half, f"{half}(a)") for half in ("f16", "bf16")]
    expressions += [("f32", f"f32({half}(a + b))") for half in ("f16", "bf16")]
    expressions += [(half, f"select(a < 0.0, {half}(b), {half}(-0.0))") for half in ("f16", "bf16")]
    agrees(kernel("f32", len(a), expressions), device, (a, a.flip(0)))


def test_bf16_keeps_each_rounding_through_selects_and_stages(agrees, device):
    text = """
kernel k(x: f32[4, 512], h: bf16[4, 512]) -> (y: f32[4, 512], z: bf16[4, 512], top: f32[4]):
  local kept: bf16[512]
  parallel i < 4:
    for j < 512:
      chosen = select(x[i, j] < 0.0, bf16(x[i, j]), select(j < 9, bf16(0.3), h[i, j]))
      kept[j] = chosen
      best = reduce max(f32(bf16(max(-f32(h[i, j]), 0.3))))
    top[i] = best
    for j < 512:
      y[i, j] = f32(kept[j]) + f32(bf16(-f32(kept[j]) * best))
      z[i, j] = select(j < 100, kept[j], h[i, j])
"""
    agrees(text, device, (torch.randn(4, 512), torch.randn(4, 512).bfloat16()))


def test_one_plus_erf_is_accurate_on_its_shorter_path(agrees, device):
    x = torch.cat([torch.linspace(-7, 7, 20000), torch.tensor(SPECIAL)])
    text = kernel("f32", len(x), [("f32", "erf(a) + 1.0")])
    program = agrees(text, device, (x, x), tolerance=1.5e-7)
    assert "erf_beside_one" in program.kernels[0].sources[0].text
    assert program([torch.full_like(x, -9, device=device)] * 2)[0].unique().tolist() == [0]


def test_division_of_wide_tiles_is_correctly_rounded(agrees, gpu):
    count = 1 << 24
    text = kernel("f32", count, [("f32", "a / b"), ("f32", "a / 3.0"), ("f32", "1.0 / b")])
    anything = torch.randint(-(2**31), 2**31, (2, count), dtype=torch.int32).view(torch.float32)
    ordinary = torch.randn(2, count)
    special = pairs(SPECIAL, torch.float32)
    for row, values in zip(ordinary, special, strict=True):
        row[: 8 * len(values) : 8] = values
    program = agrees(text, gpu, tuple(anything), tuple(ordinary))
    assert "gpu.divide" in program.kernels[0].sources[0].text


def test_a_quotient_that_is_only_rounded_to_bf16_is_still_the_exact_ones(agrees, gpu):
    count = 1 << 24
    text = kernel("f32", count, [("bf16", "bf16(a / b)")])
    anything = torch.randint(-(2**31), 2**31, (2, count), dtype=torch.int32).view(torch.float32)
    ties = torch.randn(count).view(torch.int32) & -(1 << 16) | 1 << 15
    divisors = torch.randn(count)
    near = (ties + torch.randint(-9, 10, (count,), dtype=torch.int32)).view(torch.float32)
    # The others of each four are ordinary, or else they would all take the slow path.
    numerators = torch.where(torch.arange(count) % 8 == 0, near, torch.randn(count)) * divisors
    special = pairs(SPECIAL, torch.float32)
    for row, values in zip((numerators, divisors), special, strict=True):
        row[: 8 * len(values) : 8] = values
    program = agrees(text, gpu, tuple(anything), (numerators, divisors))
    assert "gpu.divide_for_bf16" in program.kernels[0].sources[0].text


def test_host_numbers_and_wide_index_values_arrive_whole(agrees, device):
    text = """
kernel k(x: f32[70], $s, $t) -> (y: f32[70], z: f64[70], w: i64[70]):
  parallel i < 70:
    y[i] = x[i] * f32($s)
    z[i] = f64(x[i]) * f64($s)
    w[i] = index(i * 86400000 + (i - 9) // 4 + (i - 9) % 4, i64) + i64($t)
"""
    agrees(text, device, (torch.randn(70), 0.1, 2**40 + 1), (torch.randn(70), 1e300, -3))


def test_a_comparison_of_scalars_joins_one_of_tiles(agrees, device):
    text = """
kernel k(x: f32[5], z: f32[1]) -> (y: bool[5]):
  parallel i < 5:
    y[i] = (z[0] < 0.5) | (x[i] < z[0])
"""
    agrees(text, device, *((torch.arange(5.0), torch.tensor([z])) for z in (0.0, 2.0)))
