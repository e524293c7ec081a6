"""Kernels of every shape that the target lays out differently, each with sizes to run it at."""

from polyfuse.sdk import OPERATIONS, DType

RAGGED = [{"n": 5, "m": 77}, {"n": 37, "m": 1}, {"n": 2, "m": 4500}, {"n": 0, "m": 3}]
RAGGED.append({"n": 3, "m": 0})
STATIC = [{}]

POINTWISE = {
    "broadcast": (RAGGED, """
kernel k(x: f32[n, m], b: f16[m], s: bf16[n], $a) -> (y: bf16[n, m], z: bool[n, m]):
  parallel i < n, j < m:
    v = x[i, j] * f32(s[i]) + f32(b[j]) * f32($a)
    y[i, j] = bf16(v)
    z[i, j] = v < f32(j) * 0.01
"""),
    "no_axes": (STATIC, """
kernel k(x: f32[3]) -> (y: f32[]):
  parallel:
    y[] = x[0] + x[2]
"""),
    "cat_pad_flip_and_stride": (RAGGED, """
kernel k(x: f32[n, m], w: i8[n, 2*m]) -> (y: f32[n, m + 5], z: i8[n, m + 5]):
  parallel i < n, j < m + 5:
    y[i, j] = x[i, j - 5 if j >= 5] + x[i, m - 1 - j if j < m]
    z[i, m + 4 - j] = w[i, 2*j if j < m]
"""),
    "wrap_and_clamp": (STATIC, """
kernel k(x: f32[6, 50]) -> (y: f32[6, 128]):
  parallel i < 6, j < 128:
    y[i, j] = x[i, (j - 7) % 50] + x[i, min(j, 49)] + x[i, j // 3] + f32(index((j - 9) // 4, i32))
"""),
    "gather": (RAGGED[:4], """
kernel k(table: f32[7, m], ids: i64[n], each: i32[n, m]) -> (y: f32[n, m]):
  parallel i < n, j < m:
    row = position(ids[i], 7)
    own = position(each[i, j] - 1, 7)
    y[i, j] = table[row, j] + table[own, j if each[i, j] < 5]
"""),
    "several_nests": (RAGGED, """
kernel k(a: f32[n, m], b: i64[m], c: f32[40, 33]) -> (s: f32[40]):
  parallel i < n, j < m:
    a[i, j] = a[i, j] * 2
  parallel i < m:
    b[i] = b[i] + 1
  parallel i < 40:
    for j < 33:
      total = reduce add(c[i, j])
    s[i] = total
"""),
}  # fmt: skip

SCATTERS = {
    "atomics": (RAGGED, """
kernel k(x: f32[n, m], ids: i64[n, m], s: f32[9], hi: f32[9], c: i64[9], lo: i32[9], all: i32[1]):
  parallel i < n, j < m:
    at = position(ids[i, j], 9)
    s[at if x[i, j] < 1] add= round(x[i, j])
    hi[at] max= x[i, j]
    c[at] add= i64(1)
    lo[at] min= i32(x[i, j])
    all[0] add= i32(1)
"""),
    "once_for_each_row": (RAGGED, """
kernel k(x: i64[n, m], total: i64[1], product: i64[1], seen: i64[9]):
  parallel i < n:
    for j < m:
      s = reduce add(x[i, j])
      at = position(x[i, j], 9)
      seen[at] any= i64(-1)
    total[0] add= s
    product[0] mul= s + s + 1
"""),
}  # fmt: skip

TRANSPOSES = {
    "transpose": ([{"n": 70, "m": 45}, {"n": 1, "m": 3}, {"n": 0, "m": 3}], """
kernel k(a: f32[2, n, m], b: f32[2, m, n], c: u8[m, n]) -> (y: f32[2, n, m]):
  parallel h < 2, i < n, j < m:
    y[h, i, j] = a[h, i, j] + b[h, j, i] * f32(c[j, i])
"""),
    "transposed_store": (STATIC, """
kernel k(a: f32[64, 128]) -> (y: f32[128, 64]):
  parallel i < 64, j < 128:
    y[j, i] = a[i, j]
"""),
}  # fmt: skip

REDUCTIONS = {
    "rows": (RAGGED, """
kernel k(x: f32[n, m]) -> (s: f32[n], at: i64[n], big: bool[n]):
  parallel i < n:
    for j < m:
      total = reduce add(x[i, j])
      best, place = reduce argmax(round(x[i, j]), index(j, i64))
      found = reduce or(2.5 < x[i, j])
    s[i] = total
    at[i] = place
    big[i] = found
"""),
    "short_rows": (STATIC, """
kernel k(x: i16[70, 24]) -> (y: i16[70]):
  parallel i < 70:
    for j < 24:
      least = reduce min(x[i, j] - i16(j))
    y[i] = least
"""),
    "columns": ([*RAGGED, {"n": 700, "m": 21}], """
kernel k(x: f32[n, m], w: f32[m]) -> (mu: f32[m], spread: f32[m], big: bool[m]):
  parallel i < m:
    scale = w[i]
    for j < n:
      mean, squares, count = reduce moments(x[j, i] * scale, f32(0), f32(1))
      found = reduce or(2.5 < x[j, i])
    mu[i] = mean
    spread[i] = squares
    big[i] = found
"""),
    "split_columns": (STATIC, """
kernel k(x: f32[3001, 100]) -> (y: f32[100]):
  parallel i < 100:
    for j < 3001:
      total = reduce add(x[j, i])
    y[i] = total
"""),
    "split_whole": (STATIC, """
kernel k(x: f32[300007]) -> (y: f32[], at: i64[]):
  parallel:
    for j < 300007:
      total = reduce add(abs(x[j]))
      best, place = reduce argmax(x[j], index(j, i64))
    y[] = total
    at[] = place
"""),
    "two_stage_axes": (RAGGED, """
kernel k(x: f32[n, 3, m]) -> (y: f32[3]):
  parallel c < 3:
    for i < n, j < m:
      total = reduce add(x[i, c, j])
    y[c] = total
"""),
    "window": (STATIC, """
kernel k(x: f32[3, 9, 41]) -> (y: f32[3, 5, 21]):
  parallel c < 3, h < 5, w < 21:
    for a < 3, b < 3:
      inside = (2*h + a >= 1) & (2*h + a < 10) & (2*w + b >= 1) & (2*w + b < 42)
      best = reduce max(select(inside, x[c, 2*h + a - 1, 2*w + b - 1 if inside], -inf))
    y[c, h, w] = best
"""),
    "softmax_with_a_local_array": (STATIC, """
kernel k(x: f32[11, 330]) -> (y: f32[11, 330]):
  local kept: f32[330]
  parallel i < 11:
    for j < 330:
      top = reduce max(x[i, j])
    for j < 330:
      e = exp(x[i, j] - top)
      kept[j] = e
      total = reduce add(e)
    for j < 330:
      y[i, j] = kept[j] / total
"""),
    "columns_with_a_local_array": (STATIC, """
kernel k(x: f32[20, 45]) -> (y: f32[20, 45]):
  local kept: f32[20]
  parallel i < 45:
    for j < 20:
      e = exp(x[j, i])
      kept[j] = e
      total = reduce add(e)
    for j < 20:
      y[j, i] = kept[j] / total
"""),
    "short_rows_written_out": (STATIC, """
kernel k(x: bf16[4000, 3], packed: u8[4000, 2]) -> (y: bf16[4000, 3], z: f32[4000, 4]):
  parallel i < 4000:
    top = max(max(f32(x[i, 0]), f32(x[i, 1])), f32(x[i, 2]))
    y[i, 0] = bf16(f32(x[i, 0]) - top)
    y[i, 1] = bf16(f32(x[i, 1]) - top)
    y[i, 2] = bf16(f32(x[i, 2]) - top)
  parallel i < 4000, j < 4:
    byte = packed[i, j // 2]
    z[i, j] = f32(bf16(f32(bf16(f32(select(j % 2 < 1, byte & 15, byte >> 4)))) - 8))
"""),
    "distances": ([{"n": 300, "m": 37}, {"n": 5, "m": 1}, {"n": 3, "m": 0}], """
size n >= 0 hint 50000
size m >= 0 hint 337
kernel k(x: f32[n, 24], centres: f32[m, 24]) -> (y: f32[m, n]):
  parallel c < m, i < n:
    for j < 24:
      total = reduce add(abs(x[i, j] - centres[c, j]))
    y[c, i] = total
"""),
    "stages_that_meet_in_memory": (RAGGED, """
kernel k(x: f32[n, m], scale: f32[n]) -> (t: f32[n, m], y: f32[n, m]):
  parallel i < n:
    old = scale[i]
    scale[i] = old + 1
    for j < m:
      t[i, j] = x[i, j] * old + scale[i]
    for j < m:
      y[i, j] = t[i, m - 1 - j]
"""),
}  # fmt: skip

SCANS = {
    "row_scan": (RAGGED, """
combiner recurrence(gain: f32 = 1, state: f32 = 0)(next_gain, next_state):
  yield gain * next_gain, state * next_gain + next_state
kernel k(a: f32[n, m], b: i64[n, m]) -> (h: f32[n, m], c: i64[n, m], last: i64[n]):
  parallel i < n:
    for j < m:
      gain, state = scan recurrence(0.9 - abs(a[i, j]) * 0.1, a[i, j])
      h[i, j] = state
      running = scan add(b[i, j])
      c[i, j] = running
      top = reduce max(running)
    last[i] = top
"""),
    "short_scan": (STATIC, """
kernel k(x: i32[21, 13]) -> (y: i32[21, 13]):
  parallel i < 21:
    for j < 13:
      running = scan add(x[i, 12 - j])
      y[i, 12 - j] = running
"""),
    "column_scan": (RAGGED, """
kernel k(x: f32[n, m]) -> (y: f32[n, m]):
  parallel i < m:
    for j < n:
      running = scan max(x[j, i])
      y[j, i] = running
"""),
}  # fmt: skip

# These are large enough to be split.
LONG = {
    "long_scan": (STATIC, """
kernel k(x: i32[2, 400003]) -> (y: i32[2, 400003]):
  parallel i < 2:
    for j < 400003:
      running = scan add(x[i, j])
      y[i, j] = running
"""),
    "sums_across_rows": ([{"n": 1500}, {"n": 3}, {"n": 0}], """
kernel k(x: f32[n, 330], sums: f32[330], counts: f32[330]) -> (y: f32[n, 330]):
  parallel i < n:
    for j < 330:
      top = reduce max(x[i, j])
    for j < 330:
      running = scan max(x[i, j])
      y[i, j] = running - top
      sums[j] add= round(x[i, j] - top) + 1
      counts[j if 0 < x[i, j]] add= f32(1)
"""),
}  # fmt: skip

ALL = POINTWISE | SCATTERS | TRANSPOSES | REDUCTIONS | SCANS | LONG


def elementwise(dtype, results):
    """A kernel of `results`, which maps a name to a type and an expression of a, b and c."""
    outputs = ", ".join(f"y_{name}: {kind}[n]" for name, (kind, _) in results.items())
    lines = [f"kernel k(x: {dtype}[3, n]) -> ({outputs}):", "  parallel i < n:"]
    lines += [f"    {name} = x[{row}, i]" for row, name in enumerate("abc")]
    lines += [f"    y_{name}[i] = {expression}" for name, (_, expression) in results.items()]
    return "\n".join(lines)


def operations(dtype, _supported):
    results = {"select": (dtype, "select(a == b, c, b)")}
    for name, op in OPERATIONS.items():
        if dtype in op.accepts and name not in ("select", "cast", "bitcast"):
            kind = DType.BOOL if name in ("eq", "ne", "lt", "le") else dtype
            results[name] = kind, f"{name}({', '.join('abc'[: op.arity])})"
    if dtype.is_float:
        results["uncontracted"] = dtype, "(a + 0.1) * (b + 0.3) - (a * b + c)"
    return results


def casts(dtype, supported):
    results = {}
    for result in (other for other in DType if other in supported and other is not dtype):
        operand = "a" if dtype.casts_directly_to(result) else "f32(a)"
        if dtype.is_float and result.is_integer:  # Out of range, the result is unspecified.
            operand = f"select(abs({operand}) < 9, abs({operand}), 0)"
        results[f"to_{result}"] = result, f"{result}({operand})"
        if result.bits == dtype.bits and result.is_integer and not dtype.is_bool:
            results[f"as_{result}"] = result, f"bitcast(a, {result})"
    return results


def attention(dtype, head, queries=300, keys=300):
    """Causal attention with capped scores, and the two kernels of its gradient."""
    q, k = f"{dtype}[2, {queries}, {head}]", f"{dtype}[2, {keys}, {head}]"
    given = f"q: {q}, k: {k}, v: {k}, grad: {q}, lse: f32[2, {queries}]"
    products = f"""
      contract d < {head}:
        score = dot(q[h, i, d], k[h, key, d])
        pull = dot(grad[h, i, d], v[h, key, d])
      seen = key + {queries - keys} <= i
      capped = select(seen, 3 * tanh(score / {head}), -inf)
      weight = exp(capped - 6 - lse[h, i])"""
    return {
        "forward": f"""
kernel k({given}) -> (y: {q}):
  parallel h < 2, i < {queries}, c < {head}:
    attention key < {keys}:{products}
      mean = attend(capped, v[h, key, c]) needs(seen)
    y[h, i, c] = {dtype}(mean)
""",
        "queries": f"""
kernel k({given}) -> (dq: {q}):
  parallel h < 2, i < {queries}, c < {head}:
    attention key < {keys}:{products}
      total = dot({dtype}(weight * pull), k[h, key, c]) needs(seen)
    dq[h, i, c] = {dtype}(total)
""",
        "keys": f"""
kernel k({given}) -> (dk: {k}, dv: {k}):
  parallel h < 2, key < {keys}, c < {head}:
    attention i < {queries}:{products}
      for_k = dot({dtype}(weight * pull), q[h, i, c]) needs(seen)
      for_v = dot({dtype}(weight), grad[h, i, c]) needs(seen)
    dk[h, key, c] = {dtype}(for_k)
    dv[h, key, c] = {dtype}(for_v)
""",
    }


def matmul(dtype, rows, columns, depth, is_gated=False, is_transposed=False):
    """A linear layer with an epilogue. Transposed weights are contiguous along their columns."""
    total = "i32" if dtype == "i8" else "f32"
    w, at = (f"{depth}, {columns}", "d, j") if is_transposed else (f"{columns}, {depth}", "j, d")
    weights = f"w: {dtype}[{w}], u: {dtype}[{w}], b: f32[{columns}]"
    return f"""
kernel k(x: {dtype}[{rows}, {depth}], {weights}) -> (y: f32[{rows}, {columns}]):
  parallel i < {rows}, j < {columns}:
    contract d < {depth}:
      left = x[i, d]
      first = dot(left, w[{at}])
      second = dot(left, u[{at}])
    y[i, j] = max(f32(first) + b[j], 0) + f32({"second" if is_gated else f"{total}(1)"})
"""
