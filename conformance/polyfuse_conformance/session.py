"""One run of the suite: choose the cases, hand them to pytest, and write the report."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from polyfuse.core.errors import PolyfuseError
from polyfuse_conformance import waivers
from polyfuse_conformance.plugin import PLAN_FILE, STARTED_WORKER
from polyfuse_conformance.records import Settings
from polyfuse_conformance.report import Journal, Report, Result
from polyfuse_conformance.worker import Worker


def conform(settings: Settings, pytest_arguments: Sequence[str] = ()) -> int:
    """The exit status: 0 if every chosen case ran and passed, 1 if one failed, 2 if cut short."""
    waived = waivers.load(settings.waivers)
    with contextlib.closing(Worker(settings)) as worker:
        environment, quick = worker.describe()
        _check_patterns(settings, waived, list(quick))
        report = Report(environment, waivers={waiver.case: waiver.reason for waiver in waived})
        journal = (
            Journal(Path(settings.report), report, settings.resume) if settings.report else None
        )
        names = [name for name in _chosen(settings, quick) if name not in report.results]
        if not names and not report.results:
            raise PolyfuseError("no case is selected")
        recorder = _Recorder(report, journal, worker)
        code = _run_pytest(settings, names, recorder, pytest_arguments) if names else 0
        if settings.speed and code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            report.speeds = worker.speeds()
    print(*report.summary(), sep="\n")
    if settings.report:
        report.save(Path(settings.report))
        print(f"report: {Path(settings.report, 'report.html')}")
    is_untimed = any(speed.problem for speed in report.speeds.values())
    return 1 if report.failed or is_untimed else 2 if code else 0


def _chosen(settings: Settings, quick: Mapping[str, bool]) -> list[str]:
    names = [name for name in quick if settings.wants(name) and (quick[name] or not settings.quick)]
    number, count = settings.shard
    return names[number - 1 :: count]


def _check_patterns(settings: Settings, waived: list[waivers.Waiver], names: list[str]) -> None:
    patterns = dict.fromkeys(settings.cases, "--case")
    for waiver in waived:
        # A random case exists for any seed, whether or not this run goes as far.
        if settings.wants_level(waiver.case.split("/")[0]) and "/random/" not in waiver.case:
            patterns[waiver.case] = "the waiver of"
    for pattern, source in patterns.items():
        if not any(fnmatchcase(name, pattern) for name in names):
            below = f"{pattern.rstrip('/')}/*"
            is_folder = any(fnmatchcase(name, below) for name in names)
            nearest = [below] if is_folder else difflib.get_close_matches(pattern, names, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "try a pattern such as 'ir/*'"
            raise PolyfuseError(f"{source} {pattern!r} matches no case; {hint}")


class _Recorder:
    """The pytest plugin that gathers results, from this process or from xdist's."""

    def __init__(self, report: Report, journal: Journal | None, worker: Worker) -> None:
        self._report, self._journal, self._worker = report, journal, worker

    def pytest_configure(self, config: pytest.Config) -> None:
        if config.getoption("numprocesses"):
            self._worker.close()
        config.stash[STARTED_WORKER] = self._worker

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Report a case that neither passed nor failed under the suite's own status name."""
        if report.when != "call" or not report.skipped:
            return None
        status = _recorded(report)[0][1].status
        return status, "s", status.upper()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, result in _recorded(report) if report.when == "call" else ():
            self._report.results[name] = result
            if self._journal is not None:
                self._journal.add(name, result)


def _recorded(report: pytest.TestReport) -> list[tuple[str, Result]]:
    pairs = (json.loads(str(fields)) for _, fields in report.user_properties)
    return [(name, Result.of(content)) for name, content in pairs]


def _run_pytest(
    settings: Settings, names: list[str], recorder: _Recorder, arguments: Sequence[str]
) -> int:
    with tempfile.TemporaryDirectory(prefix="polyfuse-conform-") as folder, _own_plugins_only():
        plan = Path(folder, PLAN_FILE)
        plan.write_text(json.dumps({"settings": asdict(settings), "names": names}))
        command = [str(plan), "-c", os.devnull, "--rootdir", folder, "--confcutdir", folder, "-q"]
        command += ["-p", "polyfuse_conformance.plugin", "-p", "xdist.plugin", "--assert=plain"]
        command += ["-p", "no:cacheprovider", "-rN", "-o", "console_output_style=count"]
        return int(pytest.main([*command, *arguments], plugins=[recorder]))


@contextlib.contextmanager
def _own_plugins_only() -> Iterator[None]:
    """Disable other pytest plugins, which might reorder, retry or skip the cases."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.delenv("PYTEST_PLUGINS", raising=False)
        yield
