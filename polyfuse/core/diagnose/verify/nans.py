"""Saying where a NaN comes from. Each answer completes "the first NaN ..."."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from polyfuse.core.bundles.cases import bits, computable
from polyfuse.core.diagnose.verify import probes
from polyfuse.core.diagnose.verify.trial import Trial
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.driver.kernels import KernelStep
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Call
from polyfuse.core.ir.scalar import Load


def in_kernel(compiled: CompiledProgram, step: KernelStep, trial: Trial) -> str | None:
    """The source of a NaN that this launch stores, if it stores one."""
    case = trial.case
    with_nans = {buffer: x for buffer, x in trial.expected.items() if _holds_nan(x)}
    is_stored = any(
        (computable(x).isnan() & (bits(x) != bits(case.initial(buffer)))).any()
        for buffer, x in with_nans.items()
    )
    # A NaN that is stored in an f8e4m3 may have the bits of its poison.
    if not is_stored and not any(buffer.dtype is DType.F8E4M3 for buffer in with_nans):
        return None
    if (source := probes.source_of_nan(case)) is None and not is_stored:
        return None
    place = getattr(source, "origin", None) or f"kernel {case.kernel.name}"
    if not isinstance(source, Load):
        return f"is made by {place}"
    earlier = _from_call(compiled, step.flat.roots[source.buffer])
    return earlier or f"is already in {source.buffer.name}, as read by {place}"


def in_results(compiled: CompiledProgram, results: Sequence[Any]) -> str | None:
    """The call that gave the program a result with a NaN, if one did."""
    for number, (output, result) in enumerate(zip(compiled.program.outputs, results, strict=False)):
        if isinstance(output, Buffer) and number not in compiled.use.saved_outputs:
            if _holds_nan(result) and (source := _from_call(compiled, output.root)):
                return source
    return None


def _holds_nan(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool(computable(tensor).amax().isnan())


def _from_call(compiled: CompiledProgram, root: Buffer) -> str | None:
    writer = next((step for step in compiled.program.steps if root in step.writes), None)
    return f"comes out of {writer.origin or writer.op}" if isinstance(writer, Call) else None
