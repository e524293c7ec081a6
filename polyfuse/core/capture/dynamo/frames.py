"""Calling a Python function under Dynamo.

Dynamo keeps its compiled code, its recompile limit and its memory of changing sizes on the code
object, which all modules of one class share. Here the compiled code is still shared, but each
traced function has a limit and a memory of its own, and a call that compiles nothing skips the
bookkeeping of `torch.compile`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy, set_eval_frame
from torch._dynamo import config, convert_frame, eval_frame, pgo, utils
from torch._dynamo.exc import BackendCompilerFailed, TorchRuntimeError
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils import _pytree

from polyfuse.core.capture.aot.entry import report_eager, report_tangents
from polyfuse.core.capture.nodes import source_lines
from polyfuse.core.errors import FallbackError, PolyfuseError, PolyfuseWarning

Function = Callable[..., Any]
_ARGUMENT_DEPTH = 3  # a frame's variables, `**kwargs`, and a batch that is a dict
_NO_LIMIT = 1 << 30


class Listener(Protocol):
    """Hears what Dynamo does. `place` is a file and a line."""

    def source_line(self, path: str, number: int) -> None: ...

    def graph_break(self, reason: str, place: str) -> None: ...

    def recompile(self, reason: str, place: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Tracing:
    dynamic: bool | None = None
    fullgraph: bool = False
    strict: bool = False
    listener: Listener | None = None


def traced(
    function: Function,
    backend: Function,
    tracing: Tracing,
    check: Callable[[tuple[Any, ...], dict[str, Any]], None],
) -> Function:
    """`function`, compiled by `backend`. `check` sees the arguments of each call that compiles."""
    context = _context(backend, tracing)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    converter: Any = _Converter(context.callback, tracing)
    context.callback = converter
    thorough: Function = context(function)
    if config.compiled_autograd:
        return thorough
    entry = thorough._torchdynamo_orig_callable  # type: ignore[attr-defined]
    # Another backend that met the recompile limit here would have stopped all compiling of it.
    set_code_exec_strategy(entry.__code__, _strategy(FrameAction.DEFAULT))
    is_compiling, is_jit_tracing = torch.compiler.is_compiling, torch._C._is_tracing
    untraced = converter.untraced

    def call(*args: Any, **kwargs: Any) -> Any:
        prior = set_eval_frame(None)
        try:
            if forward_ad._current_level >= 0:
                report_tangents(tracing.strict or tracing.fullgraph)
                return function(*args, **kwargs)
            stance = eval_frame._stance
            if stance.stance == "default" and stance.backend is None:
                if not (is_compiling() or is_jit_tracing() or is_fx_symbolic_tracing()):
                    try:
                        set_eval_frame(converter)
                        return entry(*args, **kwargs)
                    except _NotCompiledYet:
                        set_eval_frame(None)
                    check(args, kwargs)
            return thorough(*args, **kwargs)
        except BaseException:
            untraced.pop(threading.get_ident(), None)
            raise
        finally:
            set_eval_frame(prior)
            if untraced and (cause := untraced.pop(threading.get_ident(), None)):
                advice = "and eager PyTorch raised no error that reached the caller"
                report_eager(
                    f"because tracing raised {cause}", advice, tracing.strict or tracing.fullgraph
                )

    functools.update_wrapper(call, thorough)
    converter.quick_caller = call.__code__
    eval_frame.skip_code(call.__code__)
    call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]
    return call


def named_tensors(name: str, value: Any, depth: int = 16) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a nest of containers, each with the expression that reaches it."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth == 0:  # A container may hold itself.
        return
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from named_tensors(f"{name}[{key!r}]", item, depth - 1)
    elif not _pytree.tree_is_leaf(value):
        parts = value if isinstance(value, (list, tuple)) else _pytree.tree_leaves(value)
        for position, item in enumerate(parts):
            yield from named_tensors(f"{name}[{position}]", item, depth - 1)


class _NotCompiledYet(BaseException):
    """Raised before the function has begun, so the call can be made again."""


class _Converter:
    """Stands before Dynamo's frame converter, which is called only when no compiled code fits."""

    def __init__(self, convert: Any, tracing: Tracing) -> None:
        # Dynamo follows this attribute to tell whose compiled code an entry is.
        self._torchdynamo_orig_backend = convert._torchdynamo_orig_backend
        self.quick_caller: types.CodeType | None = None
        # For each thread whose call has left a frame to eager PyTorch, the error that tracing met.
        self.untraced: dict[int, str] = {}
        self._convert = convert
        self._tracing = tracing
        self._sizes_seen: Any = collections.defaultdict(pgo.CodeState)
        self._versions: collections.Counter[types.CodeType] = collections.Counter()
        self._given_up: set[types.CodeType] = set()

    def __call__(self, frame: Any, *state: Any) -> ConvertFrameReturn:
        if sys._getframe(1).f_code is self.quick_caller:
            raise _NotCompiledYet
        code = frame.f_code
        if code in self._versions:  # torch.compiler.reset() may have dropped them.
            alive = len(eval_frame._debug_get_cache_entry_list(code))
            self._versions[code] = min(self._versions[code], alive)
        if self._versions[code] >= config.recompile_limit:
            return self._give_up(code)
        with convert_frame.compile_lock, self._own_state(), self._listening(code):
            self._expect_more_shapes(frame)
            try:
                result: ConvertFrameReturn = self._convert(frame, *state)
            except (TorchRuntimeError, IndexError) as error:
                # An operator refused its fake arguments. Eager will too, with its own exception.
                self.untraced[threading.get_ident()] = repr(str(error).partition("\n")[0])
                skip = _strategy(FrameAction.SKIP)
                return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
            except BackendCompilerFailed as error:
                if isinstance(cause := error.inner_exception, PolyfuseError):
                    raise cause from cause.__cause__
                raise
        self._versions[code] += result.guarded_code is not None
        return result

    def _expect_more_shapes(self, frame: Any) -> None:
        """A matrix of tokens, or its mask, that changes in one dimension will in the other too.

        Dynamo would wait to see that happen, and compile once more.
        """
        code = frame.f_code
        for known, state in self._sizes_seen.items():
            if (known.name, known.firstlineno) != (code.co_name, code.co_firstlineno):
                continue
            for name, tensor in named_tensors("L", dict(frame.f_locals), _ARGUMENT_DEPTH):
                seen = state.automatic_dynamic.get(name)
                if seen and not tensor.is_floating_point() and isinstance(seen.size, tuple):
                    if len(seen.size) == tensor.dim() == 2 and seen.size != tensor.shape:
                        seen.size = (pgo.auto_dynamic,) * 2

    def _give_up(self, code: types.CodeType) -> ConvertFrameReturn:
        message = (
            f"{code.co_name} ({_place(code)}) has been compiled {self._versions[code]} times, so "
            "calls that fit none of its versions run in eager PyTorch. TORCH_LOGS=recompiles shows "
            "what changes; torch._dynamo.config.recompile_limit allows more versions."
        )
        if self._tracing.strict or self._tracing.fullgraph or config.fail_on_recompile_limit_hit:
            raise FallbackError(message.replace(" run in ", " would run in "))
        if code not in self._given_up:
            self._given_up.add(code)
            warnings.warn(message, PolyfuseWarning, stacklevel=1)
        run_only = _strategy(FrameAction.RUN_ONLY)
        return ConvertFrameReturn(frame_exec_strategy=run_only, apply_to_code=False)

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[None]:
        changes: dict[str, Any] = {
            "recompile_limit": _NO_LIMIT,
            "accumulated_recompile_limit": _NO_LIMIT,
        }
        if (dynamic := self._tracing.dynamic) is not None:
            changes |= {
                "assume_static_by_default": not dynamic,
                "automatic_dynamic_shapes": dynamic,
            }
        shared, pgo._CODE_STATE = pgo._CODE_STATE, self._sizes_seen
        try:
            with config.patch(changes):
                yield
        finally:
            pgo._CODE_STATE = shared

    @contextlib.contextmanager
    def _listening(self, code: types.CodeType) -> Iterator[None]:
        listener = self._tracing.listener
        if listener is None:
            yield
            return
        known = len(utils.graph_break_reasons)
        skipped, failed = utils.counters["unimplemented"].copy(), len(utils.guard_failures[code])
        yield
        for reason in utils.graph_break_reasons[known:]:
            last = reason.user_stack[-1] if reason.user_stack else None
            place = f"{last.filename}:{last.lineno}" if last else _place(code)
            listener.graph_break(reason.reason, place)
        if len(utils.graph_break_reasons) == known:
            for message in utils.counters["unimplemented"] - skipped:
                listener.graph_break(f"{code.co_name} runs eagerly: {message}", _place(code))
        if self._versions[code]:
            causes = [str(failure) for failure in utils.guard_failures[code][failed:]]
            listener.recompile(next(filter(None, causes), "a guard failed"), _place(code))


def _context(backend: Function, tracing: Tracing) -> Any:
    keywords: dict[str, Any] = {"nopython": tracing.fullgraph, "dynamic": tracing.dynamic}
    can_isolate = hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id")
    if tracing.listener is not None:
        backend = functools.partial(_telling_lines, tracing.listener, backend)
        keywords |= {"isolate_recompiles": True} if can_isolate else {}
    return torch._dynamo.optimize(backend, **keywords)


def _telling_lines(listener: Listener, backend: Function, graph: Any, inputs: Any) -> Any:
    for path, number in {line for node in graph.graph.nodes for line in source_lines(node)}:
        listener.source_line(path, int(number))
    return backend(graph, inputs)


def _strategy(action: FrameAction) -> FrameExecStrategy:
    """The same action for a frame and for those that it calls."""
    return FrameExecStrategy(action, action)


def _place(code: types.CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"
