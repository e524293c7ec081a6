"""A time that no contender can beat: that of a workload's bytes, or of its multiplications.

On a GPU, the bytes that do not fit in L2 move at the memory's rated speed. A CPU has no such
figure for a few of its cores, so as many bytes are streamed in several ways, and the best time
counts. Multiplications go at the best speed that any large matmul has shown.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import race
import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import polyfuse

_FEWEST_BYTES = 1 << 20  # Streaming fewer takes no longer than the call itself.
MATRIX_SIDES = {"cpu": (768, 1536), "cuda": (4096, 8192)}


class _Operations(TorchDispatchMode):
    """Counts those of matmuls and convolutions, and half of attention's, as a mask may skip."""

    flops = unread_bytes = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward : is_backward + 2]
            self.flops += (4 if is_backward else 2) * query.numel() * key.shape[-2]
        elif name == "embedding":
            table, ids = args[:2]
            self.unread_bytes += table.nbytes - len(ids.unique()) * table[0].nbytes
        elif count := flop_registry.get(operator.overloadpacket):
            self.flops += count(*args, **kwargs or {}, out_val=result)
        return result


def work_of(name: str, eager: race.Runner) -> list[int]:
    """The bytes that must be read or written once, and the floating-point operations."""
    program, inputs = eager.work.program, eager.work.inputs
    versions = [x._version for x in inputs]
    with _Operations() as counter:
        results = eager.step()
    weights = list(program.parameters()) if isinstance(program, torch.nn.Module) else []
    written = [x for x, before in zip(inputs, versions, strict=True) if x._version != before]
    fresh = [x for x in results if all(x is not given for given in inputs)]
    # A backward pass reads the inputs again, and a gradient of the result's size.
    again = [*inputs, *weights, results[0]] if eager.work.train else []
    size = sum(x.nbytes for x in (*inputs, *weights, *written, *fresh, *again))
    size, flops = max(size - counter.unread_bytes, 0), counter.flops
    return [size, flops // 2 if name == "handwritten_attention" else flops]  # Half is masked.


def _least_seconds(work: Callable[[], object], device: str) -> float:
    wait, times = getattr(torch, device).synchronize, []
    for _ in range(12):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)


def memory_seconds(size: int, device: str) -> float:
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        rated = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        return max(size - gpu.L2_cache_size, 0) / rated
    if size < _FEWEST_BYTES:
        return 0
    streams = {
        1: lambda a: a.amax(),
        2: lambda a, b: a.copy_(b),
        4: lambda *parts: sum(parts).amax(),
    }
    times = []
    for count, stream in streams.items():
        parts = [torch.ones(size // 4 // count) for _ in range(count)]
        times.append(_least_seconds(partial(polyfuse.compile(stream), *parts), device))
    # Each byte of an update in place is counted twice, though it is fetched once.
    parts = [torch.ones(size // 32) for _ in range(4)]
    update = polyfuse.compile(_mix)
    return min(*times, _least_seconds(partial(update, *parts), device))


def _mix(*parts: torch.Tensor) -> None:
    mean = sum(parts) / len(parts)
    for part in parts:
        part.copy_(mean)


def flop_rate(device: str) -> float:
    best = 0.0
    for side in MATRIX_SIDES[device]:
        a, b = (workloads.randn(device, side, side) for _ in range(2))
        for multiply in torch.mm, polyfuse.compile(lambda a, b: a @ b, dynamic=False):
            best = max(best, 2 * side**3 / _least_seconds(partial(multiply, a, b), device))
    return best
