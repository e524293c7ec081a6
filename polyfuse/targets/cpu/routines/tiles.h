// The matmul's microkernel: a tile of sums that stays in registers.
#pragma once
#include "matmul.h"

namespace pf {

constexpr int LANES = REGISTER_BYTES / 4;
constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = PANEL / LANES;
constexpr int LINE = 16;  // floats in a cache line
using V = Vec<f32, LANES>;

struct Matrix {
  f32* data;
  i64 stride;
  PF_INLINE f32* at(i64 row, i64 column) const { return data + row * stride + column; }
  PF_INLINE Matrix from(i64 row, i64 column) const { return {at(row, column), stride}; }
};

// The rows of a left operand, each `taps` runs of `run` elements. A row is one run of `matrix`,
// unless there is a table, whose lines list where the runs of each row start.
struct Rows {
  Matrix matrix;
  i64 run, taps = 1;
  const f32* const* table = nullptr;
  i64 table_stride = 0;

  PF_INLINE const f32* start(i64 row, i64 tap) const { return table ? table[row * table_stride + tap] : matrix.at(row, 0); }
  PF_INLINE Rows from(i64 row) const { return {matrix.from(row, 0), run, taps, table + row * table_stride, table_stride}; }
};

PF_INLINE i64 rounded_up(i64 count, i64 unit) { return blocks(count, unit) * unit; }

// The size of even blocks of at most about `most`, in whole multiples of `unit`.
PF_INLINE i64 even_block(i64 extent, i64 most, i64 unit) {
  return rounded_up(blocks(extent, blocks(extent, most)), unit);
}

template <class W, class Join> PF_INLINE f32 across(W v, Join join) {
  constexpr int HALF = lanes_of<W> / 2;
  if constexpr (HALF == 1) return join(f32(v[0]), f32(v[1]));
  else return across(join(slice<0, HALF>(v), slice<HALF, HALF>(v)), join);
}

// Cache lines that will be needed next, fetched one at a time while the multipliers are busy.
struct Ahead {
  const char* line = nullptr;
  i64 runs = 0, run_lines = 0, gap = 0, left = 0;

  // The length and the stride of the runs are in bytes.
  static PF_INLINE Ahead of(const void* start, i64 runs, i64 length, i64 stride) {
    const bool aligned = reinterpret_cast<u64>(start) % 64 == 0 && stride % 64 == 0;
    const i64 lines = blocks(length, 64) + !aligned;
    return {static_cast<const char*>(start), length > 0 ? larger(runs, i64(0)) : 0, lines, stride - lines * 64, lines};
  }
  PF_INLINE void fetch() {
    if (runs == 0) return;
    prefetch(line);
    line += 64;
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

using MultiplyAdd = void (*)(V& total, V a, V b);

// A run of tiles. Each is `sums = a b`, or `sums += a b`, and the three then move on by their steps.
// Each element of `a` is broadcast from where it lies; `panel` holds the rows of b, PANEL apart.
struct Tiles {
  Matrix sums;
  Rows a;
  const f32* panel;
  bool adds;
  i64 count, sums_step, a_step, panel_step;
};

template <MultiplyAdd ADD, int ROWS, int VECTORS> PF_OUTLINED void tiles(const Tiles& t, Ahead& next) {
  Ahead ahead = next;
  for (i64 number = 0; number < t.count; ++number) {
    f32* const sums = t.sums.data + number * t.sums_step;
    const f32 *panel = t.panel + number * t.panel_step, *rows[ROWS];
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
#pragma GCC unroll 4
      for (int column = 0; column < VECTORS * LANES; column += LINE) __builtin_prefetch(sums + row * t.sums.stride + column);
    }
    V total[ROWS][VECTORS] = {};
    i64 at;
    const auto step = [&](int k) PF_LAMBDA {
      V b[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) b[v] = load<LANES>(panel + k * PANEL + v * LANES, Full{});
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; ++row) {
        const V factor = splat<LANES>((rows[row] + k)[at]);
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) ADD(total[row][v], b[v], factor);
      }
      asm volatile("" ::: "memory");  // Overlapping the steps would spill the sums.
    };
    i64 tap = 0;
    do {
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; ++row) rows[row] = t.a.start(number * t.a_step + row, tap) + t.a.run;
#pragma GCC unroll 1
      for (at = -t.a.run; at <= -4; at += 4, panel += 4 * PANEL) {
        ahead.fetch();
        if constexpr (2 * VECTORS <= TILE_VECTORS) ahead.fetch();  // A narrow tile uses its operands up sooner.
        step(0), step(1), step(2), step(3);
      }
#pragma GCC unroll 1
      for (; at < 0; ++at, panel += PANEL) step(0);
    } while (++tap < t.a.taps);
    const auto each = [&](auto finish) PF_LAMBDA {
      f32* line = sums;
      const i64 stride = t.sums.stride;
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; ++row, line += stride)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) finish(line + v * LANES, total[row][v]);
    };
    if (t.adds) each([](f32* to, V value) PF_LAMBDA { store<Add>(to, value, Full{}); });
    else each([](f32* to, V value) PF_LAMBDA { store(to, value, Full{}); });
  }
  next = ahead;
}

constexpr int TALL_ROWS = 12;

// A run of tiles that are one vector wide, and so must be tall to hide the instruction's latency.
// Their rows are evenly spaced, so one pointer serves three. The panel's are `WIDTH` apart.
template <MultiplyAdd ADD, int WIDTH> PF_OUTLINED void tall_tiles(const Tiles& t, Ahead& next) {
  Ahead ahead = next;
  const i64 apart = t.a.matrix.stride * sizeof(f32);
  for (i64 first = 0; first < t.count * TALL_ROWS; first += TALL_ROWS) {
    V total[TALL_ROWS] = {};
    const char* thirds[TALL_ROWS / 3];
#pragma GCC unroll 4
    for (int n = 0; n < TALL_ROWS / 3; ++n) thirds[n] = reinterpret_cast<const char*>(t.a.matrix.at(first + 3 * n, 0));
    for (const f32 *panel = t.panel, *const end = panel + t.a.run * WIDTH; panel < end; panel += 4 * WIDTH) {
      ahead.fetch(), ahead.fetch(), ahead.fetch();
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        const V b = load<LANES>(panel + k * WIDTH, Full{});
        i64 step = apart;
        asm volatile("" : "+r"(step));  // A compiler that saw through this would want a register for each row.
#pragma GCC unroll 12
        for (int row = 0; row < TALL_ROWS; ++row)
          ADD(total[row], b, splat<LANES>(reinterpret_cast<const f32*>(thirds[row / 3] + row % 3 * step)[k]));
      }
#pragma GCC unroll 4
      for (auto& third : thirds) third += 4 * sizeof(f32);
    }
#pragma GCC unroll 12
    for (int row = 0; row < TALL_ROWS; ++row)
      if (t.adds) store<Add>(t.sums.at(first + row, 0), total[row], Full{});
      else store(t.sums.at(first + row, 0), total[row], Full{});
  }
  next = ahead;
}

template <MultiplyAdd ADD, int... I> PF_INLINE auto tiles_numbered(i64 number, Lanes<I...>) {
  static constexpr void (*SHAPES[])(const Tiles&, Ahead&) = {tiles<ADD, I / TILE_VECTORS + 1, I % TILE_VECTORS + 1>...};
  return SHAPES[number];
}

// Tiles of this many rows and columns, which is at most a whole tile's. They store whole vectors.
template <MultiplyAdd ADD = accumulate> PF_INLINE void run_tiles(i64 rows, i64 columns, const Tiles& t, Ahead& ahead) {
  if (rows && columns && t.count)
    tiles_numbered<ADD>((rows - 1) * TILE_VECTORS + blocks(columns, LANES) - 1, LanesUpTo<TILE_ROWS * TILE_VECTORS>{})(t, ahead);
}

// All the rows of `a` against one panel.
template <MultiplyAdd ADD = accumulate>
PF_INLINE void tiles_down(Matrix sums, bool adds, Rows a, i64 rows, const f32* panel, i64 columns, Ahead& ahead) {
  if (const i64 tall = rows / TALL_ROWS; tall && columns <= LANES && !a.table && a.run % 4 == 0) {
    tall_tiles<ADD, PANEL>({sums, a, panel, adds, tall}, ahead);
    sums = sums.from(tall * TALL_ROWS, 0), a = a.from(tall * TALL_ROWS), rows %= TALL_ROWS;
  }
  const i64 whole = rows / TILE_ROWS, done = whole * TILE_ROWS;
  run_tiles<ADD>(TILE_ROWS, columns, {sums, a, panel, adds, whole, TILE_ROWS * sums.stride, TILE_ROWS, 0}, ahead);
  run_tiles<ADD>(rows - done, columns, {sums.from(done, 0), a.from(done), panel, adds, 1}, ahead);
}

// One tile's rows of `a` against panels that lie `step` apart.
PF_INLINE void tiles_across(Matrix sums, bool adds, Rows a, i64 rows, const f32* panels, i64 step, i64 columns, Ahead& ahead) {
  const i64 whole = columns / PANEL, done = whole * PANEL;
  run_tiles(rows, PANEL, {sums, a, panels, adds, whole, PANEL, 0, step}, ahead);
  run_tiles(rows, columns - done, {sums.from(0, done), a, panels + whole * step, adds, 1}, ahead);
}

}  // namespace pf
