// Attention and its gradients on one matrix unit, `PF_UNIT`, a block of queries at a time, so that
// scores stay in the cache.
#include "few_queries.h"
#include "softmax.h"
#include "units.h"

namespace pf {
namespace {

constexpr i64 KEYS = 256;                      // scored at once
constexpr i64 SCORE_STRIDE = KEYS + 3 * LINE;  // with room to pad a row to two whole vectors
constexpr i64 STRIP = 48;                      // rows that fill the tiles of every unit
constexpr i64 MANY_ROWS = 2 * STRIP;           // for keys and values that a core's cache cannot hold
constexpr i64 MOST_ROWS = 4 * STRIP;           // for keys and values that are repacked for each block of rows
constexpr i64 CACHED_DWORDS = 1 << 17;
constexpr i64 KEPT_DWORDS = 1 << 21;  // Up to this size, a batch's keys and values are packed once.
constexpr i64 COMPUTED_KEYS = 32;     // that L1 holds as f32

bool reads_in_place(const Attention& a) {
  const Lines &k = a.key_lines[0], &v = a.values[0];
  return a.is_softmax && a.products == 1 && a.rows <= 2 * QUERIES_AT_ONCE && k.step == 1 && v.step == 1 && v.length % LANES == 0;
}

// A unit takes `TERMS` elements in a dword, and whole lines of dwords.
template <class U, int TERMS> class Attender {
 public:
  explicit Attender(const Attention& attention) : a(attention), unit(PANEL), softmax(a.keys), in_place(reads_in_place(a)) {}

  // The dwords that a key and its values take when packed.
  static i64 dwords_of_a_key(const Attention& a) {
    i64 count = a.sums * rounded_up(a.values[0].length, PANEL) / TERMS;
    for (int n = 0; n < a.products; ++n) count += dwords(a.key_lines[n].length);
    return count;
  }

  // Makes room for `height` rows and `count` keys. False if there is no scratch.
  bool reserve(i64 height, i64 count, Team team) {
    room = rounded_up(count, KEY_BLOCK), holds_all = count >= a.keys && count, height = rounded_up(height, LINE);
    i64 longest = wide;
    for (int n = 0; n < a.products; ++n) longest = larger(longest, rounded_up(a.queries[n].length, 2 * LINE));
    const int planes = larger(larger(a.products, a.sums), 1 + a.has_factor);
    computed.stride = longest;
    const i64 of_a_row = planes * SCORE_STRIDE + a.sums * wide + a.products * longest + sizeof(Softmax) / sizeof(f32);
    const i64 floats = STRIP_FLOATS + 2 * KEY_BLOCK * larger(longest, KEY_BLOCK) + room * dwords_of_a_key(a) + height * of_a_row;
    f32* next = static_cast<f32*>(team.scratch(floats * sizeof(f32)));
    if (!next) return false;
    const auto take = [&](i64 size) { return (next += size) - size; };
    strip = take(STRIP_FLOATS), computed.data = take(KEY_BLOCK * larger(longest, KEY_BLOCK)), staged = take(KEY_BLOCK * larger(longest, KEY_BLOCK));
    for (int n = 0; n < a.products; ++n) keys[n] = take(room * dwords(a.key_lines[n].length));
    for (int n = 0; n < a.sums; ++n) values[n] = take(a.values[n].length ? room / TERMS * wide : 0);
    scores = {take(planes * height * SCORE_STRIDE), SCORE_STRIDE, height * SCORE_STRIDE};
    sums = {take(a.sums * height * wide), wide, height * wide};
    queries = {take(a.products * height * longest), longest, height * longest};
    found = reinterpret_cast<Softmax*>(next);
    // Rows that only fill up a few queries are multiplied too, and subnormals in them would be slow.
    if (in_place) __builtin_memset(scores.data, 0, (next - scores.data) * sizeof(f32));
    return true;
  }

  void run(i64 batch, Range rows) {
    if (batch != current) start_batch(batch);
    softmax.has_huge_values = in_place || (softmax.has_huge_values && holds_all);  // Unseen values may be.
    for (int n = 0; n < a.products; ++n) pack_queries(n, rows);
    for (i64 row = 0; row < rows.count; ++row) found[row] = {softmax.NOTHING, softmax.NOTHING, 0};
    for (int n = 0; n < a.sums; ++n) __builtin_memset(plane(sums, n).data, 0, rows.count * wide * sizeof(f32));
    const u8* const states = a.states ? a.states(a.arguments, batch, rows.first) : nullptr;
    const auto state = [&](i64 key) { return states ? states[key / KEY_BLOCK] : PARTLY_SEEN; };
    for (i64 first = 0, last; first < a.keys; first = last) {
      for (last = first + KEY_BLOCK; last < smaller(first + KEYS, a.keys) && state(last) == state(first);) last += KEY_BLOCK;
      if (state(first) != HIDDEN) add(rows, {first, smaller(last, a.keys) - first}, state(first) == WHOLLY_SEEN);
    }
    for (i64 row = 0; row < rows.count && a.is_softmax; ++row) softmax.normalise(found[row], sums.data + row * wide, width);
    a.finish(a.arguments, batch, rows, found, sums);
  }

 private:
  // Some lines of an operand, where they lie or have been computed.
  struct Block { Operand first; i64 line_step, step; };

  static i64 dwords(i64 terms) { return TERMS == 1 ? terms : rounded_up(terms, 2 * LINE) / 2; }
  static Matrix plane(Planes all, int n) { return {all.data + n * all.gap, all.stride}; }

  Block block_of(const Lines& lines, const void* start, Range some) const {
    if (!lines.compute) return {Operand{start, lines.format} + some.first * lines.line_step, lines.line_step, lines.step};
    lines.compute(a.arguments, current, some, computed.data, computed.stride);
    return {{computed.data, Format::f32}, computed.stride, 1};
  }

  template <class Use> static PF_INLINE void in_steps(Range whole, i64 step, Use use) {
    for (i64 first = whole.first; first < whole.last(); first += step) use(Range{first, smaller(step, whole.last() - first)}, first - whole.first);
  }

  void start_batch(i64 batch) {
    const Starts earlier = starts;
    a.operands(a.arguments, current = batch, starts.queries, starts.keys, starts.values);
    for (int n = 0; n < a.products && holds_all; ++n)
      if (!starts.keys[n] || starts.keys[n] != earlier.keys[n]) pack_keys(n, {0, a.keys});
    for (int n = 0; n < a.sums && holds_all; ++n)
      if (!starts.values[n] || starts.values[n] != earlier.values[n]) softmax.has_huge_values = false, pack_values(n, {0, a.keys});
  }

  // Makes a line of f32 into one of dwords, in place.
  static PF_INLINE void as_dwords(f32* line, i64 count) {
    if constexpr (TERMS == 2) {
      store(line + count, V{}, Part{int(smaller<i64>(2 * dwords(count) - count, LANES))});
      if (2 * dwords(count) - count > LANES) store(line + 2 * dwords(count) - LANES, V{}, Full{});
      for (i64 at = 0; at < count; at += 2 * LANES)
        store(line + at / 2, halves_of(load<LANES>(line + at, Full{}), load<LANES>(line + at + LANES, Full{})), Full{});
    }
  }

  // Packs `depth` lines of `lanes` elements, which are `from[line * down + lane * across]`, as a panel.
  void pack_panel(f32* to, Operand from, i64 down, i64 across, i64 depth, i64 lanes) const {
    pack({TERMS == 1 ? to : staged, PANEL}, from, down, across, depth, lanes, strip);
    for (i64 k = 0; TERMS == 2 && k < dwords(depth); ++k)
      for (i64 lane = 0; lane < lanes; lane += LANES) {
        const auto term = [&](i64 line) PF_LAMBDA { return line < depth ? load<LANES>(staged + line * PANEL + lane, Full{}) : V{}; };
        store(to + k * PANEL + lane, dword_of(term(2 * k), term(2 * k + 1)), Full{});
      }
  }

  void pack_queries(int n, Range rows) const {
    const i64 depth = a.queries[n].length;
    in_steps(rows, KEY_BLOCK, [&](Range some, i64 done) {
      const Block q = block_of(a.queries[n], starts.queries[n], some);
      pack(plane(queries, n).from(done, 0), q.first, q.line_step, q.step, some.count, depth, strip);
    });
    for (i64 row = 0; row < rows.count && !in_place; ++row) as_dwords(plane(queries, n).at(row, 0), depth);
  }

  void pack_keys(int n, Range all) const {
    const i64 depth = a.key_lines[n].length;
    in_steps(all, PANEL, [&](Range some, i64 done) {
      const Block k = block_of(a.key_lines[n], starts.keys[n], some);
      pack_panel(keys[n] + done * dwords(depth), k.first, k.step, k.line_step, depth, some.count);
    });
  }

  void pack_values(int n, Range all) {
    V most{};
    in_steps({all.first, width ? all.count : 0}, KEY_BLOCK, [&](Range some, i64 done) {
      const Block v = block_of(a.values[n], starts.values[n], some);
      in_steps({0, width}, PANEL, [&](Range columns, i64) {
        f32* const panel = values[n] + (columns.first * room + done * PANEL) / TERMS;
        pack_panel(panel, v.first + columns.first * v.step, v.line_step, v.step, some.count, columns.count);
        for (i64 key = 0; key < some.count && TERMS == 1 && a.is_softmax; ++key)
          for (i64 lane = 0; lane < columns.count; lane += LANES) most = larger(abs(load<LANES>(panel + key * PANEL + lane, Full{})), most);
      });
    });
    softmax.has_huge_values |= across(most, [](auto x, auto y) PF_LAMBDA { return x > y ? x : y; }) > softmax.HUGE_VALUE;
  }

  // `lines` of `left` times panels that lie `step` apart.
  void multiply(Matrix out, bool adds, Matrix left, i64 lines, const f32* panels, i64 step, i64 lanes, i64 depth) const {
    Ahead none;
    for (i64 lane = 0; lane < lanes; lane += U::PANEL)
      unit.multiply(out.from(0, lane), adds, left, lines, panels + lane / PANEL * step + lane % PANEL, smaller<i64>(lanes - lane, U::PANEL), depth, none);
  }

  void add(Range rows, Range some, bool is_wholly_seen) {
    if (in_place) return add_in_place(rows, some, is_wholly_seen);
    const i64 first = holds_all ? some.first : 0;
    for (int n = 0; n < a.products; ++n) {
      const i64 depth = dwords(a.key_lines[n].length);
      if (!holds_all) pack_keys(n, some);
      multiply(plane(scores, n), false, plane(queries, n), rows.count, keys[n] + first * depth, PANEL * depth, some.count, depth);
    }
    for (int n = 0; n < a.sums && !holds_all; ++n) pack_values(n, some);
    weigh(rows, some, is_wholly_seen);
    for (int n = 0; n < a.sums; ++n) {
      const Matrix weights = plane(scores, n), out = plane(sums, n);
      for (i64 row = 0; row < rows.count; ++row)
        width ? as_dwords(weights.at(row, 0), some.count) : void(*out.at(row, 0) += total_of(weights.at(row, 0), some.count));
      multiply(out, true, weights, rows.count, values[n] + first / TERMS * PANEL, room / TERMS * PANEL, width, dwords(some.count));
    }
  }

  void add_in_place(Range rows, Range all, bool is_wholly_seen) {
    const auto each = [&](const Lines& lines, const void* start, auto one, auto several) PF_LAMBDA {
      in_steps(all, lines.compute ? COMPUTED_KEYS : KEYS, [&](Range some, i64 done) PF_LAMBDA {
        const Block block = block_of(lines, start, some);
        for (i64 row = 0; row < rows.count; row += QUERIES_AT_ONCE)
          (rows.count - row == 1 ? one : several)(plane(scores, 0).from(row, done), plane(&lines == a.values ? sums : queries, 0).from(row, 0),
                                                  block.first, block.line_step, some.count, lines.length);
      });
    };
    each(a.key_lines[0], starts.keys[0], score_keys<1>, score_keys<QUERIES_AT_ONCE>);
    weigh(rows, all, is_wholly_seen);
    each(a.values[0], starts.values[0], weigh_values<1>, weigh_values<QUERIES_AT_ONCE>);
  }

  void weigh(Range rows, Range some, bool is_wholly_seen) const {
    a.score[is_wholly_seen](a.arguments, current, rows, some, scores);
    for (i64 row = 0; row < rows.count && a.is_softmax; ++row) {
      f32* const line = plane(scores, 0).at(row, 0);
      softmax.weigh(found[row], line, some.count, sums.data + row * wide, width);
      for (i64 key = 0; key < some.count && a.has_factor; key += LANES) store<Mul>(line + key, load<LANES>(line + scores.gap + key, Full{}), Full{});
    }
  }

  static f32 total_of(const f32* line, i64 count) {
    V total{};
    sweep<LANES, true>(0, count, [&](i64 key, auto where) PF_LAMBDA { total += load<LANES>(line + key, where); });
    return across(total, [](auto x, auto y) PF_LAMBDA { return x + y; });
  }

  struct Starts { const void *queries[MOST_PRODUCTS], *keys[MOST_PRODUCTS], *values[MOST_SUMS]; };

  const Attention& a;
  const U unit;
  OnlineSoftmax softmax;
  const bool in_place;
  const i64 width = a.values[0].length, wide = larger<i64>(rounded_up(width, PANEL), LINE);
  i64 room, current = -1;
  bool holds_all;
  Starts starts{};
  f32 *strip, *staged, *keys[MOST_PRODUCTS], *values[MOST_SUMS];
  Matrix computed;
  Planes scores, sums, queries;
  Softmax* found;
};

}  // namespace

template <Unit UNIT> void attend(const Attention& a, Team team) {
  using Own = Attender<typename Of<UNIT>::type, UNIT == Unit::fma ? 1 : 2>;
  if (!a.batches || !a.rows) return;
  const bool in_place = reads_in_place(a);
  const i64 dwords = a.keys * Own::dwords_of_a_key(a);
  const i64 most = dwords <= CACHED_DWORDS ? STRIP : dwords <= KEPT_DWORDS ? MANY_ROWS : MOST_ROWS;
  const i64 height = a.states ? a.height : even_block(a.rows, most, UNIT == Unit::amx_bf16 ? LINE : TILE_ROWS), count = blocks(a.rows, height);
  Walk<2> walk(team, a.batches, count);
  if (!walk.more()) return;
  Own attender(a);
  const bool holds_all = !in_place && dwords <= KEPT_DWORDS && attender.reserve(height, a.keys, team);
  if (!holds_all && !attender.reserve(height, in_place ? 0 : smaller(a.keys, KEYS), team)) return team.give_up();
  for (; walk.more(); walk.next()) {
    // Early and late blocks alternate, so that a causal mask leaves threads with even shares.
    const i64 turn = walk.at[1], first = (turn % 2 ? count - 1 - turn / 2 : turn / 2) * height;
    attender.run(walk.at[0], {first, smaller(height, a.rows - first)});
  }
}

template void attend<Unit::PF_UNIT>(const Attention&, Team);

}  // namespace pf
