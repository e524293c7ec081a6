"""Waivers, the must-pass list, and how results are judged."""

from dataclasses import replace

import pytest
import torch
from polyfuse_conformance import catalogue, waivers
from polyfuse_conformance.bench import Bench, Unsupported, Wrong
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.records import Outcome, Settings, Status, must_pass
from polyfuse_conformance.report import Report, Result

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget


def test_a_waiver_covers_a_failure_and_fails_a_pass(tmp_path):
    path = tmp_path / "waivers.toml"
    path.write_bytes(
        b'\xef\xbb\xbfversion = 1\r\n[[waiver]]\r\ncase = "ir/a/*"\r\nreason = "why"\r\n'
    )
    known = waivers.load(str(path))
    assert waivers.apply(known, "ir/a/b", Outcome(Status.FAILED)).status is Status.WAIVED
    assert waivers.apply(known, "ir/b", Outcome(Status.FAILED)).status is Status.FAILED
    stale = waivers.apply(known, "ir/a/b", Outcome(Status.PASSED))
    assert stale.status is Status.FAILED and "no longer needed" in stale.detail


@pytest.mark.parametrize(
    "text",
    ["[[waiver]]\ncase='a'", "[[waiver]]\ncase='a'\nreason=' '", "waivers=[]", "version=2", "="],
)
def test_bad_waivers_are_refused(tmp_path, text):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(PolyfuseError, match=r"known\.toml"):
        waivers.load(str(tmp_path / "known.toml"))


def test_only_a_complete_run_conforms():
    report = Report({}, dict.fromkeys(must_pass(), Result(Status.PASSED)))
    assert report.verdict == "conforms"
    report.results.popitem()
    assert "1 of the must-pass cases were not run" in report.verdict
    report.results["ir/random/9"] = Result(Status.FAILED)
    assert report.verdict == "does not conform"


def test_a_report_is_judged_by_its_own_version_of_the_suite(tmp_path):
    Report({}, dict.fromkeys(must_pass(1), Result(Status.PASSED)), suite=1).save(tmp_path)
    report = Report.load(tmp_path)
    assert report.verdict == "conforms"
    assert "must-pass cases were not run" in Report({}, report.results).verdict


def test_the_must_pass_list_is_every_fixed_case():
    names = [case.name for case in catalogue.cases(Settings("", cases=("ir/*", "programs/*")))]
    assert len(names) == len(set(names))
    listed = {name for name in must_pass() if not name.startswith("operators/")}
    assert listed == {name for name in names if "/random/" not in name}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y, x: y * 1.001, "values of output 0 differ"),
        (lambda y, x: y.nan_to_num(), "should be nan"),
        (lambda y, x: y.double(), "float64"),
        (lambda y, x: y.t().contiguous().t(), "strides"),
        (lambda y, x: x.copy_(y), "aliases"),
        (lambda y, x: x.zero_().sum() + y, "values of input 0 differ"),
    ],
)
def test_a_departure_from_eager_is_wrong(spoil, message):
    trial = Trial(Bench(Settings("reference")), lambda x: x.log())
    trial.compiled = lambda x: spoil(x.log(), x)
    with pytest.raises(Wrong, match=message):
        trial.check(torch.randn(4, 5))


def test_a_disclaimed_type_inside_a_program_is_unsupported():
    class NoHalves(ReferenceTarget):
        def capabilities(self):
            return replace(super().capabilities(), dtypes=frozenset(DType) - {DType.F16})

    with registry.supplied("no halves", NoHalves), pytest.raises(Unsupported, match="f16"):
        Trial(Bench(Settings("no halves")), lambda x: x.half().float()).check(torch.ones(3))


@pytest.mark.slow
def test_operators_are_told_apart():
    wanted = {"add/float32": Status.GENERATED, "transpose/float32": Status.VIEW_ONLY}
    wanted |= {"mm/gradient": Status.LIBRARY_CALL, "to_sparse/float32": Status.FALLBACK}
    cases = {case.name: case for case in catalogue.cases(Settings("", cases=("operators/*",)))}
    assert {name for name in must_pass() if name.startswith("operators/")} <= cases.keys()
    bench = Bench(Settings("reference"))
    assert {n: catalogue.run(cases[f"operators/{n}"], bench).status for n in wanted} == wanted
