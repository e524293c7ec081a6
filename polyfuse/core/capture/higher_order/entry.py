"""Dynamo's graph as a function that can be differentiated any number of times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.eager.dry_run import REGIONS, DryRun, addressed_inputs
from polyfuse.core.capture.higher_order import tracing
from polyfuse.core.capture.higher_order.differentiable import Compiler, Differentiable, untraceable
from polyfuse.core.capture.higher_order.outputs import Output, planned
from polyfuse.core.capture.higher_order.refusal import FirstOrderOnly
from polyfuse.core.capture.higher_order.tracing import Inliner, Operand
from polyfuse.core.capture.nodes import example, storage_of
from polyfuse.core.torch_internals import fakes
from polyfuse.core.torch_internals.dispatcher import higher_order_name

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def needs_gradients(module: GraphModule) -> bool:
    values = (x for node in module.graph.nodes for x in nodes.example_leaves(node))
    return any(isinstance(x, Tensor) and x.grad_fn is not None for x in values)


def compile_for_any_order(
    module: GraphModule, inputs: Sequence[Any], run: DryRun, compiler: Compiler
) -> tuple[Callable[..., Any], list[int]]:
    """The function, and the inputs that it writes."""
    _require_plain(module, inputs)
    placeholders = module.graph.find_nodes(op="placeholder")
    # Tracing knows no storage offsets, and an input may be copied without what lies around it.
    if addressed_inputs(module, run):
        raise FirstOrderOnly("a call of as_strided on an input")
    written = [
        n for n, x in enumerate(placeholders) if storage_of(run.values.get(x)) in run.written
    ]
    memories = [storage_of(x) for x in inputs]
    if any(memories.count(memories[n]) > 1 for n in written):
        raise FirstOrderOnly("a write to an input that shares memory with another")
    if any(inputs[n].requires_grad and inputs[n].is_leaf for n in written):
        raise FirstOrderOnly("a write to a parameter")
    numbers = _fix_numbers(module)
    places = [n for n, x in enumerate(inputs) if isinstance(x, Tensor)]
    plan: list[Any] = []
    layouts: list[Operand] = []  # those of the results

    def pure(*tensors: Tensor) -> list[Tensor]:
        """Writes go to copies, which are the first results."""
        given = dict(zip(places, tensors, strict=True))
        given |= {n: given[n].clone() for n in written}
        walker = Inliner(module)
        fixed = numbers | {placeholders[n]: x for n, x in given.items()}
        outputs = walker.run(initial_env=fixed)
        if not torch.is_grad_enabled():
            raise FirstOrderOnly("a call that leaves gradients turned off")
        plan[:], others = planned(outputs, given, len(inputs) + len(written))
        results = [*(given[n] for n in written), *others]
        layouts[:] = map(Operand.of, results)
        return results

    operands = [Operand.of(inputs[n]) for n in places]
    trace = tracing.traced(pure, operands)
    if trace.obstacle is not None or not any(trace.requires_grad):
        raise FirstOrderOnly(trace.obstacle)
    try:
        graph = Differentiable(trace, operands, compiler, "forward")
    except RuntimeError as error:
        raise FirstOrderOnly(untraceable(error)) from error

    def function(*arguments: Any) -> list[Any]:
        given = list(arguments)
        for n in written:  # The gradient may need the old values.
            given[n] = given[n].clone()
        results = [*map(Operand.laid_out, layouts, graph(*[given[n] for n in places]))]
        for n, new in zip(written, results, strict=False):
            arguments[n].copy_(new)
        values = [*arguments, *results]
        return [x.of(values) if isinstance(x, Output) else x for x in plan]

    return function, written


def _require_plain(module: GraphModule, inputs: Sequence[Any]) -> None:
    if not torch.is_grad_enabled():
        raise FirstOrderOnly("a call that turns gradients on")
    for x in (x for x in inputs if not isinstance(x, (int, torch.SymInt))):
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
        if not is_plain or x.is_conj() or x.is_neg() or x.is_nested:
            raise FirstOrderOnly("an input that is not a plain tensor")
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if (name := higher_order_name(node.target)) == "autograd_function_apply":
            raise FirstOrderOnly("a custom autograd function")
        if (name is not None and name not in REGIONS) or node.target == "requires_grad_":
            raise FirstOrderOnly(f"a call of {name or node.target}")
        if node.op == "get_attr" and isinstance(example(node), Tensor):
            raise FirstOrderOnly("a tensor whose address Dynamo has fixed")
        for x in nodes.example_leaves(node):
            sizes = x.shape if isinstance(x, Tensor) else [x] if type(x) in _NUMBERS else []
            if any(fakes.hint(n) is None for n in sizes):
                raise FirstOrderOnly("a size or a number that depends on the data")


def _fix_numbers(module: GraphModule) -> dict[Node, Any]:
    """Guard every size and Python number, and give the values of the nodes that are numbers.

    Gradients are traced at their first use, when it is too late for them to add guards.
    """
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(x := example(node), Tensor):
            for number in (*x.shape, *x.stride()):
                int(number)
    numbers = ((node, example(node)) for node in module.graph.nodes)
    return {node: _NUMBERS[type(x)](x) for node, x in numbers if type(x) in _NUMBERS}
