"""Checked mode's launches: each is tried between guard bands first. A fault leaves a bundle."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from polyfuse.core.bundles import crash_recorder
from polyfuse.core.bundles.bundle import Bundle
from polyfuse.core.bundles.cases import Case, poison
from polyfuse.core.bundles.guard_bands import Guarded
from polyfuse.core.driver.kernels import KernelStep
from polyfuse.core.errors import TargetError
from polyfuse.core.ir.buffer import FAULT_RECORD
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime import faults
from polyfuse.core.target.interface import Launcher, Runner


def runner(intercepted: Callable[[Any], Runner], selected: Selected, options: Options) -> Runner:
    """Given a compiled program's `intercepted`, the function that runs it in checked mode."""
    checker = _Checker(selected, options)
    run = intercepted(checker.launch)

    def run_checked(inputs: list[Any]) -> Sequence[Any]:
        checker.faulted.advice = None
        try:
            return run(inputs)
        except (IndexError, RuntimeError) as error:
            if not faults.is_failed_check(error):
                raise
            if (advice := checker.faulted.advice) is None:
                raise
            raise type(error)(str(error).removesuffix(faults.ADVICE) + advice) from None

    return run_checked


def _has_own_addressing(kernel: Kernel) -> bool:
    """Whether it has a node, whose operands a target reads at addresses that no IR check covers."""
    stores = (x for x in kernel.accesses if isinstance(x, Store) and x.buffer.name != FAULT_RECORD)
    return bool(kernel.nodes) and all(store.mode == "set" for store in stores)


class _Checker:
    def __init__(self, selected: Selected, options: Options) -> None:
        self._selected, self._target, self._options = selected, selected.target, options
        self._survived: set[object] = set()
        self.faulted = threading.local()

    def launch(self, step: KernelStep, launch: Launcher, given: Sequence[Any]) -> None:
        case, own = Case.of(step.kernel, given, self._target.device), crash_recorder.current()
        launch = own.noting(launch, self._target, str(step))
        with contextlib.ExitStack() as stack:
            if step.built not in self._survived:  # A bundle for every launch would be too slow.
                stack.enter_context(
                    own.holding(self._bundle(step, case, f"the process died in {step}"))
                )
            self._try(step, case, launch)
            for buffer, tensor in zip(step.kernel.buffers, given, strict=False):
                if step.flat.roots[buffer] in step.fresh:
                    poison(tensor)
            launch(*given)
        self._survived.add(step.built)

    def _try(self, step: KernelStep, case: Case, launch: Launcher) -> None:
        guarded = Guarded(case, self._target)
        try:
            outputs = guarded.launch(launch)
        except Exception as error:
            problem: str | None = f"its launch failed: {error}"
        else:
            problem = guarded.stray_write()
            if problem is None and _has_own_addressing(step.kernel):
                problem = guarded.stray_read(launch)
        if problem is not None:
            message = f"{problem}\n  in {step}"
            raise TargetError(f"{message}\n  {self._saved(step, case, message)}")
        if case.met_bad_index(outputs) and self.faulted.advice is None:
            advice = self._saved(step, case, f"an index is out of range in {step}")
            self.faulted.advice = f"\n  in kernel {step.kernel.name}\n  {advice}"

    def _bundle(self, step: KernelStep, case: Case, message: str) -> Bundle:
        return step.bundle(case, message, self._selected, self._options)

    def _saved(self, step: KernelStep, case: Case, message: str) -> str:
        return self._bundle(step, case, message).keep(self._options)
