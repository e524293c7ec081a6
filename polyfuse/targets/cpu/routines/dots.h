// A few rows times a linear layer's weights, as in decoding. Vectors that ran down so few rows
// would be mostly empty, so they run along the depth, and each sum ends by adding up its lanes.
#pragma once
#include "packing.h"

namespace pf {

constexpr int MOST_DOT_ROWS = LANES / 2, DOT_ROWS = 4, DOT_COLUMNS = TILE_VECTORS;

// Adds to a whole tile of `sums`. Past `rows` or `columns`, it repeats the last that there is.
PF_OUTLINED void add_dots(Matrix sums, Matrix left, i64 rows, const Operand right, i64 stride, i64 columns, i64 depth) {
  const f32* starts[DOT_ROWS];
  i64 offsets[DOT_COLUMNS];
  for (int r = 0; r < DOT_ROWS; ++r) starts[r] = left.at(smaller<i64>(r, rows - 1), 0);
  for (int c = 0; c < DOT_COLUMNS; ++c) offsets[c] = smaller<i64>(c, columns - 1) * stride;
  V total[DOT_ROWS][DOT_COLUMNS] = {};
  right.with_loads([&](auto vector_at) PF_LAMBDA {
    sweep<LANES, true>(0, depth, [&](i64 k, auto where) PF_LAMBDA {
      V weights[DOT_COLUMNS];
#pragma GCC unroll 4
      for (int c = 0; c < DOT_COLUMNS; ++c) {
        prefetch((right + (offsets[c] + k + DOT_COLUMNS * stride)).data);
        weights[c] = vector_at(offsets[c] + k, where);
      }
#pragma GCC unroll 4
      for (int r = 0; r < DOT_ROWS; ++r) {
        const V x = load<LANES>(starts[r] + k, Full{});
#pragma GCC unroll 4
        for (int c = 0; c < DOT_COLUMNS; ++c) accumulate(total[r][c], weights[c], x);
      }
    });
  });
#pragma GCC unroll 4
  for (int r = 0; r < DOT_ROWS; ++r)
#pragma GCC unroll 4
    for (int c = 0; c < DOT_COLUMNS; ++c) *sums.at(r, c) += across(total[r][c], [](auto x, auto y) PF_LAMBDA { return x + y; });
}

PF_INLINE bool suits_dots(const Matmul& p) {
  return p.rows <= MOST_DOT_ROWS && p.right_step == 1 && p.taps == 1 && p.left_row_step && p.run >= 16 * LANES;
}

// False if there is no scratch.
PF_INLINE bool multiply_by_dots(const Matmul& p, i64 batch, Range columns, Team team) {
  constexpr i64 GROUP = 64, RUN = 256 * LANES, SUMS_FLOATS = (MOST_DOT_ROWS + DOT_ROWS) * GROUP;
  constexpr i64 SPAN = 1 << 16;  // Deeper rows are packed in parts, again for each group.
  const i64 stride = rounded_up(smaller(p.run, SPAN), LINE) + LINE;
  f32* const strip = static_cast<f32*>(team.scratch((STRIP_FLOATS + SUMS_FLOATS + p.rows * stride) * sizeof(f32)));
  if (!strip) return false;
  const Matrix sums{strip + STRIP_FLOATS, GROUP}, packed{sums.data + SUMS_FLOATS, stride};
  const Operand left{p.left(p.arguments, batch, 0, 0), p.left_format}, right{p.right(p.arguments, batch), p.right_format};
  for (i64 first = columns.first; first < columns.last(); first += GROUP) {
    const i64 count = smaller(columns.last() - first, GROUP);
    __builtin_memset(sums.data, 0, SUMS_FLOATS * sizeof(f32));
    for (i64 start = 0; start < p.run; start += SPAN) {
      const i64 depth = smaller(p.run - start, SPAN);
      if (first == columns.first || p.run > SPAN)
        pack(packed, left + start * p.left_step, p.left_row_step, p.left_step, p.rows, depth, strip);
      for (i64 c = 0; c < count; c += DOT_COLUMNS)
        for (i64 k = 0; k < depth; k += RUN)
          for (i64 r = 0; r < p.rows; r += DOT_ROWS)
            add_dots(sums.from(r, c), packed.from(r, k), p.rows - r, right + ((first + c) * p.right_column_step + start + k),
                     p.right_column_step, count - c, smaller(depth - k, RUN));
    }
    p.finish(p.arguments, batch, {0, p.rows}, {first, count}, sums.data, GROUP);
  }
  return true;
}

}  // namespace pf
