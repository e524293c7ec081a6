// exp, log, tanh, erf, sin and cos on vectors. A scalar takes the same steps, so a value has the
// same bits in whichever loop it is computed. tests/targets/cpu holds each to its bound in ulps.
#pragma once
#include "access.h"

namespace pf {

template <class V> PF_INLINE V constant(f32 single, f64 twice) {
  if constexpr (is_f32<V>) return filled<V>(single);
  else return filled<V>(twice);
}
template <class V> constexpr int MANTISSA = is_f32<V> ? 23 : 52;
template <class V> constexpr int BIAS = is_f32<V> ? 127 : 1023;

// Adding this rounds to an integer, and leaves that integer in the lowest bits.
template <class V> PF_INLINE V rounder() { return constant<V>(0x1.8p23f, 0x1.8p52); }
template <class V> PF_INLINE V ln2_high() { return constant<V>(0x1.62e43p-1f, 0x1.62e42fefa39efp-1); }
template <class V> PF_INLINE V ln2_low() { return constant<V>(-0x1.05c61p-29f, 0x1.abc9e3b39803fp-56); }

template <class V> PF_INLINE auto to_bits(V x) { return bit_cast<IntsLike<V>>(x); }
template <class V> PF_INLINE V with_sign_of(V x, V magnitude) {
  return bit_cast<V>((to_bits(x) & to_bits(filled<V>(-0.0))) | to_bits(magnitude));
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest> PF_INLINE V polynomial(V x, f64 c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return filled<V>(c0);
  else return fma(polynomial(x, rest...), x, filled<V>(c0));
}

// x = n ln(2) + r, and exp(r) = 1 + r + r^2 curve. The lowest bits of `shifted` hold n with one
// exponent's bias, for `power`, or with two, for 2^n in two factors.
template <class V, int BIASES = 1> struct Exponential {
  V shifted, n, r, curve;

  PF_INLINE explicit Exponential(V x) {
    const V offset = rounder<V>() + Element<V>(BIASES * BIAS<V>);
    shifted = fma(x, filled<V>(1.4426950408889634), offset);
    n = shifted - offset;
    r = fma(n, -ln2_low<V>(), fma(n, -ln2_high<V>(), x));
    // A minimax fit for f32, and Taylor's series for f64.
    if constexpr (is_f32<V>) curve = polynomial(r, 0.49999997, 0.16666543, 0.0416672, 0.008366543, 0.001388253);
    else
      curve = polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                         1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }
  PF_INLINE V power() const { return bit_cast<V>(to_bits(shifted) << MANTISSA<V>); }
};

// Underflow takes a microcode assist, and a masked softmax is full of -inf: go around it.
template <class V> PF_INLINE V vector_exp(V x) {
  const V one = filled<V>(1), lowest = constant<V>(-104, -746), capped = smaller(constant<V>(89, 710), x);
#if PF_AVX512
  const Exponential<V> e(capped);
  V y = fma(fma(e.curve, e.r, one), e.r, one);
  u16 lasting;
  PF_FLOAT_ASM("vcmpnlt", "%2, %1, %0", "=k"(lasting) : "v"(x), "v"(lowest));
  PF_FLOAT_ASM("vscalef", "%2, %1, %0%{%3%}%{z%}", "=v"(y) : "v"(y), "v"(e.n), "Yk"(lasting));
  return y;
#else
  const Exponential<V, 2> e(x < lowest ? V{} : capped);
  // In two steps, since 2^n itself may be out of range.
  const auto half = to_bits(e.shifted) << (MANTISSA<V> - 1) & to_bits(filled<V>(__builtin_inf()));
  const V y = fma(fma(e.curve, e.r, one), e.r, one) * bit_cast<V>(half) * bit_cast<V>(to_bits(e.power()) - half);
  return x < lowest ? V{} : y;
#endif
}

// t / (t + 2), where t = exp(2 |x|) - 1 is formed without cancellation.
template <class V> PF_INLINE V vector_tanh(V x) {
  const V a = smaller(constant<V>(10, 20), abs(x));
  const Exponential<V> e(a + a);
  const V power = e.power();
  const V t = fma(power, fma(e.curve * e.r, e.r, e.r), power - 1);
  return with_sign_of(x, abs(t / (t + 2)));
}

// x = 2^n (1 + f), and log(1 + f) = 2 atanh(s) with s = f / (2 + f).
template <class V> PF_INLINE V vector_log(V x) {
  const auto subnormal = x < constant<V>(0x1p-126f, 0x1p-1022);
  const auto word = to_bits(subnormal ? x * filled<V>(0x1p60) : x);
  const auto k = (word - to_bits(filled<V>(0.7071067811865476))) >> MANTISSA<V>;
  const V n = bit_cast<V>(k + to_bits(rounder<V>())) - (subnormal ? rounder<V>() + 60 : rounder<V>());
  const V f = bit_cast<V>(word - (k << MANTISSA<V>)) - 1, s = f / (f + 2), z = s * s;
  V series;
  if constexpr (is_f32<V>) series = polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
  else series = polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
  const V y = fma(n, ln2_high<V>(), fma(n, ln2_low<V>(), fma(s, fma(series, z, -f), f)));
  const V infinity = filled<V>(__builtin_inf());
  return x > 0 ? (x < infinity ? y : x) : x == 0 ? -infinity : filled<V>(__builtin_nan(""));
}

#if PF_AVX512
// Column k is a minimax polynomial for erf(k * ERF_STEP + t), with |t| <= ERF_STEP / 2.
constexpr f32 ERF_STEP = 17.f / 64;
alignas(64) constexpr f32 ERF_TABLE[6][16] = {
    {0.0f, 0.29282323f, 0.54752845f, 0.740237f, 0.8670583f, 0.93965334f, 0.9757977f, 0.9914503f,
     0.997346f, 0.9992774f, 0.9998277f, 0.99996406f, 0.99999344f, 0.999999f, 0.9999999f, 1.0f},
    {1.1283791f, 1.0515084f, 0.850914f, 0.5979624f, 0.3649029f, 0.1933731f, 0.088987716f,
     0.035561442f, 0.0123408185f, 0.0037189808f, 0.0009732388f, 0.00022117219f, 4.364731e-05f,
     7.4799837e-06f, 1.1131674e-06f, 1.4385914e-07f},
    {0.0f, -0.27929968f, -0.45203954f, -0.4764976f, -0.38771117f, -0.25682756f, -0.14182696f,
     -0.06612289f, -0.026223931f, -0.008890146f, -0.002584795f, -0.000646064f, -0.00013906359f,
     -2.5811447e-05f, -4.1353846e-06f, -5.72366e-07f},
    {-0.3761217f, -0.30106795f, -0.123555474f, 0.05381018f, 0.15298937f, 0.16293901f, 0.12102812f,
     0.070111915f, 0.033038095f, 0.012929804f, 0.0042532287f, 0.0011849131f, 0.00028101186f,
     5.694029e-05f, 9.884259e-06f, 1.4729566e-06f},
    {0.0f, 0.13197853f, 0.18221556f, 0.1368414f, 0.048239056f, -0.02200318f, -0.04875054f,
     -0.043015625f, -0.026408307f, -0.012573476f, -0.0048430427f, -0.0015418594f, -0.0004108776f,
     -9.2397575e-05f, -1.7633143e-05f, -2.8673921e-06f},
    {0.11212816f, 0.07706087f, -0.000980309f, -0.05912075f, -0.065877855f, -0.036907896f,
     -0.0051866802f, 0.010870611f, 0.012429445f, 0.0080729f, 0.0038347025f, 0.0014330734f,
     0.000435339f, 0.00010944631f, 2.3026008e-05f, 4.0845093e-06f},
};

// The entry that the lowest four bits of each lane name.
template <class I> PF_INLINE auto look_up(const f32 (&table)[16], I index) {
  Vec<f32, 16> v;
  asm("vpermps %2, %1, %0" : "=v"(v) : "v"(slice<0, 16>(index)), "m"(table));
  return slice<0, lanes_of<I>>(v);
}

template <class V> PF_INLINE V erf_up_to_4(V a) {
  const V shifted = fma(a, filled<V>(1 / ERF_STEP), rounder<V>());
  const V t = fma(shifted - rounder<V>(), filled<V>(-ERF_STEP), a);
  V y = look_up(ERF_TABLE[5], to_bits(shifted));
#pragma GCC unroll 5
  for (int power = 4; power >= 0; --power) y = fma(y, t, look_up(ERF_TABLE[power], to_bits(shifted)));
  return y;
}
#else
// Without a one-step look-up, two minimax fits cost less: of erf(a) / a, and of log2(erfc(a)).
template <class V> PF_INLINE V erf_up_to_4(V a) {
  const V low = fma(polynomial(a * a, 0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163), a, a);
  const V power = polynomial(a - 1, -2.6684167, -3.807215, -1.2165029, -0.059226565, 0.013058344, -0.0016713869);
  const V shifted = power + rounder<V>(), r = power - (shifted - rounder<V>());
  const V near_one = polynomial(r, 1.0000001, 0.69314724, 0.24021913, 0.05550084, 0.009685471, 0.0013521353);
  return a >= 1 ? 1 - bit_cast<V>(to_bits(near_one) + (to_bits(shifted) << MANTISSA<V>)) : low;
}
#endif

template <class V> PF_INLINE V vector_erf(V x) {
  if constexpr (!is_f32<V>) return each_lane([](f64 a, f64) { return __builtin_erf(a); }, x);
  else return with_sign_of(x, erf_up_to_4(smaller(filled<V>(4), abs(x))));
}

// The C library reduces the arguments for which three parts of pi / 2 are too few.
template <int QUARTERS, class V> PF_OUTLINED V sine_of_huge(V x, V y, Element<V> limit) {
  for (int i = 0; i < lanes_of<V>; ++i)
    if (abs(x[i]) > limit) y[i] = QUARTERS ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
  return y;
}

// sin(x + QUARTERS pi / 2), by Taylor's series around the nearest multiple of pi / 2.
template <int QUARTERS, class V> PF_INLINE V sine(V x) {
  const V shifted = fma(x, filled<V>(0.6366197723675814), rounder<V>()), n = shifted - rounder<V>();
  V r = fma(n, constant<V>(-0x1.921fb6p0f, -0x1.921fb54442d18p0), x);
  r = fma(n, constant<V>(0x1.777a5cp-25f, -0x1.1a62633145c07p-54), r);
  r = fma(n, constant<V>(0x1.ee59dap-50f, 0x1.f1976b7ed8fbcp-110), r);
  const V z = r * r;
  V odd, even;
  if constexpr (is_f32<V>) {
    odd = polynomial(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880);
    even = polynomial(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
  } else {
    odd = polynomial(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                     -1. / 1307674368000, 1. / 355687428096000);
    even = polynomial(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600,
                      -1. / 87178291200, 1. / 20922789888000);
  }
  const auto quarter = to_bits(shifted) + QUARTERS;
  V y = (quarter & 1) != 0 ? even : fma(odd * z, r, r);
  y = (quarter & 2) != 0 ? -y : y;
  if constexpr (QUARTERS == 0) y = x == 0 ? x : y;
  constexpr Element<V> limit = is_f32<V> ? 0x1p17 : 0x1p30;
  return PF_UNLIKELY(any(abs(x) > limit)) ? sine_of_huge<QUARTERS>(x, y, limit) : y;
}

#define PF_FUNCTION(NAME, ON_VECTORS)                                                          \
  template <class V> PF_INLINE V NAME(V x) {                                                   \
    if constexpr (lanes_of<V> > 1) return ON_VECTORS(x);                                       \
    else return ON_VECTORS(splat<REGISTER_BYTES / 8>(x))[0];                                   \
  }
PF_FUNCTION(exp, vector_exp)
PF_FUNCTION(log, vector_log)
PF_FUNCTION(tanh, vector_tanh)
PF_FUNCTION(erf, vector_erf)
PF_FUNCTION(sin, sine<0>)
PF_FUNCTION(cos, sine<1>)

}  // namespace pf
