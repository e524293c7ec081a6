// Matmuls on one matrix unit, `PF_UNIT`, whose operands the kernel's own code packs.
//
// A unit multiplies *lines*, each a run of dwords, by a *panel*, in which each lane is one. A block of
// the left operand is kept in L2. The right one streams past it through L1, in whichever of the two
// forms its memory suits, so it is never transposed; if it makes the lines, the sums are.
#include "shares.h"
#include "transpose.h"
#include "units.h"

namespace pf {
namespace {

constexpr i64 STREAMED_DWORDS = 8 << 10;  // of the right operand, in L1 at once
constexpr i64 OVERLAPPED_DWORDS = 2 << 10;  // so few that the next are packed while they are multiplied
constexpr i64 KEPT_DWORDS = 256 << 10;    // of the left operand, in L2
constexpr i64 WAITING_SUMS = 256 << 10;   // for the next span of the depth
constexpr i64 FEW_ROWS = 32;
constexpr i64 GROUP = 192;                // columns that are finished together

enum class Form { dots, lines, panels };  // that of the right operand

// One thread's part of one batch. Depths are counted in blocks.
template <class U> class Share {
 public:
  Share(const PackedMatmul& matmul, i64 batch, Range rows, Range columns, Team team)
      : p(matmul), batch(batch), right_batch(p.group ? batch * p.left.lines + rows.first : batch), rows(rows), columns(columns),
        all_rows(p.group ? rows.count : p.left.lines),
        form(!p.right.along_depth ? Form::panels : all_rows <= U::MOST_DOT_ROWS ? Form::dots : Form::lines),
        panel(form == Form::lines ? U::panel_for(rows.count) : U::PANEL), unit(panel) {
    const i64 depth = larger(p.blocks, i64(1));
    overlaps = U::HOLDS_SUMS && form == Form::lines && rows.count <= FEW_ROWS;
    height = even_block(rows.count, U::HEIGHT, U::PANEL);
    const i64 streamed = form == Form::dots ? 2 * LINE : form == Form::lines ? U::LINES : (all_rows <= FEW_ROWS ? 4 : 1) * panel;
    chunk = even_block(depth, larger((overlaps ? OVERLAPPED_DWORDS : STREAMED_DWORDS) / streamed / p.block_dwords, i64(1)), 1);
    stride = chunk * p.block_dwords + LINE;
    kept_floats = form == Form::lines ? rounded_up(smaller(rows.count, height), panel) * chunk * p.block_dwords
                                      : rounded_up(padded(smaller(rows.count, height)), form == Form::dots ? 4 : LINE) * stride;
    span = even_block(depth, larger(KEPT_DWORDS / kept_floats, i64(1)) * chunk, chunk);
    width = span < depth ? even_block(columns.count, WAITING_SUMS / height, GROUP) : columns.count;
    const i64 all_kept = span / chunk * kept_floats, sums_floats = (height + LINE) * (span < depth ? width : GROUP);
    const i64 spare_floats = larger(larger(2 * U::LINES, U::PANEL) * stride, LINE * GROUP);
    if (!(kept = static_cast<f32*>(team.scratch((all_kept + sums_floats + spare_floats) * sizeof(f32))))) return;
    sums = kept + all_kept, spare = sums + sums_floats;
    if (!p.blocks) __builtin_memset(sums, 0, sums_floats * sizeof(f32));
  }

  // False if there is no scratch.
  bool run(Work& work) {
    if (!kept) return false;
    for (Range block; (block = work.claim_rows(batch, rows, height)).count;)
      for (i64 column = columns.first; column < columns.last(); column += width)
        for (i64 k = 0; k == 0 || k < p.blocks; k += span)
          run_block(work, block, within(columns, column, width), within({0, p.blocks}, k, span));
    return true;
  }

 private:
  i64 dwords(Range ks) const { return ks.count * p.block_dwords; }

  // Calls `use(part, left)` for each chunk of the span, with the left operand's dwords of it.
  template <class Use> PF_INLINE void each_chunk(Range ks, Use use) const {
    f32* left = kept;
    for (i64 k = ks.first; k < ks.last(); k += chunk, left += kept_floats) use(within(ks, k, chunk), left);
  }

  void run_block(Work& work, Range block, Range wide, Range ks) {
    if (!work.claim_columns(within(wide, wide.first, GROUP)).count) return;
    each_chunk(ks, [&](Range part, f32* left) { pack_left(left, block, part); });
    for (i64 column = wide.first; column < wide.last(); column += GROUP) {
      const Range few = work.claim_columns(within(wide, column, GROUP));
      if (!few.count) break;
      f32* const own = sums + (span < p.blocks ? (column - wide.first) * (height + LINE) : 0);
      const Matrix out{own, form == Form::lines ? height + LINE : GROUP};
      if (form == Form::panels) stream_panels(out, block, few, ks);
      else if (form == Form::lines && !overlaps) stream_lines(out, block, few, ks);
      else if constexpr (U::HOLDS_SUMS) stream_overlapped(out, block, few, ks);
      else stream_dots(out, block, few, ks);
      if (ks.last() == p.blocks) finish(out, block, few);
    }
  }

  // Whole squares are quicker to transpose than all but the thinnest strips.
  static i64 padded(i64 count) { return count > 4 ? rounded_up(count, LANES) : count; }

  void finish(Matrix out, Range block, Range few) const {
    if (form != Form::lines) return p.finish(p.arguments, batch, block, few, out.data, out.stride);
    for (i64 row = 0; row < block.count; row += LINE) {
      const Range some = within(block, block.first + row, LINE);
      transpose(spare, GROUP, out.at(0, row), out.stride, padded(few.count), padded(some.count));
      p.finish(p.arguments, batch, some, few, spare, GROUP);
    }
  }

  // As panels if the right operand makes the lines, and else as lines.
  void pack_left(f32* to, Range block, Range ks) const {
    const bool as_panels = form == Form::lines, along = p.left.along_depth;
    for (i64 row = 0; row < block.count; row += panel, to += panel * (as_panels ? dwords(ks) : stride)) {
      const Range some = within(block, block.first + row, panel);
      p.left.pack(p.arguments, batch, some, ks, along == as_panels ? spare : to, along ? stride : panel);
      if (along && as_panels) transpose(to, panel, spare, stride, padded(some.count), dwords(ks));
      else if (!along && !as_panels) transpose(to, stride, spare, panel, dwords(ks), padded(some.count));
    }
  }

  void stream_lines(Matrix out, Range block, Range few, Range ks) {
    for (i64 column = few.first; column < few.last(); column += U::LINES)
      each_chunk(ks, [&](Range part, f32* left) {
        const Range some = within(few, column, U::LINES);
        const bool in_place = !U::HOLDS_SUMS && p.line_dwords && some.count == U::LINES;
        if (!in_place) p.right.pack(p.arguments, right_batch, some, part, spare, stride);
        const Matrix lines = in_place ? Matrix{(f32*)p.locate(p.arguments, right_batch, some.first, part.first), p.line_dwords} : Matrix{spare, stride};
        Ahead ahead = !in_place              ? ahead_of({some.last() + U::LINES, U::LINES}, part)
                      : part.last() < ks.last() ? ahead_of(some, within(ks, part.last(), chunk))
                                                : ahead_of({some.last(), U::LINES}, within(ks, ks.first, chunk));
        for (i64 row = 0; row < block.count; row += panel)
          unit.multiply(out.from(column - few.first, row), part.first > 0, lines, some.count, left + row * dwords(part),
                        smaller(block.count - row, panel), dwords(part), ahead);
      });
  }

  // A tile cannot be loaded from stores that are still on their way, so each chunk waits for one turn.
  void stream_overlapped(Matrix out, Range block, Range few, Range ks) {
    Ahead none;
    for (i64 column = few.first; column < few.last(); column += U::LINES) {
      const Range some = within(few, column, U::LINES);
      const typename U::Shape shape{some.count > U::SIDE, block.count > U::SIDE};
      f32 *now = spare, *next = spare + U::LINES * stride;
      unit.begin(shape, out.from(column - few.first, 0), ks.first > 0);
      p.right.pack(p.arguments, right_batch, some, within(ks, ks.first, chunk), now, stride);
      each_chunk(ks, [&](Range part, f32* left) PF_LAMBDA {
        p.right.pack(p.arguments, right_batch, some, within(ks, part.last(), chunk), next, stride);
        unit.add(shape, {now, stride}, left, dwords(part), none);
        f32* const free = now;
        now = next, next = free;
      });
      unit.end(shape, out.from(column - few.first, 0));
    }
  }

  void stream_panels(Matrix out, Range block, Range few, Range ks) {
    Ahead none;
    each_chunk(ks, [&](Range part, f32* left) {
      for (i64 column = few.first; column < few.last(); column += panel) {
        const Range some = within(few, column, panel);
        p.right.pack(p.arguments, right_batch, some, part, spare, panel);
        unit.multiply(out.from(0, column - few.first), part.first > 0, {left, stride}, block.count, spare, some.count, dwords(part), none);
      }
    });
  }

  void stream_dots(Matrix out, Range block, Range few, Range ks) {
    for (i64 column = few.first; column < few.last(); column += U::DOT_LINES)
      each_chunk(ks, [&](Range part, f32* left) {
        p.right.pack(p.arguments, right_batch, within(few, column, U::DOT_LINES), part, spare, stride);
        unit.multiply_by_dots(out.from(0, column - few.first), part.first > 0, {left, stride}, block.count, {spare, stride}, dwords(part));
      });
  }

  // A packer fetches the lines after its own in one burst. With many rows, those after that are
  // fetched while the unit is busy.
  Ahead ahead_of(Range lines, Range ks) const {
    if (!p.locate || lines.last() > columns.last()) return {};
    const auto at = [&](i64 line, i64 k) { return static_cast<const char*>(p.locate(p.arguments, right_batch, line, k)); };
    const char* const start = at(lines.first, ks.first);
    return Ahead::of(start, lines.count, at(lines.first, ks.last()) - start, at(lines.first + 1, ks.first) - start);
  }

  const PackedMatmul& p;
  const i64 batch, right_batch;
  const Range rows, columns;
  const i64 all_rows;  // The order of a sum follows this, and not which thread has it.
  const Form form;
  const i64 panel;  // its lanes
  const U unit;
  bool overlaps;
  i64 height, width, chunk, span, stride, kept_floats;
  f32 *kept, *sums, *spare;
};

// Neighbouring rows of one group share a pass over its right operand.
Range first_group(const PackedMatmul& p, Range rows) {
  i64 count = p.group ? 1 : rows.count;
  while (count < rows.count && p.group(p.arguments, rows.first + count) == p.group(p.arguments, rows.first)) ++count;
  return {rows.first, count};
}

}  // namespace

template <Unit UNIT> void multiply_packed(const PackedMatmul& p, Team team) {
  using U = typename Of<UNIT>::type;
  // A few rows take as long as reading the weights does.
  const i64 depth = p.group ? 0 : p.blocks * p.block_dwords * blocks(LINE, larger(p.left.lines, i64(1)));
  share_out(p.batches, p.left.lines, p.right.lines, {2 * LINE, 2 * LINE, U::HEIGHT, U::MOST_DOT_ROWS ? 8 : 32, depth}, team,
            [&](Work& work, Work::Part part) { return Share<U>(p, part.batch, first_group(p, part.rows), part.columns, team).run(work); });
}

template void multiply_packed<Unit::PF_UNIT>(const PackedMatmul&, Team);

}  // namespace pf
