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
from unittest import mock

import torch

import polyfuse
from polyfuse.api.compiling import Watcher, compile_with
from polyfuse.api.settings import Settings
from polyfuse.core.errors import PolyfuseError


def run_script(
    path: str, arguments: Sequence[str], watcher: Watcher, finish: Callable[[int], int]
) -> int:
    """Run it as `python` would. However it ends, `finish` turns its exit status into ours."""
    if not os.path.exists(path):
        raise PolyfuseError(f"there is no script {path}")
    process, exit_now = os.getpid(), os._exit

    def exit_after_finishing(status: int) -> None:
        exit_now(finish(status) if os.getpid() == process else status)

    search_path = [os.path.dirname(os.path.abspath(path)), *sys.path]
    with (
        _redirected(watcher),
        mock.patch.multiple(sys, argv=[path, *arguments], path=search_path),
        mock.patch.object(os, "_exit", exit_after_finishing),
    ):
        try:
            earlier = set(threading.enumerate())
            status = _status_of(path)
            while running := [x for x in set(threading.enumerate()) - earlier if _is_awaited(x)]:
                running[0].join()
        except KeyboardInterrupt:  # A training loop is often ended so, and its report is wanted.
            status = 130
    return finish(status)


def _status_of(path: str) -> int:
    try:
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
def _redirected(watcher: Watcher) -> Iterator[None]:
    torch_compile = torch.compile

    def watched(model: Callable[..., Any] | None = None, **keywords: Any) -> Any:
        settings = Settings.resolve(keywords)
        compiling = functools.partial(compile_with, settings=settings, watcher=watcher)
        return compiling if model is None else compiling(model)

    @functools.wraps(torch_compile)
    def watched_if_ours(model: Any = None, **keywords: Any) -> Any:
        named = keywords.get("backend") == "polyfuse"
        if keywords.get("disable") or not (named or keywords.get("backend") is None):
            return torch_compile(model, **keywords)
        kept = {name: keywords.get(name) for name in ("dynamic", "fullgraph", "mode")}
        if model is None:
            return functools.partial(watched_if_ours, **keywords)
        # The options of a call that names no backend are Inductor's.
        compiled = watched(model, **(kept | ((named and keywords.get("options")) or {})))
        # This wraps a module as torch.compile does, so `_orig_mod` and checkpoints are as usual.
        return torch.compiler.disable(compiled) if isinstance(model, torch.nn.Module) else compiled

    with mock.patch.object(polyfuse, "compile", watched):
        with mock.patch.object(torch, "compile", watched_if_ours):
            yield
