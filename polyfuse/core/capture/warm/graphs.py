"""Compiled graphs in the cache, keyed by Dynamo's graph: a hit skips AOTAutograd and all after it.

AOTAutograd can already describe its run-time wrappers, for Inductor's cache. It is made to do so
here, and its description is kept in Polyfuse's cache, beside images of the programs.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from polyfuse.core.capture import entry, nodes
from polyfuse.core.capture.warm import graph_keys, setting
from polyfuse.core.capture.warm.portraits import Unportable
from polyfuse.core.errors import BuildError
from polyfuse.core.options import Options
from polyfuse.core.runtime import builds, image, registry
from polyfuse.core.runtime.cache import Cache, key_of
from polyfuse.core.runtime.compiler import CompiledProgram
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Runner

Function = Callable[..., Any]
_AOT_CACHE: Any = autograd_cache.AOTAutogradCache


@dataclasses.dataclass(frozen=True)
class Ticket:
    """Names one saved graph. Another, for other sizes, may replace it under the same `key`."""

    key: str
    stamp: str
    device: str
    target: str


@dataclasses.dataclass(frozen=True)
class Saved:
    """`wrappers` is AOTAutograd's description, pickled; None if they have nothing to do."""

    stamp: str
    programs: Sequence[tuple[image.Image, Use]]
    wrappers: bytes | None
    size_guards: str | None
    mutated: Collection[int]

    def function(self, options: Options, device: torch.device) -> Function:
        with unset_fake_temporarily():
            forward, *backward = (_restored(*program, options, device) for program in self.programs)
            if self.wrappers is None:
                return lambda *arguments: forward([*arguments])
            description = pickle.loads(self.wrappers)
        description.compiled_fw = _Ready(forward)
        if backward:
            facts, run = description.compiled_bw, torch._dynamo.disable(backward[0])
            description.compiled_bw = _Ready(
                run, facts.backward_state_indices, facts.num_symints_saved_for_bw_
            )
        wrapped = description.wrap_post_compile([], description.sanitized_aot_config, {})
        return lambda *arguments: wrapped([*arguments])


@dataclasses.dataclass(frozen=True)
class _Ready:
    """What AOTAutograd takes for a compiled graph that waits to be loaded."""

    run: Runner
    backward_state_indices: Sequence[int] = ()
    num_symints_saved_for_bw_: int = 0

    def load(self, inputs: Any) -> Runner:
        return self.run

    def post_compile(self, run: Runner, settings: Any) -> Runner:
        return run


def _restored(saved: image.Image, use: Use, options: Options, device: torch.device) -> Runner:
    selected = registry.select(options.target, device)
    results = builds.build_all(selected, image.sources_of(saved), options)
    launchers = [result for result in results if not isinstance(result, BuildError)]
    if len(launchers) < len(results):
        raise Unportable("a kernel can no longer be built")
    return entry.boxed(image.RestoredProgram(saved, iter(launchers), selected, options, use))


def cacheable(compiler: Function) -> Function:
    """AOTAutograd describes its wrappers only for a forward compiler of this class."""
    return SerializableAOTDispatchCompiler(object, compiler)  # type: ignore[type-var]


def recall(key: str, options: Options) -> Saved | None:
    content = Cache(options.cache_dir).get_blob(key)
    with unset_fake_temporarily():
        saved: Saved | None = content and pickle.loads(content)  # type: ignore[assignment]
    return saved


class Slot:
    """The place in the cache for one of Dynamo's graphs."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], options: Options, device: torch.device
    ) -> None:
        self._options, self._device = options, device
        target = setting.of_target(options, device)
        key = key_of(setting.of_process(options), target, graph_keys.graph_key(module, [*inputs]))
        self.ticket = Ticket(key, uuid.uuid4().hex, str(device), target)
        values = map(nodes.example, module.graph.find_nodes(op="placeholder"))
        self._sizes = _AOT_CACHE._filter_backed_symints(list(values))
        self._shares_memory = graph_keys.shares_memory([*inputs])
        self._programs: list[tuple[image.Image, Use] | None] = []
        self._description: Any = None
        self._outcome: tuple[bool, Collection[int]] | None = None

    def take(self) -> tuple[Function, Collection[int]] | None:
        """The saved function and the inputs that it writes, if it is good for these sizes."""
        if (saved := recall(self.ticket.key, self._options)) is None:
            return None
        guards, hints = saved.size_guards, [size.node.hint for size in self._sizes]
        if guards and not _AOT_CACHE._get_shape_env().evaluate_guards_expression(guards, hints):
            return None
        function = saved.function(self._options, self._device)
        # On symbolic sizes, this adds them to Dynamo's guards.
        if guards and not _AOT_CACHE._get_shape_env().evaluate_guards_expression(
            guards, self._sizes
        ):
            return None
        self.ticket = dataclasses.replace(self.ticket, stamp=saved.stamp)
        return function, saved.mutated

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """AOTAutograd finds nothing in its own cache, and sends here what it would save there."""
        _divert_saving()
        key = _Diverted(self.ticket.key)
        key.receiver = self._described
        with contextlib.ExitStack() as stack:
            stack.enter_context(autograd_config.patch(_OWN_CACHE))
            stack.enter_context(_replaced(autograd_cache, "autograd_cache_key", (key, [])))
            stack.enter_context(_replaced(_AOT_CACHE, "_lookup", None))
            yield

    def is_new(self) -> bool:
        """True only the first time that this is asked of a graph, by any process."""
        cache, key = Cache(self._options.cache_dir), key_of("seen", self.ticket.key)
        seen = cache.get(key)
        cache.put(key, True)
        return not seen

    def add(self, compiled: CompiledProgram, run: Runner, is_ordinary: bool) -> None:
        """Note the forward or inference program, and then any backward one."""
        run._fx_graph_cache_key = self.ticket.key  # type: ignore[attr-defined]
        self._programs.append(None)
        with setting.attempt("save a program"), unset_fake_temporarily():
            plain = all(type(x) is torch.Tensor for x in compiled.use.constants)
            here = compiled.selected is registry.select(self._options.target, self._device)
            if not (is_ordinary and plain and here and image.is_savable(compiled)):
                raise Unportable("it runs Python code, or was not built as planned")
            use = dataclasses.replace(compiled.use, eager=None)
            self._programs[-1] = image.image_of(compiled), use

    def finish(self, is_direct: bool, mutated: Collection[int]) -> None:
        """A training graph is saved once its backward has been compiled too."""
        self._outcome = is_direct, tuple(mutated)
        self._save()

    def _described(self, description: Any) -> None:
        self._description = description
        self._save()

    def _save(self) -> None:
        if self._outcome is None or self._description is None:
            return
        (is_direct, mutated), description = self._outcome, copy.copy(self._description)
        programs = [program for program in self._programs if program is not None]
        expected = 1 if description.compiled_bw is None else 2
        with setting.attempt("save a graph"), unset_fake_temporarily():
            if not len(programs) == len(self._programs) == expected:
                raise Unportable("one of its programs could not be saved")
            if mutated and self._shares_memory:
                raise Unportable("it writes to its inputs, some of which share memory")
            if any(facts.mutates_metadata for facts in description.runtime_metadata.input_info):
                raise Unportable("it reshapes an input in place")  # The key saw only the result.
            guards, description.guards_expr = description.guards_expr, None
            description.aot_joint_graph_str = None
            description.aot_forward_graph_str = description.aot_backward_graph_str = None
            description.runtime_metadata = copy.copy(description.runtime_metadata)
            # Nothing here overwrites a saved tensor, so `retain_graph` need never be refused.
            description.runtime_metadata.bw_donated_idxs = []
            wrappers = None if is_direct else pickle.dumps(description)
            saved = Saved(self.ticket.stamp, programs, wrappers, guards, mutated)
            Cache(self._options.cache_dir).put_blob(pickle.dumps(saved), self.ticket.key)
        self._programs, self._description = [], None


_OWN_CACHE = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": False,
}


class _Diverted(str):
    receiver: Callable[[Any], None]


@functools.cache
def _divert_saving() -> None:
    """For good, since a backward is compiled at any later time. Others' keys go on as before."""
    usual = _AOT_CACHE.save

    def save(key: str, description: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(key, _Diverted):
            key.receiver(description)
        else:
            usual(key, description, *args, **kwargs)

    _AOT_CACHE.save = staticmethod(save)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, result: Any) -> Iterator[None]:
    usual = vars(owner)[name]
    setattr(owner, name, lambda *args, **kwargs: result)
    try:
        yield
    finally:
        setattr(owner, name, usual)
