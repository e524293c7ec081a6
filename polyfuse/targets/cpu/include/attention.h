// The interface between generated attention kernels and the routine that multiplies for them.
#pragma once
#include "dwords.h"

namespace pf {

constexpr int MOST_PRODUCTS = 3, MOST_SUMS = 2;
constexpr i64 KEY_BLOCK = 64;  // the keys that have one state
enum BlockState : u8 { HIDDEN, PARTLY_SEEN, WHOLLY_SEEN };

// What is known of a row's scores: `total` is the sum of exp(score - top).
struct Softmax {
  f32 log_sum_exp, top, total;
};

// Lines of `length` elements, one for each query or key. They lie in memory with these steps,
// unless there is a function to compute them.
struct Lines {
  i64 length, line_step, step;
  Format format;
  void (*compute)(const Word*, i64 batch, Range lines, f32* to, i64 stride);
};

// Blocks of f32 that lie `gap` apart.
struct Planes {
  f32* data;
  i64 stride, gap;
};

// For each batch: products of queries and keys, weights that `score` makes of them, and sums of
// values by those weights. Values of no length stand for ones.
struct Attention {
  const Word* arguments;
  i64 batches, rows, keys;
  int products, sums;
  bool is_softmax;  // The first plane then has scores, not weights.
  bool has_factor;  // The second then has a factor for each weight.
  Lines queries[MOST_PRODUCTS], key_lines[MOST_PRODUCTS], values[MOST_SUMS];
  void (*operands)(const Word*, i64 batch, const void** queries, const void** keys, const void** values);
  // If not null, the state of each block of keys, for the `height` rows from this one.
  const u8* (*states)(const Word*, i64 batch, i64 row);
  i64 height;
  // Each turns products into weights, in place. The second is for blocks that are wholly seen.
  void (*score[2])(const Word*, i64 batch, Range rows, Range keys, Planes products);
  void (*finish)(const Word*, i64 batch, Range rows, const Softmax* found, Planes sums);
};

// Every thread of the team calls it. The order of each sum does not depend on their number. Their
// scratch is bounded, whatever the sizes; a thread that cannot get it gives up.
template <Unit> void attend(const Attention&, Team);

}  // namespace pf
