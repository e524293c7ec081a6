"""The crash recorder: a file that names the running kernel, to be read if the process dies."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polyfuse.core.bundles import bundle
from polyfuse.core.target.interface import Launcher, Target

HELD = "bundle"
# The watching shell waits on a pipe that closes however the process ends.
_WITNESS = f"""
read line
[ -s "$1" ] || exec rm -r "$2"
printf 'polyfuse: the process died in %s\\n' "$(cat "$1")"
if [ -e "$2/{HELD}/{bundle.MANIFEST}" ]
then printf '  Its bundle may hold your data. To run it alone: polyfuse replay %s\\n' "$2/{HELD}"
else echo '  For a bundle of it, run the program under: polyfuse verify --calls N'
fi
"""

_OF_PROCESS: dict[int, CrashRecorder] = {}


class CrashRecorder:
    """The file `note` is empty except during a launch. A bundle may lie beside it, in `held`."""

    def __init__(self, note: Path) -> None:
        self.note, self.held = note, note.with_name(HELD)
        self._file = os.open(note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._lock = threading.RLock()  # One kernel at a time, so that a crash names the right one.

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


def current(note: Path | None = None) -> CrashRecorder:
    """This process's recorder. The first caller gives a `note` if a parent process watches one.

    Otherwise a small shell watches: it prints the note if we die, and else leaves nothing.
    """
    process = os.getpid()
    if process not in _OF_PROCESS:
        _OF_PROCESS.setdefault(process, CrashRecorder(note or _watched_note(process)))
    return _OF_PROCESS[process]


def _watched_note(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix=f"polyfuse-{process}-")
    note = Path(folder, "running.txt")
    command = ["/bin/sh", "-c", f"exec >&2 {_WITNESS}", "sh", os.fspath(note), folder]
    witness = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
    atexit.register(lambda: os.getpid() == process and witness.communicate(b"\n"))
    return note
