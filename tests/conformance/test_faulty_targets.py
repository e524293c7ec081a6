"""The suite can fail: each deliberate fault is caught by a quick case that the reference passes."""

import functools

import faulty_targets
import pytest
from polyfuse_conformance import catalogue
from polyfuse_conformance.bench import Bench
from polyfuse_conformance.records import Settings, Status

from polyfuse.core.plugins import registry


@functools.cache
def cases_of(level):
    return {case.name: case for case in catalogue.cases(Settings("", cases=(f"{level}/*",)))}


def run(name, target_class=None, **settings):
    case = cases_of(name.split("/")[0])[name]
    assert case.quick
    if target_class is None:
        return catalogue.run(case, Bench(Settings("reference")))
    with registry.supplied("faulty", target_class):
        return catalogue.run(case, Bench(Settings("faulty", **settings)))


@pytest.mark.parametrize(("fault", "name"), faulty_targets.CAUGHT_BY.items())
def test_a_fault_is_caught_by_a_quick_case(fault, name):
    assert run(name).status is Status.PASSED
    outcome = run(name, getattr(faulty_targets, fault))
    assert outcome.status is Status.FAILED
    assert "Traceback" not in outcome.detail, "the fault must give a wrong result, not an error"


def test_a_failing_random_kernel_shrinks():
    outcome = run("ir/random/3", faulty_targets.WritesPastTheEnd)
    assert "past the end" in outcome.detail
    assert len(outcome.detail.split("\n\n")[1].splitlines()) <= 6
