"""Making a lowered program independent of the device that it was traced on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from polyfuse.core.errors import TargetError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.program import Call, Program, map_leaves
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime import operators
from polyfuse.core.torch_internals.dispatcher import schema_of

# A stored program's placeholder for the device that it is loaded on.
OWN_DEVICE = torch.device("meta")
ATTENTION = "aten.scaled_dot_product_attention.default"
_ATTENTION_KERNELS = "aten._scaled_dot_product_"


def neutral(program: Program, device: torch.device) -> Program:
    return _with_calls(program, lambda call: _moved(any_attention(call), device, OWN_DEVICE))


def placed(program: Program, selected: Selected, device: torch.device) -> Program:
    """A stored program, for tensors on `device`."""
    buffers = (
        buffer for step in program.steps if not isinstance(step, Call) for buffer in step.buffers
    )
    if lacking := {buffer.dtype for buffer in buffers} - selected.target.capabilities().dtypes:
        names = ", ".join(sorted(str(dtype.torch) for dtype in lacking))
        raise TargetError(
            f"the program uses {names}, which the {selected.name!r} target lacks here"
        )
    return _with_calls(program, lambda call: _moved(call, OWN_DEVICE, device))


def _with_calls(program: Program, change: Callable[[Call], Call]) -> Program:
    def inner(operand: Any) -> Any:
        return _with_calls(operand, change) if isinstance(operand, Program) else operand

    def changed(call: Call) -> Call:
        return change(replace(call, args=map_leaves(call.args, inner)))

    return program.with_steps([changed(s) if isinstance(s, Call) else s for s in program.steps])


def _moved(call: Call, old: torch.device, new: torch.device) -> Call:
    def moved(operand: Any) -> Any:
        is_old = isinstance(operand, torch.device) and operand in (old, torch.device(old.type))
        return new if is_old else operand

    return replace(call, args=map_leaves(call.args, moved), kwargs=map_leaves(call.kwargs, moved))


def any_attention(call: Call) -> Call:
    """Tracing picks one device's kernel for attention; leave the choice to the time of the call."""
    if not call.op.startswith(_ATTENTION_KERNELS) or any(call.results[1:]):
        return call
    parameters = schema_of(operators.resolve(call.op)).arguments
    given = dict(zip((p.name for p in parameters), call.args, strict=False), **dict(call.kwargs))
    query, key, value = call.args[:3]
    assert isinstance(query, Buffer) and isinstance(key, Buffer)
    mask = given.get("attn_mask", given.get("attn_bias"))
    args = query, key, value, mask, given.get("dropout_p", 0.0), given.get("is_causal", False)
    kwargs = ("scale", given.get("scale")), ("enable_gqa", query.shape[1] != key.shape[1])
    return replace(call, op=ATTENTION, args=args, kwargs=kwargs, results=call.results[:1])
