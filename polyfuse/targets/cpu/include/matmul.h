// The interface between generated matmul kernels and the routine that multiplies.
#pragma once
#include "team.h"

namespace pf {

// The columns of a tile of sums: two vectors, or four on AVX-512, which has twice the registers.
constexpr int PANEL = REGISTER_BYTES == 64 ? 64 : REGISTER_BYTES / 2;

struct Range {
  i64 first, count;
  PF_INLINE i64 last() const { return first + count; }
};

// How an operand's elements are stored. They are multiplied as f32.
enum class Format { f32, f16, bf16 };

// For each batch, `left` (rows by depth) times `right` (depth by columns). The depth is `taps` runs
// of `run` elements: a convolution finds each run of a row somewhere else, or in its padding.
struct Matmul {
  const Word* arguments;
  i64 batches, rows, columns, taps, run;
  i64 left_step, left_row_step;  // The second is 0 if rows are unevenly spaced.
  i64 right_step, right_column_step;
  Format left_format, right_format;
  bool in_panels;  // `right` is packed already, as whole panels of f32.
  const void* (*left)(const Word*, i64 batch, i64 row, i64 tap);  // null for a run of zeros
  const void* (*right)(const Word*, i64 batch);
  // Runs the rest of the kernel on a block of finished sums.
  void (*finish)(const Word*, i64 batch, Range rows, Range columns, const f32* sums, i64 stride);
};

// Every thread of the team calls it. The order of each sum does not depend on their number.
// Their scratch is bounded, whatever the sizes; a thread that cannot get it gives up.
void multiply(const Matmul&, Team);

}  // namespace pf
