"""The process that runs the cases, so that a crash or a hang fails only its own case."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from polyfuse.core.build.children import Child
from polyfuse.core.errors import PolyfuseError
from polyfuse_conformance.records import Outcome, Settings, Speed, Status

# Dynamo, drivers and loaded kernels keep memory that only a new process gives back.
_CASES_FOR_ONE_PROCESS = 800
_MOST_GROWTH = 1 << 30
_STARTING_SECONDS = 600.0
_OUTPUT_KEPT = 3000
_PROGRESS = ...  # sent in place of an answer, and itself after pickling
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _Died(PolyfuseError):
    pass


class Worker:
    """The parent's handle on the worker process, which it starts again whenever needed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: tuple[Child, Connection] | None = None
        self._built: set[str] = set()
        self._built_alone: set[str] = set()
        self._served = 0
        self._first_memory = 0

    def describe(self) -> tuple[dict[str, str], dict[str, bool]]:
        """The environment, and for each case whether it is quick."""
        environment, quick = self._ask(_STARTING_SECONDS, "describe")
        return environment, quick

    def run(self, name: str, upcoming: Sequence[str] = ()) -> Outcome:
        self._served += 1
        if name not in self._built and name not in self._built_alone:
            if self._needs_restart():
                self.close()
            batch = [name, *upcoming]
            try:
                self._ask(self._settings.timeout * 4, "build", batch)
                self._built.update(batch)
            except _Died:
                self._built_alone.update(batch)
        try:
            outcome: Outcome = self._ask(self._settings.timeout, "run", name)
        except _Died as death:
            return Outcome(Status.FAILED, str(death))
        return outcome

    def speeds(self) -> dict[str, Speed]:
        """That of each family of kernels, from a fresh process."""
        self.close()
        found = {}
        for family in self._ask(_STARTING_SECONDS, "families"):
            try:
                found[family] = self._ask(self._settings.timeout, "time", family)
            except _Died as death:
                found[family] = Speed(problem=str(death))
            if found[family].problem:
                self._close_if_broken()
        return found

    def close(self) -> None:
        if self._running is not None:
            for part in self._running:
                part.close()
        self._running = None
        self._built.clear()
        self._served = 0

    def _needs_restart(self) -> bool:
        """Whether the process has grown, or run many cases: device memory shows as no growth."""
        if self._running is None:
            return False
        growth = self._running[0].memory() - self._first_memory
        return growth > _MOST_GROWTH or self._served > _CASES_FOR_ONE_PROCESS

    def _start(self) -> tuple[Child, Connection]:
        ours, theirs = multiprocessing.Pipe()
        path = os.pathsep.join(os.path.abspath(entry) for entry in [*sys.path, "."])
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        with theirs:
            child = Child(
                command, Path.cwd(), {**os.environ, "PYTHONPATH": path}, [theirs.fileno()]
            )
        self._running = child, ours
        if problem := self._ask(_STARTING_SECONDS, self._settings):
            self.close()
            raise PolyfuseError(problem)
        self._first_memory = child.memory()
        return child, ours

    def _ask(self, seconds: float, *request: Any) -> Any:
        child, connection = self._running or self._start()
        try:
            connection.send(request)
            while connection.poll(min(seconds, 1e6)):
                answer = connection.recv()
                child.take_output()
                if answer is _PROGRESS:
                    continue
                if isinstance(answer, Outcome) and answer.status is Status.FAILED:
                    self._close_if_broken()
                return answer
            cause = f"it did not finish in {seconds:g} s"
        except (EOFError, ConnectionError):
            code = child.process.wait()
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            cause = f"the process died ({ending})"
        printed = child.take_output()[:_OUTPUT_KEPT]
        self.close()
        raise _Died(f"{cause}\n\n{printed}".strip())

    def _close_if_broken(self) -> None:
        """A failure may have ended the device's context, which must not fail the next case."""
        try:
            if not self._ask(self._settings.timeout, "is usable"):
                self.close()
        except _Died:
            pass


def _serve(connection: Connection) -> None:
    from polyfuse_conformance import bench, catalogue

    (settings,) = connection.recv()
    with bench.opened(settings) as tested:
        cases = {case.name: case for case in catalogue.cases(settings)}
        gc.freeze()  # Otherwise each collection walks all of torch and its operator database.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        tested.report_progress = lambda: connection.send(_PROGRESS)
        connection.send("")
        meter = None
        while True:
            answer: Any = None
            match connection.recv():
                case ("describe",):
                    answer = tested.environment(), {name: c.quick for name, c in cases.items()}
                case ("build", names):
                    catalogue.build_ahead([cases[name] for name in names], tested)
                case ("run", name):
                    answer = catalogue.run(cases[name], tested)
                case ("families",):
                    answer = list(_speed().FAMILIES)
                case ("time", family):
                    meter = meter or _speed().Meter(tested)
                    answer = meter.measure(family)
                case ("is usable",):
                    answer = tested.is_usable()
            connection.send(answer)


def _speed() -> Any:
    """Imported only when wanted, because Dynamo takes seconds to import."""
    from polyfuse_conformance import speed

    return speed


def _main() -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    connection = Connection(int(sys.argv[1]))
    try:
        _serve(connection)
    except (PolyfuseError, ValueError) as error:
        connection.send(str(error))


if __name__ == "__main__":
    _main()
