"""Running vendors' compilers where a crash or a hang does no harm."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from polyfuse.core.build.children import Child
from polyfuse.core.errors import BuildError

_LONGEST_OUTPUT = 8000
IDLE_SECONDS = 120  # An idle worker then ends, which frees its compiler's memory.
# A compiler may keep what it builds: some keep over 2 MB of each module.
MOST_GROWTH = 512 << 20
# A driver such as g++ outlives the compiler proper, and reports its death with an ordinary status.
_DEATH = re.compile(
    "internal compiler error|signal terminated program|frontend command failed"
    "|out of memory|memory exhausted|MemoryError|bad_alloc"
)


class CompilerDied(BuildError):
    """A crash, a kill or a hang. Unlike a refusal, it may not happen another time."""


class CompilerHung(CompilerDied):
    """The compiler ran out of time."""


class Workshop:
    """The `Workshop` that a target's `build` is given. `timeout` holds for each child's task."""

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, 1e6)  # the system's waits overflow on longer ones
        self._folder: Path | None = None
        self._busy: set[Child] = set()
        self._aborted = False

    def __enter__(self) -> Workshop:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    @property
    def folder(self) -> Path:
        if self._folder is None:
            # A `TemporaryDirectory` would be removed when a forked copy of this process exits.
            self._folder = Path(tempfile.mkdtemp(prefix="polyfuse-build-"))
        return self._folder

    def run(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
        program = os.fspath(command[0])
        # With TMPDIR here, a compiler that is killed leaves no files behind.
        variables = {**os.environ, "TMPDIR": str(self.folder), **(environment or {})}
        try:
            child = Child(command, self.folder, variables)
        except OSError as error:
            raise BuildError(f"cannot run {program}: {error}") from None
        with contextlib.closing(child), self._watching(child, program):
            if child.process.wait() != 0:
                raise _failure(program, child)
            return child.take_output()

    def call(self, function: str, *arguments: Any) -> Any:
        pickled = pickle.dumps(arguments)
        worker = _Worker.take()
        try:
            with self._watching(worker.child, function):
                succeeded, result = worker.ask(function, pickled, self.folder)
        except BaseException:
            worker.close()
            raise
        printed = worker.child.take_output()
        worker.give_back()
        if not succeeded:
            raise _reported(f"{function} failed", printed + result)
        return result

    def abort(self) -> None:
        """From another thread: end what is running, and refuse to run more."""
        self._aborted = True
        for child in list(self._busy):
            child.kill()

    @contextlib.contextmanager
    def _watching(self, child: Child, what: str) -> Iterator[None]:
        """Kill the child when its time is up, and tell that apart from its own failures."""
        late = threading.Event()

        def expire() -> None:
            late.set()
            child.kill()

        timer = threading.Timer(self._timeout, expire)
        timer.daemon = True
        self._busy.add(child)
        try:
            timer.start()
            if self._aborted:
                child.kill()
            yield
        except BuildError:
            if self._aborted:
                raise InterruptedError("the build was abandoned") from None
            if late.is_set():
                message = f"{what} did not finish in {self._timeout:g} s (see build_timeout)"
                raise CompilerHung(message) from None
            raise
        finally:
            timer.cancel()
            self._busy.discard(child)


class _Worker:
    """A Python process that is kept between builds, because importing a compiler is slow."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._variables = dict(os.environ)
        self._last_answer = time.monotonic()
        self._first_memory = 0
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        command += [str(theirs.fileno()), str(IDLE_SECONDS)]
        variables = {**self._variables, "PYTHONPATH": os.pathsep.join(_import_path())}
        with theirs:
            self.child = Child(command, Path("/"), variables, [theirs.fileno()])

    @staticmethod
    def take() -> _Worker:
        while True:
            try:
                worker = _idle_workers.pop()
            except IndexError:
                return _Worker()
            may_end_soon = time.monotonic() - worker._last_answer > IDLE_SECONDS / 2
            if worker.child.process.poll() is None and not may_end_soon:
                return worker
            worker.close()

    def give_back(self) -> None:
        memory = self.child.memory()
        self._first_memory = self._first_memory or memory
        if memory - self._first_memory > MOST_GROWTH:
            self.close()
        else:
            _idle_workers.append(self)

    def ask(self, function: str, arguments: bytes, folder: Path) -> tuple[bool, Any]:
        before, now = self._variables, dict(os.environ)
        self._variables = now
        changes = {name: now.get(name) for name, _ in before.items() ^ now.items()}
        try:
            self._connection.send((function, arguments, str(folder), _import_path(), changes))
            answer: tuple[bool, Any] = self._connection.recv()
        except (EOFError, ConnectionError):
            self.child.process.wait()
            raise _failure(function, self.child) from None
        self._last_answer = time.monotonic()
        return answer

    def close(self) -> None:
        self.child.close()
        self._connection.close()


_idle_workers: list[_Worker] = []
os.register_at_fork(after_in_child=_idle_workers.clear)


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _failure(what: str, child: Child) -> BuildError:
    status, printed = child.process.returncode, child.take_output()
    if status < 0:
        cause = signal.strsignal(-status) or f"signal {-status}"
        return CompilerDied(_with_output(f"{what} crashed ({cause})", printed))
    return _reported(f"{what} failed with exit status {status}", printed)


def _reported(summary: str, printed: str) -> BuildError:
    return (CompilerDied if _DEATH.search(printed) else BuildError)(_with_output(summary, printed))


def _with_output(summary: str, printed: str) -> str:
    printed = printed.strip()
    if len(printed) > _LONGEST_OUTPUT:
        half = _LONGEST_OUTPUT // 2
        printed = f"{printed[:half]}\n[...]\n{printed[-half:]}"
    return f"{summary}:\n{printed}" if printed else summary
