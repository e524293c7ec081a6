"""Copy small misaligned inputs, so that a slice such as `timesteps[1]` runs the usual kernels.

The general variant of a program costs a second compile, is slower, and may sum in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import nonnegative
from polyfuse.core.ir.program import Call, CallKind, Program
from polyfuse.core.runtime.executable import KernelCall
from polyfuse.core.target.interface import Runner

MOST_COPIES = 8
_MOST_BYTES = 1 << 20  # of each; up to here a copy costs little more than its launch


def copyable_inputs(
    program: Program, steps: Sequence[KernelCall | Call], weights: Collection[int]
) -> tuple[int, ...]:
    """The positions of the inputs for which a copy is as good as the tensor itself."""
    addressed = {x.root for step in steps if isinstance(step, KernelCall) for x in step.buffers}
    pinned = {root for step in program.steps for root in step.writes} | set(program.returned)
    for step in steps:
        is_unknown = isinstance(step, Call) and step.kind is not CallKind.LIBRARY
        pinned |= {x.root for x in step.buffers if is_unknown or not _is_within_root(x)}
    return tuple(
        at
        for at, x in enumerate(program.inputs)
        if isinstance(x, Buffer) and x in addressed and x not in pinned
        if at not in weights and not x.offset.terms
    )


def _is_within_root(view: Buffer) -> bool:
    root = view.root
    return view is root or nonnegative(
        root.span * root.dtype.itemsize - view.span * view.dtype.itemsize
    )


def realigning(
    usual: Callable[[], Runner], general: Runner, copyable: Sequence[int], alignment: int
) -> Runner:
    """What to run when the usual function's assumptions do not hold."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        given = (at for at in copyable if at < len(inputs))  # Constants come after them.
        runs = {at: _memory(inputs[at]) for at in given if inputs[at].data_ptr() % alignment}
        if not 0 < len(runs) <= MOST_COPIES or any(x.nbytes > _MOST_BYTES for x in runs.values()):
            return general(inputs)
        for at, memory in runs.items():
            inputs[at] = memory.clone().as_strided(inputs[at].shape, inputs[at].stride())
        return usual()(inputs)

    return run


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """From its first element to its last, with the gaps, which `as_strided` may read."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((n - 1) * stride for n, stride in steps) if tensor.numel() else 0
    return tensor.detach().as_strided((span,), (1,))
