"""Loading cubins through NVIDIA's driver, with none of Triton's runtime."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from polyfuse.sdk import BuildError, TargetError

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_DEFAULT_SHARED_BYTES = 48 << 10
_NON_BLOCKING = 1  # a CUstream_flags: work on the default stream does not wait for this one


def unpack(artifact: bytes) -> list[tuple[dict[str, Any], bytes]]:
    """Each cubin of what `builder.build` made, with its entry in the listing."""
    listing, _, rest = artifact.partition(b"\n")
    found = []
    for entry in json.loads(listing):
        found.append((entry, rest[: entry["bytes"]]))
        rest = rest[entry["bytes"] :]
    return found


def driver_version() -> int:
    """The major version of the newest CUDA that the driver runs."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


class Driver:
    """The primary context of one GPU, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.library = ctypes.CDLL("libcuda.so.1")
        self.context, device = ctypes.c_void_p(), ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)

    def _call(self, function: str, *arguments: Any, error: type[Exception] = TargetError) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise error(self.failure(function, status))

    def failure(self, function: str, status: int) -> str:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, ctypes.byref(text))
        return f"{function} failed on cuda:{self.index}: {(text.value or b'?').decode()}"

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def adopt_thread(self) -> None:
        """Give a thread with no context this one, as CUDA's runtime would at its first call.

        Autograd's thread may never make such a call.
        """
        self._call("cuCtxSetCurrent", self.context)

    def new_stream(self) -> int:
        """A private stream, unlike torch's pooled ones. It is kept, so its handle is unique."""
        stream = ctypes.c_void_p()
        with self.current():
            self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        assert stream.value is not None
        return stream.value

    def function(self, entry: Mapping[str, Any], cubin: bytes) -> ctypes.c_void_p:
        """Modules are never unloaded, since any CUDA graph may have recorded a launch."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with self.current():
            self._call("cuModuleLoadData", ctypes.byref(module), cubin, error=BuildError)
            symbol = entry["symbol"].encode()
            self._call(
                "cuModuleGetFunction", ctypes.byref(function), module, symbol, error=BuildError
            )
            if entry["shared"] > _DEFAULT_SHARED_BYTES:
                attribute = _MAX_DYNAMIC_SHARED_BYTES, entry["shared"]
                self._call("cuFuncSetAttribute", function, *attribute, error=BuildError)
        return function
