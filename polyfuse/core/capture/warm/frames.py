"""Dynamo's work on a frame, in the cache: a hit skips tracing altogether.

What is saved is the bytecode that Dynamo wrote, its guards, and checks that restate the guards for
another process. If the checks pass there, the guards are built anew on that process's objects, and
Dynamo is handed the result as if it had traced the frame.
"""

from __future__ import annotations

import contextvars
import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame, pgo, utils
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import DefaultsSource, ShapeEnvSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._guards import Guard, GuardsSet, TracingContext, tracing
from torch.utils._ordered_set import OrderedSet

from polyfuse.core.capture.warm import checks, graphs, setting
from polyfuse.core.capture.warm.portraits import Portraits, Unportable, is_stock, literal, names_in
from polyfuse.core.options import Options
from polyfuse.core.runtime import progress
from polyfuse.core.runtime.cache import Cache, key_of

_MOST_VERSIONS = 16
_GRAPH, _BUILTINS, _NAMED_TUPLE = "<graph>", "<builtins>", "<namedtuple>"
_OTHER_SETTING = "a version, an option or one of torch's switches has changed"
# All that the `__new__` of a named tuple uses of the globals that `collections` makes for it.
_NAMED_TUPLE_SCOPE = {"_tuple_new": tuple.__new__}


@dataclass
class _Notes:
    """What is heard while a frame is traced. `output` is Dynamo's `OutputGraph`."""

    ticket: graphs.Ticket | None = None
    output: Any = None
    guards: Sequence[Guard] = ()


_notes: contextvars.ContextVar[_Notes] = contextvars.ContextVar("notes")


def note(ticket: graphs.Ticket | None) -> None:
    """For the backend, to say where the graph of the frame that is being traced is kept."""
    if (notes := _notes.get(None)) is not None:
        notes.ticket, notes.output = ticket, InstructionTranslator.current_tx().output


@dataclass(frozen=True)
class Shortcut:
    """Stands before Dynamo's converter. `manner` is all else that decides how a frame is traced."""

    options: Options
    manner: str

    def hear_guards(self, guards: Iterable[Guard]) -> None:
        if (notes := _notes.get(None)) is not None:
            notes.guards = list(guards)

    def convert(
        self, frame: Any, frame_state: Any, convert: Callable[[], ConvertFrameReturn]
    ) -> ConvertFrameReturn:
        if not setting.is_wanted(self.options) or _is_skipped(frame.f_code):
            return convert()
        place = None
        with setting.attempt(f"skip the tracing of {frame.f_code.co_qualname}"):
            place = _Place(frame, self.options, self.manner)
            found = place.take(frame_state)
            setting.LOG.info("%s starts warm, with no tracing", frame.f_code.co_qualname)
            return found
        token = _notes.set(notes := _Notes())
        try:
            with progress.doing(f"tracing {frame.f_code.co_name}"):
                result = convert()
        finally:
            _notes.reset(token)
        if place is not None and notes.ticket is not None and result.guarded_code is not None:
            with setting.attempt(f"save the trace of {frame.f_code.co_qualname}"):
                place.save(result.guarded_code.code, notes.ticket, notes.output, notes.guards)
        return result


class _Place:
    """The saved versions of one frame's code: a list of stamps, and a record for each."""

    def __init__(self, frame: Any, options: Options, manner: str) -> None:
        self._frame, self._options, self._cache = frame, options, Cache(options.cache_dir)
        make = pgo.CodeId.make
        closure = [frame.closure] if "closure" in inspect.signature(make).parameters else []
        self._code_id = make(frame.f_code, *closure)
        # With the sizes seen so far in the key, the same calls get the same code, warm or cold.
        seen = pgo.get_code_state().get(self._code_id)
        history = sorted(map(str, seen.automatic_dynamic.items())) if seen else []
        # Many models enter by one wrapper's code, so what it wraps keeps them apart.
        owners = [x.__self__ if inspect.ismethod(x) else x for x in frame.f_locals.values()]
        kinds = [x.__qualname__ if inspect.isfunction(x) else type(x).__qualname__ for x in owners]
        home = Portraits().body(frame.f_code, frame.f_globals)
        self._key = key_of("frame", home, kinds, manner, history)

    @functools.cached_property
    def _setting(self) -> str:
        """Dynamo folds questions about the machine into constants, with no guard."""
        if torch._C._len_torch_dispatch_stack():
            raise Unportable("it runs under a dispatch mode")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise Unportable("it runs in a process group")
        hooks = [len(x) for name, x in vars(torch.nn.modules.module).items() if _is_hooks(name)]
        devices = [torch.cuda.device_count(), torch.xpu.device_count()]
        if torch.cuda.is_initialized():
            devices.append(torch.cuda.current_device())
        return key_of(setting.of_process(self._options), hooks, devices)

    def take(self, frame_state: Any) -> ConvertFrameReturn:
        """Raises `Unportable`, with what is wrong with the nearest version, if none fits."""
        reasons = []
        for stamp in self._cache.get(self._key) or ():
            if (record := self._cache.get(key_of(self._key, stamp))) is None:
                continue
            try:
                self._check(record)
                return self._restore(record, frame_state)
            except Exception as error:  # Reading a value that is no longer there, for one.
                reasons.append(str(error) if isinstance(error, Unportable) else repr(error))
        reasons.sort(key=_OTHER_SETTING.__eq__)
        raise Unportable(reasons[0] if reasons else "no trace of it is saved")

    def _check(self, record: dict[str, Any]) -> None:
        ticket = graphs.Ticket(**record["ticket"])
        if record["setting"] != self._setting:
            raise Unportable(_OTHER_SETTING)
        scope = _Globals(self._frame, record["globals"])
        witness = checks.Witness(self._frame.f_locals, scope, record["words"])
        for *question, answer in record["checks"]:
            if witness.answer(*question) != answer:
                raise Unportable(f"{question[0]} has changed")
        if ticket.target != setting.of_target(self._options, torch.device(ticket.device)):
            raise Unportable("the target has changed")

    def _restore(self, record: dict[str, Any], frame_state: Any) -> ConvertFrameReturn:
        frame, ticket = self._frame, graphs.Ticket(**record["ticket"])
        body, graph = self._cache.get_blob(record["body"]), graphs.recall(ticket.key, self._options)
        if body is None or graph is None or graph.stamp != ticket.stamp:
            raise Unportable("its graph is not in the cache")
        function = torch._dynamo.disable(graph.function(self._options, torch.device(ticket.device)))
        scope, names, cleanups = _Globals(frame, record["globals"]), {}, []
        try:
            for old, meaning in record["globals"].items():
                names[old] = f"__polyfuse_{uuid.uuid4().hex}"
                value = function if meaning == _GRAPH else scope[old]
                cleanups.append(utils.CleanupHook.create(frame.f_globals, names[old], value))
            with tracing(TracingContext(None)):  # Some of Dynamo's objects expect one.
                code, guards, ordered, layouts, sizes_seen = _Unpickler(body, names).load()
                manager = _guard_manager(frame, guards, ordered, layouts, record["checks"], names)
            if not manager.check(frame.f_locals):
                raise Unportable("the arguments share memory in another way")
        except BaseException:
            for cleanup in cleanups:
                cleanup()
            raise
        utils.CleanupManager.instance[code] = cleanups
        utils.orig_code_map[code] = frame.f_code
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(code)
        pgo.get_code_state()[self._code_id] = sizes_seen
        number = convert_frame.get_compile_id(frame_state)
        return wrap_guarded_code(
            GuardedCode(code, manager, number, f"Torch-Compiled Region: {number}")
        )

    def save(
        self, code: types.CodeType, ticket: graphs.Ticket, output: Any, guards: Sequence[Guard]
    ) -> None:
        frame = self._frame
        if not {"GLOBAL_STATE", "SHAPE_ENV"} <= set(map(checks.kind_of, guards)):
            raise Unportable("Dynamo did not show all of its guards")
        if output.compile_subgraph_reason.graph_break:
            raise Unportable("it has a graph break")
        if output.aotautograd_guards:
            raise Unportable("its inputs share memory")
        layouts = {
            source: {
                what: [n if type(n) is int else None for n in layout[what]]
                for what in ("size", "stride")
            }
            for source, layout in output.input_source_to_sizes_strides.items()
        }
        questions = checks.questions(guards, output.guard_on_key_order, layouts)
        words = checks.words_in(output.traced_code)
        witness = checks.Witness(frame.f_locals, frame.f_globals, words)
        answers = [(*question, witness.answer(*question)) for question in questions]
        witness.portraits.code(frame.f_code)
        for traced in output.traced_code:
            if not is_stock(traced) and traced not in witness.portraits.codes:
                raise Unportable(f"no guard leads to {traced.co_qualname}, which was traced")
        text = "\n".join([*names_in(code), *(question[0] for question in questions)])
        meanings = {
            **{alias: name for alias, name in output.import_sources.items() if alias in text},
            **{name: _meaning(name, frame) for name in output.installed_globals if name in text},
        }
        if list(meanings.values()).count(_GRAPH) != 1:
            raise Unportable("it does not have exactly one graph")
        body, sizes_seen = io.BytesIO(), pgo.get_code_state()[self._code_id]
        bare = [_bare(guard) for guard in guards if checks.kind_of(guard) != "SHAPE_ENV"]
        _Pickler(body, meanings).dump((code, bare, output.guard_on_key_order, layouts, sizes_seen))
        facts = {"setting": self._setting, "checks": answers, "words": words, "globals": meanings}
        # The same checks give the same stamp, so that a version replaces its older self.
        stamp = key_of(self._setting, ticket.target, [answer[1:] for answer in answers])
        record = {**facts, "ticket": asdict(ticket), "body": self._cache.put_blob(body.getvalue())}
        self._cache.put(key_of(self._key, stamp), record)
        others = [other for other in self._cache.get(self._key) or () if other != stamp]
        self._cache.put(self._key, [stamp, *others][:_MOST_VERSIONS])


def _is_skipped(code: types.CodeType) -> bool:
    """Dynamo is asked about its own frames too, and traces none but the wrapper for modules."""
    return is_stock(code) and not code.co_filename.endswith("external_utils.py")


def _is_hooks(name: str) -> bool:
    return name.startswith("_global_") and name.endswith("_hooks")


def _meaning(name: str, frame: Any) -> str:
    """What a global that Dynamo made up stands for: the graph, a module, or a known scope."""
    value = frame.f_globals[name]
    if name.startswith("__compiled_fn"):
        return _GRAPH
    if value is frame.f_builtins:
        return _BUILTINS
    if type(value) is dict and value.get("_tuple_new") is tuple.__new__:
        if value.keys() <= {*_NAMED_TUPLE_SCOPE, "__builtins__", "__name__"}:
            return _NAMED_TUPLE
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return value.__name__
    raise Unportable(f"its bytecode needs {name}")


class _Globals(dict[str, Any]):
    """A frame's globals, with those that Dynamo had made up for it in another process."""

    def __init__(self, frame: Any, meanings: dict[str, str]) -> None:
        self._frame, self._meanings = frame, meanings

    def __missing__(self, name: str) -> Any:
        if (meaning := self._meanings.get(name)) is None:
            return self._frame.f_globals[name]
        if meaning == _NAMED_TUPLE:
            return _NAMED_TUPLE_SCOPE
        return self._frame.f_builtins if meaning == _BUILTINS else importlib.import_module(meaning)


def _bare(guard: Guard) -> tuple[Any, Any]:
    """A guard's source and its maker, without the tensor that it was made for."""
    maker = guard.create_fn
    is_for_tensor = checks.kind_of(guard) == "TENSOR_MATCH"
    return guard.originating_source, getattr(maker, "func", maker) if is_for_tensor else maker


def _guard_manager(
    frame: Any, guards: list[Any], ordered: Any, layouts: Any, facts: Any, names: dict[str, str]
) -> Any:
    conditions = [expression for expression, fact, *_ in facts if fact == "truth"]
    for old, new in names.items():
        conditions = [condition.replace(repr(old), repr(new)) for condition in conditions]

    def sizes_fit(builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, checks.shape_scope())

    made = [Guard(source, maker) for source, maker in guards]
    if conditions:
        made.append(Guard(ShapeEnvSource(), sizes_fit))
    state = OutputGraphGuardsState(
        local_scope=frame.f_locals,
        global_scope=frame.f_globals,
        torch_function_mode_stack=[],
        guard_on_key_order=ordered,
        input_source_to_sizes_strides=layouts,
        dual_level=torch.autograd.forward_ad._current_level,
        functorch_layers=[],
        current_device=torch.utils._device.CURRENT_DEVICE,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=GuardsSet(OrderedSet(made)),
        _aotautograd_guards=[],
        skip_guards_check=True,
    )
    return CheckFunctionManager(frame.f_code, OutputGraphCommon(state)).guard_manager


class _Pickler(pickle.Pickler):
    """The names that Dynamo made up are left open, since they may be taken in another process."""

    def __init__(self, file: io.BytesIO, names: dict[str, str]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, item: Any) -> bytes | None:
        return item.encode() if type(item) is str and item in self._names else None

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.CodeType):
            literal([x for x in item.co_consts if not isinstance(x, types.CodeType)])
            return _code, (marshal.dumps(item.replace(co_consts=())), item.co_consts, item.co_names)
        if isinstance(item, DefaultsSource):  # Torch 2.11 cannot load its own pickle of one.
            return DefaultsSource, (item.base, item.idx_key, item.is_kw)
        if isinstance(item, (torch.Tensor, torch.nn.Module)):
            raise Unportable(f"a guard holds a {type(item).__name__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, names: dict[str, str]) -> None:
        super().__init__(io.BytesIO(content))
        self._names = names

    def persistent_load(self, name: bytes) -> str:
        return self._names[name.decode()]


def _code(bare: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(bare)
    return code.replace(co_consts=constants, co_names=names)
