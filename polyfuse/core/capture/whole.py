"""Tracing a whole model to one inference graph, with `torch.export`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import LocalSource
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.decompositions import decomposition_table
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole
from polyfuse.core.capture.backend import NAME_LENGTH, main_device, rewrite_attention
from polyfuse.core.capture.eager import refusals
from polyfuse.core.capture.eager.dry_run import dry_run
from polyfuse.core.capture.rewrites import writes
from polyfuse.core.capture.rewrites.draws import keep_draws
from polyfuse.core.capture.translate.translator import Translator
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.program import Program
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Capabilities

# Torch 2.14's way to state a limit. These texts are shown to users.
_OWN_MINIMUM = re.compile(r"^(L\[[^]]*\]) == torch\.sym_min\((\d+), \1\)$")
_EXTENT = re.compile(r"L\['(\d+) (\d+)'\]")


@dataclass(frozen=True)
class WholeGraph:
    """Each of `inputs` is an argument's number, or a weight's name and value."""

    module: GraphModule
    inputs: Sequence[int | tuple[str, Any]]
    results: int
    written: frozenset[int]  # arguments
    device: torch.device
    options: Options
    fake_arguments: Sequence[torch.Tensor]

    def lowered(self, capabilities: Capabilities) -> tuple[Program, list[Any]]:
        """The program, and its constants."""
        names = [
            f"input{x}" if isinstance(x, int) else re.sub(r"\W", "_", x[0][-NAME_LENGTH:])
            for x in self.inputs
        ]
        translator = Translator(self.module, self.device, capabilities, self.options)
        with _any_sizes():
            program = translator.program(names)
        outputs = program.outputs[: self.results]
        return Program(program.inputs, program.steps, outputs), translator.state.constants

    def shapes(self) -> list[list[int | None]]:
        """The arguments' shapes, with None for an extent that varies."""
        return [[_static(extent) for extent in x.shape] for x in self.fake_arguments]

    def conditions(self) -> list[str]:
        """All that tracing and lowering have assumed, in Python about `shapes[argument][dim]`."""
        extents: dict[str, Any] = {
            f"{number} {dimension}": extent
            for number, tensor in enumerate(self.fake_arguments)
            for dimension, extent in enumerate(tensor.shape)
            if _static(extent) is None
        }
        if not extents:
            return []
        shapes = next(iter(extents.values())).node.shape_env
        with _any_sizes():
            guards = shapes.produce_guards(list(extents.values()), list(map(LocalSource, extents)))
        guards = [_OWN_MINIMUM.sub(r"\1 <= \2", guard) for guard in guards]
        return [_EXTENT.sub(r"shapes[\1][\2]", guard) for guard in guards]


def note_lines_of(function: Any) -> None:
    """Tracing records the lines of `forward` methods alone, unless it can be told of others."""
    if (register := getattr(torch.fx.proxy, "_register_stack_trace_anchor", None)) is not None:
        register(function)


def trace(
    model: torch.nn.Module,
    arguments: Sequence[torch.Tensor],
    dynamic: Sequence[Sequence[int]],
    device: torch.device | None,
    options: Options,
) -> WholeGraph:
    """`dynamic` has, for each argument, the dimensions that may vary."""
    varying = tuple({d: Dim.AUTO(min=1) for d in dimensions} for dimensions in dynamic)
    with torch.no_grad(), _any_sizes():
        shapes = (varying,) if any(varying) else None
        try:
            exported = torch.export.export(
                model, (*arguments,), dynamic_shapes=shapes, strict=False
            )
        except GuardOnDataDependentSymNode as error:
            raise PolyfuseError(
                "cannot export a model whose Python code branches on the values in a tensor; write "
                "the branch with torch.where or torch.cond (the error above shows where it is)"
            ) from error
        fakes = [nodes.example(node) for node in exported.graph.find_nodes(op="placeholder")]
        module, metadata = _functional(exported.graph_module, fakes, options)
        _guard_squeezes(exported.graph_module)
    state, numbers = {**exported.state_dict, **exported.constants}, iter(range(len(arguments)))
    inputs = [
        next(numbers)
        if spec.kind is InputKind.USER_INPUT
        else (str(spec.target), state[str(spec.target)])
        for spec in exported.graph_signature.input_specs
    ]
    if len(module.graph.find_nodes(op="placeholder")) != len(inputs) or metadata.tokens:
        raise PolyfuseError(
            "cannot export a model that writes to tensors which share memory, that has tensor "
            "subclasses, or that uses operators with side effects"
        )
    if metadata.num_mutated_inp_runtime_indices:
        raise PolyfuseError("cannot export a model that reshapes an input or a buffer in place")
    facts = zip(inputs, metadata.input_info, strict=True)
    return WholeGraph(
        module,
        inputs,
        len(metadata.output_info),
        frozenset(x for x, info in facts if isinstance(x, int) and info.mutates_data),
        main_device(module, device),
        options,
        [fake for x, fake in zip(inputs, fakes, strict=True) if isinstance(x, int)],
    )


def _functional(
    module: GraphModule, fakes: Sequence[Any], options: Options
) -> tuple[GraphModule, Any]:
    """The graph that `torch.compile` would hand over, and AOTAutograd's facts about it."""
    found: list[tuple[GraphModule, Any]] = []
    mode = detect_fake_mode(fakes) or FakeTensorMode()
    context = TracingContext(mode)
    if mode.shape_env is not None:
        mode.shape_env.frozen = False  # Or what is assumed from here on would go unrecorded.

    def keep(graph: GraphModule, _: Any) -> Any:
        found.append((graph, context.fw_metadata))
        return lambda inputs: None

    rewrite_attention(module, options)
    run = dry_run(module, fakes, table := decomposition_table(options))
    if call := refusals.broken_rule(run.calls) or refusals.refused_by_kernel(run.calls, table):
        raise RuntimeError(f"eager PyTorch refuses the arguments of {nodes.origin_of(call.node)}")
    writes.rewrite_writes(module, run)
    if options.eager_random:
        keep_draws(run)
    with tracing(context), keeping_operators_whole():
        aot_module_simplified(
            module,
            fakes,
            fw_compiler=keep,  # type: ignore[arg-type]
            decompositions=table,
            keep_inference_input_mutations=True,
        )
    return found[0]


def _guard_squeezes(module: GraphModule) -> None:
    """Under `_any_sizes`, `squeeze` keeps a varying dimension, and records no assumption."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if str(node.target).startswith(("aten.squeeze.", "aten.squeeze_.", "aten.squeeze_copy.")):
            shape = nodes.example(node.args[0]).shape
            named = (
                node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            )
            for dimension in ([named] if isinstance(named, int) else named) if shape else ():
                if _static(extent := shape[dimension]) is None and extent.node.has_hint():
                    torch._check(extent != 1, lambda: "cannot squeeze a dimension that varies")


def _any_sizes() -> Any:
    """Otherwise a varying size is taken to be at least 2, which rules out a batch of one."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _static(extent: int | torch.SymInt) -> int | None:
    if isinstance(extent, int):
        return extent
    return int(extent.node.expr) if extent.node.expr.is_number else None
