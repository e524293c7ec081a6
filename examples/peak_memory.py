"""Measuring the most tensor memory that some work allocates."""

import itertools
from collections.abc import Callable

import torch


def leave_allocation_to_torch() -> None:
    """The profiler does not see the CPU target's pool. Call this before anything is compiled."""
    from polyfuse.targets.cpu import tuning

    tuning.SMALLEST_POOLED_BYTES = 1 << 62


def peak_bytes(work: Callable[[], None], device: torch.device) -> int:
    """Beyond what was allocated before. Idle blocks that an allocator keeps are not counted."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
