"""Pointwise recurrences whose number of steps depends on the data.

No loop of the IR has such a length. So a kernel takes a few steps, and the host repeats it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.combiners import State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Size, as_index
from polyfuse.core.ir.program import CallKind, Program
from polyfuse.core.ir.scalar import Value, select
from polyfuse.core.lowering.graph import Graph, Operator
from polyfuse.core.lowering.reduction_loops import Reduction, pointwise_results
from polyfuse.core.lowering.tensor import Point, Tensor

_STEPS_AT_ONCE = 16


def iterate(
    graph: Graph,
    shape: Point,
    start: Callable[[Point], State],
    goes_on: Callable[..., Value],
    step: Callable[..., State],
) -> list[Tensor]:
    """For each element, `state = step(*state)` while `goes_on(*state)`. A tensor for each part."""

    def stepped(state: State) -> State:
        for _ in range(_STEPS_AT_ONCE):
            is_active, pairs = goes_on(*state), zip(step(*state), state, strict=True)
            state = [select(is_active, new, old) for new, old in pairs]
        return state

    def test(inner: Graph, parts: Sequence[Tensor]) -> list[Tensor]:
        everywhere = Reduction(inner, parts[0].shape, [0], keepdim=False)
        return [everywhere.of("max", DType.BOOL, lambda at: goes_on(*(x[at] for x in parts)))]

    def body(inner: Graph, parts: Sequence[Tensor]) -> list[Tensor]:
        return pointwise_results(inner, parts[0].shape, lambda at: stepped([x[at] for x in parts]))

    first = [x.reshape([x.numel]) for x in pointwise_results(graph, shape, start)]
    carried = [graph.as_buffer(x, [1]) for x in first]
    last = [graph.empty(x.shape, x.dtype, [1], Role.RESULT) for x in carried]
    programs = [_subprogram(graph, carried, part) for part in (test, body)]
    arguments = *programs, carried, (), (), ()
    graph.library("while_loop", arguments, results=last, kind=CallKind.CONTROL)
    return [Tensor.of(x).reshape(shape) for x in last]


def _subprogram(
    graph: Graph, vectors: Sequence[Buffer], lower: Callable[[Graph, list[Tensor]], list[Tensor]]
) -> Program:
    inner, (length,) = Graph(graph.capabilities, graph.options, graph.device), vectors[0].shape
    inner.operator = Operator(graph.operator.name, graph.operator.origin)
    if length.static is None:
        length = Size(inner.name("length"), 0, length.hint).index
    inputs = [Buffer(inner.name(), x.dtype, (length,), (as_index(1),), Role.INPUT) for x in vectors]
    outputs = [x.buffer for x in lower(inner, [*map(Tensor.of, inputs)])]
    return Program(tuple(inputs), tuple(inner.steps), tuple(outputs))
