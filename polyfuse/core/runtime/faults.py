"""Index faults: kernels note them in a record, and the host raises them."""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
import weakref
from collections.abc import Sequence

import torch

from polyfuse.core.passes.record_faults import FaultSite, record_length, site_slots
from polyfuse.core.target.interface import Target

ADVICE = "\n  Run again with POLYFUSE_CHECKED=1 to save a bundle that replays this kernel alone."
# The records that an asynchronous device may still be writing to.
_WATCHED: weakref.WeakSet[FaultRecord] = weakref.WeakSet()


class FaultRecord:
    """The memory that one program's checks write to."""

    def __init__(self, sites: Sequence[FaultSite], target: Target) -> None:
        self._sites, self._target = sites, target
        with torch.inference_mode(False):
            self.tensor = target.fault_record(record_length(len(sites)))
        visible = self.tensor.is_cpu
        self._flag = ctypes.c_int64.from_address(self.tensor.data_ptr()) if visible else None
        if target.capabilities().asynchronous:
            _WATCHED.add(self)

    def poll(self) -> None:
        """Raise the fault, if one is known by now. The record is then clean again."""
        if not (self.tensor[0].item() if self._flag is None else self._flag.value):
            return
        self._target.synchronize()
        words = self.tensor.tolist()
        self.tensor.zero_()
        for number, site in enumerate(self._sites):
            value, limit_plus_one = (words[slot] for slot in site_slots(number))
            if limit_plus_one:
                place = f"\n  in {site.origin}" if site.origin else ""
                raise IndexError(
                    f"index {value} is out of range for {site.subject} "
                    f"of size {limit_plus_one - 1}{place}{ADVICE}"
                )

    def settle(self) -> None:
        self._target.synchronize()
        self.poll()


class RecordForEachThread(threading.local):
    """So that a fault is raised in the thread that made it."""

    def __init__(self, sites: Sequence[FaultSite], target: Target) -> None:
        self.record = FaultRecord(sites, target)


def synchronize() -> None:
    """Wait for every device that runs checked kernels, and raise any fault that they found."""
    for record in list(_WATCHED):
        record.settle()


@atexit.register
def _print_unraised() -> None:
    for record in list(_WATCHED):
        try:
            record.settle()
        except IndexError as fault:
            print(f"polyfuse: a kernel met a bad index. IndexError: {fault}", file=sys.stderr)
