// An online softmax: each block of scores becomes weights, and earlier sums are brought to their scale.
#pragma once
#include "attention.h"
#include "functions.h"
#include "tiles.h"

namespace pf {

class OnlineSoftmax {
 public:
  static constexpr f32 NOTHING = -__builtin_inff();
  static constexpr f32 HUGE_VALUE = 1e12;

  // Subnormal weights are slow, so they are kept only where a huge value could make them count.
  bool has_huge_values = false;

  explicit OnlineSoftmax(i64 keys) : halvings(64 - __builtin_clzll(keys | 1)) {}

  // `line` has room for two vectors more than `count`.
  PF_INLINE void weigh(Softmax& found, f32* line, i64 count, f32* sums, i64 width) const {
    store(line + count, splat<LANES>(NOTHING), Full{});
    store(line + count + LANES, splat<LANES>(NOTHING), Full{});
    V even = splat<LANES>(found.top), odd = even;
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
    if (found.top != top && found.top != NOTHING) {
      const V scale = scaled_exp(splat<LANES>(found.top - top), 1);
      found.total *= scale[0];
      for (i64 column = 0; column < width; column += LANES) store<Mul>(sums + column, scale, Full{});
    }
    found.top = top;
    found.total += across(total, [](auto x, auto y) PF_LAMBDA { return x + y; });
  }

  void normalise(Softmax& found, f32* sums, i64 width) const {
    auto& [log_sum_exp, top, total] = found;
    const V scale = splat<LANES>(total == 0 ? 1 : 1 / total);
    for (i64 column = 0; column < width; column += LANES) store<Mul>(sums + column, scale, Full{});
    total /= unit;
    // The running maximum ignores a NaN, but the total propagates it.
    if (total != total && top != -NOTHING) top = total;
    log_sum_exp = __builtin_isinf(top) ? top : top + __builtin_logf(total);
  }

 private:
  static constexpr f32 VANISHES = -87;  // exp of less is subnormal, which is slow, and adds nothing to 1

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

  // Weights are scaled to sum to at most 1, so that no sum overflows where the mean does not.
  const int halvings;
  const f32 unit = 1 / f32(u64(1) << halvings), vanishes = VANISHES + 0.7f * halvings;
};

}  // namespace pf
