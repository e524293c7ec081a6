// Sharing a batch of matmuls among threads, as a grid over its rows and columns.
#pragma once
#include "matmul.h"

namespace pf {

PF_INLINE Range within(Range whole, i64 first, i64 most) { return {first, smaller(most, whole.last() - first)}; }

struct Sharing {
  i64 strip, span;   // the rows, and the columns, that are not split
  i64 height;        // the rows that one pass over the right operand serves
  i64 packing_cost;  // of an element, in multiplications
  i64 depth;         // 0 if a thread must keep its share, because the order of the sums follows it
};

constexpr f64 BALANCED_ABOVE = 1 << 22;  // multiplications for each thread, which repay a barrier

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

// What a thread has left to do. It claims that a little at a time, from the front, and a thread that
// has finished takes from the back: cores of a shared machine differ by a tenth from moment to moment.
// Rows are counted through all the batches.
class alignas(64) Work {
 public:
  Work(i64 batch_rows, Range rows, Range columns) : batch_rows(batch_rows), rest(rows), wide(columns) {}

  struct Part { i64 batch; Range rows, columns; };

  // The unclaimed rows of the first batch that has any. Others may yet take some of them.
  PF_INLINE Part next_part() {
    const Locked locked(*this);
    const i64 first = rest.first % batch_rows;
    return {rest.first / batch_rows, {first, smaller(rest.count, batch_rows - first)}, wide};
  }

  // The next block of these rows of a batch. It is empty if none are left.
  PF_INLINE Range claim_rows(i64 batch, Range rows, i64 most) {
    const Locked locked(*this);
    const i64 first = rest.first - batch * batch_rows, count = smaller(smaller(most, rest.count), rows.last() - first);
    if (count <= 0) return {};
    block = {rest.first, count}, rest = {block.last(), rest.count - count};
    height = most, claimed = wide.first, limit = wide.last();
    return {first, count};
  }

  // These columns of that block, less any that have been taken. They may be claimed again.
  PF_INLINE Range claim_columns(Range columns) {
    const Locked locked(*this);
    const i64 last = smaller(columns.last(), limit);
    claimed = larger(claimed, last);
    return {columns.first, larger(last - columns.first, i64(0))};
  }

  // Takes half of what the other has left: whole blocks, or else columns of its last one.
  bool take_from(Work& other) {
    Range rows, columns;
    {
      const Locked locked(other);
      if (!other.height) return false;
      if (other.rest.count) {
        const i64 kept = blocks(other.rest.count, other.height) / 2 * other.height;
        rows = {other.rest.first + kept, other.rest.count - kept}, columns = other.wide;
        other.rest.count = kept;
      } else {
        const i64 cut = larger((other.claimed + other.limit) / 2 / PANEL, blocks(other.claimed, PANEL)) * PANEL;
        if (other.limit - cut < PANEL) return false;
        rows = other.block, columns = {cut, other.limit - cut};
        other.limit = cut;
      }
    }
    const Locked locked(*this);
    rest = rows, wide = columns, height = 0;
    return true;
  }

 private:
  struct Locked {
    bool& flag;
    PF_INLINE explicit Locked(Work& work) : flag(work.is_locked) { while (__atomic_test_and_set(&flag, __ATOMIC_ACQUIRE)) {} }
    PF_INLINE ~Locked() { __atomic_clear(&flag, __ATOMIC_RELEASE); }
  };

  const i64 batch_rows;
  Range rest, wide, block{};
  i64 height = 0, claimed = 0, limit = 0;  // The first is 0 until a block is claimed.
  bool is_locked = false;
};

// Calls `run(work, part)` until all is done. That claims the part's rows, and gives false if there is no scratch.
template <class Run> PF_INLINE void share_out(i64 batches, i64 rows, i64 columns, Sharing s, Team team, Run run) {
  if (!batches || !rows || !columns) return;
  const int across = threads_across(batches, rows, columns, s, team.size);
  const Team beside{team.rank % across, across}, below{team.rank / across, team.size / across};
  const i64 strips = blocks(rows, s.strip);
  const auto left = [&](int of) { return smaller(beside.start(blocks(columns, s.span), of) * s.span, columns); };
  const auto top = [&](int of) {
    const i64 strip = below.start(batches * strips, of);
    return strip / strips * rows + strip % strips * s.strip;
  };
  const Range own{left(beside.rank), left(beside.rank + 1) - left(beside.rank)};
  Work work(rows, {top(below.rank), own.count ? top(below.rank + 1) - top(below.rank) : 0}, own);
  const auto finish = [&] {
    for (Work::Part part; (part = work.next_part()).rows.count;)
      if (!run(work, part)) return team.give_up(), false;
    return true;
  };
  if (team.size == 1 || f64(batches) * rows * columns * s.depth < BALANCED_ABOVE * team.size) return void(finish());
  __atomic_store_n(team.services->shown + team.rank, &work, __ATOMIC_RELEASE);
  bool is_able = finish();
  for (int step = 1; step < team.size; ++step) {
    const void* const other = __atomic_load_n(team.services->shown + (team.rank + step) % team.size, __ATOMIC_ACQUIRE);
    while (is_able && other && work.take_from(*static_cast<Work*>(const_cast<void*>(other)))) is_able = finish();
  }
  team.wait();  // Others may still look at this one's work.
}

}  // namespace pf
