"""What Polyfuse guarantees, shown on the target."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import polyfuse
from polyfuse.core.bundles import bundle
from polyfuse.core.diagnose.replay.runner import KernelReplay
from polyfuse.core.diagnose.verify.verification import Verification
from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.plugins import registry
from polyfuse.core.runtime.faults import synchronize
from polyfuse.core.target.interface import Launch, Source, Target, Workshop
from polyfuse_conformance.bench import Bench, Case, Wrong
from polyfuse_conformance.eager import Trial


def cases() -> Iterator[Case]:
    checks: dict[Callable[[Bench], None], bool] = {
        argmax_of_equal_values_is_a_safe_index: True,
        bad_gather_raises_and_the_device_lives: True,
        bad_scatter_touches_no_other_memory: True,
        bad_index_raises_though_its_result_is_unused: False,
        index_buffer_updated_while_a_reduction_reads_it: True,
        tuning_has_no_visible_effect: False,
        verify_names_the_wrong_kernel: False,
        a_bundle_replays_alone: False,
        crashed_build_falls_back: False,
    }
    for check, quick in checks.items():
        yield Case(f"programs/guarantee/{check.__name__}", check, quick)


def expect_index_error(trial: Trial, *inputs: Any, naming: Sequence[str] = ()) -> None:
    try:
        trial.compiled(*inputs)
        synchronize()
    except IndexError as error:
        if absent := [word for word in naming if word not in str(error)]:
            raise Wrong(f"the IndexError does not name {absent}: {error}") from None
        return
    raise Wrong("an index that is out of range raised no IndexError")


def argmax_of_equal_values_is_a_safe_index(bench: Bench) -> None:
    def pooled(tokens: Tensor, hidden: Tensor) -> Tensor:
        return hidden[torch.arange(2, device=tokens.device), tokens.argmax(-1)]

    tokens = torch.full((2, 77), -3, device=bench.device)
    Trial(bench, pooled, exact=True).check(tokens, torch.randn(2, 77, 8, device=bench.device))


def bad_gather_raises_and_the_device_lives(bench: Bench) -> None:
    trial = Trial(bench, lambda table, rows: table[rows] * 2, exact=True)
    table = torch.randn(77, 5, device=bench.device)
    for bad in (992, 77, -78, 2**40):
        rows = torch.tensor([3] * 40 + [bad], device=bench.device)
        expect_index_error(trial, table, rows, naming=(str(bad), "77"))
    trial.check(table, torch.arange(-20, 21, device=bench.device))


def bad_scatter_touches_no_other_memory(bench: Bench) -> None:
    trial = Trial(bench, lambda bins, at, values: bins.index_add_(0, at, values))
    memory = torch.zeros(192, device=bench.device)
    at = torch.tensor([0, 64, 100, -1, 63], device=bench.device)
    expect_index_error(trial, memory[64:128], at, torch.ones(5, device=bench.device))
    if memory[:64].any() or memory[128:].any():
        raise Wrong("a scatter with a bad index wrote outside its tensor")


def bad_index_raises_though_its_result_is_unused(bench: Bench) -> None:
    trial = Trial(bench, lambda table, rows: table[rows][:1] + 1)
    rows = torch.tensor([0, 1, 9], device=bench.device)
    expect_index_error(trial, torch.randn(9, 4, device=bench.device), rows)


def _advance(positions: Tensor, table: Tensor) -> Tensor:
    totals = table[positions].sum(-1)
    positions.add_(1)
    return totals


def _advance_inputs(bench: Bench) -> tuple[Tensor, Tensor]:
    positions = torch.randint(9, (6,), device=bench.device)
    return positions, torch.randint(-9, 9, (10, 1500), device=bench.device).float()


def index_buffer_updated_while_a_reduction_reads_it(bench: Bench) -> None:
    trial = Trial(bench, _advance, exact=True)
    for _ in range(3):
        trial.check(*_advance_inputs(bench))


def tuning_has_no_visible_effect(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"mode": "max-autotune-no-cudagraphs", "cache_dir": folder}
        Trial(bench, _advance, exact=True, options=options).check(*_advance_inputs(bench))


@contextlib.contextmanager
def _miscompiling(bench: Bench) -> Iterator[Verification]:
    """What `verify` finds when the target, named "miscompiling", gets one constant wrong."""

    def emit(self: Target, launch: Launch) -> Source:
        (changed,) = parse(to_text(launch.kernel).replace("3.25", "3.5")).steps
        assert isinstance(changed, Kernel)
        return type(bench.target).emit(self, replace(launch, kernel=changed))

    def model(x: Tensor) -> Tensor:
        return (x.abs() @ x) * 3.25

    x = torch.randn(9, 9, device=bench.device)
    torch.compiler.reset()
    if not (sound := polyfuse.verify(model, x, target=bench.settings.target)).ok:
        raise Wrong(str(sound))
    with registry.supplied("miscompiling", type("Wrong", (type(bench.target),), {"emit": emit})):
        yield polyfuse.verify(model, x, target="miscompiling")


def verify_names_the_wrong_kernel(bench: Bench) -> None:
    with _miscompiling(bench) as found:
        culprit = found.culprit
    if culprit is None or culprit.stage != "target" or "3.25" not in culprit.ir:
        raise Wrong(f"verify did not name the kernel that was miscompiled: {found}")


def a_bundle_replays_alone(bench: Bench) -> None:
    with _miscompiling(bench) as found, tempfile.TemporaryDirectory() as folder:
        saved = bundle.load(found.save(Path(folder, "bundle")))
        for name, should_fail in (("miscompiling", True), (bench.settings.target, False)):
            replay = KernelReplay(saved, registry.select(name, bench.device))
            if ((failure := replay.run(replay.case).failure) is not None) != should_fail:
                raise Wrong(f"replayed on the target {name!r}, the bundle gives: {failure}")


def crashed_build_falls_back(bench: Bench) -> None:
    def build(self: object, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        workshop.run([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])
        return []

    def any_nan(x: Tensor) -> Tensor:
        return x.isnan().any()

    crashing = type("Crashing", (type(bench.target),), {"build": build})
    with tempfile.TemporaryDirectory() as folder, registry.supplied("crashing", crashing):
        options = {"target": "crashing", "strict": False, "cache_dir": folder}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trial = Trial(bench, any_nan, options=options)
            trial.check(torch.tensor([1.0, torch.nan, 2.0], device=bench.device))
    if not any(w.category is PolyfuseWarning and "build" in str(w.message) for w in caught):
        raise Wrong("a crashed build gave no warning")
