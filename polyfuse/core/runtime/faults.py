"""Failed checks: kernels note them in a record, and the host raises them."""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
import weakref
from collections.abc import Sequence

import torch

from polyfuse.core.ir.faults import FaultSite, record_length, site_slots
from polyfuse.core.target.interface import Target

ADVICE = "\n  Run again with POLYFUSE_CHECKED=1 to save a bundle that replays this kernel alone."
# The records that an asynchronous device may still be writing to.
_WATCHED: weakref.WeakSet[FaultRecord] = weakref.WeakSet()

# Eager raises RuntimeError at a bad index in these operators, so programs may catch that.
_RUNTIME_ERROR_IN_EAGER = (
    *("aten.gather", "aten.scatter", "aten.index_add", "aten.index_reduce", "aten.index_select"),
    *("aten.index_copy", "aten.max_unpool", "aten.masked_scatter", "aten.embedding", "aten.search"),
    *("aten.repeat_interleave", "aten._embedding_bag"),
)


class KernelIndexError(IndexError, RuntimeError):
    """A bad index, where eager PyTorch raises RuntimeError."""


def is_failed_check(error: BaseException) -> bool:
    return isinstance(error, IndexError) or str(error).endswith(ADVICE)


def _error(site: FaultSite, value: int, limit: int) -> Exception:
    ending = f"\n  in {site.origin}{ADVICE}" if site.origin else ADVICE
    if not site.is_index:
        return RuntimeError(site.subject + ending)
    is_both = site.origin and site.origin.operator.startswith(_RUNTIME_ERROR_IN_EAGER)
    kind = KernelIndexError if is_both else IndexError
    return kind(f"index {value} is out of range for {site.subject} of size {limit}{ending}")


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
                raise _error(site, value, limit_plus_one - 1)

    def settle(self) -> None:
        self._target.synchronize()
        self.poll()


class RecordForEachThread(threading.local):
    """A fault record for each thread, so that a fault is raised in the thread that made it."""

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
        except (IndexError, RuntimeError) as fault:
            kind = type(fault).__name__
            print(f"polyfuse: a kernel's check failed. {kind}: {fault}", file=sys.stderr)
