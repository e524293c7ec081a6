// Matmuls, cut into blocks that fit the caches.
//
// The left operand is packed a block at a time, and the right one streams past it from memory,
// fetched ahead by the tiles. An image is read where it lies instead, since packing would copy each
// pixel once for each tap; one of halves must be packed. Frozen weights come as panels, and then
// f32 rows are read in place too. Finished sums go to the kernel's own code while they are in cache.
#include "dots.h"
#include "shares.h"

namespace pf {
namespace {

constexpr i64 CHUNK = 256;             // products in one running sum
constexpr i64 SPAN = 6 * CHUNK;        // the most depth that is packed at once
constexpr i64 HEIGHT = 288;            // the most rows that are packed at once
constexpr i64 UNFINISHED = 1024;       // columns whose sums wait for the next span
constexpr i64 KEPT_FLOATS = 1 << 19;   // a right operand up to this size is packed only once...
constexpr i64 KEPT_HEIGHT = 96;        // ...and then blocks have this few rows
constexpr i64 KEPT_GROUP = 256;        // and this many columns
constexpr i64 GROUP = 64;              // columns that are finished together
constexpr i64 TRANSPOSED_GROUP = 96;
constexpr i64 FEW_COLUMNS = 128;       // too few to repay packing the left operand
constexpr i64 STREAMING_ROWS = 18;     // too few to hide the fetching of a whole chunk
constexpr i64 PACKING_COST = 8;        // of an element, in multiplications

// One thread's part of one batch.
class Share {
 public:
  Share(const Matmul& matmul, i64 batch, Range rows, Range columns, Team team)
      : p(matmul), batch(batch), rows(rows), columns(columns), depth(p.taps * p.run) {
    right = {p.right(p.arguments, batch), p.right_format};
    const bool short_runs = p.left_step == 1 && p.run <= CHUNK && p.left_format == Format::f32;
    // With few rows, all the time goes into reading the right operand, so that is read in long runs.
    const bool streams = !p.in_panels && p.rows <= STREAMING_ROWS && p.right_column_step == 1 && p.taps == 1 && p.run > CHUNK;
    chunk = even_block(depth, !streams ? CHUNK : p.rows <= TILE_ROWS ? LINE : 2 * LINE, LINE);
    if (short_runs && p.taps > 1) chunk = even_block(p.taps, CHUNK / p.run, 1) * p.run;
    direct = p.in_panels && p.left_row_step && p.left_step == 1 && p.left_format == Format::f32;
    span = direct ? depth : even_block(depth, SPAN, chunk);
    keeps = rows.count > HEIGHT && span >= depth && depth * columns.count <= KEPT_FLOATS;
    // A linear layer's weights need no packing if the vectors run down the rows instead.
    const bool fills_vectors = rows.count <= LANES || rounded_up(rows.count, LANES) - rows.count <= PACKING_COST;
    transposed = !keeps && p.right_step == 1 && p.left_row_step && fills_vectors && depth >= CHUNK;
    listed = short_runs && !transposed && !direct && (p.taps > 1 || p.in_panels || columns.count <= FEW_COLUMNS);
    height = even_block(rows.count, keeps ? KEPT_HEIGHT : HEIGHT, transposed ? LANES : TILE_ROWS);
    group = transposed ? TRANSPOSED_GROUP : even_block(columns.count, streams ? UNFINISHED : keeps ? KEPT_GROUP : GROUP, PANEL);
    width = span < depth ? even_block(columns.count, UNFINISHED, group) : columns.count;
    tall = rounded_up(height, transposed ? PANEL : 1);
    const i64 table_floats = rounded_up(tall * taps_in(span) * sizeof(f32*) / sizeof(f32), LINE);
    const i64 left_floats = direct ? 0 : listed ? table_floats + CHUNK : rounded_up(tall * span, LINE), group_floats = tall * group;
    const i64 sums_floats = span < depth ? tall * width : group_floats;
    const i64 panel_floats = keeps && !p.in_panels ? span * rounded_up(columns.count, PANEL) : chunk * PANEL;
    const i64 floats = STRIP_FLOATS + left_floats + sums_floats + larger(panel_floats, group_floats);
    if (!(strip = static_cast<f32*>(team.scratch(floats * sizeof(f32))))) return;
    left = strip + STRIP_FLOATS, sums = left + left_floats, spare = sums + sums_floats;
    if (listed) zeros = static_cast<f32*>(__builtin_memset(left + table_floats, 0, p.run * sizeof(f32)));
  }

  // False if there is no scratch.
  bool run(Work& work) {
    if (!strip) return false;
    for (Range block; (block = work.claim_rows(batch, rows, height)).count;)
      for (i64 column = columns.first; column < columns.last(); column += width)
        for (i64 k = 0; k < depth; k += span)
          run_block(work, block, within(columns, column, width), within({0, depth}, k, span));
    return true;
  }

 private:
  Operand left_at(i64 row, i64 tap) const { return {p.left(p.arguments, batch, row, tap), p.left_format}; }
  Operand right_at(i64 k, i64 column) const {
    if (p.in_panels) return right + ((column / PANEL * depth + k) * PANEL + column % PANEL);
    return right + (k * p.right_step + column * p.right_column_step);
  }

  i64 taps_in(i64 count) const { return blocks(count, p.run); }
  const f32** table() const { return reinterpret_cast<const f32**>(left); }

  void run_block(Work& work, Range block, Range wide, Range ks) {
    if (!work.claim_columns(within(wide, wide.first, group)).count) return;
    if (listed) list_left(block, ks);
    else if (!direct)
      for (i64 k = ks.first; k < ks.last(); k += chunk)
        pack_left(left + (k - ks.first) * tall, block, within(ks, k, chunk));
    ahead = keeps && block.first > rows.first ? left_after(block) : Ahead{};
    for (i64 column = wide.first; column < wide.last(); column += group) {
      const Range few = work.claim_columns(within(wide, column, group));
      if (!few.count) break;
      f32* own = sums + (span < depth ? (column - wide.first) * tall : 0);
      for (i64 k = ks.first; k < ks.last(); k += chunk) {
        const Range part = within(ks, k, chunk);
        const bool more = part.last() < ks.last();
        const Range next_ks = within(ks, more ? part.last() : ks.first, chunk);
        const Range next = more ? few : within(columns, few.last(), group);
        const Rows a = left_rows(block, ks, part);
        if (transposed) multiply_transposed({own, tall}, a.matrix.data, block, few, part, next, next_ks);
        else if (p.in_panels) multiply_panels({own, group}, a, block, few, part, next, next_ks);
        else multiply_upright({own, group}, a, block, few, part, next, next_ks);
      }
      if (ks.last() < depth || p.in_panels) continue;
      if (transposed) transpose(spare, group, own, tall, few.count, rounded_up(block.count, LANES));
      p.finish(p.arguments, batch, block, few, transposed ? spare : own, group);
    }
  }

  Rows left_rows(Range block, Range ks, Range part) const {
    if (direct) return {{const_cast<f32*>(left_at(block.first, 0).floats()) + part.first, p.left_row_step}, part.count};
    if (listed) return {{}, p.run, taps_in(part.count), table() + taps_in(part.first - ks.first), taps_in(ks.count)};
    return {{left + (part.first - ks.first) * tall, chunk}, part.count};
  }

  void list_left(Range block, Range ks) const {
    const f32** entry = table();
    const Range taps{taps_in(ks.first), taps_in(ks.count)};
    for (i64 row = block.first; row < block.last(); ++row)
      for (i64 tap = taps.first; tap < taps.last(); ++tap) {
        const f32* start = left_at(row, tap).floats();
        *entry++ = start ? start : zeros;
      }
  }

  void pack_left(f32* to, Range block, Range ks) const {
    if (p.left_row_step) {
      const Operand from = left_at(block.first, 0) + ks.first * p.left_step;
      if (!transposed) return pack({to, chunk}, from, p.left_row_step, p.left_step, block.count, ks.count, strip);
      for (i64 row = 0; row < block.count; row += PANEL)
        pack({to + row * chunk, PANEL}, from + row * p.left_row_step, p.left_step, p.left_row_step,
             ks.count, smaller(block.count - row, i64(PANEL)), strip);
      return;
    }
    const i64 first_tap = ks.first / p.run, skipped = ks.first % p.run;
    for (i64 row = block.first; row < block.last(); ++row, to += chunk)
      for (i64 done = 0, tap = first_tap, skip = skipped; done < ks.count; ++tap, skip = 0) {
        const i64 count = smaller(p.run - skip, ks.count - done);
        const Operand from = left_at(row, tap);
        if (!from.data) __builtin_memset(to + done, 0, count * sizeof(f32));
        else if (p.left_step != 1)
          for (i64 k = 0; k < count; ++k) to[done + k] = from[(skip + k) * p.left_step];
        else
          from.with_loads([&](auto vector_at) PF_LAMBDA {
            sweep<LANES, true>(0, count, [&](i64 k, auto where) PF_LAMBDA { store(to + done + k, vector_at(skip + k, where), where); });
          });
        done += count;
      }
  }

  Ahead left_after(Range block) const {
    const Range next = within(rows, block.last(), height);
    if (next.count <= 0 || !p.left_row_step || p.left_step != 1) return {};
    return left_at(next.first, 0).ahead(next.count, depth, p.left_row_step);
  }

  Ahead right_ahead(Range some, i64 most, Range ks) const {
    const Operand start = right_at(ks.first, some.first);
    const i64 count = smaller(some.count, most);
    if (p.right_column_step == 1) return start.ahead(ks.count, count, p.right_step);
    return start.ahead(count, ks.count, p.right_column_step);
  }

  // Vectors run along the columns, which are packed a panel at a time.
  void multiply_upright(Matrix out, Rows a, Range block, Range few, Range ks, Range next, Range next_ks) {
    for (i64 column = few.first; column < few.last(); column += PANEL) {
      const i64 count = smaller(few.last() - column, i64(PANEL));
      f32* panel = spare + (keeps ? (column - columns.first) * span + ks.first * PANEL : 0);
      if (!keeps || block.first == rows.first) {
        pack({panel, PANEL}, right_at(ks.first, column), p.right_step, p.right_column_step, ks.count, count, strip);
        const Range rest = within(few, column + PANEL, PANEL);
        ahead = rest.count > 0 ? right_ahead(rest, PANEL, ks) : right_ahead(next, PANEL, next_ks);
      }
      tiles_down(out.from(0, column - few.first), ks.first > 0, a, block.count, panel, count, ahead);
    }
  }

  // The last chunk's rows are finished a tile at a time, so that their stores overlap the next tile.
  void multiply_panels(Matrix out, Rows a, Range block, Range few, Range ks, Range next, Range next_ks) {
    if (!keeps || block.first == rows.first)
      ahead = right_at(next_ks.first, next.first / PANEL * PANEL).ahead(blocks(next.count, PANEL), next_ks.count * PANEL, depth * PANEL);
    const bool is_last = ks.last() == depth;
    const i64 step = is_last ? TILE_ROWS : block.count;
    for (i64 row = 0; row < block.count; row += step) {
      const Range some = within(block, block.first + row, step);
      for (i64 column = few.first; column < few.last(); column += PANEL)
        tiles_down(out.from(row, column - few.first), ks.first > 0, a.from(row), some.count,
                   right_at(ks.first, column).floats(), within(few, column, PANEL).count, ahead);
      if (is_last) p.finish(p.arguments, batch, some, few, out.at(row, 0), out.stride);
    }
  }

  // Vectors run down the rows, and `out` is transposed.
  void multiply_transposed(Matrix out, const f32* packed, Range block, Range few, Range ks, Range next, Range next_ks) {
    for (i64 column = few.first; column < few.last(); column += TILE_ROWS) {
      const Operand from = right_at(ks.first, column);
      const i64 count = within(few, column, TILE_ROWS).count;
      Matrix weights{const_cast<f32*>(from.floats()), p.right_column_step};
      if (from.format != Format::f32) pack_runs(weights = {spare, chunk}, from, p.right_column_step, count, ks.count);
      const Range rest = within(few, column + TILE_ROWS, TILE_ROWS);
      ahead = rest.count > 0 ? right_ahead(rest, TILE_ROWS, ks) : right_ahead(next, TILE_ROWS, next_ks);
      tiles_across(out.from(column - few.first, 0), ks.first > 0, {weights, ks.count}, count, packed, PANEL * chunk, block.count, ahead);
    }
  }

  const Matmul& p;
  const i64 batch;
  const Range rows, columns;
  const i64 depth;
  Operand right;
  i64 chunk, span, height, tall, group, width;
  bool keeps, transposed, listed, direct;
  f32 *strip, *left, *sums, *spare, *zeros;
  Ahead ahead;
};

// False if there is no scratch.
bool multiply_part(const Matmul& p, Work& work, Work::Part part, Team team) {
  if (p.taps && p.run && !suits_dots(p)) return Share(p, part.batch, part.rows, part.columns, team).run(work);
  const Range rows = work.claim_rows(part.batch, part.rows, part.rows.count), columns = work.claim_columns(part.columns);
  if (suits_dots(p)) return multiply_by_dots(p, part.batch, columns, team);
  alignas(64) static constexpr f32 ZEROS[GROUP] = {};
  for (i64 first = columns.first; first < columns.last(); first += GROUP)
    p.finish(p.arguments, part.batch, rows, within(columns, first, GROUP), ZEROS, 0);
  return true;
}

}  // namespace

void multiply(const Matmul& p, Team team) {
  const Sharing sharing{LANES, p.in_panels ? PANEL : LINE, HEIGHT, PACKING_COST, suits_dots(p) ? 0 : p.taps * p.run};
  share_out(p.batches, p.rows, p.columns, sharing, team, [&](Work& work, Work::Part part) { return multiply_part(p, work, part, team); });
}

}  // namespace pf
