"""Asking a target for a schedule's sources."""

from __future__ import annotations

from polyfuse.core.errors import BuildError, PolyfuseError
from polyfuse.core.ir.kernel import described
from polyfuse.core.target.interface import Schedule, Source, Target


def emit(target: Target, schedule: Schedule) -> list[Source]:
    """An exception in the target's emitter, or a result that is no `Source`, is a `BuildError`."""
    name = f"{type(target).__name__}.emit"
    try:
        sources = [target.emit(launch) for launch in schedule]
    except PolyfuseError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}\n  in {described(schedule[-1].kernel)}"
        raise BuildError(f"{name} raised {problem}") from error
    if wrong := [type(source).__name__ for source in sources if not isinstance(source, Source)]:
        raise BuildError(f"{name} gave a {wrong[0]}, and must give a polyfuse.sdk.Source")
    return sources
