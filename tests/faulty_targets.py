"""The reference target with a fault planted in each kernel that holds a chosen operation."""

import itertools
import os
import signal
from dataclasses import replace

import torch

from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Capabilities, Launch

INSTALLED = {
    "wrong": "faulty_targets:Wrong",
    "crashing": "faulty_targets:Crashing",
    "later": "faulty_targets:CrashingLater",
    "candidate": "faulty_targets:CrashingCandidate",
}


class Faulty(ReferenceTarget):
    word = "tanh("

    def load(self, source, artifact):
        launch = super().load(source, artifact)
        if self.word not in source.text:
            return launch

        def faulty(*given):
            launch(*given)
            self.harm([x for x in given if isinstance(x, torch.Tensor)])

        return faulty


class Wrong(Faulty):
    def harm(self, tensors):
        tensors[-1][0] += 0.25


class SlightlyWrong(Faulty):
    def harm(self, tensors):
        tensors[-1].mul_(1.0002)


class WildArgmax(Faulty):
    word = "argmax"

    def harm(self, tensors):
        next(x for x in tensors if x.dtype is torch.int64 and len(x) < 10)[0] = 992


class Varying(Faulty):
    launches = itertools.count()

    def harm(self, tensors):
        tensors[-1].view(torch.int32)[0] += next(self.launches) % 2


class Overrunning(Faulty):
    def harm(self, tensors):
        tensors[-1].as_strided([len(tensors[-1]) + 1], [1])[-1] = 0


class Overreading(Faulty):
    def harm(self, tensors):
        tensors[-1][-1] += 0 * tensors[0].as_strided([len(tensors[0]) + 1], [1])[-1]


class Scribbling(Faulty):
    def harm(self, tensors):
        tensors[0][1] += 1


class Crashing(Faulty):
    def harm(self, tensors):
        os.kill(os.getpid(), signal.SIGKILL)


class CrashingLater(Crashing):
    """Survives every launch of a first call under `verify`, or of two calls in checked mode."""

    launches = itertools.count()

    def harm(self, tensors):
        if next(self.launches) >= 5:
            super().harm(tensors)


class CrashingCandidate(Crashing):
    word = "# candidate"

    def schedules(self, kernel):
        return [[Launch(kernel)], [Launch(kernel, {"candidate": True})]]

    def emit(self, launch):
        source = super().emit(launch)
        return replace(source, text=source.text + self.word * len(launch.settings))


class AssumingAlignment(Wrong):
    def capabilities(self):
        return Capabilities(alignment=16, derived_operations=frozenset({"tanh"}))

    def harm(self, tensors):
        if tensors[0].data_ptr() % 16:
            super().harm(tensors)


class Unbuildable(Faulty):
    def build(self, sources, workshop):
        if any(self.word in source.text for source in sources):
            workshop.run(["sh", "-c", "kill -s KILL $$"])
        return super().build(sources, workshop)


def installed(folder, **others):
    """Variables for a process in which some of these targets, and others, are installed plugins."""
    record = folder / "site" / "faulty-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    lines = [f"{name} = {place}\n" for name, place in (INSTALLED | others).items()]
    (record / "entry_points.txt").write_text("".join(["[polyfuse.targets]\n", *lines]))
    path = str(record.parent), os.path.dirname(__file__), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}
