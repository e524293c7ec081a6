"""A device's limits, and the ways to run a kernel within them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from polyfuse.sdk import Capabilities, DType, Kernel, Launch, Schedule, split_reduction
from polyfuse.targets.xpu.arithmetic import DERIVED_OPERATIONS
from polyfuse.targets.xpu.layout import Settings, choose_layout

_GPU_GROUP_SIZES = (256, 128, 512, 1024)
_GPU_SUBGROUP_SIZE = 16
_GPU_ITEMS_PER_UNIT = 8 * _GPU_SUBGROUP_SIZE  # A vector engine interleaves eight threads.
_GPU_PART_STEPS = 16
_CPU_GRAINS = (1 << 15, 1 << 13, 1 << 17)
_CPU_GROUPS_PER_THREAD = 8
_CPU_PART_ITERATIONS = 1 << 17  # Less work than this does not pay for a second launch.
_NARROW = frozenset(dtype for dtype in DType if dtype is not DType.F64)


@dataclass(frozen=True)
class Limits:
    """What the schedules must know of a device. `is_gpu` picks their shape."""

    name: str
    is_gpu: bool
    compute_units: int
    max_group_size: int
    subgroup_sizes: tuple[int, ...]
    local_bytes: int
    has_fp64: bool

    def capabilities(self) -> Capabilities:
        settings = candidates(self)[0]
        return Capabilities(
            dtypes=frozenset(DType) if self.has_fp64 else _NARROW,
            derived_operations=DERIVED_OPERATIONS,
            takes_addresses=True,
            alignment=16 if self.is_gpu else 1,
            local_bytes=min(settings.local_bytes, 1 << 14 if self.is_gpu else 1 << 16),
            busy_rows=max(
                settings.busy_items // (8 * settings.group_size), self.compute_units // 8, 1
            ),
            long_stage=1 << 16 if self.is_gpu else 2 * _CPU_PART_ITERATIONS,
            online_softmax_above=1 << 13 if self.is_gpu else None,
            max_nests=16,
            max_buffers=96,
        )


def candidates(limits: Limits) -> list[Settings]:
    """The default comes first; the last is the plainest, for a compiler that refuses the rest."""
    room = limits.local_bytes // 2  # The rest is for exchanging the states of reductions.
    if limits.is_gpu:
        subgroup = _GPU_SUBGROUP_SIZE if _GPU_SUBGROUP_SIZE in limits.subgroup_sizes else 1
        largest = 1 << limits.max_group_size.bit_length() - 1
        busy = limits.compute_units * _GPU_ITEMS_PER_UNIT
        sizes = dict.fromkeys(min(size, largest) for size in _GPU_GROUP_SIZES)
        found = [Settings(size, 8, min(subgroup, size), 1, busy, room) for size in sizes]
        found.append(replace(found[0], width=2))
    else:
        busy = limits.compute_units * _CPU_GROUPS_PER_THREAD
        found = [Settings(1, 16, 1, grain, busy, room) for grain in _CPU_GRAINS]
    return [*found, replace(found[0], width=1, subgroup_size=1)]


def schedule(kernel: Kernel, settings: Settings) -> Schedule:
    """One launch, or two if a reduction has too few rows to keep the device busy."""
    parts = _parts(kernel, settings)
    granule = settings.width * settings.group_size
    split = split_reduction(kernel, parts, granule) if parts > 1 else None
    return [Launch(piece, asdict(settings)) for piece in split or [kernel]]


def _parts(kernel: Kernel, settings: Settings) -> int:
    nest = kernel.nests[0]
    if len(kernel.nests) > 1 or len(nest.stages) != 1:
        return 1
    layout, stage = choose_layout(nest, settings), nest.stages[0]
    groups = max(layout.groups.hint, 1)
    wanted = settings.busy_items // (groups * settings.group_size)
    if settings.group_size > 1:
        return min(wanted, layout.stage(stage).units.hint // (layout.team_size * _GPU_PART_STEPS))
    if wanted < _CPU_GROUPS_PER_THREAD // 2:
        return 1
    work = nest.extent.hint * stage.extent.hint // groups
    return min(wanted, work // _CPU_PART_ITERATIONS, stage.extent.hint // 64)
