"""The `torch.compile` backend: AOTAutograd splits a graph, and each part is compiled."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from polyfuse.core.capture import entry, nodes
from polyfuse.core.capture.attention import simplify_masks
from polyfuse.core.capture.decompositions import decomposition_table
from polyfuse.core.capture.dispatch import keeping_operators_whole
from polyfuse.core.capture.flex import write_out_flex_attention
from polyfuse.core.capture.overlap import guard_overlap
from polyfuse.core.capture.partition import partition
from polyfuse.core.capture.translate import Translator
from polyfuse.core.capture.warm import frames, graphs, setting
from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.options import Options
from polyfuse.core.runtime import builds, progress, registry
from polyfuse.core.runtime.compiler import CompiledProgram, compile_program
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Capabilities, Runner

Observer = Callable[[CompiledProgram, str], None]

_NAME_NOISE = re.compile(r"^l_(fn_+)?(self_+)?|(modules|parameters|buffers)_|_$", re.IGNORECASE)
NAME_LENGTH = 40
_LARGE_GRAPH = 200


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The entry point of `torch.compile(backend="polyfuse")`."""
    given = {**(options or {}), **({"mode": mode} if mode else {})}
    return Backend(Options.resolve(given))(module, example_inputs)


@dataclass(frozen=True)
class Backend:
    """A backend with its options settled. `observer` hears of each graph, and of its kind."""

    options: Options
    device: torch.device | None = None
    observer: Observer | None = None

    __name__ = "polyfuse"

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        slot = found = None
        if self.observer is None and setting.is_wanted(self.options):
            with setting.attempt("find a graph in the cache"):
                device = main_device(module, self.device)
                slot = graphs.Slot(module, example_inputs, self.options, device)
                found = slot.take()
        if found is None:
            with progress.doing("decomposing operators"), self._preparing(module, slot):
                found = self._split_and_compile(module, example_inputs, slot)
        function, mutated = found
        guard_overlap(module, example_inputs, mutated)
        frames.note(slot.ticket if slot else None)
        return function

    def _preparing(self, module: GraphModule, slot: graphs.Slot | None) -> Any:
        """Only for a graph that takes a while to lower, and whose kernels are likely to be new."""
        if len(module.graph.nodes) < _LARGE_GRAPH or slot is None or not slot.is_new():
            return contextlib.nullcontext()
        with unset_fake_temporarily():
            selected = registry.select(self.options.target, main_device(module, self.device))
        return builds.preparing(selected.target, self.options)

    def _split_and_compile(
        self, module: GraphModule, example_inputs: Sequence[Any], slot: graphs.Slot | None
    ) -> tuple[Callable[..., Any], Collection[int]]:
        """The function, and the inputs that it may write."""
        names = [
            _NAME_NOISE.sub("", node.name)[-NAME_LENGTH:].strip("_")
            for node in module.graph.find_nodes(op="placeholder")
        ]
        rewrite_attention(module, self.options)
        inference: list[tuple[Runner, CompiledProgram]] = []

        def compile_as(kind: str) -> Callable[[GraphModule, Sequence[Any]], Runner]:
            def compile_graph(graph: GraphModule, _: Sequence[Any]) -> Runner:
                with progress.doing(f"lowering the {kind} graph"):
                    program, warned = self._compile(
                        graph, kind, () if kind == "backward" else names
                    )
                run = entry.boxed(program)
                if slot is not None:
                    slot.add(program, run, is_ordinary=not warned)
                if kind == "inference":
                    inference.append((run, program))
                return run

            return compile_graph

        forward = compile_as("forward")
        capabilities = functools.partial(_capabilities, self.options)
        compiler = aot_autograd(
            inference_compiler=compile_as("inference"),
            fw_compiler=graphs.cacheable(forward) if slot else forward,
            bw_compiler=compile_as("backward"),
            partition_fn=functools.partial(partition, self.options, capabilities),
            decompositions=decomposition_table(self.options),
            keep_inference_input_mutations=True,
        )
        with keeping_operators_whole(), slot.listening() if slot else contextlib.nullcontext():
            wrapped = compiler(module, example_inputs)
        context = torch._guards.TracingContext.try_get()
        if context is None or (metadata := context.fw_metadata) is None:
            return wrapped, ()
        mutated = _mutated(metadata, example_inputs)
        shortcut = entry.direct(*inference[0], metadata, example_inputs) if inference else None
        if slot is not None:
            slot.finish(shortcut is not None, mutated)
        return shortcut or wrapped, mutated

    def _compile(
        self, module: GraphModule, kind: str, names: Sequence[str]
    ) -> tuple[CompiledProgram, bool]:
        """The program, and whether the user was warned about it."""
        device = main_device(module, self.device)
        translator = Translator(module, device, _capabilities(self.options, device), self.options)
        program = translator.program(names)
        use = replace(_use(module, kind, tuple(translator.constants)), eager=module)
        use = replace(use, values=translator.values) if self.observer else use
        with unset_fake_temporarily():
            selected = registry.select(self.options.target, device)
            compiled = compile_program(program, selected, self.options, use)
        for dtype in translator.lacking:
            message = f"the {selected.name!r} target has no {dtype} on this device, so operators on"
            advice = "it run in eager PyTorch; convert those tensors, as with .float()"
            warnings.warn(f"{message} {advice}", PolyfuseWarning, stacklevel=1)
        if self.observer is not None:
            self.observer(compiled, kind)
        return compiled, bool(translator.lacking)


def rewrite_attention(module: GraphModule, options: Options) -> None:
    """What must be done before AOTAutograd chooses attention's kernels."""
    write_out_flex_attention(module)
    simplify_masks(module, lambda device: _capabilities(options, device).dense_attention_masks)


def _capabilities(options: Options, device: torch.device) -> Capabilities:
    with unset_fake_temporarily():
        return registry.select(options.target, device).target.capabilities()


def _mutated(metadata: Any, inputs: Sequence[Any]) -> Collection[int]:
    """The inputs of Dynamo's graph that may be written."""
    written = [n for n, facts in enumerate(metadata.input_info) if facts.mutates_data]
    merged = len(metadata.input_info) != len(inputs)  # Overlapping inputs have become one.
    return range(len(inputs)) if written and merged else written


def main_device(module: GraphModule, preferred: torch.device | None) -> torch.device:
    """The device of the graph's tensors; an accelerator, if some are on one."""
    found: dict[torch.device, None] = {}
    for node in module.graph.nodes:
        for value in nodes.example_leaves(node):
            if isinstance(value, torch.Tensor):
                found[value.device] = None
    host = torch.device("cpu")
    if preferred in found:
        return preferred
    return next((device for device in found if device != host), host)


def _use(module: GraphModule, kind: str, constants: tuple[Any, ...]) -> Use:
    """How AOTAutograd will call the graph."""
    inputs = module.graph.find_nodes(op="placeholder")
    if kind == "backward":
        kept = [i for i, node in enumerate(inputs) if not node.name.startswith("tangents")]
        return Use(constants, stable=frozenset(kept), is_backward=True)
    context = torch._guards.TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata:
        return Use(constants)
    outputs = len(nodes.returned(module))
    saved = range(metadata.num_forward, outputs) if kind == "forward" else ()
    return Use(constants, frozenset(metadata.static_input_indices), frozenset(saved))
