// The innermost loop of a matrix product: a tile of sums that stays in registers.
#pragma once
#include "product.h"

namespace pf {

constexpr int LANES = REGISTER_BYTES / 4;
constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = REGISTER_BYTES == 64 ? 4 : 2;  // AVX-512 has twice the registers.
constexpr int PANEL = TILE_VECTORS * LANES;
constexpr int LINE = 16;  // floats in a cache line
using V = Vec<f32, LANES>;

struct Matrix {
  f32* data;
  i64 stride;
  PF_INLINE f32* at(i64 row, i64 column) const { return data + row * stride + column; }
  PF_INLINE Matrix from(i64 row, i64 column) const { return {at(row, column), stride}; }
};

PF_INLINE i64 rounded_up(i64 count, i64 unit) { return blocks(count, unit) * unit; }

// The size of even blocks of at most about `most`, in whole multiples of `unit`.
PF_INLINE i64 even_block(i64 extent, i64 most, i64 unit) {
  return rounded_up(blocks(extent, blocks(extent, most)), unit);
}

// Cache lines that will be needed next, fetched one at a time while the multipliers are busy.
struct Ahead {
  const f32* line = nullptr;
  i64 runs = 0, run_lines = 0, gap = 0, left = 0;

  static PF_INLINE Ahead of(const f32* start, i64 runs, i64 length, i64 stride) {
    const bool aligned = reinterpret_cast<u64>(start) % 64 == 0 && stride % LINE == 0;
    const i64 lines = blocks(length, LINE) + !aligned;
    return {start, length > 0 ? larger(runs, i64(0)) : 0, lines, stride - lines * LINE, lines};
  }
  PF_INLINE void fetch() {
    if (runs == 0) return;
    prefetch(line);
    line += LINE;
    if (--left == 0) left = run_lines, line += gap, --runs;
  }
};

// In assembly, so that each sum keeps its register: a compiler left to choose moves and spills them.
PF_INLINE void accumulate(V& total, V a, V b) {
#if PF_AVX
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(total) : "v"(a), "v"(b));
#else
  total = fma(a, b, total);
#endif
}

// `sums = a b`, or `sums += a b`. Each element of `a` is broadcast from where it lies; `panel`
// holds the rows of b, PANEL apart.
template <int ROWS, int VECTORS>
PF_OUTLINED void tile(Matrix sums, bool adds, Matrix a, const f32* panel, i64 depth, Ahead& next) {
  V total[ROWS][VECTORS] = {};
  Ahead ahead = next;
  const f32* rows[ROWS];
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row) rows[row] = a.at(row, depth), __builtin_prefetch(sums.at(row, 0));
  i64 at = -depth;
  const auto step = [&](int k) PF_LAMBDA {
    V b[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) b[v] = load<LANES>(panel + k * PANEL + v * LANES, Full{});
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      const V factor = splat<LANES>((rows[row] + k)[at]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) accumulate(total[row][v], b[v], factor);
    }
    asm volatile("" ::: "memory");  // Overlapping the steps would spill the sums.
  };
#pragma GCC unroll 1
  for (; at <= -4; at += 4, panel += 4 * PANEL) {
    ahead.fetch();
    step(0), step(1), step(2), step(3);
  }
#pragma GCC unroll 1
  for (; at < 0; ++at, panel += PANEL) step(0);
  const auto each = [&](auto finish) PF_LAMBDA {
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) finish(sums.at(row, v * LANES), total[row][v]);
  };
  if (adds) each([](f32* to, V value) PF_LAMBDA { store<Add>(to, value, Full{}); });
  else each([](f32* to, V value) PF_LAMBDA { store(to, value, Full{}); });
  next = ahead;
}

using Tile = void (*)(Matrix, bool, Matrix, const f32*, i64, Ahead&);

template <int... I> PF_INLINE Tile tile_numbered(i64 number, Lanes<I...>) {
  static constexpr Tile TILES[] = {tile<I / TILE_VECTORS + 1, I % TILE_VECTORS + 1>...};
  return TILES[number];
}

// The tile for as many of these rows and columns as fit. It stores whole vectors.
PF_INLINE Tile tile_for(i64 rows, i64 columns) {
  const i64 vectors = blocks(smaller(columns, i64(PANEL)), LANES);
  const i64 number = (smaller(rows, i64(TILE_ROWS)) - 1) * TILE_VECTORS + vectors - 1;
  return tile_numbered(number, LanesUpTo<TILE_ROWS * TILE_VECTORS>{});
}

// `to[r][c] = from[r * down + c * across]`, with zeros up to the end of each row's last vector.
PF_OUTLINED void pack(Matrix to, const f32* from, i64 down, i64 across, i64 rows, i64 columns) {
  const i64 whole = columns / LANES * LANES;
  if (across == 1) {
    for (i64 r = 0; r < rows; ++r, from += down)
      sweep<LANES, true>(0, columns, [&](i64 c, auto where) PF_LAMBDA {
        store(to.at(r, c), load<LANES>(from + c, where), Full{});
      });
    return;
  }
  if (whole < columns)
    for (i64 r = 0; r < rows; ++r) store(to.at(r, whole), V{}, Full{});
  if (down == 1) return transpose(to.data, to.stride, from, across, columns, rows);
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = 0; c < columns; ++c) *to.at(r, c) = from[r * down + c * across];
}

}  // namespace pf
