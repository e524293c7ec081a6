// Copying a block of an operand, of any format and layout, into rows of f32.
#pragma once
#include "tiles.h"
#include "transpose.h"

namespace pf {

struct Operand {
  const void* data;
  Format format;

  PF_INLINE i64 size() const { return format == Format::f32 ? 4 : 2; }
  PF_INLINE Operand operator+(i64 count) const { return {static_cast<const char*>(data) + count * size(), format}; }
  PF_INLINE const f32* floats() const { return static_cast<const f32*>(data); }
  PF_INLINE Ahead ahead(i64 runs, i64 length, i64 stride) const { return Ahead::of(data, runs, length * size(), stride * size()); }

  PF_INLINE f32 operator[](i64 at) const {
    if (format == Format::f32) return floats()[at];
    const u16 half = static_cast<const u16*>(data)[at];
    return format == Format::f16 ? from_f16(half) : from_bf16(half);
  }
  // Calls `use` with a function that loads the vector at a position.
  template <class Use> PF_INLINE void with_loads(Use use) const {
    const auto halves = [&](i64 at, auto where) PF_LAMBDA { return load<LANES>(static_cast<const u16*>(data) + at, where); };
    if (format == Format::f32) use([&](i64 at, auto where) PF_LAMBDA { return load<LANES>(floats() + at, where); });
    else if (format == Format::f16) use([&](i64 at, auto where) PF_LAMBDA { return from_f16(halves(at, where)); });
    else use([&](i64 at, auto where) PF_LAMBDA { return from_bf16(halves(at, where)); });
  }
};

// `to[r][c] = from[r * down + c]`, with zeros up to the end of each row's last vector.
PF_OUTLINED void pack_runs(Matrix to, const Operand from, i64 down, i64 rows, i64 columns) {
  from.with_loads([&](auto vector_at) PF_LAMBDA {
    for (i64 r = 0; r < rows; ++r)
      sweep<LANES, true>(0, columns, [&](i64 c, auto where) PF_LAMBDA {
        store(to.at(r, c), vector_at(r * down + c, where), Full{});
      });
  });
}

constexpr i64 STRIP_LENGTH = 256, STRIP_STRIDE = STRIP_LENGTH + LINE, STRIP_FLOATS = LANES * STRIP_STRIDE;

// `to[r][c] = from[r + c * across]`. Halves are widened a `strip` at a time.
PF_INLINE void pack_transposed(Matrix to, Operand from, i64 across, i64 rows, i64 columns, f32* strip) {
  if (from.format == Format::f32) return transpose(to.data, to.stride, from.floats(), across, columns, rows);
  for (i64 c = 0; c < columns; c += LANES)
    for (i64 r = 0; r < rows; r += STRIP_LENGTH) {
      const i64 count = smaller(columns - c, i64(LANES)), length = smaller(rows - r, STRIP_LENGTH);
      pack_runs({strip, STRIP_STRIDE}, from + (r + c * across), across, count, length);
      transpose(to.at(r, c), to.stride, strip, STRIP_STRIDE, count, length);
    }
}

// `to[r][c] = from[r * down + c * across]`, with zeros up to the end of each row's last vector.
// `strip` is scratch of STRIP_FLOATS.
PF_OUTLINED void pack(Matrix to, Operand from, i64 down, i64 across, i64 rows, i64 columns, f32* strip) {
  if (across == 1) return pack_runs(to, from, down, rows, columns);
  if (const i64 whole = columns / LANES * LANES; whole < columns)
    for (i64 r = 0; r < rows; ++r) store(to.at(r, whole), V{}, Full{});
  if (down == 1) return pack_transposed(to, from, across, rows, columns, strip);
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = 0; c < columns; ++c) *to.at(r, c) = from[r * down + c * across];
}

}  // namespace pf
