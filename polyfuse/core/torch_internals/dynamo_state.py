"""Dynamo's global state, as a fork and a reset must deal with it.

Nothing here imports torch: a module that is not imported yet has no state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType, SimpleNamespace
from typing import Any

_CONVERTER, _FX = "torch._dynamo.convert_frame", "torch.fx._symbolic_trace"
# The variables that change what a later call or compile does, with their values at rest.
_AT_REST: dict[str, dict[str, object]] = {
    "torch.compiler": {"_is_compiling_flag": False, "_is_exporting_flag": False},
    _FX: {"_is_fx_tracing_flag": False, "CURRENT_PATCHER": None},
    "torch.fx.experimental.proxy_tensor": {"_CURRENT_MAKE_FX_TRACER": None},
    "torch.fx.traceback": {"should_preserve_node_meta": False},
}


def compile_lock() -> Any:
    """The reentrant lock that is held for the whole of each frame's compile, or None."""
    return getattr(sys.modules.get(_CONVERTER), "compile_lock", None)


def is_tracing(stack: Iterable[FrameType]) -> bool:
    return any(frame.f_globals.get("__name__") == _CONVERTER for frame in stack)


def abandon_compile() -> None:
    """In a forked child, undo what a thread that was left behind would have undone."""
    if (lock := compile_lock()) is not None:
        lock._at_fork_reinit()
    if (patcher := getattr(sys.modules.get(_FX), "CURRENT_PATCHER", None)) is not None:
        patcher.revert_all_patches()  # FX replaces methods of nn.Module while it traces.
    for name, values in _AT_REST.items():
        if (module := sys.modules.get(name)) is not None:
            vars(module).update(values)


def drop_guards() -> None:
    """In a forked child, forget compiled frames, whose guards another thread may have locked.

    Dynamo waits for the GIL with their mutex held, so a fork is likely to find it locked.
    """
    if (lock := compile_lock()).acquire(blocking=False):
        lock.release()
    else:  # A fork by `subprocess` does not wait for the thread that holds it.
        lock._at_fork_reinit()
    sys.modules["torch._dynamo"].reset_code_caches()


def call_at_next_reset(key: int, function: Callable[[], None]) -> None:
    """Dynamo calls `reset` on each of its cached backends, and then forgets them."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None)
    if backends is not None and key not in backends:
        backends[key] = SimpleNamespace(reset=function)
