"""Handing work to other threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def submitted(pool: ThreadPoolExecutor, work: Callable[..., _T], *arguments: object) -> Future[_T]:
    """Submit to the pool, or run here if it refuses, as it does once the main thread has ended."""
    with contextlib.suppress(RuntimeError):
        return pool.submit(work, *arguments)
    done: Future[_T] = Future()
    try:
        done.set_result(work(*arguments))
    except Exception as error:
        done.set_exception(error)
    return done
