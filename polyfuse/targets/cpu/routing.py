"""Which matmuls, convolutions and attention the CPU's routines take from PyTorch's libraries."""

from __future__ import annotations

import math

import torch

from polyfuse.sdk import DType, Index, Kernel, Matmul, StridedAttention, loaded, product
from polyfuse.targets.cpu.matmuls import MULTIPLIED
from polyfuse.targets.cpu.source import routine_form
from polyfuse.targets.cpu.toolchain import PORTABLE, Isa

# Below these, tiles are mostly empty, or the library's call is quicker than a kernel's build.
_SHORTEST_SIDE = 8
_FEWEST_MULTIPLICATIONS = 1 << 18


def multiplied_types(isa: Isa) -> frozenset[DType]:
    """The routines' dtypes; none if lower precision lets the library use its faster bf16 units."""
    is_exact = torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
    return MULTIPLIED if isa is not PORTABLE and is_exact else frozenset()


def generated_types(isa: Isa) -> frozenset[DType]:
    """`multiplied_types`, less the halves that oneDNN has here. On other halves torch is slow."""
    return multiplied_types(isa) - _halves_of_the_library()


def _halves_of_the_library() -> set[DType]:
    if not torch.backends.mkldnn.is_available():
        return set()
    onednn = torch.ops.mkldnn
    asked = {
        DType.F16: onednn._is_mkldnn_fp16_supported,
        DType.BF16: onednn._is_mkldnn_bf16_supported,
    }
    return {dtype for dtype, is_supported in asked.items() if is_supported()}


def is_large(batches: Index, rows: Index, columns: Index, run: Index) -> bool:
    """Whether a matmul is worth generating.

    `run` is the depth, or for a convolution its part along one row of the window.
    """
    count = math.prod(extent.hint for extent in (batches, rows, columns, run))
    is_wide = rows.hint > 1 and min(columns.hint, run.hint) >= _SHORTEST_SIDE
    return is_wide and count >= _FEWEST_MULTIPLICATIONS


def is_generated(kernel: Kernel, isa: Isa) -> bool:
    if (matmul := Matmul.of(kernel.nests[0])) is not None and matmul.has_vector:
        # Memory is the limit, so plain loops are as fast, and they fuse.
        left = loaded(matmul.left)
        return left is not None and left.mask is None and matmul.left.dtype in multiplied_types(isa)
    form = routine_form(kernel, isa.register_bytes)
    if isinstance(form, StridedAttention):
        # With fewer queries, packing the keys costs more than multiplying them.
        axes = form.query, form.key, form.depth, form.column
        is_wide = all(axis is not None and axis.extent.hint >= _SHORTEST_SIDE for axis in axes)
        return is_wide and form.q.dtype in generated_types(isa)
    if form is None or matmul is None or matmul.left.dtype not in generated_types(isa):
        return False
    # A convolution has been laid out for the routine only if it was meant for it.
    depth = matmul.stage.axes
    if len(depth) > 1 and form.steps[0] != 1:
        return False
    batches, rows, columns, _ = matmul.extents
    return is_large(batches, rows, columns, product(axis.extent for axis in depth[-2:]))
