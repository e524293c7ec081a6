import pytest
import torch

# Each reduction's output types, and its statement. The data is negative and the positions tie, so
# a masked lane that reached a result would show.
REDUCTIONS = {
    "add": ("f32", "reduce add(v)"),
    "mul": ("f32", "reduce mul(1.0 + v / 4096.0)"),
    "max": ("f32", "reduce max(v)"),
    "min": ("i32", "reduce min(i32(-v))"),
    "and": ("bool", "reduce and(v < 0.0)"),
    "or": ("bool", "reduce or(v >= 0.0)"),
    "xor": ("i64", "reduce xor(i64(v) + 9)"),
    "argmax": ("i64 i64", "reduce argmax(i64(v), index(j, i64))"),
    "argmin": ("f32 i64", "reduce last_argmin(-v, index(j, i64))"),
    "moments": ("f32 f32 f32", "reduce moments(v, f32(0.0), f32(1.0))"),
    "softmax": ("f32 f32", "reduce online_softmax(v, f32(1.0))"),
}


def every_reduction(rows, length, columns=False, header=""):
    outputs, inside, after = [], "", ""
    for name, (types, statement) in REDUCTIONS.items():
        results = [f"{name}_{at}" for at in range(len(types.split()))]
        outputs += [f"{r}_out: {t}[{rows}]" for r, t in zip(results, types.split(), strict=True)]
        inside += f"      {', '.join(results)} = {statement}\n"
        after += "".join(f"    {r}_out[i] = {r}\n" for r in results)
    strides = f" strides [1, {rows}]" if columns else ""
    return (
        f"{header}kernel k(x: f32[{rows}, {length}]{strides}) -> ({', '.join(outputs)}):\n"
        f"  parallel i < {rows}:\n    for j < {length}:\n      v = x[i, j]\n{inside}{after}"
    )


def negative(rows, length, columns=False):
    values = -torch.randint(1, 5, (length, rows) if columns else (rows, length)).float()
    return (values.t() if columns else values,)


@pytest.mark.parametrize("columns", [False, True])
def test_masked_lanes_reach_no_result_at_any_length(agrees, device, columns):
    lengths = [1, 77, *(2**power + 1 for power in range(1, 11))]
    text = every_reduction(5, "n", columns, "size n >= 1 hint 128\n")
    agrees(text, device, *(negative(5, n, columns) for n in lengths), tolerance=1e-4)


@pytest.mark.parametrize("length", [1, 77, *(2**power + 1 for power in range(1, 16))])
@pytest.mark.parametrize("columns", [False, True])
def test_masked_lanes_reach_no_result_one_past_each_block(agrees, slow_device, length, columns):
    text = every_reduction(3, length, columns)
    agrees(text, slow_device, negative(3, length, columns), tolerance=1e-3)


def test_a_short_row_can_be_one_block(agrees, device, insist):
    insist(lambda launches: launches[0].settings["nests"][0]["stages"] == [[128]])
    program = agrees(every_reduction(9, 77), device, negative(9, 77), tolerance=1e-4)
    assert "range(0, 77" not in program.kernels[0].sources[0].text


@pytest.mark.parametrize("rows, length, columns", [(1, 70001, False), (70, 30011, True)])
def test_few_long_rows_can_be_split(agrees, slow_device, insist, rows, length, columns):
    insist(lambda launches: len(launches) == 2)
    inputs = negative(rows, length, columns)
    program = agrees(every_reduction(rows, length, columns), slow_device, inputs, tolerance=1e-3)
    assert len(program.kernels[0].sources) == 2


SOFTMAX = """
{header}
kernel k(x: bf16[{rows}, {n}]) -> (y: bf16[{rows}, {n}]):
  parallel i < {rows}:
    for j < {n}:
      top, total = reduce online_softmax(f32(x[i, j]), f32(1.0))
    for j < {n}:
      y[i, j] = bf16(exp(f32(x[i, j]) - top) / total * 1000.0)
"""


def test_long_rows_at_odd_addresses_can_be_read_as_vectors(agrees, device, insist):
    insist(lambda launches: len(launches[0].kernel.nests[0].stages) == 4)
    text = SOFTMAX.format(header="size n hint 30001", rows=9, n="n")
    calls = [(torch.randn(9, n).bfloat16(),) for n in (30001, 1, 3, 8, 13, 17, 4096)]
    program = agrees(text, device, *calls, tolerance=1e-2)
    assert len(program.kernels[0].built.schedule[0].kernel.nests[0].stages) == 4


@pytest.mark.parametrize("strides", ["[300, 1]", "[1, 7]"])
def test_a_row_stays_in_registers_between_stages(agrees, device, insist, strides):
    insist(lambda launches: launches[0].settings["nests"][0]["unroll"] == 1)
    text = f"""
kernel k(x: f32[7, 300] strides {strides}, w: f32[300]) -> (y: f32[7, 300] strides {strides}):
  local kept: f32[300]
  parallel i < 7:
    for j < 300:
      kept[j] = exp(x[i, j])
      total = reduce add(exp(x[i, j]))
    for j < 300:
      y[i, j] = kept[j] / total * w[j] + x[i, j]
"""
    x = torch.randn(7, 300) if strides == "[300, 1]" else torch.randn(300, 7).t()
    program = agrees(text, device, (x, torch.randn(300)), tolerance=1e-5)
    assert program.kernels[0].sources[0].text.count("tl.load(x") == 1


def test_a_local_array_beside_a_stage_of_any_length(agrees, device):
    text = """
kernel k(x: f32[3, 40], z: f32[3, n]) -> (y: f32[3, 40]):
  local kept: f32[40]
  parallel i < 3:
    for j < 40:
      kept[j] = exp(x[i, j])
    for j < n:
      top = reduce max(z[i, j])
    for j < 40:
      y[i, j] = kept[j] * top
"""
    agrees(text, device, (torch.randn(3, 40), torch.randn(3, 2500)), tolerance=1e-5)


def test_a_row_is_written_only_after_every_warp_has_read_it(agrees, device):
    text = """
kernel k(x: f32[40, 2048], at: i64[40]) -> (t: f32[40, 2048], y: f32[40, 2048]):
  parallel i < 40:
    step = at[i]
    for j < 2048:
      t[i, j] = x[i, j] + f32(step)
    at[i] = step + 1
    for j < 2048:
      y[i, j] = t[i, 2047 - j]
"""
    program = agrees(text, device, (torch.randn(40, 2048), torch.arange(40)))
    assert "debug_barrier" in program.kernels[0].sources[0].text


def test_the_sum_of_negative_zeros_is_positive_and_constants_have_no_variance(agrees, device):
    text = """
kernel k(x: f32[2, 96]) -> (s: f32[2], m: f32[2], v: f32[2]):
  parallel i < 2:
    for j < 96:
      total = reduce add(x[i, j] * -0.0)
      mean, squares, count = reduce moments(x[i, j], f32(0.0), f32(1.0))
    s[i] = total
    m[i] = mean
    v[i] = squares
"""
    agrees(text, device, (torch.tensor([[0.1], [1234.567]]).repeat(1, 96),))


def test_windows_and_stages_of_several_axes(agrees, device):
    text = """
kernel k(x: f32[30, 18, 66]) -> (y: f32[30, 8, 32], z: f32[18]):
  parallel c < 30, h < 8, w < 32:
    for p < 3, q < 3:
      top = reduce max(x[c, 2 * h + p, 2 * w + q])
    y[c, h, w] = top
  parallel h < 18:
    for c < 30, w < 64:
      mean, squares, count = reduce moments(x[c, h, w + 1], f32(0.0), f32(1.0))
    z[h] = mean + squares
"""
    agrees(text, device, (torch.randn(30, 18, 66),), tolerance=1e-4)


SCANS = """
size n >= 1 hint {hint}
combiner recurrence(gain: f32 = 1, state: f32 = 0)(next_gain, next_state):
  yield gain * next_gain, state * next_gain + next_state
kernel k(x: f32[3, n] {strides}) -> (s: i64[3, n], h: f32[3, n], seen: bool[3, n]):
  parallel i < 3:
    for j < n:
      total = scan add(i64(x[i, j] * 9.0))
      gain, state = scan recurrence(x[i, j], x[i, j] - 0.5)
      found = scan or(x[i, j] > 0.999)
      s[i, j] = total
      h[i, j] = state
      seen[i, j] = found
"""


@pytest.mark.parametrize("columns", [False, True])
def test_scans_carry_their_state_in_order(agrees, device, columns):
    text = SCANS.format(hint=256, strides="strides [1, 3]" * columns)
    calls = [(torch.rand(n, 3).t() if columns else torch.rand(3, n),) for n in (1, 77, 257, 1025)]
    agrees(text, device, *calls, tolerance=1e-4)


def test_one_long_scan_can_be_split(agrees, device, insist):
    insist(lambda launches: len(launches) == 2)
    text = """
kernel k(x: i64[70001]) -> (y: i64[70001]):
  parallel:
    for j < 70001:
      total = scan add(x[j])
      y[j] = total * 2
"""
    program = agrees(text, device, (torch.randint(-9, 9, (70001,)),))
    assert len(program.kernels[0].sources) == 2


@pytest.mark.parametrize("width", [300, "m"])
def test_sums_across_rows_use_no_atomics_between_rows(agrees, device, width):
    text = f"""
kernel k(x: f32[n, {width}], columns: f32[{width}]) -> (rows: f32[n]):
  parallel i < n:
    for j < {width}:
      total = reduce add(x[i, j])
      columns[j] add= x[i, j] + 1.0
    rows[i] = total
"""
    calls = [(torch.randn(n, 300), torch.randn(300)) for n in (1, 0, 203)]
    program = agrees(text, device, *calls, tolerance=1e-4)
    assert "atomic" not in program.kernels[0].sources[0].text
