"""The `torch.compile` backend: AOTAutograd splits a graph, and each part is compiled."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from polyfuse.core.build import builds, progress
from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot import entry
from polyfuse.core.capture.aot.activations import marked_activations
from polyfuse.core.capture.aot.attention_regions import fix_head_sizes
from polyfuse.core.capture.aot.complex_pairs import split_complex
from polyfuse.core.capture.aot.decompositions import decomposition_table
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole
from polyfuse.core.capture.aot.partition import partition
from polyfuse.core.capture.aot.saved_outputs import watch_saved_results
from polyfuse.core.capture.attempts import attempt
from polyfuse.core.capture.dynamo.guards import guard_assumptions, guard_offsets
from polyfuse.core.capture.dynamo.overlap import guard_overlap
from polyfuse.core.capture.eager import refusals
from polyfuse.core.capture.eager.dry_run import DryRun, dry_run
from polyfuse.core.capture.higher_order import entry as higher_order
from polyfuse.core.capture.higher_order.refusal import FirstOrderOnly, first_order_only
from polyfuse.core.capture.higher_order.tracing import Operand, tracing
from polyfuse.core.capture.inner_results import inner_results, refusing_inner_gradients
from polyfuse.core.capture.rewrites import writes
from polyfuse.core.capture.rewrites.flex import write_out_flex_attention
from polyfuse.core.capture.rewrites.returned_views import return_views_apart
from polyfuse.core.capture.rewrites.sliced_rows import slice_before_matmuls
from polyfuse.core.capture.rewrites.softmax_forms import simplify_softmaxes
from polyfuse.core.capture.rewrites.unused import keep_unused
from polyfuse.core.capture.steady_sizes import steady_symbols, worth_fixing
from polyfuse.core.capture.translate.state import State
from polyfuse.core.capture.translate.translator import Translator
from polyfuse.core.driver.compiler import CompiledProgram, compile_program
from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.inductor_options import translated
from polyfuse.core.ir.index import Size
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.runtime.executable import Use
from polyfuse.core.runtime.variants import Condition, conditions_of
from polyfuse.core.target.interface import Runner, Target
from polyfuse.core.torch_internals import aot_autograd
from polyfuse.core.torch_internals.dispatcher import has_tangents
from polyfuse.core.torch_internals.fakes import real_tensors

if TYPE_CHECKING:
    from polyfuse.core.capture.warm.graphs import Slot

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
    return Backend(Options.resolve(translated(mode, options)))(module, example_inputs)


@dataclass(frozen=True)
class Backend:
    """A backend with its options resolved. `observer` is called with each graph and its kind."""

    options: Options
    device: torch.device | None = None
    observer: Observer | None = None

    __name__ = "polyfuse"

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        guard_assumptions(module)
        if has_tangents():
            entry.report_tangents(self.options.strict)
            return module.forward
        rewrite_traced(module, self.options, self.device)
        run = DryRun(uncacheable=["a dry run that failed"])
        with attempt("run the graph on fake tensors"):
            run = dry_run(module, example_inputs, decomposition_table(self.options))
        if (refused := refusals.broken_rule(run.calls)) is not None:
            return entry.refusing(module.forward, refused.operator, self.options.strict)
        if writes.writes_to_expanded_input(module, run) or writes.writes_to_overlapping_windows(
            run
        ):
            cause = "when it writes to an expanded input, or to windows that overlap"
            entry.report_eager(cause, "clone that", self.options.strict)
            return module.forward
        any_order = self.options.higher_order and higher_order.needs_gradients(module)
        slot = None if any_order else self._slot(module, example_inputs, run)
        found, cached, obstacle = None, [], None
        with attempt("take a graph from the cache"), first_order_only(None):
            if slot is not None and self.observer is None:
                found = slot.take()
            elif slot is not None:  # An observer needs a fresh compile, and the cached one too.
                looked_up, slot = slot, None
                cached = looked_up.programs()
        if found is None:  # A cached graph has already passed these checks.
            refused = refusals.refused_by_kernel(run.calls, decomposition_table(self.options))
            if refused is not None:
                return entry.refusing(module.forward, refused.operator, self.options.strict)
        guard_offsets(module, example_inputs, run, writes.rewrite_writes(module, run))
        keep_unused(module, run, self.options.eager_random)
        sources = inner_results(module, run)
        with_views = return_views_apart(module, run)
        if any_order:
            try:
                found = higher_order.compile_for_any_order(module, example_inputs, run, self._pure)
            except FirstOrderOnly as refusal:
                (obstacle,) = refusal.args
        if found is None:
            simplify_softmaxes(module, run)
            slice_before_matmuls(module, run)
            with progress.doing("decomposing operators"), self._preparing(module, slot):
                with first_order_only(obstacle):
                    found = self._split_and_compile(module, example_inputs, slot, cached)
        function, mutated = found
        if not all(x.in_one_storage for x in guard_overlap(module, example_inputs, mutated)):
            cause = "when it writes to memory that two of its tensors share without being views"
            entry.report_eager(cause, "clone one of them", self.options.strict)
            return with_views(module.forward)
        if entry.tracks_gradients(example_inputs):
            function = entry.direct_in_training(function)
        return refusing_inner_gradients(with_views(function), sources)

    def _slot(self, module: GraphModule, inputs: Sequence[Any], run: DryRun) -> Slot | None:
        if not (self.options.checked or torch.compiler.config.force_disable_caches):
            with attempt("look a graph up in the cache"):
                # It needs `aot_cache`, any of whose private names may be gone from torch.
                from polyfuse.core.capture.warm.graphs import Slot

                return Slot(module, inputs, run, self.options, main_device(module, self.device))
        return None

    def _preparing(self, module: GraphModule, slot: Slot | None) -> Any:
        """Run the target's `prepare` meanwhile, for a large graph that is likely to be new."""
        if len(module.graph.nodes) < _LARGE_GRAPH or slot is None or not slot.is_new():
            return contextlib.nullcontext()
        with real_tensors():
            selected = registry.select(self.options.target, main_device(module, self.device))
        return builds.preparing(selected.target, self.options)

    def _split_and_compile(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        slot: Slot | None,
        cached: list[Runner],
    ) -> tuple[Callable[..., Any], Collection[int]]:
        """The function, and the inputs that it may write."""
        names = [
            _NAME_NOISE.sub("", node.name)[-NAME_LENGTH:].strip("_")
            for node in module.graph.find_nodes(op="placeholder")
        ]
        inference: list[tuple[Runner, CompiledProgram]] = []
        stored, steady = dict(enumerate(cached)), steady_symbols(module)

        def compile_now(kind: str, graph: GraphModule) -> Runner:
            is_backward = kind == "backward"
            with progress.doing(f"lowering the {kind} graph"):
                given = () if is_backward else names
                programs, conditions, warned = self._compile(
                    graph, kind, given, stored.get(is_backward), steady
                )
            run = entry.boxed_variants(programs, conditions)
            if slot is not None:
                slot.add(programs, conditions, is_ordinary=not warned)
            if kind == "inference":
                inference.append((run, programs[0]))
            return run

        def compiler(kind: str, graph: GraphModule, inputs: Sequence[Any]) -> Runner:
            # A backward pass may never run. With symbolic sizes it may add guards, so cannot wait.
            if kind == "backward" and not any(isinstance(x, torch.SymInt) for x in inputs):
                run = entry.deferred(functools.partial(compile_now, kind, graph))
            else:
                run = compile_now(kind, graph)
            if slot is not None:
                slot.mark(run)
            return run

        forward: Any = functools.partial(compiler, "forward")
        target = _target(self.options, main_device(module, self.device))
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_operators_whole())
            with attempt("have AOTAutograd describe its wrappers"):
                forward = stack.enter_context(slot.listening())(forward) if slot else forward
            wrapped = aot_autograd.backend_of(
                inference_compiler=functools.partial(compiler, "inference"),
                fw_compiler=forward,
                bw_compiler=functools.partial(compiler, "backward"),
                partition_fn=functools.partial(partition, self.options, target),
                decompositions=decomposition_table(self.options),
                keep_inference_input_mutations=True,
            )(module, example_inputs)
        if (facts := aot_autograd.graph_facts()) is None:
            return wrapped, ()
        facts.donate_nothing()  # A program copies what it is to overwrite, if that is kept.
        mutated = _mutated(facts, example_inputs)
        shortcut = entry.direct(*inference[0], facts, example_inputs) if inference else None
        if slot is not None:
            slot.finish(shortcut is not None, mutated)
        return shortcut or wrapped, mutated

    def _pure(self, module: GraphModule, operands: Sequence[Operand], kind: str) -> Runner:
        """Compile an ATen graph that has no writes, and whose gradient is another's concern."""
        with progress.doing(f"lowering the {kind} graph"), tracing() as mode, torch.no_grad():
            given = [x.made(tracked=False) for x in operands]
            table = decomposition_table(self.options)
            graph, _ = aot_autograd.inference_graph(module, given, mode, table)
        (program,), _, _ = self._compile(graph, "inference", (), None, frozenset())
        run = entry.boxed(program)
        # AOTAutograd orders effects, such as the checks of `linalg.inv`, by passing tokens along.
        tokens = [None] * (len(graph.graph.find_nodes(op="placeholder")) - len(operands))
        return (lambda inputs: run(tokens + inputs)[len(tokens) :]) if tokens else run

    def _compile(
        self,
        module: GraphModule,
        kind: str,
        names: Sequence[str],
        cached: Runner | None,
        steady: frozenset[Any],
    ) -> tuple[list[CompiledProgram], list[Condition], bool]:
        """The program and any variant, when that applies, and whether the user was warned."""
        device = main_device(module, self.device)
        target = _target(self.options, device)
        if kind == "inference":
            fix_head_sizes(module.graph, target)
        elif kind == "forward":
            watch_saved_results(module)
        split_complex(module)

        def compiled(fixed: Mapping[Any, Size]) -> tuple[CompiledProgram, State]:
            translator = Translator(module, device, target, self.options)
            for formula, size in fixed.items():
                translator.state.sizes.fix(formula, size.hint)
            program, state = translator.program(names), translator.state
            use = replace(_use(module, kind, tuple(state.constants)), eager=module)
            use = replace(use, values=state.values, cached=cached) if self.observer else use
            with real_tensors():
                selected = registry.select(self.options.target, device)
                return compile_program(program, selected, self.options, use), state

        general, state = compiled({})
        fixed, programs = worth_fixing(general.program, state.sizes, steady), [general]
        if fixed:
            programs.append(compiled(fixed)[0])
            values = ", ".join(f"{size.name} = {size.hint}" for size in fixed.values())
            general.has_variant = True
            general.notes.append(f"the {kind} graph is for {values}; other sizes run a general one")
        for dtype in state.lacking:
            message = f"the {general.selected.name!r} target has no {dtype} on this device, so"
            advice = "operators on it run in eager PyTorch; convert those tensors, as with .float()"
            warnings.warn(f"{message} {advice}", PolyfuseWarning, stacklevel=1)
        if self.observer is not None:
            for program in programs:
                self.observer(program, kind)
        return programs, conditions_of(general.program.inputs, fixed.values()), bool(state.lacking)


def rewrite_traced(module: GraphModule, options: Options, device: torch.device | None) -> None:
    """What must be done before AOTAutograd expands operators and chooses their kernels."""
    write_out_flex_attention(module)
    _target(options, main_device(module, device)).rewrite_traced(module)


def _target(options: Options, device: torch.device) -> Target:
    with real_tensors():
        return registry.select(options.target, device).target


def _mutated(facts: aot_autograd.GraphFacts, inputs: Sequence[Any]) -> Collection[int]:
    """The inputs of Dynamo's graph that may be written."""
    merged = facts.inputs != len(inputs)  # Overlapping inputs have become one.
    return range(len(inputs)) if facts.written and merged else facts.written


def main_device(module: GraphModule, preferred: torch.device | None) -> torch.device:
    """The device of the graph's tensors; an accelerator, if some are on one."""
    found: dict[torch.device, None] = {}
    for node in module.graph.nodes:
        for value in nodes.example_leaves(node):
            if isinstance(value, torch.Tensor) and value.device.type != "meta":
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
        return Use(
            constants, frozenset(kept), is_backward=True, activations=marked_activations(module)
        )
    if (facts := aot_autograd.graph_facts()) is None:
        return Use(constants)
    outputs = len(nodes.returned(module))
    saved = range(facts.first_saved, outputs) if kind == "forward" else ()
    return Use(constants, facts.stable, frozenset(saved))
