"""A compiled graph that autograd can differentiate any number of times.

What the graph saves for its gradient are results of its own, which autograd tracks. So the gradient
is one more pure graph, of the inputs, the saved results and the incoming gradients, and is compiled
in the same way. A second pass sends gradients back through the saved results.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.graph_edits import is_elementwise
from polyfuse.core.capture.higher_order import tracing
from polyfuse.core.capture.higher_order.refusal import refusing_second_pass
from polyfuse.core.capture.higher_order.tracing import Inliner, Operand, Trace, is_tensor
from polyfuse.core.capture.nodes import aten, example, storage_of
from polyfuse.core.target.interface import Runner
from polyfuse.core.torch_internals import autograd
from polyfuse.core.torch_internals.dispatcher import is_autocast_on, without_autocast
from polyfuse.core.torch_internals.tensors import is_lazy_zero

# Compiles a pure ATen graph, which is of this kind: "forward" or "backward".
Compiler = Callable[[GraphModule, Sequence[Operand], str], Runner]
Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class _Gradient:
    """`function` takes the saved tensors at `reads` and the incoming gradients."""

    function: Callable[..., Sequence[Tensor]]
    reads: Sequence[int]
    gives: Sequence[int]
    obstacle: str | None = None


class Differentiable:
    """Raises RuntimeError if an operator has no derivative, or one that cannot be traced."""

    def __init__(
        self, trace: Trace, operands: Sequence[Operand], compiler: Compiler, kind: str
    ) -> None:
        self._module, self._operands, self._compiler = trace.module, operands, compiler
        self._inputs = self._module.graph.find_nodes(op="placeholder")
        visible = list(nodes.returned(self._module))
        self._visible, self._results = len(visible), visible
        needed, tracked = self._needed(trace.requires_grad)
        self._results = visible + [node for node in needed if node not in visible]
        # Among the inputs and then the results.
        self.saved = [*range(len(operands))]
        self.saved += [len(operands) + self._results.index(node) for node in needed]
        self.untracked = [n for n, node in enumerate(self._results) if node not in tracked]
        owners = Counter(storage_of(example(node)) for node in (*self._inputs, *visible))
        self.alone = [n for n, node in enumerate(visible) if owners[storage_of(example(node))] == 1]
        self.run = compiled_later(self._with_saved_results(), operands, compiler, kind)
        self._gradients: dict[Any, _Gradient] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        results: Sequence[Tensor] = _Call.apply(self, *inputs)
        return results[: self._visible]

    def _needed(self, requires_grad: Sequence[bool]) -> tuple[list[Node], set[Node]]:
        """The nodes to save, and those that autograd tracks."""
        values = [x for x in self._module.graph.nodes if x.op != "placeholder" and is_tensor(x)]
        roots = [n for n, tracked in enumerate(requires_grad) if tracked]
        wanted = [n for n, x in enumerate(self._operands) if x.requires_grad]
        seeds = [Operand.of(example(self._results[n])) for n in roots]
        trace, gives = self._traced_gradient(values, [], roots, seeds, wanted, tracked=False)
        returned = nodes.returned(trace.module)
        originals = dict(zip(returned[len(gives) :], values, strict=True))
        read = _frontier(returned[: len(gives)], originals.__contains__)
        # What a matmul reads is in memory anyway. Other pointwise work is cheaper done again.
        stored = {nodes.storage_owner(x) for node in values for x in _stored_operands(node)}
        draws = [x for x in values if nodes.draws_numbers(_producer(x))]

        def is_saved(node: Node) -> bool:
            if node.op != "call_function" or not is_tensor(node) or nodes.viewed(node) is not node:
                return False
            if any(isinstance(n, torch.SymInt) for n in example(node).shape):
                return False  # The data decide its size.
            is_constant = not _producer(node).all_input_nodes
            return not is_constant and (node in stored or not is_elementwise(node))

        needed = {*_frontier([originals[x] for x in read], is_saved), *draws}
        flags = zip(values, trace.requires_grad[len(gives) :], strict=True)
        tracked = {node for node, flag in flags if flag} | {self._results[n] for n in roots}
        return [node for node in values if node in needed], tracked

    def _with_saved_results(self) -> GraphModule:
        """A saved result that shares a visible one's memory is a copy, as the user may write."""
        graph, copies = torch.fx.Graph(), dict[Node, Node]()
        graph.graph_copy(self._module.graph, copies)
        shown = {storage_of(example(node)) for node in self._results[: self._visible]}
        results = [copies[node] for node in self._results]
        for n, node in enumerate(self._results[self._visible :], self._visible):
            if storage_of(example(node)) in shown:
                results[n] = graph.call_function(aten.clone.default, (results[n],))
        graph.output(results)
        return GraphModule(self._module, graph)

    def _traced_gradient(
        self,
        shown: Sequence[Node],
        stand_ins: Sequence[Operand],
        roots: Sequence[int],
        seeds: Sequence[Operand],
        wanted: Sequence[int],
        tracked: bool,
    ) -> tuple[Trace, list[int]]:
        """A graph of the inputs, the unused `stand_ins` and the seeds, and whose gradients it has.

        It returns those, and then the values of the `shown` nodes.
        """
        gives: list[int] = []

        def gradient(*given: Tensor) -> list[Tensor]:
            inputs, walker = given[: len(self._inputs)], Inliner(self._module)
            walker.run(*inputs)
            results = [walker.env[self._results[n]] for n in roots]
            pairs = zip(results, given[len(inputs) + len(stand_ins) :], strict=True)
            # Eager may track a constant, such as a product with one of autograd's lazy zeros.
            live = [(result, seed) for result, seed in pairs if result.requires_grad]
            found = torch.autograd.grad(
                [result for result, _ in live],
                [inputs[n] for n in wanted],
                [seed for _, seed in live],
                create_graph=tracked,
                allow_unused=True,
            )
            gives.extend(n for n, x in zip(wanted, found, strict=True) if x is not None)
            connected.extend(walker.env[node].requires_grad for node in shown)
            return [*(x for x in found if x is not None), *(walker.env[node] for node in shown)]

        connected: list[bool] = []
        with without_autocast():
            trace = tracing.traced(gradient, [*self._operands, *stand_ins, *seeds])
        output = trace.module.graph.output_node()
        returned = list(nodes.returned(trace.module))
        for n, flag in enumerate(connected, len(gives)):
            returned[n] = returned[n] if flag else returned[n].args[0]  # without its `detach`
        output.args = (returned,)
        return trace, gives

    def gradients(self, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Gradients:
        """For the `wanted` inputs, given those of the results."""
        seeds = {n: x.resolve_conj().resolve_neg() for n, x in enumerate(grads) if _is_given(x)}
        found: list[Tensor | None] = [None] * len(self._inputs)
        if not (seeds and wanted):
            return found
        tracked = torch.is_grad_enabled()
        key = wanted, tracked, *[(n, x.stride(), x.requires_grad) for n, x in seeds.items()]
        if (gradient := self._gradients.get(key)) is None:
            try:
                gradient = self._gradient(saved, seeds, wanted, tracked)
            except RuntimeError as error:  # Eager would raise only if a second pass came.
                if not tracked:
                    raise
                gradient = self._gradient(saved, seeds, wanted, tracked=False)
                gradient = replace(gradient, obstacle=untraceable(error))
            self._gradients[key] = gradient
        given = [*[saved[n] for n in gradient.reads], *seeds.values()]
        results = gradient.function(*given)
        if gradient.obstacle is not None:
            results = refusing_second_pass(results, given, gradient.obstacle)
        for n, x in zip(gradient.gives, results, strict=True):
            found[n] = x
        return found

    def _gradient(
        self, saved: Sequence[Tensor], seeds: dict[int, Tensor], wanted: Any, tracked: bool
    ) -> _Gradient:
        count = len(self._inputs)
        kept = [self._results[n - count] for n in self.saved[count:]]
        # The layouts are those that were traced, whatever a hook has made of the saved tensors.
        layouts = [*self._operands, *(Operand.of(example(node)) for node in kept)]
        pairs = zip(layouts, saved, strict=True)
        operands = [replace(layout, requires_grad=x.requires_grad) for layout, x in pairs]
        stand_ins, given = operands[count:], [*map(Operand.of, seeds.values())]
        trace, gives = self._traced_gradient(kept, stand_ins, [*seeds], given, wanted, tracked)
        reads = _read_saved_results(trace.module, count, len(kept))
        operands = [*(operands[n] for n in reads), *given]
        trace = Trace(trace.module, trace.requires_grad[: len(gives)], trace.obstacle)
        obstacle = trace.obstacle if tracked else None
        if tracked and any(trace.requires_grad) and obstacle is None:
            function = Differentiable(trace, operands, self._compiler, "backward")
            return _Gradient(function, reads, gives)
        run = compiled_later(trace.module, operands, self._compiler, "backward")
        return _Gradient(lambda *given: run([*given]), reads, gives, obstacle)


def untraceable(error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    return f"an operator with no second derivative that can be traced ({cause})"


def compiled_later(
    module: GraphModule, operands: Sequence[Operand], compiler: Compiler, kind: str
) -> Runner:
    for name, constant in list(module.named_buffers()):  # As a buffer, it would be an input.
        delattr(module, name)
        setattr(module, name, constant)
    compiled = functools.cache(lambda: compiler(module, operands, kind))

    def run(inputs: list[Any]) -> Sequence[Any]:
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            inputs[:] = map(Operand.laid_out, operands, inputs)
            if not is_autocast_on():
                return compiled()(inputs)
            with without_autocast():  # The graph has the casts already.
                return compiled()(inputs)

    return run


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = list(graph.run([*inputs]))
        for n in graph.alone:  # Autograd would forbid writes to a result that is a view.
            results[n] = results[n].detach()
        ctx.graph, values = graph, (*inputs, *results)
        ctx.save_for_backward(*[values[n] for n in graph.saved])
        ctx.mark_non_differentiable(*[results[n] for n in graph.untracked])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        edges = enumerate(ctx.next_functions)
        wanted = tuple([n for n, (node, _) in edges if autograd.is_wanted(node)])
        return None, *ctx.graph.gradients(ctx.saved_tensors, grads, wanted)


def _is_given(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and not is_lazy_zero(grad)


def _producer(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _stored_operands(node: Node) -> Sequence[Node]:
    is_fused = is_elementwise(node) or nodes.viewed(node) is not node
    return () if is_fused else _producer(node).all_input_nodes


def _frontier(starts: Sequence[Node], stops: Callable[[Node], bool]) -> set[Node]:
    """The first nodes at which `stops` holds, on the ways back from these."""
    seen, waiting = set(starts), list(starts)
    while waiting:
        if not stops(node := waiting.pop()):
            waiting += [x for x in node.all_input_nodes if x not in seen]
            seen.update(node.all_input_nodes)
    return set(filter(stops, seen))


def _read_saved_results(module: GraphModule, inputs: int, saved: int) -> list[int]:
    """Have the graph take its last `saved` results from the placeholders that follow `inputs`.

    The placeholders up to there that it then does not use are removed. It gives those that stay.
    """
    graph, returned = module.graph, nodes.returned(module)
    placeholders, first = graph.find_nodes(op="placeholder"), len(returned) - saved
    graph.output_node().args = (returned[:first],)
    for node, placeholder in zip(returned[first:], placeholders[inputs:], strict=False):
        node.replace_all_uses_with(placeholder)
    for node in reversed(graph.nodes):  # The checks have been made.
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
    reads = [n for n in range(inputs + saved) if placeholders[n].users]
    for node in placeholders[: inputs + saved]:
        if not node.users:
            graph.erase_node(node)
    tracing.remove_dead(module)
    return reads
