"""The bench for compute-sanitizer's racecheck, under which cuBLAS crashes.

Importing this makes torch's own matmuls of CUDA tensors run on the CPU. Polyfuse's are unchanged.
"""

from functools import partial

import torch

from xpu_bench.target import BenchTarget

__all__ = ["BenchTarget"]


def on_the_cpu(operator, *tensors, out=None, **scalars):
    result = operator(*(x.cpu() for x in tensors), **scalars).to(tensors[0].device)
    return result if out is None else out.resize_(result.shape).copy_(result)


LIBRARY = torch.library.Library("aten", "IMPL")
for name in "mm", "addmm", "bmm", "baddbmm", "addmv", "dot":
    for overload in name, f"{name}.out":
        LIBRARY.impl(overload, partial(on_the_cpu, getattr(torch.ops.aten, name)), "CUDA")
