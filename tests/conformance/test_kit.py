"""The documents and the example that a target's author starts from."""

import re
import runpy
from dataclasses import fields, replace
from pathlib import Path

import torch
from polyfuse_conformance import catalogue
from polyfuse_conformance.bench import REQUIRED_DTYPES, Bench
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.records import Settings, Status

from polyfuse import sdk
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget

ROOT = Path(__file__).parents[2]


def quick_ir_cases():
    return {
        case.name: case for case in catalogue.cases(Settings("", cases=("ir/*",))) if case.quick
    }


def test_the_reference_names_all_of_the_sdk():
    manual = (ROOT / "docs/sdk.md").read_text()
    names = [*sdk.__all__, *(field.name for field in fields(sdk.Capabilities))]
    names += [name for name in vars(sdk.Target) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`[^` ]*\b{name}\b", manual)] == []
    for name, operation in sdk.OPERATIONS.items():
        assert f"`{name}`" in manual and operation.meaning in manual.replace("\\|", "|")


def test_the_tutorials_first_target_passes_its_first_case(tmp_path):
    tutorial = (ROOT / "docs/writing-a-target.md").read_text()
    (tmp_path / "abacus.py").write_text(re.search(r"(?s)```python\n(.*?)```", tutorial)[1])
    with registry.supplied("abacus", runpy.run_path(str(tmp_path / "abacus.py"))["Abacus"]):
        case = quick_ir_cases()["ir/access/copy_with_tail"]
        bench = Bench(Settings("abacus"))
        assert catalogue.run(case, bench).status is Status.PASSED
        cases = catalogue.cases(Settings("", cases=("ir/*",)))
        next_case = next(case for case in cases if case.name == "ir/scalar/add/i8")
        assert "NotImplementedError: buffers of i8" in catalogue.run(next_case, bench).detail


def test_the_quick_kernels_pass_on_the_reference():
    bench, cases = Bench(Settings("reference")), list(quick_ir_cases().values())
    catalogue.build_ahead(cases, bench)
    outcomes = {case.name: catalogue.run(case, bench) for case in cases}
    assert {n: x.detail for n, x in outcomes.items() if x.status is Status.FAILED} == {}
    assert sum(x.status is Status.PASSED for x in outcomes.values()) > 0.9 * len(cases)


def test_a_target_with_only_the_required_types_is_sent_no_other():
    class Minimal(ReferenceTarget):
        def capabilities(self):
            return replace(super().capabilities(), dtypes=REQUIRED_DTYPES)

        def emit(self, launch):
            used = {x.dtype for line in launch.kernel.statements() for x in sdk.operands(line)}
            assert used <= REQUIRED_DTYPES
            return super().emit(launch)

    def program(x):
        return torch.rand_like(x).floor() + torch.linspace(0, 9, 4, dtype=torch.int64)

    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    with registry.supplied("minimal", Minimal):
        bench = Bench(Settings("minimal"))
        Trial(bench, lambda x: torch.max_pool2d(x, 2), grad=True).check(x)
        Trial(bench, program, options={"strict": False}).check(x.detach())
