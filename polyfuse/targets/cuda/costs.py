"""From the work of a launch to its time. `tools/fit_costs.py` finds the rates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polyfuse.sdk.gpu import Array
from polyfuse.targets.cuda.access_counts import CUTS
from polyfuse.targets.cuda.rates import RATES
from polyfuse.targets.cuda.work import Work

# Work within a group takes turns at one resource, and the groups overlap.
RESOURCES = {
    "issue": ("operations", "accesses", "indexing", "shuffles", "conversions", "spills"),
    "first cache": ("lines",),
    "second cache": ("loaded sectors", "loaded lines", "stored sectors", "atomics"),
    "memory": ("bytes", "cached bytes", "bytes again", "partial sectors", "runs", *CUTS),
    "waiting": (
        "rounds", "cached rounds", "barriers", "instructions in turn", "accesses in turn", "waves",
    ),
    "starting": ("programs",),
}  # fmt: skip
# The fewer programs share a multiprocessor, the less of one's work hides behind another's.
UNOVERLAPPED = (
    "launches", "code", "instructions alone", "accesses alone", "bytes alone", "exposed rounds",
)  # fmt: skip
# With these, Triton's code often takes longer than the counts say. Each adds a share of the time.
RISKS = (
    "unrolls", "overflows", "transposes", "many registers", "many warps", "one warp",
    "few programs", "many accesses", "many instructions", "open sectors",
)  # fmt: skip


def nanoseconds(work: Work, rates: Mapping[str, Array] = RATES) -> Array:
    """The busiest resource sets the time, and any that is nearly as busy adds to it."""

    def total(names: Sequence[str]) -> Array:
        return sum(rates[name] * work[name] for name in names)

    power = rates["overlap"]
    overlapped = sum((1 + total(names)) ** power for names in RESOURCES.values()) ** (1 / power)
    return (overlapped + total(UNOVERLAPPED)) * (1 + total(RISKS))
