"""`polyfuse conform`, as a vendor runs it."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from polyfuse_conformance.records import Speed
from polyfuse_conformance.report import Report, merged

from polyfuse.cli import main

HERE = Path(__file__).parent


def conform(*arguments):
    command = [sys.executable, "-m", "polyfuse", "conform", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
    return done.returncode, done.stdout + done.stderr


def statuses(folder):
    results = json.loads((folder / "report.json").read_text())["results"]
    return {name: result["status"] for name, result in results.items()}


def test_a_crash_and_a_hang_fail_only_their_own_cases(tmp_path):
    waivers = tmp_path / "waivers.toml"
    waivers.write_text('[[waiver]]\ncase = "ir/scalar/sqrt/*"\nreason = "the driver <b>dies"\n')
    cases = [f"--case=ir/scalar/{op}/f32" for op in ("sqrt", "sin", "cos")]
    target = "--target=faulty_targets:Fragile"
    code, printed = conform(
        target, *cases, "--timeout=5", "--waivers", waivers, "--report", tmp_path
    )
    assert code == 1 and "did not finish in 5 s" in printed
    assert list(statuses(tmp_path).values()) == ["waived", "failed", "passed"]
    rerun = [
        "polyfuse",
        "conform",
        "--target",
        "faulty_targets:Fragile",
        "--case",
        "ir/scalar/sin/f32",
    ]
    assert shlex.join(rerun) in printed
    page = (tmp_path / "report.html").read_text()
    assert "the driver &lt;b&gt;dies" in page and "the process died" in page
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]


def test_a_run_resumes_where_it_stopped(tmp_path):
    common = "--target=reference", "--case=ir/scalar/fma/*", "--report", tmp_path, "--resume"
    assert conform(*common, "--shard=2/2")[0] == 0
    assert statuses(tmp_path) == {"ir/scalar/fma/f64": "passed"}
    with (tmp_path / "journal.jsonl").open("a") as journal:
        journal.write('["ir/scalar/fma/f32", {"sta')
    code, printed = conform(*common)
    assert code == 0 and "1 passed in" in printed and len(statuses(tmp_path)) == 2
    assert "must-pass cases were not run" in printed
    code, printed = conform(*common, "--all-samples")
    assert code == 2 and "cannot resume" in printed


@pytest.mark.slow
def test_pytests_own_options_work(tmp_path):
    common = "--case=ir/scalar/*", "--report", tmp_path
    assert conform("--target=reference", *common, "-n2", "-k", "fma and not f64")[0] == 0
    assert statuses(tmp_path) == {"ir/scalar/fma/f32": "passed"}
    assert conform("--target=faulty_targets:WritesPastTheEnd", *common, "-x")[0] == 1
    assert list(statuses(tmp_path).values()) == ["failed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target=refrence"], "did you mean 'reference'"),
        (["--target=nowhere:Nothing"], "cannot import nowhere:Nothing"),
        (["--target=reference", "--device=abacus"], "cannot use the device 'abacus'"),
        (["--target=reference", "--case=ir/scalar/ad/f32"], "did you mean 'ir/scalar/add/f32'"),
        (["--target=reference", "--case=ir/scalar"], "did you mean 'ir/scalar/*'"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    code, printed = conform(*arguments)
    assert code == 2 and message in printed and "Traceback" not in printed


def test_compare_lists_what_changed(tmp_path, capsys):
    sample = HERE / "report_version_1.json"
    newer = json.loads(sample.read_text())
    newer["environment"]["toolchain"] = "cc 13"
    newer["results"]["operators/add/float32"]["status"] = "fallback"
    del newer["results"]["ir/scalar/pow/f32"]
    (tmp_path / "report.json").write_text(json.dumps(newer))
    assert main(["conform", "--compare", str(sample), str(tmp_path)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "toolchain: cc 12 -> cc 13",
        "operators/add/float32: generated -> fallback",
        "cases that ran only in the first: 1",
    ]
    assert main(["conform", "--compare", str(sample), str(sample)]) == 0
    assert main(["conform", "--merge", str(sample), str(tmp_path), "--report", str(tmp_path)]) == 2
    assert "not of one environment" in capsys.readouterr().err


def test_merging_keeps_a_failure(tmp_path):
    sample = HERE / "report_version_1.json"
    shard = json.loads(sample.read_text())
    failure = {"status": "failed", "detail": "\0", "seconds": 1, "rerun": ""}
    shard["results"] = {"ir/scalar/add/f32": failure, "ir/random/7": failure}
    (tmp_path / "shard.json").write_text(json.dumps(shard))
    parts = str(tmp_path / "shard.json"), str(sample)
    assert main(["conform", "--merge", *parts, "--report", str(tmp_path)]) == 1
    assert len(statuses(tmp_path)) == 4 and statuses(tmp_path)["ir/scalar/add/f32"] == "failed"
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 2


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 2, "suite": 1}'])
def test_a_damaged_report_is_refused(tmp_path, capsys, text):
    (tmp_path / "report.json").write_text(text)
    assert main(["conform", "--compare", str(tmp_path), str(tmp_path)]) == 2
    assert "report.json" in capsys.readouterr().err


def test_speeds_are_saved_merged_and_shown(tmp_path):
    speeds = {"<b>scan</b>": Speed(3e9, 4e9), "gather": Speed(problem="it crashed")}
    Report({"target": "t"}, speeds=speeds).save(tmp_path / "timed")
    Report({"target": "t"}).save(tmp_path / "untimed")
    whole = merged([Report.load(tmp_path / name) for name in ("timed", "untimed")])
    assert whole.speeds == speeds
    assert "<b>scan</b>: 75% of a copy's speed (3.0 of 4.0 GB/s)" in whole.summary()
    page = (tmp_path / "timed/report.html").read_text()
    assert "&lt;b&gt;scan" in page and "not measured: it crashed" in page


@pytest.mark.slow
def test_speed_times_every_family(tmp_path):
    code, printed = conform(
        "--target", "cpu", "--case", "ir/scalar/add/f32", "--speed", "--report", tmp_path
    )
    speeds = Report.load(tmp_path).speeds
    assert code == 0 and len(speeds) == 15, printed
    assert all(speed.rate > 0 and speed.copy_rate > 0 for speed in speeds.values())
