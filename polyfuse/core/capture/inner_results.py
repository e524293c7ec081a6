"""An error in place of the gradient of an *inner result*: one that its own graph also uses.

Autograd sees a compiled graph as one node. So at such a result it finds only what comes from
outside, and not what flows back from the graph's other results. The inputs' gradients are whole.
"""

from __future__ import annotations

import graphlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.hooks import unserializable_hook

from polyfuse.core.capture import nodes
from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.torch_internals import autograd
from polyfuse.core.torch_internals.tensors import base_of, version_of

# For a place among a call's arguments and then its results, the places that it is computed from.
Sources = Mapping[int, Sequence[int]]


def inner_results(module: GraphModule, run: DryRun) -> Sources:
    """An argument that the graph writes counts as a result."""
    arguments = [run.values.get(node) for node in module.graph.find_nodes(op="placeholder")]
    results = [run.values.get(node, nodes.example(node)) for node in nodes.returned(module)]
    values = [*(x if nodes.storage_of(x) in run.written else None for x in arguments), *results]
    made = {n: x for n, x in enumerate(values) if isinstance(x, Tensor) and x.grad_fn is not None}
    if len(made) < 2:
        return {}
    places = {(x.grad_fn, x.output_nr): n for n, x in made.items()}
    graph = {
        node: [earlier for earlier, _ in node.next_functions if earlier is not None]
        for node in autograd.reachable(x.grad_fn for x in made.values())
    }
    reached: dict[Any, set[int]] = {}
    for node in graphlib.TopologicalSorter(graph).static_order():
        own = {places[edge] for edge in node.next_functions if edge in places}
        reached[node] = own.union(*[reached[earlier] for earlier in graph[node]])
    # A view of another result is made outside the graph, where autograd sees it.
    return {
        n: sources
        for n, x in made.items()
        if (sources := [m for m in reached[x.grad_fn] if made[m] is not base_of(x)])
    }


def refusing_inner_gradients(function: Callable[..., Any], sources: Sources) -> Callable[..., Any]:
    """The function, whose backward pass raises if an inner result's gradient would be read."""
    inner = set[int]().union(*sources.values())
    # Hooks run in this order, so a result's check comes before the hooks of its sources.
    places = sorted({*inner, *sources}, key=lambda n: -len(sources.get(n, ())))

    def call(*arguments: Any) -> Any:
        results = function(*arguments)
        values = *arguments, *results
        watches = {n: _Watch(values[n], n in inner) for n in places if values[n].requires_grad}
        for n, watch in watches.items():
            watch.sources = [watches[m] for m in sources.get(n, ()) if m in watches]
        return results

    return call if sources else function


@unserializable_hook
class _Watch:
    """A result's hook. Its references to the result are weak, since that holds its hooks."""

    def __init__(self, result: Tensor, is_inner: bool) -> None:
        self.sources: list[_Watch] = []
        # A view or a written argument has a node of its own, where a backward pass may stop
        # before any other result's hook has run.
        self._checks_itself = is_inner and not autograd.is_custom_function(result.grad_fn)
        self._result, self._version = weakref.ref(result), version_of(result)
        self._hooks = result.register_hook(self).hooks_dict_ref

    def __call__(self, gradient: Tensor | None) -> None:
        if torch.compiler.is_compiling() or gradient is None:
            return
        checked = self.sources + [self] * self._checks_itself
        asked = autograd.asked_of_grad() if checked else ()
        for watch in checked:
            if reader := watch.reader(asked):
                raise PolyfuseError(
                    f"{reader} wants the gradient of a tensor that one compiled graph both returns "
                    "and uses, which would leave those uses out; call torch._dynamo.graph_break() "
                    "just after that tensor is computed"
                )

    def reader(self, asked: Sequence[Tensor]) -> str:
        """What would read this result's gradient, if anything."""
        result = self._result()
        if result is not None and version_of(result) == self._version:
            if result.retains_grad:
                return "retain_grad"
            if any(x is result for x in asked):
                return "torch.autograd.grad"
        return "a hook" * any(map(_reads_gradient, (self._hooks() or {}).values()))


def _reads_gradient(hook: Any) -> bool:
    """Torch's own hooks, such as FSDP's, only note that the backward pass has come so far."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not (isinstance(hook, _Watch) or module.startswith("torch."))
