"""Submitting a built kernel to a SYCL queue: torch's current stream, or the CPU runtime's."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

from polyfuse.sdk import Launcher, TargetError
from polyfuse.targets.xpu import formulas, sycl

_MOST_ITEMS = 2**31 - 1
# Members of dpctl's DPCTLKernelArgType.
_POINTER = 10
_SCALARS = {"i64": (6, ctypes.c_int64), "f32": (8, ctypes.c_float), "f64": (9, ctypes.c_double)}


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
    sizes = slice(buffers, buffers + facts["sizes"])

    @functools.lru_cache(maxsize=64)
    def grid(*values: int) -> bytes | None:
        items = formulas.evaluate(facts["groups"], values) * facts["group_size"]
        if items > _MOST_ITEMS:
            raise TargetError(
                f"{facts['entry']} needs {items} work-items, and dpctl launches at most "
                f"{_MOST_ITEMS}; pass smaller tensors"
            )
        return struct.pack("3N", items, 1, 1) if items > 0 else None

    def launch(*arguments: Any) -> None:
        if (items := grid(*arguments[sizes])) is None:
            return
        if scalars:  # Pointers are passed as they are, and numbers by address.
            pairs = zip(scalars, arguments[buffers:], strict=True)
            numbers: list[Any] = [c_type(number) for (_, c_type), number in pairs]
            arguments = (*arguments[:buffers], *map(ctypes.addressof, numbers))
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
