"""A private copy of a file's bytes, which nothing that is done to the file afterwards can reach."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

from polyfuse.core.runtime.threads import processors, submitted

CHUNK_BYTES = 1 << 20  # One is still in the cache when its checksum is taken.
_TASK_BYTES = 8 * CHUNK_BYTES  # so that threads seldom wait for the same huge page
_MOST_THREADS = 16


class Contents:
    """The `length` bytes from `start` on, with the CRC-32 of each chunk."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length = descriptor, start, length
        self._memory = mmap.mmap(-1, max(length, 1), flags=mmap.MAP_PRIVATE)
        # With small pages, the faults would take longer than the reading.
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        with ThreadPoolExecutor(min(processors(), _MOST_THREADS), "polyfuse-read") as pool:
            tasks = [submitted(pool, self._read, at) for at in range(0, length, _TASK_BYTES)]
        self.checksums = [checksum for task in tasks for checksum in task.result()]

    def _read(self, first: int) -> list[int]:
        checksums = []
        for at in range(first, min(first + _TASK_BYTES, self._length), CHUNK_BYTES):
            chunk, done = memoryview(self._memory)[at : min(at + CHUNK_BYTES, self._length)], 0
            while done < len(chunk):
                count = os.preadv(self._descriptor, [chunk[done:]], self._start + at + done)
                if not count:
                    raise EOFError("it was cut short while it was being read")
                done += count
            checksums.append(zlib.crc32(chunk))
        return checksums

    def part(self, start: int, end: int) -> memoryview:
        """Its pages are freed when it is, as when a weight has moved. Parts must not overlap."""
        view = memoryview(self._memory)[start:end]
        first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if first < last:
            weakref.finalize(view, _free, self._memory, first, last - first).atexit = False
        return view


def _free(memory: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # Locked pages stay.
        memory.madvise(mmap.MADV_DONTNEED, start, length)
