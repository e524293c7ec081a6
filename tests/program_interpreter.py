"""Run a whole program on the reference interpreter, with no pass in between."""

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import ONCE, Call, map_leaves
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.runtime import operators

# As in a group of one process.
_COLLECTIVES = {
    "_c10d_functional.all_reduce.default": lambda x, *_: x.clone(),
    "_c10d_functional.wait_tensor.default": lambda x: x,
}


def made_up_memory(program, given):
    """The memory of each input: random, unless `given` has its values. Sizes are their hints."""
    generator, memory = torch.Generator().manual_seed(0), {}
    for buffer in (x for x in program.inputs if isinstance(x, Buffer)):
        values = torch.randn(buffer.span.hint, generator=generator) * (
            1 if buffer.dtype.is_float else 40
        )
        memory[buffer] = torch.as_tensor(given.get(buffer.name, values)).to(buffer.dtype.torch)
    return memory


def unwritten(root):
    """Memory whose contents show in any result that reads them."""
    return torch.full(
        [root.span.hint], torch.nan if root.dtype.is_float else 99, dtype=root.dtype.torch
    )


def interpret(program, memory):
    """The outputs, and the value that failed each check by its subject. `memory` is by root."""
    faults = {}

    def tensor(operand):
        if not isinstance(operand, Buffer):
            return operand.hint if isinstance(operand, Index) else operand
        layout = [n.hint for n in operand.shape], [n.hint for n in operand.strides]
        return (
            memory[operand.root].view(operand.dtype.torch).as_strided(*layout, operand.offset.hint)
        )

    for step in program.steps:
        for root in (root for root in step.writes if root not in memory):
            memory[root] = unwritten(root)
        if isinstance(step, Call):
            for result, value in zip(step.results, _results(step, tensor, memory), strict=False):
                if result is not None:
                    tensor(result).copy_(value)
        else:
            failed = run_kernel(step, memory, {size.name: size.hint for size in step.sizes})
            faults |= {fault.check.subject: fault.value for fault in failed}
    return map_leaves(program.outputs, tensor), faults


def _results(call, tensor, memory):
    if call.op == ONCE:
        inner, operands = call.args
        return interpret(
            inner, {a: memory[b] for a, b in zip(inner.inputs, operands, strict=True)}
        )[0]
    function = _COLLECTIVES.get(call.op) or operators.resolve(call.op)
    result = function(*map_leaves(call.args, tensor), **dict(map_leaves(call.kwargs, tensor)))
    return operators.result_leaves(result)
