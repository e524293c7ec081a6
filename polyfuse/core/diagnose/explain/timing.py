"""Measuring a kernel's time and memory traffic, and the device's bandwidth."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from polyfuse.core.bundles.cases import Case
from polyfuse.core.diagnose.verify.probes import Nesting, nestings
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Attend, Dot, Store, needed_for
from polyfuse.core.ir.scalar import Indirect, Load
from polyfuse.core.target.interface import Launcher, Target

_MOST_RUNS = 10
_ENOUGH_SECONDS = 0.05
_COPY_BYTES = 256 << 20  # several times the largest caches


def seconds(case: Case, launch: Launcher, target: Target) -> float:
    """The best of a few launches, which write to copies."""
    return best_seconds(functools.partial(launch, *case.arguments(case.fresh())), target)


def best_seconds(work: Callable[[], object], target: Target) -> float:
    times = [target.seconds(work)]
    while len(times) < _MOST_RUNS and sum(times[1:]) < _ENOUGH_SECONDS:
        times.append(target.seconds(work))
    return min(times)


def traffic(case: Case) -> int:
    """The bytes that a launch must move, if it reads and writes each element at most once."""
    kernel, numbers = case.kernel, case.numbers
    touched: dict[tuple[Buffer, bool], int] = {}
    for around in nestings(kernel):
        for access in (s for s in around[-1].body if isinstance(s, (Load, Store))):
            key = access.buffer, isinstance(access, Store)
            touched[key] = touched.get(key, 0) + _points(case, around, [access])
    return sum(
        min(points, buffer.span.evaluate(numbers)) * buffer.dtype.itemsize
        for (buffer, _), points in touched.items()
        if buffer in kernel.buffers
    )


def operations(case: Case) -> int:
    """The multiplications and additions of a launch's nodes."""
    count = 0
    for around in nestings(case.kernel):
        for total in (s for s in around[-1].body if isinstance(s, (Dot, Attend))):
            sources = needed_for(total.parts[:2], around[0].statements())
            loads = [x for x in sources if isinstance(x, Load)]
            count += 2 * _points(case, around, loads if len(around) > 2 else around[0].accesses)
    return count


def _points(case: Case, around: Nesting, accesses: Sequence[Load | Store]) -> int:
    """The iterations of these loops that differ in where they access memory."""
    symbols = frozenset().union(*(access.address.symbols for access in accesses))
    gathers = any(isinstance(symbol, Indirect) for symbol in symbols)
    axes = [axis for loop in around for axis in loop.axes if gathers or axis in symbols]
    return math.prod(axis.extent.evaluate(case.numbers) for axis in axes)


def copy_bandwidth(target: Target) -> float:
    """The bytes a second, read and written, of a large copy on the target's device."""
    source = torch.zeros(_COPY_BYTES // 4, dtype=torch.int32, device=target.device)
    copy = source.clone()
    return 2 * _COPY_BYTES / min(target.seconds(lambda: copy.copy_(source)) for _ in range(3))
