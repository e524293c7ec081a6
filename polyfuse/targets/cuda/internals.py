"""The target's one module that uses torch's private API."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C
Pool = Any  # from `torch.cuda.graph_pool_handle`


def stream_getter() -> Callable[[int], int]:
    """From a device's index to the handle of its current stream, with no `Stream` made."""
    getter: Callable[[int], int] = _C._cuda_getCurrentRawStream
    return getter


def current_device_allocator() -> Callable[
    [Sequence[int], Sequence[int], torch.dtype], torch.Tensor
]:
    """`empty_strided` on the current GPU, past the dispatcher. It takes tuples."""
    allocate: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
    return allocate


def storage_handle(tensor: torch.Tensor) -> int:
    """Names a tensor's storage, for as long as the tensor lives."""
    return int(tensor.untyped_storage()._cdata)


def users(handle: int) -> int:
    """How many tensors and storage objects share a storage."""
    return int(_C._storage_Use_Count(handle))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy tensors, in one launch where they have one type."""
    with torch.no_grad():
        torch._foreach_copy_(targets, sources)


def is_external(stream: torch.cuda.Stream) -> bool:
    """Torch numbers its own streams, and names any other by its handle."""
    return stream.stream_id == stream.cuda_stream != 0


@contextmanager
def allocating_for_good(device: int, pool: Pool) -> Iterator[None]:
    """This thread allocates from the pool, whose memory never goes to another or to the driver."""
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)  # It takes a reference to the pool.
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device, pool)


def abandon(device: int, pool: Pool) -> None:
    """Stop a capture's allocating from its pool, and release that. An error if it has stopped."""
    _C._cuda_endAllocateToPool(device, pool)
    _C._cuda_releasePool(device, pool)


def compiled_triton_kernels() -> list[object]:
    """All builds of the users' own kernels. From Triton 3.8, one is unloaded when it is dropped."""
    module = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    found: list[object] = []
    for kernel in list(module.kernel_side_table.id_to_kernel.values()) if module else ():
        while not hasattr(kernel, "device_caches") and hasattr(kernel, "fn"):
            kernel = kernel.fn  # It is an autotuner.
        for builds, *_ in list(getattr(kernel, "device_caches", {}).values()):
            found += builds.values()
    return found
