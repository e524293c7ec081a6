"""The scalar operations, on whole tensors.

torch has few operators for u16, u32, u64 and the 8-bit floats, so their bits are carried in the
signed integer of the same width. Nothing here is shared with the expansions that targets use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.scalar import Op

SIGNED_CARRIER = {DType.U16: DType.I16, DType.U32: DType.I32, DType.U64: DType.I64}
_SAME_IN_TORCH = (
    *("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "floor", "ceil", "trunc", "round"),
    *("exp", "log", "sin", "cos", "rsqrt", "expm1", "log1p", "tanh", "erf", "erfc", "atan2", "pow"),
)


def carrier(dtype: DType, wide: bool = False) -> torch.dtype:
    """The torch dtype that holds values of `dtype`."""
    if dtype.is_float8:
        return torch.int8
    return torch.float64 if wide and dtype is DType.F32 else SIGNED_CARRIER.get(dtype, dtype).torch


def constant(number: Number, dtype: DType, wide: bool, device: torch.device) -> Tensor:
    if dtype.is_float8:
        return _cast(
            torch.tensor(float(number), dtype=torch.float32, device=device), DType.F32, dtype, wide
        )
    held = SIGNED_CARRIER.get(dtype, dtype).convert(number)
    return torch.tensor(held, dtype=carrier(dtype, wide), device=device)


def evaluate(op: Op, args: Sequence[Tensor], wide: bool) -> Tensor:
    """The result of `op` on operands that broadcast against each other."""
    source = op.args[-1].dtype
    if op.op == "cast":
        return _cast(args[0], source, op.dtype, wide)
    if op.op == "bitcast":
        bits = args[0].to(carrier(source)).view(carrier(op.dtype))
        return bits.to(carrier(op.dtype, wide))
    if source in SIGNED_CARRIER and op.op in _ON_UNSIGNED:
        return _ON_UNSIGNED[op.op](*args)
    return _OPERATIONS[op.op](*args)


def _cast(x: Tensor, source: DType, result: DType, wide: bool) -> Tensor:
    held = carrier(result, wide)
    if source.is_float8:
        return x.view(source.torch).to(held)
    if result.is_float8:  # Whether torch itself saturates depends on its version.
        return x.clamp(result.lowest, result.highest).to(result.torch).view(held)
    if result.is_bool:
        return x != 0
    if source is DType.U64 and result.is_float:
        # The lost bit is kept as a sticky one, so that halving does not change the rounding.
        halved = (_logical_shift(x, torch.ones_like(x)) | (x & 1)).to(held)
        return torch.where(x < 0, halved * 2, x.to(held))
    if source in SIGNED_CARRIER:
        return _zero_extended(x).to(held)
    if source.is_float and result is DType.U64:
        return torch.where(x < 2.0**63, x, x - 2.0**64).to(held)
    if source.is_float and result.is_integer:
        return x.to(torch.int64).to(held)
    return x.to(result.torch).to(held) if source.is_float else x.to(held)


def _bits(x: Tensor) -> int:
    return 8 * x.element_size()


def _zero_extended(x: Tensor) -> Tensor:
    return x if _bits(x) == 64 else x.to(torch.int64) & ((1 << _bits(x)) - 1)


def _flipped(x: Tensor) -> Tensor:
    """Unsigned bits as signed numbers in the same order, and back."""
    return x ^ torch.iinfo(x.dtype).min


def _shifts_within(count: Tensor) -> Tensor:
    return (count >= 0) & (count < _bits(count))


def _shift_left(x: Tensor, count: Tensor) -> Tensor:
    return torch.where(_shifts_within(count), x << count.clamp(0, _bits(x) - 1), 0)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    within = _shifts_within(count)
    shifted = x >> torch.where(within, count, _bits(x) - 1)
    return shifted if x.dtype.is_signed else torch.where(within, shifted, 0)


def _logical_shift(x: Tensor, count: Tensor) -> Tensor:
    kept = ~_shift_left(torch.full_like(count, -1), _bits(x) - count)
    return torch.where(_shifts_within(count), _shift_right(x, count) & kept, 0)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    negates = (b == -1) & b.dtype.is_signed
    quotient = torch.div(a, torch.where((b == 0) | negates, 1, b), rounding_mode="trunc")
    return torch.where(b == 0, 0, torch.where(negates, -a, quotient))


def _divide_unsigned(a: Tensor, b: Tensor) -> Tensor:
    # Half of the dividend is never negative, and doubling its quotient is at most one short.
    estimate = torch.where(b < 0, 0, _divide(_logical_shift(a, torch.ones_like(a)), b) * 2)
    short = _flipped(a - estimate * b) >= _flipped(b)
    return torch.where(b == 0, 0, estimate + short)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return torch.where(b == 0, 0, a - _divide(a, b) * b)
    # torch's vectorised fmod gives up when the quotient is near the largest float.
    x, y = a.double(), b.double()
    vast = ((x / y).abs() > 1e290) & x.isfinite() & (y != 0)
    return _patched(torch.fmod(x, y), vast, math.fmod, x, y).to(a.dtype)


def _patched(result: Tensor, where: Tensor, exact: Callable[..., float], *args: Tensor) -> Tensor:
    """`result`, with the few elements in `where` computed one by one."""
    if where.any():
        columns = [x.expand(where.shape)[where].tolist() for x in args]
        result[where] = result.new_tensor([exact(*row) for row in zip(*columns, strict=True)])
    return result


def _two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _two_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def _sum_to_odd(a: Tensor, b: Tensor) -> Tensor:
    """`a + b` with an odd last bit if inexact, which makes a second rounding harmless."""
    total, error = _two_sum(a, b)
    nudge = (error != 0) & error.isfinite() & (total.view(torch.int64) & 1 == 0)
    return torch.where(nudge, torch.nextafter(total, error * math.inf), total)


def _is_extreme(x: Tensor) -> Tensor:
    """Finite doubles for which `_two_product` may overflow or underflow."""
    return x.isfinite() & (x != 0) & ((x.abs() > 1e130) | (x.abs() < 1e-130))


def _exact_fma(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    total = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(total) if total else a * b + c
    except OverflowError:
        return math.inf if total > 0 else -math.inf


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if a.dtype is torch.float32:
        return _sum_to_odd(a.double() * b.double(), c.double()).float()
    product, product_error = _two_product(a, b)
    total, sum_error = _two_sum(c, product)
    tail = _sum_to_odd(sum_error, product_error)
    result = torch.where(tail.isfinite() & (tail != 0), total + tail, total)
    hard = (_is_extreme(a) | _is_extreme(b) | _is_extreme(c)) & a.isfinite() & b.isfinite()
    return _patched(result, hard, _exact_fma, a, b, c)


def _sqrt(x: Tensor) -> Tensor:
    # A vector library's square root may be off by one in the last place.
    if x.dtype is torch.float32:
        return x.double().sqrt().float()
    root = x.sqrt()
    square, error = _two_product(root, root)
    step = ((x - square) - error) / (2 * root)
    refined = torch.where(step.isfinite(), root + step, root)
    return _patched(refined, _is_extreme(x) & (x > 0), math.sqrt, x)


def _upper_half(a: Tensor, b: Tensor) -> Tensor:
    return (_zero_extended(a) * _zero_extended(b) >> 32).to(a.dtype)


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "min": torch.minimum,
    "max": torch.maximum,
    "select": torch.where,
    "div": _divide,
    "rem": _remainder,
    "fma": _fma,
    "sqrt": _sqrt,
    "shl": _shift_left,
    "shr": _shift_right,
}

_ON_UNSIGNED: dict[str, Callable[..., Tensor]] = {
    "abs": lambda a: a,
    "lt": lambda a, b: _flipped(a) < _flipped(b),
    "le": lambda a, b: _flipped(a) <= _flipped(b),
    "min": lambda a, b: _flipped(torch.minimum(_flipped(a), _flipped(b))),
    "max": lambda a, b: _flipped(torch.maximum(_flipped(a), _flipped(b))),
    "div": _divide_unsigned,
    "rem": lambda a, b: torch.where(b == 0, 0, a - _divide_unsigned(a, b) * b),
    "shr": _logical_shift,
    "mulhi": _upper_half,
}
