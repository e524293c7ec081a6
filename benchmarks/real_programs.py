"""Run the programs in examples/, and print a table of what each was compiled to.

Counts are summed over every graph that a program compiled. A program that fails gets its error
in the table, and the exit status is then 1.
"""

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import common
import several_processes
import torch

import polyfuse
from polyfuse.api.compiling import compile_with
from polyfuse.api.settings import Settings
from polyfuse.core.diagnose.explain.collector import Collector
from polyfuse.core.diagnose.explain.report import Report

Case = Callable[[common.Setup], float]
ROW = "{:<31}{:<8}{:>8}{:>8}{:>9}{:>15}{:>11}{:>8}"
HEADINGS = "program", "target", "error", "graphs", "kernels", "library calls", "fallbacks", "breaks"


def one_process_cases() -> dict[str, Case]:
    """Imported late, because the ranks need none of these libraries."""
    import changing_shapes
    import encoders
    import extensions
    import generation
    import higher_order
    import packed_documents
    import recommender
    import stable_diffusion
    import training

    modules = [generation, encoders, stable_diffusion, changing_shapes]
    modules += [training, packed_documents, recommender, higher_order, extensions]
    return {name: case for module in modules for name, case in module.CASES.items()}


def observed(case: Case, setup: common.Setup) -> tuple[float, Report]:
    """The case's error against eager, and a report of all that it compiled."""
    collector = Collector(timed=False)

    def compile(model: Any, **keywords: Any) -> Any:
        return compile_with(model, Settings.resolve(keywords), collector)

    torch.compiler.reset()
    with mock.patch.object(polyfuse, "compile", compile):
        error = case(setup)
    report = collector.report()
    assert report.kernels, "nothing was compiled"
    return error, report


def print_row(name: str, case: Case, setup: common.Setup) -> bool:
    """Run the case, and say whether it passed."""
    try:
        error, report = observed(case, setup)
    except Exception as failure:
        traceback.print_exc()
        print(f"{name:<31}FAILED: {failure!r:.150}", flush=True)
        return False
    parts = report.graphs, report.kernels, report.library_calls, report.fallbacks
    counts = map(len, (*parts, report.graph_breaks))
    if os.environ.get("RANK", "0") == "0":
        print(ROW.format(name, report.graphs[0].target, f"{error:.0e}", *counts), flush=True)
    return True


def on_two_ranks(names: list[str], setup: common.Setup) -> bool:
    flags = [f"--{name}={value}" for name, value in vars(setup).items() if value]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    return subprocess.run([*torchrun, __file__, *names, *flags]).returncode == 0


def main() -> int:
    is_rank = "RANK" in os.environ
    own = several_processes.CASES if is_rank else one_process_cases()
    setup, names = common.command_line(own | several_processes.CASES, __doc__)
    if not is_rank:
        print(ROW.format(*HEADINGS), flush=True)
    with several_processes.process_group() if is_rank else contextlib.nullcontext():
        passed = [print_row(name, own[name], setup) for name in names if name in own]
    if spread := [name for name in names if name not in own]:
        passed.append(on_two_ranks(spread, setup))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
