"""The least time for a workload: its bytes at a copy's speed, or its FLOPs at a product's."""

import time
from collections.abc import Callable
from typing import Any

import race
import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import polyfuse

COPIED_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}
MATRIX_SIDE = {"cpu": 1536, "cuda": 8192}


class _Operations(TorchDispatchMode):
    """Counts those of products and convolutions, and half of attention's, as a mask may skip."""

    flops = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward : is_backward + 2]
            self.flops += (4 if is_backward else 2) * query.numel() * key.shape[-2]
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
    flops = counter.flops
    if name == "embedding_pool":  # Only the rows that are picked.
        table, ids = inputs
        size += ids.numel() * table[0].nbytes - table.nbytes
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


def copies(device: str) -> list[Callable[[], object]]:
    """Eager's copy into used memory, and Polyfuse's. The faster one counts."""
    source, target = (torch.ones(COPIED_BYTES[device] // 4, device=device) for _ in range(2))
    return [lambda: target.copy_(source), polyfuse.compile(lambda: target.copy_(source))]


def rates(device: str) -> list[float]:
    """Bytes a second of a copy, and FLOPs a second of a large product."""
    side = MATRIX_SIDE[device]
    a, b = (workloads.randn(device, side, side) for _ in range(2))
    multiply = polyfuse.compile(lambda: a @ b)
    copying = min(_least_seconds(f, device) for f in copies(device))
    multiplying = min(_least_seconds(f, device) for f in (lambda: a @ b, multiply))
    return [2 * COPIED_BYTES[device] / copying, 2 * side**3 / multiplying]
