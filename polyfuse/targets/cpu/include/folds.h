// Reductions and scans. A `Fold` is a generated struct of vectors s0, s1, ... with the members
//   identity(), join(later), step(element) and zip(other, f),
// where `step` is a join that may assume that the element comes after all that it holds.
// PLAIN says that a join is one operation.
#pragma once
#include "access.h"

namespace pf {

template <class Fold, class Where> PF_INLINE Fold or_identity(Fold x, Where where) {
  if constexpr (same<Where, Full>) return x;
  else {
    const auto m = as_mask<Fold::LANES>(where);
    return x.zip(Fold::identity(), [&](auto a, auto b) PF_LAMBDA { return select(m, a, b); });
  }
}

// DEPTH partial results that are used in rotation, so that a step need not wait for the one before it.
// Rotating them costs register moves, which are free, where unrolling would cost compile time.
template <class Fold, int DEPTH> struct Accumulator {
  Fold part[DEPTH];

  PF_INLINE Accumulator() { clear(); }
  PF_INLINE void clear() {
#pragma GCC unroll 8
    for (int i = 0; i < DEPTH; ++i) part[i] = Fold::identity();
  }
  PF_INLINE void rotate_in(Fold newest) {
#pragma GCC unroll 8
    for (int i = 1; i < DEPTH; ++i) part[i - 1] = part[i];
    part[DEPTH - 1] = newest;
  }
  PF_INLINE void add(Fold x, Full) { rotate_in(part[0].step(x)); }
  PF_INLINE void add(Fold x, Part where) { part[0] = part[0].join(or_identity(x, where)); }
  PF_INLINE Fold drain() {
    Fold total = part[0];
#pragma GCC unroll 8
    for (int i = 1; i < DEPTH; ++i) total = total.join(part[i]);
    clear();
    return total;
  }
};

// No accumulator takes this many steps without being drained.
constexpr int MOST_STEPS = 256;
template <class T, class = LanesUpTo<MOST_STEPS>> struct Reciprocals;
template <class T, int... I> struct Reciprocals<T, Lanes<I...>> {
  static constexpr T of_next[] = {T(1) / T(I + 1)...};
};

// (mean, squared deviations, count) of single elements. All lanes of a full vector have the same
// count, so Welford's division is a look-up.
template <class Fold, int DEPTH> struct Welford {
  using V = decltype(Fold::s0);
  Accumulator<Fold, DEPTH> full;
  Fold ragged = Fold::identity();
  u32 steps = 0;

  PF_INLINE void add(Fold x, Full) {
    const Fold old = full.part[0];
    const V share = filled<V>(Reciprocals<Element<V>>::of_next[steps++ / DEPTH]);
    const V delta = x.s0 - old.s0, mean = fma(delta, share, old.s0);
    full.rotate_in({mean, fma(delta, x.s0 - mean, old.s1), old.s2});
  }
  PF_INLINE void add(Fold x, Part where) { ragged = ragged.join(or_identity(x, where)); }
  PF_INLINE Fold drain() {
#pragma GCC unroll 8
    for (int i = 0; i < DEPTH; ++i) full.part[i].s2 = filled<V>((steps + i) / DEPTH);
    const Fold total = full.drain().join(ragged);
    ragged = Fold::identity();
    steps = 0;
    return total;
  }
};

// Joins blocks pairwise, as a binary counter carries, so rounding errors grow with log(count).
template <class Fold, int LEVELS> struct Cascade {
  u64 count = 0;
  Fold level[LEVELS];

  PF_INLINE void push(Fold x) {
    int at = 0;
    for (; at < LEVELS && (count >> at & 1); ++at) x = level[at].join(x);
    // Past the last level, the top one goes on accumulating.
    at = smaller(at, LEVELS - 1);
    level[at] = x;
    count = (count >> at | 1) << at;
  }
  PF_INLINE Fold total() const {
    Fold x = Fold::identity();
    for (u64 left = count; left; left &= left - 1) x = level[__builtin_ctzll(left)].join(x);
    return x;
  }
};

template <int DISTANCE> struct Swap { static constexpr int from(int i) { return i ^ DISTANCE; } };

// The join of all lanes, in the first.
template <class Fold, int DISTANCE = Fold::LANES / 2> PF_INLINE Fold across_lanes(Fold x) {
  if constexpr (DISTANCE == 0) return x;
  else {
    const Fold other = x.zip(x, [](auto a, auto) PF_LAMBDA { return shuffle<Swap<DISTANCE>>(a, a); });
    return across_lanes<Fold, DISTANCE / 2>(x.join(other));
  }
}

// An inclusive scan across the lanes, each of which already joins the DISTANCE - 1 before it.
template <int DISTANCE, class Fold> PF_INLINE Fold prefixes(Fold x) {
  if constexpr (DISTANCE >= Fold::LANES) return x;
  else {
    const Fold earlier = Fold::identity().zip(x, [](auto a, auto b) PF_LAMBDA {
      return shuffle<Ramp<Fold::LANES - DISTANCE, 1>>(a, b);
    });
    return prefixes<2 * DISTANCE>(earlier.join(x));
  }
}

// A scan along the lanes. Those past the end of the loop come last, and so harm no others.
template <class Fold> struct Running {
  Fold carry = Fold::identity();

  PF_INLINE Fold next(Fold x) {
    const Fold own = prefixes<1>(x), result = carry.join(own);
    // A plain join is repeated, so that the next vector need not wait for a shuffle too.
    carry = Fold::PLAIN ? carry.join(last(own)) : last(result);
    return result;
  }
  static PF_INLINE Fold last(Fold x) {
    if constexpr (Fold::LANES == 1) return x;
    else return x.zip(x, [](auto a, auto) PF_LAMBDA { return shuffle<Ramp<Fold::LANES - 1, 0>>(a, a); });
  }
};

// An independent scan in each lane.
template <class Fold> struct RunningLanes {
  Fold carry = Fold::identity();

  PF_INLINE Fold next(Fold x) { return carry = carry.join(x); }
};

// Runs a vector of f32 through the scans of f64 that take its lower and upper half.
template <class Scan, class V> PF_INLINE V scan_in_f64(Scan& lower, Scan& upper, V x) {
  constexpr int N = decltype(lower.carry)::LANES;
  if constexpr (N == lanes_of<V>) return cast<f32>(lower.next({cast<f64>(x)}).s0);
  else {
    const auto first = cast<f32>(lower.next({cast<f64>(slice<0, N>(x))}).s0);
    return concatenate(first, cast<f32>(upper.next({cast<f64>(slice<N, N>(x))}).s0));
  }
}

}  // namespace pf
