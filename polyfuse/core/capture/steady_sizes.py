"""Sizes that `dynamic=True` makes symbolic, but that are likely to stay as they are.

A width or a number of channels seldom changes, and a kernel that knows it can keep a row in
registers and divide by a constant. A model's weights fix such sizes. A function of tensors alone
gets a second program, which serves the calls in which only the leading sizes have changed.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule

from polyfuse.core.capture import nodes
from polyfuse.core.capture.translate.sizes import SizeTable
from polyfuse.core.ir.index import Size
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.runtime.host_code import input_sizes
from polyfuse.core.torch_internals import dynamo, fakes

# A second program doubles the time to compile, which only a short one on large tensors repays.
_MOST_STEPS, _FEWEST_ELEMENTS = 32, 1 << 20


def steady_symbols(module: GraphModule) -> frozenset[Any]:
    """Those of Dynamo's graph, but for batches and the lengths of tokens and of their masks."""
    if dynamo.settings.assume_static_by_default:
        return frozenset()  # Each symbol is there because it has changed, or has been marked.
    values = [*map(nodes.example, module.graph.find_nodes(op="placeholder"))]
    tensors = [x for x in values if nodes.is_plain_tensor(x)]
    inner = _symbols([n for x in tensors if x.is_floating_point() for n in x.shape[1:]])
    leading = _symbols([n for x in tensors for n in x.shape[:1]])
    lengths = _symbols([n for x in tensors if not x.is_floating_point() for n in x.shape])
    return (inner | (_symbols(values) - leading)) - lengths


def steady_values(module: GraphModule) -> list[int]:
    """What those symbols are now, in the order of the graph's inputs, for a cache key."""
    steady = steady_symbols(module)
    values = map(nodes.example, module.graph.find_nodes(op="placeholder"))
    numbers = (n for x in values for n in (x.shape if nodes.is_plain_tensor(x) else [x]))
    return [fakes.hint(n) for n in numbers if _symbols([n]) & steady]


def _symbols(numbers: Collection[Any]) -> frozenset[Any]:
    formulas = (fakes.expression(x) for x in numbers if isinstance(x, torch.SymInt))
    return frozenset().union(*(formula.free_symbols for formula in formulas))


def worth_fixing(program: Program, sizes: SizeTable, steady: frozenset[Any]) -> dict[Any, Size]:
    """By their formulas, the sizes to fix in a second program: none, unless that pays."""
    if not steady or len(program.steps) > _MOST_STEPS:
        return {}
    if all(_elements(step) < _FEWEST_ELEMENTS for step in program.steps):
        return {}
    given = input_sizes(program.inputs)
    return {
        formula: size
        for formula, size in sizes.defined.items()
        if size in given and formula.free_symbols <= steady
    }


def _elements(step: Step) -> int:
    nests = step.nests if isinstance(step, Kernel) else ()
    points = (nest.extent * stage.extent for nest in nests for stage in nest.stages)
    return max((n.hint for n in (*points, *(x.numel for x in step.buffers))), default=0)
