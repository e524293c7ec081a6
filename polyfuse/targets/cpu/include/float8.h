// The 8-bit floats. Like the halves they are only bits, which these functions convert.
#pragma once
#include "simd.h"

namespace pf {

using f8e4m3 = u8;
using f8e5m2 = u8;

// An f8e5m2 is the upper half of an f16.
template <class V> PF_INLINE auto from_f8e5m2(V b) {
  return from_f16(Vec<u16, lanes_of<V>>(cast<u16>(b) << 8));
}

// An f8e4m3 is 256 times an f16 whose exponent's top bit is clear. The shift leaves a copy of the
// sign in that bit. The addition carries into it only for a NaN, which the xor then leaves set.
template <class V> PF_INLINE auto from_f8e4m3(V b) {
  using H = Vec<u16, lanes_of<V>>;
  const H h = H(bits_as<u16>(cast<i16>(bits_as<i8>(b))) << 7);
  return from_f16(H(h ^ ((h + 0x80) & 0x4000))) * 256.0f;
}

// LEAST and CEILING are an f32's bits: of the least normal result, and of what overflow gives.
// The anchor's last place is the result's, so an addition rounds. Its low bits hold the result's
// exponent less 1, which the significand's leading bit makes up, so the sum's low byte is all.
template <int FRACTION_BITS, i32 LEAST, i32 CEILING, class V> PF_INLINE auto to_float8(V x) {
  using I = IntsLike<V>;
  constexpr int DROPPED = 23 - FRACTION_BITS;
  const I size = smaller(bits_as<i32>(abs(x)), filled<I>(CEILING));
  const I exponent = larger(I(size & 0x7f800000), filled<I>(LEAST));
  const I anchor = exponent + (exponent >> DROPPED) + ((DROPPED << 23) - (LEAST >> DROPPED));
  const I rounded = bits_as<i32>(bits_as<f32>(size) + bits_as<f32>(anchor));
  return cast<u8>((x != x ? filled<I>(0x7f) : rounded) | (bits_as<i32>(x) >> 24 & 0x80));
}
template <class V> PF_INLINE auto to_f8e4m3(V x) { return to_float8<3, 0x3c800000, 0x43e00000>(x); }
template <class V> PF_INLINE auto to_f8e5m2(V x) { return to_float8<2, 0x38800000, 0x47800000>(x); }

}  // namespace pf
