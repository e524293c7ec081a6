"""Views of an input that a graph both writes and returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from polyfuse.core.capture import nodes
from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import storage_of
from polyfuse.core.capture.translate.sizes import SizeTable
from polyfuse.core.ir.index import Index
from polyfuse.core.runtime.operators import retyped


@dataclass(frozen=True)
class _ReturnedView:
    """`numbers` are its sizes, its strides, and how many bytes past its input it starts."""

    output: int
    input: int
    dtype: torch.dtype
    tracks_gradients: bool
    numbers: Sequence[Index]

    def of(self, x: Tensor, sizes: Mapping[str, int]) -> Tensor:
        *layout, past = [number.evaluate(sizes) for number in self.numbers]
        start = (x.storage_offset() * x.itemsize + past) // self.dtype.itemsize
        if self.dtype is not x.dtype:
            x = retyped(x, self.dtype)
        x = x if self.tracks_gradients else x.detach()
        return x.as_strided(layout[: len(layout) // 2], layout[len(layout) // 2 :], start)


def return_views_apart(
    module: GraphModule, run: DryRun
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Remove from the graph's outputs the views of inputs that it writes.

    AOTAutograd would lay them out as views of the inputs' new values. The result is a decorator
    that makes the compiled graph return them again.
    """
    inputs = [run.values.get(node) for node in module.graph.find_nodes(op="placeholder")]
    places = {storage_of(x): n for n, x in enumerate(inputs) if storage_of(x) in run.written}
    if not places:
        return lambda function: function
    names = (f"s{n}" for n in itertools.count())
    table = SizeTable(lambda _: next(names))
    sizes = {table.define(x).name: n for n, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
    outputs, views = list(nodes.returned(module)), []
    for number, view in enumerate([run.values.get(node) for node in outputs]):
        if (place := places.get(storage_of(view))) is None or any(view is x for x in inputs):
            continue
        x: Any = inputs[place]
        assert isinstance(view, Tensor)
        past = view.storage_offset() * view.itemsize - x.storage_offset() * x.itemsize
        numbers = [table.find(n) for n in (*view.shape, *view.stride(), past)]
        if len(known := [n for n in numbers if n is not None]) == len(numbers):
            views.append(_ReturnedView(number, place, view.dtype, view.requires_grad, known))
            outputs[number] = None
    if not views:
        return lambda function: function
    module.graph.output_node().args = (tuple(outputs),)
    module.recompile()

    def restore(function: Callable[..., Any]) -> Callable[..., Any]:
        def with_views(*arguments: Any) -> list[Any]:
            results = list(function(*arguments))
            values = {name: arguments[position] for name, position in sizes.items()}
            for view in views:
                results[view.output] = view.of(arguments[view.input], values)
            return results

        return with_views

    return restore
