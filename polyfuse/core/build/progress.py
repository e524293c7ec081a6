"""A progress line for long compiles, shown only on a terminal."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator

from polyfuse.core.build import forks

QUIET_SECONDS = 3.0
_TICK_SECONDS = 0.25
_WIDTH = 79
_ERASE = "\r\x1b[K"

Activity = str | Callable[[], str]
_activities: contextvars.ContextVar[list[Activity]] = contextvars.ContextVar("activities")


@contextlib.contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Show an activity; the innermost is named.

    When the outermost ends, the line is cleared and waiting forks go on.
    """
    with contextlib.ExitStack() as stack:
        if (activities := _activities.get(None)) is None:
            stack.enter_context(forks.held_off())
            activities = []
            stack.callback(_activities.reset, _activities.set(activities))
            if _is_terminal():
                stack.enter_context(_ticking(activities))
        activities.append(activity)
        stack.callback(activities.pop)
        yield


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


@contextlib.contextmanager
def _ticking(activities: list[Activity]) -> Iterator[None]:
    start, ended, terminal = time.monotonic(), threading.Event(), sys.stderr

    def tick() -> None:
        if ended.wait(QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, ValueError):
            while not ended.is_set():
                for activity in activities[-1:]:
                    text = activity if isinstance(activity, str) else activity()
                    line = f"polyfuse: {time.monotonic() - start:.0f} s, {text}"
                    shown = "".join(filter(str.isprintable, line))[:_WIDTH]
                    # Ending at the margin, so that a warning writes over the line, not after it.
                    print(f"{_ERASE}{shown}\r", end="", file=terminal, flush=True)
                ended.wait(_TICK_SECONDS)
            print(_ERASE, end="", file=terminal, flush=True)

    ticker = threading.Thread(target=tick, name="polyfuse-progress", daemon=True)
    ticker.start()
    try:
        yield
    finally:
        ended.set()
        ticker.join()
