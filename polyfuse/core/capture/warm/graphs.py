"""Compiled graphs in the cache, where a hit skips AOTAutograd and all after it.

AOTAutograd's description of its run-time wrappers is kept beside the serialised programs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.core.build import builds
from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot import entry
from polyfuse.core.capture.attempts import LOG, Uncacheable, attempt
from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.steady_sizes import steady_values
from polyfuse.core.capture.warm.keys import graph_key
from polyfuse.core.driver import serialise
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.errors import BuildError
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.runtime import serialised
from polyfuse.core.runtime.executable import Use
from polyfuse.core.runtime.variants import Condition
from polyfuse.core.target.interface import Runner
from polyfuse.core.torch_internals import aot_cache
from polyfuse.core.torch_internals.fakes import real_tensors
from polyfuse.core.torch_internals.tensors import storage_id

Function = Callable[..., Any]
# One of AOTAutograd's graphs: its program and any variant, and the variant's conditions.
_Graph = tuple[Sequence[tuple[serialised.Serialised, Use]], Sequence[Condition]]


@dataclasses.dataclass(frozen=True)
class Saved:
    """`wrappers` is AOTAutograd's description, pickled; None if they have nothing to do."""

    programs: Sequence[_Graph]
    wrappers: bytes | None
    size_guards: str | None
    mutated: Collection[int]

    def function(self, options: Options, device: torch.device) -> Function:
        with real_tensors():
            forward, *backward = (_restored(program, options, device) for program in self.programs)
            if self.wrappers is None:
                return lambda *arguments: forward([*arguments])
            wrappers = aot_cache.unpickled(self.wrappers)
        wrapped = wrappers.around(forward, *backward)
        return lambda *arguments: wrapped([*arguments])


def _restored(graph: _Graph, options: Options, device: torch.device) -> Runner:
    selected, programs = registry.select(options.target, device), []
    for saved, use in graph[0]:
        results = builds.build_all(selected, serialised.sources_of(saved), options)
        launchers = [result for result in results if not isinstance(result, BuildError)]
        if len(launchers) < len(results):
            raise Uncacheable("a kernel can no longer be built")
        programs.append(serialise.restore(saved, iter(launchers), selected, options, use))
    return entry.boxed_variants(programs, graph[1])


class Slot:
    """The cache entry for one of Dynamo's graphs."""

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
        # A graph with a variant is kept apart for each value of the sizes that the variant fixes.
        self._variant_key = key_of(self._key, steady_values(module))
        values = map(nodes.example, module.graph.find_nodes(op="placeholder"))
        self._sizes = aot_cache.Sizes(list(values))
        memories = [storage_id(x) for x in inputs if isinstance(x, torch.Tensor)]
        self._shares_memory = len(set(memories)) < len(memories)
        self._programs: list[_Graph | None] = []
        self._wrappers: aot_cache.Wrappers | None = None
        self._outcome: tuple[bool, Collection[int]] | None = None

    def take(self) -> tuple[Function, Collection[int]] | None:
        """The saved function and the inputs that it writes, if it is good for these sizes."""
        if (saved := self._recall()) is None:
            LOG.info("the cache has no graph that makes these calls in this setting")
            return None
        function = saved.function(self._options, self._device)
        if not self._sizes.assume(saved.size_guards):
            return None
        LOG.info("a graph starts warm")
        return function, saved.mutated

    def programs(self) -> list[Runner]:
        """The forward and backward programs that `take` would give, for `verify` to check."""
        saved = self._recall()
        with real_tensors():
            found = saved.programs if saved else ()
            return [_restored(program, self._options, self._device) for program in found]

    def _recall(self) -> Saved | None:
        content = self._cache.get_blob(self._variant_key) or self._cache.get_blob(self._key)
        if content is None:
            return None
        with real_tensors():
            saved: Saved = pickle.loads(content)
        return saved if self._sizes.meet(saved.size_guards) else None

    def listening(self) -> contextlib.AbstractContextManager[Callable[[Function], Function]]:
        """Capture AOTAutograd's wrappers. Gives a decorator to apply to the forward compiler."""

        def receive(wrappers: aot_cache.Wrappers) -> None:
            self._wrappers = wrappers

        return aot_cache.describing(self._key, receive)

    def mark(self, run: Runner) -> None:
        aot_cache.mark_cached(run, self._key)

    def is_new(self) -> bool:
        """True only the first time that this is asked of a graph, by any process."""
        key = key_of("seen", self._key)
        seen = self._cache.get(key)
        self._cache.put(key, True)
        return not seen

    def add(
        self,
        programs: Sequence[CompiledProgram],
        conditions: Sequence[Condition],
        is_ordinary: bool,
    ) -> None:
        """Note the forward or inference graph, and then any backward one."""
        self._programs.append(None)
        with attempt("save a program"), real_tensors():
            if not (is_ordinary and all(map(self._is_savable, programs))):
                raise Uncacheable("it runs Python code, or was not built as planned")
            saved = [
                (serialise.serialised(x), dataclasses.replace(x.use, eager=None)) for x in programs
            ]
            self._programs[-1] = saved, conditions
        self._save()

    def _is_savable(self, compiled: CompiledProgram) -> bool:
        plain = all(type(x) is torch.Tensor for x in compiled.use.constants)
        here = compiled.selected is registry.select(self._options.target, self._device)
        return plain and here and serialise.is_savable(compiled)

    def finish(self, is_direct: bool, mutated: Collection[int]) -> None:
        """A training graph is saved once its backward has been compiled too."""
        self._outcome = is_direct, tuple(mutated)
        self._save()

    def _save(self) -> None:
        if self._outcome is None or self._wrappers is None:
            return
        (is_direct, mutated), wrappers = self._outcome, self._wrappers
        with attempt("save a graph"), real_tensors():
            if len(self._programs) < 1 + wrappers.has_backward:
                return
            programs = [program for program in self._programs if program is not None]
            if len(programs) < len(self._programs):
                raise Uncacheable("one of its programs could not be saved")
            if mutated and self._shares_memory:
                raise Uncacheable("it writes to its inputs, some of which share memory")
            if wrappers.reshapes_an_input:
                raise Uncacheable("it reshapes an input in place")  # The key saw only the result.
            pickled = None if is_direct else wrappers.pickled()
            saved = Saved(programs, pickled, wrappers.size_guards, mutated)
            has_variant = any(conditions for _, conditions in programs)
            self._cache.put_blob(
                pickle.dumps(saved), self._variant_key if has_variant else self._key
            )
        self._programs, self._wrappers = [], None
