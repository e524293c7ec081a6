"""Compute the gradients of attention's keys and values in one node, as they share their weights."""

from __future__ import annotations

from collections.abc import Hashable

from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.kernel import Contraction, Kernel, Loop
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import Load, Value
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph
from polyfuse.core.passes.context import Context
from polyfuse.core.target.attention import BlockAttention
from polyfuse.core.target.interface import Route


def join_attention(program: Program, context: Context) -> Program:
    graph = StepGraph()
    earlier: dict[Hashable, Node] = {}
    for step in program.steps:
        node = graph.add(step)
        if not isinstance(step, Kernel) or len(step.nests) > 1 or not step.nodes:
            continue
        if (found := BlockAttention.of(step.nests[0])) is None or found.attend is not None:
            continue
        loops = found.nest.axes, found.key, found.query, found.column
        keys = [(*loops, _operands(inner)) for inner in found.stage.stages]
        first = next((earlier[key].current for key in keys if key in earlier), None)
        if first is None or not _merged(graph, first, node, context):
            earlier.update(dict.fromkeys(keys, node))
    return graph.program(program) if earlier else program


def _operands(contraction: Loop) -> Hashable:
    """Equal for contractions of the same loads, in nests with the same axes."""
    assert isinstance(contraction, Contraction)
    parts = (x for dot in contraction.dots for x in dot.parts)
    return tuple((x.buffer, x.index, x.mask) if isinstance(x, Load) else x for x in parts)


def _merged(graph: StepGraph, first: Node, second: Node, context: Context) -> bool:
    assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
    if first in {need.current for need in second.needs} or second.position - first.position > REACH:
        return False
    both = Kernel(second.step.name, (_joined(first.step.nests[0], second.step.nests[0]),))
    if context.target.route(both) is not Route.GENERATE:
        return False
    if (between := graph.between(first, second)) is not None:
        graph.merge(first, second, both, between)
    return between is not None


def _joined(*nests: Loop) -> Loop:
    builder = NestBuilder(axis.extent for axis in nests[0].axes)
    copier = Copier(builder, dict(zip(nests[0].axes, builder.at, strict=True)))
    starts = [nest.body.index(nest.stages[0]) for nest in nests]
    for nest, start in zip(nests, starts, strict=True):
        copier.copy(nest.body[:start])
    products: dict[Hashable, list[Value]] = {}
    with builder.stage([nests[0].stages[0].extent]) as (key,):
        copier.symbols[nests[0].stages[0].axes[0]] = key
        for statement in (s for nest in nests for s in nest.stages[0].body):
            if not isinstance(statement, Contraction):
                copier.copy([statement])
                continue
            results = [dot.results[0] for dot in statement.dots]
            if _operands(statement) not in products:
                copier.copy([statement])
                products[_operands(statement)] = [*map(copier.value, results)]
            copier.values.update(zip(results, products[_operands(statement)], strict=True))
    for nest, start in zip(nests, starts, strict=True):
        copier.copy(nest.body[start + 1 :])
    return builder.finish()
