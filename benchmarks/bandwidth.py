"""Each memory-bound kernel's bytes a second on the CPU, as a share of a copy's.

The two take turns, since a shared machine's memory speed can halve from one minute to the next.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import polyfuse

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import floors
import race
import workloads

NOT_MEMORY_BOUND = ("handwritten_attention", "mlp_block", "tiny_call")
ROUNDS, CALLS, COPIED_BYTES = 15, 3, 256 << 20


def seconds(work: Callable[[], object]) -> float:
    work()
    start = time.perf_counter()
    for _ in range(CALLS):
        work()
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    source, target = (torch.ones(COPIED_BYTES // 4) for _ in range(2))
    # Eager's copy into used memory, and Polyfuse's. The faster one counts.
    copies = [lambda: target.copy_(source), polyfuse.compile(lambda: target.copy_(source))]
    print(f"{'GB/s':24}{'kernel':>8}{'copy':>8}{'share':>8}")
    for name, builder in workloads.KERNELS.items():
        if name not in NOT_MEMORY_BOUND:
            size, _ = floors.work_of(name, race.Runner("eager", builder, "cpu"))
            kernel = race.Runner("polyfuse", builder, "cpu").step
            rounds = [[seconds(work) for work in (kernel, *copies)] for _ in range(ROUNDS)]
            own, *copying = map(statistics.median, zip(*rounds, strict=True))
            rate, limit = size / own, 2 * COPIED_BYTES / min(copying)
            print(f"{name:24}{rate / 1e9:8.1f}{limit / 1e9:8.1f}{rate / limit:8.0%}", flush=True)


if __name__ == "__main__":
    main()
