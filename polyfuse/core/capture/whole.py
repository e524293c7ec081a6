"""Tracing a whole model to one inference graph, with `torch.export`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.complex_pairs import split_complex
from polyfuse.core.capture.aot.decompositions import decomposition_table
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole
from polyfuse.core.capture.backend import NAME_LENGTH, main_device, rewrite_traced
from polyfuse.core.capture.eager import refusals
from polyfuse.core.capture.eager.dry_run import DryRun, addressed_inputs, dry_run
from polyfuse.core.capture.eager.shape_rules import filled_run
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
RESHAPED = "cannot export a model that reshapes or resizes {} in place; use a view of it instead"


@dataclass(frozen=True)
class WholeGraph:
    """Each of `inputs` is an argument's number, or a weight's name and value.

    `written` are positions among them.
    """

    module: GraphModule
    inputs: Sequence[int | tuple[str, Any]]
    results: int
    written: frozenset[int]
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
        return self.shapes_at({})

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

    def sizes(self) -> dict[Any, int]:
        """The symbols that the arguments' extents are made of, each with its example's value."""
        extents = [n for x in self.fake_arguments for n in x.shape if _static(n) is None]
        formulas = {fakes.expression(extent): fakes.hint(extent) for extent in extents}
        return {formula: value for formula, value in formulas.items() if formula.is_Symbol}

    def shapes_at(self, values: Mapping[Any, int]) -> list[list[int | None]]:
        """As `shapes`, with these values for some of the `sizes`."""
        return [[_static(extent, values) for extent in x.shape] for x in self.fake_arguments]


def trace(
    model: torch.nn.Module,
    arguments: Mapping[str, torch.Tensor],
    dynamic: Sequence[Sequence[int]],
    name_of: Callable[[str, Any], str],
    device: torch.device | None,
    options: Options,
) -> WholeGraph:
    """`dynamic` has, for each argument, the dimensions that may vary.

    `name_of` gives the user's name for a weight, from torch's name and the value.
    """
    varying = tuple({d: Dim.AUTO(min=1) for d in dimensions} for dimensions in dynamic)
    with torch.no_grad(), fakes.any_sizes(), _for_any_batch(model), removing_exports_hooks():
        shapes = (varying,) if any(varying) else None
        try:
            exported = torch.export.export(
                model, (*arguments.values(),), dynamic_shapes=shapes, strict=False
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
    inputs: list[int | tuple[str, Any]] = []
    named: list[tuple[str, Any]] = []  # the fake tensors
    for spec, example in zip(exported.graph_signature.input_specs, examples, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(number := next(numbers))
            named.append(([*arguments][number], example))
        else:  # AOTAutograd has put a tensor subclass's plain tensors in its place.
            name = name_of(str(spec.target), value := state[str(spec.target)])
            inputs += _plain_parts(name, value)
            named += _plain_parts(name, example)
    _refuse_what_needs_wrappers(exported.graph_module, module, facts, named)
    with fakes.any_sizes():
        split_complex(module)
    return WholeGraph(
        module,
        inputs,
        facts.outputs,
        frozenset(facts.written),
        main_device(module, device),
        options,
        [fake for x, (_, fake) in zip(inputs, named, strict=True) if isinstance(x, int)],
    )


def _plain_parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """A weight, or the tensors inside it if it is a subclass such as torchao's, with names."""
    if not hasattr(value, "__tensor_flatten__"):
        return [(name, value)]
    inner = value.__tensor_flatten__()[0]
    return [part for key in inner for part in _plain_parts(f"{name}.{key}", getattr(value, key))]


def _refuse_what_needs_wrappers(
    traced: GraphModule,
    functional: GraphModule,
    facts: aot_autograd.GraphFacts,
    inputs: Sequence[tuple[str, Any]],
) -> None:
    """An export holds only the graph, without what AOTAutograd would do before and after it."""
    for node in functional.graph.nodes if facts.has_effects else ():
        if (operator := nodes.wrapped_operator(node)) is not None:
            raise PolyfuseError(
                f"cannot export {operator}, which has a side effect; call it outside the model"
            )
    if facts.inputs != len(inputs):  # Those that share memory have become one.
        writes = (x for node in traced.graph.nodes for x in nodes.written_arguments(node))
        memories = [nodes.storage_of(nodes.example(x)) for x in writes]
        users = [[name for name, x in inputs if nodes.storage_of(x) == at] for at in memories]
        shared = next((" and ".join(names) for names in users if len(names) > 1), "tensors")
        raise PolyfuseError(
            f"cannot export a write to {shared}, which share memory; register only one of them, "
            "and take the others from it in `forward`"
        )
    for at in facts.written_outside_graph:
        raise PolyfuseError(RESHAPED.format(inputs[at][0]))
    for result in map(nodes.example, nodes.returned(traced)):
        if hasattr(result, "__tensor_flatten__"):
            raise PolyfuseError(
                f"cannot export a result that is a {type(result).__name__}; return plain tensors"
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
    _refuse_addressing_around_weights(module, run)
    writes.rewrite_writes(module, run)
    keep_unused(module, run, options.eager_random)
    with keeping_operators_whole():
        return aot_autograd.inference_graph(module, examples, mode, table)


def _refuse_addressing_around_weights(module: GraphModule, run: DryRun) -> None:
    """A weight is stored without its gaps and its offset. Arguments are traced with neither."""
    for call, x in addressed_inputs(module, run):
        is_absolute = call.arguments["storage_offset"] is not None
        if filled_run(x) is None or (is_absolute and x.offset != 0):
            raise PolyfuseError(
                f"cannot export {nodes.origin_of(call.node)}, which addresses the storage around "
                "a weight; register a tensor that fills that storage"
            )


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


def _static(extent: int | torch.SymInt, values: Mapping[Any, int] | None = None) -> int | None:
    """The extent, if it is fixed or these values of its symbols decide it."""
    if isinstance(extent, int):
        return extent
    formula = fakes.expression(extent).subs(values or {})
    return int(formula) if formula.is_number else None
