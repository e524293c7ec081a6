// Reductions and scans. A `State` is a generated struct of vectors s0, s1, ... with the members
//   identity(), join(later), step(element) and zip(other, f),
// where `step` is a join that may assume that the element comes after all that it holds.
// PLAIN says that a join is one operation.
#pragma once
#include "access.h"

namespace pf {

template <class State, class Where> PF_INLINE State or_identity(State x, Where where) {
  if constexpr (same<Where, Full>) return x;
  else {
    const auto m = as_mask<State::LANES>(where);
    return x.zip(State::identity(), [&](auto a, auto b) PF_LAMBDA { return select(m, a, b); });
  }
}

// DEPTH partial results that are used in rotation, so that a step need not wait for the one before it.
// Rotating them costs register moves, which are free, where unrolling would cost compile time.
template <class State, int DEPTH> struct Accumulator {
  State part[DEPTH];

  PF_INLINE Accumulator() { clear(); }
  PF_INLINE void clear() {
#pragma GCC unroll 8
    for (int i = 0; i < DEPTH; ++i) part[i] = State::identity();
  }
  PF_INLINE void rotate_in(State newest) {
#pragma GCC unroll 8
    for (int i = 1; i < DEPTH; ++i) part[i - 1] = part[i];
    part[DEPTH - 1] = newest;
  }
  PF_INLINE void add(State x, Full) { rotate_in(part[0].step(x)); }
  PF_INLINE void add(State x, Part where) { part[0] = part[0].join(or_identity(x, where)); }
  PF_INLINE State drain() {
    State total = part[0];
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
template <class State, int DEPTH> struct Welford {
  using V = decltype(State::s0);
  Accumulator<State, DEPTH> full;
  State ragged = State::identity();
  u32 steps = 0;

  PF_INLINE void add(State x, Full) {
    const State old = full.part[0];
    const V share = filled<V>(Reciprocals<Element<V>>::of_next[steps++ / DEPTH]);
    const V delta = x.s0 - old.s0, mean = fma(delta, share, old.s0);
    full.rotate_in({mean, fma(delta, x.s0 - mean, old.s1), old.s2});
  }
  PF_INLINE void add(State x, Part where) { ragged = ragged.join(or_identity(x, where)); }
  PF_INLINE State drain() {
#pragma GCC unroll 8
    for (int i = 0; i < DEPTH; ++i) full.part[i].s2 = filled<V>((steps + i) / DEPTH);
    const State total = full.drain().join(ragged);
    ragged = State::identity();
    steps = 0;
    return total;
  }
};

// Joins blocks pairwise, as a binary counter carries, so rounding errors grow with log(count).
template <class State, int LEVELS> struct Cascade {
  u64 count = 0;
  State level[LEVELS];

  PF_INLINE void push(State x) {
    int at = 0;
    for (; at < LEVELS && (count >> at & 1); ++at) x = level[at].join(x);
    // Past the last level, the top one goes on accumulating.
    at = smaller(at, LEVELS - 1);
    level[at] = x;
    count = (count >> at | 1) << at;
  }
  PF_INLINE State total() const {
    State x = State::identity();
    for (u64 left = count; left; left &= left - 1) x = level[__builtin_ctzll(left)].join(x);
    return x;
  }
};

template <int DISTANCE> struct Swap { static constexpr int from(int i) { return i ^ DISTANCE; } };

// The join of all lanes, in the first.
template <class State, int DISTANCE = State::LANES / 2> PF_INLINE State across_lanes(State x) {
  if constexpr (DISTANCE == 0) return x;
  else {
    const State other = x.zip(x, [](auto a, auto) PF_LAMBDA { return shuffle<Swap<DISTANCE>>(a, a); });
    return across_lanes<State, DISTANCE / 2>(x.join(other));
  }
}

// An inclusive scan across the lanes, each of which already joins the DISTANCE - 1 before it.
template <int DISTANCE, class State> PF_INLINE State prefixes(State x) {
  if constexpr (DISTANCE >= State::LANES) return x;
  else {
    const State earlier = State::identity().zip(x, [](auto a, auto b) PF_LAMBDA {
      return shuffle<Ramp<State::LANES - DISTANCE, 1>>(a, b);
    });
    return prefixes<2 * DISTANCE>(earlier.join(x));
  }
}

// A scan along the lanes. Those past the end of the loop come last, and so harm no others.
template <class State> struct Running {
  State carry = State::identity();

  PF_INLINE State next(State x) {
    const State own = prefixes<1>(x), result = carry.join(own);
    // A plain join is repeated, so that the next vector need not wait for a shuffle too.
    carry = State::PLAIN ? carry.join(last(own)) : last(result);
    return result;
  }
  static PF_INLINE State last(State x) {
    if constexpr (State::LANES == 1) return x;
    else return x.zip(x, [](auto a, auto) PF_LAMBDA { return shuffle<Ramp<State::LANES - 1, 0>>(a, a); });
  }
};

// An independent scan in each lane.
template <class State> struct RunningLanes {
  State carry = State::identity();

  PF_INLINE State next(State x) { return carry = carry.join(x); }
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
