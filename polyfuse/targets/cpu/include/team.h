// Sharing loops among threads. The shares depend on the number of threads and nothing else, so
// every run gives the same bits. Matmuls move work between threads, but not the order of a sum.
#pragma once
#include "access.h"
#include "launch.h"

namespace pf {

PF_INLINE i64 blocks(i64 extent, i64 size) { return (extent + size - 1) / size; }

struct Team {
  int rank = 0, size = 1;
  TeamServices* services = nullptr;

  // Where the share of thread `of` starts.
  PF_INLINE i64 start(i64 tasks, int of) const { return size == 1 ? tasks * of : tasks * of / size; }
  PF_INLINE void wait() const {
    if (size > 1) services->wait(services, size);
  }
  PF_INLINE void* scratch(i64 bytes) const { return services->scratch(services, rank, bytes); }
  PF_INLINE void give_up() const { __atomic_store_n(&services->lacked_memory, true, __ATOMIC_RELAXED); }

  // Who runs the nest of this number, in a kernel of several: a small one goes to one thread,
  // and the others get a team of size 0.
  PF_INLINE Team for_nest(int number, bool small) const {
    return small ? Team{0, number % size == rank} : *this;
  }

  // Whether all threads should work on each task, because whole tasks would leave them uneven.
  PF_INLINE bool shares_each(i64 tasks, bool long_tasks) const {
    return long_tasks && blocks(tasks, size) * size * 8 > tasks * 9;
  }

  // A block size that gives each thread one block of whole cache lines.
  PF_INLINE i64 block(i64 extent) const { return larger(blocks(extent, 64 * size), i64(1)) * 64; }

  // Leaves each thread with the join of all threads' `parts`. `mine` is room for a copy of them.
  template <class State> PF_INLINE void join(State* parts, State* mine, int count) const {
    if (size == 1) return;
    for (int t = 0; t < count; ++t) mine[t] = parts[t], parts[t] = State::identity();
    services->shown[rank] = mine;
    wait();
    for (int other = 0; other < size; ++other)
      for (int t = 0; t < count; ++t)
        parts[t] = parts[t].join(static_cast<const State*>(services->shown[other])[t]);
    wait();
  }
};

// A store that other threads may make to the same element, as they do to the record of a bad index.
template <class T, class V> PF_INLINE void store_any(T* p, V value) {
  T own = value;
  __atomic_store(p, &own, __ATOMIC_RELAXED);
}
template <class T, class V, class Where> PF_INLINE void store_any(T* p, V v, Where where) {
  if (const u32 bits = as_bits<lanes_of<V>>(where); PF_UNLIKELY(bits)) store_any(p, v[31 - __builtin_clz(bits)]);
}

// One thread's share of the points of a box, in row-major order.
template <int RANK> struct Walk {
  i64 extent[RANK], at[RANK] = {}, left;

  template <class... Extents> PF_INLINE Walk(const Team& team, Extents... extents) : extent{extents...} {
    const i64 tasks = (i64(extents) * ...);
    i64 first = team.start(tasks, team.rank);
    left = team.start(tasks, team.rank + 1) - first;
    if (left > 0 && first > 0) {
#pragma GCC unroll 16
      for (int d = RANK - 1; d > 0; --d) at[d] = first % extent[d], first /= extent[d];
      at[0] = first;
    }
  }
  PF_INLINE bool more() const { return left > 0; }
  template <int D = RANK - 1> PF_INLINE void next() {
    if constexpr (D == RANK - 1) --left;
    ++at[D];
    if constexpr (D > 0)
      if (at[D] == extent[D]) at[D] = 0, next<D - 1>();
  }
};

// One thread's sums over its rows, for a buffer that all rows add to. Floats move on to a total
// in f64 every few rows, which keeps long sums accurate. They start at -0, which changes nothing.
template <class T, class Total> struct RowSums {
  static constexpr int N = REGISTER_BYTES / 8;
  const i64 count, padded_count;
  T* const recent;
  Total* const total;
  int rows = 0;

  // Each array has room for N elements more than `count`.
  PF_INLINE RowSums(i64 count, T* recent, Total* total)
      : count(count), padded_count(blocks(count, N) * N), recent(recent), total(total) {
    for (i64 i = 0; i < padded_count; i += N) {
      store(recent + i, splat<N>(T(-0.0)), Full{});
      store(total + i, splat<N>(Total(-0.0)), Full{});
    }
  }
  PF_INLINE void flush() {
    for (i64 i = 0; i < padded_count; i += N) {
      store<Add>(total + i, cast<Total>(load<N>(recent + i, Full{})), Full{});
      store(recent + i, splat<N>(T(-0.0)), Full{});
    }
  }
  PF_INLINE void end_row(int rows_per_flush) {
    if (++rows == rows_per_flush) flush(), rows = 0;
  }
  PF_INLINE void add_to(T* buffer, const Team& team) {
    flush();
    if (team.size > 1) team.services->shown[team.rank] = total;
    team.wait();
    const i64 vectors = padded_count / N, last = team.start(vectors, team.rank + 1) * N;
    for (i64 i = team.start(vectors, team.rank) * N; i < last; i += N) {
      const Part where{int(smaller(count - i, i64(N)))};
      auto sum = cast<Total>(load<N>(buffer + i, where));
      for (int other = 0; other < team.size; ++other) {
        const void* shown = team.size > 1 ? team.services->shown[other] : total;
        sum += load<N>(static_cast<const Total*>(shown) + i, Full{});
      }
      store(buffer + i, cast<T>(sum), where);
    }
    team.wait();
  }
};

}  // namespace pf
