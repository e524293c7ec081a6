"""Tracing a whole model to one inference graph, with `torch.export`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.decompositions import decomposition_table
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole
from polyfuse.core.capture.backend import NAME_LENGTH, main_device, rewrite_traced
from polyfuse.core.capture.eager import refusals
from polyfuse.core.capture.eager.dry_run import dry_run
from polyfuse.core.capture.rewrites import writes
from polyfuse.core.capture.rewrites.unused import keep_unused
from polyfuse.core.capture.translate.translator import Translator
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.program import Program
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Target
from polyfuse.core.torch_internals import aot_autograd, fakes
from polyfuse.core.torch_internals.modules import removing_exports_hooks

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

    def lowered(self, target: Target | None) -> tuple[Program, list[Any]]:
        """The program, and its constants."""
        names = [
            f"input{x}" if isinstance(x, int) else re.sub(r"\W", "_", x[0][-NAME_LENGTH:])
            for x in self.inputs
        ]
        translator = Translator(self.module, self.device, target, self.options)
        with fakes.any_sizes():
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
        with fakes.any_sizes():
            guards = fakes.assumptions(extents)
        guards = [_OWN_MINIMUM.sub(r"\1 <= \2", guard) for guard in guards]
        return [_EXTENT.sub(r"shapes[\1][\2]", guard) for guard in guards]


def trace(
    model: torch.nn.Module,
    arguments: Sequence[torch.Tensor],
    dynamic: Sequence[Sequence[int]],
    device: torch.device | None,
    options: Options,
) -> WholeGraph:
    """`dynamic` has, for each argument, the dimensions that may vary."""
    varying = tuple({d: Dim.AUTO(min=1) for d in dimensions} for dimensions in dynamic)
    with torch.no_grad(), fakes.any_sizes(), _for_any_batch(model), removing_exports_hooks():
        shapes = (varying,) if any(varying) else None
        try:
            exported = torch.export.export(
                model, (*arguments,), dynamic_shapes=shapes, strict=False
            )
        except fakes.DataDependentBranch as error:
            raise PolyfuseError(
                "cannot export a model whose Python code branches on the values in a tensor; write "
                "the branch with torch.where or torch.cond (the error above shows where it is)"
            ) from error
        examples = [nodes.example(node) for node in exported.graph.find_nodes(op="placeholder")]
        module, facts = _functional(exported.graph_module, examples, options)
        _guard_squeezes(exported.graph_module)
    state, numbers = {**exported.state_dict, **exported.constants}, iter(range(len(arguments)))
    inputs = [
        next(numbers)
        if spec.kind is InputKind.USER_INPUT
        else (str(spec.target), state[str(spec.target)])
        for spec in exported.graph_signature.input_specs
    ]
    if len(module.graph.find_nodes(op="placeholder")) != len(inputs) or facts.has_effects:
        raise PolyfuseError(
            "cannot export a model that writes to tensors which share memory, that has tensor "
            "subclasses, or that uses operators with side effects"
        )
    if facts.writes_outside_graph:
        raise PolyfuseError("cannot export a model that reshapes an input or a buffer in place")
    return WholeGraph(
        module,
        inputs,
        facts.outputs,
        frozenset(x for n in facts.written if isinstance(x := inputs[n], int)),
        main_device(module, device),
        options,
        [fake for x, fake in zip(inputs, examples, strict=True) if isinstance(x, int)],
    )


@contextlib.contextmanager
def _for_any_batch(model: torch.nn.Module) -> Iterator[None]:
    """Asking whether a convolution suits NNPACK, or in older torch oneDNN, would limit the batch.

    In three dimensions oneDNN's result has other strides, so there it is still asked.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        if torch.__version__ < "2.13" and all(x.dim() < 5 for x in model.parameters()):
            unchanged = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, **unchanged))
        yield


def _functional(
    module: GraphModule, examples: Sequence[Any], options: Options
) -> tuple[GraphModule, aot_autograd.GraphFacts]:
    """The graph that `torch.compile` would hand over, and AOTAutograd's facts about it."""
    mode = fakes.mode_of(examples) or fakes.FakeMode()
    fakes.record_assumptions(mode)
    rewrite_traced(module, options, None)
    run = dry_run(module, examples, table := decomposition_table(options))
    if call := refusals.broken_rule(run.calls) or refusals.refused_by_kernel(run.calls, table):
        raise RuntimeError(f"eager PyTorch refuses the arguments of {nodes.origin_of(call.node)}")
    if writes.writes_to_overlapping_windows(run):
        raise PolyfuseError("cannot export a model that writes to windows which overlap")
    writes.rewrite_writes(module, run)
    keep_unused(module, run, options.eager_random)
    with keeping_operators_whole():
        return aot_autograd.inference_graph(module, examples, mode, table)


def _guard_squeezes(module: GraphModule) -> None:
    """Under `any_sizes`, `squeeze` keeps a varying dimension, and records no assumption."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if str(node.target).startswith(("aten.squeeze.", "aten.squeeze_.", "aten.squeeze_copy.")):
            shape = nodes.example(node.args[0]).shape
            named = (
                node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            )
            for dimension in ([named] if isinstance(named, int) else named) if shape else ():
                if _static(extent := shape[dimension]) is None and fakes.hint(extent) is not None:
                    fakes.require(extent != 1, lambda: "cannot squeeze a dimension that varies")


def _static(extent: int | torch.SymInt) -> int | None:
    if isinstance(extent, int):
        return extent
    formula = fakes.expression(extent)
    return int(formula) if formula.is_number else None
