"""A flat kernel together with the arguments of one launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.ir.buffer import FAULT_RECORD, Buffer
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.reference.interpreter import run_kernel

Tensors = dict[Buffer, Tensor]

_ALLOCATOR_ALIGNMENT = 64
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Case:
    """`tensors` has each buffer that the kernel reads, and is never written to.

    A buffer that is only written starts each launch as poison, so that a missed store shows.
    `skews` say how many elements past an aligned address a buffer starts: a fault may need that.
    """

    kernel: Kernel
    tensors: Mapping[Buffer, Tensor]
    numbers: Mapping[str, Any]
    device: torch.device
    skews: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(kernel: Kernel, given: Sequence[Any], device: torch.device) -> Case:
        """From the arguments of a launcher that takes tensors."""
        count = len(kernel.buffers)
        pairs = list(zip(kernel.buffers, given[:count], strict=True))
        return Case(
            kernel,
            {b: x.detach().to(device) for b, x in pairs if b.root in kernel.reads},
            dict(zip(_names(kernel), given[count:], strict=True)),
            device,
            {b.name: x.data_ptr() % _ALLOCATOR_ALIGNMENT // x.itemsize for b, x in pairs},
        )

    @property
    def outputs(self) -> list[Buffer]:
        """The fault record comes last, because what is in it follows from the other values."""
        written = [buffer for buffer in self.kernel.buffers if buffer.root in self.kernel.writes]
        return sorted(written, key=lambda buffer: buffer.name == FAULT_RECORD)

    def length(self, buffer: Buffer) -> int:
        return buffer.span.evaluate(self.numbers)

    def arguments(self, tensors: Mapping[Buffer, Tensor]) -> list[Any]:
        numbers = [self.numbers[name] for name in _names(self.kernel)]
        return [*(tensors[buffer] for buffer in self.kernel.buffers), *numbers]

    def initial(self, buffer: Buffer) -> Tensor:
        """What a buffer holds before the launch."""
        if buffer in self.tensors:
            return self.tensors[buffer]
        length, dtype = self.length(buffer), buffer.dtype.torch
        return poison(torch.empty(length, dtype=dtype, device=self.device))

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

    def met_bad_index(self, outputs: Tensors) -> bool:
        """Whether a launch with these outputs set the flag of the fault record."""
        return any(b.name == FAULT_RECORD and bool(x[0] == 1) for b, x in outputs.items())

    def stored(self, data: bool = True) -> list[Any]:
        """Arguments for a bundle: only the kernel's own elements, and no data for pure outputs."""
        tensors = {}
        for buffer in self.kernel.buffers:
            skew, kept = self.skews.get(buffer.name, 0), data and buffer in self.tensors
            length, device = skew + self.length(buffer), "cpu" if kept else "meta"
            whole = torch.empty(length, dtype=buffer.dtype.torch, device=device)
            tensors[buffer] = whole[skew:]
            if kept:
                bits(whole)[:skew] = 0
                bits(whole)[skew:] = bits(self.tensors[buffer])[: length - skew]
        return self.arguments(tensors)


def bits(tensor: Tensor) -> Tensor:
    """The same memory as signed integers, which every operator takes and no NaN confuses."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def computable(tensor: Tensor) -> Tensor:
    """The same values in a type that has arithmetic, which torch's 8-bit floats lack."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def copy_of(tensor: Tensor) -> Tensor:
    return bits(tensor).clone().view(tensor.dtype)


def poison_bits(dtype: torch.dtype) -> int:
    """The pattern that marks unwritten memory: a NaN that no arithmetic makes, or a rare integer.

    f8e4m3 has no NaN to spare, so a cast may give its poison too.
    """
    if dtype.is_floating_point:
        return {torch.float8_e4m3fn: -1, torch.float8_e5m2: -3}.get(dtype, -21)
    return int.from_bytes(b"\x5b" * dtype.itemsize)


def poison(tensor: Tensor) -> Tensor:
    bits(tensor).fill_(poison_bits(tensor.dtype))
    return tensor


def _names(kernel: Kernel) -> list[str]:
    return [size.name for size in kernel.sizes] + [x.name for x in kernel.arguments]
