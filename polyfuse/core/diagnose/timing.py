"""How fast a kernel is, and how fast memory is."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Axis, Indirect
from polyfuse.core.ir.kernel import Store
from polyfuse.core.ir.scalar import Load
from polyfuse.core.runtime.cases import Case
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
    for nest in kernel.nests:
        for loop in nest, *nest.stages:
            for access in (s for s in loop.body if isinstance(s, (Load, Store))):
                symbols = access.address.symbols
                gathers = any(isinstance(symbol, Indirect) for symbol in symbols)
                axes: set[Axis] = {*nest.axes, *loop.axes}
                points = 1
                for axis in axes if gathers else axes & symbols:
                    points *= axis.extent.evaluate(numbers)
                key = access.buffer, isinstance(access, Store)
                touched[key] = touched.get(key, 0) + points
    return sum(
        min(points, buffer.span.evaluate(numbers)) * buffer.dtype.itemsize
        for (buffer, _), points in touched.items()
        if buffer in kernel.buffers
    )


def operations(case: Case) -> int:
    """The multiplications and additions of a launch's matrix products."""
    terms = (n.extent * s.extent for n in case.kernel.nests for s in n.stages if s.factors)
    return 2 * sum(count.evaluate(case.numbers) for count in terms)


def copy_bandwidth(target: Target) -> float:
    """The bytes a second, read and written, of a large copy on the target's device."""
    source = torch.zeros(_COPY_BYTES // 4, dtype=torch.int32, device=target.device)
    copy = source.clone()
    return 2 * _COPY_BYTES / min(target.seconds(lambda: copy.copy_(source)) for _ in range(3))
