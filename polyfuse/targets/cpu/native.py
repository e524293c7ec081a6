"""The bridge to the native runtime, and this target's one module that uses torch's private API."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from polyfuse.sdk import Launcher, TargetError
from polyfuse.targets.cpu import tuning

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

# In the order of `Threads` in launcher.h. LLVM's and Intel's OpenMP also export GOMP_parallel.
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


def _plain_allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _torch_functions(names: Sequence[str]) -> list[int] | None:
    """The addresses of functions in torch or in the libraries that it loaded, if all are there."""
    library = ctypes.CDLL(torch._C.__file__)
    try:
        return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    except AttributeError:
        return None


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


def _most_idle_bytes() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(int(memory * tuning.POOL_SHARE_OF_MEMORY), tuning.POOL_BYTES)


class _Runtime:
    """The process's launcher and pool, which come with the first library of kernels."""

    def __init__(self) -> None:
        self.allocate: Allocator = _plain_allocate
        self._launcher: Callable[[bytes], Launcher] | None = None
        self._lock = threading.Lock()

    def load(self, artifact: Path, symbol: str, kinds: str) -> Launcher:
        """The launcher of a kernel whose parameters are each an "i"nteger or a "f"loat."""
        try:
            library = ctypes.PyDLL(os.fspath(artifact))
            entry = ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
        except (OSError, ValueError) as error:
            raise TargetError(f"cannot load a compiled kernel: {error}") from error
        with self._lock:
            self._launcher = self._launcher or self._start(library)
        return self._launcher(_words([entry]) + kinds.encode())

    def _start(self, library: ctypes.PyDLL) -> Callable[[bytes], Launcher]:
        if threads := _torch_functions(_THREAD_FUNCTIONS):
            library.polyfuse_use_threads(_words(threads))
        if functions := _torch_functions(_TENSOR_FUNCTIONS):
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
            facts = keys, object.__basicsize__, tuning.SMALLEST_POOLED_BYTES, _most_idle_bytes()
            library.polyfuse_allocator.restype = ctypes.py_object
            plain = ctypes.py_object(_plain_allocate)
            self.allocate = library.polyfuse_allocator(_words([*functions, *facts]), plain)
        library.polyfuse_launcher.argtypes = [ctypes.py_object]
        library.polyfuse_launcher.restype = ctypes.py_object
        return library.polyfuse_launcher

    def allocator(self) -> Allocator:
        if self._launcher is not None:
            return self.allocate
        return lambda shape, strides, dtype: self.allocate(shape, strides, dtype)


# One for the process, like the threads and the memory that it manages.
RUNTIME = _Runtime()
