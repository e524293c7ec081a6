"""The target's one module that uses torch's private API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_C: Any = torch._C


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
