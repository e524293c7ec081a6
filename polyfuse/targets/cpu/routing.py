"""Which matmuls, convolutions and attention the CPU's routines take from PyTorch's libraries."""

from __future__ import annotations

import math

import torch

from polyfuse.sdk import BlockAttention, DType, Index, Kernel, Matmul, loaded, product
from polyfuse.targets.cpu.attention import FEW_QUERIES, steps_of
from polyfuse.targets.cpu.matmuls import MULTIPLIED, RoutineMatmul
from polyfuse.targets.cpu.packed_matmuls import PackedMatmul
from polyfuse.targets.cpu.source import RoutineForm, routine_form
from polyfuse.targets.cpu.toolchain import PORTABLE, Isa
from polyfuse.targets.cpu.units import FMA

# Below these, tiles are mostly empty, or the library's call is quicker than a kernel's build.
_SHORTEST_SIDE = 8
_FEWEST_MULTIPLICATIONS = 1 << 18
# With more rows, writing the weights out costs little beside multiplying them on vectors.
_MOST_ROWS_ON_VECTORS = 128
_FEW_ROWS_ON_TILES = 32
# Plain loops unpack weights over this many times slower than the routine, so a body counts as rows.
_ROWS_FOR_A_BODY = 16


def multiplied_types(isa: Isa) -> frozenset[DType]:
    """The routines' dtypes; none if lower precision lets the library use its faster bf16 units."""
    is_exact = torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
    return MULTIPLIED if isa is not PORTABLE and (is_exact or not isa.has_library) else frozenset()


def generated_types(isa: Isa) -> frozenset[DType]:
    """`multiplied_types`, less the halves that oneDNN has here. On other halves torch is slow."""
    return multiplied_types(isa) - (_halves_of_the_library() if isa.has_library else set())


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


def has_routine(kernel: Kernel, isa: Isa) -> bool:
    return isa is not PORTABLE and _beats_loops(routine_form(kernel, isa))


def _beats_loops(form: RoutineForm | None) -> bool:
    if isinstance(form, PackedMatmul):
        return form.has_body or form.group is not None or not form.matmul.has_vector
    if form is None:
        return False
    matmul = Matmul.of(form.nest)
    return matmul is None or not matmul.has_vector


def _packing_pays(form: PackedMatmul, isa: Isa) -> bool:
    batches, rows, columns, depth = form.matmul.extents
    if form.unit is FMA and form.matmul.left.dtype not in multiplied_types(isa):
        return False
    if not is_large(batches, rows + _ROWS_FOR_A_BODY * form.has_body, columns, depth):
        return False
    if form.has_body:
        return form.unit.has_tiles or rows.hint <= _MOST_ROWS_ON_VECTORS
    if form.matmul.left.dtype in generated_types(isa):
        return True
    # Plain operands beat oneDNN only in a linear layer that is bound by reading its weights.
    most = _FEW_ROWS_ON_TILES if form.unit.has_tiles else _MOST_ROWS_ON_VECTORS
    return form.left.along_depth and form.right.along_depth and rows.hint <= most


def _attention_pays(form: BlockAttention, isa: Isa) -> bool:
    axes = form.key, form.column, *(x.depth for x in form.products)
    if any(axis is not None and axis.extent.hint < _SHORTEST_SIDE for axis in axes):
        return False
    if not {operand.dtype for operand in form.operands} <= multiplied_types(isa):
        return False
    if form.queries.hint >= FEW_QUERIES or form.attend is None or form.column is None:
        return form.queries.hint >= FEW_QUERIES
    # Fewer queries do not repay packing the keys and values, so those must be read in place.
    sides = (form.products[0].keys, form.products[0].depth), (form.operands[-1], form.column)
    steps = (steps_of(operand, form.key, along) for operand, along in sides)
    fills_vectors = form.column.extent.hint % (isa.register_bytes // 4) == 0
    return fills_vectors and all(x is None or x[1] == 1 for x in steps)


def is_generated(kernel: Kernel, isa: Isa) -> bool:
    form, matmul = routine_form(kernel, isa), Matmul.of(kernel.nests[0])
    if isinstance(form, PackedMatmul) and isa is not PORTABLE and _beats_loops(form):
        return _packing_pays(form, isa)
    if matmul is not None and matmul.has_vector:
        # Memory is the limit, so plain loops are as fast, and they fuse.
        left = loaded(matmul.left)
        return left is not None and left.mask is None and matmul.left.dtype in multiplied_types(isa)
    if isinstance(form, BlockAttention):
        return _attention_pays(form, isa)
    if (
        not isinstance(form, RoutineMatmul)
        or matmul is None
        or matmul.left.dtype not in generated_types(isa)
    ):
        return False
    # A convolution has been laid out for the routine only if it was meant for it.
    depth = matmul.stage.axes
    if len(depth) > 1 and form.steps[0] != 1:
        return False
    batches, rows, columns, _ = matmul.extents
    return is_large(batches, rows, columns, product(axis.extent for axis in depth[-2:]))
