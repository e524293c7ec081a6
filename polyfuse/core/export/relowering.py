"""Giving a stored program the lowerings of the target that rebuilds it.

Stored IR was lowered for no target. Whatever a target would lower in its own way, such as a
convolution, is a library call there, and still has its operator's arguments.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from polyfuse.core.export import neutral
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import Call, CallKind, Program, Step, map_leaves
from polyfuse.core.ir.scalar import Origin
from polyfuse.core.lowering.attention import attention
from polyfuse.core.lowering.graph import Graph, Operator
from polyfuse.core.lowering.matmuls import matmul
from polyfuse.core.lowering.registry import Lowering, Unsupported
from polyfuse.core.lowering.tensor import Spec, Tensor
from polyfuse.core.options import Options
from polyfuse.core.passes.analysis.dataflow import with_role
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.target.interface import Target

# The first format stores these without the contractions that define them.
_MATMULS = {f"aten.{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm")}


def for_target(
    stored: Program, selected: Selected, device: torch.device, options: Options
) -> Program:
    """The stored program, as if it had been lowered for this target and tensors on `device`."""
    program = neutral.placed(stored, selected, device)
    return _Relowering(selected.target, device, options).program(program)


def new_graph(program: Program, target: Target, device: torch.device, options: Options) -> Graph:
    """An empty graph, for steps that are to join the program."""
    graph = Graph(target.capabilities(), options, device)
    buffers = [*program.inputs, *(buffer for step in program.steps for buffer in step.buffers)]
    for name in sorted({x.name for b in buffers if isinstance(b, Buffer) for x in (b, b.root)}):
        graph.name(name)
    return graph


class _Relowering:
    def __init__(self, target: Target, device: torch.device, options: Options) -> None:
        self._settings = target, device, options
        self._lowerings = {str(op): lowering for op, lowering in target.lowerings().items()}

    def program(self, program: Program) -> Program:
        graph, results = new_graph(program, *self._settings), list[Buffer]()
        for step in program.steps:
            if isinstance(step, Call):
                step = replace(step, args=map_leaves(step.args, self._inner))
                if (lowering := self._lowering(step)) and _lower(graph, step, lowering):
                    results += [x for x in step.results if isinstance(x, Buffer)]
                    continue
            graph.steps.append(step)
        return with_role(program.with_steps(graph.steps), results, Role.TEMPORARY)

    def _inner(self, operand: Any) -> Any:
        return self.program(operand) if isinstance(operand, Program) else operand

    def _lowering(self, call: Call) -> Lowering | None:
        if call.kind is not CallKind.LIBRARY or call.sizes:
            return None
        if any(buffer.device is not None for buffer in call.buffers):
            return None
        if call.op == neutral.ATTENTION and call.definition is None:
            return _attention  # Its order matters only with dropout, which the lowering declines.
        if call.ordered:
            return None
        lacks_node = call.op in _MATMULS and call.definition is None
        own = self._lowerings.get(call.op.replace(".out", ".default"))
        return own or (matmul if lacks_node else None)


def _attention(
    graph: Graph, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any, **named: Any
) -> Tensor:
    """A GPU's kernels for attention are stored without the node that defines them."""
    dropout, is_causal = rest
    graph.operator = replace(graph.operator, results=(graph.result, None), wanted=(True, False))
    result, _ = attention(graph, q, k, v, dropout, is_causal, mask, named["scale"])
    call = graph.steps.pop()
    assert isinstance(call, Call)
    graph.steps.append(neutral.any_attention(call))
    return result


def _lower(graph: Graph, call: Call, lowering: Lowering) -> bool:
    """Add steps that write the call's results, unless the lowering has nothing better."""
    kwargs = dict(call.kwargs)
    outs: tuple[Any, ...] = (kwargs.pop("out"),) if call.mutates else call.results
    tensors = {x: Tensor.of(x) for x in call.operands if isinstance(x, Buffer)}
    graph.operator = Operator(
        call.op.split(".")[1],
        call.origin or Origin(call.op),
        tuple([out and _spec(out) for out in outs]),
        tuple([out is not None for out in outs]),
        {tensor: _spec(buffer) for buffer, tensor in tensors.items()},
    )

    def argument(item: Any) -> Any:
        if isinstance(item, tuple):
            return [argument(part) for part in item]
        if isinstance(item, Index) and item.static is not None:
            return item.static
        return tensors[item] if isinstance(item, Buffer) else item

    mark = len(graph.steps)
    try:
        if outs[0] is None:
            raise Unsupported("the layout of its first result is not stored")
        made = lowering(graph, *argument(call.args), **{k: argument(x) for k, x in kwargs.items()})
        if _is_unchanged(call, graph.steps[mark:]):
            raise Unsupported("it is the same call")
    except Unsupported:
        del graph.steps[mark:]
        return False
    for out, tensor in zip(outs, made if isinstance(made, (list, tuple)) else [made], strict=False):
        if out is not None:  # The passes fuse this copy away.
            with graph.nest(out.shape) as builder:
                builder.store(out, builder.at, tensor.load(builder.at))
    return True


def _is_unchanged(call: Call, steps: list[Step]) -> bool:
    match steps:
        case [Call() as new] if new.op == call.op:
            is_alike = [*map(_spec, new.buffers)] == [*map(_spec, call.buffers)]
            return is_alike and (call.definition is not None or new.definition is None)
    return False


def _spec(buffer: Buffer) -> Spec:
    return Spec(buffer.dtype, buffer.shape, buffer.strides)
