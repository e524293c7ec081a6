"""All the cases, and running one of them in this process."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence

import torch

from polyfuse.core.build.builds import build_all
from polyfuse_conformance.bench import Bench, Case, Unsupported, Untestable, Wrong, one_line
from polyfuse_conformance.ir import accesses, random_kernels, reductions, scalars
from polyfuse_conformance.ir.written import cases_in
from polyfuse_conformance.records import Outcome, Settings, Status


def cases(settings: Settings) -> Iterator[Case]:
    """The cases of each level that the settings may select from."""
    if settings.wants_level("ir"):
        yield from scalars.cases()
        yield from reductions.cases()
        yield from accesses.cases()
        yield from cases_in("nodes.ir", "node")
        yield from random_kernels.cases(settings)
    # These levels are imported only when wanted, because Dynamo takes seconds to import.
    if settings.wants_level("programs"):
        from polyfuse_conformance.programs import (
            attention,
            float8,
            guarantees,
            matmuls,
            models,
            random_graphs,
            regressions,
        )

        yield from guarantees.cases()
        yield from regressions.cases()
        yield from float8.cases()
        yield from matmuls.cases()
        yield from attention.cases()
        yield from models.cases()
        yield from random_graphs.cases(settings)
    if settings.wants_level("operators"):
        from polyfuse_conformance import operators

        yield from operators.cases()


def build_ahead(batch: Sequence[Case], bench: Bench) -> None:
    """Build many cases' kernels together. An error here is ignored: it recurs in its own case."""
    sources, attempts = [], []
    if any(case.attempts for case in batch):
        torch.compiler.reset()
    for case in batch:
        with contextlib.suppress(Exception):
            sources += case.sources(bench) if case.sources else []
            attempts += case.attempts(bench) if case.attempts else []
    with contextlib.suppress(Exception):
        build_all(bench.selected, sources, bench.options)
    with bench.postponed.supplied():
        bench.postponed.prebuild(attempts)


def run(case: Case, bench: Bench) -> Outcome:
    torch.manual_seed(0)
    try:
        with bench.postponed.supplied():
            return case.run(bench) or Outcome(Status.PASSED)
    except Unsupported as reason:
        return Outcome(Status.UNSUPPORTED, str(reason))
    except Untestable as reason:
        return Outcome(Status.SKIPPED, str(reason))
    except Wrong as wrong:
        return Outcome(Status.FAILED, str(wrong))
    except Exception as error:
        return Outcome(Status.FAILED, f"{one_line(error)}\n\n{traceback.format_exc(limit=-12)}")
