"""A private copy of a file's bytes, which later changes to the file cannot affect."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

from polyfuse.core.build.threads import processors, submitted

CHUNK_BYTES = 8 << 20  # Large, because each costs two waits for the GIL.
_MOST_THREADS = 16


class Contents:
    """The `length` bytes from `start` on, with the CRC-32 of each chunk."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start = descriptor, start
        self._memory = mmap.mmap(-1, max(length, 1), flags=mmap.MAP_PRIVATE)
        # With small pages, the faults would take longer than the reading.
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        with ThreadPoolExecutor(min(processors(), _MOST_THREADS), "polyfuse-read") as pool:
            tasks = [submitted(pool, self._read, at) for at in range(0, length, CHUNK_BYTES)]
        self.checksums = [task.result() for task in tasks]

    def _read(self, at: int) -> int:
        chunk, done = memoryview(self._memory)[at : at + CHUNK_BYTES], 0
        while done < len(chunk):
            if not (count := os.preadv(self._descriptor, [chunk[done:]], self._start + at + done)):
                raise EOFError("it was cut short while it was being read")
            done += count
        return zlib.crc32(chunk)

    def part(self, start: int, end: int) -> memoryview:
        """A slice, whose pages are freed with it, as when a weight moves. None may overlap."""
        view = memoryview(self._memory)[start:end]
        first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if first < last:
            weakref.finalize(view, _free, self._memory, first, last - first).atexit = False
        return view


def _free(memory: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # Locked pages stay.
        memory.madvise(mmap.MADV_DONTNEED, start, length)
