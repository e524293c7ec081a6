// Vector registers as a matrix unit, for an instruction that adds products of dwords to each lane.
#pragma once
#include "tiles.h"
#include "transpose.h"

namespace pf {

#ifndef PF_MODEL_OF_UNITS
PF_INLINE void accumulate_bf16(V& total, V a, V b) { asm volatile("vdpbf16ps %1, %2, %0" : "+v"(total) : "v"(a), "v"(b)); }
// The bytes of `a` are unsigned, and those of `b` signed.
PF_INLINE void accumulate_bytes(V& total, V a, V b) { asm volatile("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b)); }
#endif

template <int UNIT> PF_INLINE V add_interleaved(V a, V b) {
  return shuffle<Interleave<LANES, 4, UNIT, 0>>(a, b) + shuffle<Interleave<LANES, 4, UNIT, 1>>(a, b);
}

template <class W> PF_INLINE Vec<f32, 4> folded_to_four(W v) {
  constexpr int HALF = lanes_of<W> / 2;
  if constexpr (HALF == 2) return v;
  else return folded_to_four(slice<0, HALF>(v) + slice<HALF, HALF>(v));
}

// The sum of each one's lanes. They share their shuffles.
PF_INLINE Vec<f32, 4> four_sums(V a, V b, V c, V d) {
  return folded_to_four(add_interleaved<2>(add_interleaved<1>(a, b), add_interleaved<1>(c, d)));
}

template <MultiplyAdd ADD> struct Vectors {
  static constexpr int PANEL = pf::PANEL, LINES = 8 * TILE_ROWS, MOST_DOT_ROWS = LANES / 2, DOT_LINES = 4;
  static constexpr int HEIGHT = 512;  // the most rows that are kept
  static constexpr bool HOLDS_SUMS = false;

  // A panel that is narrow stays in L1.
  static i64 panel_for(i64 lanes) { return lanes <= LANES ? LANES : PANEL; }
  explicit Vectors(i64 panel) : is_narrow(panel == LANES) {}

  // With a narrow panel whole tiles are read and written: what lies past the last line reaches no sum that counts.
  void multiply(Matrix sums, bool adds, Matrix a, i64 lines, const f32* panel, i64 lanes, i64 depth, Ahead& ahead) const {
    if (is_narrow) tall_tiles<ADD, LANES>({sums, {a, depth}, panel, adds, blocks(lines, TALL_ROWS)}, ahead);
    else tiles_down<ADD>(sums, adds, {a, depth}, lines, panel, lanes, ahead);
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
  const bool is_narrow;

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
    for (int r = 0; r < ROWS; ++r) {
      V both[DOT_LINES];
#pragma GCC unroll 4
      for (int c = 0; c < DOT_LINES; ++c) both[c] = STEPS == 2 ? total[0][r][c] + total[STEPS - 1][r][c] : total[0][r][c];
      const auto four = four_sums(both[0], both[1], both[2], both[3]);
      store(sums.at(r, 0), adds ? four + load<4>(sums.at(r, 0), Full{}) : four, Full{});
    }
  }
};

constexpr u32 SIGN_BITS = 0x80808080;
PF_INLINE void accumulate_raised(V& total, V a, V b) { accumulate_bytes(total, bits_as<f32>(bits_as<u32>(a) ^ SIGN_BITS), b); }

// VNNI wants one operand unsigned. So the panel is raised by 128, and 128 times each line's sum is taken back.
struct Vnni : Vectors<accumulate_raised> {
  static constexpr int MOST_DOT_ROWS = 0;
  using Vectors::Vectors;

  void multiply(Matrix sums, bool adds, Matrix a, i64 lines, const f32* panel, i64 lanes, i64 depth, Ahead& ahead) const {
    constexpr int SOME = TALL_ROWS;
    alignas(64) f32 raised[SOME * PANEL];
    for (i64 first = 0; first < lines; first += SOME) {
      const i64 count = smaller<i64>(lines - first, SOME);
      Vectors::multiply({raised, PANEL}, false, a.from(first, 0), count, panel, lanes, depth, ahead);
      for (i64 line = 0; line < count; ++line) {
        const u32 excess = times_128(a.at(first + line, 0), depth);
        for (i64 lane = 0; lane < lanes; lane += LANES) {
          f32* const to = sums.at(first + line, lane);
          auto total = bits_as<u32>(load<LANES>(raised + line * PANEL + lane, Full{})) - excess;
          if (adds) total += bits_as<u32>(load<LANES>(to, Full{}));
          store(to, bits_as<f32>(total), Full{});
        }
      }
    }
  }

 private:
  static PF_INLINE u32 times_128(const f32* line, i64 depth) {
    V total = {};
    for (i64 k = 0; k < depth; k += LANES) accumulate_bytes(total, bits_as<f32>(splat<LANES>(SIGN_BITS)), load<LANES>(line + k, Full{}));
    return sum_of(bits_as<u32>(total));
  }
  template <class W> static PF_INLINE u32 sum_of(W v) {
    constexpr int HALF = lanes_of<W> / 2;
    if constexpr (HALF == 1) return v[0] + v[1];
    else return sum_of(slice<0, HALF>(v) + slice<HALF, HALF>(v));
  }
};

}  // namespace pf
