// Attention a few queries at a time, with an online softmax, so that scores stay in the cache.
#include "functions.h"
#include "packing.h"

namespace pf {
namespace {

constexpr i64 KEYS = 256;               // scored at once
constexpr i64 SCORE_STRIDE = KEYS + 3 * LINE;  // with room to pad a row to two whole vectors
constexpr i64 FEW_ROWS = 4 * TILE_ROWS;
constexpr i64 MANY_ROWS = 16 * TILE_ROWS;  // for keys and values that a core's cache cannot hold
constexpr i64 CACHED_FLOATS = 1 << 17;
constexpr f32 NOTHING = -__builtin_inff();
constexpr f32 VANISHES = -87;  // exp of less is subnormal, which is slow, and adds nothing to 1

class Attender {
 public:
  Attender(const Attention& attention, i64 height, Meeting* meeting)
      : a(attention), wide(rounded_up(a.width, PANEL)), deep(rounded_up(a.depth, LANES)) {
    const i64 key_floats = rounded_up(a.keys, PANEL) * a.depth, value_floats = a.keys * wide;
    const i64 row_floats = SCORE_STRIDE + wide + deep + 2;
    keys = static_cast<f32*>(meeting->scratch((key_floats + value_floats + height * row_floats) * sizeof(f32)));
    values = keys + key_floats;
    scores = {values + value_floats, SCORE_STRIDE};
    sums = {scores.at(height, 0), wide};
    queries = {sums.at(height, 0), deep};
    tops = queries.at(height, 0), totals = tops + height;
  }

  void run(i64 batch, Range rows) {
    if (batch != packed) pack_batch(batch);
    pack(queries, Operand{operands[0], a.q_format} + rows.first * a.q_row_step, a.q_row_step, a.q_step, rows.count, a.depth);
    for (i64 row = 0; row < rows.count; ++row) tops[row] = NOTHING, totals[row] = 0;
    __builtin_memset(sums.data, 0, rows.count * wide * sizeof(f32));
    const Range seen = a.window ? a.window(a.arguments, batch, rows) : Range{0, a.keys};
    const i64 end = seen.count > 0 ? smaller(seen.last(), a.keys) : 0;
    for (i64 key = larger(seen.first, i64(0)) / PANEL * PANEL; key < end; key += KEYS)
      add(batch, rows, {key, smaller(KEYS, end - key)});
    // The running maximum passes over a NaN, which the total keeps.
    for (i64 row = 0; row < rows.count; ++row)
      if (totals[row] != totals[row] && tops[row] != -NOTHING) tops[row] = totals[row];
    a.finish(a.arguments, batch, rows, tops, totals, sums.data, wide);
  }

 private:
  void pack_batch(i64 batch) {
    const void *k = operands[1], *v = operands[2];
    a.operands(a.arguments, packed = batch, operands);
    for (i64 key = 0; key < a.keys && k != operands[1]; key += PANEL)
      pack({keys + key * a.depth, PANEL}, Operand{operands[1], a.k_format} + key * a.k_row_step, a.k_step, a.k_row_step, a.depth,
           smaller(a.keys - key, i64(PANEL)));
    for (i64 column = 0; column < a.width && v != operands[2]; column += PANEL)
      pack({values + column * a.keys, PANEL}, Operand{operands[2], a.v_format} + column * a.v_step, a.v_row_step, a.v_step, a.keys,
           smaller(a.width - column, i64(PANEL)));
  }

  void add(i64 batch, Range rows, Range some) {
    Ahead none;
    for (i64 row = 0; row < rows.count; row += TILE_ROWS)
      tiles_across(scores.from(row, 0), false, {queries.from(row, 0), a.depth}, smaller(rows.count - row, i64(TILE_ROWS)),
                   keys + some.first * a.depth, PANEL * a.depth, some.count, none);
    a.score(a.arguments, batch, rows, some, scores.data, scores.stride);
    for (i64 row = 0; row < rows.count; ++row) weigh(row, some.count);
    for (i64 column = 0; column < a.width; column += PANEL)
      tiles_down(sums.from(0, column), true, {scores, some.count}, rows.count, values + column * a.keys + some.first * PANEL,
                 smaller(a.width - column, i64(PANEL)), none);
  }

  // Turns a row's scores into weights, and brings its sums to the same scale.
  void weigh(i64 row, i64 count) {
    f32* const line = scores.at(row, 0);
    store(line + count, splat<LANES>(NOTHING), Full{});
    store(line + count + LANES, splat<LANES>(NOTHING), Full{});
    V even = splat<LANES>(tops[row]), odd = even;
    for (i64 key = 0; key < count; key += 2 * LANES) {
      even = larger(load<LANES>(line + key, Full{}), even);
      odd = larger(load<LANES>(line + key + LANES, Full{}), odd);
    }
    const f32 top = across(larger(even, odd), [](auto x, auto y) PF_LAMBDA { return x > y ? x : y; });
    const f32 shift = top == NOTHING ? 0 : top;
    V total{};
    for (i64 key = 0; key < count; key += LANES) {
      const V weight = decay(load<LANES>(line + key, Full{}) - shift);
      store(line + key, weight, Full{});
      total += weight;
    }
    if (tops[row] != top && tops[row] != NOTHING) {
      const V scale = decay(splat<LANES>(tops[row] - top));
      totals[row] *= scale[0];
      for (i64 column = 0; column < a.width; column += LANES) store<Mul>(sums.at(row, column), scale, Full{});
    }
    tops[row] = top;
    totals[row] += across(total, [](auto x, auto y) PF_LAMBDA { return x + y; });
  }

  // exp(x) for x <= 0.
  static PF_INLINE V decay(V x) {
    const Exponential<V> e(larger(splat<LANES>(VANISHES), x));
    const V one = filled<V>(1);
    return x < VANISHES ? V{} : fma(fma(e.curve, e.r, one), e.r, one) * e.power();
  }

  const Attention& a;
  const i64 wide, deep;
  i64 packed = -1;
  const void* operands[3] = {};
  f32 *keys, *values, *tops, *totals;
  Matrix scores, sums, queries;
};

}  // namespace

void attend(const Attention& a, Team team) {
  if (!a.batches || !a.rows || !a.width) return;
  const i64 most = a.keys * (a.depth + a.width) <= CACHED_FLOATS ? FEW_ROWS : MANY_ROWS;
  const i64 height = even_block(a.rows, most, TILE_ROWS), count = blocks(a.rows, height);
  Attender attender(a, height, team.meeting);
  for (Walk<2> walk(team, a.batches, count); walk.more(); walk.next()) {
    // Early and late blocks alternate, so that a causal mask leaves threads with even shares.
    const i64 turn = walk.at[1], first = (turn % 2 ? count - 1 - turn / 2 : turn / 2) * height;
    attender.run(walk.at[0], {first, smaller(height, a.rows - first)});
  }
}

}  // namespace pf
