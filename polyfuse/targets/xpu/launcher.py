"""Submitting a built kernel to a SYCL queue: torch's current stream, or the CPU runtime's."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

from polyfuse.sdk import Launcher, TargetError
from polyfuse.targets.xpu import formulas, sycl

# Members of dpctl's DPCTLKernelArgType, and how `struct` packs each into a slot of 8 bytes.
_POINTER = 10
_SCALARS = {"i64": (6, "q"), "f32": (8, "f4x"), "f64": (9, "d")}


def make_launcher(
    kernel: Any, facts: Mapping[str, Any], current_queue: Callable[[], int], wait: bool
) -> Launcher:
    """A function of addresses, sizes and numbers. `current_queue` gives a `sycl::queue *`."""
    library = sycl.interface()
    submit, release = library.DPCTLQueue_SubmitNDRange, library.DPCTLEvent_Delete
    buffers, scalars = facts["buffers"], [_SCALARS[name] for name in facts["scalars"]]
    count = buffers + len(scalars)
    kinds = (ctypes.c_int * count)(*[_POINTER] * buffers, *(kind for kind, _ in scalars))
    group_size = (ctypes.c_size_t * 3)(facts["group_size"], 1, 1)
    pack_slots = struct.Struct(f"{count}Q").pack
    pack_scalars = struct.Struct("".join(code for _, code in scalars)).pack
    storage_type = ctypes.c_char * (8 * len(scalars))

    @functools.lru_cache(maxsize=64)
    def grid(*numbers: int) -> bytes | None:
        items = formulas.evaluate(facts["groups"], numbers) * facts["group_size"]
        return struct.pack("3N", items, 1, 1) if items > 0 else None

    def launch(*arguments: Any) -> None:
        numbers = arguments[buffers:]
        if (items := grid(*numbers)) is None:
            return
        if numbers:  # Pointers are passed as they are, and numbers by address.
            storage = storage_type.from_buffer_copy(pack_scalars(*numbers))
            start = ctypes.addressof(storage)
            arguments = (*arguments[:buffers], *range(start, start + len(storage), 8))
        queue, slots = current_queue(), pack_slots(*arguments)
        event = submit(
            kernel.addressof_ref(), queue, slots, kinds, count, items, group_size, 1, None, 0
        )
        if not event:
            raise TargetError(
                f"SYCL refused to launch {facts['entry']}; "
                "run again with DPCTL_VERBOSITY=error to see its reason"
            )
        if wait:
            library.DPCTLQueue_Wait(queue)
        release(event)

    return launch
