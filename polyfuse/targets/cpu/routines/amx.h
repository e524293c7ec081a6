// AMX as a matrix unit. Each of its eight tiles is 16 lines of up to 16 dwords.
#pragma once
#include "tiles.h"

namespace pf {

#ifndef PF_MODEL_OF_UNITS
// Tiles 4 and 5 are whole, and the lines of the others have `lanes` dwords.
PF_INLINE void configure_tiles(int lanes) {
  const u16 n = 4 * lanes;
  struct alignas(64) { u8 palette, unused[15]; u16 line_bytes[16]; u8 lines[16]; }
  const shapes{1, {}, {n, n, n, n, 64, 64, n, n}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
PF_INLINE void release_tiles() { asm volatile("tilerelease"); }
template <int T> PF_INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(T)); }
template <int T> PF_INLINE void load_tile(Matrix from) {
  asm volatile("tileloadd (%1,%2,4), %%tmm%c0" : : "i"(T), "r"(from.data), "r"(from.stride) : "memory");
}
template <int T> PF_INLINE void store_tile(Matrix to) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "i"(T), "r"(to.data), "r"(to.stride) : "memory");
}
template <bool INTEGERS, int SUMS, int A, int B> PF_INLINE void multiply_tiles() {
  if constexpr (INTEGERS) asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(A), "i"(B));
  else asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(A), "i"(B));
}
#endif

// Tiles 0 to 3 hold sums, 4 and 5 lines, and 6 and 7 the panel. Whole tiles are read and written:
// what lies past the last line or lane reaches no sum that counts.
template <bool INTEGERS> class Amx {
 public:
  static constexpr int SIDE = 16, PANEL = 2 * SIDE, LINES = 2 * SIDE, MOST_DOT_ROWS = 0, HEIGHT = 256;
  static constexpr bool HOLDS_SUMS = true;

  // A panel that is narrow stays in L1.
  static i64 panel_for(i64 lanes) { return lanes <= 4 ? lanes : lanes <= SIDE ? SIDE : PANEL; }

  explicit Amx(i64 panel) : panel(panel) { configure_tiles(smaller<i64>(panel, SIDE)); }
  ~Amx() { release_tiles(); }

  void multiply(Matrix sums, bool adds, Matrix a, i64 lines, const f32* b, i64 lanes, i64 depth, Ahead& ahead) const {
    for (i64 line = 0; line < lines; line += LINES) {
      const Shape shape{lines - line > SIDE, lanes > SIDE};
      begin(shape, sums.from(line, 0), adds);
      add(shape, a.from(line, 0), b, depth, ahead);
      end(shape, sums.from(line, 0));
    }
  }

  // The three steps for one square of sums, which stays in the tiles between them.
  struct Shape { bool tall, wide; };
  static PF_INLINE void begin(Shape shape, Matrix sums, bool adds) {
    each_sum(shape, sums, [&](auto tile, Matrix part) PF_LAMBDA { adds ? load_tile<tile.NUMBER>(part) : zero_tile<tile.NUMBER>(); });
  }
  PF_INLINE void add(Shape shape, Matrix a, const f32* lanes, i64 depth, Ahead& ahead) const {
    const Matrix b{const_cast<f32*>(lanes), panel};
    for (i64 k = 0; k < depth; k += SIDE) {
      load_tile<4>(a.from(0, k)), load_tile<6>(b.from(k, 0));
      multiply_tiles<INTEGERS, 0, 4, 6>();
      if (shape.wide) load_tile<7>(b.from(k, SIDE)), multiply_tiles<INTEGERS, 1, 4, 7>();
      if (shape.tall) load_tile<5>(a.from(SIDE, k)), multiply_tiles<INTEGERS, 2, 5, 6>();
      if (shape.tall && shape.wide) multiply_tiles<INTEGERS, 3, 5, 7>();
      ahead.fetch(), ahead.fetch(), ahead.fetch(), ahead.fetch();
    }
  }
  static PF_INLINE void end(Shape shape, Matrix sums) {
    each_sum(shape, sums, [](auto tile, Matrix part) PF_LAMBDA { store_tile<tile.NUMBER>(part); });
  }

 private:
  template <int N> struct Tile { static constexpr int NUMBER = N; };
  template <class Use> static PF_INLINE void each_sum(Shape shape, Matrix sums, Use use) {
    use(Tile<0>{}, sums);
    if (shape.wide) use(Tile<1>{}, sums.from(0, SIDE));
    if (shape.tall) use(Tile<2>{}, sums.from(SIDE, 0));
    if (shape.tall && shape.wide) use(Tile<3>{}, sums.from(SIDE, SIDE));
  }

  const i64 panel;
};

}  // namespace pf
