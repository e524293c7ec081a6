// Attention a few queries at a time, with an online softmax, so that scores stay in the cache.
#include "few_queries.h"
#include "functions.h"

namespace pf {
namespace {

constexpr i64 KEYS = 256;               // scored at once
constexpr i64 SCORE_STRIDE = KEYS + 3 * LINE;  // with room to pad a row to two whole vectors
constexpr i64 FEW_ROWS = 4 * TILE_ROWS;
constexpr i64 MANY_ROWS = 16 * TILE_ROWS;  // for keys and values that a core's cache cannot hold
constexpr i64 MOST_ROWS = 32 * TILE_ROWS;  // for keys and values that are repacked for each block of rows
constexpr i64 CACHED_FLOATS = 1 << 17;
constexpr i64 KEPT_FLOATS_OF_KEYS = 1 << 21;  // Up to this size, a batch's keys and values are packed once.
constexpr f32 NOTHING = -__builtin_inff();
constexpr f32 VANISHES = -87;  // exp of less is subnormal, which is slow, and adds nothing to 1
constexpr f32 HUGE_VALUE = 1e12;

bool reads_in_place(const Attention& a) {
  return a.rows <= 2 * QUERIES_AT_ONCE && a.k_step == 1 && a.v_step == 1 && a.width % LANES == 0;
}

class Attender {
 public:
  explicit Attender(const Attention& attention)
      : a(attention), wide(rounded_up(a.width, PANEL)), deep(rounded_up(a.depth, LANES)) {}

  // Makes room for `height` rows and `count` keys. False if there is no scratch.
  bool reserve(i64 height, i64 count, Team team) {
    const i64 key_floats = rounded_up(count, PANEL) * a.depth, value_floats = count * wide;
    const i64 floats = STRIP_FLOATS + key_floats + value_floats + height * (SCORE_STRIDE + wide + deep + sizeof(Softmax) / sizeof(f32));
    if (!(strip = static_cast<f32*>(team.scratch(floats * sizeof(f32))))) return false;
    room = count;
    keys = strip + STRIP_FLOATS, values = keys + key_floats;
    scores = {values + value_floats, SCORE_STRIDE};
    sums = {scores.at(height, 0), wide};
    queries = {sums.at(height, 0), deep};
    found = reinterpret_cast<Softmax*>(queries.at(height, 0));
    // Rows that only fill up a few queries are multiplied too, and subnormals in them would be slow.
    if (reads_in_place(a)) __builtin_memset(scores.data, 0, (queries.at(height, 0) - scores.data) * sizeof(f32));
    return true;
  }

  void run(i64 batch, Range rows) {
    if (batch != current) start_batch(batch);
    has_huge_values = reads_in_place(a) || (has_huge_values && holds_all());  // Unseen values may be.
    pack(queries, Operand{operands[0], a.q_format} + rows.first * a.q_row_step, a.q_row_step, a.q_step, rows.count, a.depth, strip);
    for (i64 row = 0; row < rows.count; ++row) found[row] = {NOTHING, NOTHING, 0};
    __builtin_memset(sums.data, 0, rows.count * wide * sizeof(f32));
    const Range seen = a.window ? a.window(a.arguments, batch, rows) : Range{0, a.keys};
    const i64 end = seen.count > 0 ? smaller(seen.last(), a.keys) : 0;
    for (i64 key = larger(seen.first, i64(0)) / PANEL * PANEL; key < end; key += KEYS)
      add(batch, rows, {key, smaller(KEYS, end - key)});
    for (i64 row = 0; row < rows.count; ++row) normalise(row);
    a.finish(a.arguments, batch, rows, found, sums.data, wide);
  }

 private:
  bool holds_all() const { return room == a.keys && room; }

  void start_batch(i64 batch) {
    const void *k = operands[1], *v = operands[2];
    a.operands(a.arguments, current = batch, operands);
    if (holds_all() && k != operands[1]) pack_keys({0, a.keys});
    if (holds_all() && v != operands[2]) has_huge_values = false, pack_values({0, a.keys});
  }

  void pack_keys(Range some) {
    const Operand k = Operand{operands[1], a.k_format} + some.first * a.k_row_step;
    for (i64 key = 0; key < some.count; key += PANEL)
      pack({keys + key * a.depth, PANEL}, k + key * a.k_row_step, a.k_step, a.k_row_step, a.depth,
           smaller(some.count - key, i64(PANEL)), strip);
  }

  void pack_values(Range some) {
    const Operand v = Operand{operands[2], a.v_format} + some.first * a.v_row_step;
    for (i64 column = 0; column < a.width; column += PANEL)
      pack({values + column * room, PANEL}, v + column * a.v_step, a.v_row_step, a.v_step, some.count,
           smaller(a.width - column, i64(PANEL)), strip);
    V most{};
    for (i64 column = 0; column < a.width; column += PANEL)
      for (i64 key = 0; key < some.count; ++key)
        for (i64 lane = 0; lane < smaller(a.width - column, i64(PANEL)); lane += LANES)
          most = larger(abs(load<LANES>(values + column * room + key * PANEL + lane, Full{})), most);
    has_huge_values |= across(most, [](auto x, auto y) PF_LAMBDA { return x > y ? x : y; }) > HUGE_VALUE;
  }

  void add_in_place(i64 batch, Range rows, Range some) {
    const Operand k = Operand{operands[1], a.k_format} + some.first * a.k_row_step;
    const Operand v = Operand{operands[2], a.v_format} + some.first * a.v_row_step;
    for (i64 row = 0; row < rows.count; row += QUERIES_AT_ONCE)
      (rows.count - row == 1 ? score_keys<1> : score_keys<QUERIES_AT_ONCE>)(
          scores.from(row, 0), queries.from(row, 0), k, a.k_row_step, some.count, a.depth);
    a.score(a.arguments, batch, rows, some, scores.data, scores.stride);
    for (i64 row = 0; row < rows.count; ++row) weigh(row, some.count);
    for (i64 row = 0; row < rows.count; row += QUERIES_AT_ONCE)
      (rows.count - row == 1 ? weigh_values<1> : weigh_values<QUERIES_AT_ONCE>)(
          sums.from(row, 0), scores.from(row, 0), v, a.v_row_step, some.count, a.width);
  }

  void add(i64 batch, Range rows, Range some) {
    if (reads_in_place(a)) return add_in_place(batch, rows, some);
    if (!holds_all()) pack_keys(some), pack_values(some);
    const i64 first = holds_all() ? some.first : 0;
    Ahead none;
    for (i64 row = 0; row < rows.count; row += TILE_ROWS)
      tiles_across(scores.from(row, 0), false, {queries.from(row, 0), a.depth}, smaller(rows.count - row, i64(TILE_ROWS)),
                   keys + first * a.depth, PANEL * a.depth, some.count, none);
    a.score(a.arguments, batch, rows, some, scores.data, scores.stride);
    for (i64 row = 0; row < rows.count; ++row) weigh(row, some.count);
    for (i64 column = 0; column < a.width; column += PANEL)
      tiles_down(sums.from(0, column), true, {scores, some.count}, rows.count, values + column * room + first * PANEL,
                 smaller(a.width - column, i64(PANEL)), none);
  }

  // Turns a row's scores into weights, and brings its sums to the same scale.
  void weigh(i64 row, i64 count) {
    f32* const line = scores.at(row, 0);
    store(line + count, splat<LANES>(NOTHING), Full{});
    store(line + count + LANES, splat<LANES>(NOTHING), Full{});
    V even = splat<LANES>(found[row].top), odd = even;
    for (i64 key = 0; key < count; key += 2 * LANES) {
      even = larger(load<LANES>(line + key, Full{}), even);
      odd = larger(load<LANES>(line + key + LANES, Full{}), odd);
    }
    const f32 top = across(larger(even, odd), [](auto x, auto y) PF_LAMBDA { return x > y ? x : y; });
    const f32 shift = top == NOTHING ? 0 : top;
    V total{};
    for (i64 key = 0; key < count; key += LANES) {
      const V weight = scaled_exp(load<LANES>(line + key, Full{}) - shift, unit);
      store(line + key, weight, Full{});
      total += weight;
    }
    if (found[row].top != top && found[row].top != NOTHING) {
      const V scale = scaled_exp(splat<LANES>(found[row].top - top), 1);
      found[row].total *= scale[0];
      for (i64 column = 0; column < a.width; column += LANES) store<Mul>(sums.at(row, column), scale, Full{});
    }
    found[row].top = top;
    found[row].total += across(total, [](auto x, auto y) PF_LAMBDA { return x + y; });
  }

  void normalise(i64 row) {
    auto& [log_sum_exp, top, total] = found[row];
    const V scale = splat<LANES>(total == 0 ? 1 : 1 / total);
    for (i64 column = 0; column < a.width; column += LANES) store<Mul>(sums.at(row, column), scale, Full{});
    total /= unit;
    // The running maximum ignores a NaN, but the total propagates it.
    if (total != total && top != -NOTHING) top = total;
    log_sum_exp = __builtin_isinf(top) ? top : top + __builtin_logf(total);
  }

  // Subnormal weights are slow, so they are kept only where a huge value could make them count.
  PF_INLINE V scaled_exp(V x, f32 scale) const {
    if (__builtin_expect(!has_huge_values, 1)) return decay(x) * scale;
    const V root = decay(x * 0.5f);
    return root * scale * root;
  }

  // exp(x) for x <= 0, or 0 where a weight would be subnormal.
  PF_INLINE V decay(V x) const {
    const Exponential<V> e(larger(splat<LANES>(VANISHES), x));
    const V one = filled<V>(1);
    return x < vanishes ? V{} : fma(fma(e.curve, e.r, one), e.r, one) * e.power();
  }

  const Attention& a;
  // Weights are scaled to sum to at most 1, so that no sum overflows where the mean does not.
  const int halvings = 64 - __builtin_clzll(a.keys | 1);
  const f32 unit = 1 / f32(u64(1) << halvings), vanishes = VANISHES + 0.7f * halvings;
  const i64 wide, deep;
  i64 room, current = -1;
  bool has_huge_values = false;
  const void* operands[3] = {};
  f32 *strip, *keys, *values;
  Softmax* found;
  Matrix scores, sums, queries;
};

}  // namespace

void attend(const Attention& a, Team team) {
  if (!a.batches || !a.rows || !a.width) return;
  const i64 floats = a.keys * (a.depth + a.width);
  const bool keeps = !reads_in_place(a) && a.keys * (a.depth + rounded_up(a.width, PANEL)) <= KEPT_FLOATS_OF_KEYS;
  const i64 most = floats <= CACHED_FLOATS ? FEW_ROWS : keeps ? MANY_ROWS : MOST_ROWS;
  const i64 height = reads_in_place(a) ? 2 * QUERIES_AT_ONCE : even_block(a.rows, most, TILE_ROWS), count = blocks(a.rows, height);
  Walk<2> walk(team, a.batches, count);
  if (!walk.more()) return;
  Attender attender(a);
  const bool holds_all = keeps && attender.reserve(height, a.keys, team);
  if (!holds_all && !attender.reserve(height, reads_in_place(a) ? 0 : smaller(a.keys, KEYS), team)) return team.give_up();
  for (; walk.more(); walk.next()) {
    // Early and late blocks alternate, so that a causal mask leaves threads with even shares.
    const i64 turn = walk.at[1], first = (turn % 2 ? count - 1 - turn / 2 : turn / 2) * height;
    attender.run(walk.at[0], {first, smaller(height, a.rows - first)});
  }
}

}  // namespace pf
