"""Faults in how a target builds and launches kernels whose code is right."""

import itertools
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import torch

from faulty_targets.fault import Fault
from polyfuse.core.ir.printer import to_text
from polyfuse.sdk import Capabilities, DType, Launch


class InTanh(Fault):
    words = ("tanh(",)


# Wrong results


class Wrong(InTanh):
    def harm(self, tensors):
        tensors[-1][0] += 0.25


class SlightlyWrong(InTanh):
    def harm(self, tensors):
        tensors[-1].mul_(1.0002)


class WildArgmax(Fault):
    words = ("argmax",)

    def harm(self, tensors):
        next(x for x in tensors if x.dtype is torch.int64 and len(x) < 10)[0] = 992


class Varying(InTanh):
    launches = itertools.count()

    def harm(self, tensors):
        tensors[-1].view(torch.int32)[0] += next(self.launches) % 2


class AssumingAlignment(Wrong):
    def capabilities(self):
        return Capabilities(alignment=16, derived_operations=frozenset({"tanh"}))

    def harm(self, tensors):
        if tensors[0].data_ptr() % 16:
            super().harm(tensors)


class RunningTotal(Fault):
    caught_by = "ir/reduce/long_sum_is_accurate/row"

    def harm(self, tensors):
        tensors[1][0] = float(tensors[0].numpy().cumsum(dtype="float32")[-1])


class FlushesDenormals(Fault):
    caught_by = "ir/scalar/mul/f32"

    def harm(self, tensors):
        output = tensors[-1]
        output.copy_(torch.where(output.abs() < 1e-38, output * 0, output))


class DisclaimsInt64(Fault):
    caught_by = "ir/scalar/div/i64"

    def capabilities(self):
        return replace(super().capabilities(), dtypes=frozenset(DType) - {DType.I64})


# Memory that is not the kernel's to touch


def _element(tensor, position):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + position)


class WritesPastTheEnd(Fault):
    caught_by = "ir/access/copy_with_tail"

    def harm(self, tensors):
        _element(tensors[-1], len(tensors[-1])).zero_()


class WritesBeforeTheStart(Fault):
    caught_by = "ir/access/copy_with_tail"

    def harm(self, tensors):
        _element(tensors[-1], -1).zero_()


class Overrunning(InTanh, WritesPastTheEnd):
    pass


class Overreading(InTanh):
    def harm(self, tensors):
        tensors[-1][-1:] += 0 * _element(tensors[0], len(tensors[0]))


class Scribbling(InTanh):
    def harm(self, tensors):
        tensors[0][1] += 1


# Crashes, hangs and leaks


class Crashing(InTanh):
    def harm(self, tensors):
        os.kill(os.getpid(), signal.SIGKILL)


class CrashingLater(Crashing):
    """Survives every launch of a first call under `verify`, or of two calls in checked mode."""

    launches = itertools.count()

    def harm(self, tensors):
        if next(self.launches) >= 5:
            super().harm(tensors)


class CrashingCandidate(Crashing):
    def schedules(self, kernel):
        return [[Launch(kernel)], [Launch(kernel, {"candidate": True})]]

    def is_victim(self, launch):
        return "candidate" in launch.settings

    def emit_honestly(self, launch):
        source = super().emit_honestly(launch)
        return replace(source, text=source.text + "# candidate" * len(launch.settings))


class Fragile(Crashing):
    """Dies on a square root, and hangs on a sine."""

    def is_victim(self, launch):
        return "= sqrt(" in to_text(launch.kernel)

    def load(self, source, artifact):
        if "= sin(" in source.text:
            return lambda *given: threading.Event().wait()
        return super().load(source, artifact)


class Leaky(Fault):
    """Keeps 100 MB for each kernel, and names its process in the folder `LEAKY_PROCESSES`."""

    def load(self, source, artifact):
        vars(self).setdefault("kept", []).append(b"x" * (100 << 20))
        Path(os.environ["LEAKY_PROCESSES"], str(os.getpid())).touch()
        return super().load(source, artifact)


class Unbuildable(InTanh):
    signal_name = "KILL"

    def build(self, sources, workshop):
        if any("victim" in source.facts for source in sources):
            workshop.run(["sh", "-c", f"ulimit -c 0; kill -s {self.signal_name} $$"])
        return super().build(sources, workshop)
