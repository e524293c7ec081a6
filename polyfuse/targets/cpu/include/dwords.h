// What generated code packs a matmul's operands with, and the routine that multiplies them.
// A dword is one f32, two bf16 or four i8, all terms of one sum. Its C++ type is always f32.
#pragma once
#include "matmul.h"

namespace pf {

enum class Unit { fma, dot_bf16, dot_int8, amx_bf16, amx_int8 };

// Lines are the rows of the left operand, or the columns of the right one.
struct PackedOperand {
  i64 lines;
  bool along_depth;
  // Stores these blocks of these lines, with zeros past the depth. A step of `stride` goes to the
  // next line if `along_depth`, and else to the next dword of all the lines.
  void (*pack)(const Word*, i64 batch, Range lines, Range blocks, f32* to, i64 stride);
};

struct PackedMatmul {
  const Word* arguments;
  i64 batches, blocks, block_dwords;  // The last is a multiple of 16.
  PackedOperand left, right;
  // Runs the rest of the kernel on a block of finished sums. Those of integers are i32.
  void (*finish)(const Word*, i64 batch, Range rows, Range columns, const f32* sums, i64 stride);
  // If not null, rows pick their right operand by this number, and its batches count the rows too.
  i64 (*group)(const Word*, i64 row);
  // If not null, where most of the right operand's bytes are for a line and a block.
  const void* (*locate)(const Word*, i64 batch, i64 line, i64 block);
  // If not 0, the right operand is stored as whole blocks of dwords, with its lines this far apart.
  i64 line_dwords;
};

// Every thread of the team calls it, and one that gets no scratch gives up. Each unit's is in an object file of its own.
template <Unit> void multiply_packed(const PackedMatmul&, Team);

// Two bf16, given as f32.
template <class V> PF_INLINE V dword_of(V a, V b) { return bits_as<f32>(bits_as<u32>(a) >> 16 | bits_as<u32>(b)); }

// Four i8, given as i32.
template <class V> PF_INLINE auto dword_of(V a, V b, V c, V d) {
  return bits_as<f32>((a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24);
}

struct PairsOfHalves { static constexpr int from(int i) { return i / 2 + i % 2 * 16; } };

// All of `a` and then all of `b`, rounded to bf16. The instruction makes subnormals 0, as every unit for bf16 does.
template <class V> PF_INLINE V halves_of(V a, V b) {
#if PF_AVX512 && !defined(PF_MODEL_OF_UNITS)
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
  return a;
#else
  return bit_cast<V>(concatenate(to_bf16(a), to_bf16(b)));
#endif
}

// Two f32, each rounded to a bf16.
template <class V> PF_INLINE V dword_of_rounded(V a, V b) {
#if PF_AVX512 && !defined(PF_MODEL_OF_UNITS)
  if constexpr (sizeof(V) == 64) {
    const auto halves = bit_cast<Vec<u16, 32>>(halves_of(a, b));
    return bit_cast<V>(shuffle<PairsOfHalves>(halves, halves));
  }
#endif
  return dword_of(round_to_bf16(a), round_to_bf16(b));
}

// The entries that the lowest four bits of `keys` pick, from a table of 16 in one or more parts.
template <class Keys, class V, class... Rest> PF_INLINE V look_up(Keys keys, V first, Rest... rest) {
#if PF_AVX
  const auto pick = [&](V part) PF_LAMBDA {
    asm("vpermps %0, %1, %0" : "+v"(part) : "v"(keys));
    return part;
  };
  if constexpr (sizeof...(rest) == 0) return pick(first);
  else if constexpr (sizeof...(rest) == 1) return keys << 28 < 0 ? pick(rest...) : pick(first);
  else
#endif
  {
    const V parts[] = {first, rest...};
    return gather(reinterpret_cast<const f32*>(parts), keys & 15, Full{});
  }
}

#if PF_AVX512
// Each lane has two neighbouring bytes, one in each of its halves.
template <class T> PF_INLINE Vec<i32, 16> two_bytes(const T* p) {
  Vec<i32, 16> keys;
  asm("vpmovzxbw %1, %0" : "=v"(keys) : "m"(*reinterpret_cast<const u8(*)[32]>(p)));
  return keys;
}

// The entries as bf16, twice over, since a lookup of halves reads five bits.
PF_INLINE Vec<f32, 16> as_bf16_table(Vec<f32, 16> entries) { return halves_of(entries, entries); }

PF_INLINE Vec<f32, 16> look_up_two(Vec<i32, 16> keys, Vec<f32, 16> table) {
  Vec<f32, 16> found;
  asm("vpermw %2, %1, %0" : "=v"(found) : "v"(keys), "v"(table));
  return found;
}
#endif

// Copies these terms of a line of `depth`, with zeros past its end, and fetches those `ahead` of them.
template <class T> PF_INLINE void copy_terms(f32* to, const T* line, i64 depth, Range terms, i64 ahead) {
  constexpr i64 STEP = REGISTER_BYTES / sizeof(T);
  if (!terms.count) return;
  const i64 count = smaller(terms.count, depth - terms.first), whole = count / STEP * STEP;
  const T* const from = line + terms.first;
  T* const target = reinterpret_cast<T*>(to);
  for (i64 k = 0; k < whole; k += STEP) {
    prefetch(from + k + ahead);
    __builtin_memcpy(target + k, from + k, REGISTER_BYTES);
  }
  if (whole == terms.count) return;
  __builtin_memcpy(target + whole, from + whole, (count - whole) * sizeof(T));
  __builtin_memset(target + count, 0, (terms.count - count) * sizeof(T));
}

}  // namespace pf
