"""The cases as pytest items. The plan is passed in a file, so that xdist's workers get it too."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from polyfuse_conformance import waivers
from polyfuse_conformance.records import PASSES, Outcome, Settings, Status, must_pass
from polyfuse_conformance.report import Result
from polyfuse_conformance.worker import Worker

BATCH = 32
PLAN_FILE = "cases"
RESULT_PROPERTY = "conformance"
# A worker that has already been started, if the items run in the process that made the plan.
STARTED_WORKER = pytest.StashKey[Worker]()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return Plan.from_parent(parent, path=file_path) if file_path.name == PLAN_FILE else None


def _batches(names: list[str]) -> Iterator[list[str]]:
    """Cases to build together. A fixed program resets Dynamo, so no random one joins its batch."""
    for _, alike in itertools.groupby(names, lambda x: (x.split("/")[0], "/random/" in x)):
        while batch := list(itertools.islice(alike, BATCH)):
            yield batch


class Plan(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        plan = json.loads(self.path.read_text())
        self.settings = Settings(**plan["settings"])
        self.waivers, self.required = waivers.load(self.settings.waivers), must_pass()
        self.worker = self.config.stash.get(STARTED_WORKER, None) or Worker(self.settings)
        self.config.add_cleanup(self.worker.close)
        self._selected: set[str] = set()
        for number, batch in enumerate(_batches(plan["names"])):
            for position, name in enumerate(batch):
                item = CaseItem.from_parent(self, name=name)
                item.upcoming = batch[position + 1 :]
                # A batch is built by one process, which must then be the one to run it.
                item.add_marker(pytest.mark.xdist_group(str(number)))
                yield item

    def result(self, name: str, following: list[str]) -> Result:
        start = time.monotonic()
        self._selected = self._selected or {item.name for item in self.session.items}
        upcoming = [other for other in following if other in self._selected]
        outcome = self.worker.run(name, upcoming)
        if name in self.required and outcome.status is Status.FALLBACK:
            outcome = Outcome(Status.FAILED, f"a must-pass case fell back: {outcome.detail}")
        outcome = waivers.apply(self.waivers, name, outcome)
        rerun = "" if outcome.status in PASSES else self.settings.rerun(name)
        return Result(outcome.status, outcome.detail, round(time.monotonic() - start, 3), rerun)


class CaseItem(pytest.Item):
    upcoming: list[str]

    def runtest(self) -> None:
        assert isinstance(self.parent, Plan)
        result = self.parent.result(self.name, self.upcoming)
        fields = json.dumps([self.name, asdict(result)])
        self.user_properties.append((RESULT_PROPERTY, fields))
        if result.status is Status.FAILED:
            pytest.fail(f"{result.detail}\n\nTo run it again:\n  {result.rerun}", pytrace=False)
        if result.status is Status.WAIVED:
            pytest.xfail(result.detail)
        if result.status not in PASSES:
            pytest.skip(f"{result.status}: {result.detail}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name
