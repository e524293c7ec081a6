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

from polyfuse.core.build.forks import calling
from polyfuse.core.capture.aot.eager_rules import with_one_count
from polyfuse.core.capture.aot.entry import report_eager, report_tangents
from polyfuse.core.capture.nodes import aten, source_lines
from polyfuse.core.errors import FallbackError, PolyfuseError, PolyfuseWarning
from polyfuse.core.torch_internals import dynamo
from polyfuse.core.torch_internals.dispatcher import has_tangents
from polyfuse.core.torch_internals.dynamo import is_plain_call, set_converter
from polyfuse.core.torch_internals.fakes import faked_as
from polyfuse.core.torch_internals.tensors import tree_is_leaf, tree_leaves

Function = Callable[..., Any]
_ARGUMENT_DEPTH = 3  # a frame's variables, `**kwargs`, and a batch that is a dict


class Listener(Protocol):
    """Receives Dynamo's events. `place` is a file and a line."""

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
    if dynamo.settings.compiled_autograd:
        return thorough
    entry, untraced = dynamo.entry_of(thorough), converter.untraced

    def call(*args: Any, **kwargs: Any) -> Any:
        prior, thread = set_converter(None), threading.get_ident()
        calling.append(thread)
        try:
            if has_tangents():
                report_tangents(tracing.strict or tracing.fullgraph)
                return function(*args, **kwargs)
            if is_plain_call():
                try:
                    set_converter(converter)
                    return entry(*args, **kwargs)
                except _NotCompiledYet:
                    set_converter(None)
                check(args, kwargs)
            return thorough(*args, **kwargs)
        except BaseException:
            untraced.pop(thread, None)
            raise
        finally:
            calling.remove(thread)
            set_converter(prior)
            if untraced and (cause := untraced.pop(thread, None)):
                advice = "and eager PyTorch raised no error that reached the caller"
                report_eager(
                    f"because tracing raised {cause}", advice, tracing.strict or tracing.fullgraph
                )

    functools.update_wrapper(call, thorough)
    converter.quick_caller = call.__code__
    dynamo.mark_as_decorated(call)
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
    elif not tree_is_leaf(value):
        parts = value if isinstance(value, (list, tuple)) else tree_leaves(value)
        for position, item in enumerate(parts):
            yield from named_tensors(f"{name}[{position}]", item, depth - 1)


class _NotCompiledYet(BaseException):
    """Raised before the function has begun, so the call can be made again."""


class _Converter:
    """Wraps Dynamo's frame converter, which is called only when no compiled code fits."""

    def __init__(self, convert: Any, tracing: Tracing) -> None:
        dynamo.share_compiled_code(self, convert)
        self.quick_caller: types.CodeType | None = None
        # For each thread whose call has left a frame to eager PyTorch, the error that tracing met.
        self.untraced: dict[int, str] = {}
        self._convert = convert
        self._tracing = tracing
        self._history = dynamo.History()
        self._versions: collections.Counter[types.CodeType] = collections.Counter()
        self._given_up: set[types.CodeType] = set()

    def __call__(self, frame: Any, *state: Any) -> dynamo.Converted:
        if sys._getframe(1).f_code is self.quick_caller:
            raise _NotCompiledYet
        code = frame.f_code
        if code in self._versions:  # torch.compiler.reset() may have dropped them.
            self._versions[code] = min(self._versions[code], dynamo.versions_of(code))
        if self._versions[code] >= dynamo.settings.recompile_limit:
            return self._give_up(code)
        with (
            dynamo.compile_lock,
            self._history.in_use(self._tracing.dynamic),
            self._listening(code),
            faked_as(aten.index.Tensor, with_one_count),
        ):
            self._expect_more_shapes(frame)
            try:
                result: dynamo.Converted = self._convert(frame, *state)
            except (dynamo.OperatorRefused, IndexError) as error:
                # An operator refused its fake arguments. Eager will too, with its own exception.
                self.untraced[threading.get_ident()] = dynamo.cause_of(error)
                return dynamo.run_eagerly()
            except dynamo.BackendFailed as error:
                if isinstance(cause := error.inner_exception, PolyfuseError):
                    raise cause from cause.__cause__
                raise
        self._versions[code] += dynamo.is_compiled(result)
        return result

    def _expect_more_shapes(self, frame: Any) -> None:
        """Make both dimensions of a matrix of tokens, or of its mask, dynamic once either changes.

        Dynamo would wait for the other to change too, and compile once more.
        """
        if self._history.knows(frame.f_code):
            for name, tensor in named_tensors("L", dict(frame.f_locals), _ARGUMENT_DEPTH):
                if tensor.dim() == 2 and not tensor.is_floating_point():
                    self._history.vary_all_if_changed(frame.f_code, name, tensor.shape)

    def _give_up(self, code: types.CodeType) -> dynamo.Converted:
        message = (
            f"{code.co_name} ({_place(code)}) has been compiled {self._versions[code]} times, so "
            "calls that fit none of its versions run in eager PyTorch. TORCH_LOGS=recompiles shows "
            "what changes; torch._dynamo.config.recompile_limit allows more versions."
        )
        if (
            self._tracing.strict
            or self._tracing.fullgraph
            or dynamo.settings.fail_on_recompile_limit_hit
        ):
            raise FallbackError(message.replace(" run in ", " would run in "))
        if code not in self._given_up:
            self._given_up.add(code)
            warnings.warn(message, PolyfuseWarning, stacklevel=1)
        return dynamo.run_without_compiling()

    @contextlib.contextmanager
    def _listening(self, code: types.CodeType) -> Iterator[None]:
        listener = self._tracing.listener
        if listener is None:
            yield
            return
        events = dynamo.LoggedEvents(code)
        yield
        for reason, place in events.graph_breaks():
            listener.graph_break(reason, place or _place(code))
        if not events.graph_breaks():
            for message in events.untraceable():
                listener.graph_break(f"{code.co_name} runs eagerly: {message}", _place(code))
        if self._versions[code]:
            cause = next(filter(None, events.failed_guards()), "a guard failed")
            listener.recompile(cause, _place(code))


def _context(backend: Function, tracing: Tracing) -> Any:
    if tracing.listener is not None:
        backend = functools.partial(_telling_lines, tracing.listener, backend)
    isolated = tracing.listener is not None
    return dynamo.compiler(backend, tracing.fullgraph, tracing.dynamic, isolated)


def _telling_lines(listener: Listener, backend: Function, graph: Any, inputs: Any) -> Any:
    for path, number in {line for node in graph.graph.nodes for line in source_lines(node)}:
        listener.source_line(path, int(number))
    return backend(graph, inputs)


def _place(code: types.CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"
