"""Launching a kernel on copies of its buffers, placed so that a stray access shows."""

from __future__ import annotations

import ctypes
import mmap

import torch
from torch import Tensor

from polyfuse.core.bundles.cases import Case, Tensors, bits, poison, poison_bits
from polyfuse.core.ir.buffer import FAULT_RECORD, Buffer
from polyfuse.core.target.interface import Launcher, Target

_BAND_BYTES = 4096
_PROT_NONE = 0


class Guarded:
    """Buffers copied between guard bands: a stray write changes one, a stray read gets a NaN."""

    def __init__(self, case: Case, target: Target) -> None:
        self._case, self._target = case, target
        self._wholes: Tensors = {}
        self._inside: Tensors = {}
        for buffer in case.kernel.buffers:
            if buffer not in case.outputs:
                self._renew(buffer)

    def launch(self, launch: Launcher) -> Tensors:
        """Launch the kernel, and give its outputs, in new memory each time."""
        for buffer in self._case.outputs:
            self._renew(buffer)
        launch(*self._case.arguments(self._inside))
        self._target.synchronize()
        return {buffer: self._inside[buffer] for buffer in self._case.outputs}

    def stray_write(self) -> str | None:
        """What the last launch wrote beside its outputs, or any launch to its inputs."""
        for buffer, whole in self._wholes.items():
            inside, mark = self._inside[buffer], poison_bits(whole.dtype)
            start, end = self._start(buffer), self._start(buffer) + len(inside)
            for first, band in (-start, whole[:start]), (len(inside), whole[end:]):
                if len(changed := (bits(band) != mark).nonzero()):
                    at = first + int(changed[0])
                    return f"it wrote to element {at} of {buffer.name}, of {len(inside)} elements"
            if buffer not in self._case.outputs:
                original = bits(self._case.tensors[buffer])[: len(inside)]
                if not torch.equal(bits(inside), original):
                    at = int((bits(inside) != original).nonzero()[0])
                    return f"it wrote to element {at} of {buffer.name}, which it should only read"
        return None

    def stray_read(self, launch: Launcher) -> str | None:
        """Whether the last launch's results depend on what lies beside its inputs.

        This launches again, with zeros in those bands, so the kernel must be deterministic.
        """
        first = {buffer: self._inside[buffer] for buffer in self._case.outputs}
        for buffer in (x for x in self._wholes if x not in first):
            whole, start = bits(self._wholes[buffer]), self._start(buffer)
            whole[:start], whole[start + len(self._inside[buffer]) :] = 0, 0
        for buffer, again in self.launch(launch).items():
            if buffer.name != FAULT_RECORD and not torch.equal(bits(again), bits(first[buffer])):
                return f"it read outside its buffers: {buffer.name} depends on what lies there"
        return None

    def _start(self, buffer: Buffer) -> int:
        return _BAND_BYTES // buffer.dtype.itemsize + self._case.skews.get(buffer.name, 0)

    def _renew(self, buffer: Buffer) -> None:
        case, start = self._case, self._start(buffer)
        end = start + case.length(buffer)
        whole = torch.empty(end + start, dtype=buffer.dtype.torch, device=case.device)
        poison(whole[:start])
        poison(whole[end:])
        self._wholes[buffer], self._inside[buffer] = whole, _filled(whole[start:end], case, buffer)


def launch_before_guard_page(case: Case, launch: Launcher, target: Target) -> None:
    """Launch on host copies that end at a guard page, so a read past one kills the process.

    Poison cannot show a read whose value is thrown away.
    """
    launch(*case.arguments({b: _before_guard_page(case, b) for b in case.kernel.buffers}))
    target.synchronize()


def _before_guard_page(case: Case, buffer: Buffer) -> Tensor:
    size, page = case.length(buffer) * buffer.dtype.itemsize, mmap.PAGESIZE
    padded = size + -size % case.kernel.alignment
    usable = padded + -padded % page
    memory = mmap.mmap(-1, usable + page, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    closed = ctypes.c_void_p(whole.data_ptr() + usable)
    ctypes.CDLL(None).mprotect(closed, ctypes.c_size_t(page), _PROT_NONE)
    return _filled(whole[usable - padded :][:size].view(buffer.dtype.torch), case, buffer)


def _filled(tensor: Tensor, case: Case, buffer: Buffer) -> Tensor:
    if buffer not in case.tensors:
        return poison(tensor)
    bits(tensor).copy_(bits(case.tensors[buffer])[: len(tensor)])
    return tensor
