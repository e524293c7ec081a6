"""Making a fork wait for other threads' compiles, so that the child can compile too.

A compile holds locks, and changes much of PyTorch's global state until it ends. In a child, which
has only the thread that forked, it would never end. But a compile may be waiting for that very
thread, so the fork does not wait for a stalled compile, and the child undoes its changes as far as
it can.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from polyfuse.core.torch_internals import dynamo_state

STANDSTILL_SECONDS = 10.0
_POLL_SECONDS = 0.02
_DRAIN_POLLS = 50

_compiling: set[int] = set()  # threads
_entrance = threading.RLock()
# A thread for each call of a compiled function that is under way.
calling: list[int] = []


class _Fork(threading.local):
    """The state that the before-fork hook passes to the after-fork hooks."""

    def __init__(self) -> None:
        self.locks = contextlib.ExitStack()
        self.interrupts = False


_fork = _Fork()


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Make other threads' forks wait, for work that Dynamo's lock may not cover."""
    thread = threading.get_ident()
    if thread in _compiling:
        yield
        return
    try:
        with _entrance:
            _compiling.add(thread)
        yield
    finally:
        _compiling.discard(thread)


def _before() -> None:
    if not _must_wait(_frames(sys._getframe())[1:]):
        return
    _fork.interrupts = True
    seen: set[int] = set()
    last_news = time.monotonic()
    while not _keep_compiles_out():
        if news := _positions() - seen:
            seen |= news
            last_news = time.monotonic()
        elif time.monotonic() - last_news > STANDSTILL_SECONDS:
            return
        time.sleep(_POLL_SECONDS)
    _fork.interrupts = False


def _must_wait(stack: list[FrameType]) -> bool:
    """Whether a fork must wait: not if it is `subprocess`'s, or the compiling thread's own."""
    if stack and stack[0].f_globals.get("__name__") == "subprocess":
        return False
    return not _is_compiling(threading.get_ident(), stack)


def _keep_compiles_out() -> bool:
    """Take the locks if the compiles end soon. Otherwise let go, since they may need them."""
    with contextlib.ExitStack() as locks:
        for lock in filter(None, [dynamo_state.compile_lock(), _entrance]):
            if not lock.acquire(timeout=_POLL_SECONDS):
                return False
            locks.callback(lock.release)
        for _ in range(_DRAIN_POLLS):
            if _is_importing_anywhere():
                return False
            if not _compiling:
                _fork.locks = locks.pop_all()
                return True
            time.sleep(_POLL_SECONDS)
    return False


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _stacks() -> dict[int, list[FrameType]]:
    return {thread: _frames(frame) for thread, frame in sys._current_frames().items()}


def _is_importing(stack: list[FrameType]) -> bool:
    """Whether a thread holds import locks, as the first compile does for seconds."""
    names = (f.f_locals.get("name") for f in stack if f.f_code.co_name == "_find_and_load")
    return any(str(name).partition(".")[0] in ("polyfuse", "torch") for name in names)


def _is_importing_anywhere() -> bool:
    return any(map(_is_importing, _stacks().values()))


def _is_compiling(thread: int, stack: list[FrameType]) -> bool:
    return thread in _compiling or dynamo_state.is_tracing(stack) or _is_importing(stack)


def _positions() -> set[int]:
    """A hash of each compiling thread's stack.

    A thread that polls or spins soon shows no new one.
    """
    return {
        hash(tuple((id(frame.f_code), frame.f_lasti) for frame in stack))
        for thread, stack in _stacks().items()
        if _is_compiling(thread, stack)
    }


def _after() -> None:
    _fork.locks.close()
    _fork.interrupts = False


def _after_in_child() -> None:
    global _entrance
    interrupted = _fork.interrupts
    _after()
    _entrance = threading.RLock()
    _compiling.intersection_update({threading.get_ident()})
    if interrupted:
        dynamo_state.abandon_compile()
        # Before Python 3.12, such a property holds one lock for all objects while it is computed.
        for found in gc.get_objects():
            if type(found) is functools.cached_property and hasattr(found, "lock"):
                found.lock = threading.RLock()
    if set(calling) - {threading.get_ident()}:
        calling[:] = [thread for thread in calling if thread == threading.get_ident()]
        dynamo_state.drop_guards()


# These modules' fork hooks take locks that a compile needs. Hooks registered later run earlier.
importlib.import_module("logging")
importlib.import_module("concurrent.futures.thread")
os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
