"""Small programs that tensor compilers, Polyfuse among them, have miscompiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from polyfuse_conformance.bench import Bench, Case
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.programs.cases import found_cases, open_cases
from polyfuse_conformance.programs.guarantees import expect_index_error

_QUICK = {"mirror_in_place", "float_floor_division", "embedding_rejects_bad_token"}
_QUICK |= {"gather_from_single_bucket", "reverse_doubled_samples"}


def cases() -> Iterator[Case]:
    for name, (build, options) in (open_cases.CASES | found_cases.CASES).items():
        yield Case(f"programs/regression/{name}", partial(_run, build, options), name in _QUICK)


def _run(build: Callable[[str], Any], options: dict[str, bool], bench: Bench) -> None:
    torch.manual_seed(0)
    function, calls = build(str(bench.device))
    exact, dynamic = options["exact"], options["dynamic"] or None
    trial = Trial(bench, function, options["grad"], dynamic, exact, signed_zeros=exact)
    for inputs in calls:
        if options["raises"]:
            expect_index_error(trial, *inputs)
        else:
            trial.check(*inputs)
