// Transposition: of a tile of any size, and of N short rows that are adjacent in memory.
#pragma once
#include "access.h"

namespace pf {

// Within each group of GROUP lanes, one half of each of two vectors, alternating by UNIT lanes.
template <int N, int GROUP, int UNIT, int HALF> struct Interleave {
  static constexpr int from(int i) {
    const int unit = i % GROUP / UNIT;
    return i / GROUP * GROUP + HALF * GROUP / 2 + unit / 2 * UNIT + i % UNIT + unit % 2 * N;
  }
};

// Transposes the squares of units that GROUP / UNIT vectors, each UNIT after the last, hold.
template <int GROUP, int UNIT, class V, int N> PF_INLINE void transpose_units(V (&v)[N]) {
  constexpr int SIDE = GROUP / UNIT;
#pragma GCC unroll 4
  for (int step = 1; step < SIDE; step *= 2) {
    V next[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      const int place = i % GROUP / UNIT, low = i - place * UNIT + place / 2 * UNIT;
      const V a = v[low], b = v[low + GROUP / 2];
      next[i] = place % 2 ? shuffle<Interleave<N, GROUP, UNIT, 1>>(a, b) : shuffle<Interleave<N, GROUP, UNIT, 0>>(a, b);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) v[i] = next[i];
  }
}

template <class V, int N> PF_INLINE void transpose_square(V (&v)[N]) {
  // Shuffles that stay within 16 bytes are the cheap ones.
  constexpr int NEAR = 16 / sizeof(Element<V>) < N ? 16 / sizeof(Element<V>) : N;
  transpose_units<NEAR, 1>(v);
  transpose_units<N, NEAR>(v);
}

// `to[c * to_stride + r] = from[r * from_stride + c]`, by squares that fit in registers.
template <class T>
PF_OUTLINED void transpose_bits(T* to, i64 to_stride, const T* from, i64 from_stride, i64 rows, i64 columns) {
  constexpr int N = REGISTER_BYTES / (sizeof(T) < 4 ? 4 : sizeof(T));
  if (rows < N || columns < N) {
    for (i64 r = 0; r < rows; ++r)
      for (i64 c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
    return;
  }
  // The last square of a ragged side overlaps the one before it.
  for (i64 row = 0; row < rows; row += N) {
    for (i64 column = 0; column < columns; column += N) {
      const i64 r = smaller(row, rows - N), c = smaller(column, columns - N);
      Vec<T, N> v[N];
      const T* line = from + r * from_stride + c;
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i, line += from_stride) {
        // The runs are too short for the hardware to see them coming.
        prefetch(line + N * from_stride);
        v[i] = load<N>(line, Full{});
      }
      transpose_square(v);
      T* target = to + c * to_stride + r;
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i, target += to_stride) store(target, v[i], Full{});
    }
  }
}

template <class T>
PF_INLINE void transpose(T* to, i64 to_stride, const T* from, i64 from_stride, i64 rows, i64 columns) {
  using U = Unsigned<T>;
  transpose_bits((U*)to, to_stride, (const U*)from, from_stride, rows, columns);
}

constexpr int SHORT_ROWS_AHEAD = 4096;  // bytes; rows are read in bursts, which the hardware follows poorly

// `columns[c * N + r] = rows[r * LENGTH + c]`. A load may run on into later rows, but not past the last.
template <int N, int LENGTH, class T> PF_OUTLINED void load_short_rows(const T* rows, T* columns, Full) {
#pragma GCC unroll 8
  for (int c = 0; c < LENGTH; c += N) {
    Vec<T, N> v[N];
#pragma GCC unroll 16
    for (int r = 0; r < N; ++r) {
      const int at = r * LENGTH + c;
      prefetch(rows + at + SHORT_ROWS_AHEAD / sizeof(T));
      v[r] = at + N <= N * LENGTH ? load<N>(rows + at, Full{}) : load<N>(rows + at, Part{LENGTH - c});
    }
    transpose_square(v);
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i)
      if (c + i < LENGTH) store(columns + (c + i) * N, v[i], Full{});
  }
}

// The reverse. The ragged square goes first, so that later stores overwrite what it spills into.
template <int N, int LENGTH, class T> PF_OUTLINED void store_short_rows(T* rows, const T* columns, Full) {
#pragma GCC unroll 8
  for (int c = (LENGTH - 1) / N * N; c >= 0; c -= N) {
    Vec<T, N> v[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) v[i] = c + i < LENGTH ? load<N>(columns + (c + i) * N, Full{}) : Vec<T, N>{};
    transpose_square(v);
#pragma GCC unroll 16
    for (int r = 0; r < N; ++r) {
      const int at = r * LENGTH + c;
      prefetch(rows + at + SHORT_ROWS_AHEAD / sizeof(T));
      if (at + N <= N * LENGTH) store(rows + at, v[r], Full{});
      else store(rows + at, v[r], Part{LENGTH - c});
    }
  }
}

template <int N, int LENGTH, class T> PF_INLINE void load_short_rows(const T* rows, T* columns, Part where) {
  for (int at = 0; at < where.count * LENGTH; ++at) columns[at % LENGTH * N + at / LENGTH] = rows[at];
}
template <int N, int LENGTH, class T> PF_INLINE void store_short_rows(T* rows, const T* columns, Part where) {
  for (int at = 0; at < where.count * LENGTH; ++at) rows[at] = columns[at % LENGTH * N + at / LENGTH];
}

}  // namespace pf
