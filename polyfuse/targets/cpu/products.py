"""The target's own f32 product for linear layers, where it beats PyTorch's library."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from polyfuse.sdk import Buffer, DType, Launcher, Source
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.toolchain import AVX512, Isa

_SYMBOL = "polyfuse_gemm"
_TEXT = f"""#include "gemm.h"

extern "C" PF_VISIBLE const pf::Entry {_SYMBOL}{{pf::gemm::run, pf::gemm::threads}};
"""
SOURCE = Source("linear", _TEXT, facts={"symbol": _SYMBOL, "kinds": "i" * 11})


def offer(op: str, buffers: Sequence[Buffer], isa: Isa) -> Source | None:
    """The product's source, if this call is likely to be one that it takes."""
    if op not in ("aten.mm.out", "aten.addmm.out") or isa is not AVX512:
        return None
    # A lower precision lets the library use bf16 units.
    exact = torch.get_float32_matmul_precision() == "highest"
    if not exact or any(buffer.dtype is not DType.F32 for buffer in buffers):
        return None
    weights, out = buffers[-2:]
    if len(weights.shape) != 2 or weights.strides[0] != 1:
        return None
    return SOURCE if _pays(*(n.hint for n in (*out.shape, weights.shape[0]))) else None


def _pays(rows: int, columns: int, length: int) -> bool:
    fewest, most = tuning.PRODUCT_ROWS
    # Each thread packs all the rows for itself, so it needs columns enough to make up for that.
    share = columns // torch.get_num_threads()
    return fewest <= rows <= most and min(share, length) >= tuning.PRODUCT_SHORTEST_SIDE


def _core_cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * tuning.KB
    return tuning.MB


def product(launch: Launcher) -> Launcher:
    """A function like both `torch.mm` and `torch.addmm`, to which it leaves other operands."""
    packed_floats = _core_cache_bytes() // 2 // DType.F32.itemsize

    def multiply(*operands: Any, out: torch.Tensor, **scales: Any) -> None:
        *bias, x, w = operands
        (rows, length), columns = x.shape, out.shape[1]
        (x_stride, x_step), (w_step, w_stride), (y_stride, y_step) = (
            x.stride(),
            w.stride(),
            out.stride(),
        )
        plain = not bias or (bias[0].shape == (columns,) and bias[0].stride() == (1,))
        if (
            plain
            and not scales
            and x_step == w_step == y_step == 1
            and _pays(rows, columns, length)
        ):
            matrices = x.data_ptr(), x_stride, w.data_ptr(), w_stride, out.data_ptr(), y_stride
            launch(
                *matrices, bias[0].data_ptr() if bias else 0, rows, columns, length, packed_floats
            )
        else:
            library: Launcher = torch.addmm if bias else torch.mm
            library(*operands, out=out, **scales)

    return multiply
