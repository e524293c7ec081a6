"""The bridge to the native runtime, and this target's one module that uses torch's private API."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from polyfuse.sdk import Launcher, TargetError
from polyfuse.targets.cpu import limits, tuning

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

# In the order of `Threads` in threads.h. LLVM's and Intel's OpenMP also export GOMP_parallel.
_THREAD_FUNCTIONS = (
    "_ZN2at15get_num_threadsEv",
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_num_threads",
)
# In the order of `Torch` in tensors.h. A mangled name also vouches for the signature.
_TENSOR_FUNCTIONS = (
    "_ZN3c1015GetCPUAllocatorEv",
    "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_"
    "PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE",
    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
    "aoti_torch_delete_tensor_object",
)
_SOFT_PAUSE = 1  # omp_pause_soft: the team ends, and the next parallel region starts another


def _plain_allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _torch_function(name: str) -> Any:
    """What torch's own calls of that name reach, or None.

    The loader tries the global scope first, which is where a preloaded OpenMP runtime is.
    """
    for library in ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__):
        with contextlib.suppress(AttributeError):
            return library[name]
    return None


def _addresses(names: Sequence[str]) -> list[int] | None:
    """Of all those functions, unless one is missing."""
    addresses = [ctypes.cast(_torch_function(name), ctypes.c_void_p).value or 0 for name in names]
    return addresses if all(addresses) else None


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


class _Runtime:
    """The process's launcher and pool, which come with the first library of kernels."""

    def __init__(self) -> None:
        self.allocate: Allocator = _plain_allocate
        self._library: ctypes.PyDLL | None = None
        self._lock = threading.Lock()
        os.register_at_fork(before=self._before_fork, after_in_child=self._renew_lock)

    def load(self, artifact: Path, symbol: str, kinds: str) -> Launcher:
        """The launcher of a kernel whose parameters are each an "i"nteger or a "f"loat."""
        try:
            library = ctypes.PyDLL(os.fspath(artifact))
            entry = ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
        except (OSError, ValueError) as error:
            raise TargetError(f"cannot load a compiled kernel: {error}") from error
        with self._lock:
            self._library = self._library or self._start(library)
        description = _words([entry]) + kinds.encode()
        launcher: Launcher = self._library.polyfuse_launcher(description, torch.OutOfMemoryError)
        return launcher

    def _start(self, library: ctypes.PyDLL) -> ctypes.PyDLL:
        memory = limits.memory_bytes()
        most_idle = min(int(memory * tuning.POOL_SHARE_OF_MEMORY), tuning.POOL_BYTES)
        library.polyfuse_use_memory(_words([memory, most_idle]), tuning.IDLE_MILLISECONDS)
        if threads := _addresses(_THREAD_FUNCTIONS):
            library.polyfuse_use_threads(_words([*threads, limits.openmp_stack_bytes()]))
        if functions := _addresses(_TENSOR_FUNCTIONS):
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
            facts = keys, object.__basicsize__, tuning.SMALLEST_POOLED_BYTES
            library.polyfuse_allocator.restype = ctypes.py_object
            plain = ctypes.py_object(_plain_allocate)
            self.allocate = library.polyfuse_allocator(_words([*functions, *facts]), plain)
        library.polyfuse_launcher.argtypes = [ctypes.py_object, ctypes.py_object]
        library.polyfuse_launcher.restype = ctypes.py_object
        return library

    def allocator(self) -> Allocator:
        if self._library is not None:
            return self.allocate
        return lambda shape, strides, dtype: self.allocate(shape, strides, dtype)

    def release_memory(self) -> None:
        if self._library is not None:
            self._library.polyfuse_release_memory()

    def _before_fork(self) -> None:
        """A child that starts the runtime would wait for ever for this thread's OpenMP team."""
        if self._library is None and (pause := _torch_function("omp_pause_resource_all")):
            pause(_SOFT_PAUSE)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


# One for the process, like the threads and the memory that it manages.
RUNTIME = _Runtime()
