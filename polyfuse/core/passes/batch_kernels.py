"""Put independent kernels into one launch: an optimizer's step, or attention's projections."""

from __future__ import annotations

from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph, writes_input
from polyfuse.core.passes.context import Context
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul

# Moving a kernel earlier keeps its results alive for longer, so only small ones go far.
_SMALL_RESULT_BYTES = 1 << 16


def batch_kernels(program: Program, context: Context) -> Program:
    graph = StepGraph()
    batches: dict[tuple[bool, bool], Node] = {}
    for step in program.steps:
        node = graph.add(step)
        if not isinstance(step, Kernel) or not _can_be_batched(step, context):
            continue
        small, has_nodes = _result_bytes(step) <= _SMALL_RESULT_BYTES, bool(step.nodes)
        # Minor kernels have their own batches, and so do matmuls.
        is_minor = small and not writes_input(step) and not has_nodes
        tried = [(batches.get((is_minor, has_nodes)), REACH if small else 1)]
        tried += [(batches.get((True, False)), 1)] * (writes_input(step) and not has_nodes)
        merged = (_merged(graph, batch.current, node, n, context) for batch, n in tried if batch)
        batches[is_minor, has_nodes] = next(filter(None, merged), node)
    return graph.program(program)


def _merged(graph: StepGraph, batch: Node, node: Node, reach: int, context: Context) -> Node | None:
    assert isinstance(batch.step, Kernel) and isinstance(node.step, Kernel)
    if not 0 < node.position - batch.position <= reach:
        return None
    both, target = Kernel(batch.step.name, batch.step.nests + node.step.nests), context.target
    fits = len(both.nests) <= context.capabilities.max_nests
    if not fits or len({b.root for b in both.buffers}) > context.capabilities.max_buffers:
        return None
    between = graph.between(batch, node)
    if between is None or batch in node.needs or (both.checks and writes_input(both)):
        return None
    # Only checks may move ahead of the batch, since they make nothing that must be kept.
    if any(isinstance(other.step, Call) or other.step.writes for other in between):
        return None
    if both.nodes and not (target.generates(both) and target.route(both) is Route.GENERATE):
        return None
    return graph.merge(batch, node, both, between)


def _can_be_batched(kernel: Kernel, context: Context) -> bool:
    has_no_stage = (not x.stages or Matmul.all_of(x, prologue=True) for x in kernel.nests)
    return context.has_plain_stores(kernel) and all(has_no_stage)


def _result_bytes(step: Step) -> int:
    """The bytes of the buffers that the step makes live."""
    return 0 if writes_input(step) else sum(b.span.hint * b.dtype.itemsize for b in step.writes)
