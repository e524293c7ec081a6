"""Put independent pointwise kernels into one launch, as an optimizer's step needs."""

from __future__ import annotations

from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph, writes_input
from polyfuse.core.passes.context import Context

# Moving a kernel earlier keeps its results alive for longer, so only small ones go far.
_SMALL_RESULT_BYTES = 1 << 16


def batch_kernels(program: Program, context: Context) -> Program:
    graph = StepGraph()
    batches: dict[bool, Node] = {}
    for step in program.steps:
        node = graph.add(step)
        if not isinstance(step, Kernel) or not _is_pointwise(step):
            continue
        small = _result_bytes(step) <= _SMALL_RESULT_BYTES
        is_minor = small and not writes_input(step)  # Minor kernels have their own batches.
        batch, batches[is_minor] = batches.get(is_minor), node
        if batch is None or not 0 < node.position - batch.position <= (REACH if small else 1):
            continue
        assert isinstance(batch.step, Kernel)
        both = Kernel(batch.step.name, batch.step.nests + step.nests)
        fits = len(both.nests) <= context.capabilities.max_nests
        if not fits or len({b.root for b in both.buffers}) > context.capabilities.max_buffers:
            continue
        between = graph.between(batch, node)
        if between is not None and not between and batch not in node.needs:
            batches[is_minor] = graph.merge(batch, node, both, between)
    return graph.program(program)


def _is_pointwise(kernel: Kernel) -> bool:
    plain = all(a.mode == "set" for a in kernel.accesses if isinstance(a, Store))
    return plain and not any(nest.stages for nest in kernel.nests)


def _result_bytes(step: Step) -> int:
    """The bytes of the buffers that the step makes live."""
    return 0 if writes_input(step) else sum(b.span.hint * b.dtype.itemsize for b in step.writes)
