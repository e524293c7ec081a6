"""A flat kernel together with the arguments of one launch, and a safe way to launch it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.target.interface import Launcher, Target

Tensors = dict[Buffer, Tensor]

_FENCE_BYTES = 4096
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Case:
    """`tensors` has each buffer that the kernel reads, and is never written to.

    A buffer that is only written starts each launch as poison, so that a missed store shows.
    """

    kernel: Kernel
    tensors: Mapping[Buffer, Tensor]
    numbers: Mapping[str, Any]
    device: torch.device

    @staticmethod
    def of(kernel: Kernel, given: Sequence[Any], device: torch.device) -> Case:
        """From the arguments of a launcher that takes tensors."""
        count = len(kernel.buffers)
        pairs = zip(kernel.buffers, given[:count], strict=True)
        tensors = {b: x.detach().to(device) for b, x in pairs if b.root in kernel.reads}
        return Case(kernel, tensors, dict(zip(_names(kernel), given[count:], strict=True)), device)

    @property
    def outputs(self) -> list[Buffer]:
        return [buffer for buffer in self.kernel.buffers if buffer.root in self.kernel.writes]

    def arguments(self, tensors: Mapping[Buffer, Tensor]) -> list[Any]:
        numbers = [self.numbers[name] for name in _names(self.kernel)]
        return [*(tensors[buffer] for buffer in self.kernel.buffers), *numbers]

    def initial(self, buffer: Buffer) -> Tensor:
        """What a buffer holds before the launch."""
        if buffer in self.tensors:
            return self.tensors[buffer]
        return poison(buffer, buffer.span.evaluate(self.numbers), self.device)

    def fresh(self) -> Tensors:
        """Tensors for one launch, which may write to its outputs."""
        outputs = self.outputs
        return {
            b: copy_of(self.tensors[b]) if b in outputs and b in self.tensors else self.initial(b)
            for b in self.kernel.buffers
        }

    def interpreted(self, wide: bool = False) -> Tensors:
        """The outputs according to the reference interpreter."""
        tensors = self.fresh()
        run_kernel(self.kernel, tensors, self.numbers, wide=wide)
        return {buffer: tensors[buffer] for buffer in self.outputs}

    def launched(self, launch: Launcher, target: Target) -> tuple[Tensors, str | None]:
        """The outputs of a launch on copies fenced by poison, and any write that strayed."""
        before = {buffer: self._fenced(buffer) for buffer in self.kernel.buffers}
        after = {buffer: copy_of(whole) for buffer, whole in before.items()}
        inside = {b: whole[_fence(b) : len(whole) - _fence(b)] for b, whole in after.items()}
        launch(*self.arguments(inside))
        target.synchronize()
        outputs = {buffer: inside[buffer] for buffer in self.outputs}
        for buffer, whole in after.items():
            length, old, new = len(inside[buffer]), bits(before[buffer]), bits(whole)
            if buffer in outputs:
                old[_fence(buffer) : _fence(buffer) + length] = bits(inside[buffer])
            if not torch.equal(old, new):
                at = int((old != new).nonzero()[0]) - _fence(buffer)
                why = "which it should only read" if 0 <= at < length else f"of {length} elements"
                return outputs, f"it wrote to element {at} of {buffer.name}, {why}"
        return outputs, None

    def met_bad_index(self, outputs: Tensors) -> bool:
        """Whether a launch with these outputs set the flag of the fault record."""
        return any(b.name == "fault_record" and bool(x[0] == 1) for b, x in outputs.items())

    def stored(self) -> list[Any]:
        """Arguments for a bundle: just the kernel's own elements, and no data for pure outputs."""
        tensors = {
            b: copy_of(self.tensors[b]) if b in self.tensors else self.initial(b).to("meta")
            for b in self.kernel.buffers
        }
        return self.arguments(tensors)

    def _fenced(self, buffer: Buffer) -> Tensor:
        length, fence = buffer.span.evaluate(self.numbers), _fence(buffer)
        whole = poison(buffer, length + 2 * fence, self.device)
        if buffer in self.tensors:
            bits(whole)[fence : fence + length] = bits(self.tensors[buffer])[:length]
        return whole


def bits(tensor: Tensor) -> Tensor:
    """The same memory as signed integers, which every operator takes and no NaN confuses."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def copy_of(tensor: Tensor) -> Tensor:
    return bits(tensor).clone().view(tensor.dtype)


def poison(buffer: Buffer, length: int, device: torch.device) -> Tensor:
    """NaN for floats, and for the other types a value that is seldom right."""
    byte, dtype = 0xFF if buffer.dtype.is_float else 0x5B, buffer.dtype
    filled = torch.full((max(length, 1) * dtype.itemsize,), byte, dtype=torch.uint8, device=device)
    return filled.view(dtype.torch)[:length]


def _fence(buffer: Buffer) -> int:
    return _FENCE_BYTES // buffer.dtype.itemsize


def _names(kernel: Kernel) -> list[str]:
    return [size.name for size in kernel.sizes] + [x.name for x in kernel.arguments]
