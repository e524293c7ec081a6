// Vector registers as a matrix unit, for an instruction that adds products of dwords to each lane.
#pragma once
#include "tiles.h"

namespace pf {

#ifndef PF_MODEL_OF_UNITS
PF_INLINE void accumulate_bf16(V& total, V a, V b) { asm volatile("vdpbf16ps %1, %2, %0" : "+v"(total) : "v"(a), "v"(b)); }
#endif

template <MultiplyAdd ADD> struct Vectors {
  static constexpr int PANEL = pf::PANEL, LINES = 8 * TILE_ROWS, MOST_DOT_ROWS = LANES / 2, DOT_LINES = 4;
  static constexpr bool HOLDS_SUMS = false;

  static i64 panel_for(i64) { return PANEL; }
  explicit Vectors(i64) {}

  static void multiply(Matrix sums, bool adds, Matrix a, i64 lines, const f32* panel, i64 lanes, i64 depth, Ahead& ahead) {
    tiles_down<ADD>(sums, adds, {a, depth}, lines, panel, lanes, ahead);
  }

  // For too few rows to fill a vector: lanes run along the depth of both operands.
  static void multiply_by_dots(Matrix sums, bool adds, Matrix rows, i64 count, Matrix lines, i64 depth) {
    constexpr int MOST = REGISTER_BYTES == 64 ? 4 : 2;
    for (i64 row = 0; row < count; row += MOST) {
      const i64 left = count - row;
      (left == 1 ? dots<1> : left == 2 ? dots<2> : dots<MOST>)(sums.from(row, 0), adds, rows.from(row, 0), lines, depth);
    }
  }

 private:
  template <int ROWS> static void dots(Matrix sums, bool adds, Matrix rows, Matrix lines, i64 depth) {
    constexpr int STEPS = ROWS == 1 ? 2 : 1;  // Enough sums to hide the instruction's latency.
    V total[STEPS][ROWS][DOT_LINES] = {};
    const auto step = [&](V(&into)[ROWS][DOT_LINES], i64 k) PF_LAMBDA {
      V weights[DOT_LINES];
#pragma GCC unroll 4
      for (int c = 0; c < DOT_LINES; ++c) weights[c] = load<LANES>(lines.at(c, k), Full{});
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; ++r) {
        const V x = load<LANES>(rows.at(r, k), Full{});
#pragma GCC unroll 4
        for (int c = 0; c < DOT_LINES; ++c) ADD(into[r][c], weights[c], x);
      }
    };
    i64 k = 0;
    for (; STEPS == 2 && k + 2 * LANES <= depth; k += 2 * LANES) step(total[0], k), step(total[STEPS - 1], k + LANES);
    for (; k < depth; k += LANES) step(total[0], k);
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
      for (int c = 0; c < DOT_LINES; ++c) {
        const V both = STEPS == 2 ? total[0][r][c] + total[STEPS - 1][r][c] : total[0][r][c];
        const f32 sum = across(both, [](auto x, auto y) PF_LAMBDA { return x + y; });
        *sums.at(r, c) = adds ? *sums.at(r, c) + sum : sum;
      }
  }
};

}  // namespace pf
