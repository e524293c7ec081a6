"""Compiled graphs in the cache, where a hit skips AOTAutograd and all after it.

AOTAutograd can already describe its run-time wrappers, for Inductor's cache. It is made to do so
here, and its description is kept in Polyfuse's cache, beside the serialised programs.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from polyfuse.core.build import builds
from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot import entry
from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.warm.attempts import LOG, Uncacheable, attempt
from polyfuse.core.capture.warm.keys import graph_key
from polyfuse.core.driver import serialise
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.errors import BuildError
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.runtime import serialised
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Runner

Function = Callable[..., Any]
_AOT_CACHE: Any = autograd_cache.AOTAutogradCache


@dataclasses.dataclass(frozen=True)
class Saved:
    """`wrappers` is AOTAutograd's description, pickled; None if they have nothing to do."""

    programs: Sequence[tuple[serialised.Serialised, Use]]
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


def _restored(
    saved: serialised.Serialised, use: Use, options: Options, device: torch.device
) -> Runner:
    selected = registry.select(options.target, device)
    results = builds.build_all(selected, serialised.sources_of(saved), options)
    launchers = [result for result in results if not isinstance(result, BuildError)]
    if len(launchers) < len(results):
        raise Uncacheable("a kernel can no longer be built")
    return entry.boxed(serialise.restore(saved, iter(launchers), selected, options, use))


class Slot:
    """The place in the cache for one of Dynamo's graphs."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        run: DryRun,
        options: Options,
        device: torch.device,
    ) -> None:
        self._options, self._device = options, device
        self._key, self._cache = (
            graph_key(module, inputs, run, options, device),
            Cache(options.cache_dir),
        )
        values = map(nodes.example, module.graph.find_nodes(op="placeholder"))
        self._sizes = _AOT_CACHE._filter_backed_symints(list(values))
        self._shapes = _AOT_CACHE._get_shape_env()
        memories = [x.untyped_storage()._cdata for x in inputs if isinstance(x, torch.Tensor)]
        self._shares_memory = len(set(memories)) < len(memories)
        self._programs: list[tuple[serialised.Serialised, Use] | None] = []
        self._description: Any = None
        self._outcome: tuple[bool, Collection[int]] | None = None

    def take(self) -> tuple[Function, Collection[int]] | None:
        """The saved function and the inputs that it writes, if it is good for these sizes."""
        if (saved := self._recall()) is None:
            LOG.info("the cache has no graph that makes these calls in this setting")
            return None
        function = saved.function(self._options, self._device)
        if not self._meets(saved, self._sizes):  # On symbolic sizes, this adds Dynamo's guards.
            return None
        LOG.info("a graph starts warm")
        return function, saved.mutated

    def programs(self) -> list[Runner]:
        """The forward and backward programs that `take` would give, for `verify` to check."""
        saved = self._recall()
        with unset_fake_temporarily():
            found = saved.programs if saved else ()
            return [_restored(*program, self._options, self._device) for program in found]

    def _recall(self) -> Saved | None:
        if (content := self._cache.get_blob(self._key)) is None:
            return None
        with unset_fake_temporarily():
            saved: Saved = pickle.loads(content)
        return saved if self._meets(saved, [size.node.hint for size in self._sizes]) else None

    def _meets(self, saved: Saved, sizes: Sequence[Any]) -> bool:
        guards = saved.size_guards
        return not guards or self._shapes.evaluate_guards_expression(guards, sizes)

    @contextlib.contextmanager
    def listening(self) -> Iterator[Callable[[Function], Function]]:
        """AOTAutograd finds nothing in its own cache, and sends here what it would save there.

        It does that only for a forward compiler that has passed through the function given here.
        """
        usual_save = _AOT_CACHE.save

        def save(key: str, description: Any, *args: Any, **kwargs: Any) -> None:
            if key == self._key:
                self._description = description
            else:  # Another thread may be compiling a backward graph with Inductor.
                usual_save(key, description, *args, **kwargs)

        with (
            autograd_config.patch(_OWN_CACHE),
            _replaced(autograd_cache, "autograd_cache_key", lambda *_, **__: (self._key, [])),
            _replaced(_AOT_CACHE, "_lookup", lambda *_, **__: None),
            _replaced(_AOT_CACHE, "save", save),
        ):
            yield lambda compiler: SerializableAOTDispatchCompiler(object, compiler)  # type: ignore[type-var]

    def mark(self, run: Runner) -> None:
        """AOTAutograd describes only functions that claim to be in a cache."""
        run._fx_graph_cache_key = self._key  # type: ignore[attr-defined]

    def is_new(self) -> bool:
        """True only the first time that this is asked of a graph, by any process."""
        key = key_of("seen", self._key)
        seen = self._cache.get(key)
        self._cache.put(key, True)
        return not seen

    def add(self, compiled: CompiledProgram, is_ordinary: bool) -> None:
        """Note the forward or inference program, and then any backward one."""
        self._programs.append(None)
        with attempt("save a program"), unset_fake_temporarily():
            plain = all(type(x) is torch.Tensor for x in compiled.use.constants)
            here = compiled.selected is registry.select(self._options.target, self._device)
            if not (is_ordinary and plain and here and serialise.is_savable(compiled)):
                raise Uncacheable("it runs Python code, or was not built as planned")
            use = dataclasses.replace(compiled.use, eager=None)
            self._programs[-1] = serialise.serialised(compiled), use
        self._save()

    def finish(self, is_direct: bool, mutated: Collection[int]) -> None:
        """A training graph is saved once its backward has been compiled too."""
        self._outcome = is_direct, tuple(mutated)
        self._save()

    def _save(self) -> None:
        if self._outcome is None or self._description is None:
            return
        (is_direct, mutated), description = self._outcome, copy.copy(self._description)
        with attempt("save a graph"), unset_fake_temporarily():
            if len(self._programs) < (1 if description.compiled_bw is None else 2):
                return
            programs = [program for program in self._programs if program is not None]
            if len(programs) < len(self._programs):
                raise Uncacheable("one of its programs could not be saved")
            if mutated and self._shares_memory:
                raise Uncacheable("it writes to its inputs, some of which share memory")
            if any(facts.mutates_metadata for facts in description.runtime_metadata.input_info):
                raise Uncacheable("it reshapes an input in place")  # The key saw only the result.
            guards, description.guards_expr = description.guards_expr, None
            description.aot_joint_graph_str = None
            description.aot_forward_graph_str = description.aot_backward_graph_str = None
            wrappers = None if is_direct else pickle.dumps(description)
            saved = Saved(programs, wrappers, guards, mutated)
            self._cache.put_blob(pickle.dumps(saved), self._key)
        self._programs, self._description = [], None


_OWN_CACHE = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": False,
    # It describes a training graph when the backward compiler returns, which must be at once.
    "force_non_lazy_backward_lowering": True,
}


@contextlib.contextmanager
def _replaced(owner: Any, name: str, function: Function) -> Iterator[None]:
    usual = vars(owner)[name]
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, usual)
