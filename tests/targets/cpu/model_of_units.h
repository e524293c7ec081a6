// The instructions of AMX, AVX512-BF16 and VNNI in plain C++, after Intel's manual, so that the code
// around them is tested on any processor with AVX2.
#pragma once
#define PF_MODEL_OF_UNITS
#include "../routines/tiles.h"

namespace pf {

struct TileState { int lanes; u32 dwords[8][16][16]; };
inline thread_local TileState tile_state;

inline auto& tile(int number) {
  if (!tile_state.lanes) __builtin_trap();
  return tile_state.dwords[number];
}
inline void configure_tiles(int lanes) { tile_state = {lanes}; }
inline int line_bytes(int number) { return number / 2 == 2 ? 64 : 4 * tile_state.lanes; }
inline void release_tiles() { tile_state = {}; }
template <int T> void zero_tile() { __builtin_memset(tile(T), 0, sizeof tile(T)); }
template <int T> void load_tile(Matrix from) {
  for (int line = 0; line < 16; ++line) __builtin_memcpy(tile(T)[line], from.at(line, 0), line_bytes(T));
}
template <int T> void store_tile(Matrix to) {
  for (int line = 0; line < 16; ++line) __builtin_memcpy(to.at(line, 0), tile(T)[line], line_bytes(T));
}

inline f32 flushed(u32 bits) { return bit_cast<f32>(bits & 0x7f800000 ? bits : bits & 0x80000000); }
inline u32 plus_bf16_products(u32 total, u32 a, u32 b) {
  for (int shift = 0; shift <= 16; shift += 16)
    total = bit_cast<u32>(fma(flushed(a << shift & 0xffff0000), flushed(b << shift & 0xffff0000), flushed(total)));
  return total;
}
inline u32 plus_i8_products(u32 total, u32 a, u32 b) {
  for (int shift = 0; shift < 32; shift += 8) total += i8(a >> shift) * i8(b >> shift);
  return total;
}

template <bool INTEGERS, int SUMS, int A, int B> __attribute__((noinline)) void multiply_tiles() {
  auto &sums = tile(SUMS), &a = tile(A), &b = tile(B);
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; ++n) sums[m][n] = (INTEGERS ? plus_i8_products : plus_bf16_products)(sums[m][n], a[m][k], b[k][n]);
}

__attribute__((noinline)) inline void accumulate_bf16(V& total, V a, V b) {
  for (int n = 0; n < LANES; ++n)
    total[n] = bit_cast<f32>(plus_bf16_products(bit_cast<u32>(f32(total[n])), bit_cast<u32>(f32(a[n])), bit_cast<u32>(f32(b[n]))));
}

__attribute__((noinline)) inline void accumulate_bytes(V& total, V a, V b) {
  auto sums = bits_as<u32>(total);
  for (int n = 0; n < LANES; ++n)
    for (int shift = 0; shift < 32; shift += 8) sums[n] += u8(bits_as<u32>(a)[n] >> shift) * i8(bits_as<u32>(b)[n] >> shift);
  total = bits_as<f32>(sums);
}

}  // namespace pf
