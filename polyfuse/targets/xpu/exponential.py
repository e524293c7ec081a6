"""An f32 `exp` for the CPU runtime, whose own takes a scalar path if any lane underflows.

Every masked score of a softmax does.
"""

import math

from polyfuse.sdk import DType, Value, apply, select

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B400000
_LN2_HEAD = 0.693145751953125
_IS_ZERO_BELOW, _IS_INFINITE_ABOVE = -104, 89


def exp_f32(x: Value) -> Value:
    """Within 1 ulp."""
    # Multiplying down to zero would pass through the processor's slow path for subnormals.
    vanishes = x < _IS_ZERO_BELOW
    x = select(vanishes, 0, select(x > _IS_INFINITE_ABOVE, _IS_INFINITE_ABOVE, x))
    shifted = apply("fma", x, 1 / math.log(2), _ROUNDER)
    steps = shifted - _ROUNDER
    rest = apply("fma", steps, _LN2_HEAD - math.log(2), apply("fma", steps, -_LN2_HEAD, x))
    series = apply("fma", rest, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in reversed(range(6)):
        series = apply("fma", series, rest, 1 / math.factorial(power))
    # In two factors, since one power of two cannot reach both ends of the range.
    exponent = shifted.bitcast(DType.I32) - _ROUNDER_BITS
    half = exponent >> 1
    for part in (half, exponent - half):
        series = series * ((part + 127) << 23).bitcast(DType.F32)
    return select(vanishes, 0, series)
