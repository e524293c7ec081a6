// Sharing a batch of matmuls among threads, as a grid over its rows and columns.
#pragma once
#include "matmul.h"

namespace pf {

PF_INLINE Range within(Range whole, i64 first, i64 most) { return {first, smaller(most, whole.last() - first)}; }

struct Sharing {
  i64 strip, span;   // the rows, and the columns, that are not split
  i64 height;        // the rows that one pass over the right operand serves
  i64 packing_cost;  // of an element, in multiplications
};

// How many ways the threads split the columns; the remaining factor splits the rows.
PF_INLINE int threads_across(i64 batches, i64 all_rows, i64 all_columns, Sharing s, int size) {
  int best = 1;
  f64 least = __builtin_inf();
  for (int across = 1; across <= size; ++across) {
    if (size % across) continue;
    const f64 rows = blocks(batches * blocks(all_rows, s.strip), size / across) * s.strip;
    const f64 columns = blocks(blocks(all_columns, s.span), across) * s.span;
    // Reading the right operand from memory costs more than packing the left one from a cache.
    const f64 passes = blocks(i64(rows), smaller(all_rows, s.height));
    const f64 cost = rows * columns + s.packing_cost * (rows + 2 * passes * columns);
    if (cost < least) least = cost, best = across;
  }
  return best;
}

// Calls `part(batch, rows, columns)` for this thread's share. It gives false if there is no scratch.
template <class Part> PF_INLINE void share_out(i64 batches, i64 rows, i64 columns, Sharing s, Team team, Part part) {
  if (!batches || !rows || !columns) return;
  const int across = threads_across(batches, rows, columns, s, team.size);
  const Team beside{team.rank % across, across}, below{team.rank / across, team.size / across};
  const auto edge = [&](int of) { return smaller(beside.start(blocks(columns, s.span), of) * s.span, columns); };
  const Range own{edge(beside.rank), edge(beside.rank + 1) - edge(beside.rank)};
  const i64 strips = blocks(rows, s.strip), last = below.start(batches * strips, below.rank + 1);
  for (i64 strip = below.start(batches * strips, below.rank); own.count && strip < last;) {
    const i64 batch = strip / strips, first = strip % strips, count = smaller(strips - first, last - strip);
    if (!part(batch, within({0, rows}, first * s.strip, count * s.strip), own)) return team.give_up();
    strip += count;
  }
}

}  // namespace pf
