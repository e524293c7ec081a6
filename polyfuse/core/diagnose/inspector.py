"""Checking programs as they run, up to the first thing that is wrong."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from polyfuse.core.diagnose import probes, stages
from polyfuse.core.diagnose.trial import Departure, Trial
from polyfuse.core.diagnose.verification import Culprit, Verification
from polyfuse.core.errors import TargetError
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.scalar import Load
from polyfuse.core.reference.memory import WildAccess
from polyfuse.core.runtime import bundle
from polyfuse.core.runtime.bundle import Bundle
from polyfuse.core.runtime.cases import Case, bits
from polyfuse.core.runtime.compiler import CompiledProgram
from polyfuse.core.runtime.kernels import KernelStep
from polyfuse.core.target.interface import Launcher, Runner


class Found(BaseException):
    """Ends the run at the culprit: all that follows would only be wrong because of it."""


class Inspector:
    """Checks the first `calls` calls of each graph.

    While a kernel is on trial, `in_flight` holds a bundle of it without data, in case it kills
    the process.
    """

    def __init__(self, calls: int = 1, in_flight: Path | None = None) -> None:
        self._result = Verification()
        self._calls, self._in_flight = calls, in_flight
        self._unlaunched: set[Kernel] = set()
        self.graphs = 0

    def graph(self, compiled: CompiledProgram, kind: str) -> None:
        self.graphs += 1
        plain, calls = compiled.run, itertools.count()
        checked = functools.partial(self._call, compiled, kind, self._intercepted(compiled, kind))
        compiled.run = lambda inputs: (
            checked if next(calls) < self._calls and self._result.ok else plain
        )(inputs)

    def source_line(self, path: str, number: int) -> None:
        pass

    def graph_break(self, reason: str, place: str) -> None:
        pass

    def recompile(self, reason: str, place: str) -> None:
        pass

    def result(self) -> Verification:
        notes = list(self._result.notes)
        if not self.graphs:
            notes.append("nothing was compiled, so nothing was checked")
        if self._unlaunched and self._result.ok:
            notes.append(
                f"{len(self._unlaunched)} kernels were not checked: their branch was not taken, "
                "or misaligned or huge inputs made other kernels run in their place"
            )
        return replace(self._result, notes=notes)

    def _intercepted(self, compiled: CompiledProgram, kind: str) -> Runner:
        for subprogram in compiled.subprograms.values():
            subprogram.run = self._intercepted(subprogram, kind)
        self._unlaunched.update(step.kernel for step in compiled.kernels if step.kernel.nests)
        return compiled.intercepted(functools.partial(self._launch, compiled, kind))

    def _call(
        self, compiled: CompiledProgram, kind: str, run: Runner, inputs: list[Any]
    ) -> Sequence[Any]:
        comparison = self._comparison(compiled, kind, inputs)
        if comparison is None:
            return run(inputs)
        try:
            found = stages.results(compiled.lowered, run, inputs)
        except Found:
            culprit = self._result.culprit
            if (
                culprit
                and culprit.stage == "lowering"
                and (wrong := comparison.first_wrong_stage())
            ):
                self._result.culprit = replace(culprit, stage=wrong[0])
            raise
        except IndexError as error:  # Eager found none, so the compiler made the bad index.
            message: str | None = str(error)
        else:
            message = comparison.judge(found)
        if message is None:
            return found[: len(compiled.lowered.outputs)]
        stage, message = comparison.first_wrong_stage() or ("runtime", message)
        culprit = Culprit(stage=stage, graph=kind, message=message, ir=to_text(compiled.lowered))
        given = [*comparison.inputs, *compiled.use.constants]
        facts = bundle.circumstances(compiled.selected, compiled.options)
        kept = Bundle(compiled.lowered, given, str(culprit), facts, comparison.expectations())
        self._result.culprit, self._result.bundle = culprit, kept
        raise Found

    def _comparison(
        self, compiled: CompiledProgram, kind: str, inputs: list[Any]
    ) -> stages.Comparison | None:
        if stages.has_effects(compiled.lowered):
            reason = "it draws random numbers or has other effects"
        else:
            try:
                return stages.Comparison(compiled, inputs)
            except Exception as error:
                reason = f"it does not run in eager ({str(error).partition(chr(10))[0]})"
        self._result.notes.append(f"only the kernels of the {kind} graph were checked: {reason}")
        return None

    def _launch(
        self,
        compiled: CompiledProgram,
        kind: str,
        step: KernelStep,
        launch: Launcher,
        given: Sequence[Any],
    ) -> None:
        self._unlaunched.discard(step.kernel)
        case = Case.of(step.kernel, given, compiled.selected.target.device)
        with torch.no_grad():
            stage, departure = self._try(compiled, step, case, launch)
        if departure is None:
            self._result.kernels += 1
            launch(*given)
            return
        culprit = self._result.culprit = Culprit(
            stage=stage,
            graph=kind,
            message=departure.message,
            kernel=step.kernel.name,
            origin=departure.origin or next(reversed(step.kernel.origins), None),
            ir=to_text(step.kernel),
            source="\n".join(source.text for source in step.sources),
        )
        self._result.bundle = _bundle(compiled, step, case.stored(), str(culprit))
        raise Found

    def _try(
        self, compiled: CompiledProgram, step: KernelStep, case: Case, launch: Launcher
    ) -> tuple[str, Departure | None]:
        if step.built.failure is not None:
            return "build", Departure(step.built.failure)
        try:
            trial = Trial(case, compiled.selected.target)
        except WildAccess as error:
            return "lowering", Departure(str(error))
        self._note_nan(trial)
        try:
            with self._announced(compiled, step, case):
                return "target", trial.judge(launch)
        except (TargetError, WildAccess) as error:
            return "target", Departure(f"its launch failed: {error}")

    def _note_nan(self, trial: Trial) -> None:
        if self._result.first_nan is not None:
            return
        case = trial.case
        if any(
            (nans := x.isnan()).any() and (nans & (bits(x) != bits(case.initial(buffer)))).any()
            for buffer, x in trial.expected.items()
        ):
            source = probes.source_of_nan(case)
            place = getattr(source, "origin", None) or f"kernel {case.kernel.name}"
            if isinstance(source, Load):
                self._result.first_nan = f"is already in {source.buffer.name}, as read by {place}"
            else:
                self._result.first_nan = f"is made by {place}"

    @contextlib.contextmanager
    def _announced(self, compiled: CompiledProgram, step: KernelStep, case: Case) -> Iterator[None]:
        if self._in_flight is None:
            yield
            return
        origin = next(reversed(step.kernel.origins), "an unknown operator")
        message = f"the process died in kernel {step.kernel.name}\n  in {origin}"
        layouts = {b: torch.empty_like(case.initial(b), device="meta") for b in case.kernel.buffers}
        _bundle(compiled, step, case.arguments(layouts), message).save(self._in_flight, data=False)
        try:
            yield
        finally:
            bundle.remove(self._in_flight)


def _bundle(compiled: CompiledProgram, step: KernelStep, inputs: list[Any], message: str) -> Bundle:
    facts = bundle.circumstances(compiled.selected, compiled.options)
    settings = bundle.settings_of(step.built.schedule)
    return Bundle(step.kernel, inputs, message, facts, settings=settings, sources=step.sources)
