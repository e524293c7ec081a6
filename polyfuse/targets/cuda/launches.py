"""Launching a run of kernels on the current stream, with no Python between one and the next."""

from __future__ import annotations

import ctypes
import itertools
import operator
import struct
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from polyfuse.sdk import Launcher, Source, TargetError
from polyfuse.targets.cuda import internals
from polyfuse.targets.cuda.driver import Driver, unpack
from polyfuse.targets.cuda.geometry import WARP, program_counter

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID
_CONFIG = struct.Struct("7I P P I 0P")  # CUlaunchConfig: grid, block, shared, stream, attributes
_ATTRIBUTE = struct.Struct("I 4x i 60x")  # CUlaunchAttribute: an id and a union
_SLOT = 8  # bytes, for each parameter


class LoadedKernel:
    """A kernel's builds: one for any sizes, and perhaps one for round sizes. Call it to launch."""

    def __init__(self, driver: Driver, source: Source, artifact: bytes) -> None:
        self.driver, self.facts = driver, source.facts
        self.count = program_counter(source.facts)
        self._builds = [(entry, driver.function(entry, code)) for entry, code in unpack(artifact)]

    def build_for(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], ctypes.c_void_p]:
        is_round = not any(arguments[at] % factor for at, factor in self.facts["round_sizes"])
        return self._builds[-1 if is_round else 0]

    @cached_property
    def _alone(self) -> Launcher:
        return launcher([self])

    def __call__(self, *arguments: Any) -> None:
        self._alone(*arguments)


class _Run:
    """The driver's arguments for each launch. A call only overwrites the numbers in `slots`.

    Triton gives every kernel two more parameters: scratch for its programs' descriptors, which
    the launches share, and a null pointer.
    """

    def __init__(self, kernels: Sequence[LoadedKernel]) -> None:
        self.types = [kind for kernel in kernels for kind in kernel.facts["types"]]
        self.slots = (ctypes.c_int64 * (len(self.types) + 2))()
        self._attribute = ctypes.create_string_buffer(
            _ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        )
        ends = itertools.accumulate((len(kernel.facts["types"]) for kernel in kernels), initial=0)
        self._kernels = [
            (kernel, slice(*span), ctypes.create_string_buffer(_CONFIG.size), self._pointers(*span))
            for kernel, span in zip(kernels, itertools.pairwise(ends), strict=True)
        ]

    def _pointers(self, first: int, limit: int) -> Any:
        places = [*range(first, limit), len(self.types), len(self.types) + 1]
        start = ctypes.addressof(self.slots)
        return (ctypes.c_void_p * len(places))(*(start + _SLOT * at for at in places))

    def configure(self, stream: int, arguments: Sequence[Any]) -> tuple[list[Any], int]:
        """The arguments of `cuLaunchKernelEx` for each launch with programs, and their scratch."""
        launches, scratch = [], 0
        for kernel, span, config, pointers in self._kernels:
            if (programs := kernel.count(*arguments[span])) > 0:
                entry, function = kernel.build_for(arguments[span])
                geometry = programs, 1, 1, kernel.facts["warps"] * WARP, 1, 1, entry["shared"]
                attributes = ctypes.addressof(self._attribute), kernel.facts["overlaps"]
                _CONFIG.pack_into(config, 0, *geometry, stream, *attributes)
                launches.append((config, function, pointers, None))
                scratch = max(scratch, programs * entry.get("scratch", 0))
        return launches, scratch


def launcher(kernels: Sequence[LoadedKernel]) -> Launcher:
    """A function of all of the kernels' arguments in a row."""
    run, driver, lock = _Run(kernels), kernels[0].driver, threading.Lock()
    slots, index, stream_of = run.slots, driver.index, internals.stream_getter()
    set_slots = struct.Struct("".join("d" if x == "fp64" else "q" for x in run.types)).pack_into
    sizes = [at for at, kind in enumerate(run.types) if kind in ("i32", "i64")]
    sizes_of = operator.itemgetter(*sizes) if sizes else len
    start, get_context = driver.library.cuLaunchKernelEx, driver.library.cuCtxGetCurrent
    context = ctypes.pointer(current := ctypes.c_void_p())
    configured, launches, scratch_bytes = None, list[Any](), 0

    def launch(*arguments: Any) -> None:
        nonlocal configured, launches, scratch_bytes
        wanted = stream_of(index), sizes_of(arguments)
        with lock:
            if configured != wanted:
                configured = None  # An interrupt may leave it half done.
                launches, scratch_bytes = run.configure(wanted[0], arguments)
                configured = wanted
            set_slots(slots, 0, *arguments)
            if scratch_bytes:  # Once it is freed, only later work on this stream can reuse it.
                scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=index)
                slots[-2] = scratch.data_ptr()
            # These iterators loop in C, and stop at the first failure.
            failures = filter(None, itertools.starmap(start, launches))
            get_context(context)
            if current.value == driver.context.value:
                status = next(failures, 0)
            else:
                if not current.value and torch.cuda.current_device() == index:
                    driver.adopt_thread()
                with driver.current():
                    status = next(failures, 0)
        if status:
            raise TargetError(driver.failure("cuLaunchKernelEx", status))

    return launch
