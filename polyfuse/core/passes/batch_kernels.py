"""Put independent kernels into one launch: an optimizer's step, or attention's projections."""

from __future__ import annotations

from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph, writes_input
from polyfuse.core.passes.context import Context
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul

# Moving a kernel earlier keeps its results alive for longer, so only small ones go far.
_SMALL_RESULT_BYTES = 1 << 16


def batch_kernels(program: Program, context: Context) -> Program:
    graph, target = StepGraph(), context.target
    batches: dict[tuple[bool, bool], Node] = {}
    for step in program.steps:
        node = graph.add(step)
        if not isinstance(step, Kernel) or not _can_be_batched(step):
            continue
        small = _result_bytes(step) <= _SMALL_RESULT_BYTES
        # Minor kernels have their own batches, and so do matmuls.
        kind = small and not writes_input(step) and not step.nodes, bool(step.nodes)
        batch, batches[kind] = batches.get(kind), node
        if batch is None or not 0 < node.position - batch.position <= (REACH if small else 1):
            continue
        assert isinstance(batch.step, Kernel)
        both = Kernel(batch.step.name, batch.step.nests + step.nests)
        fits = len(both.nests) <= context.capabilities.max_nests
        if not fits or len({b.root for b in both.buffers}) > context.capabilities.max_buffers:
            continue
        between = graph.between(batch, node)
        if between is None or between or batch in node.needs:
            continue
        if not both.nodes or (target.generates(both) and target.route(both) is Route.GENERATE):
            batches[kind] = graph.merge(batch, node, both, between)
    return graph.program(program)


def _can_be_batched(kernel: Kernel) -> bool:
    plain = all(a.mode == "set" for a in kernel.accesses if isinstance(a, Store))
    return plain and all(not nest.stages or Matmul.all_of(nest) for nest in kernel.nests)


def _result_bytes(step: Step) -> int:
    """The bytes of the buffers that the step makes live."""
    return 0 if writes_input(step) else sum(b.span.hint * b.dtype.itemsize for b in step.writes)
