"""What generated kernels call as `lib.*`: plain Triton, which the interpreter runs unchanged.

Build workers import this: keep torch out.
"""

# mypy: ignore-errors

import triton
import triton.language as tl
from triton.language.extra import libdevice

from polyfuse.targets.cuda import intrinsics as gpu


@triton.jit
def floor_divide(a, b):
    """For a positive b. Triton's own division truncates."""
    return a // b - (a % b < 0).to(tl.int32)


@triton.jit
def floor_modulo(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def erf_beside_one(x):
    """erf of an f32 to about 1 ulp of 1, which is all that `1 + erf(x)` keeps, at half the cost.

    The polynomial is a minimax fit of log2(erfc(t)) / t, weighted by its effect on erfc.
    """
    t = tl.abs(x)
    p = tl.fma(t, -4.5356504e-05, 0.0004454904)
    p = tl.fma(p, t, -0.001489386)
    p = tl.fma(p, t, -0.0007747198)
    p = tl.fma(p, t, 0.028253758)
    p = tl.fma(p, t, -0.14848165)
    p = tl.fma(p, t, -0.9184164)
    p = tl.fma(p, t, -1.6279086)
    return libdevice.copysign(1.0 - gpu.rough_exp2(p * t), x)


@triton.jit
def to_f8e5m2(x):
    """The GPU only saturates. Infinity's bits are the next after those of the largest number."""
    return gpu.saturate_to_f8e5m2(x) + (tl.abs(x) >= 61440.0).to(tl.uint8)


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def add_pairs(a0, a1, b0, b1):
    return a0 + b0, a1 + b1


@triton.jit
def add_sample(mean, squares, count, x, weight):
    """Welford's update of f32 moments, for a weight of 0 or 1."""
    count = count + weight
    delta = tl.where(weight == 0, 0.0, x - mean)
    mean = mean + delta * gpu.rough_reciprocal(tl.maximum(count, 1.0))
    return mean, squares + delta * (x - mean), count


@triton.jit
def total_moments(mean, squares, count, axis: tl.constexpr, keep_dims: tl.constexpr):
    """Join f32 moments along an axis, in two passes over the registers."""
    weighted, total = gpu.reduce((mean * count, count), axis, add_pairs, keep_dims=keep_dims)
    divisor = tl.maximum(total, 1.0)
    guess = tl.div_rn(weighted, divisor)
    offset = mean - guess
    pull = offset * count
    drift, spread = gpu.reduce(
        (pull, squares + pull * offset), axis, add_pairs, keep_dims=keep_dims
    )
    # What the guess missed by. Taking it back gives a constant row a variance of exactly 0.
    error = tl.where(tl.abs(drift) < 1e30, tl.div_rn(drift, divisor), 0.0)
    spread = spread - tl.where(spread < 3e38, error * drift, 0.0)
    return guess + error, tl.where(spread < 0, 0.0, spread), total


@triton.jit
def join_softmax(top, total, other_top, other_total):
    """Join f32 states of an online softmax. The largest term is 1, so a rough exp will do."""
    gap = tl.where(top == other_top, 0.0, tl.abs(top - other_top))
    shrink = gpu.rough_exp2(gap * -1.4426950408889634)
    total = tl.where(top < other_top, total * shrink + other_total, other_total * shrink + total)
    return tl.maximum(top, other_top, propagate_nan=tl.PropagateNan.ALL), total


@triton.jit
def pick(bits, chosen, axis: tl.constexpr, keep_dims: tl.constexpr):
    """The one integer along an axis that is chosen."""
    return gpu.reduce(tl.where(chosen, bits, bits ^ bits), axis, add, keep_dims=keep_dims)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def highest(column):
    return gpu.reduce(gpu.reduce(column, 1, larger, keep_dims=False), 0, larger, keep_dims=False)


@triton.jit
def tiles_of_groups(spans, count: tl.constexpr, lanes: tl.constexpr, rows: tl.constexpr, across):
    """The number of tiles; and each group's first row, rows of tiles, and range of tiles."""
    group = tl.arange(0, lanes)
    first = tl.load(spans + 2 * group, group < count, 0).to(across.dtype)
    limit = tl.load(spans + 2 * group + 1, group < count, 0).to(across.dtype)
    down = (tl.maximum(limit - first, 0) + (rows - 1)) // rows
    end = gpu.scan(down * across, 0, add)
    return gpu.reduce(down * across, 0, add, keep_dims=False), first, down, end - down * across, end


@triton.jit
def place_of_tile(groups, tile, rows: tl.constexpr):
    """A tile's group, its first row and its column of tiles. A group's tiles go down first."""
    _, first, down, start, end = groups
    mine = (start <= tile) & (tile < end)
    rest, down = tile - start, tl.maximum(down, 1)
    group = tl.arange(0, mine.shape[0])
    row, column = first + rest % down * rows, rest // down
    return pick(group, mine, 0, False), pick(row, mine, 0, False), pick(column, mine, 0, False)


@triton.jit
def attend(top, total, scores, halvings):
    """An online softmax's state after one more block, its weights, and the earlier ones' scale."""
    higher = tl.maximum(top, gpu.reduce(scores, 1, larger, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0.0, higher)
    weights = gpu.rough_exp2(tl.fma(scores - shift, 1.4426950408889634, -halvings))
    scale = rough_exp(top - shift)
    return higher, total * scale + gpu.reduce(weights, 1, add, keep_dims=True), weights, scale


@triton.jit
def rough_exp(x):
    return gpu.rough_exp2(x * 1.4426950408889634)


@triton.jit
def rough_tanh(x):
    return tl.fma(gpu.rough_reciprocal(gpu.rough_exp2(x * 2.8853900817779268) + 1.0), -2.0, 1.0)


@triton.jit
def reciprocal_or_one(total):
    return 1.0 / tl.where(total == 0, 1.0, total)
