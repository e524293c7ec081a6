"""Child processes that cannot outlive this one."""

from __future__ import annotations

import atexit
import contextlib
import mmap
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

# The first process of each group waits on a pipe that only we can write to. However we end, the
# pipe closes, and it kills the group: the compiler, and all that the compiler has started.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")

_living: set[Child] = set()


class Child:
    """A program in a process group of its own, with what it prints kept in a file."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, bufsize=0, process_group=0)
        self._processes = [self._guard]
        _living.add(self)
        try:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                process_group=self._guard.pid,
            )
        except BaseException:
            self.close()
            raise
        self._processes.append(self.process)
        # When memory runs out, Linux should kill the compiler and not the user's program.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("1000")

    def take_output(self) -> str:
        """What it has printed since the last time."""
        self._log.seek(0)
        printed = self._log.read()
        self._log.truncate(0)
        return printed.decode(errors="replace")

    def memory(self) -> int:
        """The child's resident bytes, without shared libraries. 0 where Linux cannot say."""
        try:
            _, resident, shared, *_ = Path(f"/proc/{self.process.pid}/statm").read_text().split()
        except OSError:
            return 0
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def kill(self) -> None:
        """End the whole group. Any thread may call this, any number of times."""
        with self._lock:
            # Until the guard process has been reaped, the group's id cannot be reused.
            if self._guard.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.wait()

    def close(self) -> None:
        self.kill()
        for process in self._processes:
            process.wait()
        self._release()

    def disown(self) -> None:
        """In a forked copy of this process: leave the child to the original."""
        for process in self._processes:
            process.returncode = 0
        self._lock = threading.Lock()
        self._release()

    def _release(self) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        self._log.close()
        _living.discard(self)


def _close_all() -> None:
    for child in list(_living):
        child.close()


def _disown_all() -> None:
    for child in list(_living):
        child.disown()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
