// Attention's two matmuls for a few queries, as in decoding. Packing the keys and values would cost
// more than multiplying them, so they are read where they lie, and widened in registers.
#pragma once
#include "packing.h"

namespace pf {

constexpr int QUERIES_AT_ONCE = 4;
constexpr i64 KEYS_AHEAD = 32;

// Lane i of the result is the sum of the lanes of `v[i]`.
template <int COUNT> PF_INLINE V sums_of_lanes(const V* v) {
  if constexpr (COUNT == 1) return v[0];
  else {
    const V a = sums_of_lanes<COUNT / 2>(v), b = sums_of_lanes<COUNT / 2>(v + COUNT / 2);
    return shuffle<Ramp<0, 2>>(a, b) + shuffle<Ramp<1, 2>>(a, b);
  }
}

// Stores ROWS rows of scores, each up to a whole vector past `count`.
template <int ROWS> PF_OUTLINED void score_keys(Matrix scores, Matrix queries, const Operand k, i64 step, i64 count, i64 depth) {
  constexpr int KEYS = LANES / ROWS;
  k.with_loads([&](auto vector_at) PF_LAMBDA {
    for (i64 first = 0; first < count; first += KEYS) {
      V total[ROWS * KEYS] = {};
      sweep<LANES, true>(0, depth, [&](i64 d, auto where) PF_LAMBDA {
#pragma GCC unroll 16
        for (int key = 0; key < KEYS; ++key) {
          const i64 at = smaller(first + key, count - 1) * step + d;
          prefetch((k + (at + KEYS_AHEAD * step)).data);
          const V part = vector_at(at, where);
#pragma GCC unroll 4
          for (int row = 0; row < ROWS; ++row) accumulate(total[row * KEYS + key], part, load<LANES>(queries.at(row, d), Full{}));
        }
      });
      const V all = sums_of_lanes<LANES>(total);
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row) __builtin_memcpy(scores.at(row, first), reinterpret_cast<const f32*>(&all) + row * KEYS, 4 * KEYS);
    }
  });
}

// Adds to ROWS rows of `sums`, each of whole panels. `width` is a multiple of LANES.
template <int ROWS> PF_OUTLINED void weigh_values(Matrix weights, Matrix sums, const Operand v, i64 step, i64 count, i64 width) {
  v.with_loads([&](auto vector_at) PF_LAMBDA {
    for (i64 first = 0; first < width; first += PANEL) {
      V total[ROWS][TILE_VECTORS] = {};
      for (i64 key = 0; key < count; ++key)
#pragma GCC unroll 4
        for (int part = 0; part < TILE_VECTORS; ++part) {
          const i64 at = key * step + smaller(first + part * LANES, width - LANES);
          prefetch((v + (at + KEYS_AHEAD * step)).data);
          const V value = vector_at(at, Full{});
#pragma GCC unroll 4
          for (int row = 0; row < ROWS; ++row) accumulate(total[row][part], value, splat<LANES>(*weights.at(row, key)));
        }
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
        for (int part = 0; part < TILE_VECTORS; ++part) store<Add>(sums.at(row, first + part * LANES), total[row][part], Full{});
    }
  });
}

}  // namespace pf
