"""Every kind of schedule in the space gives the reference's results."""

import pytest
import torch

from polyfuse.core.ir.parser import parse
from polyfuse.core.passes.flatten import flatten
from polyfuse.targets.cuda import schedules
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.target import CudaTarget

pytestmark = pytest.mark.filterwarnings("error::polyfuse.PolyfuseWarning", "ignore:.*is emulated")
H100 = Gpu(90, 132)

SOFTMAX = """
kernel softmax(x: bf16[{rows}, {n}, {inner}]) -> (y: bf16[{rows}, {n}, {inner}]):
  local e: f32[{n}]
  parallel i < {rows}, c < {inner}:
    for j < {n}:
      top = reduce max(f32(x[i, j, c]))
    for j < {n}:
      power = exp(f32(x[i, j, c]) - top)
      e[j] = power
      total = reduce add(power)
    for j < {n}:
      y[i, j, c] = bf16(e[j] / total)
"""
MOMENTS = """
kernel moments(x: f32[{rows}, {n}]) -> (mean: f32[{rows}], squares: f32[{rows}], at: i32[{rows}]):
  parallel i < {rows}:
    for j < {n}:
      a, b, count = reduce moments(x[i, j], f32(0), f32(1))
      top, place = reduce argmax(floor(x[i, j]), index(j, i32))
    mean[i] = a
    squares[i] = b
    at[i] = place
"""
RUNNING_SUM = """
kernel running(x: f32[{rows}, {n}, {inner}]) -> (y: f32[{rows}, {n}, {inner}]):
  parallel i < {rows}, c < {inner}:
    for j < {n}:
      total = scan add(x[i, j, c])
      y[i, j, c] = total
"""
NORM_GRADIENT = """
kernel gradient(x: f32[{rows}, {n}], first: f32[{n}], second: f32[{n}]) -> (y: f32[{rows}, {n}]):
  parallel i < {rows}:
    for j < {n}:
      first[j] add= x[i, j]
      second[j] add= x[i, j] * x[i, j]
      total = reduce add(x[i, j])
    for j < {n}:
      y[i, j] = x[i, j] - total
"""
WINDOW = """
kernel window(x: f32[{rows}, 12]) -> (y: f32[{rows}, 8]):
  parallel i < {rows}, c < 8:
    for a < 3, b < 5:
      total = reduce add(x[i + a - 1, c + b if (i + a >= 1) & (i + a <= {rows})])
    y[i, c] = total
"""
ENLARGE = """
kernel enlarge(x: f32[{rows}, 9]) -> (y: f32[2*{rows} - 1, {n}]):
  parallel i < 2*{rows} - 1, j < {n}:
    y[i, j] = x[i // 2, j // 2] + f32(j % 2)
"""
RESAMPLE = """
kernel resample(x: f32[{rows}, 9]) -> (y: f32[{rows}, 14]):
  parallel i < {rows}, j < 14:
    k = position(i32(f32(j) * 0.6), 9)
    y[i, j] = x[i, k]
"""
SHORT_ROWS = """
kernel rows(x: f16[{rows}, 3], w: f16[{rows}]) -> (y: f16[{rows}, 3], z: bool[{rows}, 2]):
  parallel i < {rows}:
    scale = f32(w[i])
    y[i, 2] = f16(f32(x[i, 0]) * scale)
    y[i, 0] = f16(f32(x[i, 1]) - scale)
    y[i, 1] = f16(f32(f16(f32(x[i, 2]) + 0.5)) * -2)
    z[i, 1] = scale < 0
    z[i, 0] = scale < 1
"""
KERNELS = {
    "softmax": SOFTMAX.format(rows=9, n=41, inner=1),
    "middle softmax": SOFTMAX.format(rows=2, n=11, inner=6),
    "moments": MOMENTS.format(rows=5, n=70),
    "running sum": RUNNING_SUM.format(rows=6, n=20, inner=3),
    "long running sum": RUNNING_SUM.format(rows=1, n=300, inner=2),
    "sums across rows": NORM_GRADIENT.format(rows=21, n=40),
    "window": WINDOW.format(rows=7),
    "even residues": ENLARGE.format(rows=5, n=18),
    "odd residues": ENLARGE.format(rows=5, n=17),
    "jammed rows": RESAMPLE.format(rows=19),
    "short rows": SHORT_ROWS.format(rows=77),
}


def flat(text):
    (kernel,) = parse(text).steps
    return flatten(kernel, CudaTarget(torch.device("cpu")).capabilities(), True).kernel


def kind_of(schedule):
    nests = [nest for x in schedule for nest in x.kernel.nests]
    nest, tiling = nests[0], schedule[0].settings["nests"][0]
    blocked = [[n > 1 for n in blocks] for blocks in tiling["stages"]]
    return str((len(nests), nest.extent, len(nest.axes), tiling["unroll"], blocked))


@pytest.mark.parametrize("name", KERNELS)
def test_each_kind_of_schedule_is_right(name, slow_device, agrees, monkeypatch):
    kernel = flat(KERNELS[name])
    ranked = schedules.ranked(kernel, Gpu(90, 2), variety=40)
    ranks = {kind_of(schedule): rank for rank, schedule in reversed([*enumerate(ranked)])}
    inputs = parse(KERNELS[name]).inputs
    given = [torch.randn([n.static for n in x.shape]).to(x.dtype.torch) for x in inputs]
    for rank in ranks.values():

        def only(target, kernel, rank=rank):
            return [schedules.ranked(kernel, Gpu(90, 2), variety=40)[rank]]

        monkeypatch.setattr(CudaTarget, "schedules", only)
        agrees(KERNELS[name], slow_device, given, tolerance=1e-2 if "softmax" in name else 1e-4)
