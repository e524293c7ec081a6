"""One linear layer in each of the tests' packings, and in torch's own hand-written int4 kernel.

python benchmarks/gpu.py kernels --workloads benchmarks/quantised.py
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from workloads import KERNELS, Workload

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from packings import PACKINGS, integers

COLUMNS, DEPTH, HALF = 28672, 8192, torch.bfloat16


def packed(name: str, rows: int, device: str) -> Workload:
    stored, weights = PACKINGS[name](COLUMNS, DEPTH, HALF)
    x = torch.randn(rows, DEPTH, device=device, dtype=HALF)
    return Workload(lambda x, *stored: F.linear(x, weights(*stored)), (x, *stored))


def by_torch(rows: int, device: str) -> Workload:
    """Every contender calls the same kernel, which has a scale and a zero for each 128 weights."""
    weights = torch._convert_weight_to_int4pack(integers(torch.uint8, COLUMNS, DEPTH // 2), 8)
    scales = torch.randn(DEPTH // 128, COLUMNS, 2, device=device, dtype=HALF)
    x = torch.randn(rows, DEPTH, device=device, dtype=HALF)
    return Workload(lambda x, w, s: torch._weight_int4pack_mm(x, w, 128, s), (x, weights, scales))


KERNELS |= {name: partial(packed, name, 1) for name in PACKINGS}
KERNELS |= {f"nibbles_{rows}_rows": partial(packed, "nibbles", rows) for rows in (16, 64)}
KERNELS |= {"int4pack_mm": partial(by_torch, 1), "int4pack_mm_16_rows": partial(by_torch, 16)}
