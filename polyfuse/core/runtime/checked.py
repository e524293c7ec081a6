"""Checked mode's launches: each is tried between fences first, and a fault leaves a bundle."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from polyfuse.core.errors import TargetError
from polyfuse.core.options import Options
from polyfuse.core.runtime import bundle
from polyfuse.core.runtime.cases import Case
from polyfuse.core.runtime.registry import Selected
from polyfuse.core.target.interface import Launcher, Runner


def runner(intercepted: Callable[[Any], Runner], selected: Selected, options: Options) -> Runner:
    """Given a compiled program's `intercepted`, the function that runs it in checked mode."""
    target, faulted = selected.target, threading.local()

    def saved(step: Any, case: Case, message: str) -> str:
        facts = bundle.circumstances(selected, options)
        settings = bundle.settings_of(step.built.schedule)
        kept = bundle.Bundle(step.kernel, case.stored(), message, facts, (), settings, step.sources)
        return kept.keep(options)

    def launch_checked(step: Any, launch: Launcher, given: Sequence[Any]) -> None:
        case, name = Case.of(step.kernel, given, target.device), step.kernel.name
        outputs, stray = case.launched(launch, target)
        if stray is not None:
            origin = next(reversed(step.kernel.origins), "an unknown operator")
            message = f"kernel {name} is wrong: {stray}\n  in {origin}"
            raise TargetError(f"{message}\n  {saved(step, case, message)}")
        if case.met_bad_index(outputs) and faulted.advice is None:
            advice = saved(step, case, f"kernel {name} met an index that is out of range")
            faulted.advice = f"\n  in kernel {name}\n  {advice}"
        launch(*given)
        target.synchronize()

    run = intercepted(launch_checked)

    def run_checked(inputs: list[Any]) -> Sequence[Any]:
        faulted.advice = None
        try:
            return run(inputs)
        except IndexError as error:
            if faulted.advice is None:
                raise
            raise IndexError(f"{error}{faulted.advice}") from None

    return run_checked
