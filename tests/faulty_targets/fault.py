"""How a fault is planted: as a class that comes before a real target's among the bases."""

from dataclasses import replace

import torch

from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text


class Fault:
    """Strikes each kernel whose IR text has all the `words`, by `edit`, `run` or `harm`."""

    is_default = False
    words = ()

    def is_victim(self, launch):
        text = to_text(launch.kernel)
        return all(word in text for word in self.words)

    def edit(self, text):
        """The IR that the real target is given."""
        return text

    def run(self, launch, given, buffers):
        """`buffers` has the name, the type and the typical bytes of each that is `given`."""
        launch(*given)
        self.harm([x for x in given if isinstance(x, torch.Tensor)])

    def harm(self, tensors):
        """What is done to the kernel's tensors after its launch."""

    def emit_honestly(self, launch):
        return super().emit(launch)

    def emit(self, launch):
        if not self.is_victim(launch):
            return self.emit_honestly(launch)
        kernel = launch.kernel
        if (edited := self.edit(text := to_text(kernel))) != text:
            (kernel,) = parse(edited).steps
        source = self.emit_honestly(replace(launch, kernel=kernel))
        buffers = [[b.name, str(b.dtype), b.span.hint * b.dtype.itemsize] for b in kernel.buffers]
        return replace(source, facts={**source.facts, "victim": buffers})

    def load(self, source, artifact):
        launch = super().load(source, artifact)
        if "victim" not in source.facts:
            return launch
        return lambda *given: self.run(launch, given, source.facts["victim"])
