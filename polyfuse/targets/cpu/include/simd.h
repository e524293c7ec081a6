// Vectors, masks and the operations on them, in the vector extensions of GCC and Clang.
//
// No system header is included: parsing immintrin.h takes longer than compiling a kernel. The few
// instructions that the extensions cannot express are inline assembly, which, unlike the builtins,
// is spelt alike by both compilers and for every register width.
//
// A loop runs as many lanes as its widest type fits in a register, and one lane is a plain scalar.
#pragma once

// Without the optimiser, each inlined copy would take stack of its own.
#ifdef __OPTIMIZE__
#define PF_LAMBDA __attribute__((always_inline))
#else
#define PF_LAMBDA
#endif
#define PF_INLINE inline PF_LAMBDA
#define PF_OUTLINED static __attribute__((noinline))
#define PF_UNLIKELY(x) __builtin_expect(!!(x), 0)
#ifndef __has_builtin
#define __has_builtin(x) 0
#endif

namespace pf {

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define PF_AVX512 1
#define PF_AVX 1
constexpr int REGISTER_BYTES = 64;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define PF_AVX2 1
#define PF_AVX 1
constexpr int REGISTER_BYTES = 32;
#else
constexpr int REGISTER_BYTES = 16;
#endif

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
using f16 = u16;  // Halves are only bits; `from_f16` and the like convert them.
using bf16 = u16;

// Types

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T, int N> struct VecOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T> struct VecOf<T, 1> { using type = T; };
template <class T, int N> using Vec = typename VecOf<T, N>::type;

template <class T> T by_value(T);
template <class V> auto element_of(V v, int) -> decltype(by_value(v[0]));
template <class T> T element_of(T, long);
template <class V> using Element = decltype(element_of(V{}, 0));
template <class V> constexpr int lanes_of = sizeof(V) / sizeof(Element<V>);
template <class V> constexpr bool is_f32 = same<Element<V>, f32>;
template <class V> constexpr bool is_float = is_f32<V> || same<Element<V>, f64>;
template <class V> constexpr bool is_signed = Element<V>(-1) < Element<V>(0);

template <int BYTES> struct IntOf;
template <> struct IntOf<1> { using type = i8; using unsigned_type = u8; };
template <> struct IntOf<2> { using type = i16; using unsigned_type = u16; };
template <> struct IntOf<4> { using type = i32; using unsigned_type = u32; };
template <> struct IntOf<8> { using type = i64; using unsigned_type = u64; };
template <class T> using Int = typename IntOf<sizeof(T)>::type;
template <class T> using Unsigned = typename IntOf<sizeof(T)>::unsigned_type;
template <class V> using IntsLike = Vec<Int<Element<V>>, lanes_of<V>>;
template <class V> using UnsignedLike = Vec<Unsigned<Element<V>>, lanes_of<V>>;

// A mask fills a register, with all bits of a lane set where it is true.
template <int N> struct MaskOf { using type = Vec<typename IntOf<REGISTER_BYTES / N>::type, N>; };
template <> struct MaskOf<1> { using type = bool; };
template <int N> using Mask = typename MaskOf<N>::type;

template <class T, T... I> struct Sequence {};
template <int... I> using Lanes = Sequence<int, I...>;
#if __has_builtin(__make_integer_seq)
template <int N> using LanesUpTo = __make_integer_seq<Sequence, int, N>;
#else
template <int N> using LanesUpTo = Sequence<int, __integer_pack(N)...>;
#endif

// Moving lanes

template <class To, class From> PF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int... I> PF_INLINE auto repeat(T x, Lanes<I...>) {
  return Vec<T, sizeof...(I)>{((void)I, x)...};
}
template <int N, class T> PF_INLINE auto splat(T x) {
  if constexpr (N == 1) return x;
  else if constexpr (same<T, bool>) return repeat(Element<Mask<N>>(-int(x)), LanesUpTo<N>{});
  else return repeat(x, LanesUpTo<N>{});
}
template <class V, class T> PF_INLINE V filled(T x) { return splat<lanes_of<V>>(Element<V>(x)); }

template <class T, int... I> PF_INLINE auto count_up(Lanes<I...>) {
  return Vec<T, sizeof...(I)>{T(I)...};
}
template <class T, int N> PF_INLINE Vec<T, N> iota() { return count_up<T>(LanesUpTo<N>{}); }

// Lane i of the result is lane `Pattern::from(i)` of a followed by b; -1 leaves it undefined.
template <class Pattern, class V, int... I> PF_INLINE auto shuffle(V a, V b, Lanes<I...>) {
  using Result = Vec<Element<V>, sizeof...(I)>;
#if __has_builtin(__builtin_shufflevector)
  return Result(__builtin_shufflevector(a, b, Pattern::from(I)...));
#else
  constexpr int N = lanes_of<V>;
  if constexpr (sizeof...(I) == N) return __builtin_shuffle(a, b, IntsLike<V>{Pattern::from(I)...});
  else return Result{(Pattern::from(I) < N ? a : b)[Pattern::from(I) & (N - 1)]...};
#endif
}
template <class Pattern, class V> PF_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, LanesUpTo<lanes_of<V>>{});
}

template <int FIRST, int STEP, int LIMIT = 128> struct Ramp {
  static constexpr int from(int i) { return i < LIMIT ? FIRST + i * STEP : -1; }
};
template <int FIRST, int COUNT, class V> PF_INLINE auto slice(V v) {
  if constexpr (COUNT == lanes_of<V>) return v;
  else return shuffle<Ramp<FIRST, 1, lanes_of<V>>>(v, v, LanesUpTo<COUNT>{});
}
template <class V> PF_INLINE auto concatenate(V a, V b) {
  return shuffle<Ramp<0, 1>>(a, b, LanesUpTo<2 * lanes_of<V>>{});
}
template <class V> PF_INLINE V reverse(V v) { return shuffle<Ramp<lanes_of<V> - 1, -1>>(v, v); }

// Assembly operands are at least 16 bytes wide.
template <class T, int N> using Padded = Vec<T, (N * sizeof(T) < 16 ? 16 / sizeof(T) : N)>;
template <class V> PF_INLINE auto padded(V v) {
  return slice<0, lanes_of<Padded<Element<V>, lanes_of<V>>>>(v);
}

template <class V, class F> PF_INLINE V each_lane(F f, V a, V b = V{}) {
#pragma GCC unroll 4
  for (int i = 0; i < lanes_of<V>; ++i) a[i] = f(a[i], b[i]);
  return a;
}

// Conversions

#if PF_AVX && !defined(__clang__)
// GCC converts between integer widths in several steps, or lane by lane.
template <class T, class V> PF_INLINE auto resize_integers(V v) {
  constexpr int N = lanes_of<V>, FROM = sizeof(Element<V>), TO = sizeof(T);
  Padded<T, N> r;
#define PF_RESIZE(NARROW, WIDE, UP, DOWN)                                                      \
  if constexpr (FROM == NARROW && TO == WIDE && is_signed<V>)                                  \
    asm("vpmovsx" UP " %1, %0" : "=v"(r) : "v"(padded(v)));                                    \
  else if constexpr (FROM == NARROW && TO == WIDE)                                             \
    asm("vpmovzx" UP " %1, %0" : "=v"(r) : "v"(padded(v)));                                    \
  else if constexpr (FROM == WIDE && TO == NARROW)                                             \
    asm("vpmov" DOWN " %1, %0" : "=v"(r) : "v"(padded(v)));
  PF_RESIZE(1, 2, "bw", "wb") PF_RESIZE(1, 4, "bd", "db") PF_RESIZE(1, 8, "bq", "qb")
  PF_RESIZE(2, 4, "wd", "dw") PF_RESIZE(2, 8, "wq", "qw") PF_RESIZE(4, 8, "dq", "qd")
#undef PF_RESIZE
  return slice<0, N>(r);
}
#endif

// A vector that takes two registers. It can only be cast from a narrower one, and stored.
template <class V> struct Halves { Vec<Element<V>, lanes_of<V> / 2> lower, upper; };

template <class T, class V> PF_INLINE Vec<T, lanes_of<V>> cast(V v) {
  constexpr int N = lanes_of<V>, FROM = sizeof(Element<V>), TO = sizeof(T);
  if constexpr (N == 1) return T(v);
  else if constexpr (is_float<T> && !is_float<V> && FROM < 4) return cast<T>(cast<i32>(v));
  else if constexpr (is_float<V> && !is_float<T> && TO < 4) return cast<T>(cast<i32>(v));
#if PF_AVX && !defined(__clang__)
  else if constexpr (!is_float<T> && N * TO > REGISTER_BYTES)
    return bit_cast<Vec<T, N>>(Halves<Vec<T, N>>{cast<T>(slice<0, N / 2>(v)), cast<T>(slice<N / 2, N / 2>(v))});
  else if constexpr (!is_float<T> && !is_float<V> && (TO > FROM || (TO < FROM && REGISTER_BYTES == 64)))
    return resize_integers<T>(v);
  else if constexpr (!is_float<T> && !is_float<V> && TO * 2 < FROM)
    return cast<T>(cast<typename IntOf<FROM / 2>::type>(v));
  else if constexpr (same<T, f64> && is_f32<V> && N * 8 <= REGISTER_BYTES && N >= 4) {
    Vec<f64, N> r;
    asm("vcvtps2pd %1, %0" : "=v"(r) : "v"(v));
    return r;
  }
#endif
  else return __builtin_convertvector(v, Vec<T, N>);
}

template <class T, class V> PF_INLINE auto bits_as(V v) { return bit_cast<Vec<T, lanes_of<V>>>(v); }

// Masks

// The result of a comparison, whose lanes are as wide as what was compared, as a mask.
template <class V> PF_INLINE auto mask(V truth) { return cast<Element<Mask<lanes_of<V>>>>(truth); }

// GCC can merge nested logic on masks into a form that it then computes one bit at a time.
template <class M> PF_INLINE M settled(M m) {
#if PF_AVX512 && !defined(__clang__)
  asm("" : "+v"(m));
#endif
  return m;
}

template <class M, class V> PF_INLINE V select(M m, V a, V b) {
  if constexpr (same<M, bool>) return m ? a : b;
  else return cast<Int<Element<V>>>(m) ? a : b;
}

// Bit i is set if lane i of a mask is.
template <class M> PF_INLINE u32 mask_bits(M m) {
  constexpr bool DWORDS = sizeof(Element<M>) == 4;
#if PF_AVX512
  if constexpr (DWORDS) return __builtin_ia32_cvtd2mask512(m);
  else return __builtin_ia32_cvtq2mask512(m);
#elif PF_AVX2
  if constexpr (DWORDS) return __builtin_ia32_movmskps256(bits_as<f32>(m));
  else return __builtin_ia32_movmskpd256(bits_as<f64>(m));
#else
  if constexpr (DWORDS) return (m[0] & 1) | (m[1] & 2) | (m[2] & 4) | (m[3] & 8);
  else return (m[0] & 1) | (m[1] & 2);
#endif
}
template <class V> PF_INLINE bool any(V truth) { return mask_bits(mask(truth)) != 0; }

template <class T, class M> PF_INLINE auto from_bool(M m) {
  using V = Vec<T, lanes_of<M>>;
  if constexpr (same<M, bool>) return T(m);
  else if constexpr (sizeof(T) < 4) return cast<T>(m & 1);
  else return select(m, filled<V>(1), V{});
}
template <class V> PF_INLINE auto to_bool(V v) {
  if constexpr (lanes_of<V> == 1) return v != 0;
  else if constexpr (sizeof(Element<V>) < 4) return mask(mask(v) != 0);
  else return mask(v != 0);
}

// Arithmetic

template <class V> PF_INLINE V abs(V a) {
  if constexpr (is_float<V>) return bit_cast<V>(bit_cast<UnsignedLike<V>>(a) & (Unsigned<Element<V>>(-1) >> 1));
  else return a < V{} ? V(-a) : a;
}

#if PF_AVX
#define PF_FLOAT_ASM(NAME, OPERANDS, ...)                \
  if constexpr (is_f32<V>) asm(NAME "ps " OPERANDS : __VA_ARGS__); \
  else asm(NAME "pd " OPERANDS : __VA_ARGS__)
template <class V> constexpr bool in_avx_register = is_float<V> && sizeof(V) >= 16;
#endif

// These two give b if either is NaN, as x86's instructions do.
template <class V> PF_INLINE V smaller(V a, V b) {
#if PF_AVX
  if constexpr (in_avx_register<V>) {
    PF_FLOAT_ASM("vmin", "%2, %1, %0", "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a < b ? a : b;
}
template <class V> PF_INLINE V larger(V a, V b) {
#if PF_AVX
  if constexpr (in_avx_register<V>) {
    PF_FLOAT_ASM("vmax", "%2, %1, %0", "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}
template <class V> PF_INLINE V min(V a, V b) { return a != a ? a : smaller(a, b); }
template <class V> PF_INLINE V max(V a, V b) { return a != a ? a : larger(a, b); }

template <class V> PF_INLINE V fma(V a, V b, V c) {
  if constexpr (same<V, f32>) return __builtin_fmaf(a, b, c);
  else if constexpr (same<V, f64>) return __builtin_fma(a, b, c);
#if __has_builtin(__builtin_elementwise_fma)
  else return __builtin_elementwise_fma(a, b, c);
#elif PF_AVX
#if PF_AVX512
  else if constexpr (sizeof(V) == 64 && is_f32<V>) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
  else if constexpr (sizeof(V) == 32 && is_f32<V>) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (is_f32<V>) return __builtin_ia32_vfmaddps(a, b, c);
  else return __builtin_ia32_vfmaddpd(a, b, c);
#else
  else {
#if defined(__aarch64__)
    if constexpr (!is_f32<V>) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    else if constexpr (sizeof(V) == 16) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    else asm("fmla %0.2s, %1.2s, %2.2s" : "+w"(c) : "w"(a), "w"(b));
#else
    for (int i = 0; i < lanes_of<V>; ++i) c[i] = fma(a[i], b[i], c[i]);
#endif
    return c;
  }
#endif
}

#if PF_AVX512
#define PF_ROUND(MODE) PF_FLOAT_ASM("vrndscale", "$" #MODE ", %1, %0", "=v"(a) : "v"(a))
#else
#define PF_ROUND(MODE) PF_FLOAT_ASM("vround", "$" #MODE ", %1, %0", "=v"(a) : "v"(a))
#endif
#if PF_AVX
#define PF_ON_VECTORS(NAME, AVX) AVX
#else
#define PF_ON_VECTORS(NAME, AVX) a = each_lane([](auto x, auto) PF_LAMBDA { return NAME(x); }, a)
#endif
#define PF_EXACT_FUNCTION(NAME, BUILTIN, AVX)                        \
  template <class V> PF_INLINE V NAME(V a) {                         \
    if constexpr (same<V, f32>) a = __builtin_##BUILTIN##f(a);       \
    else if constexpr (same<V, f64>) a = __builtin_##BUILTIN(a);     \
    else { PF_ON_VECTORS(NAME, AVX); }                               \
    return a;                                                        \
  }
PF_EXACT_FUNCTION(round, rint, PF_ROUND(8))
PF_EXACT_FUNCTION(floor, floor, PF_ROUND(9))
PF_EXACT_FUNCTION(ceil, ceil, PF_ROUND(10))
PF_EXACT_FUNCTION(trunc, trunc, PF_ROUND(11))
PF_EXACT_FUNCTION(sqrt, sqrt, PF_FLOAT_ASM("vsqrt", "%1, %0", "=v"(a) : "v"(a)))

template <class V> PF_INLINE V rsqrt(V a) { return 1 / sqrt(a); }

// Integer division never traps: by 0 it gives 0, and by -1 it negates.
template <class V> PF_INLINE V div(V a, V b) {
  const V one = filled<V>(1), minus_one = filled<V>(is_signed<V> ? -1 : 0);
  const V quotient = a / (((b == 0) | (b == minus_one)) ? one : b);
  return b == 0 ? V{} : b == minus_one ? V(-a) : quotient;
}
template <class V> PF_INLINE V rem(V a, V b);

// The rounded quotient is the true one or the next, so the fused remainder is exact. Lanes with a
// quotient too long for that, or with an infinity or a NaN, need the C library.
template <class V> PF_INLINE V float_rem(V a, V b) {
  using T = Element<V>;
  const V x = abs(a), y = abs(b), whole = trunc(x / y), r = fma(-whole, y, x);
  if (PF_UNLIKELY(any(~((whole < T(is_f32<V> ? 0x1p23 : 0x1p52)) & (r == r)))))
    return each_lane([](T p, T q) { return rem(p, q); }, a, b);
  return bit_cast<V>(bit_cast<UnsignedLike<V>>(r < 0 ? r + y : r) | (bit_cast<UnsignedLike<V>>(a) ^ bit_cast<UnsignedLike<V>>(x)));
}

template <class V> PF_INLINE V rem(V a, V b) {
  if constexpr (same<V, f32>) return __builtin_fmodf(a, b);
  else if constexpr (same<V, f64>) return __builtin_fmod(a, b);
  else if constexpr (is_float<V>) return float_rem(a, b);
  else return a % (((b == 0) | (b == filled<V>(is_signed<V> ? -1 : 0))) ? filled<V>(1) : b);
}

template <class V> PF_INLINE V mulhi(V a, V b) {
#if PF_AVX
  if constexpr (lanes_of<V> > 1) {
    using Pairs = Vec<u64, lanes_of<V> / 2>;
    Pairs even, odd;
    asm("vpmuludq %2, %1, %0" : "=v"(even) : "v"(a), "v"(b));
    asm("vpmuludq %2, %1, %0" : "=v"(odd) : "v"(Pairs(a) >> 32), "v"(Pairs(b) >> 32));
    return V(even >> 32 | (odd & 0xffffffff00000000));
  } else
#endif
    return cast<u32>(cast<u64>(a) * cast<u64>(b) >> 32);
}

template <class V> PF_INLINE V shl(V a, V b) {
  using U = UnsignedLike<V>;
  const U last = filled<U>(8 * sizeof(Element<V>) - 1), count = U(b);
  return count > last ? V{} : V(U(a) << (count & last));
}
template <class V> PF_INLINE V shr(V a, V b) {
  using U = UnsignedLike<V>;
  const U last = filled<U>(8 * sizeof(Element<V>) - 1), count = U(b);
  const V shifted = a >> V(smaller(count, last));
  if constexpr (is_signed<V>) return shifted;
  else return count > last ? V{} : shifted;
}

// Index arithmetic. A divisor is 0 only where the result goes unused.

template <class V> PF_INLINE V quotient(V a, i64 divisor) {
  const Element<V> d = divisor > 0 ? divisor : 1;
  // There is no vector instruction for integers, and a double holds this quotient well enough.
#ifdef __OPTIMIZE__  // Otherwise GCC 12 crashes on the doubles, which take two registers.
  if constexpr (sizeof(V) > sizeof(d) && sizeof(d) == 4)
    if (!__builtin_constant_p(d)) return cast<i32>(cast<f64>(a) / f64(d));
#endif
  return a / d;
}
template <class V> PF_INLINE V floor_quotient(V a, i64 divisor) {
  const V sign = a >> (8 * sizeof(Element<V>) - 1);
  return quotient(a ^ sign, divisor) ^ sign;
}
template <class V> PF_INLINE V modulo(V a, i64 d) { return a - quotient(a, d) * Element<V>(d); }
template <class V> PF_INLINE V floor_modulo(V a, i64 d) {
  return a - floor_quotient(a, d) * Element<V>(d);
}
template <class V> PF_INLINE V clamp_index(V a, i64 extent) {
  const i64 last = sizeof(Element<V>) == 4 ? smaller(extent - 1, i64(0x7fffffff)) : extent - 1;
  return larger(smaller(a, filled<V>(last)), V{});
}

// Half precision

template <class V> PF_INLINE auto from_bf16(V h) { return bits_as<f32>(cast<u32>(h) << 16); }

template <class V> PF_INLINE auto bf16_in_upper_half(V x) {
  const auto word = bits_as<u32>(x);
  return x != x ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1);
}
template <class V> PF_INLINE auto to_bf16(V x) { return cast<u16>(bf16_in_upper_half(x) >> 16); }
template <class V> PF_INLINE V round_to_bf16(V x) {
  return bits_as<f32>(bf16_in_upper_half(x) & 0xffff0000);
}

template <class V> PF_INLINE Vec<f32, lanes_of<V>> from_f16(V h) {
  constexpr int N = lanes_of<V>;
#if PF_AVX
  if constexpr (N == 1) return from_f16(splat<4>(h))[0];
  else {
    Vec<f32, N> x;
    asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(padded(h)));
    return x;
  }
#elif defined(__aarch64__)
  if constexpr (N == 1) return bit_cast<__fp16>(h);
  else {
    Vec<f32, 4> x;
    asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(slice<0, 4>(h)));
    return slice<0, N>(x);
  }
#else
  const Vec<u32, N> word = cast<u32>(h), magnitude = (word & 0x7fff) << 13;
  const auto finite = bits_as<u32>(bits_as<f32>(magnitude) * 0x1p112f);
  return bits_as<f32>((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (word >> 15 << 31));
#endif
}

template <class V> PF_INLINE Vec<u16, lanes_of<V>> to_f16(V x) {
  constexpr int N = lanes_of<V>;
#if PF_AVX
  if constexpr (N == 1) return to_f16(splat<4>(x))[0];
  else {
    Padded<u16, N> h;
    asm("vcvtps2ph $8, %1, %0" : "=v"(h) : "v"(x));
    return slice<0, N>(h);
  }
#elif defined(__aarch64__)
  if constexpr (N == 1) return bit_cast<u16>(__fp16(x));
  else {
    Vec<u16, 4> h;
    asm("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(slice<0, 4>(x)));
    return slice<0, N>(h);
  }
#else
  using U = Vec<u32, N>;
  const U word = bits_as<u32>(abs(x));
  // Adding 0.5 shifts a subnormal half's bits to the bottom of the word, rounding them.
  const U subnormal = bits_as<u32>(abs(x) + 0.5f) - 0x3f000000;
  const U normal = (word - 0x38000000 + 0xfff + (word >> 13 & 1)) >> 13;
  const U finite = word < 0x38800000 ? subnormal : smaller(normal, filled<U>(0x7c00));
  return cast<u16>((x != x ? filled<U>(0x7e00) : finite) | (bits_as<u32>(x) >> 31 << 15));
#endif
}

}  // namespace pf
