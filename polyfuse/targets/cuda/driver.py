"""Loading and launching cubins through NVIDIA's driver, with none of Triton's runtime."""

from __future__ import annotations

import ctypes
import json
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from polyfuse.sdk import BuildError, Launcher, Source, TargetError
from polyfuse.targets.cuda import internals
from polyfuse.targets.cuda.geometry import WARP, program_counter

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_DEFAULT_SHARED_BYTES = 48 << 10
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID
_NON_BLOCKING = 1  # a CUstream_flags: work on the default stream does not wait for this one
_CONFIG = struct.Struct("7I P P I 0P")  # CUlaunchConfig: grid, block, shared, stream, attributes
_ATTRIBUTE = struct.Struct("I 4x i 60x")  # CUlaunchAttribute: an id and a union
_HIDDEN_PARAMETERS = 2  # pointers to scratch: for each program's descriptors, and for profiling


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
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context, device = ctypes.c_void_p(), ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def _call(self, function: str, *arguments: Any, error: type[Exception] = TargetError) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            raise error(f"{function} failed on cuda:{self.index}: {(text.value or b'?').decode()}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _adopt_thread(self) -> None:
        """Give a thread with no context this one, as CUDA's runtime would at its first call.

        Autograd's thread may never make such a call, and each launch there would first fail.
        """
        current = ctypes.c_void_p()
        self._call("cuCtxGetCurrent", ctypes.byref(current))
        if not current:
            self._call("cuCtxSetCurrent", self._context)

    def new_stream(self) -> int:
        """A private stream, unlike torch's pooled ones. It is kept, so its handle is unique."""
        stream = ctypes.c_void_p()
        with self._current():
            self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        assert stream.value is not None
        return stream.value

    def load(self, source: Source, artifact: bytes) -> Launcher:
        """Modules are never unloaded, since any CUDA graph may have recorded a launch."""
        general, *special = (self._launcher(source.facts, *x) for x in unpack(artifact))
        if not special:
            return general
        round_sizes = source.facts["round_sizes"]

        def launch(*arguments: Any) -> None:
            for at, factor in round_sizes:
                if arguments[at] % factor:
                    general(*arguments)
                    return
            special[0](*arguments)

        return launch

    def _function(self, entry: Mapping[str, Any], cubin: bytes) -> ctypes.c_void_p:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with self._current():
            self._call("cuModuleLoadData", ctypes.byref(module), cubin, error=BuildError)
            symbol = entry["symbol"].encode()
            self._call(
                "cuModuleGetFunction", ctypes.byref(function), module, symbol, error=BuildError
            )
            if entry["shared"] > _DEFAULT_SHARED_BYTES:
                attribute = _MAX_DYNAMIC_SHARED_BYTES, entry["shared"]
                self._call("cuFuncSetAttribute", function, *attribute, error=BuildError)
        return function

    def _launcher(
        self, facts: Mapping[str, Any], entry: Mapping[str, Any], cubin: bytes
    ) -> Launcher:
        """The driver's arguments are made once; a launch only overwrites the numbers in them."""
        function, count = self._function(entry, cubin), program_counter(facts)
        codes = "".join("d" if kind == "fp64" else "q" for kind in facts["types"])
        slots = (ctypes.c_int64 * (len(codes) + _HIDDEN_PARAMETERS))()
        first = ctypes.addressof(slots)
        pointers = (ctypes.c_void_p * len(slots))(*range(first, first + 8 * len(slots), 8))
        attribute = ctypes.create_string_buffer(
            _ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        )
        config = ctypes.create_string_buffer(_CONFIG.size)
        set_slots, threads = struct.Struct(codes).pack_into, facts["warps"] * WARP
        start, stream_of, index = (
            self._library.cuLaunchKernelEx,
            internals.stream_getter(),
            self.index,
        )
        alone, lock = torch.cuda.device_count() == 1, threading.Lock()
        configured, scratch_bytes = None, entry.get("scratch", 0)

        def launch(*arguments: Any) -> None:
            nonlocal configured
            programs, stream = wanted = count(*arguments), stream_of(index)
            if programs <= 0:
                return
            with lock:
                if configured != wanted:
                    geometry = programs, 1, 1, threads, 1, 1, entry["shared"]
                    attributes = ctypes.addressof(attribute), facts["overlaps"]
                    _CONFIG.pack_into(config, 0, *geometry, stream, *attributes)
                    configured = wanted
                set_slots(slots, 0, *arguments)
                if scratch_bytes:  # Once it is freed, only later work on this stream can reuse it.
                    scratch = torch.empty(programs * scratch_bytes, dtype=torch.uint8, device=index)
                    slots[len(codes)] = scratch.data_ptr()
                # A new thread has no context yet, and with several GPUs another may be current.
                here = alone or torch.cuda.current_device() == index
                if not here or start(config, function, pointers, None):
                    if here:
                        self._adopt_thread()
                    with self._current():
                        self._call("cuLaunchKernelEx", config, function, pointers, None)

        return launch
