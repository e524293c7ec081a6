// y = bias + x w^T in f32, for a linear layer on few rows.
//
// A library packs both operands on every call, and with few rows the packing of the weights, which
// waits on main memory, is a large part of the time. Here the vectors run down the rows of y. Only
// x is packed; each weight is broadcast from where it lies, and fetched a panel ahead while the
// multipliers are busy. Each tile of y is transposed on its way out.
#pragma once
#include "polyfuse.h"

namespace pf::gemm {

constexpr int LANES = REGISTER_BYTES / 4;
constexpr int PANEL = LANES;     // columns of y in a tile
constexpr int HALF = PANEL / 2;  // and in registers at once
constexpr int DEPTH = 3;         // vectors of rows in a tile
constexpr int TILE_ROWS = DEPTH * LANES;
constexpr int LINE = 16;       // floats in a cache line
constexpr int LONGEST = 1024;  // products in one running sum
using V = Vec<f32, LANES>;

struct Rows {
  f32* data;
  i64 stride;
  PF_INLINE f32* at(i64 row, i64 column) const { return data + row * stride + column; }
};

struct Product {
  Rows x, w, y;
  const f32* bias;  // a value for each column, or null
  i64 rows, columns, length;
  i64 packed_floats;  // how much of x a core's own cache can hold
};

// The cache lines of the next panel of weights, handed out one at a time.
struct Ahead {
  const f32* line;
  i64 runs, run_lines, gap, left = run_lines;

  PF_INLINE void fetch() {
    if (runs == 0) return;
    __builtin_prefetch(line, 0, 2);
    line += LINE;
    if (--left == 0) left = run_lines, line += gap, --runs;
  }
};

// `out[column][row]` for half a panel.
template <int VECTORS>
PF_OUTLINED void multiply(const f32* x, const f32* w, i64 stride, i64 length, f32* out, Ahead& next) {
  V sums[HALF][VECTORS] = {};
  Ahead ahead = next;
  i64 stride3 = 3 * stride;
  const f32* upper = w + 4 * stride;
  const auto step = [&](int k) PF_LAMBDA {
    V rows[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) rows[v] = load<LANES>(x + (k * VECTORS + v) * LANES, Full{});
#pragma GCC unroll 8
    for (int column = 0; column < HALF; ++column) {
      const f32* from = (column < 4 ? w : upper) + (column % 4 == 3 ? stride3 : column % 4 * stride);
      const V weight = splat<LANES>(from[k]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) sums[column][v] = fma(rows[v], weight, sums[column][v]);
    }
    asm volatile("" ::: "memory");  // Overlapping the steps would spill the sums.
  };
  for (; length >= 4; length -= 4, x += 4 * VECTORS * LANES, w += 4, upper += 4) {
    // Hidden from the optimiser, which would keep an address for each of 32 loads, on the stack.
    asm("" : "+r"(w), "+r"(upper), "+r"(stride), "+r"(stride3));
    ahead.fetch();
    step(0), step(1), step(2), step(3);
  }
  for (; length > 0; --length, x += VECTORS * LANES, ++w, ++upper) step(0);
#pragma GCC unroll 8
  for (int column = 0; column < HALF; ++column)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v)
      store(out + column * TILE_ROWS + v * LANES, sums[column][v], Full{});
  next = ahead;
}

// Tiles of three vectors, but two of two at the end rather than a thin one.
PF_INLINE i64 tile_rows(i64 left) {
  return smaller(left, i64(blocks(left, LANES) == DEPTH + 1 ? 2 : DEPTH) * LANES);
}

PF_INLINE i64 padded_rows(i64 count) { return blocks(count, LANES) * LANES; }

// Each tile's rows side by side, for one k after another; rows past the end are zero.
PF_OUTLINED void pack(f32* to, Rows x, i64 rows, i64 length) {
  for (i64 row = 0, count; row < rows; row += count) {
    count = tile_rows(rows - row);
    const i64 width = padded_rows(count);
    if (count < width)
      for (i64 k = 1; k <= length; ++k) store(to + k * width - LANES, V{}, Full{});
    transpose(to, width, x.at(row, 0), x.stride, count, length);
    to += width * length;
  }
}

struct Range { i64 first, count; };

// One packed block of x against some columns. `spare` has room for a panel of weights.
PF_OUTLINED void multiply_block(const Product& p, const f32* packed, f32* spare, Range rows, Range ks, Range columns) {
  alignas(64) f32 by_column[PANEL * TILE_ROWS], by_row[TILE_ROWS * PANEL];
  const i64 last = columns.first + columns.count, lines = blocks(ks.count, LINE);
  for (i64 column = columns.first; column < last; column += PANEL) {
    const Part present{int(smaller(last - column, i64(PANEL)))};
    Rows w{p.w.at(column, ks.first), p.w.stride};
    const i64 coming = smaller(last - column - present.count, i64(PANEL));
    Ahead next{w.at(PANEL, 0), coming, lines, w.stride - lines * LINE};
    if (present.count < PANEL) {  // A whole panel would be read past the end of the weights.
      for (i64 c = 0; c < PANEL; ++c)
        __builtin_memcpy(spare + c * ks.count, w.at(c % present.count, 0), ks.count * sizeof(f32));
      w = {spare, ks.count};
    }
    const V bias = p.bias ? load<LANES>(p.bias + column, present) : V{};
    const f32* x = packed;
    for (i64 done = 0, count; done < rows.count; done += count, x += padded_rows(count) * ks.count) {
      count = tile_rows(rows.count - done);
      f32* y = p.y.at(rows.first + done, column);
      for (i64 r = 0; r < count; ++r) __builtin_prefetch(y + r * p.y.stride + PANEL - 1, 0, 2);
      const auto tile = count > 2 * LANES ? multiply<3> : count > LANES ? multiply<2> : multiply<1>;
      for (int half = 0; half < PANEL; half += HALF)
        tile(x, w.at(half, 0), w.stride, ks.count, by_column + half * TILE_ROWS, next);
      transpose(by_row, PANEL, by_column, TILE_ROWS, PANEL, padded_rows(count));
      for (i64 r = 0; r < count; ++r, y += p.y.stride) {
        const V before = ks.first == 0 ? bias : load<LANES>(y, present);
        store(y, before + load<LANES>(by_row + r * PANEL, Full{}), present);
      }
    }
  }
}

// Even blocks of about `most`, in whole multiples of `unit`.
PF_INLINE i64 even_block(i64 extent, i64 most, i64 unit) {
  return blocks(blocks(extent, blocks(extent, most)), unit) * unit;
}

// Threads share out the columns. The order of each sum depends on the sizes alone.
static void run(const Word* words, int rank, int size, Meeting*) {
  const auto matrix = [&](int at) { return Rows{(f32*)words[at].address, words[at + 1].integer}; };
  const Product p{matrix(0), matrix(2), matrix(4), (const f32*)words[6].address,
                  words[7].integer, words[8].integer, words[9].integer, words[10].integer};
  const auto share = [&](int of) {
    return smaller(Team{rank, size}.start(blocks(p.columns, PANEL), of) * PANEL, p.columns);
  };
  const Range columns{share(rank), share(rank + 1) - share(rank)};
  const i64 length = even_block(p.length, LONGEST, LINE);
  const i64 height = even_block(p.rows, larger(p.packed_floats / length, i64(TILE_ROWS)), LANES);
  const Heap<f32> packed((height + PANEL) * length);
  for (i64 row = 0; row < p.rows && columns.count; row += height)
    for (i64 k = 0; k < p.length; k += length) {
      const Range rows{row, smaller(height, p.rows - row)}, ks{k, smaller(length, p.length - k)};
      pack(packed.data, {p.x.at(row, k), p.x.stride}, rows.count, ks.count);
      multiply_block(p, packed.data, packed.data + height * length, rows, ks, columns);
    }
}

static i64 threads(const Word* words) { return blocks(words[8].integer, PANEL); }

}  // namespace pf::gemm
