"""The results of a run: kept as JSON, shown as HTML and JUnit XML, merged and compared."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jinja2

from polyfuse.core.errors import PolyfuseError
from polyfuse_conformance.records import LEVELS, PASSES, SUITE_VERSION, Speed, Status, must_pass

FORMAT_VERSION = 1
_WORST_FIRST = (Status.FAILED, Status.WAIVED, Status.FALLBACK, Status.SKIPPED, Status.UNSUPPORTED)
_NOT_IN_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd]")


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str = ""
    seconds: float = 0.0
    rerun: str = ""

    @staticmethod
    def of(fields: Any) -> Result:
        texts = str(fields["detail"]), str(fields["rerun"])
        return Result(Status(fields["status"]), texts[0], float(fields["seconds"]), texts[1])


@dataclass
class Report:
    environment: dict[str, str]
    results: dict[str, Result] = field(default_factory=dict)
    waivers: dict[str, str] = field(default_factory=dict)
    suite: int = SUITE_VERSION  # the version that was run, whose list decides the verdict
    speeds: dict[str, Speed] = field(default_factory=dict)  # by family of kernels

    @staticmethod
    def load(place: str | Path) -> Report:
        """From a report's folder, or from the JSON file in it."""
        path = Path(place, "report.json") if Path(place).is_dir() else Path(place)
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            suite = content["suite"]
            if content["version"] != FORMAT_VERSION or suite not in range(1, SUITE_VERSION + 1):
                raise PolyfuseError(f"{path} is from another version of the suite")
            results = {name: Result.of(fields) for name, fields in content["results"].items()}
            speeds = {
                family: Speed(float(x["rate"]), float(x["copy_rate"]), str(x["problem"]))
                for family, x in content.get("speeds", {}).items()
            }
            environment, waivers = dict(content["environment"]), dict(content["waivers"])
            return Report(environment, results, waivers, suite, speeds)
        except OSError as error:
            raise PolyfuseError(f"cannot read the report {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise PolyfuseError(f"{path} is not a conformance report: {error!r}") from None

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.results.items() if result.status is Status.FAILED]

    @property
    def verdict(self) -> str:
        if self.failed:
            return "does not conform"
        if absent := len(must_pass(self.suite) - self.results.keys()):
            return f"no failures, but {absent} of the must-pass cases were not run"
        waived = any(result.status is Status.WAIVED for result in self.results.values())
        return "conforms, with waivers" if waived else "conforms"

    @property
    def coverage(self) -> str:
        names = [name for name in self.results if fnmatchcase(name, "operators/*/float32")]
        compiled = sum(self.results[name].status in PASSES for name in names)
        return f"{compiled} of {len(names)} float32 operators ran with no fallback" if names else ""

    def counts(self) -> dict[str, dict[str, int]]:
        """For each level that ran, how many cases have each status."""
        found = Counter((name.split("/")[0], x.status) for name, x in self.results.items())
        table = {lv: {s.value: found[lv, s] for s in Status if found[lv, s]} for lv in LEVELS}
        return {level: row for level, row in table.items() if row}

    def summary(self) -> Iterator[str]:
        for level, row in self.counts().items():
            yield f"{level}: {', '.join(f'{count} {status}' for status, count in row.items())}"
        if coverage := self.coverage:
            yield coverage
        yield from (f"{family}: {speed}" for family, speed in self.speeds.items())
        facts = self.environment
        yield f"{facts.get('target')} ({facts.get('runs')}): {self.verdict}"

    def save(self, folder: Path) -> None:
        content = {"version": FORMAT_VERSION, "verdict": self.verdict}
        content |= {"counts": self.counts(), **asdict(self)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_text(json.dumps(content, indent=1) + "\n")
            (folder / "report.html").write_text(self._page(), encoding="utf-8", errors="replace")
            self._junit().write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)
        except OSError as error:
            raise PolyfuseError(f"cannot write the report in {folder}: {error}") from None

    def _page(self) -> str:
        source = resources.files(__package__).joinpath("report.html.jinja").read_text()
        groups = {
            status: [(name, x) for name, x in self.results.items() if x.status is status]
            for status in (*_WORST_FIRST, *PASSES)
        }
        template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
        groups = {status: rows for status, rows in groups.items() if rows}
        return template.render(report=self, groups=groups, suite=self.suite)

    def _junit(self) -> ElementTree.ElementTree[Any]:
        def add(parent: Any, tag: str, **attributes: str) -> Any:
            clean = {key: _NOT_IN_XML.sub("?", str(text)) for key, text in attributes.items()}
            return ElementTree.SubElement(parent, tag, clean)

        root = ElementTree.Element("testsuites")
        suite = add(root, "testsuite", name="polyfuse-conformance", tests=str(len(self.results)))
        properties = add(suite, "properties")
        for name, value in self.environment.items():
            add(properties, "property", name=name, value=value)
        for name, result in self.results.items():
            level, seconds = name.split("/")[0], f"{result.seconds:.3f}"
            case = add(suite, "testcase", classname=level, name=name, time=seconds)
            if result.status not in PASSES:
                tag = "failure" if result.status is Status.FAILED else "skipped"
                text = f"{result.detail}\n{result.rerun}".strip()
                add(case, tag, message=result.status).text = _NOT_IN_XML.sub("?", text)
        suite.set("failures", str(len(self.failed)))
        suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
        return ElementTree.ElementTree(root)


def merged(reports: Sequence[Report]) -> Report:
    """The shards of one run as one report. Where two have run a case, a failure stands."""
    whole = Report(reports[0].environment, suite=reports[0].suite)
    for report in reports:
        if changed := _changed_facts(whole, report):
            raise PolyfuseError(f"these reports are not of one environment: {'; '.join(changed)}")
        failures = {name: whole.results[name] for name in whole.failed}
        whole.results |= report.results | failures
        whole.waivers |= report.waivers
        whole.speeds |= report.speeds
    return whole


def _changed_facts(old: Report, new: Report) -> list[str]:
    before, after = ({**x.environment, "suite": x.suite} for x in (old, new))
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed]


def compare(old: Report, new: Report) -> tuple[list[str], bool]:
    """What has changed, and whether any case has got worse."""
    lines, worse = _changed_facts(old, new), False
    for name in (name for name in old.results if name in new.results):
        before, after = old.results[name].status, new.results[name].status
        if before is not after:
            lines.append(f"{name}: {before} -> {after}")
            worse |= after is Status.FAILED or (before in PASSES and after not in PASSES)
    for which, ours, theirs in (("first", old, new), ("second", new, old)):
        if alone := len(ours.results.keys() - theirs.results.keys()):
            lines.append(f"cases that ran only in the {which}: {alone}")
    return lines or ["nothing has changed"], worse


class Journal:
    """Results as they come, one to a line, from which an interrupted run resumes."""

    def __init__(self, folder: Path, report: Report, resume: bool) -> None:
        self._path = folder / "journal.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if resume and self._path.exists():
                self._recall(report)
            self._path.write_text(json.dumps(report.environment) + "\n")
        except OSError as error:
            raise PolyfuseError(f"cannot write the report in {folder}: {error}") from None
        for name, result in report.results.items():
            self.add(name, result)

    def add(self, name: str, result: Result) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([name, asdict(result)]) + "\n")

    def _recall(self, report: Report) -> None:
        """Load the journal's results, except failures and any line that a kill has cut short."""
        header, *lines = self._path.read_text(errors="replace").splitlines() or [""]
        if header != json.dumps(report.environment):
            problem = "its target, source code or environment differs"
            raise PolyfuseError(f"cannot resume {self._path}: {problem}")
        for line in lines:
            try:
                name, fields = json.loads(line)
                if (result := Result.of(fields)).status not in (Status.FAILED, Status.WAIVED):
                    report.results[name] = result
            except (ValueError, KeyError, TypeError):
                continue
