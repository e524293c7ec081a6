"""AOTAutograd, which turns Dynamo's graph into functional ATen graphs, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends import common
from torch._functorch import compile_utils, config, partitioners
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from polyfuse.core.torch_internals.dispatcher import is_operator, schema_of

# Makes a Dynamo backend of the compilers of inference, forward and backward graphs.
backend_of = common.aot_autograd
# A graph's copy with equal nodes merged. The partitioner's own use of this merges random draws.
merge_equal_nodes = compile_utils.fx_graph_cse
# Whether the user has checkpointed the node.
must_recompute = partitioners.must_recompute


class GraphFacts:
    """What AOTAutograd has found out about a graph's inputs and outputs."""

    def __init__(self, metadata: Any) -> None:
        self._metadata = metadata

    @property
    def inputs(self) -> int:
        """The number of inputs: fewer than Dynamo's graph has, if overlapping ones were merged."""
        return len(self._metadata.input_info)

    @property
    def outputs(self) -> int:
        """The number of outputs of the user's function."""
        return len(self._metadata.output_info)

    @property
    def first_saved(self) -> int:
        """The forward graph's outputs from this one on are only for the backward graph."""
        return int(self._metadata.num_forward)

    @property
    def written(self) -> list[int]:
        return [n for n, facts in enumerate(self._metadata.input_info) if facts.mutates_data]

    @property
    def stable(self) -> frozenset[int]:
        """The inputs that keep their addresses from call to call."""
        return frozenset(self._metadata.static_input_indices)

    @property
    def has_effects(self) -> bool:
        return bool(self._metadata.tokens)

    @property
    def written_outside_graph(self) -> list[int]:
        """The inputs that the wrappers change after the graph has run, as by reshaping them."""
        return list(self._metadata.mutated_inp_runtime_indices)

    @property
    def needs_wrappers(self) -> bool:
        """Whether there is more to a call than running the graph, gradients aside."""
        outputs = self._metadata.output_info
        is_marked = (x.dynamic_dims or x.output_type is not OutputType.non_alias for x in outputs)
        return self.has_aliases_or_effects or any(is_marked)

    @property
    def has_aliases_or_effects(self) -> bool:
        """Whether a call does more than make new, plain tensors."""
        metadata, new = self._metadata, (OutputType.non_alias, OutputType.unsafe_view_alias)
        return (
            any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
            or any(x.output_type not in new for x in metadata.output_info)
            or any(hasattr(x, "attrs") for x in metadata.subclass_fw_graph_out_meta)
            or self.has_effects
            or metadata.grad_enabled_mutation is not None
        )

    def count_writes_to_views(self) -> None:
        """A result that is a view would get its own version counter, apart from a saved base's."""
        self._metadata.unsafe_view_out_indices.clear()
        self._metadata.num_unsafe_view_outputs = 0

    def donate_nothing(self) -> None:
        """Donate no saved tensor to the backward graph, or `retain_graph` would be refused."""
        if self._metadata.bw_donated_idxs:
            self._metadata.bw_donated_idxs.clear()


def graph_facts() -> GraphFacts | None:
    """The facts of the graph that is being compiled, which no public API gives a backend."""
    context = TracingContext.try_get()
    metadata = None if context is None else context.fw_metadata
    return None if metadata is None else GraphFacts(metadata)


def mark_boxed(run: Any) -> None:
    """Have the function called with one list of inputs, from which it may release each early."""
    run._boxed_call = True


def inference_graph(
    module: GraphModule, fakes: Sequence[Any], mode: Any, decompositions: Mapping[Any, Any]
) -> tuple[GraphModule, GraphFacts]:
    """The graph that `torch.compile` would hand over, made outside Dynamo."""
    found: list[tuple[GraphModule, GraphFacts]] = []
    context = TracingContext(mode)

    def keep(graph: GraphModule, _: Any) -> Any:
        found.append((graph, GraphFacts(context.fw_metadata)))
        return lambda inputs: None

    with tracing(context):
        aot_module_simplified(
            module,
            fakes,
            fw_compiler=keep,  # type: ignore[arg-type]
            decompositions=decompositions,  # type: ignore[arg-type]
            keep_inference_input_mutations=True,
        )
    return found[0]


def take_memory_budget(joint: GraphModule) -> float:
    """The share of the usual activations that may be saved, which the graph then forgets."""
    budget = config.activation_memory_budget
    for node in joint.graph.nodes:  # Each version of torch marks a region's budget in its own way.
        notes = node.meta["custom"] = dict(node.meta.get("custom", {}))
        for name in [name for name in notes if str(name).endswith("memory_budget")]:
            budget = notes.pop(name)
        budget = node.meta.pop("memory_budget", budget)
    return float(budget)


def min_cut(joint: GraphModule, budget: float, *args: Any, **kwargs: Any) -> Any:
    """The forward and the backward graph that save the least between them."""
    settings = {
        "activation_memory_budget": budget,
        "cse": False,
        # On a GPU it would pass generators into the graphs, in place of saving their state.
        "graphsafe_rng_functionalization": False,
    }
    for node in _without_results(joint):
        node.meta["val"] = ()  # Torch 2.11 asks the size of every node's value.
    with config.patch(settings):
        halves = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
    for node in _without_results(joint, *halves):
        node.meta.pop("val", None)
    return halves


def _without_results(*modules: GraphModule) -> list[Node]:
    nodes = (node for module in modules for node in module.graph.nodes)
    return [x for x in nodes if is_operator(x.target) and not schema_of(x.target).returns]


def recorded_node(tensor: torch.Tensor) -> Node | None:
    """The node that stands for a tensor in the graph that is being traced."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def note_lines_of(function: Callable[..., Any]) -> None:
    """Have tracing record this function's source lines; by default only `forward` gets that."""
    if (register := getattr(torch.fx.proxy, "_register_stack_trace_anchor", None)) is not None:
        register(function)
