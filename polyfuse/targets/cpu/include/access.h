// Loads and stores. The last argument, `where`, says which lanes touch memory: `Full`, the
// `Part` at the end of a loop, or a mask. The other lanes load 0, and their addresses may be wild.
//
// Assembly that touches memory is volatile and clobbers it: with operands alone, GCC 12 takes a
// function whose only store is masked for one without effects, and drops the call.
#pragma once
#include "simd.h"

namespace pf {

struct Full { int copy = 0; };  // which vector of an unrolled loop's step this is
struct Part {
  int count;
  static constexpr int copy = 0;
};
struct Bits { u32 set; };  // only for AVX-512's loads

template <int N> PF_INLINE Mask<N> as_mask(Full) { return ~Mask<N>{}; }
template <int N> PF_INLINE Mask<N> as_mask(Mask<N> m) { return m; }
template <int N> PF_INLINE Mask<N> as_mask(Part part) {
  using T = Element<Mask<N>>;
  return mask(iota<T, N>() < T(part.count));
}
template <int N> PF_INLINE u32 as_bits(Full) { return (1u << N) - 1; }
template <int N> PF_INLINE u32 as_bits(Part part) { return (1u << part.count) - 1; }
template <int N> PF_INLINE u32 as_bits(Bits bits) { return bits.set; }
template <int N> PF_INLINE u32 as_bits(Mask<N> m) { return mask_bits(m); }
template <class Where, class M> PF_INLINE M both(Where where, M m) {
  return as_mask<lanes_of<M>>(where) & m;
}

// Calls `body(position, where)` for each vector of [first, last). Unless RAGGED, all are full.
template <int N, bool RAGGED, int UNROLL_FACTOR = 1, class Body> PF_INLINE void sweep(i64 first, i64 last, Body body) {
  i64 at = first;
  if constexpr (UNROLL_FACTOR > 1) {
#pragma GCC unroll 1
    for (; at + UNROLL_FACTOR * N <= last; at += UNROLL_FACTOR * N)
#pragma GCC unroll 8
      for (int copy = 0; copy < UNROLL_FACTOR; ++copy) body(at + copy * N, Full{copy});
  }
#pragma GCC unroll 1
  for (; at + N <= last; at += N) body(at, Full{});
  if constexpr (RAGGED)
    if (at < last) body(at, Part{int(last - at)});
}

// The same, but the full vectors start where `target + position` is aligned for them.
template <int N, class T, class Body> PF_INLINE void sweep_aligned(const T* target, i64 first, i64 last, Body body) {
  const i64 head = -(reinterpret_cast<u64>(target + first) / sizeof(T)) % N;
  for (i64 at = first, end = smaller(first + head, last); at < last; end = last) {
    if (at < end) body(at, Part{int(end - at)});
#pragma GCC unroll 1
    for (at = end; at + N <= last; at += N) body(at, Full{});
  }
}

// How a store joins its value with what is there.
struct Set { template <class V> static PF_INLINE V join(V, V value) { return value; } };
struct Add { template <class V> static PF_INLINE V join(V old, V value) { return old + value; } };
struct Mul { template <class V> static PF_INLINE V join(V old, V value) { return old * value; } };
struct Min { template <class V> static PF_INLINE V join(V old, V value) { return min(old, value); } };
struct Max { template <class V> static PF_INLINE V join(V old, V value) { return max(old, value); } };

template <int N, class T, class Offsets>
PF_INLINE Vec<T, N> load_lanes(const T* p, Offsets offsets, u32 bits) {
  Vec<T, N> v{};
  for (; bits; bits &= bits - 1) v[__builtin_ctz(bits)] = p[offsets[__builtin_ctz(bits)]];
  return v;
}

// Lanes are stored in order, so those that collide act as a scalar loop would.
template <class Mode, class T, class Offsets, class V>
PF_INLINE void store_lanes(T* p, Offsets offsets, V v, u32 bits) {
  for (; bits; bits &= bits - 1) {
    T& element = p[offsets[__builtin_ctz(bits)]];
    element = Mode::join(element, T(v[__builtin_ctz(bits)]));
  }
}

struct Consecutive { PF_INLINE int operator[](int lane) const { return lane; } };
struct Strided {
  i64 stride;
  PF_INLINE i64 operator[](int lane) const { return lane * stride; }
};

#define PF_BY_SIZE(STATEMENT)                           \
  if constexpr (sizeof(T) == 1) STATEMENT("8");         \
  else if constexpr (sizeof(T) == 2) STATEMENT("16");   \
  else if constexpr (sizeof(T) == 4) STATEMENT("32");   \
  else STATEMENT("64")

template <int N, class T, class Where> PF_INLINE Vec<T, N> load(const T* p, Where where) {
  if constexpr (same<Where, Full>) {
    Vec<T, N> v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
  } else {
    Padded<T, N> v;
#if PF_AVX512
    const u16 bits = as_bits<N>(where);
#define PF_LOAD(SIZE) \
  asm volatile("vmovdqu" SIZE " %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*p), "Yk"(bits) : "memory")
    PF_BY_SIZE(PF_LOAD);
    return slice<0, N>(v);
#else
#if PF_AVX2
    if constexpr (sizeof(T) >= 4) {
      const auto m = cast<Int<T>>(as_mask<N>(where));
      asm volatile("vpmaskmovd %1, %2, %0" : "=x"(v) : "m"(*p), "x"(m) : "memory");
      return v;
    }
#endif
    const u32 bits = as_bits<N>(where);
    return bits == as_bits<N>(Full{}) ? load<N>(p, Full{}) : load_lanes<N>(p, Consecutive{}, bits);
#endif
  }
}

// The lanes from `first` on, as those of a vector of N.
template <int N> PF_INLINE Full lanes_from(int, Full where) { return where; }
template <int N> PF_INLINE Part lanes_from(int first, Part where) { return {larger(smaller(where.count - first, N), 0)}; }

template <class Mode = Set, class T, class V, class Where>
PF_INLINE void store(T* p, V v, Where where) {
  constexpr int N = lanes_of<V>;
  if constexpr (!same<Mode, Set>) store(p, Mode::join(load<N>(p, where), v), where);
  else if constexpr (sizeof(V) > REGISTER_BYTES) {
    const auto [lower, upper] = bit_cast<Halves<V>>(v);
    store(p, lower, lanes_from<N / 2>(0, where));
    store(p + N / 2, upper, lanes_from<N / 2>(N / 2, where));
  } else if constexpr (same<Where, Full>) __builtin_memcpy(p, &v, sizeof v);
  else {
#if PF_AVX512
    const u16 bits = as_bits<N>(where);
#define PF_STORE(SIZE) \
  asm volatile("vmovdqu" SIZE " %1, %0%{%2%}" : "+m"(*p) : "v"(padded(v)), "Yk"(bits) : "memory")
    PF_BY_SIZE(PF_STORE);
#else
#if PF_AVX2
    if constexpr (sizeof(T) >= 4) {
      const auto m = cast<Int<T>>(as_mask<N>(where));
      asm volatile("vpmaskmovd %1, %2, %0" : "+m"(*p) : "x"(v), "x"(m) : "memory");
      return;
    }
#endif
    const u32 bits = as_bits<N>(where);
    if (bits == as_bits<N>(Full{})) store(p, v, Full{});
    else store_lanes<Set>(p, Consecutive{}, v, bits);
#endif
  }
}

// A non-temporal store, if the vector is full and aligned. Call `fence_nontemporal` after the last one.
template <class T, class V, class Where> PF_INLINE void store_nontemporal(T* p, V v, Where where) {
#if PF_AVX
  if constexpr (same<Where, Full> && sizeof(V) > REGISTER_BYTES) {
    const auto [lower, upper] = bit_cast<Halves<V>>(v);
    return store_nontemporal(p, lower, where), store_nontemporal(p + lanes_of<V> / 2, upper, where);
  } else if constexpr (same<Where, Full> && sizeof(V) >= 16) {
    if (reinterpret_cast<u64>(p) % sizeof(V) == 0) {
      asm volatile("vmovntps %1, %0" : "=m"(*reinterpret_cast<V*>(p)) : "v"(v) : "memory");
      return;
    }
  }
#endif
  store(p, v, where);
}
PF_INLINE void fence_nontemporal() {
#if PF_AVX
  asm volatile("sfence" ::: "memory");
#endif
}

// Into the second-level cache, which can have many more lines in flight than the first.
PF_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }
template <int N, class T, class Where> PF_INLINE void prefetch(const T* p, Where where) {
  if (where.copy * N * sizeof(T) % 64 == 0) prefetch(p);  // Once a line is enough.
}

template <class T, class Offsets, class Where>
PF_INLINE auto gather(const T* p, Offsets offsets, Where where) {
  constexpr int N = lanes_of<Offsets>;
#if PF_AVX
  if constexpr (sizeof(T) >= 4) {
    Vec<T, N> v{};
#if PF_AVX512
    u16 left = as_bits<N>(where);
#define PF_GATHER(KIND, SCALE) \
  asm volatile("vpgather" KIND " (%2,%3," SCALE "), %0%{%1%}" : "+&v"(v), "+Yk"(left) : "r"(p), "v"(offsets) : "memory")
#else
    auto left = cast<Int<T>>(as_mask<N>(where));
#define PF_GATHER(KIND, SCALE) \
  asm volatile("vpgather" KIND " %1, (%2,%3," SCALE "), %0" : "+&x"(v), "+&x"(left) : "r"(p), "x"(offsets) : "memory")
#endif
    if constexpr (sizeof(Element<Offsets>) == 4 && sizeof(T) == 4) PF_GATHER("dd", "4");
    else if constexpr (sizeof(Element<Offsets>) == 4) PF_GATHER("dq", "8");
    else if constexpr (sizeof(T) == 4) PF_GATHER("qd", "4");
    else PF_GATHER("qq", "8");
    return v;
  }
#endif
  return load_lanes<N>(p, offsets, as_bits<N>(where));
}

// A gather by offsets that lie close together in most vectors, as those of padding and resampling do.
// All from the first lane that is loaded up to `end` may be read.
template <class T, class Offsets, class Where>
PF_INLINE auto gather_runs(const T* p, Offsets offsets, Where where, const T* end) {
  constexpr int N = lanes_of<Offsets>;
  const u32 active = as_bits<N>(where);
#if PF_AVX
  if constexpr (sizeof(T) <= 4 && sizeof offsets == REGISTER_BYTES && N * 4 == REGISTER_BYTES) {
    constexpr bool IS_PREFIX = same<Where, Full> || same<Where, Part>;
    const i32 first = offsets[IS_PREFIX ? 0 : __builtin_ctz(active | 1u << (N - 1))];
    const auto picks = bits_as<u32>(offsets) - u32(first);
    const auto lie_within = [&](u32 length) PF_LAMBDA {
      return active && !(as_bits<N>(mask(picks >= length)) & active) && end - (p + first) >= length;
    };
    const auto picked_from = [&](int start) PF_LAMBDA {
      auto v = cast<i32>(bits_as<Int<T>>(load<N>(p + first + start, Full{})));
      asm("vpermd %0, %1, %0" : "+v"(v) : "v"(picks));
      return v;
    };
    const auto masked = [&](auto v) PF_LAMBDA {
      if constexpr (!same<Where, Full>) v &= as_mask<N>(where);
      return bits_as<T>(cast<Int<T>>(v));
    };
    if (!PF_UNLIKELY(!lie_within(N))) return masked(picked_from(0));
    if (lie_within(2 * N)) return masked(picks < u32(N) ? picked_from(0) : picked_from(N));
  }
#endif
  const Offsets steps = offsets - offsets[0];
  if (!any(steps != iota<Element<Offsets>, N>())) return load<N>(p + offsets[0], where);
  if constexpr (same<Where, Full>) {
    if (!any(steps != 0)) return splat<N>(p[offsets[0]]);
  }
  if (!active) return Vec<T, N>{};
  // Such offsets move on through the buffer, but a gather does not start the hardware's prefetcher.
  for (int lane = 0; lane < N; lane += 4) prefetch(p + offsets[lane] + 4096 / sizeof(T));
  return gather(p, offsets, where);
}

// Lane i has element `(at + i) / TIMES`, as with packed words and the scales of groups.
// `at` is not negative, and `where` is `Full` or a `Part`.
template <int N, int TIMES, class T, class Where> PF_INLINE Vec<T, N> load_repeated(const T* p, i64 at, Where where) {
  static_assert(2 * TIMES >= N, "a vector spans at most three elements");
  const u32 active = as_bits<N>(where), phase = u64(at) % TIMES;
  if (!active) return Vec<T, N>{};
  const u32 last = (phase + 31 - __builtin_clz(active)) / TIMES;
  const auto lane = iota<i32, N>() + i32(phase);
  p += u64(at) / TIMES;
  auto v = select(mask(lane < TIMES), splat<N>(p[0]), splat<N>(p[last > 0]));
  if (PF_UNLIKELY(last == 2)) v = select(mask(lane < 2 * TIMES), v, splat<N>(p[2]));
  return same<Where, Full> ? v : select(as_mask<N>(where), v, Vec<T, N>{});
}

// Brings in the lanes that lie in the vector at offset FIRST, and keeps the others.
template <int N, int STRIDE, int FIRST> struct Pick {
  static constexpr int from(int i) {
    return i * STRIDE >= FIRST && i * STRIDE < FIRST + N ? N + i * STRIDE - FIRST : i;
  }
};
template <int N, int STRIDE> struct PickFirst {
  static constexpr int from(int i) { return i * STRIDE < N ? i * STRIDE : -1; }
};
template <int N, int STRIDE, class T, int... K> PF_INLINE auto pick_strided(const T* p, Lanes<K...>) {
  // The last vector ends at the last lane's element: what follows it may not be readable.
  constexpr int LAST = (N - 1) * STRIDE + 1 - N;
  Vec<T, N> v = load<N>(p, Full{});
  v = shuffle<PickFirst<N, STRIDE>>(v, v);
  ((v = shuffle<Pick<N, STRIDE, (K * N + N < LAST ? K * N + N : LAST)>>(
        v, load<N>(p + (K * N + N < LAST ? K * N + N : LAST), Full{}))), ...);
  return v;
}

#if PF_AVX512
template <int N, int STRIDE, class T, int... K>
PF_INLINE auto pick_strided(const T* p, u32 bits, Lanes<K...>) {
  constexpr u64 EVERY_STRIDE = STRIDE == 2 ? 0x55555555 : STRIDE == 3 ? 0x249249249249 : 0x1111111111111111;
  const u64 wanted = __builtin_ia32_pdep_di(bits, EVERY_STRIDE);
  const auto part = [&](int k) PF_LAMBDA { return load<N>(p + k * N, Bits{u32(wanted >> k * N) & as_bits<N>(Full{})}); };
  Vec<T, N> v = part(0);
  v = shuffle<PickFirst<N, STRIDE>>(v, v);
  ((v = shuffle<Pick<N, STRIDE, K * N + N>>(v, part(K + 1))), ...);
  return v;
}
#endif

// A load with a small constant stride, by whole vectors and shuffles.
template <int N, int STRIDE, class T, class Where>
PF_INLINE Vec<T, N> load_every(const T* p, Where where) {
  using V = Vec<T, N>;
  const u32 bits = as_bits<N>(where);
  if constexpr (STRIDE == 0) {
    return bits ? select(as_mask<N>(where), splat<N>(*p), V{}) : V{};
  } else if constexpr (STRIDE == -1) {
    if constexpr (same<Where, Full>) return reverse(load<N>(p - (N - 1), where));
    else return bits ? reverse(load<N>(p - (N - 1), reverse(as_mask<N>(where)))) : V{};
  } else {
#if PF_AVX512
    if constexpr (!same<Where, Full> && STRIDE <= 4) return pick_strided<N, STRIDE>(p, bits, LanesUpTo<STRIDE - 1>{});
#endif
    if (bits == as_bits<N>(Full{})) return pick_strided<N, STRIDE>(p, LanesUpTo<STRIDE - 1>{});
    return bits ? gather(p, iota<i32, N>() * STRIDE, where) : V{};
  }
}

template <class Mode = Set, class T, class Offsets, class V, class Where>
PF_INLINE void scatter(T* p, Offsets offsets, V v, Where where) {
  constexpr int N = lanes_of<V>;
  if constexpr (same<Where, Full>) {
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) p[offsets[i]] = Mode::join(p[offsets[i]], T(v[i]));
  } else if (const u32 bits = as_bits<N>(where); PF_UNLIKELY(bits)) {
    store_lanes<Mode>(p, offsets, v, bits);
  }
}

template <int N, int STRIDE, int K> struct Spread {
  static constexpr int from(int i) { return (K * N + i) % STRIDE ? -1 : (K * N + i) / STRIDE; }
};
template <int STRIDE, class T, class V, int... K> PF_INLINE void spread_strided(T* p, V v, Lanes<K...>) {
  constexpr int N = lanes_of<V>;
  const auto lane = iota<Element<Mask<N>>, N>();
  (store(p + K * N, shuffle<Spread<N, STRIDE, K>>(v, v), mask((lane + K * N) % STRIDE == 0)), ...);
}

// A store with a small constant stride, by shuffles and masked stores where those are cheap.
template <int STRIDE, class T, class V, class Where> PF_INLINE void store_every(T* p, V v, Where where) {
  constexpr int N = lanes_of<V>;
  constexpr bool CHEAP = REGISTER_BYTES == 64 || (REGISTER_BYTES == 32 && sizeof(T) == 4);
  if (as_bits<N>(where) != as_bits<N>(Full{})) store_lanes<Set>(p, Strided{STRIDE}, v, as_bits<N>(where));
  else if constexpr (STRIDE == -1) store(p - (N - 1), reverse(v), Full{});
  else if constexpr (CHEAP) spread_strided<STRIDE>(p, v, LanesUpTo<STRIDE>{});
  else scatter(p, Strided{STRIDE}, v, Full{});
}

// Vector K of COUNT interleaved sources, as it takes its lanes from source number FROM.
// The first source is the one that the others are brought into.
template <int N, int COUNT, int K, int FROM> struct InterleaveSources {
  static constexpr int from(int i) {
    const int at = K * N + i;
    return at % COUNT == FROM ? N + at / COUNT : FROM == 1 ? at / COUNT : i;
  }
};
template <int K, class V, int COUNT, int... FROM> PF_INLINE V interleaved(const V (&sources)[COUNT], Lanes<FROM...>) {
  V v = sources[0];
  ((v = shuffle<InterleaveSources<lanes_of<V>, COUNT, K, FROM + 1>>(v, sources[FROM + 1])), ...);
  return v;
}
template <class T, class V, int COUNT, class Where, int... K>
PF_INLINE void store_interleaved_parts(T* p, const V (&sources)[COUNT], Where where, Lanes<K...>) {
  constexpr int N = lanes_of<V>;
  const auto part = [&](int k) PF_LAMBDA {
    if constexpr (same<Where, Full>) return where;
    else return Part{larger(smaller(where.count * COUNT - k * N, N), 0)};
  };
  (store(p + K * N, interleaved<K>(sources, LanesUpTo<COUNT - 1>{}), part(K)), ...);
}

// Stores the first lane of each vector, then the second of each, and so on.
template <class T, class Where, class V, class... Rest> PF_INLINE void store_interleaved(T* p, Where where, V first, Rest... rest) {
  const V sources[] = {first, rest...};
  store_interleaved_parts(p, sources, where, LanesUpTo<1 + sizeof...(rest)>{});
}

}  // namespace pf
