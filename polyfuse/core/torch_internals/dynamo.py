"""Dynamo's frame evaluation, which `polyfuse.compile` enters more quickly than torch does."""

from __future__ import annotations

import collections
import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame as native
from torch._dynamo import (
    config,
    convert_frame,
    eval_frame,
    exc,
    pgo,
    utils,
)
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

Function = Callable[..., Any]
_NO_LIMIT = 1 << 30

# Users set the recompile limit and compiled autograd here, and expect any backend to obey.
settings = config
# Held for the whole of a compile. Whoever changes torch's tables for a trace must hold it too.
compile_lock = convert_frame.compile_lock
# Sets the converter that this thread's new frames go to, and gives the one before.
set_converter = native.set_eval_frame
# What a converter gives for a frame.
Converted = ConvertFrameReturn
# Raised by a converter when an operator refuses its fake arguments.
OperatorRefused = exc.TorchRuntimeError
# Raised by a converter around a backend's error, which is its `inner_exception`.
BackendFailed = exc.BackendCompilerFailed


def cause_of(refusal: Exception) -> str:
    """The operator's own error, which Dynamo keeps only as text, after the call that raised it."""
    quoted = re.search(r"\): got (.*)", str(refusal))
    return quoted[1] if quoted else repr(str(refusal).partition("\n")[0])


def compiler(backend: Function, fullgraph: bool, dynamic: bool | None, isolated: bool) -> Any:
    """Dynamo's decorator, whose `callback` is the frame converter that `torch.compile` hides."""
    keywords: dict[str, Any] = {"nopython": fullgraph, "dynamic": dynamic}
    if isolated and hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id"):
        keywords["isolate_recompiles"] = True
    return torch._dynamo.optimize(backend, **keywords)


def entry_of(decorated: Any) -> Any:
    """The function that a decorated one calls, once it has set its converter."""
    entry = decorated._torchdynamo_orig_callable
    # Another backend that met the recompile limit here would have stopped all compiling of it.
    native.set_code_exec_strategy(entry.__code__, _strategy(FrameAction.DEFAULT))
    return entry


def mark_as_decorated(function: Any) -> None:
    """Dynamo then does not trace the function, and an outer compile sees through it."""
    eval_frame.skip_code(function.__code__)
    function._torchdynamo_wrapper_id = id(function)


def share_compiled_code(converter: Any, original: Any) -> None:
    """Dynamo follows this attribute to tell whose compiled code an entry is."""
    converter._torchdynamo_orig_backend = original._torchdynamo_orig_backend


def is_plain_call() -> bool:
    """Whether the stance is the default and nothing else traces. If not, use the decorator."""
    stance = eval_frame._stance
    if stance.stance != "default" or stance.backend is not None:
        return False
    return not (torch.compiler.is_compiling() or torch._C._is_tracing() or is_fx_symbolic_tracing())


def versions_of(code: types.CodeType) -> int:
    """How many compiled versions the code still has."""
    return len(eval_frame._debug_get_cache_entry_list(code))


def is_compiled(result: Converted) -> bool:
    return result.guarded_code is not None


def run_eagerly() -> Converted:
    """A converter's result that runs this call, and all that it calls, eagerly this once."""
    return Converted(frame_exec_strategy=_strategy(FrameAction.SKIP), apply_to_code=False)


def run_without_compiling() -> Converted:
    """As `run_eagerly`, but code that is already compiled is used."""
    return Converted(frame_exec_strategy=_strategy(FrameAction.RUN_ONLY), apply_to_code=False)


def _strategy(action: FrameAction) -> FrameExecStrategy:
    """The same action for a frame and for those that it calls."""
    return FrameExecStrategy(action, action)


class History:
    """One function's memory of changing sizes. Dynamo keeps one for all that share code."""

    def __init__(self) -> None:
        self._states: Any = collections.defaultdict(pgo.CodeState)

    @contextlib.contextmanager
    def in_use(self, dynamic: bool | None) -> Iterator[None]:
        """Dynamo's recompile limits, which are shared likewise, are off meanwhile."""
        changes: dict[str, Any] = {
            "recompile_limit": _NO_LIMIT,
            "accumulated_recompile_limit": _NO_LIMIT,
        }
        if dynamic is not None:
            changes |= {
                "assume_static_by_default": not dynamic,
                "automatic_dynamic_shapes": dynamic,
            }
        shared, pgo._CODE_STATE = pgo._CODE_STATE, self._states
        try:
            with config.patch(changes):
                yield
        finally:
            pgo._CODE_STATE = shared

    def knows(self, code: types.CodeType) -> bool:
        return bool(self._records(code))

    def vary_all_if_changed(self, code: types.CodeType, name: str, shape: torch.Size) -> None:
        """If the tensor had another shape of this rank, compile for any size in each dimension."""
        for record in self._records(code):
            if (seen := record.get(name)) and isinstance(seen.size, tuple):
                if len(seen.size) == len(shape) and seen.size != shape:
                    seen.size = (pgo.auto_dynamic,) * len(shape)

    def _records(self, code: types.CodeType) -> list[Any]:
        return [
            state.automatic_dynamic
            for known, state in self._states.items()
            if (known.name, known.firstlineno) == (code.co_name, code.co_firstlineno)
        ]


class LoggedEvents:
    """The graph breaks and failed guards that Dynamo has logged since this was made.

    It reports none of them to a backend.
    """

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._breaks = len(utils.graph_break_reasons)
        self._skips = utils.counters["unimplemented"].copy()
        self._failures = len(utils.guard_failures[code])

    def graph_breaks(self) -> list[tuple[str, str | None]]:
        """Each one's reason, and its file and line if they are known."""
        found = []
        for reason in utils.graph_break_reasons[self._breaks :]:
            last = reason.user_stack[-1] if reason.user_stack else None
            found.append((reason.reason, f"{last.filename}:{last.lineno}" if last else None))
        return found

    def untraceable(self) -> list[str]:
        """Dynamo's messages about what it could not trace."""
        return list(utils.counters["unimplemented"] - self._skips)

    def failed_guards(self) -> list[str]:
        return [str(failure) for failure in utils.guard_failures[self._code][self._failures :]]
