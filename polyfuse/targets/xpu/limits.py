"""What the schedules must know of a device."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.sdk import Capabilities, DType
from polyfuse.sdk.gpu import power_below
from polyfuse.targets.xpu.arithmetic import DERIVED_OPERATIONS

CORE_ITEMS = 2048  # that an Xe core holds at once
CPU_PART_ITERATIONS = 1 << 17  # Less work than this does not pay for a second launch.
_USUAL_SUBGROUP = 16
_ENGINE_ITEMS = 8 * _USUAL_SUBGROUP  # A vector engine interleaves eight threads.
_NARROW = frozenset(dtype for dtype in DType if dtype is not DType.F64)


@dataclass(frozen=True)
class Limits:
    """`is_gpu` picks the schedules' shape. A GPU's `compute_units` are its vector engines."""

    name: str
    is_gpu: bool
    compute_units: int
    max_group_size: int
    subgroup_sizes: tuple[int, ...]
    local_bytes: int
    has_fp64: bool
    has_matrix_units: bool = False
    converts_bf16: bool = False

    @property
    def busy_items(self) -> int:
        """The work-items that fill a GPU."""
        return self.compute_units * _ENGINE_ITEMS

    @property
    def largest_group(self) -> int:
        return power_below(self.max_group_size)

    @property
    def subgroup_size(self) -> int:
        """For shuffles. With 1, there is no subgroup operation."""
        return _USUAL_SUBGROUP if self.is_gpu and _USUAL_SUBGROUP in self.subgroup_sizes else 1

    @property
    def narrowest_subgroup(self) -> int:
        """Its work-items have the most registers, and the matrix units take no other."""
        return min(self.subgroup_sizes) if self.subgroup_size > 1 else 1

    @property
    def row_bytes(self) -> int:
        """Of local memory, for arrays. The rest is for exchanging the states of reductions."""
        return self.local_bytes // 2

    def capabilities(self) -> Capabilities:
        is_gpu = self.is_gpu
        return Capabilities(
            dtypes=frozenset(DType) if self.has_fp64 else _NARROW,
            derived_operations=DERIVED_OPERATIONS,
            takes_addresses=True,
            alignment=16 if is_gpu else 1,
            local_bytes=min(self.row_bytes, 1 << 15 if is_gpu else 1 << 16),
            busy_rows=max(self.busy_items // CORE_ITEMS // 2, 1) if is_gpu else self.compute_units,
            long_stage=1 << 15 if is_gpu else 2 * CPU_PART_ITERATIONS,
            online_softmax_above=1 << 13 if is_gpu else None,
            max_nests=16,
            max_buffers=96,
            sums_across_rows=is_gpu,
        )
