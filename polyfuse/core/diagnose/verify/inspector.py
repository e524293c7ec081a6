"""Checking programs as they run, up to the first thing that is wrong."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from polyfuse.core.bundles.bundle import Bundle, environment_facts
from polyfuse.core.bundles.cases import Case
from polyfuse.core.bundles.crash_recorder import CrashRecorder
from polyfuse.core.diagnose.verify import nans
from polyfuse.core.diagnose.verify.comparison import Comparison, Wrong, results, unrepeatable_call
from polyfuse.core.diagnose.verify.trial import Mismatch, Trial
from polyfuse.core.diagnose.verify.verification import Culprit, Verification
from polyfuse.core.driver.compiler import CompiledProgram, Interceptor
from polyfuse.core.driver.kernels import BuiltKernel, KernelStep
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, CallKind
from polyfuse.core.reference.accesses import WildAccess
from polyfuse.core.runtime import faults
from polyfuse.core.target.interface import Launcher, Runner


class Found(BaseException):
    """Raised to end the run at the first fault, since later errors would only follow from it."""


class Inspector:
    """Checks the first `calls` calls of each graph. `on_found` is called with the culprit at once.

    Given a `recorder`, the process may die: each launch is noted there, and a kernel on trial has
    its bundle there, with real tensors if `data` is set.
    """

    def __init__(
        self,
        calls: int = 1,
        recorder: CrashRecorder | None = None,
        data: bool = True,
        on_found: Callable[[Verification], None] = lambda result: None,
    ) -> None:
        self._result = Verification()
        self._calls, self._recorder, self._data, self._on_found = calls, recorder, data, on_found
        self._unlaunched: set[tuple[CompiledProgram, str]] = set()
        self._survived: set[BuiltKernel] = set()
        self.graphs = 0
        self.left_calls_unchecked = False

    def graph(self, compiled: CompiledProgram, kind: str) -> None:
        self.graphs += 1
        self._note_unchecked(compiled)
        unchecked, numbers = self._runner(compiled, None), itertools.count(1)
        checked = self._runner(compiled, kind)

        def run(inputs: list[Any]) -> Sequence[Any]:
            if next(numbers) > self._calls or not self._result.ok:
                self.left_calls_unchecked = True
                return unchecked(inputs)
            try:
                return self._call(compiled, kind, checked, unchecked, inputs)
            except Found:
                self._on_found(self.result())
                raise

        compiled.run = run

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
            count = len(self._unlaunched)
            subject, pronoun = ("kernel was", "it") if count == 1 else ("kernels were", "they")
            notes.append(f"{count} {subject} not checked, as {pronoun} never ran")
        return replace(self._result, notes=notes)

    def _note_unchecked(self, compiled: CompiledProgram) -> None:
        for subprogram in compiled.subprograms.values():
            self._note_unchecked(subprogram)
        self._unlaunched |= {(compiled, s.kernel.name) for s in compiled.kernels if s.kernel.nests}
        self._result.notes += compiled.notes
        for step in compiled.program.steps:
            if isinstance(step, Call) and step.kind is CallKind.FALLBACK:
                self._result.notes.append(f"{step.op} runs in eager PyTorch: {step.reason}")

    def _runner(self, compiled: CompiledProgram, kind: str | None) -> Runner:
        """A runner that checks each kernel of a graph of this `kind`, or with None, nothing."""
        subprograms = {part: self._runner(part, kind) for part in compiled.subprograms.values()}
        interceptor: Interceptor = functools.partial(self._launch_noted, compiled)
        if kind is not None:
            interceptor = functools.partial(self._launch_checked, compiled, kind)
        watches = kind is not None or self._recorder is not None
        own = compiled.intercepted(interceptor) if watches else compiled.run

        def run(inputs: list[Any]) -> Sequence[Any]:
            for part, runner in subprograms.items():
                part.run = runner
            return own(inputs)

        return run

    def _call(
        self, compiled: CompiledProgram, kind: str, run: Runner, rerun: Runner, inputs: list[Any]
    ) -> Sequence[Any]:
        notes, unjudged = self._result.notes, f"only the kernels of the {kind} graph were checked"
        if call := unrepeatable_call(compiled.lowered):
            notes.append(f"{unjudged}: {call.origin or call.op} may have effects")
            return run(inputs)
        comparison = Comparison(compiled, inputs)
        if comparison.is_random:
            notes.append(f"the {kind} graph draws random numbers, so its lowering was not checked")
        message: str | None = None
        earlier_nan = self._result.first_nan
        try:
            found = results(compiled.lowered, run, inputs)
            faults.synchronize()
        except Found:
            culprit = self._result.culprit
            if culprit and culprit.stage == "lowering" and not comparison.obstacle():
                if wrong := comparison.first_wrong():
                    self._result.culprit = replace(culprit, stage=wrong.phase)
            raise
        except (IndexError, RuntimeError) as error:
            if not faults.is_failed_check(error):
                raise
            self._result.first_nan = earlier_nan  # What a bad index reads is NaN by design.
            if comparison.fails_a_check():
                raise
            message = str(error).removesuffix(faults.ADVICE)
        else:
            if obstacle := comparison.obstacle():
                notes.append(f"{unjudged}: {obstacle}")
            else:
                judged = comparison.seeded(rerun) if comparison.is_random else found
                message = comparison.judge(judged)
                if message is None and (stale := comparison.judge_cached()) is not None:
                    self._stop(Culprit(stage="cache", graph=kind, message=stale), None)
        if message is None:
            self._result.first_nan = self._result.first_nan or nans.in_results(compiled, found)
            return found[: len(compiled.lowered.outputs)]
        wrong = comparison.first_wrong() or Wrong("runtime", message)
        culprit = Culprit(
            stage=wrong.phase,
            graph=kind,
            message=wrong.message,
            origin=wrong.origin,
            ir=to_text(compiled.lowered),
        )
        given = [*comparison.inputs, *compiled.use.constants]
        frozen = compiled.use.frozen(compiled.options, compiled.selected.target)
        facts = environment_facts(compiled.selected, compiled.options, frozen)
        expected = comparison.expectations()
        self._stop(culprit, Bundle(compiled.lowered, given, str(culprit), facts, expected))

    def _launch_noted(
        self, compiled: CompiledProgram, step: KernelStep, launch: Launcher, given: Sequence[Any]
    ) -> None:
        self._noting(compiled, step, launch)(*given)

    def _launch_checked(
        self,
        compiled: CompiledProgram,
        kind: str,
        step: KernelStep,
        launch: Launcher,
        given: Sequence[Any],
    ) -> None:
        self._unlaunched.discard((compiled, step.kernel.name))
        case = Case.of(step.kernel, given, compiled.selected.target.device)
        bundled = functools.partial(
            step.bundle, case, selected=compiled.selected, options=compiled.options
        )
        launch, kept = self._noting(compiled, step, launch), None
        with contextlib.ExitStack() as stack, torch.no_grad():
            if self._recorder is not None:
                kept = bundled(message=f"the process died in {step}", data=self._data)
                stack.enter_context(self._recorder.holding(kept))
            phase, mismatch = self._try(compiled, step, case, launch)
            if mismatch is None:
                launch(*given)
                self._result.kernels += 1
                return
        origins = step.kernel.origins
        culprit = Culprit(
            stage=phase,
            graph=kind,
            message=mismatch.message,
            kernel=step.kernel.name,
            origin=mismatch.origin or next(reversed(origins), None),
            operators=tuple(dict.fromkeys(origin.operator for origin in origins)),
            ir=to_text(step.kernel),
            source="\n".join(source.text for source in step.sources),
        )
        message = str(culprit)
        self._stop(culprit, replace(kept, message=message) if kept else bundled(message=message))

    def _try(
        self, compiled: CompiledProgram, step: KernelStep, case: Case, launch: Launcher
    ) -> tuple[str, Mismatch | None]:
        if step.built.failure is not None:
            return "build", Mismatch(step.built.failure)
        try:
            trial = Trial(case, compiled.selected.target)
        except WildAccess as error:
            return "lowering", Mismatch(str(error))
        self._result.first_nan = self._result.first_nan or nans.in_kernel(compiled, step, trial)
        may_die = self._recorder is not None and step.built not in self._survived
        self._survived.add(step.built)
        return "target", trial.judge(launch, may_die)

    def _noting(self, compiled: CompiledProgram, step: KernelStep, launch: Launcher) -> Launcher:
        if self._recorder is None:
            return launch
        return self._recorder.noting(launch, compiled.selected.target, str(step))

    def _stop(self, culprit: Culprit, bundle: Bundle | None) -> NoReturn:
        self._result.culprit, self._result.bundle = culprit, bundle
        raise Found
