"""Derived operations, and conversions of bf16 and 8-bit floats, in terms of the basic operations.

Expansions have no branches, and those for f32 use no f64. With an `exp` and a `log` that are good
to 1 ulp, each meets the bound that `OPERATIONS` states.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.scalar import Operand, Value, apply, check_operands, const, select
from polyfuse.core.target import coefficients


@dataclass(frozen=True)
class _Format:
    word: DType
    fraction_bits: int
    smallest_normal: float
    root_half: int  # the bits of sqrt(1/2)
    ln2: tuple[float, float]  # a head whose product with any exponent is exact, and the rest
    erf_is_one: float
    erfc_is_zero: float


_FORMATS = {
    DType.F32: _Format(
        DType.I32, 23, 2.0**-126, 0x3F3504F3, (0.693145751953125, 1.4286068203094173e-06), 4, 11
    ),
    DType.F64: _Format(
        DType.I64,
        52,
        2.0**-1022,
        0x3FE6A09E667F3BCD,
        (0.6931471803691238, 1.9082149292705877e-10),
        6,
        28,
    ),
}


@dataclass(frozen=True)
class _Float8Format:
    fraction_bits: int
    smallest_normal: float
    ceiling: float  # Anything larger gives the same bits as this does.
    first_special: int  # the least bits that are an infinity or a NaN

    @property
    def dropped_bits(self) -> int:
        return 23 - self.fraction_bits


_FLOAT8_FORMATS = {
    DType.F8E4M3: _Float8Format(3, 2.0**-6, 448.0, 0x7F),
    DType.F8E5M2: _Float8Format(2, 2.0**-14, 65536.0, 0x7C),
}
_F32_EXPONENT = 0x7F800000


def expand(op: str, args: Sequence[Value]) -> Value:
    """The derived operation `op` on `args`, as an expression that holds no derived operation."""
    if op not in _EXPANSIONS:
        raise InvalidIR(f"{op} is not a derived operation")
    check_operands(op, args)
    return _EXPANSIONS[op](*args)


def bf16_bits_to_f32(bits: Value) -> Value:
    """The f32 that equals the bf16 with these u16 bits."""
    return (bits.to(DType.U32) << 16).bitcast(DType.F32)


def f32_to_bf16_bits(x: Value) -> Value:
    """The u16 bits of the nearest bf16, ties to even."""
    word = x.bitcast(DType.U32)
    rounded = (word + 0x7FFF + ((word >> 16) & 1)) >> 16
    # Rounding would carry a NaN's payload into its exponent.
    return select(x.isnan(), 0x7FC0, rounded).to(DType.U16)


def float8_bits_to_f32(bits: Value, dtype: DType) -> Value:
    """The f32 that equals the 8-bit float with these u8 bits."""
    form, word = _FLOAT8_FORMATS[dtype], bits.to(DType.I32)
    size = word & 0x7F
    normal = (size << form.dropped_bits) + DType.F32.encode(form.smallest_normal / 2)
    # From an integer, because arithmetic on a subnormal f32 is slow on some processors.
    subnormal = size.to(DType.F32) * (form.smallest_normal / 2**form.fraction_bits)
    finite = select(size < 2**form.fraction_bits, _bits(subnormal), normal)
    magnitude = select(size < form.first_special, finite, normal | _F32_EXPONENT)
    return (magnitude | ((word & 0x80) << 24)).bitcast(DType.F32)


def f32_to_float8_bits(x: Value, dtype: DType) -> Value:
    """The u8 bits of the IR's cast to an 8-bit float."""
    form, word = _FLOAT8_FORMATS[dtype], _bits(x)
    least, dropped = DType.F32.encode(form.smallest_normal), form.dropped_bits
    size = apply("min", word & 0x7FFFFFFF, DType.F32.encode(form.ceiling))
    exponent = apply("max", size & _F32_EXPONENT, least)
    # The anchor's last place is the result's, so an addition rounds. Its low bits hold the result's
    # exponent less 1, which the significand's leading bit makes up, so the sum's low byte is all.
    anchor = exponent + (exponent >> dropped) + ((dropped << 23) - (least >> dropped))
    rounded = _bits(size.bitcast(DType.F32) + anchor.bitcast(DType.F32))
    return (select(x.isnan(), 0x7F, rounded) | ((word >> 24) & 0x80)).to(DType.U8)


def _fma(a: Operand, b: Operand, c: Operand) -> Value:
    return apply("fma", a, b, c)


def _polynomial(table: coefficients.Polynomial, x: Value) -> Value:
    *lower, highest = table[x.dtype]
    total: Value = const(highest, x.dtype)
    for coefficient in reversed(lower):
        total = _fma(total, x, coefficient)
    return total


def _bits(x: Value) -> Value:
    return x.bitcast(_FORMATS[x.dtype].word)


def _with_sign(magnitude: Value, of: Value) -> Value:
    word = _bits(of)
    return (_bits(magnitude) | (word & word.dtype.lowest)).bitcast(of.dtype)


def _at_most(x: Value, limit: float) -> Value:
    return select(x > limit, limit, x)


def _mulhi(a: Value, b: Value) -> Value:
    return ((a.to(DType.U64) * b.to(DType.U64)) >> 32).to(DType.U32)


def _expm1(x: Value) -> Value:
    return select(abs(x) < 1, x * _polynomial(coefficients.EXPM1, x), apply("exp", x) - 1)


def _log1p(x: Value) -> Value:
    total = x + 1
    logarithm = apply("log", total)
    lost = (x - (total - 1)) / total
    corrected = select((total > 0) & (total < math.inf), logarithm + lost, logarithm)
    return select(total.eq(1), x, corrected)


def _tanh(x: Value) -> Value:
    size = abs(x)
    far = 1 - 2 / (apply("exp", size + size) + 1)
    return select(size < 0.625, x * _polynomial(coefficients.TANH, x * x), _with_sign(far, x))


def _erf(x: Value) -> Value:
    size = _at_most(abs(x), _FORMATS[x.dtype].erf_is_one)
    # The eighth root of erfc is smooth enough for a short polynomial, which saves an `exp`.
    root = _polynomial(coefficients.ERF_TAIL, size - 1)
    square = root * root
    fourth = square * square
    far = _with_sign(_fma(-fourth, fourth, 1), x)
    return select(size < 1, x * _polynomial(coefficients.ERF, x * x), far)


def _erfc(x: Value) -> Value:
    size = _at_most(abs(x), _FORMATS[x.dtype].erfc_is_zero)
    scaled = _polynomial(coefficients.ERFC, (size - 3) / (size + 3)) / _fma(size, 2, 1)
    square = size * size
    # `exp` would magnify the rounding of the square a hundredfold.
    tail = _fma(scaled, _fma(-size, size, square), scaled) * apply("exp", -square)
    return select(x < 0, 2 - tail, tail)


def _atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    # Two zeros, or two infinities, would divide to NaN.
    ratio = select(rise.eq(run), select(rise.eq(0), rise, 1), ratio)
    angle = ratio * _polynomial(coefficients.ATAN, ratio * ratio)
    angle = select(steep, math.pi / 2 - angle, angle)
    return _with_sign(select(_bits(x) < 0, math.pi - angle, angle), y)


def _extended_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite number, as a rounded head and a small rest."""
    form = _FORMATS[x.dtype]
    subnormal = x < form.smallest_normal
    word = _bits(select(subnormal, x * 2.0**form.fraction_bits, x))
    shift = (word - form.root_half) >> form.fraction_bits
    fraction = (word - (shift << form.fraction_bits)).bitcast(x.dtype)
    exponent = select(subnormal, shift - form.fraction_bits, shift).to(DType.I32).to(x.dtype)
    # log(fraction) is 2 * atanh(s).
    above, below = fraction + 1, fraction - 1
    s = below / above
    s_rest = (_fma(-s, above, below) - s * (fraction - (above - 1))) / above
    series = _fma(s * s * s, _polynomial(coefficients.LOG, s * s), s_rest + s_rest)
    whole, twice = exponent * form.ln2[0], s + s
    rough = whole + twice
    rest = (whole - rough + twice) + _fma(exponent, form.ln2[1], series)
    head = rough + rest
    return head, rough - head + rest


def _pow(x: Value, y: Value) -> Value:
    size = abs(x)
    regular = (size > 0) & (size < math.inf)
    head, rest = _extended_log(size)
    power = y * select(regular, head, select(size.eq(0), -math.inf, size))
    rough = apply("exp", power)
    refined = _fma(rough, _fma(y, rest, _fma(y, head, -power)), rough)
    magnitude = select((rough > 0) & (rough < math.inf), refined, rough)
    magnitude = select(size.eq(1) & ~y.isnan(), 1, magnitude)
    whole, half = apply("trunc", y).eq(y), y * 0.5
    signed = select(whole & apply("trunc", half).ne(half), _with_sign(magnitude, x), magnitude)
    return select(y.eq(0) | x.eq(1), 1, select(regular & (x < 0) & ~whole, math.nan, signed))


_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "mulhi": _mulhi,
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "atan2": _atan2,
    "pow": _pow,
}
