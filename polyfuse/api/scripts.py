"""Running an unchanged script, while watching all that it compiles."""

from __future__ import annotations

import contextlib
import functools
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import polyfuse
from polyfuse.api.compiling import Watcher, compile_with, watched_compile
from polyfuse.api.default import redirected
from polyfuse.api.settings import KEYWORDS, Settings


def run_script(
    path: str,
    is_module: bool,
    arguments: Sequence[str],
    watcher: Watcher,
    finish: Callable[[int], int],
) -> int:
    """Run it as `python` would. However it ends, `finish` turns its exit status into ours."""
    process, exit_now = os.getpid(), os._exit

    def exit_after_finishing(status: int) -> None:
        exit_now(finish(status) if os.getpid() == process else status)

    home = os.getcwd() if is_module else os.path.dirname(os.path.abspath(path))
    with (
        _replaced(polyfuse, "compile", watched_compile(watcher)),
        _replaced(torch, "compile", redirected(functools.partial(_watched_torch_compile, watcher))),
        _replaced(sys, "argv", [path, *arguments]),
        _replaced(sys, "path", [home, *sys.path]),
        _replaced(os, "_exit", exit_after_finishing),
    ):
        try:
            earlier = set(threading.enumerate())
            status = _status_of(path, is_module)
            while running := [x for x in set(threading.enumerate()) - earlier if _is_awaited(x)]:
                running[0].join()
        except KeyboardInterrupt:  # A training loop is often ended so, and its report is wanted.
            status = 130
    return finish(status)


def _status_of(path: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(path, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _is_awaited(thread: threading.Thread) -> bool:
    """Whether to wait for a thread: not for a daemon, nor an executor's, which ends with Python."""
    work = getattr(thread, "_target", None) or thread
    return not thread.daemon and not str(getattr(work, "__module__", "")).startswith("concurrent.")


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def _watched_torch_compile(watcher: Watcher, model: Any, **keywords: Any) -> Any:
    options = {k: v for k, v in (keywords["options"] or {}).items() if k in KEYWORDS}
    settings = Settings.resolve({x: keywords.get(x) for x in ("dynamic", "fullgraph")} | options)
    compiled = compile_with(model, settings, watcher)
    # This wraps a module as torch.compile does, so `_orig_mod` and checkpoints are as usual.
    return torch.compiler.disable(compiled) if isinstance(model, torch.nn.Module) else compiled
