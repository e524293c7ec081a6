"""A folder that says which kernel is running, for whoever outlives the process."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polyfuse.core.runtime import bundle
from polyfuse.core.target.interface import Launcher, Target

HELD = "bundle"
# It waits on a pipe that closes however the process ends.
_WITNESS = 'read line; if [ -s "$1" ]; then cat "$1" >&2; else rm -r "${1%/*}"; fi'


class Flight:
    """The file `note` is empty except during a launch. A bundle may lie beside it, in `held`."""

    def __init__(self, note: Path) -> None:
        self.note, self.held = note, note.with_name(HELD)
        self._file = os.open(note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._lock = threading.RLock()  # One kernel at a time, so that the blame is plain.

    def noting(self, launch: Launcher, target: Target, text: str) -> Launcher:
        """A launcher that waits for the device, with `text` in the note meanwhile."""

        def noted(*arguments: Any) -> object:
            with self._lock:
                os.pwrite(self._file, text.encode(errors="replace"), 0)
                try:
                    result = launch(*arguments)
                    target.synchronize()
                    return result
                finally:
                    os.ftruncate(self._file, 0)

        return noted

    @contextlib.contextmanager
    def holding(self, kept: bundle.Bundle) -> Iterator[None]:
        with self._lock:
            kept.save(self.held)
            try:
                yield
            finally:
                bundle.remove(self.held)


def witnessed() -> Flight:
    """This process's own flight. If it dies, the note is printed; else nothing is left."""
    return _witnessed(os.getpid())


@functools.cache
def _witnessed(process: int) -> Flight:
    flight = Flight(Path(tempfile.mkdtemp(prefix=f"polyfuse-{process}-"), "running.txt"))
    command = ["/bin/sh", "-c", _WITNESS, "sh", os.fspath(flight.note)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    witness = subprocess.Popen(command, **pipes, process_group=0)
    atexit.register(lambda: os.getpid() == process and witness.communicate(b"\n"))
    return flight
