"""Programs with 8-bit floats, whose results must equal eager's exactly."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from polyfuse.core.ir.dtypes import DType
from polyfuse_conformance.bench import Bench, Case, Wrong
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.ir import data


def cases() -> Iterator[Case]:
    for check in (casts, quantise_rows, update_a_cache):
        for dtype in (DType.F8E4M3, DType.F8E5M2):
            quick = dtype is DType.F8E4M3 and check is not update_a_cache
            yield Case(f"programs/float8/{check.__name__}/{dtype}", partial(check, dtype), quick)


def casts(dtype: DType, bench: Bench) -> None:
    """Casts that include overflow, where the target must follow the installed torch's rule."""
    element = dtype.torch

    def both_ways(wide: Tensor, narrow: Tensor) -> tuple[Tensor, ...]:
        return wide.to(element), narrow.float()

    wide = torch.tensor([*data.rounding_boundaries(dtype), *data.edge_values(DType.F32)])
    narrow = data.tensor_of(data.every_value(dtype), dtype)
    trial = Trial(bench, both_ways, exact=True, signed_zeros=True)
    trial.check(wide.to(bench.device), narrow.to(bench.device))


def quantise_rows(dtype: DType, bench: Bench) -> None:
    element = dtype.torch

    def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
        # A power of two, because eager on a GPU multiplies by a number's reciprocal.
        scale = x.abs().amax(-1, keepdim=True) / 256
        return (x / scale).to(element), scale

    trial = Trial(bench, quantise, exact=True)
    trial.check(torch.randn(9, 200, device=bench.device))
    if (count := len(trial.programs[0].program.steps)) != 1:
        raise Wrong(f"the quantisation takes {count} steps, and should be one kernel")


def update_a_cache(dtype: DType, bench: Bench) -> None:
    def step(cache: Tensor, at: Tensor, new: Tensor, rows: Tensor) -> Tensor:
        cache[at] = new.to(cache.dtype)
        return torch.cat([cache[rows], cache[:2]]).float() * 0.5

    cache, new = torch.randn(16, 40).to(dtype.torch), torch.randn(3, 40)
    inputs = cache, torch.tensor([4, 15, 0]), new, torch.tensor([15, 3, 3, -12])
    Trial(bench, step, exact=True).check(*(x.to(bench.device) for x in inputs))
